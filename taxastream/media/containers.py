"""Reads the structure of JPEG, PNG and TIFF files, to separate their pixel data from their metadata.

`iterate_pixel_data` feeds the content hash, so what it yields, even for a damaged file, is a stored format.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from taxastream.errors import BadImageError
from taxastream.media.decoding import MAX_SEGMENT_COUNT, decode_full_size, encode_png, open_image, read_exif

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER_PREFIX = 0xFF
_JPEG_START_OF_SCAN = 0xDA
_JPEG_END_OF_IMAGE = 0xD9
_JPEG_APP0 = 0xE0
_JPEG_COMMENT = 0xFE
_JPEG_METADATA_MARKERS = frozenset({*range(_JPEG_APP0, _JPEG_APP0 + 16), _JPEG_COMMENT})
# These two application segments say how to interpret the colours.
_JPEG_COLOUR_SIGNATURES = {_JPEG_APP0: b"JFIF\0", 0xEE: b"Adobe"}
# Skips stuffed bytes, fill bytes and the markers that can stand inside a scan.
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")

PNG_START = b"\x89PNG"
_PNG_SIGNATURE_LENGTH = 8
_PNG_CHUNK_HEADER_LENGTH = 8
_PNG_CHECKSUM_LENGTH = 4
_PNG_END_CHUNK = b"IEND"
_PNG_END_CHECKSUM = b"\xaeB`\x82"
_PNG_PIXEL_CHUNKS = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT"})
_PNG_PUBLISHED_CHUNKS = _PNG_PIXEL_CHUNKS | {b"gAMA", b"sRGB", _PNG_END_CHUNK}

_TIFF_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_TIFF_CLASSIC_VERSION = 42
_TIFF_BIG_VERSION = 43
_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_THUMBNAIL_OR_MASK_BITS = 0b101


def iterate_pixel_data(data: bytes) -> Iterator[bytes | memoryview]:
    """Yield the parts of a file that determine its pixels. A file of another format is one part."""
    if data.startswith(_JPEG_START):
        return _iterate_jpeg_pixel_data(data)
    if data.startswith(PNG_START):
        return _iterate_png_pixel_data(data)
    if data[:2] in _TIFF_BYTE_ORDERS:
        return _iterate_tiff_pixel_data(data)
    return iter([data])


def has_end_marker(data: bytes) -> bool | None:
    """Return whether a JPEG or a PNG reaches its closing marker, or None for a format that has none."""
    if data.startswith(_JPEG_START):
        *_, scans = _iterate_jpeg_pixel_data(data)
        return scans[-2:] == _JPEG_END
    if data.startswith(PNG_START):
        return data.rfind(_PNG_END_CHUNK + _PNG_END_CHECKSUM) > 0
    return None


def strip_metadata(data: bytes) -> tuple[bytes, str]:
    """Return the image without metadata that could reveal where it was taken, and its file suffix.

    A JPEG or an upright PNG keeps its encoded pixels bit for bit. Any other image becomes an upright PNG.
    """
    orientation = _read_nondefault_orientation(data)
    if data.startswith(_JPEG_START):
        return _strip_jpeg_metadata(data, orientation), "jpg"
    if orientation or not data.startswith(PNG_START):
        data = encode_png(ImageOps.exif_transpose(decode_full_size(data)))
    return _strip_png_metadata(data), "png"


def count_tiff_pages(data: bytes) -> int:
    """Return 1 for a file of another format. Thumbnails, pyramid levels and masks are not pages."""
    byte_order = _TIFF_BYTE_ORDERS.get(data[:2])
    if not byte_order:
        return 1
    page_count = 0
    # A damaged directory chain ends the count, and the decoder reports the damage if it matters.
    with suppress(struct.error, OverflowError):
        for subfile_type in _iterate_tiff_subfile_types(data, byte_order):
            if not subfile_type & _TIFF_THUMBNAIL_OR_MASK_BITS:
                page_count += 1
    return max(page_count, 1)


def _read_nondefault_orientation(data: bytes) -> int | None:
    try:
        orientation = read_exif(open_image(data)).get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's parsers raise many types on damaged metadata, which is dropped anyway.
        return None
    return orientation if orientation in range(2, 9) else None


def _parse_jpeg_segment(data: bytes, offset: int) -> tuple[int, int]:
    """Return the marker of the segment that starts at `offset`, and the offset at which it ends."""
    return data[offset + 1], offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])


def _iterate_jpeg_pixel_data(data: bytes) -> Iterator[bytes | memoryview]:
    """Yield each header segment that is not metadata, and then all scans as one part."""
    offset = len(_JPEG_START)
    for _ in range(MAX_SEGMENT_COUNT):
        if offset + 4 > len(data) or data[offset] != _JPEG_MARKER_PREFIX:
            break
        marker, end_offset = _parse_jpeg_segment(data, offset)
        if marker == _JPEG_START_OF_SCAN:
            break
        if marker == _JPEG_MARKER_PREFIX:  # A fill byte.
            offset += 1
            continue
        if marker not in _JPEG_METADATA_MARKERS:
            yield data[offset:end_offset]
        offset = end_offset
    # Cameras and taggers put previews and notes after the end marker. NumPy finds it ten times as fast as
    # `bytes.find`.
    scans = np.frombuffer(data, np.uint8)[offset:]
    end_indexes = np.flatnonzero((scans[:-1] == _JPEG_MARKER_PREFIX) & (scans[1:] == _JPEG_END_OF_IMAGE))
    if len(end_indexes):
        scans = scans[: end_indexes[0] + len(_JPEG_END)]
    yield scans.data


def _strip_jpeg_metadata(data: bytes, orientation: int | None) -> bytes:
    """Unlike the hash, search past the first scan: metadata can also stand between scans."""
    segments = []
    offset = len(_JPEG_START)
    while (start_offset := _find_jpeg_marker(data, offset)) < len(data):
        marker, offset = _parse_jpeg_segment(data, start_offset)
        if marker == _JPEG_END_OF_IMAGE:
            break
        if marker == _JPEG_START_OF_SCAN:
            offset = _find_jpeg_marker(data, offset)
        colour_signature = _JPEG_COLOUR_SIGNATURES.get(marker)
        is_colour_segment = colour_signature and data.startswith(colour_signature, start_offset + 4)
        if is_colour_segment or marker not in _JPEG_METADATA_MARKERS:
            segments.append(data[start_offset:offset])
    # Detection boxes refer to the upright frame, so the orientation has to stay.
    if orientation:
        starts_with_jfif = segments[0][1] == _JPEG_APP0
        segments.insert(1 if starts_with_jfif else 0, _build_orientation_segment(orientation))
    return b"".join([_JPEG_START, *segments, _JPEG_END])


def _find_jpeg_marker(data: bytes, offset: int) -> int:
    """Return the offset of the first marker from `offset` on, or `len(data)` if there is none."""
    match = _JPEG_MARKER_PATTERN.search(data, offset)
    return match.start() if match else len(data)


def _build_orientation_segment(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(orientation)
    payload = exif.tobytes()
    return b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload


def _parse_png_chunk(data: bytes, offset: int) -> tuple[bytes, int]:
    """Return the type of the chunk that starts at `offset`, and the offset at which it ends."""
    payload_length = int.from_bytes(data[offset : offset + 4])
    end_offset = offset + _PNG_CHUNK_HEADER_LENGTH + payload_length + _PNG_CHECKSUM_LENGTH
    return data[offset + 4 : offset + _PNG_CHUNK_HEADER_LENGTH], end_offset


def _iterate_png_pixel_data(data: bytes) -> Iterator[bytes]:
    """Yield the payload of each chunk that determines pixels, and all that lies past the chunk limit."""
    offset = _PNG_SIGNATURE_LENGTH
    for _ in range(MAX_SEGMENT_COUNT):
        chunk_type, end_offset = _parse_png_chunk(data, offset)
        payload_offset = offset + _PNG_CHUNK_HEADER_LENGTH
        if payload_offset > len(data) or chunk_type == _PNG_END_CHUNK:
            return
        if chunk_type in _PNG_PIXEL_CHUNKS:
            yield data[payload_offset : end_offset - _PNG_CHECKSUM_LENGTH]
        offset = end_offset
    yield data[offset:]


def _strip_png_metadata(data: bytes) -> bytes:
    parts = [data[:_PNG_SIGNATURE_LENGTH]]
    offset = _PNG_SIGNATURE_LENGTH
    while offset < len(data):
        chunk_type, end_offset = _parse_png_chunk(data, offset)
        if chunk_type in _PNG_PUBLISHED_CHUNKS:
            parts.append(data[offset:end_offset])
        if chunk_type == _PNG_END_CHUNK:
            break
        offset = end_offset
    return b"".join(parts)


def _iterate_tiff_pixel_data(data: bytes) -> Iterator[bytes]:
    """Yield the strips or tiles of the first page, or the whole file if they cannot be located."""
    try:
        spans = _locate_tiff_strips(data)
    except BadImageError, KeyError, TypeError, ValueError:
        spans = []
    # Strips that claim more bytes than the file holds are damage, and could take hours to hash.
    if not spans or sum(span.stop - span.start for span in spans) > len(data):
        yield data
        return
    for span in spans:
        yield data[span]


def _locate_tiff_strips(data: bytes) -> list[slice]:
    image = open_image(data)
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    tags = image.tag_v2
    offsets = tags.get(TiffImagePlugin.STRIPOFFSETS) or tags[TiffImagePlugin.TILEOFFSETS]
    lengths = tags.get(TiffImagePlugin.STRIPBYTECOUNTS) or tags[TiffImagePlugin.TILEBYTECOUNTS]
    return [
        slice(int(offset), int(offset) + int(length)) for offset, length in zip(offsets, lengths, strict=True)
    ]


def _iterate_tiff_subfile_types(data: bytes, byte_order: str) -> Iterator[int]:
    """Yield the NewSubfileType of each directory, or 0 for one that has none."""
    (version,) = struct.unpack_from(f"{byte_order}H", data, 2)
    if version not in (_TIFF_CLASSIC_VERSION, _TIFF_BIG_VERSION):
        return
    is_big_tiff = version == _TIFF_BIG_VERSION
    pointer_format = struct.Struct(byte_order + ("Q" if is_big_tiff else "I"))
    count_format = struct.Struct(byte_order + ("Q" if is_big_tiff else "H"))
    # The tag, the type and the count, then the first four bytes of the value.
    entry_format = struct.Struct(byte_order + ("HHQI4x" if is_big_tiff else "HHII"))
    visited_offsets: set[int] = set()
    (offset,) = pointer_format.unpack_from(data, pointer_format.size)
    while offset and offset not in visited_offsets and len(visited_offsets) < MAX_SEGMENT_COUNT:
        visited_offsets.add(offset)
        (entry_count,) = count_format.unpack_from(data, offset)
        entries_offset = offset + count_format.size
        # Tags are sorted, and NewSubfileType is the lowest that a page can have.
        tag, _, _, value = entry_format.unpack_from(data, entries_offset)
        (offset,) = pointer_format.unpack_from(data, entries_offset + entry_count * entry_format.size)
        yield value if tag == _TIFF_SUBFILE_TYPE_TAG else 0
