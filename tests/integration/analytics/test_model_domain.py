"""Imagery outside the model's domain counts as unidentified, and a bloom or one visit does not."""

from datetime import datetime, timedelta

import pytest

from taxastream.analytics import model_domain
from taxastream.analytics.session_factory import connect_analysis_session
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.workspace import Workspace
from taxastream.inference.novelty import UNKNOWN_NOVELTY_THRESHOLD
from taxastream.survey import Selection, Survey
from tests.support.analytics import Scenario, store_human_labels
from tests.support.tables import store_predictions

LABELS = ["daphnia", "cyclops", "asterionella", "fragilaria"]


def build_images(labels, novelty, day=1, interval_s=1):
    start = datetime(2024, 5, day)
    return [
        (start + timedelta(seconds=index * interval_s), label, {"novelty": novelty})
        for index, label in enumerate(labels)
    ]


def find_mismatched_deployments(workspace, **options):
    with connect_analysis_session(Workspace.open(workspace), Selection(), now=SYSTEM_CLOCK.now()) as session:
        return [mismatch.deployment for mismatch in model_domain.find_domain_mismatches(session, **options)]


def test_only_imagery_that_is_novel_throughout_is_outside_the_domain(workspace):
    familiar_days = build_images(LABELS * 3, 0.4) + build_images(LABELS * 3, 0.4, day=2)
    long_bloom = build_images(LABELS * 5, 0.4)
    for day in (2, 3):
        long_bloom += build_images(["daphnia"] * 100 + LABELS * 6, 1.0, day=day)
    plankton_images = {
        "foreign": build_images(["cyclops"] * 17 + ["daphnia"] * 2, 1.0),
        "few images": build_images(LABELS * 2, 1.0),
        "mildly shifted": build_images(LABELS * 10, 0.96),
        "bloom alone": build_images(["daphnia"] * 200, 1.0),
        "bloom": familiar_days + build_images(["daphnia"] * 200, 1.0),
        "bloom under every label": familiar_days + build_images(LABELS * 50, 1.0, day=3),
        "long bloom with other labels": long_bloom,
    }
    camera_images = {
        "one visit": build_images(LABELS * 20, 1.0, interval_s=300),
        "foreign camera": build_images(LABELS * 5, 1.0, interval_s=3600),
    }
    scenario = Scenario()
    for instrument, images_by_deployment in (("spc", plankton_images), ("camera", camera_images)):
        for name, images in images_by_deployment.items():
            scenario.add_images(name, images, instrument=instrument)
    scenario.store_tables(workspace)

    assert find_mismatched_deployments(workspace) == ["foreign", "foreign camera"]


def test_unknown_threshold_is_that_of_the_ensemble():
    assert model_domain.UNKNOWN_THRESHOLD == UNKNOWN_NOVELTY_THRESHOLD


def test_model_labels_outside_the_domain_are_unidentified_in_every_period(workspace, caplog):
    novel_images = build_images(LABELS * 10, 1.0) + build_images(LABELS * 10, 1.0, day=2)
    image_ids = store_predictions(
        workspace, "pier", novel_images + build_images(["daphnia"] * 2, 0.5, day=20)
    )
    store_human_labels(workspace, {image_ids[0]: "cyclops"})

    def read_known_counts(**selection_fields):
        rows = Survey(workspace).counts(Selection(by="all", **selection_fields)).to_pylist()
        return {(row["taxon"], row["kind"]): row["count"] for row in rows if row["count"] is not None}

    assert read_known_counts() == {("unidentified", "unidentified"): 81, ("cyclops", "organism"): 1}
    assert read_known_counts(since="2024-05-15", rank="order") == {("unidentified", "unidentified"): 2}
    assert "outside the model's domain" in caplog.text
    assert Survey(workspace).diversity(Selection(by="all"))["richness"].to_pylist() == [None]


@pytest.mark.parametrize("is_cache_damaged", [False, True])
def test_cached_counts_follow_the_table(workspace, is_cache_damaged):
    cache_path = workspace / "cache" / "novelty-counts.json"
    store_predictions(workspace, "pier", build_images(LABELS * 2, 1.0))
    assert find_mismatched_deployments(workspace, min_cached_row_count=0) == []
    if is_cache_damaged:
        cache_path.write_bytes(cache_path.read_bytes()[:20])

    store_predictions(workspace, "pier", build_images(LABELS * 2, 1.0, day=2))

    assert find_mismatched_deployments(workspace, min_cached_row_count=0) == ["pier"]
    assert cache_path.read_text().count("pier") == 2
