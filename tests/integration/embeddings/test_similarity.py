import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from deltalake import DeltaTable
from PIL import Image

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.settings import Settings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Box, ImageRecord
from taxastream.embeddings import embedder as embedder_module
from taxastream.embeddings.embedder import remove_superseded_vectors, resolve_embedder
from taxastream.embeddings.search import find_similar_to_ids
from taxastream.embeddings.vectors import load_vectors, sample_vectors
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.local import classify_records
from taxastream.sources import simulator
from taxastream.storage.maintenance import maintain_tables
from tests.support.clock import FakeClock
from tests.support.commands import invoke_command, read_command_rows
from tests.support.models import write_synthetic_model
from tests.support.tables import query_rows

pytestmark = pytest.mark.usefixtures("fake_backend", "fake_backbone")
LEFT_BOX = Box("animal", 0.5, 0.05, 0.1, 0.4, 0.8)
RIGHT_BOX = Box("animal", 0.9, 0.55, 0.1, 0.4, 0.8)


def store_organisms(root, images_per_class, seed=0, deployment="lake", model_name="default"):
    """Store simulated crops, whose `source` is LABEL/NAME."""
    rng = np.random.default_rng(seed)
    records = [
        ImageRecord(deployment, f"{label}/{seed}-{index}", encode_image(simulator.draw_organism(label, rng)))
        for label in simulator.LABELS
        for index in range(images_per_class)
    ]
    classify_records(Workspace.open(root), records, model_name)


def create_frame(source, left_colour, right_colour, boxes):
    image = create_noise_image(list(source.encode()), (160, 80))
    image.paste(Image.new("RGB", (70, 70), left_colour), (5, 5))
    image.paste(Image.new("RGB", (70, 70), right_colour), (85, 5))
    return ImageRecord("forest", source, encode_image(image), boxes=boxes)


def read_ids(root):
    return {row["source"]: row["image_id"] for row in query_rows(root, "from predictions")}


def count_vectors(root):
    """Return the number of vectors of each embedder, oldest embedder first."""
    query = """select count(embedding_id) as count from embedders left join embeddings using (embedder_id)
               group by embedders.stored_at order by embedders.stored_at"""
    return [row["count"] for row in query_rows(root, query)]


@pytest.fixture(scope="module")
def unclassified_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("unclassified")
    store_organisms(root, images_per_class=6)
    return root


@pytest.fixture
def root(unclassified_template, tmp_path):
    """A workspace with 30 images, and neither a model nor embeddings."""
    return shutil.copytree(unclassified_template, tmp_path / "work space #1")


def test_similar_needs_neither_a_model_nor_an_earlier_embed(root, tmp_path):
    query_id = read_ids(root)["daphnia/0-0"]
    query_path = tmp_path / "query.jpg"
    [image_row] = query_rows(root, f"select bytes from images where image_id = '{query_id}'")
    query_path.write_bytes(image_row["bytes"])

    rows_by_id = read_command_rows(root, "similar", query_id, "--top", 100)
    first_row, *rows_by_file = read_command_rows(root, "similar", query_path, "--top", 4)

    assert list(rows_by_id[0]) == ["image_id", "source", "similarity"]
    assert len(rows_by_id) == 29
    assert [row["source"].partition("/")[0] for row in rows_by_id[:3]] == ["daphnia"] * 3
    similarities = [row["similarity"] for row in rows_by_id]
    assert similarities == sorted(similarities, reverse=True)
    assert (first_row["image_id"], first_row["similarity"]) == (query_id, pytest.approx(1, abs=1e-3))
    assert [row["image_id"] for row in rows_by_file] == [row["image_id"] for row in rows_by_id[:3]]


def test_bad_query_names_its_cause_and_embeds_nothing(root, tmp_path):
    (tmp_path / "notes.jpg").write_text("No image.")
    expected_causes = {
        tmp_path / "notes.jpg": "notes.jpg: not a JPEG",
        tmp_path / "absent.jpg": "absent.jpg: the file cannot be read",
        tmp_path: "not a regular file",
        f"20240501T120000-{'0' * 24}-{'0' * 8}": "No image with the id",
    }

    for query, cause in expected_causes.items():
        assert cause in invoke_command(root, "similar", query, should_succeed=False).stderr
    assert count_vectors(root) == []
    assert "no images" in invoke_command(tmp_path / "empty", "embed", should_succeed=False).stderr


def test_query_embeds_a_bounded_part_once_and_embed_the_rest(root, monkeypatch):
    monkeypatch.setattr(embedder_module, "FULL_SAMPLE_SIZE", 5)
    monkeypatch.setitem(embedder_module.ON_DEMAND_LIMITS, "crop", 10)
    query_id = sample_vectors(Workspace.open(root), "default", 1).image_ids[0]

    for _ in range(2):
        assert "20 images have no embedding yet" in invoke_command(root, "similar", query_id).stderr
        assert count_vectors(root) == [10]
    [result] = read_command_rows(root, "embed")

    assert (result["model"], result["vectors"]) == ("default", 30)
    assert invoke_command(root, "similar", query_id).stderr == ""


def test_cancelled_run_keeps_its_vectors_and_later_images_are_added(root):
    workspace = Workspace.open(root)
    invoke_command(root, "embed", "--background")
    store_organisms(root, images_per_class=1, seed=1)
    image_ids = read_ids(root)

    def cancel(done_count, _total_count):
        if done_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_vectors(workspace, "default", [image_ids["dirt/1-0"]], on_progress=cancel)
    assert count_vectors(root) == [31]
    invoke_command(root, "embed", "--background")

    assert count_vectors(root) == [35]
    requested_ids = [image_ids["dirt/1-0"], "unknown", image_ids["daphnia/0-2"]]
    assert load_vectors(workspace, "default", requested_ids).image_ids == requested_ids[::2]


def test_sample_is_a_stable_prefix_without_the_excluded_images(root):
    workspace = Workspace.open(root)
    image_ids = sample_vectors(workspace, "default", 12).image_ids

    assert sample_vectors(workspace, "default", 5, excluded_ids=image_ids[:2]).image_ids == image_ids[2:7]
    assert sample_vectors(workspace, "default", 12, seed=1).image_ids != image_ids


def test_embedder_is_superseded_by_more_images_and_by_a_model_and_its_vectors_are_removed(root):
    workspace = Workspace.open(root)
    invoke_command(root, "embed")
    store_organisms(root, images_per_class=6, seed=1)
    invoke_command(root, "embed")
    model = write_synthetic_model(root)
    members = [image_id for source, image_id in read_ids(root).items() if source.startswith("daphnia/0")]

    grown_sources = find_similar_to_ids(workspace, members, 6).rows["source"].to_pylist()

    assert sorted(grown_sources) == [f"daphnia/1-{index}" for index in range(6)]
    assert count_vectors(root) == [30, 60, 60]
    embedder = resolve_embedder(workspace, "default")
    assert embedder.model_version == model.version
    assert len(model.manifest.members) > 2
    assert [member.views for member in embedder.architectures] == ["whole", "whole"]
    assert remove_superseded_vectors(embedder, FakeClock(datetime.now(UTC) + timedelta(days=8))) == 90
    assert count_vectors(root) == [0, 0, 60]
    assert len(sample_vectors(workspace, "default", use_backbone=True).image_ids) == 60


def test_model_names_and_deployments_are_searched_apart(workspace):
    store_organisms(workspace, images_per_class=3)
    store_organisms(workspace, images_per_class=1, seed=1, deployment="bay")
    store_organisms(workspace, images_per_class=1, seed=2, deployment="ditch", model_name="pond")
    image_ids = read_ids(workspace)

    def list_found_seeds(source, *options):
        rows = read_command_rows(workspace, "similar", image_ids[source], *options)
        return [row["source"].partition("/")[2][0] for row in rows]

    assert list_found_seeds("dirt/2-0") == ["2"] * 4
    invoke_command(workspace, "deployments", "rename", "bay", "gulf")
    assert list_found_seeds("dirt/0-0", "--deployment", "gulf", "--top", 3) == ["1"] * 3
    registry = ModelRegistry(Workspace.open(workspace))
    assert [(row["embedder_id"][:-13], row["vectors"]) for row in read_command_rows(workspace, "embed")] == [
        (registry.get_current_version("default"), 20),
        (registry.get_current_version("pond"), 5),
    ]


def test_frames_are_found_by_their_current_boxes(tmp_path):
    workspace = Workspace.open(tmp_path)
    frames = [
        create_frame("query", "blue", "red", (LEFT_BOX, RIGHT_BOX)),
        create_frame("match", "red", "green", (LEFT_BOX, RIGHT_BOX)),
        create_frame("other", "blue", "orange", (LEFT_BOX, RIGHT_BOX)),
        create_frame("empty", "red", "red", ()),
    ]
    classify_records(workspace, frames, "default")
    image_ids = read_ids(tmp_path)

    rows = find_similar_to_ids(workspace, [image_ids["query"]], 5).rows.to_pylist()
    assert [(row["source"], row["detection_id"][-1]) for row in rows] == [("match", "0"), ("other", "1")]
    assert len(find_similar_to_ids(workspace, [image_ids["empty"]], 5).rows) == 3

    classify_records(workspace, [replace(frames[1], boxes=(RIGHT_BOX,))], "default")
    assert find_similar_to_ids(workspace, [image_ids["query"]], 5).rows["source"].to_pylist() == [
        "other",
        "match",
    ]
    assert count_vectors(tmp_path) == [7]
    maintain_tables(workspace)
    assert count_vectors(tmp_path) == [5]


def test_vectors_expire_with_their_images_and_are_backed_up(workspace, tmp_path):
    store_organisms(workspace, images_per_class=2)
    image_ids = read_ids(workspace)
    invoke_command(workspace, "embed")
    is_old = f"image_id = '{image_ids['dirt/0-0']}'"
    for table_name, column in (("images", "stored_at"), ("predictions", "arrived_at")):
        DeltaTable(workspace / "tables" / table_name).update(
            {column: f"{column} - INTERVAL '40 days'"}, predicate=is_old
        )

    maintain_tables(replace(Workspace.open(workspace), settings=Settings(keep_images_days=30)))
    invoke_command(workspace, "backup", tmp_path / "backup")

    assert count_vectors(tmp_path / "backup") == [9]
    result = find_similar_to_ids(Workspace.open(workspace), [image_ids["dirt/0-1"]], 20)
    assert (len(result.rows), result.missing_count) == (8, 0)
    assert (
        "expired" in invoke_command(workspace, "similar", image_ids["dirt/0-0"], should_succeed=False).stderr
    )


def test_lost_vectors_are_reported_and_computed_again_after_a_repair(root):
    query_id = read_ids(root)["daphnia/0-0"]
    expected_rows = read_command_rows(root, "similar", query_id)
    [data_path] = Path(root, "tables", "embeddings").glob("*.parquet")
    data_path.unlink()

    assert "verify" in invoke_command(root, "similar", query_id, should_succeed=False).stderr
    assert "taxastream embed" in invoke_command(root, "verify", "--repair", should_succeed=False).stderr

    assert read_command_rows(root, "similar", query_id) == expected_rows


def test_suggestions_refuse_an_empty_selection_and_the_directory_of_another_sheet(root, tmp_path):
    def read_error(*options):
        return invoke_command(root, "labels", "suggest", *options, should_succeed=False).stderr

    image_directory = tmp_path / "round"
    for _ in range(2):
        rows = read_command_rows(root, "labels", "suggest", "--images", 3, "--pictures", image_directory)

    assert "another sheet" in read_error("--images", 2, "--pictures", image_directory)
    assert [path.stem for path in sorted(image_directory.iterdir())] == [
        f"0000{number}_{row['image_id']}" for number, row in enumerate(rows, start=1)
    ]
    assert "in the deployment 'lkae'" in read_error("--deployment", "lkae")
    assert "belong to 'default'" in read_error("--model", "other")
