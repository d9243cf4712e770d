"""Hashes an image's content, and tells whether an equal hash is evidence of one exposure.

The hashes go into image ids, so they are a stored format.
"""

import hashlib
from contextlib import suppress

import numpy as np

from taxastream.errors import BadImageError
from taxastream.media.containers import PNG_START, iterate_pixel_data
from taxastream.media.decoding import decode_full_size, decode_image

_HASH_LENGTH = 32
_MIN_DISTINCTIVE_PIXELS = 32 * 32
_MIN_CONTRAST_LEVELS = 16
_MIN_CONTRASTING_PIXELS = 16
# A camera draws the same logo and name into a strip at the top or the bottom of every black frame.
_INFO_STRIP_FRACTION = 0.12


def compute_content_hash(data: bytes) -> str:
    """Hash the encoded pixels without the metadata. No decoder runs, so no upgrade can change the hash."""
    digest = hashlib.sha256()
    for part in iterate_pixel_data(data):
        digest.update(part)
    return digest.hexdigest()[:_HASH_LENGTH]


def compute_pixel_hash(data: bytes) -> str:
    """Hash the decoded pixels of a PNG that a reader encoded itself, whose bytes depend on the encoder.

    Any other file gets its content hash.
    """
    if data.startswith(PNG_START):
        with suppress(BadImageError):
            image = decode_full_size(data)
            return compute_file_hash(repr(image.size).encode() + image.tobytes())
    return compute_content_hash(data)


def compute_file_hash(data: bytes) -> str:
    """Hash every byte of `data`, including its metadata."""
    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


def is_distinctive(data: bytes) -> bool:
    """Return False for a tiny, uniform or undecodable image, which two exposures could both produce."""
    try:
        decoded = decode_image(data)
    except BadImageError:
        return False
    width, height = decoded.full_size
    if width * height < _MIN_DISTINCTIVE_PIXELS:
        return False
    grey_levels = np.asarray(decoded.image.convert("L"))
    strip_height = int(len(grey_levels) * _INFO_STRIP_FRACTION)
    scene = grey_levels[strip_height : len(grey_levels) - strip_height].astype(np.int16)
    is_contrasting = np.abs(scene - int(np.median(scene))) >= _MIN_CONTRAST_LEVELS
    return bool(np.count_nonzero(is_contrasting) >= _MIN_CONTRASTING_PIXELS)
