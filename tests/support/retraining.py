"""Prepares the labelled images from which retraining starts."""

from taxastream.domain.records import PersonLabel
from taxastream.pipeline.local import classify_files
from taxastream.review.label_store import store_labels
from tests.support.tables import query_rows


def classify_season(workspace, season_labels, model_name=None):
    """Classify the images of the fixture `simulated_season` under the deployment `lake`."""
    classify_files(workspace, list(season_labels), "lake", model_name)


def store_true_labels(workspace, labels_by_path):
    """Give each stored image, as a person would, the label that `labels_by_path` has for its file."""
    labels_by_source = {str(path): label for path, label in labels_by_path.items()}
    labels_by_image = {
        row["image_id"]: [PersonLabel(labels_by_source[row["source"]])]
        for row in query_rows(workspace, "select image_id, source from predictions")
    }
    store_labels(workspace, labels_by_image, "import")
