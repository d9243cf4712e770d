"""A Delta table that holds each key once, with any number of concurrent writers.

Every append increments one application transaction that all writers share. So Delta refuses a writer
that checked its keys before another one committed, and that writer checks them again.

A marker is any other application transaction: a named integer, such as a Kafka offset, that commits
atomically with the rows.
"""

import random
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from itertools import pairwise
from typing import ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, DeltaTable, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import StorageLocation
from taxastream.storage.delta_tables import (
    WRITER_PROPERTIES,
    check_path_is_supported,
    check_table_format,
    open_existing_table,
    open_or_create_table,
    translate_damage_errors,
)
from taxastream.storage.indexes import KeyIndex
from taxastream.storage.predicates import (
    MAX_CHARACTER,
    build_in_predicate,
    build_range_predicate,
    quote_literal,
)
from taxastream.storage.schemas import PAST_TABLE_NAMES, SCHEMAS, Row, get_key_column, replace_column
from taxastream.storage.table_directory import PENDING_RECORD_PREFIX, TableDirectory

MAX_REVISION_ROWS = 200_000
_SHARED_TRANSACTION_ID = "taxastream"
_MAX_COMMIT_ATTEMPTS = 200
_SAMPLED_KEYS_PER_CHUNK = 200


class Revision(NamedTuple):
    """A change to stored rows."""

    changed_rows: pa.Table
    """Each replaces the stored row with its key."""
    removed_keys: Collection[str] = ()


RevisionBuilder = Callable[[pa.Table], Revision]
"""Gets the stored rows that match a predicate. It is called again if another writer commits first."""


class KeyedDeltaTable:
    """The base of each table's repository, which sets `table_name`. An instance is not thread-safe."""

    table_name: ClassVar[str]

    def __init__(
        self,
        location: StorageLocation,
        *,
        should_create: bool = True,
        clock: Clock = SYSTEM_CLOCK,
        max_revision_rows: int = MAX_REVISION_ROWS,
    ) -> None:
        """Open the table below `location`.

        Args:
            should_create: Create or migrate the table if necessary. Otherwise a missing table is an error.
            clock: Gives `stored_at`.
            max_revision_rows: About how many rows `revise_in_chunks` changes per commit.
        """
        check_path_is_supported(location)
        self._location = location
        self._clock = clock
        self._max_revision_rows = max_revision_rows
        self._directory = TableDirectory(location, self.table_name)
        self._schema = SCHEMAS[self.table_name]
        self._key_column = get_key_column(self.table_name)
        open_delta_table = open_or_create_table if should_create else open_existing_table
        self.delta = open_delta_table(location, self.table_name)
        self.key_index = KeyIndex(self.delta, self._key_column)
        self._format_checked_version = self.delta.version()

    @property
    def loaded_version(self) -> int:
        """The version as of the last refresh or commit."""
        return self.delta.version()

    def refresh(self) -> int:
        """Load other writers' commits, and return the table's version."""
        with self._translate_damage_errors():
            self.delta.update_incremental()
        version = self.delta.version()
        if version != self._format_checked_version:
            # The other writer may be a newer release.
            check_table_format(self.delta, self._directory)
            self._format_checked_version = version
        return version

    # Reading

    def read_rows(self, predicate: str | None = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Refresh, and return the rows that match `predicate`."""
        self.refresh()
        return self.scan_loaded_version(predicate, columns)

    def scan_loaded_version(self, predicate: str | None, columns: Sequence[str] | None) -> pa.Table:
        """Like `read_rows` with no refresh, which would hide another writer from a pending commit."""
        with self._translate_damage_errors():
            rows = pa.table(self.delta.scan(columns=list(columns) if columns else None, predicate=predicate))
            # Delta returns string views, which few of Arrow's functions accept.
            return rows.cast(self._select_schema(columns))

    def read_by_keys(self, keys: Collection[str], columns: Sequence[str] | None = None) -> pa.Table:
        if not keys:
            return self._select_schema(columns).empty_table()
        return self.read_rows(self._build_key_predicate(keys), columns)

    def find_stored_keys(self, keys: Collection[str]) -> set[str]:
        """Refresh, and return those of `keys` that the table holds."""
        self.refresh()
        with self._translate_damage_errors():
            candidate_keys = self.key_index.find_candidate_keys(keys)
            if not candidate_keys:
                return set()
            predicate = self._build_key_predicate(candidate_keys)
            rows = pa.table(self.delta.scan(columns=[self._key_column], predicate=predicate))
            return set(rows[self._key_column].to_pylist())

    def read_marker(self, marker_name: str) -> int | None:
        """Refresh, and return the marker's value, or None if it was never committed."""
        self.refresh()
        return self.delta.transaction_version(marker_name)

    # Appending

    def append_rows(self, rows: Sequence[Row]) -> pa.Table:
        """Store those of `rows` whose keys are new, and return them."""
        if not rows:
            return self._schema.empty_table()
        return self.append_table(pa.Table.from_pylist(rows, self._schema))

    def append_table(
        self,
        rows: pa.Table,
        markers: Mapping[str, int] | None = None,
        finalize_rows: Callable[[pa.Table], pa.Table] | None = None,
    ) -> pa.Table:
        """Commit `markers` and those of `rows` whose keys are new, atomically. Return those rows.

        Of several rows with one key, the first is stored.

        Args:
            finalize_rows: Transforms the new rows just before the commit, after the key check. It is
                called again if another writer commits first, and must not refresh this table.
        """
        first_row_indexes: dict[str, int] = {}
        for row_index, key in enumerate(rows[self._key_column].to_pylist()):
            first_row_indexes.setdefault(key, row_index)

        def attempt_append() -> pa.Table:
            stored_keys = self.find_stored_keys(first_row_indexes)
            new_keys = sorted(first_row_indexes.keys() - stored_keys)
            new_rows = rows.take(pa.array([first_row_indexes[key] for key in new_keys], pa.int64()))
            if not (new_rows or markers):
                return new_rows
            if new_rows:
                new_rows = finalize_rows(new_rows) if finalize_rows else new_rows
                new_rows = _set_stored_at(new_rows, self._clock.now())
            write_deltalake(
                self.delta,
                new_rows,
                mode="append",
                writer_properties=WRITER_PROPERTIES,
                commit_properties=build_append_properties(self.delta, markers or {}),
            )
            self._directory.record_commit(self.delta.version())
            return new_rows

        with self._translate_damage_errors():
            return _retry_on_conflict(attempt_append)

    def write_marker(self, marker_name: str, value: int) -> None:
        self.append_table(self._schema.empty_table(), {marker_name: value})

    def fence_writers(self) -> None:
        """Commit no rows, so that each append that is in progress fails its commit and starts again."""
        self.write_marker(_SHARED_TRANSACTION_ID, 0)

    # Revising

    def upsert_table(self, rows: pa.Table, reconcile_rows: Callable[[Row, Row], Row] | None = None) -> None:
        """Store a few rows, replacing the stored rows with the same keys and other values.

        Args:
            reconcile_rows: Gets the stored row and the new row, and returns the row to keep.
        """
        if len(self.append_table(rows)) == len(rows):
            return
        new_rows_by_key = {row[self._key_column]: row for row in rows.to_pylist()}

        def replace_differing_rows(stored_rows: pa.Table) -> Revision:
            changed_rows = []
            for stored_row in stored_rows.to_pylist():
                new_row = new_rows_by_key[stored_row[self._key_column]]
                if reconcile_rows:
                    new_row = reconcile_rows(stored_row, new_row)
                if new_row | {"stored_at": stored_row["stored_at"]} != stored_row:
                    changed_rows.append(new_row)
            return Revision(pa.Table.from_pylist(changed_rows, self._schema))

        self.revise_by_keys(new_rows_by_key, replace_differing_rows)

    def revise_rows(self, predicate: str, build_revision: RevisionBuilder) -> int:
        """Change or remove rows in one commit, which appends neither wait for nor undo. Return how many."""

        def attempt_revision() -> int:
            stored_rows = self.read_rows(predicate)
            if not stored_rows:
                return 0
            return self._commit_revision(stored_rows, build_revision(stored_rows))

        with self._translate_damage_errors():
            return _retry_on_conflict(attempt_revision)

    def revise_by_keys(self, keys: Collection[str], build_revision: RevisionBuilder) -> int:
        return self.revise_rows(self._build_key_predicate(keys), build_revision) if keys else 0

    def revise_in_chunks(self, predicate: str, build_revision: RevisionBuilder) -> int:
        """Like `revise_rows`, with one commit per key range. Call it again to finish after a crash."""
        return sum(
            self.revise_rows(f"({predicate}) AND {range_predicate}", build_revision)
            for range_predicate in self._split_into_key_ranges(predicate)
        )

    def set_column_value(self, predicate: str, column_name: str, value: object) -> None:
        """Set one column to `value` in all rows that match `predicate`."""
        self.revise_in_chunks(predicate, lambda rows: Revision(replace_column(rows, column_name, value)))

    def remove_rows(self, predicate: str) -> None:
        self.revise_in_chunks(predicate, lambda rows: Revision(rows[:0], rows[self._key_column].to_pylist()))

    def remove_keys(self, keys: Collection[str]) -> None:
        if keys:
            self.remove_rows(self._build_key_predicate(keys))

    def _commit_revision(self, stored_rows: pa.Table, revision: Revision) -> int:
        """Archive the affected rows, merge the revision, and return the number of affected rows."""
        stored_keys = stored_rows[self._key_column]
        changed_rows = revision.changed_rows
        is_removed = pc.is_in(stored_keys, pa.array(list(revision.removed_keys), pa.string()))
        removed_rows = stored_rows.filter(is_removed)
        if not (changed_rows or removed_rows):
            return 0
        is_changed = pc.is_in(stored_keys, changed_rows[self._key_column].combine_chunks())
        outdated_rows = pa.concat_tables([removed_rows, stored_rows.filter(is_changed)])
        now = self._clock.now()
        revision_times = _compute_revision_times(stored_rows, now)

        def get_revision_times(rows: pa.Table) -> pa.ChunkedArray:
            stored_indexes = pc.index_in(rows[self._key_column], stored_keys.combine_chunks())
            return revision_times.take(stored_indexes).fill_null(now)

        pending_record_name = PENDING_RECORD_PREFIX + uuid.uuid4().hex
        self._directory.write_record(pending_record_name, {"removed_us": pa.scalar(now).value})
        self._copy_to_past_table(outdated_rows, get_revision_times(outdated_rows))
        self._record_removed_rows(removed_rows, now)
        changed_rows = _set_stored_at(changed_rows, get_revision_times(changed_rows))
        self._execute_merge(changed_rows, removed_rows, self._build_merge_predicate(stored_rows))
        self._directory.delete_record(pending_record_name)
        self._directory.record_commit(self.delta.version())
        return len(changed_rows) + len(removed_rows)

    def _copy_to_past_table(self, rows: pa.Table, replaced_at: pa.ChunkedArray) -> None:
        past_table_name = PAST_TABLE_NAMES.get(self.table_name)
        if past_table_name is None:
            return
        past_table = open_or_create_table(self._location, past_table_name)
        past_rows = rows.append_column("replaced_at", replaced_at).cast(SCHEMAS[past_table_name])
        write_deltalake(past_table, past_rows, mode="append", writer_properties=WRITER_PROPERTIES)
        TableDirectory(self._location, past_table_name).record_commit(past_table.version())

    def _record_removed_rows(self, removed_rows: pa.Table, removed_at: datetime) -> None:
        """Do nothing. A repository with no `past_` table can override this to inform a later repair."""

    def _build_merge_predicate(self, stored_rows: pa.Table) -> str:
        """Join on the key, within the key range and the `stored_at` range of `stored_rows`.

        Delta refuses a merge if a file that was appended meanwhile could match, so the ranges are narrow.
        """
        target_key = f"t.{self._key_column}"
        key_range = pc.min_max(stored_rows[self._key_column]).as_py()
        conditions = [
            f"{target_key} = s.{self._key_column}",
            build_range_predicate(target_key, key_range["min"], key_range["max"]),
        ]
        if "stored_at" in stored_rows.column_names and not stored_rows["stored_at"].null_count:
            time_range = pc.min_max(stored_rows["stored_at"]).as_py()
            conditions.append(
                build_range_predicate(
                    "t.stored_at", time_range["min"].isoformat(), time_range["max"].isoformat()
                )
            )
        return " AND ".join(conditions)

    def _execute_merge(self, changed_rows: pa.Table, removed_rows: pa.Table, merge_predicate: str) -> None:
        source_rows = pa.concat_tables(
            [
                changed_rows.append_column("is_removed", pa.repeat(False, len(changed_rows))),
                removed_rows.append_column("is_removed", pa.repeat(True, len(removed_rows))),
            ]
        )
        merge = self.delta.merge(
            source_rows,
            merge_predicate,
            source_alias="s",
            target_alias="t",
            writer_properties=WRITER_PROPERTIES,
        )
        merge.when_matched_delete("s.is_removed").when_matched_update_all(
            except_cols=["is_removed"]
        ).execute()

    def _split_into_key_ranges(self, predicate: str) -> Iterator[str]:
        """Yield predicates on the key that each select about `max_revision_rows` of the matching rows."""
        self.refresh()
        sampling_stride = max(1, self._max_revision_rows // _SAMPLED_KEYS_PER_CHUNK)
        sampled_keys: list[str] = []
        for batch in self.delta.scan(columns=[self._key_column], predicate=predicate):
            sampled_keys += pa.record_batch(batch)[0].cast(pa.string())[::sampling_stride].to_pylist()
        if not sampled_keys:
            return
        keys_per_range = self._max_revision_rows // sampling_stride
        boundary_keys = ["", *sorted(sampled_keys)[keys_per_range::keys_per_range], MAX_CHARACTER]
        for start_key, end_key in pairwise(map(quote_literal, boundary_keys)):
            yield f"{self._key_column} >= {start_key} AND {self._key_column} < {end_key}"

    def _build_key_predicate(self, keys: Collection[str]) -> str:
        return build_in_predicate(self._key_column, keys)

    def _select_schema(self, columns: Sequence[str] | None) -> pa.Schema:
        """Return the table's schema, reduced to `columns` if given."""
        return pa.schema(map(self._schema.field, columns)) if columns else self._schema

    def _translate_damage_errors(self) -> AbstractContextManager[None]:
        return translate_damage_errors(self._location, [self.table_name])


def build_append_properties(table: DeltaTable, markers: Mapping[str, int]) -> CommitProperties:
    """Return properties that set `markers`, and that conflict with any append since `table` was loaded."""
    next_sequence_number = (table.transaction_version(_SHARED_TRANSACTION_ID) or 0) + 1
    versions = {**markers, _SHARED_TRANSACTION_ID: next_sequence_number}
    transactions = [Transaction(application_id, version) for application_id, version in versions.items()]
    return CommitProperties(app_transactions=transactions)


def _set_stored_at(rows: pa.Table, stored_at: datetime | pa.ChunkedArray) -> pa.Table:
    """Return `rows` with `stored_at` filled, if the table has that column."""
    return replace_column(rows, "stored_at", stored_at) if "stored_at" in rows.column_names else rows


def _compute_revision_times(rows: pa.Table, now: datetime) -> pa.ChunkedArray:
    """Return a time per row that is after its `stored_at`, even if the system clock has stepped back.

    `--as-of` and repair order a key's versions by these times.
    """
    if "stored_at" not in rows.column_names:
        return pa.chunked_array([pa.repeat(now, len(rows))])
    earliest_times = pc.add(rows["stored_at"], timedelta(microseconds=1))
    now_scalar = pa.scalar(now, earliest_times.type)
    is_in_future = pc.greater(earliest_times, now_scalar).fill_null(False)
    return pc.if_else(is_in_future, earliest_times, now_scalar)


def _retry_on_conflict[Result](attempt_commit: Callable[[], Result]) -> Result:
    """Call `attempt_commit` until Delta accepts its commit, with a random backoff."""
    for failure_count in range(_MAX_COMMIT_ATTEMPTS - 1):
        try:
            return attempt_commit()
        except CommitFailedError:
            time.sleep(random.uniform(0, min(0.02 * failure_count, 0.5)))
    return attempt_commit()
