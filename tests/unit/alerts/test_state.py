"""The alert state's file names and keys, and the alert ids, are stored formats."""

import json
from datetime import date

import pytest

from taxastream.alerts.drift.detector import DriftDetector
from taxastream.alerts.episodes import AlertKind, AlertSubject
from taxastream.alerts.state import CheckProgress, DailyReading, DeploymentHistory, get_state_directory
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError


@pytest.fixture
def empty_workspace(tmp_path):
    workspace = Workspace.open(tmp_path)
    get_state_directory(workspace).mkdir()
    return workspace


def test_state_files_have_their_stored_names_and_keys(empty_workspace):
    reading = DailyReading(day=date(2024, 5, 1), layer="", effort=None, model_versions=None, total_count=0)
    CheckProgress().save_state(empty_workspace)
    DeploymentHistory(readings=[reading]).save_state(empty_workspace, "lake")
    DriftDetector().save_state(empty_workspace, "lake")

    contents = {
        path.name: json.loads(path.read_text()) for path in get_state_directory(empty_workspace).iterdir()
    }

    assert {name: " ".join(content) for name, content in contents.items()} == {
        "progress.json": "format versions stored_until checked_at due_at deployments skipped_row_counts "
        "clock_step_back_s matched_taxa",
        "history-6f021f0268d5dd0d.json": "format is_camera is_timed last_captured_at busy_hours readings "
        "sightings untimed_sightings last_untimed_at last_untimed_unclassified_at is_incomplete "
        "out_of_domain_models last_out_of_domain_at limit_taxa taxon_sets",
        "detector-6f021f0268d5dd0d.json": "format is_camera stored_until captured_until seen window "
        "reference scores strengths calm_steps suspected_since_s alarms recovered",
    }
    assert " ".join(contents["history-6f021f0268d5dd0d.json"]["readings"][0]) == (
        "day layer effort models total taxa taxon_set_key limited labels_without_factor units is_incomplete "
        "is_out_of_domain has_unclassified"
    )


def test_subject_has_its_stored_key():
    assert AlertSubject("lake", AlertKind.LIMIT, "daphnia", "10.0 images").key == "aaca6776e66f4000"


def test_state_from_before_the_added_keys_loads_completely(empty_workspace):
    reading = {
        "day": "2024-05-01",
        "layer": "",
        "effort": 1.0,
        "models": "m",
        "total": 3,
        "taxa": {"daphnia": [3, 3.0], "cyclops": [0, 0.0]},
        "limited": {},
        "units": {},
    }
    history_path = DeploymentHistory.get_file_path(empty_workspace, "lake")
    history_path.write_text(json.dumps({"format": 1, "readings": [reading]}))
    CheckProgress.get_file_path(empty_workspace).write_text(
        json.dumps({"format": 1, "deployments": ["lake"]})
    )

    history = DeploymentHistory.load_state(empty_workspace, "lake")

    amounts = [history.get_amount(history.readings[0], taxon) for taxon in ("daphnia", "cyclops", "fox")]
    assert amounts == [(3, 3.0), (0, 0.0), None]
    assert CheckProgress.load_state(empty_workspace).deployment_names == ["lake"]


def test_damaged_state_is_reset_and_a_later_format_is_refused(empty_workspace):
    path = DriftDetector.get_file_path(empty_workspace, "lake")
    DriftDetector(observation_count=7).save_state(empty_workspace, "lake")
    assert DriftDetector.load_state(empty_workspace, "lake").observation_count == 7

    path.write_text(path.read_text()[:-5])
    assert DriftDetector.load_state(empty_workspace, "lake").observation_count == 0

    path.write_text('{"format": 2, "seen": "another layout"}')
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        DriftDetector.load_state(empty_workspace, "lake")
