"""The search index of one embedder: a memory-mapped FAISS segment per data file of `embeddings`.

Data files are immutable, so a segment never changes. Opening the index builds the segments of new files and
deletes those of removed ones. So it equals the table through appends, compaction, expiry and restores, with
no lock and no state of its own.
"""

import hashlib
import io
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.atomic_io import write_atomically
from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_table, translate_damage_errors
from taxastream.storage.repositories.embeddings import decode_vectors
from taxastream.storage.table_directory import TableDirectory, get_active_files

_SEGMENT_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("embedder_id", "image_id", "boxes_id", "detection_id"), pa.string()),
        "score": pa.float64(),
        "vector": pa.large_binary(),
    }
)
# A key is an image id, this separator and the `boxes_id`. The next character ends an image's key range.
_KEY_SEPARATOR = " "
_KEY_RANGE_END = "!"


class Neighbor(NamedTuple):
    similarity: float
    image_id: str
    boxes_id: str | None
    detection_id: str | None


class StoredVector(NamedTuple):
    detection_id: str | None
    vector: np.ndarray


@dataclass(frozen=True)
class _Segment:
    entries: np.ndarray
    """(rows,) with the byte strings `key` and `detection_id`. By key, then by descending detector score."""
    vectors: faiss.Index

    def search_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return (keys,): the index of the first entry that is not less than each of the byte strings."""
        stored_keys = self.entries["key"]
        # With another dtype, NumPy would convert the whole memory map.
        truncated_keys = keys.astype(stored_keys.dtype)
        row_indexes = stored_keys.searchsorted(truncated_keys)
        is_truncated = truncated_keys != keys
        row_indexes[is_truncated] = stored_keys.searchsorted(truncated_keys[is_truncated], "right")
        return row_indexes

    def build_image_mask(self, image_ids: np.ndarray) -> np.ndarray:
        """Return (rows,) bool: whether each entry belongs to one of the unique byte strings `image_ids`."""
        boundaries = np.zeros(len(self.entries) + 1, np.int32)
        np.add.at(boundaries, self.search_keys(image_ids + _KEY_SEPARATOR.encode()), 1)
        np.add.at(boundaries, self.search_keys(image_ids + _KEY_RANGE_END.encode()), -1)
        return boundaries[:-1].cumsum() > 0

    def create_neighbor(self, row_index: int, similarity: float) -> Neighbor:
        key, detection_id = (value.decode() for value in self.entries[row_index].item())
        image_id, _, boxes_id = key.rpartition(_KEY_SEPARATOR)
        return Neighbor(similarity, image_id, boxes_id or None, detection_id or None)


class VectorIndex:
    """The vectors that one embedder had when this was created. Several threads may use it at once."""

    def __init__(self, workspace: Workspace, embedder_id: str) -> None:
        self._workspace = workspace
        self._embedder_id = embedder_id
        self._directory = get_index_directory(workspace, embedder_id)
        # Listed before the table is opened, so that no segment of a later version is taken for obsolete.
        cached_paths = list(self._directory.glob("segment-*"))
        table = open_table(workspace.tables, "embeddings")
        data_paths = {_get_segment_name(path): path for path in (get_active_files(table) if table else ())}
        segments = [self._load_segment(data_paths[name]) for name in sorted(data_paths)]
        self._segments = [segment for segment in segments if segment]
        for path in cached_paths:
            if path.stem not in data_paths:
                with suppress(OSError):
                    path.unlink()

    @property
    def vector_count(self) -> int:
        return sum(len(segment.entries) for segment in self._segments)

    def compute_stored_mask(self, images: pa.Table) -> np.ndarray:
        """Return (images,) bool: whether each `image_id` has vectors for its `boxes_id`."""
        return self._locate_images(images)[0] >= 0

    def read_vectors(self, images: pa.Table) -> dict[str, StoredVector]:
        """Return, by `image_id`, the vector of each whole image, or of its box with the highest score."""
        segment_indexes, row_indexes = self._locate_images(images)
        stored_vectors = {}
        for segment_index, segment in enumerate(self._segments):
            segment_rows = row_indexes[segment_indexes == segment_index]
            vectors = segment.vectors.reconstruct_batch(segment_rows)
            for row_index, vector in zip(segment_rows, vectors, strict=True):
                entry = segment.create_neighbor(row_index, similarity=1.0)
                stored_vectors[entry.image_id] = StoredVector(entry.detection_id, vector)
        return stored_vectors

    def search_neighbors(
        self,
        queries: np.ndarray,
        neighbor_count: int,
        excluded_ids: Iterable[str] = (),
        allowed_ids: Iterable[str] | None = None,
    ) -> list[Neighbor]:
        """Return the entries with the highest inner product with any of (queries, features), nearest first.

        Args:
            allowed_ids: If given, only these images are searched.
        """
        excluded_keys = _encode_strings(list(set(excluded_ids)))
        allowed_keys = None if allowed_ids is None else _encode_strings(sorted(set(allowed_ids)))
        candidates = []
        for segment_index, segment in enumerate(self._segments):
            is_searched = ~segment.build_image_mask(excluded_keys)
            if allowed_keys is not None:
                is_searched &= segment.build_image_mask(allowed_keys)
            bitmap = np.packbits(is_searched, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            parameters = faiss.SearchParameters(sel=selector)  # type: ignore[call-arg]
            result_count = min(neighbor_count, len(is_searched))
            similarities, row_indexes = segment.vectors.search(queries, result_count, params=parameters)
            # In ascending order, so that of a row's several similarities the highest is kept.
            order = similarities.argsort(axis=None)
            best_similarities = dict(zip(row_indexes.flat[order], similarities.flat[order], strict=True))
            best_similarities.pop(-1, None)
            candidates += [(value, segment_index, row) for row, value in best_similarities.items()]
        candidates.sort(reverse=True)
        return [
            self._segments[segment_index].create_neighbor(row_index, float(similarity))
            for similarity, segment_index, row_index in candidates[:neighbor_count]
        ]

    def _locate_images(self, images: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the (images,) indexes of each image's segment, or -1, and of its first entry there."""
        segment_indexes = np.full(len(images), -1)
        row_indexes = np.zeros(len(images), np.int64)
        keys = _encode_strings(_build_keys(images).to_pylist())
        # Sorted keys make the binary searches several times faster.
        remaining_indexes = keys.argsort()
        segments_by_size = sorted(enumerate(self._segments), key=lambda item: -len(item[1].entries))
        for segment_index, segment in segments_by_size:
            remaining_keys = keys[remaining_indexes]
            positions = segment.search_keys(remaining_keys).clip(max=len(segment.entries) - 1)
            is_found = segment.entries["key"][positions] == remaining_keys
            segment_indexes[remaining_indexes[is_found]] = segment_index
            row_indexes[remaining_indexes[is_found]] = positions[is_found]
            remaining_indexes = remaining_indexes[~is_found]
        return segment_indexes, row_indexes

    def _load_segment(self, data_path: str) -> _Segment | None:
        """Map the segment of a data file, or build it. Return None if the file has no row of the embedder."""
        entries_path = self._directory / f"{_get_segment_name(data_path)}.npy"
        # A missing, truncated or unreadable file is built again.
        with suppress(OSError, ValueError, EOFError, RuntimeError):
            return _map_segment(entries_path)
        segment = self._build_segment(data_path)
        # A read-only or full cache only makes each query slower.
        with suppress(OSError, RuntimeError):
            _save_segment(segment, entries_path)
            return _map_segment(entries_path)
        return segment

    def _build_segment(self, data_path: str) -> _Segment | None:
        tables_location = self._workspace.tables
        with (
            translate_damage_errors(tables_location, ["embeddings"]),
            TableDirectory(tables_location, "embeddings").open_parquet_file(data_path) as file,
        ):
            embedder_ids = file.read(["embedder_id"])["embedder_id"].cast(pa.string())
            is_selected = pc.equal(embedder_ids, self._embedder_id)
            if not pc.any(is_selected).as_py():
                return None
            rows = file.read(_SEGMENT_SCHEMA.names).cast(_SEGMENT_SCHEMA).filter(is_selected)
        rows = rows.append_column("key", _build_keys(rows))
        rows = rows.sort_by([("key", "ascending"), ("score", "descending"), ("detection_id", "ascending")])
        columns = [_encode_strings(rows[name].fill_null("").to_pylist()) for name in ("key", "detection_id")]
        matrix = decode_vectors(rows["vector"])
        vectors = faiss.index_factory(matrix.shape[1], "SQfp16", faiss.METRIC_INNER_PRODUCT)
        vectors.add(matrix)
        return _Segment(np.rec.fromarrays(columns, names="key,detection_id").view(np.ndarray), vectors)


def get_index_directory(workspace: Workspace, embedder_id: str) -> Path:
    return workspace.cache / "embeddings" / embedder_id


def delete_index(workspace: Workspace, embedder_id: str) -> None:
    """Delete the embedder's cached files. A process that has them open can finish its search."""
    shutil.rmtree(get_index_directory(workspace, embedder_id), ignore_errors=True)


def _map_segment(entries_path: Path) -> _Segment | None:
    entries = np.asarray(np.load(entries_path, mmap_mode="r"))
    if not len(entries):
        return None
    vectors_path = str(entries_path.with_suffix(".faiss"))
    return _Segment(entries, faiss.read_index(vectors_path, faiss.IO_FLAG_MMAP_IFC))


def _save_segment(segment: _Segment | None, entries_path: Path) -> None:
    entries_path.parent.mkdir(parents=True, exist_ok=True)
    if segment:
        write_atomically(entries_path.with_suffix(".faiss"), faiss.serialize_index(segment.vectors).tobytes())
    buffer = io.BytesIO()
    np.save(buffer, segment.entries if segment else np.empty(0))
    write_atomically(entries_path, buffer.getvalue())


def _get_segment_name(data_path: str) -> str:
    return f"segment-{hashlib.sha256(data_path.encode()).hexdigest()[:24]}"


def _build_keys(images: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(images["image_id"], images["boxes_id"].fill_null(""), _KEY_SEPARATOR)


def _encode_strings(strings: Sequence[str]) -> np.ndarray:
    """Return (strings,) fixed-width byte strings."""
    return np.array([string.encode() for string in strings], np.bytes_)
