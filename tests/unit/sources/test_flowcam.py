"""Particle lists and collages of simulated FlowCam runs."""

import io
from functools import partial

import pytest
from PIL import Image

from infra.simulated_files import create_noise_image
from taxastream.errors import UserError
from tests.support.sources import read_paths

COLLAGE_NAME = "bay_000001.tif"


@pytest.fixture(autouse=True)
def collage(tmp_path):
    """An image with three particles of 24 x 24 px, 26 px apart, saved in `tmp_path`."""
    image = create_noise_image(size=(80, 24))
    image.save(tmp_path / COLLAGE_NAME)
    return image


def write_particle_csv(directory, particle_numbers=(3, 1, 2), separator=","):
    rows = [["Particle ID", "Image File", "Image Height", "Image Width", "Image X", "Image Y", "Timestamp"]]
    for number in particle_numbers:
        rows.append([number, COLLAGE_NAME, 24, 24, 26 * (number - 1), 0, "2024-09-10 14:00:00"])
    (directory / "data_export.csv").write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_positional_lst(directory, collage_field_index=34, field_count=44):
    lines = ["010", "3"]
    for number in (1, 2, 3):
        cells = [number, 0.7, *[1] * (field_count - 2)]
        cells[collage_field_index : collage_field_index + 5] = [COLLAGE_NAME, 26 * (number - 1), 0, 24, 24]
        lines.append(":".join(map(str, cells)))
    (directory / "bay.lst").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "list_writers",
    [
        [write_particle_csv],
        [partial(write_particle_csv, separator=";")],
        [write_positional_lst],
        [partial(write_positional_lst, collage_field_index=35, field_count=47)],
        [write_particle_csv, write_positional_lst],
    ],
    ids=["CSV", "CSV with semicolons", "FlowCam II", "FlowCam III", "CSV and lst"],
)
def test_each_particle_is_cropped_once(tmp_path, collage, list_writers):
    for write_list in list_writers:
        write_list(tmp_path)
    for path in (tmp_path, tmp_path / COLLAGE_NAME):
        [sample], records = read_paths(path)
        assert (sample.sample_id, sample.expected_images) == ("bay", 3)
        assert (sample.is_analysis_time, sample.is_subset) == (True, False)
        assert [record.source for record in records] == ["bay_1", "bay_2", "bay_3"]
        assert Image.open(io.BytesIO(records[1].data)).tobytes() == collage.crop((26, 0, 50, 24)).tobytes()


@pytest.mark.parametrize(
    "sidecar_name",
    ["bay.ctx", "bay_000001_bin.tif", "cal_image_000001.tif", "bay.csv", "bay_data_export.csv"],
)
def test_collage_without_usable_list_gives_no_image(tmp_path, sidecar_name):
    (tmp_path / sidecar_name).write_text("Particle ID,Diameter (ABD)\n")
    [sample], records = read_paths(tmp_path)
    assert (sample.sample_id, sample.flag, records) == ("bay", "missing file", [])


def test_numbered_tiff_without_flowcam_files_is_an_image(tmp_path):
    samples, records = read_paths(tmp_path)
    assert (len(samples), len(records)) == (0, 1)


def test_malformed_list_is_rejected(tmp_path):
    (tmp_path / "bay.lst").write_text("004\n1\n1 2 3\n")
    with pytest.raises(UserError, match=r"bay\.lst is truncated"):
        read_paths(tmp_path)


def test_partial_particle_list_is_subset(tmp_path, collage):
    write_particle_csv(tmp_path, particle_numbers=(1, 3))
    [sample], _ = read_paths(tmp_path)
    assert sample.is_subset

    write_positional_lst(tmp_path)
    collage.save(tmp_path / "bay_000002.tif")
    [sample], _ = read_paths(tmp_path)
    assert sample.warnings == (
        "is_subset: bay.lst ends before the collage bay_000002.tif",
        "started_at: bay.lst has no timestamp, or an ambiguous one",
    )
