import shutil
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

import pytest

from infra.simulated_files import write_camera_card, write_detector_file
from taxastream.core.settings import ServingSettings, Settings
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.local import classify_files
from taxastream.retraining.backfill import adopt_results, backfill_images, compare_counts, reclassify_chunk
from taxastream.review.audits import draw_audit
from taxastream.sources import simulator
from taxastream.survey import Selection, Survey
from tests.support.retraining import classify_season, store_true_labels
from tests.support.tables import query_rows


@pytest.fixture
def populated_workspace(workspace, simulated_season, fake_backend, tmp_path):
    """Labelled and audited plankton, unlabelled plankton, a frame with two boxes and an empty frame."""
    opened_workspace = Workspace.open(workspace)
    classify_season(opened_workspace, simulated_season)
    draw_audit(opened_workspace, Selection(by="all"), 20, seed=0)
    store_true_labels(opened_workspace, simulated_season)
    card = write_camera_card(tmp_path / "card", ["2024:05:01 10:00:00"] * 2)
    write_detector_file(card / "md.json", {"IMG0.JPG": [(1, 0.9), (1, 0.5)], "IMG1.JPG": []})
    classify_files(opened_workspace, [card], "ridge")
    simulator.write_class_directories(tmp_path / "unlabelled", images_per_class=2, seed=9)
    classify_files(opened_workspace, [tmp_path / "unlabelled"], "other")
    return opened_workspace


def backfill_in_small_chunks(workspace, model, max_chunk_count=None):
    """Backfill in this process, stopping after `max_chunk_count` chunks of 16. Return the image count."""
    workspace = replace(workspace, settings=Settings(serving=ServingSettings(batch_images=16)))
    classify = BatchClassifier(workspace, "default").classify_records

    def classify_chunks(chunks):
        return (reclassify_chunk(classify, chunk) for chunk in islice(chunks, max_chunk_count))

    return backfill_images(workspace, model, classify_chunks)


def index_nonzero_counts(counts, count_column):
    """Return the non-zero values of `count_column`, by (deployment, period, taxon)."""
    rows = [row for row in counts.to_pylist() if row[count_column]]
    return {(row["deployment"], row["period"], row["taxon"]): row[count_column] for row in rows}


def test_backfill_resumes_previews_its_effect_and_is_adopted_without_changing_labels(populated_workspace):
    workspace = populated_workspace
    registry = ModelRegistry(workspace)
    survey = Survey(workspace)
    old_model = registry.get_current_model("default")
    pond_model = registry.get_current_model("pond")
    shutil.move(pond_model.path, old_model.path.parent)
    new_model = registry.find_model(pond_model.version)
    registry.promote_model(new_model)
    original_counts = survey.counts()
    original_labels = query_rows(workspace, "from labels order by 1")
    started_at = datetime.now(UTC)
    image_count = len(query_rows(workspace, "select image_id from predictions where route != 'detector'"))

    first_run_count = backfill_in_small_chunks(workspace, new_model, max_chunk_count=1)
    assert 0 < first_run_count < image_count
    assert backfill_in_small_chunks(workspace, new_model) == image_count - first_run_count
    assert backfill_in_small_chunks(workspace, new_model) == 0
    assert survey.counts().equals(original_counts)

    preview = compare_counts(workspace, new_model, Selection())
    assert adopt_results(workspace, new_model) == image_count
    assert adopt_results(workspace, new_model) == 0

    adopted_counts = index_nonzero_counts(survey.counts(sparse=True), "count")
    assert index_nonzero_counts(preview, "new_count") == adopted_counts
    versions_query = "select distinct model_version from (from predictions union all by name from detections)"
    assert query_rows(workspace, versions_query) == [{"model_version": new_model.version}]
    assert query_rows(workspace, "from labels order by 1") == original_labels
    assert len(query_rows(workspace, "from predictions")) == image_count + 1
    assert survey.counts(Selection(as_of=started_at)).equals(original_counts)

    assert registry.roll_back_model("default").version == old_model.version
    assert registry.get_current_version("default") == old_model.version
    with pytest.raises(UserError, match="no longer current"):
        adopt_results(workspace, new_model)
    with pytest.raises(UserError, match="no earlier version"):
        registry.roll_back_model("default")
