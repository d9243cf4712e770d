"""Builds the rows of `rejects`, and closes those that no prediction can close by its id."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa

from taxastream.domain.records import AnyInputRecord
from taxastream.pipeline.identification import IdentifiedRecord, identify_record
from taxastream.sources.message import serialize_header
from taxastream.storage.repositories.rejects import RejectRepository
from taxastream.storage.schemas import REJECTS, Row


@dataclass(frozen=True, slots=True)
class RejectedInput:
    identified: IdentifiedRecord
    reason: str


def build_reject_row(identified: IdentifiedRecord, reason: str) -> Row:
    """Keep the record's header and bytes, from which `taxastream retry` rebuilds it."""
    record = identified.record
    return {
        "reject_id": _compute_reject_id(identified),
        "image_id": identified.image_id,
        "deployment": record.deployment,
        "source": record.source,
        "reason": reason,
        "sample_id": record.sample_id,
        "meta": serialize_header(record),
        "rejected_at": datetime.now(UTC),
        "bytes": record.data,
    }


def serialize_rejects(rejects: Sequence[RejectedInput]) -> pa.Table:
    rows = [build_reject_row(reject.identified, reject.reason) for reject in rejects]
    return pa.Table.from_pylist(rows, REJECTS)


class PlaceholderRejects:
    """Closes the rejects that were stored with no bytes, as for a locked file.

    Without the bytes the image's id is unknown, so its later prediction does not close such a reject.
    """

    def __init__(self, rejects: RejectRepository) -> None:
        self._rejects = rejects
        self._table_version = -1
        self._rejected_sources: set[str] = set()

    def remove_resolved_rejects(self, stored_records: Sequence[AnyInputRecord]) -> None:
        """Remove the placeholder of each of `stored_records` that has now arrived with its bytes."""
        table_version = self._rejects.refresh()
        if table_version != self._table_version:
            self._table_version = table_version
            self._rejected_sources = self._rejects.read_sources()
        placeholder_ids = [
            _compute_reject_id(identify_record(record.replace_data(b"")))
            for record in stored_records
            if record.source in self._rejected_sources and record.data
        ]
        if placeholder_ids:
            self._rejects.remove_keys(self._rejects.find_stored_keys(placeholder_ids))


def _compute_reject_id(identified: IdentifiedRecord) -> str:
    # Each file is an input to account for, even if its image id equals another's. With no bytes, only the
    # whole path tells two files apart.
    record = identified.record
    file_key = record.file_name if record.data else record.source
    return f"{identified.image_id}-{hashlib.sha256(file_key.encode()).hexdigest()[:12]}"
