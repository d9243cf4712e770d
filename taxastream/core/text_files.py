"""Reads users' text files, within a size limit and in the encodings that common tools write."""

import gzip
import math
import zlib
from pathlib import Path

import charset_normalizer

from taxastream.errors import UserError

MAX_TEXT_BYTES = 256 * 2**20
# Without this list, a short Western European file can be detected as a Baltic one.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def read_limited_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read a file, decompressing a `.gz`. Raise `UserError` if it is unreadable or exceeds `max_bytes`."""
    try:
        file_size = path.stat().st_size
        if file_size <= max_bytes:
            is_compressed = path.suffix.lower() == ".gz"
            open_file = gzip.open if is_compressed else open
            # `read` allocates its whole argument. A pipe has the size 0, so only the limit bounds it.
            read_limit = max_bytes if is_compressed or not file_size else file_size
            with open_file(path, "rb") as file:
                content = file.read(read_limit + 1)
            if len(content) <= max_bytes:
                return content
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot read {path}: {cause}. Check the path, and that the file was copied completely."
        ) from error
    raise UserError(f"{path} is larger than the limit of {max_bytes >> 20} MB. Split it into several files.")


def read_text(path: Path) -> str:
    # A one-byte sample disables scoring, by which UTF-8 can lose to cp1252: the first valid encoding wins.
    matches = charset_normalizer.from_bytes(
        read_limited_bytes(path), steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS
    )
    return str(matches.best())
