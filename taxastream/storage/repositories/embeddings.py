"""The tables `embeddings`, with one vector per image or box and embedder, and `embedders`."""

import hashlib
from collections.abc import Collection, Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.storage.delta_tables import WRITER_PROPERTIES, open_table, table_exists
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate, quote_literal
from taxastream.storage.schemas import EMBEDDERS, Row

_VECTOR_DTYPE = np.dtype("<f2")


class EmbedderRepository(KeyedDeltaTable):
    table_name = "embedders"


class EmbeddingRepository(KeyedDeltaTable):
    """Removals bypass `remove_rows`, which reads the rows into memory: there may be gigabytes."""

    table_name = "embeddings"

    def append_vectors(self, embedder_id: str, region_rows: Sequence[Row], vectors: np.ndarray) -> None:
        """Store (regions, features) `vectors` in one commit, each with the columns of its region's row."""
        rows = [
            {
                **row,
                "embedding_id": _compute_embedding_id(embedder_id, row["image_id"], row["detection_id"]),
                "embedder_id": embedder_id,
                "vector": vector.tobytes(),
            }
            for row, vector in zip(region_rows, vectors.astype(_VECTOR_DTYPE), strict=True)
        ]
        self.append_rows(rows)

    def remove_old_rows(self, embedder_ids: Collection[str], stored_before: datetime) -> int:
        """Delete the rows of `embedder_ids` that are older than `stored_before`, and return how many."""
        is_old = _build_before_predicate("stored_at", stored_before)
        predicate = f"{build_in_predicate('embedder_id', embedder_ids)} AND {is_old}"
        self.refresh()
        metrics = self.delta.delete(predicate, writer_properties=WRITER_PROPERTIES)
        self._directory.record_commit(self.delta.version())
        return metrics.get("num_deleted_rows", 0)

    def remove_old_keys(self, keys: pa.Table, stored_before: datetime) -> int:
        """Delete the rows that have an `embedding_id` of `keys` and are older. Return how many."""
        # The bound on time keeps the merge from conflicting with appends.
        predicate = (
            f"t.embedding_id = s.embedding_id AND {_build_before_predicate('t.stored_at', stored_before)}"
        )
        self.refresh()
        merge = self.delta.merge(
            keys, predicate, source_alias="s", target_alias="t", writer_properties=WRITER_PROPERTIES
        )
        metrics = merge.when_matched_delete().execute()
        self._directory.record_commit(self.delta.version())
        return metrics["num_target_rows_deleted"]


def open_lazy_repository[Repository: KeyedDeltaTable](
    repository_type: type[Repository], workspace: Workspace
) -> Repository:
    """Create the table only if it is missing, since that takes a lock for which the feed's writers wait."""
    should_create = not table_exists(workspace.tables, repository_type.table_name)
    return repository_type(workspace.tables, should_create=should_create)


def read_embedder_rows(workspace: Workspace, model_name: str) -> list[Row]:
    """Return the rows of `embedders` for `model_name` without their `projection`, newest first."""
    table = open_table(workspace.tables, "embedders")
    if table is None:
        return []
    columns = [name for name in EMBEDDERS.names if name != "projection"]
    rows = pa.table(table.scan(columns, predicate=build_equality_predicate("model_name", model_name)))
    return sorted(rows.to_pylist(), key=lambda row: (row["stored_at"], row["embedder_id"]), reverse=True)


def read_projection(workspace: Workspace, embedder_id: str) -> bytes | None:
    repository = EmbedderRepository(workspace.tables, should_create=False)
    [row] = repository.read_by_keys([embedder_id], ["projection"]).to_pylist()
    return row["projection"]


def decode_vectors(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a non-empty `vector` column of one embedder to (rows, features) float32."""
    vector_type = pa.binary(len(column[0].as_py()))
    vectors = column.cast(pa.large_binary()).combine_chunks().cast(vector_type)
    feature_count = vector_type.byte_width // _VECTOR_DTYPE.itemsize
    components = np.frombuffer(vectors.buffers()[1], _VECTOR_DTYPE, len(vectors) * feature_count)
    return components.reshape(-1, feature_count).astype(np.float32)


def _compute_embedding_id(embedder_id: str, image_id: str, detection_id: str | None) -> str:
    """Return a key that starts with the image's time, so that the duplicate check skips most files."""
    digest = hashlib.sha256(f"{embedder_id} {detection_id or image_id}".encode()).hexdigest()
    return f"{ImageId(image_id).clock_prefix}-{digest[:24]}"


def _build_before_predicate(column: str, time: datetime) -> str:
    return f"{column} < {quote_literal(time.isoformat())}"
