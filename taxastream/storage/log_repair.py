"""Truncates a Delta log at its last complete version, or starts a new one. Log files are only moved."""

import json
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from taxastream.storage.delta_tables import create_empty_table, get_table_id, load_snapshot
from taxastream.storage.table_directory import (
    RECORDS_DIRECTORY,
    DamagedTableError,
    LogListing,
    TableDirectory,
    format_entry_name,
    is_complete_log_entry,
    parse_log_actions,
)

_CHECKPOINT_HINT_FILE_NAME = "_last_checkpoint"
_PLACEHOLDER_ENTRY = json.dumps({"commitInfo": {"timestamp": 0, "operation": "REPAIR"}}).encode()
_NO_VERSION = -1


def truncate_log(directory: TableDirectory) -> DeltaTable | None:
    """Return the table at the last version that its log can reconstruct, or None if there is none."""
    listing = directory.list_log()
    checkpoint_version = _find_last_readable_checkpoint(directory, listing)
    last_version = checkpoint_version
    while _has_complete_entry(directory, listing, last_version + 1):
        last_version += 1

    unusable_names = [_CHECKPOINT_HINT_FILE_NAME]
    unusable_names += listing.get_file_names(last_version + 1, listing.last_version or 0)
    for version, part_names in listing.checkpoints.items():
        if version > checkpoint_version:
            unusable_names += part_names
    if checkpoint_version == _NO_VERSION or _has_complete_entry(directory, listing, checkpoint_version):
        _quarantine_log_files(directory, unusable_names)
    else:
        # The checkpoint holds its commit's whole effect, but deltalake writes only after an entry. Earlier
        # versions go too, since a replay from one of them would take the placeholder for the commit.
        entry_name = format_entry_name(checkpoint_version)
        earlier_names = listing.get_file_names(0, checkpoint_version - 1)
        _quarantine_log_files(directory, [*unusable_names, *earlier_names, entry_name])
        directory.write_log_file(entry_name, _PLACEHOLDER_ENTRY)

    if last_version == _NO_VERSION:
        return None
    try:
        table, _ = load_snapshot(directory)
    except DamagedTableError:
        return None
    return table


def restart_log(directory: TableDirectory, table_id: str | None) -> DeltaTable:
    """Replace the log by that of an empty table with no markers. It gets `table_id`, or else a new id."""
    _quarantine_log_files(directory, directory.store.list_files(directory.log_path))
    create_empty_table(directory)
    if table_id:
        entry_name = format_entry_name(0)
        actions = parse_log_actions(directory.read_log_file(entry_name))
        for action in actions:
            if "metaData" in action:
                action["metaData"]["id"] = table_id
        directory.write_log_file(entry_name, "\n".join(map(json.dumps, actions)).encode())
    table, _ = load_snapshot(directory)
    directory.write_table_id(get_table_id(table))
    return table


def read_commit_time_us(directory: TableDirectory, version: int) -> int:
    """Return the time that the entry of `version` states, or 0. Copying changes the time of its file."""
    actions = parse_log_actions(directory.read_log_file(format_entry_name(version)))
    timestamps_ms = [action.get("commitInfo", {}).get("timestamp", 0) for action in actions]
    return 1000 * max(timestamps_ms, default=0)


def _find_last_readable_checkpoint(directory: TableDirectory, listing: LogListing) -> int:
    """Return the version of the last checkpoint whose parts all decode, or `_NO_VERSION`."""
    for version in sorted(listing.checkpoints, reverse=True):
        parts = [directory.read_log_file(file_name) for file_name in listing.checkpoints[version]]
        try:
            for content in parts:
                pq.read_table(pa.BufferReader(content))
        except pa.ArrowException, OSError:
            continue
        return version
    return _NO_VERSION


def _has_complete_entry(directory: TableDirectory, listing: LogListing, version: int) -> bool:
    entry_name = listing.entries.get(version)
    return entry_name is not None and is_complete_log_entry(directory.read_log_file(entry_name))


def _quarantine_log_files(directory: TableDirectory, file_names: Iterable[str]) -> None:
    """Move files out of the log, newest first, so that an interruption leaves a prefix of the log."""
    repair_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    quarantine_path = f"{directory.table_name}/{RECORDS_DIRECTORY}/log-before-repair-{repair_id}"
    for file_name in sorted(set(file_names), reverse=True):
        content = directory.store.read_bytes(f"{directory.log_path}/{file_name}")
        if content is not None:
            directory.store.write_bytes(f"{quarantine_path}/{file_name}", content)
            directory.delete_log_file(file_name)
