"""Volumes, flags and completeness of simulated IFCB bins."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from infra.simulated_files import encode_image, write_ifcb_bin
from taxastream.pipeline.identification import identify_record
from taxastream.sources.scanner import InputScanner
from tests.support.sources import read_paths

ADC_TIME_COLUMN = 1
GRAB_TIME_COLUMN = 11
RUN_TIME_COLUMN = 22
INHIBIT_TIME_COLUMN = 23
CLOCK_COLUMNS = [ADC_TIME_COLUMN, GRAB_TIME_COLUMN, RUN_TIME_COLUMN, INHIBIT_TIME_COLUMN]
CORRECT_HEADER = "SyringeSampleVolume: 5\nrunTime: 1200\ninhibitTime: 240\n"
ZERO_CLOCK_HEADER = "runTime: 0\ninhibitTime: 0\n"


@pytest.fixture(scope="module")
def correct_adc_values(tmp_path_factory):
    adc_file = write_ifcb_bin(tmp_path_factory.mktemp("bin"), image_count=400)
    values = np.loadtxt(adc_file, delimiter=",")
    values[:, GRAB_TIME_COLUMN] = values[:, ADC_TIME_COLUMN]
    # Only three triggers keep their width and height, which makes the bin fast to read.
    values[3:, 15:17] = 0
    return values


@pytest.fixture
def adc_values(correct_adc_values):
    """A modifiable (400, 24) array of triggers whose true volume is 4 ml."""
    return correct_adc_values.copy()


def write_bin_from_adc_values(directory, header, adc_values):
    adc_file = write_ifcb_bin(directory)
    np.savetxt(adc_file, adc_values, "%.10g", delimiter=",")
    adc_file.with_suffix(".hdr").write_text(header)
    return adc_file


@pytest.mark.parametrize("header", [CORRECT_HEADER, ZERO_CLOCK_HEADER, "runTime: 7896\ninhibitTime: 240\n"])
@pytest.mark.parametrize(
    ("index", "corrupt_value"),
    [
        ((-1, RUN_TIME_COLUMN), 339.5),
        ((-1, RUN_TIME_COLUMN), 7895.9),
        ((-1, INHIBIT_TIME_COLUMN), 0.73),
        ((-1, INHIBIT_TIME_COLUMN), 900),
        ((-1, INHIBIT_TIME_COLUMN), np.nan),
        ((-1, ADC_TIME_COLUMN), 1290),
        ((1, RUN_TIME_COLUMN), 500),
        (np.s_[-60:, RUN_TIME_COLUMN:], 0),
    ],
)
def test_corrupt_clock_values_do_not_change_volume(tmp_path, adc_values, header, index, corrupt_value):
    adc_values[index] = corrupt_value
    [sample], _ = read_paths(write_bin_from_adc_values(tmp_path, header, adc_values))
    assert (sample.volume_ml, sample.flag) == (pytest.approx(4), None)
    assert sample.volume_method == ("header" if header == CORRECT_HEADER else "adc")


@pytest.mark.parametrize("corrupt_value", [0, 1300, 7895])
@pytest.mark.parametrize("line_count", [1, 3])
def test_corrupt_last_lines_do_not_override_header(tmp_path, adc_values, corrupt_value, line_count):
    adc_values[-line_count:, CLOCK_COLUMNS] = corrupt_value
    [sample], _ = read_paths(write_bin_from_adc_values(tmp_path, CORRECT_HEADER, adc_values))
    assert sample.volume_ml == pytest.approx(4)


def test_clocks_carried_over_from_previous_run_are_corrected(tmp_path, adc_values):
    adc_values[:, RUN_TIME_COLUMN:] += (6000, 700)
    header = "runTime: 7200\ninhibitTime: 940\n"
    [sample], _ = read_paths(write_bin_from_adc_values(tmp_path, header, adc_values))
    assert (sample.volume_ml, sample.volume_method) == (pytest.approx(4), "adc")


def test_non_numeric_clock_value_keeps_images(tmp_path, adc_values):
    adc_file = write_bin_from_adc_values(tmp_path, CORRECT_HEADER, adc_values)
    adc_file.write_text(adc_file.read_text().replace(",1200,240\n", ",-1.#IND00,240\n"))
    [sample], records = read_paths(adc_file)
    assert (sample.volume_ml, len(records)) == (pytest.approx(4), 3)


def test_volume_above_syringe_capacity_is_flagged(tmp_path, adc_values):
    adc_values[:, [ADC_TIME_COLUMN, GRAB_TIME_COLUMN, RUN_TIME_COLUMN]] *= 7896 / 1200
    header = CORRECT_HEADER.replace("1200", "7896")
    [sample], _ = read_paths(write_bin_from_adc_values(tmp_path, header, adc_values))
    assert (sample.flag, sample.volume_ml) == ("implausible volume", None)
    assert sample.warnings == ("volume_ml: the clocks give 31.9 ml, from a syringe of 5 ml",)


@pytest.mark.parametrize(
    ("header", "expected_method"),
    [
        ("Sample Date 05/01/2024 10:00:00\nrun time = 1200.0 s  inhibit time = 240.0 s\n", "header"),
        ("SyringeSampleVolume: 5\n", "adc"),
    ],
)
def test_header_without_standard_clock_keys_gives_images(tmp_path, adc_values, header, expected_method):
    [sample], records = read_paths(write_bin_from_adc_values(tmp_path, header, adc_values))
    assert (sample.flag, len(records)) == (None, 3)
    assert (sample.volume_ml, sample.volume_method) == (pytest.approx(4), expected_method)


def test_run_in_progress_is_incomplete(tmp_path, adc_values):
    adc_values[:, CLOCK_COLUMNS] /= 2
    [sample], records = read_paths(
        write_bin_from_adc_values(tmp_path, "SyringeSampleVolume: 5\n", adc_values)
    )
    assert (sample.flag, records) == ("incomplete", [])


@pytest.mark.parametrize(
    ("relative_directory", "expected_flag"),
    [("skip", "skipped"), ("Skip/2024/D20240501", "skipped"), ("beads/2024", "beads"), ("home/skip", None)],
)
def test_directory_name_flags_bin(tmp_path, relative_directory, expected_flag):
    [sample], _ = read_paths(write_ifcb_bin(tmp_path / relative_directory))
    assert sample.flag == expected_flag


@pytest.mark.parametrize(
    ("extra_header", "expected_flag", "expected_volume_ml"),
    [
        ("", None, 4),
        ("runSampleFast: True\nRunFastFactor: 5\nsyringeSize: 25", None, 20),
        ("runSampleFast: True\nRunFastFactor: 5", "implausible volume", None),
        ("runSampleFast: 1\t\nRunFastFactor: 0.000000", None, 4),
        ("runSampleFast: 0\nRunFastFactor: 5", None, 4),
        ("runType: 1\nrunType: BEADS", "beads", 4),
        ("sampleType: Beads", "beads", 4),
        ("runTime: 99999", None, 4),
    ],
)
def test_header_sets_volume_and_flag(tmp_path, extra_header, expected_flag, expected_volume_ml):
    write_ifcb_bin(tmp_path, extra_header=extra_header)
    [sample], _ = read_paths(tmp_path)
    assert (sample.flag, sample.volume_ml) == (expected_flag, pytest.approx(expected_volume_ml))


@pytest.mark.parametrize("suffix", [".hdr", ".adc", ".roi"])
@pytest.mark.parametrize("remaining_share", [0, 0.4, 0.7])
def test_bin_with_truncated_file_gives_no_images(tmp_path, suffix, remaining_share):
    file = write_ifcb_bin(tmp_path).with_suffix(suffix)
    data = file.read_bytes()
    file.write_bytes(data[: int(remaining_share * len(data))])
    [sample], records = read_paths(tmp_path)
    assert (sample.flag, records) == ("incomplete", [])


@pytest.mark.parametrize("suffix", [".hdr", ".adc", ".roi"])
def test_bin_with_missing_file_gives_no_images(tmp_path, suffix):
    write_ifcb_bin(tmp_path).with_suffix(suffix).unlink()
    [sample], records = read_paths(tmp_path)
    assert (sample.flag, records) == ("missing file", [])


def test_image_has_same_id_in_bin_and_as_exported_png(tmp_path):
    adc_file = write_ifcb_bin(tmp_path / "bin")
    _, [bin_record, *_] = read_paths(adc_file.with_suffix(".roi"))
    png_file = tmp_path / f"{bin_record.source}.png"
    png_file.write_bytes(encode_image(Image.open(io.BytesIO(bin_record.data)), "PNG", optimize=True))
    _, [exported_record] = read_paths(png_file)
    assert identify_record(exported_record).image_id == identify_record(bin_record).image_id
    _, all_records = read_paths(tmp_path)
    assert len(all_records) == 3


@pytest.mark.parametrize("is_zipped", [False, True])
def test_damaged_bin_is_reported_and_other_bins_are_read(tmp_path, is_zipped):
    path = tmp_path / "bins"
    write_ifcb_bin(path, "D20240501T100000_IFCB001").write_text("a,b\n" * 3 + "x," * 30)
    write_ifcb_bin(path, "D20240502T100000_IFCB001")
    if is_zipped:
        path = Path(shutil.make_archive(path, "zip", path))
    scanner = InputScanner()
    records = list(scanner.read_records(scanner.scan_paths([path]), "lake"))
    assert (len(records), len(scanner.read_errors)) == (5, 1)
    assert "D20240501T100000_IFCB001.adc is damaged" in records[0].reason
