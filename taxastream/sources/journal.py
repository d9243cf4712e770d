"""Records in SQLite which watched bundles were delivered, so that a restart does not read them again."""

import hashlib
import json
import os
import sqlite3
import uuid
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from taxastream.errors import UserError

_FORMAT_VERSION = 1


class BundleState(NamedTuple):
    """Changes whenever one of a bundle's files does."""

    size_bytes: int
    modified_ns_sum: int


class WatchJournal:
    """A write-ahead log: bundles are recorded in numbered batches, which count only once confirmed."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        with database:
            database.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, size, changed, batch)")
            database.execute("CREATE TABLE IF NOT EXISTS journal (id, confirmed)")
            database.execute(
                "INSERT INTO journal SELECT ?, 0 WHERE NOT EXISTS (SELECT * FROM journal)", [uuid.uuid4().hex]
            )
        journal_id, confirmed_batch = database.execute("SELECT id, confirmed FROM journal").fetchone()
        self._batch_number: int = confirmed_batch
        self.offset_key = f"watch:{journal_id}"
        """The key of this journal's batch number in `SourceBatch.next_offsets`."""

    def roll_back_unconfirmed(self, confirmed_batch: int | None = None) -> dict[Path, BundleState]:
        """Delete the entries after `confirmed_batch`, and return the remaining ones.

        Args:
            confirmed_batch: By default, the last one that was confirmed before the journal was opened.
        """
        if confirmed_batch is not None:
            self._batch_number = confirmed_batch
        with self._database:
            self._database.execute("DELETE FROM files WHERE batch > ?", [self._batch_number])
        rows = self._database.execute("SELECT path, size, changed FROM files")
        return {Path(os.fsdecode(path)): BundleState(*state) for path, *state in rows}

    def append_batch(self, states: Mapping[Path, BundleState]) -> int:
        """Record `states` under the next batch number, and return that number."""
        self._batch_number += 1
        rows = [(os.fsencode(path), *state, self._batch_number) for path, state in states.items()]
        with self._database:
            self._database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?)", rows)
        return self._batch_number

    def confirm_batch(self, batch_number: int) -> None:
        with self._database:
            self._database.execute("UPDATE journal SET confirmed = ?", [batch_number])

    def remove_entries(self, paths: Iterable[Path]) -> None:
        rows = [[os.fsencode(path)] for path in paths]
        with self._database:
            self._database.executemany("DELETE FROM files WHERE path = ?", rows)


@contextmanager
def open_journal(
    cache_directory: Path, directories: Iterable[Path], deployment: str, destination: str
) -> Generator[WatchJournal]:
    """Lock and open the journal of this combination of `directories`, `deployment` and `destination`.

    Args:
        destination: Identifies the tables or the topic that receive the records.
    """
    directory_names = sorted(str(directory.absolute()) for directory in directories)
    journal_key = json.dumps([_FORMAT_VERSION, directory_names, deployment, destination])
    journal_name = hashlib.sha256(journal_key.encode()).hexdigest()[:16]
    journal_path = cache_directory / "watched" / f"{journal_name}.sqlite"
    journal_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(journal_path.with_suffix(".lock"), blocking=False),
            closing(sqlite3.connect(journal_path)) as database,
        ):
            yield WatchJournal(database)
    except Timeout as error:
        raise UserError(
            f"Another process already watches {directory_names[0]} for {deployment}. Stop one of the two."
        ) from error
    except sqlite3.Error as error:
        raise UserError(
            f"Cannot use the journal {journal_path}: {error}. Check the free disk space. If the file is "
            "damaged, delete it; the watched directory is then read again."
        ) from error
