"""From a workspace with no model, through `labels suggest`, to a trained model."""

import csv
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.backends import loader
from taxastream.pipeline.backlog import classify_backlog
from taxastream.training.examples import read_decodable_examples
from taxastream.training.inputs import TrainingInputs, read_training_inputs
from taxastream.training.recipe import Member, Recipe, Stage, load_recipe
from taxastream.training.recipe_choice import choose_default_recipe
from taxastream.training.runner import train_model
from taxastream.training.time_budget import FinalizationPlan
from taxastream.training.workspace_inputs import read_workspace_inputs
from tests.support.commands import invoke_command, read_command_rows
from tests.support.embeddings import use_fake_backbone
from tests.support.models import fit_members_in_process
from tests.support.tables import query_rows

pytestmark = pytest.mark.usefixtures("fake_backbone")

_ROUND_SIZE = 30
_AUDIT_SIZE = 10


def import_true_labels(root, sheet_text):
    """Fill in a printed sheet as a simulated reviewer, from each source's directory. Return its rows."""
    rows = [
        row | {"label": Path(row["source"]).parent.name} for row in csv.DictReader(sheet_text.splitlines())
    ]
    sheet_path = root.with_name("sheet.csv")
    with sheet_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    invoke_command(root, "labels", "import", sheet_path, "--by", "simulated reviewer")
    return rows


@pytest.fixture(scope="module")
def labelled_template(simulated_lake, tmp_path_factory):
    """The root of a workspace with no model, an answered audit and two rounds of suggested labels."""
    root = tmp_path_factory.mktemp("first-day") / "workspace"
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_fake_backbone(monkeypatch)
        invoke_command(root, "classify", simulated_lake / "train", "--deployment", "lake")
        audit = invoke_command(root, "audit", "draw", "--images", _AUDIT_SIZE, "--by", "all", "--seed", 0)
        for _ in range(2):
            import_true_labels(
                root, invoke_command(root, "labels", "suggest", "--images", _ROUND_SIZE).stdout
            )
        import_true_labels(root, audit.stdout)
    return root


@pytest.fixture
def labelled_workspace(labelled_template, tmp_path):
    return Workspace.open(shutil.copytree(labelled_template, tmp_path / "workspace"))


def read_inputs(workspace, file_inputs=None):
    return read_workspace_inputs(workspace, "default", file_inputs or TrainingInputs([]), None, minutes=None)


def collect_image_ids(examples):
    return {example.image_id for example in examples}


def test_suggestions_are_new_images_of_every_class_and_end_with_the_pool(labelled_workspace):
    root = labelled_workspace.root
    labels = query_rows(root, "SELECT image_id, label, draw FROM labels")
    audited_ids = {row["image_id"] for row in query_rows(root, "SELECT image_id FROM audits")}
    stored_ids = {row["image_id"] for row in query_rows(root, "SELECT image_id FROM predictions")}

    suggestions = read_command_rows(root, "labels", "suggest", "--images", 1000)

    chosen_labels = [row for row in labels if row["image_id"] not in audited_ids]
    assert len({row["image_id"] for row in chosen_labels}) == 2 * _ROUND_SIZE
    assert len({row["label"] for row in chosen_labels}) == 5
    assert {row["draw"] for row in chosen_labels} == {None}
    assert list(suggestions[0]) == ["image_id", "source"]
    assert sorted(row["image_id"] for row in suggestions) == sorted(
        stored_ids - {row["image_id"] for row in labels}
    )


def test_audited_and_validation_labels_reach_neither_training_nor_pseudo_labels(labelled_workspace):
    root = labelled_workspace.root
    audited_ids = {row["image_id"] for row in query_rows(root, "SELECT image_id FROM audits")}

    inputs = read_inputs(labelled_workspace)

    id_sets = [
        *map(collect_image_ids, (inputs.train, inputs.validation, inputs.pseudo_labelled)),
        audited_ids,
    ]
    assert len(set.union(*id_sets)) == sum(map(len, id_sets))
    assert len(inputs.train) + len(inputs.validation) == 2 * _ROUND_SIZE
    outcomes = Counter(
        example.label == Path(example.source).parent.name for example in inputs.pseudo_labelled
    )
    assert outcomes[True] > max(150, 9 * outcomes[False])
    assert choose_default_recipe(inputs, has_gpu=False) == load_recipe("frozen-crops")


def test_files_are_joined_with_the_stored_images_by_content_and_current_name(
    labelled_workspace, simulated_lake, tmp_path
):
    root = labelled_workspace.root
    relabelled_row, validation_row, reduced_row = query_rows(
        root,
        """SELECT image_id, source FROM current_labels JOIN predictions USING (image_id)
           WHERE draw IS NULL AND current_labels.label = 'daphnia' ORDER BY ALL LIMIT 3""",
    )
    new_path = min((simulated_lake / "val" / "daphnia").iterdir())
    for directory, source in {
        "library/mistaken": relabelled_row["source"],
        "library/daphnia": new_path,
        "val/daphnia": validation_row["source"],
    }.items():
        (tmp_path / directory).mkdir(parents=True)
        shutil.copy(source, tmp_path / directory)
    (tmp_path / "library/daphnia/truncated.jpg").write_bytes(new_path.read_bytes()[:30])
    DeltaTable(root / "tables" / "images").update(
        {"reduced": "true", "content_hash": "'original'"}, predicate=f"image_id = '{reduced_row['image_id']}'"
    )
    invoke_command(root, "taxa", "rename", "daphnia", "water flea")
    file_inputs = read_training_inputs([tmp_path / "library"], None, tmp_path / "val", is_partial=True)

    inputs = read_inputs(labelled_workspace, file_inputs)

    assert {example.label for example in inputs.train}.isdisjoint({"mistaken", "daphnia"})
    assert [example.label for example in inputs.validation] == ["water flea"]
    assert validation_row["image_id"] not in collect_image_ids([*inputs.train, *inputs.pseudo_labelled])
    assert "original" in {metadata.content_hash for _, metadata in read_decodable_examples(inputs.train, "")}


def test_import_without_a_model_reports_only_possible_typos(labelled_workspace, tmp_path):
    rows = query_rows(labelled_workspace.root, "SELECT image_id FROM predictions LIMIT 3")
    labels = ["dapnia", "Daphnia", "rotifer"]
    lines = [f"{row['image_id']},{label}" for row, label in zip(rows, labels, strict=True)]
    (tmp_path / "sheet.csv").write_text("\n".join(["image_id,label", *lines]))

    result = invoke_command(labelled_workspace.root, "labels", "import", tmp_path / "sheet.csv")

    assert "line 2: 'dapnia' (near: 'daphnia')" in result.stderr
    assert "Daphnia" not in result.stderr
    assert "rotifer" not in result.stderr


def test_frozen_members_classify_the_stored_images_and_are_fine_tuned_without_them(
    labelled_workspace, simulated_lake, monkeypatch
):
    monkeypatch.setattr(loader, "load_backends", loader.load_eager_backends)
    member = Member(model="efficientnet_b0.ra_in1k", size_px=48, blocks=2, pooling="blocks", target="one-hot")
    recipe = Recipe(
        stages=[Stage(optimiser="ridge", epochs=2, balance=0.5)],
        members=[member, member.model_copy(update={"size_px": 32})],
    )
    plan = FinalizationPlan(should_compile=False)
    inputs = read_inputs(labelled_workspace)

    model = train_model(
        labelled_workspace, "default", inputs, recipe, fit_members_in_process, finalization_plan=plan
    )
    classify_backlog(labelled_workspace, "default")

    rows = query_rows(labelled_workspace.root, "SELECT label, source FROM predictions")
    assert sum(row["label"] == Path(row["source"]).parent.name for row in rows) > 0.9 * len(rows)
    assert sum(model.manifest.training["images_per_class"].values()) == len(inputs.train)
    assert model.content_hashes["pseudo"].isdisjoint(model.trained_content_hashes)
    assert query_rows(labelled_workspace.root, "SELECT count(*) AS count FROM labels") == [
        {"count": 2 * _ROUND_SIZE + _AUDIT_SIZE}
    ]

    new_inputs = replace(
        read_training_inputs([simulated_lake / "val"]),
        validation=[*inputs.validation, *inputs.train[:5]],
        parent=model,
    )
    child_recipe = choose_default_recipe(new_inputs, has_gpu=False)
    child = train_model(
        labelled_workspace,
        "default",
        new_inputs,
        child_recipe,
        fit_members_in_process,
        finalization_plan=plan,
    )

    assert child.manifest.training["parent"] == model.version
    assert child.manifest.scores["accuracy"] > 0.8
    assert child.content_hashes["validation"] == model.content_hashes["validation"]


def test_missing_labels_are_explained_before_ray_starts(simulated_lake, tmp_path):
    root = tmp_path / "workspace"
    assert "--from-labels" in invoke_command(root, "train", should_succeed=False).stderr
    assert "no labelled images" in invoke_command(root, "train", "--from-labels", should_succeed=False).stderr
    invoke_command(root, "classify", min((simulated_lake / "val").iterdir()), "--deployment", "lake")
    import_true_labels(root, invoke_command(root, "labels", "suggest").stdout)

    with pytest.raises(UserError, match=r"only images labelled .* needs two classes"):
        read_inputs(Workspace.open(root))
