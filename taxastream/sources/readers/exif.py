"""Capture times in the EXIF data of camera-trap frames."""

import re
import struct
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from PIL import ExifTags

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.records import CAMERA, VALID_YEARS, CaptureMetadata
from taxastream.media.decoding import open_image, read_exif
from taxastream.sources.readers.base import MetadataReader

_EXIF_TIME = re.compile(r"(\d{4})\D(\d\d?)\D(\d\d?)\D(\d\d?)\D(\d\d?)(?:\D(\d\d?))?")


class _MakerNoteLayout(NamedTuple):
    signature: bytes
    time_offset_bytes: int
    struct_format: str
    """Unpacks to second, minute, hour, then day and month in either order, then year."""
    is_month_first: bool


# Reconyx's models, as ExifTool documents them: RapidFire and HyperFire, UltraFire, HyperFire 2, MicroFire
# and HyperFire 4K. Some HyperFire frames have the time big-endian and everything else little-endian.
# ExifTool reads the day first for the HyperFire 2, but real frames have the month first.
_MAKER_NOTE_LAYOUTS = (
    _MakerNoteLayout(b"\x01\xf1", 0x16, "<6H", is_month_first=True),
    _MakerNoteLayout(b"\x01\xf1", 0x16, ">6H", is_month_first=True),
    _MakerNoteLayout(b"RECONYXUF\0", 0x3B, "<5BH", is_month_first=False),
    _MakerNoteLayout(b"RECONYXH2\0", 0x3E, "<6H", is_month_first=True),
    _MakerNoteLayout(b"RECONYXMF\0", 0x4E, "<6H", is_month_first=True),
    _MakerNoteLayout(b"RECONYXHF4K\0", 0x2F, "<5BH", is_month_first=False),
)


class ExifMetadataReader(MetadataReader):
    instrument = CAMERA
    identity_policy = IdentityPolicy(is_time_editable=True)

    def read_metadata(self, file_name: str, data: bytes) -> CaptureMetadata | None:
        return read_exif_metadata(data)

    def recover_metadata(self, file_name: str, raw_time: str) -> CaptureMetadata | None:
        return _parse_exif_time(raw_time)


def read_exif_metadata(data: bytes) -> CaptureMetadata | None:
    """Read DateTimeOriginal, or else the MakerNote's time. Editing a photo changes its other dates."""
    try:
        tags = read_exif(open_image(data)).get_ifd(ExifTags.IFD.Exif)
    except MemoryError:
        raise
    except Exception:  # Damaged metadata only means an unknown time. Decoding reports a damaged image.
        return None
    metadata = _parse_exif_time(str(tags.get(ExifTags.Base.DateTimeOriginal, "")).strip("\0 "))
    if not (metadata and metadata.time):
        return _parse_maker_note_time(tags.get(ExifTags.Base.MakerNote)) or metadata
    offset_text = str(tags.get(ExifTags.Base.OffsetTimeOriginal, "")).strip("\0 ")
    try:
        time_zone = datetime.strptime(offset_text, "%z").tzinfo
    except ValueError:
        return metadata
    return CaptureMetadata(metadata.time.replace(tzinfo=time_zone), metadata.raw_time, instrument=CAMERA)


def _parse_exif_time(text: str) -> CaptureMetadata | None:
    """Return None if `text` has another format, and metadata without `time` if its values are invalid."""
    match = _EXIF_TIME.match(text)
    if not match:
        return None
    year, month, day, hour, minute, second = map(int, match.groups("0"))
    time = None
    if year in VALID_YEARS:
        with suppress(ValueError):  # An unset clock writes zeros.
            time = datetime(year, month, day, hour, minute, second)
    return CaptureMetadata(time, match[0], instrument=CAMERA)


def _parse_maker_note_time(maker_note: object) -> CaptureMetadata | None:
    if not isinstance(maker_note, bytes):
        return None
    for layout in _MAKER_NOTE_LAYOUTS:
        if not maker_note.startswith(layout.signature):
            continue
        with suppress(struct.error, ValueError):
            time_fields = struct.unpack_from(layout.struct_format, maker_note, layout.time_offset_bytes)
            second, minute, hour, day, month, year = time_fields
            if layout.is_month_first:
                day, month = month, day
            time = datetime(year, month, day, hour, minute, second)
            if year in VALID_YEARS:
                return CaptureMetadata(time, f"{time:%Y:%m:%d %H:%M:%S}", instrument=CAMERA)
    return None
