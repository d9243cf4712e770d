"""Reconyx cameras write their capture time in the MakerNote, in a different layout for each series."""

import struct
from datetime import datetime

import pytest

from taxastream.sources.readers.exif import read_exif_metadata
from tests.support.pipeline import build_hyperfire_maker_note, encode_frame_with_maker_note


@pytest.mark.parametrize(
    "maker_note",
    [
        build_hyperfire_maker_note(6),
        build_hyperfire_maker_note(6, ">"),
        b"RECONYXUF".ljust(0x3B, b"\0") + struct.pack("<5BH", 0, 10, 6, 2, 5, 2024),
        b"RECONYXH2".ljust(0x3E, b"\0") + struct.pack("<6H", 0, 10, 6, 5, 2, 2024),
        b"RECONYXMF".ljust(0x4E, b"\0") + struct.pack("<6H", 0, 10, 6, 5, 2, 2024),
        b"RECONYXHF4K".ljust(0x2F, b"\0") + struct.pack("<5BH", 0, 10, 6, 2, 5, 2024),
    ],
    ids=["HyperFire", "HyperFire big-endian", "UltraFire", "HyperFire 2", "MicroFire", "HyperFire 4K"],
)
def test_maker_note_gives_the_capture_time_unless_it_is_truncated(maker_note):
    assert read_exif_metadata(encode_frame_with_maker_note(maker_note)).time == datetime(2024, 5, 2, 6, 10)
    assert read_exif_metadata(encode_frame_with_maker_note(maker_note[:-1])) is None
