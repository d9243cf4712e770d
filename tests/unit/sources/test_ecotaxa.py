"""Volumes, times, positions and completeness in simulated EcoTaxa tables."""

import pytest

from infra.simulated_files import write_ecotaxa_table
from taxastream.domain.plausibility import get_warning_subject
from tests.support.sources import read_paths


@pytest.mark.parametrize(
    "volume_cells", [["999999"], ["99999"], ["-9999"], ["lost"], ["1,250"], ["25", "26"]]
)
def test_unusable_volume_is_discarded_with_warning(tmp_path, volume_cells):
    objects = [{"sample_tot_vol": cell} for cell in volume_cells]
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, objects, acq_sub_part=8, object_area="400.5"))
    assert (sample.volume_ml, sample.imaged_share) == (None, 1 / 8)
    assert list(map(get_warning_subject, sample.warnings)) == ["volume_ml"]


@pytest.mark.parametrize(
    ("cells", "expected_volume_ml"),
    [({}, 25e6), ({"sample_tot_vol_unit": "l"}, 25e3), ({"sample_tot_vol": "25 m³"}, 25e6)],
)
def test_volume_is_converted_from_its_unit(tmp_path, cells, expected_volume_ml):
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, [cells], sample_tot_vol=25))
    assert sample.volume_ml == expected_volume_ml


def test_flowcam_volumes_may_have_unit_suffixes(tmp_path):
    cells = {
        "acq_fluid_volume_imaged": "7.5000_ml",
        "sample_conc_vol_ml": "150",
        "sample_initial_col_vol_m3": "2",
    }
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, [cells]))
    assert (sample.volume_ml, sample.imaged_share) == (2e6, 0.05)


@pytest.mark.parametrize(
    ("time_cell", "expected_time"),
    [
        ("042000", "04:20:00"),
        ("420", "04:20:00"),
        ("0830", "08:30:00"),
        ("020139.315", "02:01:39.315000"),
        ("00:01:53", "00:01:53"),
    ],
)
def test_time_formats_are_parsed_as_utc(tmp_path, time_cell, expected_time):
    _, [record] = read_paths(write_ecotaxa_table(tmp_path, [{"object_time": time_cell}]))
    assert record.time.isoformat() == f"2024-05-01T{expected_time}+00:00"


def test_sentinel_time_and_depth_are_unknown(tmp_path):
    cells = {"object_time": "99999", "object_depth_min": "-9999"}
    _, [record] = read_paths(write_ecotaxa_table(tmp_path, [cells]))
    assert (record.time.isoformat(), record.depth_m) == ("2024-05-01T00:00:00", None)


@pytest.mark.parametrize(
    ("object_ids", "is_subset"),
    [
        (["net_d1_1_7", "net_d1_1_58", "net_d1_1_213"], True),
        (["net_d1_1_213"], True),
        (["10_58_03_1_0", "10_58_06_2_1", "10_58_06_2_4"], True),
        (["net_d1_1_2", "net_d1_1_1", "net_d1_2_1"], False),
        (["10_58_03_1_0", "10_58_06_2_0", "10_58_06_2_1"], False),
        (["object_101", "object_102"], False),
        (["s-1", "s-50", "s-900"], True),
        (["s_tot_1.jpg", "s_tot_900.jpg"], True),
        (["D20240501T100000_IFCB001_00003", "D20240501T100000_IFCB001_00011"], False),
    ],
)
def test_gaps_in_object_numbers_mark_subset(tmp_path, object_ids, is_subset):
    objects = [{"object_id": object_id} for object_id in object_ids]
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, objects))
    assert sample.is_subset == is_subset


@pytest.mark.parametrize(
    ("cells", "expected_pixel_um"),
    [
        ({}, 147),
        ({"acq_volimage": 1.08}, 147),
        ({"acq_id": "uvp5_cast01"}, 147),
        ({"acq_instrument": "flowcam"}, 0.147),
    ],
)
def test_uvp5_pixel_size_is_in_millimetres(tmp_path, cells, expected_pixel_um):
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, [cells], acq_pixel=0.147))
    assert sample.pixel_um == pytest.approx(expected_pixel_um)


@pytest.mark.parametrize(
    ("longitudes", "expected_longitude"),
    [((10, 10.1, 11), 10.5), ((179.75, -179.25), -179.75), ((349, 350), -10.5)],
)
def test_towed_sample_is_positioned_at_track_centre(tmp_path, longitudes, expected_longitude):
    objects = [{"object_lat": 60, "object_lon": longitude} for longitude in longitudes]
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, [{"object_lat": 0, "object_lon": 0}, *objects]))
    assert (sample.latitude, sample.longitude) == (60, expected_longitude)
    assert sample.coordinate_uncertainty_m == pytest.approx(27_800, rel=0.01)


@pytest.mark.parametrize("latitude_cell", ["see log", "99999", "4430.5", ""])
def test_invalid_position_is_discarded_with_warning(tmp_path, latitude_cell):
    [sample], _ = read_paths(write_ecotaxa_table(tmp_path, [{"object_lat": latitude_cell, "object_lon": 8}]))
    assert (sample.latitude, sample.longitude) == (None, None)
    assert list(map(get_warning_subject, sample.warnings)) == ["position"]


def test_image_outside_table_directory_is_not_read(tmp_path):
    table_path = write_ecotaxa_table(tmp_path / "export", [{}])
    outside_image = (tmp_path / "export" / "o0.jpg").rename(tmp_path / "o0.jpg")
    for image_path in ("../o0.jpg", outside_image):
        table_path.write_text(f"object_id\timg_file_name\no0\t{image_path}\n")
        _, records = read_paths(table_path)
        assert records == []
