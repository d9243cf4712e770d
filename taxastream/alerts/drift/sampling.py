"""Feeds a deployment's drift detector with a sample of its newly stored images."""

from datetime import UTC, datetime, timedelta

from taxastream.alerts.drift.detector import DriftDetector
from taxastream.alerts.drift.features import measure_image
from taxastream.alerts.sessions import MAX_CAPTURE_LEAD, MAX_WRITE_LEAD
from taxastream.analytics.session import AnalysisSession
from taxastream.core.clock import Clock
from taxastream.storage.repositories.images import read_stored_images
from taxastream.storage.schemas import Row

# The most images of one deployment that a check decodes. A frame costs more than a crop.
_MAX_CROP_COUNT = 240
_MAX_FRAME_COUNT = 48
_MAX_LATENESS = timedelta(hours=1)


def update_drift_detector(
    session: AnalysisSession, deployment_name: str, clock: Clock, *, is_camera: bool
) -> None:
    """Add a sample of the deployment's new images to its stored detector, and advance its cursors."""
    workspace = session.workspace
    detector = DriftDetector.load_state(workspace, deployment_name)
    if detector.is_camera != is_camera:
        detector = DriftDetector(is_camera=is_camera)
    system_time = clock.now()
    predictions = _sample_new_predictions(session, deployment_name, detector, system_time)
    if not predictions:
        return

    examined_ids = {observation.image_id for observation in detector.window}
    new_predictions = {row["image_id"]: row for row in predictions if row["image_id"] not in examined_ids}
    observations = []
    for image in read_stored_images(workspace, new_predictions):
        if observation := measure_image(
            new_predictions[image["image_id"]], image["bytes"], is_camera=is_camera
        ):
            observations.append(observation)
    observations.sort(key=lambda observation: (observation.time_s, observation.image_id))
    detector.add_observations(observations)

    detector.stored_until = min(predictions[0]["last_stored_at"], system_time)
    captured_until = predictions[0]["last_captured_at"]
    # A cursor that lies in the future, after a clock step, is discarded.
    if detector.captured_until and detector.captured_until <= session.now + MAX_CAPTURE_LEAD:
        captured_until = max(detector.captured_until, captured_until)
    detector.captured_until = captured_until
    detector.save_state(workspace, deployment_name)


def _sample_new_predictions(
    session: AnalysisSession, deployment_name: str, detector: DriftDetector, system_time: datetime
) -> list[Row]:
    # Images from before the window, as from an archive, say nothing about the lens today.
    min_capture_time = datetime.fromtimestamp(0, UTC)
    if detector.window:
        last_capture_time = datetime.fromtimestamp(detector.window[-1].time_s, UTC)
        min_capture_time = min(last_capture_time, session.now) - _MAX_LATENESS
    # A write cursor that lies in the future, after a clock step, is not used.
    is_write_cursor_usable = detector.stored_until is not None and detector.stored_until <= system_time
    sample = session.query_table(
        "drift_sample",
        deployment_name=deployment_name,
        is_first_sample=detector.stored_until is None,
        stored_after=detector.stored_until if is_write_cursor_usable else None,
        max_write_time=system_time + MAX_WRITE_LEAD,
        captured_after=detector.captured_until,
        min_capture_time=min_capture_time,
        max_image_count=_MAX_FRAME_COUNT if detector.is_camera else _MAX_CROP_COUNT,
    )
    return sample.to_pylist()
