"""The table `rejects`, with one row per input that could not be classified."""

import uuid
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import override

import pyarrow as pa

from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.predicates import quote_literal
from taxastream.storage.table_directory import REMOVAL_RECORD_PREFIX


class RejectRepository(KeyedDeltaTable):
    table_name = "rejects"

    def read_sources(self) -> set[str]:
        """Return the `source` of every reject, open or not."""
        return set(self.read_rows(columns=["source"])["source"].to_pylist())

    def read_by_reasons(self, reasons: Collection[str], columns: Sequence[str]) -> pa.Table:
        return self.read_rows(f"reason IN ({', '.join(map(quote_literal, reasons))})", columns)

    @override
    def _record_removed_rows(self, removed_rows: pa.Table, removed_at: datetime) -> None:
        """Write a removal record. With no `past_` table, only that keeps a repair from restoring them."""
        if not removed_rows:
            return
        reject_ids = removed_rows["reject_id"].to_pylist()
        written_times_us = removed_rows["rejected_at"].cast(pa.int64()).fill_null(0).to_pylist()
        record = {
            "removed_us": pa.scalar(removed_at).value,
            "written_us": dict(zip(reject_ids, written_times_us, strict=True)),
        }
        self._directory.write_record(REMOVAL_RECORD_PREFIX + uuid.uuid4().hex, record)
