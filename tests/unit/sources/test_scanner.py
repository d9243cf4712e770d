"""Which files the scanner accepts, and its limits on files and zips."""

import os

import pytest

from infra.simulated_files import write_camera_card
from taxastream.domain.records import MAX_IMAGE_BYTES, UNREAD_VIDEO_REASON
from taxastream.errors import UserError
from taxastream.sources.archives import ArchiveLimits
from taxastream.sources.files import read_image_file
from taxastream.sources.scanner import InputScanner
from tests.support.sources import read_paths, write_zip

SMALL_LIMITS = ArchiveLimits(ratio_exempt_bytes=2**20)


def test_scan_lists_each_image_once_and_skips_system_files(tmp_path):
    for name in ("b/Ö 1.v2.JPG", "a.tiff", "._a.tiff", ".DS_Store", "Thumbs.db", "notes.TXT"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    scan_result = InputScanner().scan_paths([tmp_path, tmp_path / "b"])
    assert [bundle.path.name for bundle in scan_result.bundles] == ["a.tiff", "Ö 1.v2.JPG"]
    assert scan_result.skipped_suffix_counts == {".txt": 1}


def test_every_exposure_is_an_input_even_if_unreadable(tmp_path):
    write_camera_card(tmp_path, [None])
    for name in ("IMG0.CR2", "IMG1.AVI", "IMG2.HEIC", "notes.txt"):
        (tmp_path / name).write_bytes(b"data")
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pipe.jpg").symlink_to("pipe")
    _, records = read_paths(tmp_path)
    assert {record.file_name: getattr(record, "reason", None) for record in records} == {
        "IMG0.JPG": None,
        "IMG1.AVI": UNREAD_VIDEO_REASON,
        "IMG2.HEIC": None,
        "loop.jpg": "the file cannot be read: Too many levels of symbolic links",
        "pipe.jpg": "it is not a regular file",
    }


def test_oversized_file_is_not_read(tmp_path):
    with (tmp_path / "big.jpg").open("wb") as stream:
        stream.truncate(MAX_IMAGE_BYTES + 1)
    failure = read_image_file(tmp_path / "big.jpg", "lake")
    assert (failure.data, failure.reason) == (b"", "the file is larger than the limit of 32 MB")


@pytest.mark.parametrize(
    ("data_by_member_name", "expected_message"),
    [
        ({"../up.jpg": b"x"}, "outside the archive"),
        ({"/root.jpg": b"x"}, "outside the archive"),
        ({"a\\..\\..\\up.jpg": b"x"}, "outside the archive"),
        ({"big.jpg": bytes(2**21)}, "exceeds the limit"),
    ],
)
def test_zip_with_path_traversal_or_excessive_size_is_rejected(
    tmp_path, data_by_member_name, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        read_paths(write_zip(tmp_path / "in.zip", data_by_member_name), archive_limits=SMALL_LIMITS)
    assert [file.name for file in tmp_path.iterdir()] == ["in.zip"]


def test_nested_zips_share_size_limit_and_have_depth_limit(tmp_path):
    inner_data = write_zip(tmp_path / "inner.zip", {"a.jpg": bytes(600_000)}).read_bytes()
    double_zip = write_zip(tmp_path / "two.zip", {"1.zip": inner_data, "2.zip": inner_data})
    with pytest.raises(UserError, match=r"two\.zip/2\.zip would expand"):
        read_paths(double_zip, archive_limits=SMALL_LIMITS)

    middle_zip = write_zip(tmp_path / "middle.zip", {"1.zip": inner_data})
    _, [record] = read_paths(middle_zip, archive_limits=SMALL_LIMITS)
    assert record.source == f"{middle_zip}/1.zip/a.jpg"

    outer_zip = write_zip(tmp_path / "outer.zip", {"middle.zip": middle_zip.read_bytes()})
    with pytest.raises(UserError, match="deeper than the limit"):
        read_paths(outer_zip, archive_limits=SMALL_LIMITS)
