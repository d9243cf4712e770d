"""The files of one Delta table: its log, its data files, and the records that Delta does not keep.

A log that lost its last entries is a valid log of an earlier version, and looks like a crash before a
commit. So each commit is followed by a write of `tables/.NAME.version`, which may lag but never leads.
It is outside the table's directory, so that it also shows the loss of that directory.
"""

import json
import re
import uuid
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from taxastream.core.workspace import StorageLocation
from taxastream.errors import UserError, get_first_line
from taxastream.storage.file_store import FileStatus, FileStore, StorageUnavailableError
from taxastream.storage.schemas import SCHEMAS

LOG_DIRECTORY = "_delta_log"
RECORDS_DIRECTORY = "_taxastream"
"""Holds a table's JSON records. Delta's own vacuum skips directories that start with an underscore."""
REPAIR_IN_PROGRESS_VERSION = 2**62
"""No log reaches this version, so a table whose repair was interrupted stays damaged."""

SUPERSEDED_FILES_RECORD = "superseded-files"
"""By path, the Unix time before which the file must not be deleted."""
LOST_FILES_RECORD = "lost-files"
"""By path, the problem of a file that a repair took out of the log."""
LOST_IMAGES_RECORD = "lost-images"
"""The ids whose images a repair could not recover."""
EXPIRY_RECORD = "expiry"
"""`stored_before` bounds the expired rows of `images`, and `arrived_until` their predictions."""
REMOVAL_RECORD_PREFIX = "removed-rows-"
"""The time of a removal (`removed_us`), and by key when each removed row was written (`written_us`)."""
PENDING_RECORD_PREFIX = "pending-revision-"
"""Until its merge commits, this record says that a revision has not removed the rows that it copied."""
_GENERATION_RECORD = "generation"

_LOG_FILE_NAME = re.compile(r"(?P<version>\d{20})\.(?P<kind>json|checkpoint(?:\.\d+\.\d+)?\.parquet)")
# Only the pipeline creates these, and always together with `predictions`.
_PIPELINE_TABLE_NAMES = ("images", "rejects", "detections")
_FORMAT_1_TABLE_NAMES = (*_PIPELINE_TABLE_NAMES, "samples", "labels", "audits", "deployments", "taxa")
_MAX_NAMED_FILE_COUNT = 3
_FILE_COUNT_METRICS_BY_ACTION = {
    "add": ("num_added_files", "num_target_files_added", "numFilesAdded"),
    "remove": ("num_removed_files", "num_target_files_removed", "numFilesRemoved"),
}


class DamagedTableError(UserError):
    """A table's log and files do not agree. Nothing reads or writes it until it is restored or repaired."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(location, problem)
        self.location = location
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"The table {self.location} is damaged: {self.problem} Check that its storage is mounted, "
            "then restore a backup or run `taxastream verify --repair`."
        )


@dataclass
class LogListing:
    """The file names in a log directory, by version."""

    entries: dict[int, str] = field(default_factory=dict)
    checkpoints: dict[int, list[str]] = field(default_factory=dict)

    @property
    def last_version(self) -> int | None:
        return max([*self.entries, *self.checkpoints], default=None)

    @property
    def last_checkpoint_version(self) -> int:
        """The version at which a reader starts, which is 0 if there is no checkpoint."""
        return max(self.checkpoints, default=0)

    def get_file_names(self, first_version: int, last_version: int) -> list[str]:
        """Return the entries and checkpoints of the inclusive range, oldest first."""
        versions = range(first_version, last_version + 1)
        file_names = [file_name for version, file_name in self.entries.items() if version in versions]
        for version, part_names in self.checkpoints.items():
            if version in versions:
                file_names += part_names
        return sorted(file_names)


class TableDirectory:
    """Paths of data files are URL-decoded, and relative to the table's directory."""

    def __init__(self, tables_location: StorageLocation, table_name: str) -> None:
        self.tables_location = tables_location
        self.table_name = table_name
        self.location = f"{tables_location}/{table_name}"
        self.store = FileStore(tables_location)
        self.log_path = f"{table_name}/{LOG_DIRECTORY}"
        self._version_path = f".{table_name}.version"
        self._id_path = f".{table_name}.id"

    @classmethod
    def from_table(cls, table: DeltaTable) -> Self:
        parent_uri, _, quoted_name = table.table_uri.rstrip("/").rpartition("/")
        tables_location = Path.from_uri(parent_uri) if parent_uri.startswith("file:") else parent_uri
        return cls(tables_location, unquote(quoted_name))

    # The log

    def list_log(self) -> LogListing:
        listing = LogListing()
        for file_name in self.store.list_names(self.log_path):
            match = _LOG_FILE_NAME.fullmatch(file_name)
            if not match:
                continue
            version = int(match["version"])
            if match["kind"] == "json":
                listing.entries[version] = file_name
            else:
                listing.checkpoints.setdefault(version, []).append(file_name)
        return listing

    def read_log_file(self, file_name: str) -> bytes:
        """Return the file's content, which is empty if the file is missing."""
        return self.store.read_bytes(f"{self.log_path}/{file_name}") or b""

    def write_log_file(self, file_name: str, content: bytes) -> None:
        self.store.write_bytes(f"{self.log_path}/{file_name}", content)

    def delete_log_file(self, file_name: str) -> None:
        self.store.delete_file(f"{self.log_path}/{file_name}")

    def find_log_problem(self, listing: LogListing, committed_version: int | None) -> str | None:
        """Describe what the log lacks. Read `committed_version` before `listing`, so that it cannot lead."""
        if committed_version == REPAIR_IN_PROGRESS_VERSION:
            return "a repair is running or was interrupted."
        last_version = listing.last_version
        if last_version is None:
            if self.has_data_files():
                return f"it has data files, but no log in {LOG_DIRECTORY}."
            if self._is_table_expected(committed_version):
                return "it is gone, while other tables hold rows."
            return None
        # Entries before the last checkpoint are not needed, and log cleanup deletes them in any order.
        required_versions = range(listing.last_checkpoint_version, last_version + 1)
        entry_names = [format_entry_name(version) for version in required_versions]
        statuses = self.store.get_statuses(self.log_path, entry_names)
        for entry_name in entry_names:
            if entry_name not in statuses:
                return f"the log entry {LOG_DIRECTORY}/{entry_name} is missing."
            if not statuses[entry_name].size_bytes:
                return f"the log entry {LOG_DIRECTORY}/{entry_name} is empty."
        if not is_complete_log_entry(self.read_log_file(entry_names[-1])):
            return f"the log entry {LOG_DIRECTORY}/{entry_names[-1]} is truncated."
        if committed_version is not None and committed_version > last_version:
            return (
                f"the log entry {LOG_DIRECTORY}/{format_entry_name(last_version + 1)} is missing: "
                f"the log ends at version {last_version}, but version {committed_version} was committed."
            )
        return None

    def _is_table_expected(self, committed_version: int | None) -> bool:
        """Tell a lost table from one that was never created, also in a workspace with no version files."""
        if committed_version is not None:
            return has_any_data_files(self.tables_location)
        pipeline_directories = [TableDirectory(self.tables_location, name) for name in _PIPELINE_TABLE_NAMES]
        if self.table_name == "predictions":
            return any(directory.has_data_files() for directory in pipeline_directories)
        if self.table_name not in _FORMAT_1_TABLE_NAMES:
            return False
        has_predictions = TableDirectory(self.tables_location, "predictions").has_data_files()
        return has_predictions and any(directory.list_log().entries for directory in pipeline_directories)

    # Data files

    def list_data_files(self) -> dict[str, FileStatus]:
        """Return every Parquet file in the directory, whether or not the log references it."""
        statuses = self.store.list_files(self.table_name)
        return {path: status for path, status in statuses.items() if _is_data_file(path)}

    def has_data_files(self) -> bool:
        return any(map(_is_data_file, self.store.list_names(self.table_name)))

    @contextmanager
    def open_parquet_file(self, path: str) -> Generator[pq.ParquetFile]:
        with self.store.open_file(f"{self.table_name}/{path}") as file:
            yield pq.ParquetFile(file, pre_buffer=False)

    def delete_data_file(self, path: str) -> None:
        self.store.delete_file(f"{self.table_name}/{path}")

    def find_incomplete_files(self, expected_sizes: Mapping[str, int]) -> dict[str, str]:
        """Return the problem of each data file that is missing or has another size than the log states."""
        statuses = self.store.get_statuses(self.table_name, expected_sizes.keys())
        problems = {}
        for path, expected_size in expected_sizes.items():
            if path not in statuses:
                problems[path] = "is missing"
            elif statuses[path].size_bytes != expected_size:
                problems[path] = f"has {statuses[path].size_bytes:,} bytes, not {expected_size:,}"
        return problems

    def find_unreadable_files(self, paths: Collection[str], *, should_decode: bool) -> dict[str, str]:
        """Return the problem of each file whose footer, or with `should_decode` any page, does not parse."""
        problems = {}
        for path in paths:
            try:
                with self.open_parquet_file(path) as file:
                    if should_decode:
                        _decode_all_pages(file)
            except PermissionError:
                raise
            except (pa.ArrowException, OSError) as error:
                if self.store.is_local or self._is_unreadable_after_download(path):
                    problems[path] = f"is not valid Parquet ({get_first_line(error).rstrip('.')})"
        return problems

    def raise_for_file_problems(self, problems: Mapping[str, str]) -> None:
        """Raise `DamagedTableError` unless `problems`, which is keyed by path, is empty."""
        if problems:
            raise DamagedTableError(self.location, format_file_problems(problems))

    def _is_unreadable_after_download(self, path: str) -> bool:
        """Tell a corrupt object from a failed request, which pyarrow reports alike."""
        content = self.store.read_bytes(f"{self.table_name}/{path}")
        try:
            pq.ParquetFile(pa.BufferReader(content or b"")).scan_contents()
        except pa.ArrowException, OSError:
            return True
        return False

    # The version file and the id file

    def read_committed_version(self) -> int | None:
        content = self.store.read_bytes(self._version_path)
        return int(content) if content and content.isdigit() else None

    def record_commit(self, version: int) -> None:
        """Update the version file after a commit. A failure is ignored, since the file may lag."""
        with suppress(OSError, StorageUnavailableError):
            self.store.write_bytes(self._version_path, str(version).encode(), is_durable=False)

    def write_committed_version(self, version: int) -> None:
        """Update the version file durably."""
        self.store.write_bytes(self._version_path, str(version).encode())

    def delete_version_and_id_files(self) -> None:
        self.store.delete_file(self._version_path)
        self.store.delete_file(self._id_path)

    def read_table_id(self) -> str | None:
        """Read the id file. Exported ids derive from that of `predictions`, so it must outlive the log."""
        content = self.store.read_bytes(self._id_path)
        return content.decode(errors="replace") if content else None

    def write_table_id(self, table_id: str) -> None:
        if self.read_table_id() != table_id:
            self.store.write_bytes(self._id_path, table_id.encode())

    # JSON records

    def get_record_path(self, record_name: str) -> str:
        """Return the path of a record, relative to the tables' location."""
        return f"{self.table_name}/{RECORDS_DIRECTORY}/{record_name}.json"

    def list_record_names(self) -> list[str]:
        file_names = self.store.list_names(f"{self.table_name}/{RECORDS_DIRECTORY}")
        return [file_name.removesuffix(".json") for file_name in file_names if file_name.endswith(".json")]

    def read_record(self, record_name: str) -> dict[str, Any]:
        """Return a JSON record, or an empty one if it is absent or unreadable."""
        content = self.store.read_bytes(self.get_record_path(record_name))
        try:
            return json.loads(content or b"{}")
        except ValueError:
            return {}

    def write_record(self, record_name: str, record: Mapping[str, Any]) -> None:
        self.store.write_bytes(self.get_record_path(record_name), json.dumps(record).encode())

    def delete_record(self, record_name: str) -> None:
        self.store.delete_file(self.get_record_path(record_name))

    def read_generation_id(self) -> str | None:
        """Return the random id of the last repair that lost rows, if there was one."""
        return self.read_record(_GENERATION_RECORD).get("id")

    def start_new_generation(self) -> None:
        """Record that rows were lost, so that no backup which still has them is overwritten."""
        self.write_record(_GENERATION_RECORD, {"id": uuid.uuid4().hex})


def has_any_data_files(tables_location: StorageLocation) -> bool:
    return any(TableDirectory(tables_location, table_name).has_data_files() for table_name in SCHEMAS)


def get_active_files(table: DeltaTable) -> dict[str, int]:
    """Return the size in bytes of each data file of the loaded version, by its decoded path."""
    actions = pa.table(table.get_add_actions())
    paths = map(unquote, actions["path"].to_pylist())
    return dict(zip(paths, actions["size_bytes"].to_pylist(), strict=True))


def format_file_problems(problems: Mapping[str, str]) -> str:
    """Describe the first few of `problems`, which is keyed by path, in one sentence."""
    descriptions = [f"the data file {path} {problem}" for path, problem in sorted(problems.items())]
    sentence = "; ".join(descriptions[:_MAX_NAMED_FILE_COUNT])
    if len(descriptions) > _MAX_NAMED_FILE_COUNT:
        sentence += f"; and {len(descriptions) - _MAX_NAMED_FILE_COUNT:,} more files"
    return sentence + "."


def format_entry_name(version: int) -> str:
    """Return the file name of the log entry of `version`."""
    return f"{version:020}.json"


def parse_log_actions(entry_content: bytes) -> list[Any]:
    return [json.loads(line) for line in entry_content.splitlines() if line.strip()]


def is_complete_log_entry(entry_content: bytes) -> bool:
    """Compare an entry with its own metrics, since Delta loads one that is truncated at a line boundary."""
    try:
        actions = parse_log_actions(entry_content)
    except ValueError:
        return False
    if not actions or not all(isinstance(action, dict) for action in actions):
        return False
    metrics = actions[0].get("commitInfo", {}).get("operationMetrics") or {}
    for action_type, metric_names in _FILE_COUNT_METRICS_BY_ACTION.items():
        action_count = sum(action_type in action for action in actions)
        expected_counts = [metrics[name] for name in metric_names if isinstance(metrics.get(name), int)]
        if action_count < max(expected_counts, default=0):
            return False
    return True


def _decode_all_pages(file: pq.ParquetFile) -> None:
    # A row of `images` may hold megabytes.
    batch_size = 64 if "bytes" in file.schema_arrow.names else 65_536
    for _ in file.iter_batches(batch_size, use_threads=False):
        pass


def _is_data_file(file_name: str) -> bool:
    return file_name.endswith(".parquet") and not file_name.startswith((".", "_"))
