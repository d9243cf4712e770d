"""MegaDetector's JSON, which Timelapse reads beside the user's own frames."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import UNCLASSIFIED_LABEL, AnalysisSession
from taxastream.analytics.sql_session import SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.exports.deployments import DeploymentPolicy
from taxastream.exports.destination import ExportDestination
from taxastream.exports.frame_paths import PathLayout, choose_path_layout
from taxastream.exports.plan import ExportPlan, format_count_notes
from taxastream.exports.privacy import Privacy
from taxastream.exports.scope import (
    DEFAULT_PRIVACY,
    DEFAULT_SELECTION,
    EXPORTS_CATALOG,
    SOFTWARE_VERSION,
    SQL_DIRECTORY,
    ExportScope,
    open_export_scope,
)
from taxastream.exports.streaming import BATCH_ROW_COUNT
from taxastream.storage.schemas import Row

# The reader of detector files recognizes our own exports by this `classifier`, and skips them.
_FILE_SIGNATURE = b'{"info": {"format_version": "1.4", "classifier": "taxastream'
_CATEGORY_IDS = {"animal": "1", "person": "2", "vehicle": "3"}
_WHOLE_FRAME_BOX = {"score": 1.0, "x": 0, "y": 0, "width": 1, "height": 1}

MEGADETECTOR_CATALOG = SqlCatalog(
    SQL_DIRECTORY / "megadetector",
    parent=EXPORTS_CATALOG,
)


def export_megadetector(
    workspace: Workspace | Path | str,
    out: Path | str,
    selection: Selection = DEFAULT_SELECTION,
    *,
    root: Path | str | None = None,
    privacy: Privacy = DEFAULT_PRIVACY,
    dry_run: bool = False,
) -> ExportPlan:
    """Write one JSON file. Paths start from `root`, by default the deepest directory with all frames."""
    destination = ExportDestination(out, _FILE_SIGNATURE)
    policy = DeploymentPolicy.PREFER_CAMERAS
    with open_export_scope(workspace, destination, selection, privacy, MEGADETECTOR_CATALOG, policy) as scope:
        session = scope.session
        layout = choose_path_layout(session, root)
        session.bind(root_directory=layout.root_directory)
        session.load_rows("base_directories", layout.base_directories)
        plan = _create_plan(scope, layout)
        plan.log_and_validate()
        if not dry_run:
            with destination.stage_output() as draft_path, draft_path.open("w", encoding="utf-8") as file:
                file.writelines(_generate_json_chunks(session))
    return plan


def _create_plan(scope: ExportScope, layout: PathLayout) -> ExportPlan:
    categories = scope.session.fetch_rows(
        """SELECT get_current_name(label), category FROM label_categories
           SEMI JOIN published_sightings USING (model_version, label) ORDER BY model_version, label"""
    )
    listed_count = scope.count_rows("FROM listed_frames")
    unclassified_count = scope.count_rows("FROM unclassified_frames")
    unchecked_count = scope.count_rows("FROM frame_paths") - listed_count - unclassified_count
    repeated_path_count = scope.count_rows("SELECT path FROM frame_paths GROUP BY path HAVING count(*) > 1")

    notes = list(layout.notes)
    notes += format_count_notes(
        {
            "Paths that several frames had, which Timelapse will confuse": repeated_path_count,
            "Empty frames omitted, because a person is not ruled out in them": unchecked_count,
            "Frames omitted, because they are unclassified and have no detector result": unclassified_count,
        }
    )
    if scope.blurred_deployment_names:
        notes.append("This file has no coordinates, but its paths may name locations. Keep it private.")
    missing = []
    if unclassified_count and not listed_count:
        missing.append(
            "a frame with a label or a detector's result: `taxastream status` says how to classify"
        )
    return scope.create_plan(
        contents={"frames": listed_count},
        published={
            label: f"{category}: {label}" if category else "no detection"
            for label, category in categories
            if label != UNCLASSIFIED_LABEL
        },
        notes=notes,
        missing=missing,
    )


def _generate_json_chunks(session: AnalysisSession) -> Iterator[str]:
    """Yield the document a frame at a time, since it may not fit in memory."""
    labels = [label for (label,) in session.query_rows("classification_labels")]
    # A class 1 named `animal` can be mistaken for the detector's category 1.
    labels.sort(key=lambda label: label.lower() == "animal")
    class_ids = {label: str(class_number) for class_number, label in enumerate(labels, 1)}
    header = {
        "info": {
            "format_version": "1.4",
            "classifier": f"taxastream {SOFTWARE_VERSION}",
            "detector": "unknown",
        },
        "detection_categories": {category_id: category for category, category_id in _CATEGORY_IDS.items()},
        "classification_categories": {class_id: label for label, class_id in class_ids.items()},
    }
    yield json.dumps(header).removesuffix("}") + ', "images": ['

    batches = session.connection.sql(session.render_query("frame_sightings")).to_arrow_reader(BATCH_ROW_COUNT)
    rows = (row for batch in batches for row in batch.to_pylist())
    separator = "\n"
    for (_, path), sightings in groupby(rows, itemgetter("image_id", "path")):
        yield separator + json.dumps(
            {"file": path, "detections": _build_frame_detections(list(sightings), class_ids)}
        )
        separator = ",\n"
    yield "\n]}\n"


def _build_frame_detections(sightings: Sequence[Row], class_ids: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the `detections` of one frame, from its rows of `frame_sightings`."""
    if not any(sighting["category"] or sighting["box"] for sighting in sightings):
        return []
    other_boxes = sightings[0]["other_boxes"] or []
    other_box_categories = {box["kind"] for box in other_boxes}
    detections = []
    for sighting in sightings:
        category = sighting["category"]
        if not sighting["box"] and (category is None or category in other_box_categories):
            # The label says that the frame is empty, or repeats a person's or a vehicle's box.
            continue
        boxes = [sighting["box"] or _WHOLE_FRAME_BOX]
        if len(sightings) == 1 and category == "animal" and sighting["frame_boxes"]:
            # A person labels a whole frame. If with one animal, that is what its boxes contain.
            boxes = sighting["frame_boxes"]
        classifications = _list_classifications(sighting, class_ids)
        for box in boxes:
            detection = _build_detection("animal" if sighting["box"] else category, box)
            detections.append(detection | {"classifications": classifications})
    return detections + [_build_detection(box["kind"], box) for box in other_boxes]


def _list_classifications(sighting: Row, class_ids: Mapping[str, str]) -> list[tuple[str, float]]:
    """Return pairs of class id and score: the model's best labels, or else the sighting's one label."""
    if sighting["label"] == UNCLASSIFIED_LABEL:
        return []
    labels = sighting["top_labels"]
    scores = sighting["top_probabilities"]
    if sighting["is_human_label"] or not labels:
        labels = [sighting["label"]]
        scores = [sighting["confidence"] or 1.0]
    # Classes that have been merged share one name, which keeps its first and highest score.
    scores_by_label: dict[str, float] = {}
    for label, score in zip(labels, scores, strict=True):
        scores_by_label.setdefault(label, score)
    return [(class_ids[label], round(score, 6)) for label, score in scores_by_label.items()]


def _build_detection(category: str, box: Mapping[str, float]) -> dict[str, Any]:
    bounds = [box["x"], box["y"], box["width"], box["height"]]
    return {"category": _CATEGORY_IDS[category], "conf": box["score"], "bbox": bounds}
