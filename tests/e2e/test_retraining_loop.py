import json
import shutil
import signal

import pytest

from infra.harness.processes import wait_until
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.sources import simulator
from tests.support.commands import start_command
from tests.support.retraining import classify_season, store_true_labels
from tests.support.tables import query_rows

pytestmark = pytest.mark.ray

_SETTINGS = """
watch_settle_s = 1
[retrain]
schedule = "0 0 1 1 *"
unattended = true
[serving]
console = ""
"""
# An image a second keeps the service writing, and leaves the cores to the retraining.
_FEED_INTERVAL_S = 1
_POND_LABELS = {"daphnia": "flea", "dirt": "speck"}


def make_retraining_overdue_and_effective(workspace, model):
    """Backdate `model` to before the last scheduled run, and give it a recipe that learns the new classes."""
    manifest = json.loads(model.manifest_path.read_text())
    model.manifest_path.write_text(json.dumps(manifest | {"created_at": "2020-01-01T00:00:00Z"}))
    origin_path = workspace.training_records / model.version / "origin.json"
    origin = json.loads(origin_path.read_text())
    origin["recipe"]["stages"][0] |= {"steps": 250, "learning_rate": 3e-3, "head_learning_rate": 1e-2}
    origin_path.write_text(json.dumps(origin))


def test_missed_retraining_runs_and_is_promoted_and_backfilled_while_images_arrive(
    trained_workspace, simulated_season, tmp_path
):
    """The model `pond` has barely learned two of the five classes."""
    (trained_workspace / "taxastream.toml").write_text(_SETTINGS)
    shutil.rmtree(trained_workspace / "models" / "default")
    workspace = Workspace.open(trained_workspace)
    champion = ModelRegistry(workspace).get_current_model("pond")
    make_retraining_overdue_and_effective(workspace, champion)
    classify_season(workspace, simulated_season, "pond")
    true_labels = {path: _POND_LABELS.get(label, label) for path, label in simulated_season.items()}
    store_true_labels(workspace, true_labels)
    unsent_paths = list(simulator.write_season(tmp_path / "later", day_count=40, images_per_day=6, seed=3))
    inbox = tmp_path / "inbox"
    inbox.mkdir()

    def send_image_and_count_rows(from_clause):
        if unsent_paths:
            shutil.move(unsent_paths.pop(), inbox)
        return query_rows(workspace, f"select count(*) as row_count from {from_clause}")[0]["row_count"]

    serve_arguments = ["serve", "--watch", inbox, "--deployment", "lake", "--model", "pond"]
    with start_command(trained_workspace, *serve_arguments) as service:
        wait_until(
            lambda: send_image_and_count_rows("decisions"),
            service,
            timeout_s=420,
            interval_s=_FEED_INTERVAL_S,
        )
        [decision] = query_rows(workspace, "from decisions")
        assert decision["passed"], decision["reason"]
        assert decision["cause"] == "schedule"

        old_predictions = f"predictions where model_version = '{champion.version}'"
        wait_until(
            lambda: send_image_and_count_rows(old_predictions) == 0, service, interval_s=_FEED_INTERVAL_S
        )
        unsent_paths.clear()
        sent_count = len(simulated_season) + len(list(inbox.iterdir()))
        wait_until(lambda: send_image_and_count_rows("predictions") >= sent_count, service, interval_s=0.2)
        service.send_signal(signal.SIGTERM)
        assert service.wait() == 0

    current_model = ModelRegistry(workspace).get_current_model("pond")
    assert current_model.version == decision["challenger"]
    assert len(current_model.manifest.labels) == 5
    summary_query = """select count(*) as row_count, count(distinct source) as file_count,
                       list(distinct model_version) as versions from predictions"""
    expected_summary = {
        "row_count": sent_count,
        "file_count": sent_count,
        "versions": [current_model.version],
    }
    assert query_rows(workspace, summary_query) == [expected_summary]
    assert len(query_rows(workspace, "from labels")) == len(simulated_season)
    assert len(query_rows(workspace, "from decisions")) == 1
    assert any(current_model.version in row["message"] for row in query_rows(workspace, "from alerts"))
