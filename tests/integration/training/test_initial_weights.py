from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import load_file

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.imported_models import ModelDescription, register_timm_model
from taxastream.media.input_transform import InputTransform
from taxastream.models.manifest import Architecture
from taxastream.models.network import Network
from taxastream.training.initial_weights import (
    adapt_recipe_to_parent,
    get_parent_preprocessing,
    inherit_parent_weights,
)
from taxastream.training.inputs import TrainingInputs, read_examples
from taxastream.training.recipe import Stage, load_recipe
from taxastream.training.runner import train_model
from taxastream.training.time_budget import FinalizationPlan
from taxastream_taxonomy.lineages import Taxonomy
from tests.support.commands import invoke_command
from tests.support.models import fit_members_in_process
from tests.support.onnx_members import build_onnx_classifier, register_onnx_classifier

_BOAR_LINEAGE = ("Animalia", "Chordata", "Mammalia", "Artiodactyla", "Suidae", "Sus", "Sus scrofa")


@pytest.fixture(scope="module")
def imported_parent(tmp_path_factory):
    """A timm import whose head has the bias 1, 2, 4 and 9."""
    state_dict = timm.create_model("test_vit", num_classes=4, img_size=32).state_dict()
    state_dict["head.bias"] = torch.tensor([1.0, 2, 4, 9])
    description = ModelDescription(
        labels=["Red_deer", "roe", "fallow", "boar"],
        transform=InputTransform(width_px=32, height_px=32),
        source="deer.safetensors",
        taxonomy=Taxonomy({"boar": _BOAR_LINEAGE}),
        license="CC-BY-NC-4.0",
    )
    workspace = Workspace.open(tmp_path_factory.mktemp("workspace"))
    return register_timm_model(workspace, "default", "test_vit", state_dict, description, mean=[0.2] * 3)


def test_a_single_import_starts_two_members_with_its_head_rows_and_normalization(imported_parent, tmp_path):
    current_names = {"roe": "small deer", "fallow": "small deer", "boar": "Sus scrofa"}
    labels = ["Sus scrofa", "lynx", "red deer", "small deer", "roe"]

    recipe = adapt_recipe_to_parent(load_recipe("default").add_students(), imported_parent)
    initial_weights = inherit_parent_weights(
        imported_parent, labels, tmp_path, lambda label: current_names.get(label, label)
    )

    assert [member.name for member in recipe.flatten_students().members] == ["test_vit@32"] * 2
    assert adapt_recipe_to_parent(recipe, imported_parent) is recipe
    assert get_parent_preprocessing(imported_parent) is None
    for weights in initial_weights:
        tensors = load_file(weights.path)
        assert tensors["backbone.head.bias"].tolist() == [9, 4, 1, 3, 2]
        assert tensors["mean"].flatten().tolist() == pytest.approx([51] * 3)
    assert len(initial_weights) == 2


def test_a_fine_tuned_import_keeps_its_lineages_and_license(imported_parent, simulated_lake, tmp_path):
    examples = read_examples(simulated_lake / "val")
    labels_by_class = {examples[0].label: "boar", examples[-1].label: "lynx"}
    train = [
        replace(example, label=labels_by_class[example.label])
        for example in examples
        if example.label in labels_by_class
    ]
    inputs = TrainingInputs(train, parent=imported_parent)
    recipe = load_recipe("default").model_copy(update={"stages": [Stage(steps=1, batch_size=2)]})
    plan = FinalizationPlan(should_compile=False)

    manifest = train_model(
        Workspace.open(tmp_path), "default", inputs, recipe, fit_members_in_process, finalization_plan=plan
    ).manifest

    assert manifest.lineages == {"boar": _BOAR_LINEAGE}
    assert (manifest.training["source"], manifest.training["license"]) == ("deer.safetensors", "CC-BY-NC-4.0")


def test_an_unusable_parent_is_refused_before_ray_starts(workspace, simulated_lake):
    onnx_parent = register_onnx_classifier(workspace, build_onnx_classifier(), "imported")

    def read_error(*options):
        return invoke_command(
            workspace, "train", simulated_lake / "val", *options, should_succeed=False
        ).stderr

    assert "only ONNX members" in read_error("--init", onnx_parent.version)
    assert "--footer-px 9 differs" in read_error("--init", "current", "--footer-px", 9)
    assert "--distil adds members" in read_error("--init", "current", "--distil")


def test_block_pooling_gives_the_head_two_statistics_per_channel_of_each_block():
    architecture = Architecture(model="mobilenetv4_conv_small", size_px=32, blocks=2, pooling="blocks")
    network = Network(architecture, class_count=3).eval()
    network.reset_head(7)

    logits, embeddings = network(torch.full((1, 32, 32, 3), 200, dtype=torch.uint8))

    assert embeddings.shape == (1, 2 * (32 + 64))
    torch.testing.assert_close(logits, embeddings @ network.head.weight.T + network.head.bias)
    assert logits.shape == (1, 7)
    with pytest.raises(UserError, match="not an EfficientNet or a MobileNet"):
        Network(Architecture(model="test_vit", size_px=32, pooling="blocks"), class_count=3)
