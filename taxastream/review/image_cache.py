"""Reads stored images a page at a time, for a browser that requests them one by one."""

import threading
from collections.abc import Sequence
from itertools import batched

from cachetools import LRUCache

from taxastream.core.workspace import Workspace
from taxastream.storage.repositories.images import read_stored_images

PAGE_SIZE = 24
"""The number of cards that the browser shows at once."""

# An unclassified frame is stored at its original size, so a page can have hundreds of megabytes.
_MAX_CACHED_BYTES = 256 * 2**20
_MIN_ENTRY_BYTES = _MAX_CACHED_BYTES // (20 * PAGE_SIZE)
_MAX_REGISTERED_IMAGES = 10_000
# Delta skips files and pages by each id only in a list of up to 20. For a longer one it has just the range.
_IDS_PER_SCAN = 12
_NOT_STORED = b""


def split_ids_into_scans(image_ids: Sequence[str]) -> list[tuple[str, ...]]:
    """Group `image_ids` into the id lists of Delta scans.

    The ids of one page may lie anywhere in a table. A longer list is taken to be of neighbours, for which
    one scan of their range is fastest.
    """
    scan_size = _IDS_PER_SCAN if len(image_ids) <= PAGE_SIZE else len(image_ids)
    return list(batched(sorted(image_ids), scan_size, strict=False))


class ImageCache:
    """An LRU cache of stored image files by image id. Thread-safe."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._cache_lock = threading.Lock()
        # A separate lock, so that a cache hit does not wait for a table read.
        self._read_lock = threading.Lock()
        self._page_ids_by_image: LRUCache[str, Sequence[str]] = LRUCache(_MAX_REGISTERED_IMAGES)
        self._bytes_by_image: LRUCache[str, bytes] = LRUCache(
            _MAX_CACHED_BYTES, getsizeof=lambda data: max(len(data), _MIN_ENTRY_BYTES)
        )

    def register_pages(self, image_ids: Sequence[str]) -> None:
        """Split `image_ids` into pages, so that the first request for an image reads its whole page."""
        with self._cache_lock:
            for page_ids in batched(image_ids, PAGE_SIZE, strict=False):
                self._page_ids_by_image.update(dict.fromkeys(page_ids, page_ids))

    def load_image(self, image_id: str) -> bytes | None:
        """Return the stored file, or None if it has expired or was never stored."""
        data = self._get_cached_bytes(image_id)
        if data is None:
            with self._read_lock:
                # Another thread may have read the page meanwhile.
                data = self._get_cached_bytes(image_id)
                if data is None:
                    data = self._read_page_of_image(image_id)[image_id]
        return data or None

    def _get_cached_bytes(self, image_id: str) -> bytes | None:
        with self._cache_lock:
            return self._bytes_by_image.get(image_id)

    def _read_page_of_image(self, image_id: str) -> dict[str, bytes]:
        """Read, cache and return the uncached images of the page that has `image_id`."""
        with self._cache_lock:
            page_ids = self._page_ids_by_image.get(image_id, [image_id])
            uncached_ids = [page_id for page_id in page_ids if page_id not in self._bytes_by_image]
        bytes_by_image = dict.fromkeys(uncached_ids, _NOT_STORED)
        for scan_ids in split_ids_into_scans(uncached_ids):
            for row in read_stored_images(self._workspace, scan_ids):
                bytes_by_image[row["image_id"]] = row["bytes"] or _NOT_STORED
        with self._cache_lock:
            self._bytes_by_image.update(bytes_by_image)
        return bytes_by_image
