"""Keeps detection updates that match no stored frame as open rejects, until their frame arrives."""

import hashlib
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

import pyarrow as pa

from taxastream.domain.records import (
    MAX_BOXES,
    AnyInputRecord,
    DetectionUpdate,
    InputRecord,
    ReadFailure,
    Screening,
)
from taxastream.pipeline.identification import identify_record
from taxastream.pipeline.rejects import build_reject_row
from taxastream.sources.files import normalize_path
from taxastream.sources.message import parse_header
from taxastream.storage.repositories.rejects import RejectRepository
from taxastream.storage.schemas import Row

# Pending boxes are found by these texts in `rejects.reason`, so they are a stored format.
MISSING_FRAME_REASON = "a detector's boxes match no stored frame; they apply when the frame is loaded"
AMBIGUOUS_FRAME_REASON = (
    "a detector's boxes match several stored frames; give the detector's file together with its frames"
)
_INDEXED_COLUMNS = ["reject_id", "deployment", "source", "reason", "meta", "rejected_at"]
_ROW_VERSION_COLUMNS = ["reject_id", "deployment", "rejected_at"]

type _PathKey = tuple[str, str]
"""A deployment and a normalized path."""


def build_pending_reject_row(update: DetectionUpdate, reason: str) -> Row:
    """Return a row of `rejects`. Other boxes for the same path get another key, so neither set is lost."""
    row = build_reject_row(identify_record(update), reason)
    header_digest = hashlib.sha256(row["meta"].encode()).hexdigest()[:12]
    return row | {"reject_id": f"{row['reject_id']}-{header_digest}"}


def add_screenings[RecordType: InputRecord](
    record: RecordType, updates: Sequence[DetectionUpdate]
) -> RecordType:
    """Return `record` with the evidence of people and vehicles in `updates`, but without their boxes."""
    screenings = list(record.screenings)
    for update in updates:
        screenings += update.screenings
        for box in update.boxes or ():
            if box.kind != "animal":
                screenings.append(Screening(box.kind, "detector", box.score))
    # People come first, so that the limit never drops one in favour of a vehicle.
    unique_screenings = sorted(dict.fromkeys(screenings), key=lambda screening: screening.result != "person")
    return replace(record, screenings=tuple(unique_screenings[:MAX_BOXES]))


class PendingBoxes:
    """An in-memory index of the rejects that hold pending boxes, which follows the table's versions."""

    def __init__(self, rejects: RejectRepository) -> None:
        self._rejects = rejects
        self._table_version = -1
        self._indexed_rows: pa.Table | None = None
        self._rows_by_path: dict[_PathKey, list[Row]] = {}
        """Each list is ordered by `rejected_at`."""

    def attach_boxes(self, records: Sequence[AnyInputRecord]) -> tuple[list[AnyInputRecord], set[str]]:
        """Return `records` with the boxes that were waiting for them, and the ids of the resolved rejects.

        The newest boxes apply, unless a record has boxes itself or their path fits several of `records`.
        Evidence of people applies in every case.
        """
        self._refresh_index()
        if not self._rows_by_path:
            return list(records), set()
        keys_by_record = [self._find_pending_path_keys(record) for record in records]
        record_counts = Counter(key for keys in keys_by_record for key in keys)
        boxed_records = []
        resolved_reject_ids: set[str] = set()
        for record, keys in zip(records, keys_by_record, strict=True):
            if keys:
                updates = [_parse_detection_update(row) for key in keys for row in self._rows_by_path[key]]
                record = add_screenings(record, updates)
            rows = [row for key in keys if record_counts[key] == 1 for row in self._rows_by_path[key]]
            if record.boxes is None:
                rows = [row for row in rows if row["reason"] == MISSING_FRAME_REASON]
                if rows:
                    newest = _parse_detection_update(max(rows, key=itemgetter("rejected_at")))
                    record = replace(
                        record, boxes=newest.boxes, has_person_category=newest.has_person_category
                    )
            resolved_reject_ids.update(row["reject_id"] for row in rows)
            boxed_records.append(record)
        return boxed_records, resolved_reject_ids

    def merge_pending_screenings(self, update: DetectionUpdate) -> tuple[DetectionUpdate, list[str]]:
        """Return `update` with the screenings of the rejects for its path, and the ids of those rejects."""
        rows = self._rows_by_path.get((update.deployment, normalize_path(update.source)))
        if not rows:
            return update, []
        merged_update = add_screenings(update, [_parse_detection_update(row) for row in rows])
        return merged_update, [row["reject_id"] for row in rows]

    def list_missing_frame_paths(self, deployment: str) -> list[str]:
        """Return the paths of `deployment` whose newest boxes matched no stored frame."""
        self._refresh_index()
        return [
            rows[-1]["source"]
            for (row_deployment, _), rows in self._rows_by_path.items()
            if row_deployment == deployment and rows[-1]["reason"] == MISSING_FRAME_REASON
        ]

    def get_newest_update(self, deployment: str, path: str) -> DetectionUpdate:
        return _parse_detection_update(self._rows_by_path[deployment, normalize_path(path)][-1])

    def _find_pending_path_keys(self, record: AnyInputRecord) -> list[_PathKey]:
        """Return the indexed paths with which the path of a readable `record` ends."""
        if isinstance(record, ReadFailure) or not record.data:
            return []
        keys = ((record.deployment, suffix) for suffix in _iterate_path_suffixes(record.source))
        return [key for key in keys if key in self._rows_by_path]

    def _refresh_index(self) -> None:
        """Apply the difference between the table and the index, so that only changed rows reach Python."""
        table_version = self._rejects.refresh()
        if table_version == self._table_version:
            return
        reasons = [MISSING_FRAME_REASON, AMBIGUOUS_FRAME_REASON]
        current_rows = self._rejects.read_by_reasons(reasons, _INDEXED_COLUMNS)
        indexed_rows = current_rows[:0] if self._indexed_rows is None else self._indexed_rows
        for row in indexed_rows.join(current_rows, _ROW_VERSION_COLUMNS, join_type="left anti").to_pylist():
            self._remove_from_index(row)
        for row in current_rows.join(indexed_rows, _ROW_VERSION_COLUMNS, join_type="left anti").to_pylist():
            path_rows = self._rows_by_path.setdefault(_build_path_key(row), [])
            insort(path_rows, row, key=itemgetter("rejected_at"))
        self._indexed_rows = current_rows.drop_columns("meta")
        self._table_version = table_version

    def _remove_from_index(self, removed_row: Row) -> None:
        key = _build_path_key(removed_row)
        path_rows = self._rows_by_path.pop(key, [])
        remaining_rows = [row for row in path_rows if row["reject_id"] != removed_row["reject_id"]]
        if remaining_rows:
            self._rows_by_path[key] = remaining_rows


def _parse_detection_update(reject_row: Row) -> DetectionUpdate:
    update = parse_header(reject_row["meta"], b"", reject_row["source"])
    assert isinstance(update, DetectionUpdate)
    # A rename changes the column, but not the header.
    return replace(update, deployment=reject_row["deployment"])


def _build_path_key(reject_row: Row) -> _PathKey:
    return reject_row["deployment"], normalize_path(reject_row["source"])


def _iterate_path_suffixes(path: str) -> Iterator[str]:
    parts = normalize_path(path).split("/")
    return ("/".join(parts[index:]) for index in range(len(parts)))
