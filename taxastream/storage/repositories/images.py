"""The table `images`, which holds the encoded bytes of each image until they expire."""

from collections.abc import Collection, Iterator
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_table
from taxastream.storage.keyed_table import KeyedDeltaTable, Revision
from taxastream.storage.predicates import build_in_predicate
from taxastream.storage.schemas import Row, replace_column

# The table has each image's dimensions, but not its size in bytes.
_MAX_PIXELS_PER_SCAN = 200_000_000
_IDS_PER_SCAN = 2000
# A row may hold megabytes, and the conversion to Python copies them.
_ROWS_PER_CONVERSION = 64


class ImageRepository(KeyedDeltaTable):
    table_name = "images"

    def read_images(self, image_ids: Collection[str]) -> Iterator[Row]:
        """Refresh, and yield the rows in no particular order. An expired image has none."""
        self.refresh()
        return _scan_images(self.delta, image_ids)

    def replace_originals(self, rows: pa.Table) -> None:
        """Replace the stored original of each of `rows` that is `reduced` by that row's bytes."""
        copies = rows.filter(rows["reduced"])

        def copy_reduced_bytes(stored_rows: pa.Table) -> Revision:
            copy_indexes = pc.index_in(stored_rows["image_id"], copies["image_id"].combine_chunks())
            changed_rows = replace_column(stored_rows, "bytes", copies["bytes"].take(copy_indexes))
            return Revision(replace_column(changed_rows, "reduced", True))

        for image_ids in split_by_pixel_count(copies):
            self.revise_rows(f"{self._build_key_predicate(image_ids)} AND NOT reduced", copy_reduced_bytes)


def split_by_pixel_count(rows: pa.Table) -> Iterator[list[str]]:
    """Yield the `image_id` of `rows` in order, in groups that fit in memory by `width` and `height`."""
    image_ids: list[str] = []
    pixel_count = 0
    for row in rows.select(["image_id", "width", "height"]).to_pylist():
        image_ids.append(row["image_id"])
        pixel_count += (row["width"] or 0) * (row["height"] or 0)
        if pixel_count >= _MAX_PIXELS_PER_SCAN or len(image_ids) >= _IDS_PER_SCAN:
            yield image_ids
            image_ids = []
            pixel_count = 0
    if image_ids:
        yield image_ids


def read_stored_images(workspace: Workspace, image_ids: Collection[str]) -> Iterator[Row]:
    """Yield the rows of `images` in no particular order. An expired image has none."""
    table = open_table(workspace.tables, "images")
    if table is not None:
        yield from _scan_images(table, image_ids)


def _scan_images(table: DeltaTable, image_ids: Collection[str]) -> Iterator[Row]:
    for id_batch in batched(sorted(set(image_ids)), _IDS_PER_SCAN, strict=False):
        # A scan rereads the log of its snapshot, which a busy table cleans up during a long export.
        table.update_incremental()
        for batch in table.scan(predicate=build_in_predicate("image_id", id_batch)):
            rows = pa.record_batch(batch)
            for offset in range(0, len(rows), _ROWS_PER_CONVERSION):
                yield from rows.slice(offset, _ROWS_PER_CONVERSION).to_pylist()
