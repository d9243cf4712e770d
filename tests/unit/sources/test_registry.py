"""Capture metadata and the other facts that generic code gets from the reader registry."""

from datetime import UTC, datetime

import pytest

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.domain.instruments import INSTRUMENT_TRAITS, PLANKTON_INSTRUMENTS
from taxastream.domain.records import CAMERA, SampleRecord
from taxastream.sources import registry


@pytest.mark.parametrize(
    ("file_name", "expected_time"),
    [
        (
            "SPC-EAWAG-0P5X-1589472120505648-10217528889899-001109-014-1434-1336-92-124.jpeg",
            datetime(2020, 5, 14, 16, 2, 0, 505648, UTC),
        ),
        (
            "SPCP2-1484136018-027039-001-1972-1192-48-176 (1).PNG",
            datetime(2017, 1, 11, 12, 0, 18, tzinfo=UTC),
        ),
        ("SPC-EAWAG-0P5X-0-10217528889899-001109-014-1434-1336-92-124.jpeg", None),
        ("IMG_1484136018.jpg", None),
    ],
)
def test_file_name_gives_time_only_if_plausible(file_name, expected_time):
    assert registry.read_capture_metadata(file_name, b"").time == expected_time


@pytest.mark.parametrize(
    ("tags", "expected_iso_time"),
    [
        (create_exif("2021:03:04 05:06:07"), "2021-03-04T05:06:07"),
        (create_exif("2021-03-04 05:06:07", "-03:00"), "2021-03-04T05:06:07-03:00"),
        (create_exif("0000:00:00 00:00:00"), None),
        (create_exif(), None),
    ],
)
def test_exif_time_has_zone_only_if_recorded(tags, expected_iso_time):
    time = registry.read_capture_metadata("a.jpg", encode_image(create_noise_image(), exif=tags)).time
    assert (time and time.isoformat()) == expected_iso_time


@pytest.mark.parametrize(
    ("source", "expected_centre"),
    [
        ("day\\SPCP2-1484136018-027039-001-1972-1192-48-176.png", (1996, 1280)),
        ("SPCP2-1484136018-027039-001-0-0-48-176.png", None),
        ("IMG-1-2-3-4.png", None),
    ],
)
def test_object_centre_is_parsed_from_file_name(source, expected_centre):
    assert registry.parse_object_centre(source) == expected_centre


def test_only_flowcam_run_has_auxiliary_images():
    run = SampleRecord("lake", "bay", instrument="flowcam", source="/runs/bay.lst")
    assert registry.get_auxiliary_images(run).source_prefixes == (
        "/runs/bay_",
        "/runs/cal_image_",
        "/runs/rawfile_",
    )
    table = SampleRecord("lake", "bay", instrument="flowcam", source="/runs/ecotaxa.tsv")
    assert registry.get_auxiliary_images(table) is None
    assert registry.get_auxiliary_images(SampleRecord("lake", "bay", source="/runs/bay.lst")) is None


def test_instrument_traits_cover_registered_readers():
    instruments = {reader.instrument for reader in (*registry.METADATA_READERS, *registry.BUNDLE_READERS)}
    assert set(INSTRUMENT_TRAITS) == set(PLANKTON_INSTRUMENTS) == instruments - {CAMERA}
