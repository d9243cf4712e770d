"""The drift detector on real frames, and on images in the tables."""

from datetime import UTC, datetime, timedelta

import numpy as np
from PIL import ImageFilter

from infra.simulated_files import encode_image
from taxastream.alerts.checker import check_alerts, reset_drift_reference
from taxastream.alerts.drift.detector import DriftDetector
from taxastream.alerts.episodes import AlertKind
from taxastream.core.workspace import Workspace
from taxastream.sources import simulator
from tests.support.alerts import measure_unscored_image, read_alert_rows
from tests.support.environment import get_sample_path
from tests.support.tables import append_rows, store_predictions


def encode_labelled_images(blur_sigma_px):
    """Return 140 pairs of a label and a JPEG. The organisms are the same for each `blur_sigma_px`."""
    rng = np.random.default_rng(0)
    blur = ImageFilter.GaussianBlur(blur_sigma_px)
    return [
        (label, encode_image(simulator.draw_organism(label, rng).reduce(2).filter(blur)))
        for label in simulator.LABELS * 28
    ]


def test_nights_snow_and_dew_of_a_real_camera_are_no_drift():
    paths = sorted(get_sample_path("data/camtrap-mlwic").glob("*/*.jpg"), key=lambda path: path.name)[::3]
    frames = [
        measure_unscored_image(path.read_bytes(), is_camera=True, capture_hour=3 * index)
        for index, path in enumerate(paths)
    ]
    detector = DriftDetector(is_camera=True)

    detector.add_observations(frames)
    assert detector.alarms == {}
    assert detector.recovered_kinds == set()

    detector.add_observations(frame._replace(sharpness=frame.sharpness - 0.8) for frame in frames[:60])
    assert detector.get_strongest_alarm(AlertKind.IMAGE_DRIFT)


def test_blur_in_stored_images_raises_an_alert_until_it_ends_or_is_accepted(workspace):
    sharp_images = encode_labelled_images(0)
    blurred_images = encode_labelled_images(1.5)
    capture_times = (datetime.now(UTC) - timedelta(seconds=age_s) for age_s in range(9000, 0, -1))

    def store_images(labelled_images):
        image_ids = store_predictions(
            workspace, "lake", [(next(capture_times), label) for label, _ in labelled_images]
        )
        image_rows = [
            {"image_id": image_id, "bytes": jpeg}
            for image_id, (_, jpeg) in zip(image_ids, labelled_images, strict=True)
        ]
        append_rows(workspace, "images", image_rows)
        return image_ids

    def check_for_changed_alerts():
        return check_alerts(Workspace.open(workspace)).to_pylist()

    store_images(sharp_images * 2)
    assert check_for_changed_alerts() == []

    blurred_ids = store_images(blurred_images)
    [alert] = check_for_changed_alerts()
    assert alert["kind"] == AlertKind.IMAGE_DRIFT
    assert len(set(alert["evidence"]) & set(blurred_ids)) == 4
    assert "less sharp" in alert["message"]

    store_images(sharp_images)
    assert [bool(row["cleared_at"]) for row in check_for_changed_alerts()] == [True]
    store_images(blurred_images)
    assert [bool(row["cleared_at"]) for row in check_for_changed_alerts()] == [False]

    reset_drift_reference(Workspace.open(workspace), "lake")
    store_images(blurred_images * 2)
    assert check_for_changed_alerts() == []
    assert read_alert_rows(workspace, is_open_only=True) == []
