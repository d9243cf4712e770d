"""No relation depends on the order of calls, and the bound parameters still let DuckDB skip files."""

import shutil

import pytest

from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import ANALYTICS_CATALOG, connect_analysis_session
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.workspace import Workspace
from taxastream.domain.records import UNREAD_VIDEO_REASON
from taxastream.review.audits import AUDITS_CATALOG, draw_audit, read_pending_audit_sheet
from taxastream.storage.schemas import SAMPLES
from tests.support.analytics import DEER, TEN_DAYS_IN_MAY, Scenario, store_human_labels
from tests.support.sql_files import assert_requirable_alone
from tests.support.tables import store_predictions

CONDITIONAL_FILES = [
    file
    for file in map(ANALYTICS_CATALOG.load_file, sorted(ANALYTICS_CATALOG.paths))
    if file.condition_parameter
]


@pytest.fixture(scope="module")
def survey_workspace(synthetic_template, tmp_path_factory):
    """A small workspace in which the condition of every conditional relation is true."""
    root = shutil.copytree(synthetic_template, tmp_path_factory.mktemp("relations") / "workspace")
    workspace = Workspace.open(root)
    scenario = Scenario()
    scenario.add_deployment("live", [("2024-05-02T10:00", DEER)] * 5, start="2024-05-01", live="true")
    scenario.add_deployment("silent", **TEN_DAYS_IN_MAY)
    scenario.add_deployment("clip", **TEN_DAYS_IN_MAY)
    scenario.add_rejects("clip", ["1.MP4"], UNREAD_VIDEO_REASON)
    scenario.add_sample("lake", "bin", "2024-05-01", [DEER] * 30, expected_images=31)
    scenario.add_rejects("lake", ["1.png"], sample_id="bin")
    first_id, *_ = scenario.store_tables(workspace)
    copy_id = f"{first_id.rpartition('-')[0]}-00000000"
    store_predictions(workspace, "copy", [("2024-05-02T10:00", DEER)], image_id=copy_id, is_copy=True)
    draw_audit(workspace, Selection(), 10)
    store_human_labels(root, dict.fromkeys(read_pending_audit_sheet(workspace)["image_id"].to_pylist(), DEER))
    return workspace


def connect_session(workspace, catalog=ANALYTICS_CATALOG, **selection_fields):
    selection = Selection(by="month", **selection_fields)
    return connect_analysis_session(workspace, selection, now=SYSTEM_CLOCK.now(), catalog=catalog)


@pytest.mark.parametrize("catalog", [ANALYTICS_CATALOG, AUDITS_CATALOG], ids=["analytics", "audits"])
def test_each_file_can_be_required_on_its_own(survey_workspace, catalog):
    assert_requirable_alone(catalog, lambda: connect_session(survey_workspace, catalog))


def test_empty_columns_are_those_of_the_built_relation(survey_workspace):
    with connect_session(survey_workspace) as session:
        for file in CONDITIONAL_FILES:
            assert session.get_parameter(file.condition_parameter), file.name
            session.connection.execute(f"CREATE OR REPLACE TEMP TABLE empty_relation ({file.empty_columns})")

            built_schema = session.fetch_table(f"FROM {file.name} LIMIT 0").schema

            assert built_schema == session.fetch_table("FROM empty_relation").schema, file.name


def test_selected_deployments_and_dates_filter_the_file_scan(survey_workspace):
    with connect_session(survey_workspace, deployments=["live", "lake"], since="2024-05-02") as session:
        [(_, plan)] = session.fetch_rows("EXPLAIN (FORMAT JSON) SELECT label FROM scanned_predictions")

    scan_filters = plan.partition('"Filters"')[2]
    assert "deployment IN" in scan_filters
    assert "captured_at" in scan_filters


def test_table_can_be_restricted_only_before_a_relation_is_built(survey_workspace):
    with connect_session(survey_workspace) as session:
        session.restrict_table("predictions", "deployment = 'live'")

        assert session.fetch_value("SELECT count(*) FROM scanned_predictions") == 5
        assert session.fetch_value("SELECT count(*) FROM unrestricted_predictions") == 36
        with pytest.raises(RuntimeError, match="'samples' after a relation"):
            session.restrict_table("samples", "false")


def test_checked_samples_applies_every_plausibility_limit(survey_workspace):
    with connect_session(survey_workspace) as session:
        column_names = session.fetch_table("FROM checked_samples").column_names

    # The flag of a limit that the SQL does not know would remain as a column.
    assert column_names == [*SAMPLES.names, "implausible_reason", "is_position_unknown"]
