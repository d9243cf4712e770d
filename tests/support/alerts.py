"""Configures and runs alert checks on a simulated May 2024."""

from datetime import UTC, datetime, timedelta

from taxastream.alerts.checker import check_alerts
from taxastream.alerts.drift.features import measure_image
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.workspace import Workspace
from taxastream.domain.records import SampleRecord
from taxastream.storage.repositories.alerts import read_alerts
from tests.support.tables import open_repositories, store_predictions


def get_may_time(day, hour=12):
    """Return a UTC time in May 2024. `day` and `hour` may lie outside their usual ranges."""
    return datetime(2024, 5, 1, tzinfo=UTC) + timedelta(days=day - 1, hours=hour)


def write_alert_settings(workspace, toml_text):
    """Replace the settings with `toml_text` under [alerts]."""
    (workspace / "taxastream.toml").write_text(f"[alerts]\n{toml_text}")


def check_and_list_changes(workspace, now):
    """Run a check, and return the kind, the taxon and "raised" or "cleared" of each alert that it changed."""
    rows = check_alerts(Workspace.open(workspace), now).to_pylist()
    return [(row["kind"], row["taxon"], "cleared" if row["cleared_at"] else "raised") for row in rows]


def check_on_may_day(workspace, day, hour=13):
    """Run `check_and_list_changes` at a time in May 2024."""
    return check_and_list_changes(workspace, get_may_time(day, hour))


def read_alert_rows(workspace, **filters):
    return read_alerts(Workspace.open(workspace), **filters).to_pylist()


def store_daily_samples(
    workspace, label_counts_by_day, *, volume_l=1, missing_image_count=0, clock=SYSTEM_CLOCK, **shared_columns
):
    """Store a sample `day N` of the deployment `lake` at noon of each day. Return the ids of their images."""
    samples = []
    images = []
    for day, label_counts in label_counts_by_day.items():
        sample_id = f"day {day}"
        expected_count = sum(label_counts.values()) + missing_image_count
        samples.append(
            SampleRecord("lake", sample_id, expected_count, get_may_time(day), volume_ml=1000 * volume_l)
        )
        for label, image_count in label_counts.items():
            images += [(get_may_time(day), label, {"sample_id": sample_id})] * image_count
    open_repositories(workspace, clock=clock).store_samples(samples)
    return store_predictions(workspace, "lake", images, clock=clock, **shared_columns)


def measure_unscored_image(image_bytes, *, source=None, is_camera=False, capture_hour=0):
    """Return the drift features of an image that no model has classified."""
    prediction = {
        "image_id": "",
        "model_version": "",
        "label": "",
        "quorum_agreement": None,
        "novelty": None,
        "source": source,
        "captured_at": datetime.fromtimestamp(3600 * capture_hour, UTC),
    }
    return measure_image(prediction, image_bytes, is_camera=is_camera)
