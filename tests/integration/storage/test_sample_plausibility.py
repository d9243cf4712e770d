"""An implausible volume, time or position yields no rate, whether it is checked on write or on read."""

from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow as pa
import pytest

from taxastream.analytics.session_factory import ANALYTICS_CATALOG
from taxastream.analytics.sql_session import SqlSession
from taxastream.catalog.samples import edit_samples, parse_sample_fields
from taxastream.domain.deployment import Deployment
from taxastream.domain.plausibility import get_warning_subject
from taxastream.domain.records import SampleRecord, build_clock_columns
from taxastream.errors import UserError
from taxastream.storage.repositories.samples import build_sample_rows, infer_deployment, reconcile_sample_rows
from taxastream.storage.schemas import SAMPLES
from taxastream.survey import Survey
from tests.support.tables import open_repositories, store_predictions

START_TIME = datetime(2024, 5, 1, 10, tzinfo=UTC)
HAUL = SampleRecord("lake", "net", 3, START_TIME, volume_ml=2000.0, latitude=47.0, longitude=8.0)


def build_stored_row(sample):
    [row] = build_sample_rows([sample]).to_pylist()
    return row


def build_format_1_row(sample):
    """Return the row as table format 1 stored it: unchecked, and without the later columns."""
    later_columns = dict.fromkeys(("warnings", "is_subset", "is_analysis_time"))
    return build_stored_row(sample) | asdict(sample) | build_clock_columns(sample.started_at) | later_columns


def query_checked_sample(row):
    """Return `row` as the relation `checked_samples` presents it."""
    with duckdb.connect() as connection:
        connection.register("samples", pa.Table.from_pylist([row], SAMPLES))
        [checked_row] = (
            SqlSession(connection, ANALYTICS_CATALOG).fetch_table("FROM checked_samples").to_pylist()
        )
    return checked_row


@pytest.mark.parametrize(
    ("values", "cleared_field", "warning_subject"),
    [
        ({"volume_ml": 999_999e6}, "volume_ml", "volume_ml"),
        ({"volume_ml": 99_999.0}, "volume_ml", "volume_ml"),
        ({"volume_ml": 9.97e36}, "volume_ml", "volume_ml"),
        ({"volume_ml": 31.9, "instrument": "ifcb"}, "volume_ml", "volume_ml"),
        ({"imaged_share": 1 / 999_999}, "imaged_share", "imaged_share"),
        ({"imaged_share": 5.0}, "imaged_share", "imaged_share"),
        ({"depth_min_m": -9999.0}, "depth_min_m", "depth_min_m"),
        ({"pixel_um": 99_999.0}, "pixel_um", "pixel_um"),
        ({"latitude": 0.0, "longitude": 0.0}, "latitude", "position"),
        ({"longitude": None}, "latitude", "position"),
    ],
)
def test_implausible_value_is_cleared_with_warning(values, cleared_field, warning_subject):
    sample = replace(HAUL, **values)
    stored_row = build_stored_row(sample)
    checked_rows = [query_checked_sample(stored_row), query_checked_sample(build_format_1_row(sample))]
    for row in (stored_row, *checked_rows):
        assert row[cleared_field] is None
        assert list(map(get_warning_subject, row["warnings"])) == [warning_subject]
    for row in checked_rows:
        assert row["is_position_unknown"] == (warning_subject == "position")


@pytest.mark.parametrize(
    "values",
    [
        {"volume_ml": 999.0, "imaged_share": 1 / 1024, "latitude": 0.0, "depth_max_m": 10_000.0},
        {"volume_ml": 1e10, "started_at": datetime(1966, 11, 3, tzinfo=UTC)},
        {"volume_ml": 500.0, "instrument": "ifcb", "volume_method": "given"},
    ],
)
def test_unusual_but_possible_values_are_kept(values):
    sample = replace(HAUL, **values)
    for stored_row in (build_stored_row(sample), build_format_1_row(sample)):
        row = query_checked_sample(stored_row)
        assert {name: row[name] for name in values} == values
        assert (row["warnings"], row["implausible_reason"]) == ([], None)


@pytest.mark.parametrize(
    "values",
    [
        {"started_at": datetime(2190, 1, 1, tzinfo=UTC)},
        {"started_at": datetime(1970, 1, 1, 0, 20, tzinfo=UTC)},
        {"started_at": datetime(1970, 3, 1, tzinfo=UTC), "instrument": "ifcb"},
        {"ended_at": START_TIME - timedelta(hours=1)},
    ],
)
def test_implausible_time_excludes_sample_until_edited(values):
    row = build_stored_row(replace(HAUL, **values))
    assert query_checked_sample(row)["implausible_reason"] == "implausible time"
    edited_fields = parse_sample_fields({"started_at": "2024-05-03"})
    edited_row = row | edited_fields | {"edited": list(edited_fields)}
    assert query_checked_sample(edited_row)["implausible_reason"] is None


def test_empty_sample_with_sentinel_volume_is_excluded():
    empty_sample = replace(HAUL, expected_images=0)
    assert query_checked_sample(build_stored_row(empty_sample))["implausible_reason"] is None
    row = build_stored_row(replace(empty_sample, volume_ml=99_999.0))
    assert query_checked_sample(row)["implausible_reason"] == "implausible volume"


def test_package_declares_no_implausible_dates_or_position():
    camera_sample = replace(
        HAUL, instrument="camera", ended_at=START_TIME + timedelta(days=9), latitude=0, longitude=0
    )
    undeclared = Deployment(name="lake")
    deployment = infer_deployment(camera_sample, undeclared)
    assert (deployment.start, deployment.latitude) == (datetime(2024, 5, 1, 10), None)
    assert (
        infer_deployment(replace(camera_sample, started_at=datetime(1970, 1, 1, tzinfo=UTC)), undeclared)
        is None
    )
    assert (
        infer_deployment(replace(camera_sample, ended_at=datetime(2199, 1, 1, tzinfo=UTC)), undeclared)
        is None
    )


def test_reload_corrects_format_1_volume_without_id_conflict():
    row = reconcile_sample_rows(build_format_1_row(replace(HAUL, volume_ml=0.415)), build_stored_row(HAUL))
    assert (row["volume_ml"], row["redescribed"]) == (2000, False)
    assert reconcile_sample_rows(row, build_stored_row(replace(HAUL, volume_ml=7.0)))["redescribed"]


def test_subset_has_no_volume_and_does_not_replace_complete_sample():
    complete_row = build_stored_row(HAUL)
    subset_row = build_stored_row(replace(HAUL, expected_images=2, is_subset=True))
    assert query_checked_sample(subset_row)["volume_ml"] is None
    for row in (
        reconcile_sample_rows(complete_row, subset_row),
        reconcile_sample_rows(subset_row, complete_row),
    ):
        assert (row["expected_images"], query_checked_sample(row)["volume_ml"]) == (3, 2000)


def test_format_1_flowcam_run_has_analysis_time():
    row = build_format_1_row(replace(HAUL, instrument="flowcam", source="/data/run.lst"))
    assert query_checked_sample(row)["is_analysis_time"]
    assert not query_checked_sample(row | {"edited": ["started_at"]})["is_analysis_time"]


@pytest.mark.parametrize(
    ("field_texts", "expected_message"),
    [
        ({"volume_ml": "999999"}, "volume_ml: 999999 is a placeholder"),
        ({"imaged_share": "5"}, "imaged_share: 5 is outside"),
        ({"latitude": "0", "longitude": "0"}, "position: 0, 0"),
        ({"started_at": "2190-01-01"}, "in the future"),
    ],
)
def test_implausible_edit_is_rejected(field_texts, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_sample_fields(field_texts)


def test_edited_volume_restores_flagged_bin_and_survives_reload(workspace):
    flagged_bin = replace(HAUL, volume_ml=None, flag="implausible volume", warnings=("volume_ml: 31.9 ml",))
    repositories = open_repositories(workspace)
    repositories.store_samples([flagged_bin])
    store_predictions(workspace, "lake", [(START_TIME, "daphnia")] * 3, sample_id="net")
    assert Survey(workspace).counts(sparse=True).to_pylist() == []

    edit_samples(repositories, ["net"], None, parse_sample_fields({"volume_ml": "4"}))
    repositories.store_samples([flagged_bin])

    assert Survey(workspace).counts(sparse=True)["abundance"].to_pylist() == [750]
    assert repositories.samples.read_rows()["warnings"].to_pylist() == [[]]


def test_subset_gives_rates_only_after_it_is_declared_complete(workspace):
    repositories = open_repositories(workspace)
    repositories.store_samples([replace(HAUL, is_subset=True)])
    store_predictions(workspace, "lake", [(START_TIME, "daphnia")] * 3, sample_id="net")
    counts = Survey(workspace).counts()
    assert 0 not in counts["count"].to_pylist()
    assert set(counts["abundance"].to_pylist()) == {None}

    edit_samples(repositories, ["net"], None, parse_sample_fields({"is_subset": "false"}))

    assert Survey(workspace).counts(sparse=True)["abundance"].to_pylist() == [1.5]
