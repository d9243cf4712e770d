"""In-memory fingerprint indexes, which look up keys and content hashes without scanning a table.

Both index the table's loaded version, and never refresh it.
"""

from collections.abc import Collection, Iterator
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from taxastream.storage.predicates import MAX_CHARACTER
from taxastream.storage.table_directory import TableDirectory, get_active_files

COMPARED_KEY_LENGTH = 30
"""How many characters of a key are compared with file statistics, which other writers truncate at 32."""

_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
_DEPLOYMENT_MASK = np.uint64(2**12 - 1)
_FILE_NUMBER_MASK = np.uint64(2**24 - 1)
# Compaction leaves entries of removed files behind. They are dropped when they outnumber the others.
_MIN_STALE_ENTRY_COUNT = 100_000


class _SortedRuns:
    """A multiset of uint64, as a few sorted arrays of decreasing length, so adding never sorts it all."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def add_values(self, values: np.ndarray) -> None:
        run = np.sort(values)
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        self._runs.append(run)

    def compute_hit_mask(self, lower_bounds: np.ndarray, upper_bounds: np.ndarray) -> np.ndarray:
        """Return (ranges,) booleans: whether each inclusive range holds a value."""
        has_hit = np.zeros(len(lower_bounds), bool)
        for run in self._runs:
            has_hit |= run.searchsorted(lower_bounds) < run.searchsorted(upper_bounds, "right")
        return has_hit

    def find_values_in_ranges(
        self, lower_bounds: np.ndarray, upper_bounds: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield non-empty arrays of the values in the inclusive ranges."""
        for run in self._runs:
            starts = run.searchsorted(lower_bounds)
            ends = run.searchsorted(upper_bounds, "right")
            for range_index in np.flatnonzero(starts < ends):
                yield run[starts[range_index] : ends[range_index]]


class KeyIndex:
    """Rules out keys that a table does not hold, from 8 bytes per key of the files that it has read.

    A file is read only when its key range includes a searched key, and then only once. Keys start with
    their time, so a live feed reads almost nothing. A search that would need more than `max_key_count`
    fingerprints is left to the table itself.
    """

    def __init__(self, table: DeltaTable, key_column: str, max_key_count: int = 32_000_000) -> None:
        self._table = table
        self._key_column = key_column
        self._max_key_count = max_key_count
        self._directory = TableDirectory.from_table(table)
        self._fingerprints = _SortedRuns()
        self._indexed_row_counts: dict[str, int] = {}
        self._statistics_version = -1

    def find_candidate_keys(self, keys: Collection[str]) -> list[str]:
        """Return, sorted, all of `keys` that the table holds, and rarely others."""
        matching_keys = self._match_fingerprints(keys, ignored_bits=np.uint64(0))
        return sorted(keys) if matching_keys is None else matching_keys

    def find_ids_under_any_deployment(self, image_ids: Collection[str]) -> list[str]:
        """Return those of `image_ids` that the table holds with the same or another deployment hash.

        Under one id in 100 million is a false positive. A search that is too wide finds nothing.
        """
        return self._match_fingerprints(image_ids, ignored_bits=_DEPLOYMENT_MASK) or []

    def _match_fingerprints(self, keys: Collection[str], ignored_bits: np.uint64) -> list[str] | None:
        """Return the keys whose fingerprints are indexed, or None if the search is too wide."""
        if not keys:
            return []
        sorted_keys = sorted(keys)
        required_row_counts = self._find_overlapping_files(sorted_keys)
        if sum(required_row_counts.values()) > self._max_key_count:
            return None
        if sum((self._indexed_row_counts | required_row_counts).values()) > self._max_key_count:
            self._fingerprints = _SortedRuns()
            self._indexed_row_counts = {}
        for path in required_row_counts.keys() - self._indexed_row_counts.keys():
            self._index_data_file(path)
        fingerprints = _compute_key_fingerprints(pa.array(sorted_keys, pa.string()))
        hit_mask = self._fingerprints.compute_hit_mask(
            fingerprints & ~ignored_bits, fingerprints | ignored_bits
        )
        return [key for key, is_hit in zip(sorted_keys, hit_mask, strict=True) if is_hit]

    def _find_overlapping_files(self, sorted_keys: list[str]) -> dict[str, int]:
        """Return, by quoted path, the row count of each file whose key range includes one of the keys."""
        if self._statistics_version != self._table.version():
            self._load_file_statistics()
        truncated_keys = np.array(sorted_keys, f"U{COMPARED_KEY_LENGTH}")
        starts = truncated_keys.searchsorted(self._min_keys, "left")
        ends = truncated_keys.searchsorted(self._max_keys, "right")
        files = self._files.filter(starts < ends)
        return dict(zip(files["path"].to_pylist(), files["row_count"].to_pylist(), strict=True))

    def _load_file_statistics(self) -> None:
        actions = pa.table(self._table.get_add_actions(flatten=True))
        paths = actions["path"].cast(pa.string())
        self._files = pa.table({"path": paths, "row_count": actions["num_records"].fill_null(0)})
        self._min_keys = _get_key_bounds(actions, f"min.{self._key_column}", default_bound="")
        self._max_keys = _get_key_bounds(actions, f"max.{self._key_column}", default_bound=MAX_CHARACTER)
        self._statistics_version = self._table.version()

    def _index_data_file(self, quoted_path: str) -> None:
        with self._directory.open_parquet_file(unquote(quoted_path)) as file:
            for batch in file.iter_batches(columns=[self._key_column], use_threads=False):
                self._fingerprints.add_values(_compute_key_fingerprints(batch[self._key_column]))
            self._indexed_row_counts[quoted_path] = file.metadata.num_rows


class ContentHashIndex:
    """Finds rows by `content_hash`, which Delta's statistics cannot prune.

    It holds 8 bytes per row: 40 bits of the hash, and the number of the row's Parquet file. The first
    search reads that column of every file. Later ones read only new files and those with a hit.
    """

    def __init__(self, table: DeltaTable) -> None:
        self._table = table
        self._directory = TableDirectory.from_table(table)
        self._clear_entries()

    def find_image_ids(self, content_hashes: Collection[str]) -> dict[str, set[str]]:
        """Return the image ids for each of `content_hashes` that the table holds."""
        if self._indexed_version != self._table.version():
            self._index_new_files()
        searched_hashes = pa.array(list(content_hashes), pa.string())
        fingerprints = _compute_content_fingerprints(searched_hashes)
        file_numbers: set[int] = set()
        for entries in self._entries.find_values_in_ranges(fingerprints, fingerprints | _FILE_NUMBER_MASK):
            file_numbers.update(np.unique(entries & _FILE_NUMBER_MASK).tolist())
        matching_paths = {self._paths_by_number[file_number] for file_number in file_numbers}
        ids_by_hash: dict[str, set[str]] = {}
        for path in matching_paths & self._active_paths:
            rows = self._read_string_columns(path, ["image_id", "content_hash"])
            for row in rows.filter(pc.is_in(rows["content_hash"], searched_hashes)).to_pylist():
                ids_by_hash.setdefault(row["content_hash"], set()).add(row["image_id"])
        return ids_by_hash

    def _clear_entries(self) -> None:
        self._indexed_version = -1
        self._entries = _SortedRuns()
        self._paths_by_number: list[str] = []
        self._active_paths: set[str] = set()
        self._entry_counts: dict[str, int] = {}

    def _index_new_files(self) -> None:
        active_paths = set(get_active_files(self._table))
        stale_count = sum(count for path, count in self._entry_counts.items() if path not in active_paths)
        active_count = sum(self._entry_counts.values()) - stale_count
        if stale_count > max(active_count, _MIN_STALE_ENTRY_COUNT):
            self._clear_entries()
        for path in active_paths - self._entry_counts.keys():
            rows = self._read_string_columns(path, ["content_hash"])
            content_hashes = rows["content_hash"].drop_null().combine_chunks()
            file_number = np.uint64(len(self._paths_by_number))
            self._entries.add_values(_compute_content_fingerprints(content_hashes) | file_number)
            self._paths_by_number.append(path)
            self._entry_counts[path] = len(content_hashes)
        self._active_paths = active_paths
        self._indexed_version = self._table.version()

    def _read_string_columns(self, path: str, columns: list[str]) -> pa.Table:
        with self._directory.open_parquet_file(path) as file:
            rows = file.read(columns, use_threads=False)
        return rows.cast(pa.schema(dict.fromkeys(columns, pa.string())))


def _get_key_bounds(add_actions: pa.Table, statistic_column: str, default_bound: str) -> np.ndarray:
    """Return (files,) truncated keys, with `default_bound` for a file that has no statistics."""
    if statistic_column in add_actions.column_names:
        bounds = add_actions[statistic_column].cast(pa.string()).fill_null(default_bound).to_pylist()
    else:
        bounds = [default_bound] * len(add_actions)
    return np.array(bounds, f"U{COMPARED_KEY_LENGTH}")


def _compute_key_fingerprints(keys: pa.Array) -> np.ndarray:
    """Hash the last 24 characters of each key to (keys,) uint64.

    The low 12 bits depend only on the last 8 characters, which in an image id are the deployment hash.
    """
    padded_keys = pc.ascii_lpad(keys.cast(pa.string()), 24).cast(pa.binary())
    words = _hash_64_bit_words(pc.binary_slice(padded_keys, -24), word_count=3)
    high_bits = (words[:, 0] + words[:, 1]) & ~_DEPLOYMENT_MASK
    return high_bits | (words[:, 2] >> np.uint64(52))


def _compute_content_fingerprints(content_hashes: pa.Array) -> np.ndarray:
    """Hash the first 16 characters of each to (hashes,) uint64, whose low 24 bits are zero."""
    if not len(content_hashes):
        return np.empty(0, np.uint64)
    padded_hashes = pc.ascii_rpad(content_hashes, 16).cast(pa.binary())
    words = _hash_64_bit_words(pc.binary_slice(padded_hashes, 0, 16), word_count=2)
    return (words[:, 0] + words[:, 1]) & ~_FILE_NUMBER_MASK


def _hash_64_bit_words(byte_strings: pa.Array, word_count: int) -> np.ndarray:
    """Split strings of `8 * word_count` bytes into words, and hash each: (strings, word_count) uint64."""
    data_buffer = byte_strings.cast(pa.binary(8 * word_count)).buffers()[1]
    words = np.frombuffer(data_buffer, np.uint64, word_count * len(byte_strings)).reshape(-1, word_count)
    return (words ^ (words >> np.uint64(29))) * _HASH_MULTIPLIERS[:word_count]
