"""Images that are stored with no model, and the first model's work on them."""

import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
from deltalake import DeltaTable
from hypothesis import given, settings
from hypothesis import strategies as st

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.settings import Settings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Box, DetectionUpdate, ImageRecord
from taxastream.pipeline.backlog import BacklogWorker, classify_backlog, process_backlog_after_promotion
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from taxastream.pipeline.model_lookup import ModelStoreUnavailableError
from taxastream.sources import simulator
from taxastream.storage.expiry import find_missing_images
from taxastream.storage.maintenance import maintain_tables
from taxastream.storage.repositories.images import ImageRepository
from taxastream.storage.repositories.predictions import PredictionRepository
from tests.support.commands import invoke_command, read_command_rows
from tests.support.models import load_fake_backends, write_synthetic_model
from tests.support.pipeline import send_batches
from tests.support.tables import open_writer, query_rows

pytestmark = pytest.mark.usefixtures("fake_backend")

ANIMAL_BOX = Box("animal", 0.9, 0.1, 0.1, 0.05, 0.05)
PERSON_BOX = Box("person", 0.9, 0, 0, 0.5, 0.5)
# Over ten, so that their order as text differs from their order as numbers.
HERD_BOXES = tuple(Box("animal", 0.5 + index / 40, index / 15, 0.2, 0.1, 0.3) for index in range(12))
VOLATILE_COLUMNS = "classified_at, stored_at"


def create_frame(seed, **record_fields):
    """Return a frame that is large enough to be stored reduced."""
    image = create_noise_image(seed, (25, 20)).resize((1250, 1000))
    return ImageRecord("ridge", f"/card/{seed}.jpg", encode_image(image), **record_fields)


def create_crop(seed, deployment="lake", **record_fields):
    image = simulator.draw_organism("daphnia", np.random.default_rng(seed))
    return ImageRecord(deployment, f"/crops/{seed}.png", encode_image(image, "PNG"), **record_fields)


def create_classifier(workspace_root, model_name="default"):
    return BatchClassifier(Workspace.open(workspace_root), model_name, backend_loader=load_fake_backends)


def store_records(workspace_root, *record_batches):
    classify = create_classifier(workspace_root).classify_records
    return send_batches(open_writer(workspace_root), *record_batches, classify=classify)


def install_models(template, workspace_root):
    shutil.copytree(template / "models", workspace_root / "models")


def read_results(workspace_root):
    """Return every stored value but the times of writing. Batching changes a float's last digits."""

    def round_floats(value):
        if isinstance(value, list):
            return [round_floats(item) for item in value]
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    queries = (
        f"SELECT * EXCLUDE (arrived_at, {VOLATILE_COLUMNS}) FROM predictions ORDER BY 1",
        f"SELECT * EXCLUDE ({VOLATILE_COLUMNS}) FROM detections ORDER BY 1",
        "SELECT * EXCLUDE (stored_at, bytes), md5(bytes) FROM images ORDER BY 1",
    )
    return [
        [round_floats(list(row.values())) for row in query_rows(workspace_root, query)] for query in queries
    ]


def read_routes(workspace_root):
    return [
        row["route"] for row in query_rows(workspace_root, "SELECT route FROM predictions ORDER BY source")
    ]


@pytest.fixture(scope="module")
def frame_template(tmp_path_factory):
    """A read-only workspace with a model for whole scenes."""
    root = tmp_path_factory.mktemp("frame model")
    write_synthetic_model(root, kind="frame")
    return root


@pytest.fixture
def empty_root(tmp_path):
    return tmp_path / "no model #1"


@pytest.mark.parametrize("template_name", ["synthetic_template", "frame_template"])
def test_first_model_gives_the_rows_that_it_would_have_given_on_arrival(template_name, request, tmp_path):
    template = request.getfixturevalue(template_name)
    records = [
        create_crop(0),
        create_crop(1, diameter_px=12.5),
        create_frame(2),
        create_frame(3, boxes=(PERSON_BOX, *HERD_BOXES)),
        create_frame(4, boxes=(PERSON_BOX,)),
        create_frame(5),
        ImageRecord("lake", "/crops/broken.png", b"no image"),
    ]
    early_update = DetectionUpdate("ridge", "5.jpg", boxes=(ANIMAL_BOX,))
    install_models(template, tmp_path / "expected")
    store_records(tmp_path / "expected", [early_update], records)
    root = tmp_path / "late"

    metrics = store_records(root, [early_update], records)

    assert (metrics.unclassified_count, metrics.classified_count) == (5, 1)
    assert query_rows(
        root,
        """SELECT DISTINCT route, label, taxon, model_version, confidence, agreement, members_run
           FROM (FROM predictions UNION ALL BY NAME FROM detections) ORDER BY 1""",
    ) == [
        {"route": route, "label": label, "taxon": label, "members_run": 0}
        | dict.fromkeys(["model_version", "confidence", "agreement"])
        for route, label in (("detector", "human"), ("unclassified", None))
    ]
    assert query_rows(root, "SELECT source FROM open_rejects") == [{"source": "/crops/broken.png"}]

    stored_before = datetime.now(UTC)
    install_models(template, root)
    # A first run ends between its commits to `detections` and to `predictions`.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PredictionRepository, "fill_backlog_scores", Mock(side_effect=OSError("power cut")))
        with pytest.raises(OSError, match="power cut"):
            classify_backlog(Workspace.open(root), "default")
    assert classify_backlog(Workspace.open(root), "default") == 5

    assert read_results(root) == read_results(tmp_path / "expected")
    reduced_count = len(query_rows(root, "SELECT image_id FROM images WHERE reduced"))
    assert reduced_count == (4 if template_name == "frame_template" else 0)
    assert len(query_rows(root, "FROM predictions WHERE label IS NULL", as_of=stored_before)) == 5
    assert classify_backlog(Workspace.open(root), "default") == 0


@settings(max_examples=10)
@given(st.lists(st.sampled_from([ANIMAL_BOX, PERSON_BOX, *HERD_BOXES[:2]]), max_size=4, unique=True))
def test_boxes_and_detector_labels_do_not_depend_on_the_model(synthetic_template, tmp_path_factory, boxes):
    inputs = [identify_record(create_crop(0, boxes=tuple(boxes)))]

    rows = create_classifier(tmp_path_factory.mktemp("empty")).classify_records(inputs)

    expected_rows = create_classifier(synthetic_template).classify_records(inputs)
    box_columns = ["detection_id", "boxes_id", "score", "x", "y", "width", "height"]
    assert rows.detections.select(box_columns) == expected_rows.detections.select(box_columns)
    [row] = rows.predictions.to_pylist()
    [expected_row] = expected_rows.predictions.to_pylist()
    assert row["other_boxes"] == expected_row["other_boxes"]
    assert row["label"] == (None if rows.detections else expected_row["label"])


@pytest.mark.parametrize("arrival", ["before the backlog", "while it is classified"])
def test_boxes_that_arrive_after_the_first_model_are_kept(arrival, frame_template, empty_root, tmp_path):
    update = DetectionUpdate("ridge", "0.jpg", boxes=(ANIMAL_BOX,))
    install_models(frame_template, tmp_path / "expected")
    store_records(tmp_path / "expected", [create_frame(0, boxes=update.boxes)])
    store_records(empty_root, [create_frame(0)], [replace(update, boxes=HERD_BOXES[:2])])
    install_models(frame_template, empty_root)

    def classify_beside_a_writer(inputs):
        store_records(empty_root, [update])
        return create_classifier(empty_root).classify_records(inputs)

    if arrival == "before the backlog":
        store_records(empty_root, [update])
    worker = BacklogWorker(Workspace.open(empty_root), classify_beside_a_writer)
    worker.classify_backlog()

    assert worker.classified_count == 0
    assert read_results(empty_root) == read_results(tmp_path / "expected")


def test_boxes_of_an_interrupted_batch_are_classified_when_it_is_sent_again(frame_template, empty_root):
    frame = create_crop(0, boxes=HERD_BOXES[:2])
    rows = create_classifier(empty_root).classify_records([identify_record(frame)])
    # The writer ended before its commit to `predictions`.
    open_writer(empty_root).repositories.detections.append_table(rows.detections)
    install_models(frame_template, empty_root)

    store_records(empty_root, [frame])

    assert query_rows(empty_root, "SELECT count(label) AS count FROM detections") == [{"count": 2}]


def test_stopped_worker_commits_its_results_and_does_not_repeat_a_failure(
    synthetic_template, empty_root, caplog
):
    noise = [ImageRecord("lake", f"{seed}.jpg", encode_image(create_noise_image(seed))) for seed in range(70)]
    store_records(empty_root, noise)
    damaged_id = query_rows(empty_root, "SELECT min(image_id) AS id FROM images")[0]["id"]
    ImageRepository(empty_root / "tables").set_column_value(f"image_id = '{damaged_id}'", "bytes", b"junk")
    install_models(synthetic_template, empty_root)
    worker = BacklogWorker(Workspace.open(empty_root))
    call_numbers = count()

    worker.classify_backlog(should_continue=lambda: next(call_numbers) < 2)
    # The first chunk has 64 images, of which one is damaged.
    assert read_routes(empty_root).count("unclassified") == 70 - worker.classified_count == 7
    worker.classify_backlog()
    worker.classify_backlog()

    assert query_rows(empty_root, "SELECT image_id FROM predictions WHERE label IS NULL") == [
        {"image_id": damaged_id}
    ]
    assert caplog.text.count(f"{damaged_id}: not a JPEG") == 1


def test_each_deployment_waits_for_its_own_model(synthetic_template, empty_root, tmp_path, caplog):
    for seed, name in enumerate(["lake", "pond", "reef", "tarn"]):
        (tmp_path / f"{name}.png").write_bytes(create_crop(seed).data)

    def classify(name, *options):
        return invoke_command(
            empty_root, "classify", tmp_path / f"{name}.png", "--deployment", name, *options
        )

    result = classify("lake")
    assert result.stdout == "1 stored unclassified, 0 classified, 0 rejected, 0 already stored.\n"
    assert "taxastream train --from-labels`" in result.stderr
    classify("pond", "--model", "pond")
    classify("reef", "--model", "reef")
    classify("tarn")
    shutil.copytree(synthetic_template / "models" / "pond", empty_root / "models" / "pond")

    with caplog.at_level("INFO", "taxastream"):
        process_backlog_after_promotion(Workspace.open(empty_root), "pond", timeout_s=0)
    assert f"run: taxastream backfill --model pond --workspace '{empty_root}'" in caplog.text
    assert "2 images of lake, tarn are unclassified" in caplog.text
    assert "no count would change" in invoke_command(empty_root, "backfill", "--model", "pond").stderr
    assert [row["unclassified"] for row in read_command_rows(empty_root, "status")] == [1, 0, 1, 1]

    assert "1 already stored; 1 classified that were" in classify("tarn", "--model", "pond").stdout
    shutil.copytree(synthetic_template / "models" / "default", empty_root / "models" / "default")
    assert "1 images of reef are unclassified" in classify("lake").stderr
    rows = query_rows(
        empty_root, "SELECT label IN ('flea', 'speck') AS is_pond FROM predictions ORDER BY source"
    )
    assert [row["is_pond"] for row in rows] == [False, True, None, True]


@pytest.mark.parametrize("missing_path", ["models", "models/default", "models/default/current"])
def test_unavailable_models_are_not_mistaken_for_none(missing_path, workspace):
    running_classifier = create_classifier(workspace)
    send_batches(open_writer(workspace), [create_crop(0)], classify=running_classifier.classify_records)
    (workspace / missing_path).rename(workspace / "unmounted")

    for classifier in (running_classifier, create_classifier(workspace)):
        with pytest.raises(ModelStoreUnavailableError, match="Mount that storage"):
            send_batches(open_writer(workspace), [create_crop(1)], classify=classifier.classify_records)

    assert len(read_routes(workspace)) == 1


def test_link_to_unmounted_models_is_not_mistaken_for_none(empty_root, tmp_path):
    empty_root.mkdir()
    (empty_root / "models").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ModelStoreUnavailableError, match="links to the missing"):
        store_records(empty_root, [create_crop(0)])


def test_unclassified_images_do_not_expire(synthetic_template, empty_root):
    records = [create_crop(0), create_crop(1, boxes=()), create_crop(2, "tarn", boxes=())]
    store_records(empty_root, records)
    for table_name, column in (("images", "stored_at"), ("predictions", "arrived_at")):
        DeltaTable(empty_root / "tables" / table_name).update({column: f"{column} - INTERVAL '40 days'"})
    workspace = replace(Workspace.open(empty_root), settings=Settings(keep_images_days=30))

    maintain_tables(workspace)

    query = "SELECT source FROM predictions SEMI JOIN images USING (image_id)"
    assert query_rows(empty_root, query) == [{"source": records[0].source}]
    assert find_missing_images(workspace) == []
    install_models(synthetic_template, empty_root)
    assert classify_backlog(workspace, "default") == 1
    assert query_rows(empty_root, "FROM predictions WHERE model_version IS NULL") == []
    maintain_tables(workspace)
    assert query_rows(empty_root, query) == []


def test_storing_with_no_model_loads_no_inference_library(empty_root, tmp_path):
    (tmp_path / "a.png").write_bytes(create_crop(0).data)
    script = """if True:
        import pathlib, sys
        from taxastream.core.workspace import Workspace
        from taxastream.pipeline.local import classify_files
        root, path = map(pathlib.Path, sys.argv[1:])
        print(classify_files(Workspace.open(root), [path], "lake").unclassified_count)
        print(sorted({"torch", "ray", "openvino"} & sys.modules.keys()))"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, empty_root, tmp_path / "a.png"], text=True
    )
    assert output.split() == ["1", "[]"]
