"""timm and transformers models, compared with those libraries themselves."""

import argparse
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from taxastream.inference.backends import loader
from tests.support.foreign_models import LABELS, import_model, predict_probabilities, read_import_error

_ARCHITECTURE = "test_resnet"


@pytest.fixture(autouse=True)
def eager_timm_backend(monkeypatch):
    """Run timm members in torch, which saves converting each of them to OpenVINO."""
    monkeypatch.setattr(loader, "load_backends", loader.load_eager_backends)


def create_network(seed=0, **arguments):
    torch.manual_seed(seed)
    network = timm.create_model(_ARCHITECTURE, **{"num_classes": len(LABELS), **arguments}).eval()
    for parameter in network.get_classifier().parameters():
        parameter.data *= 10 if "global_pool" in arguments else 200
    return network


def run_timm(network, image_paths, arguments=None, mode="RGB"):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(arguments, model=network))
    with torch.no_grad():
        logits = network(torch.stack([transform(Image.open(path).convert(mode)) for path in image_paths]))
    probabilities = logits.softmax(dim=1).numpy()
    assert probabilities.std(axis=0).max() > 0.01
    return probabilities


def write_config(directory, config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("extra_arguments", "model_arguments", "mode"),
    [
        ({"mean": [0.1, 0.2, 0.3], "std": [0.3, 0.2, 0.4], "crop_pct": 0.8}, {}, "RGB"),
        (
            {"gp": "max", "in_chans": 1, "mean": [0.2], "std": [0.3]},
            {"global_pool": "max", "in_chans": 1},
            "L",
        ),
    ],
)
def test_training_checkpoint_equals_timm(
    extra_arguments, model_arguments, mode, real_images, labels_path, empty_workspace, tmp_path
):
    arguments = {"model": _ARCHITECTURE, "img_size": 48, "data_dir": "/home/alice", **extra_arguments}
    ema_network = create_network(seed=1, **model_arguments)
    checkpoint = {
        "args": argparse.Namespace(**arguments),
        "state_dict": create_network(**model_arguments).state_dict(),
        "state_dict_ema": {f"module.{name}": tensor for name, tensor in ema_network.state_dict().items()},
    }
    torch.save(checkpoint, tmp_path / "model_best.pth.tar")

    model = import_model(empty_workspace, tmp_path / "model_best.pth.tar", "--labels", labels_path)

    expected_probabilities = run_timm(ema_network, real_images, arguments, mode)
    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), expected_probabilities, atol=1e-3
    )
    assert model.manifest.members[0].is_onnx == bool(model_arguments)
    assert "alice" not in model.manifest_path.read_text()


def test_hub_model_equals_timm_and_records_its_license(real_images, empty_workspace, tmp_path, monkeypatch):
    network = create_network()
    network.pretrained_cfg |= {"crop_mode": "squash", "input_size": (3, 40, 56)}
    directory = tmp_path / "snapshot"
    labels = ["crane", "heron", "crane", "stork", "ibis"]
    timm.models._hub.save_for_hf(network, directory, {"label_names": labels}, safe_serialization=True)
    (directory / "README.md").write_text("---\nlicense: cc-by-4.0\n---\nlicense: none of these")
    requests = []

    def download_from_directory(repository_id, file_name, revision):
        requests.append((repository_id, file_name))
        return directory / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from_directory)

    manifest = import_model(empty_workspace, "hf-hub:lab/waders").manifest

    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), run_timm(network, real_images), atol=1e-4
    )
    assert manifest.labels == ["crane (0)", "heron", "crane (2)", "stork", "ibis"]
    assert (manifest.training["source"], manifest.training["license"]) == ("lab/waders", "cc-by-4.0")
    assert requests == [("lab/waders", name) for name in ("config.json", "README.md", "model.safetensors")]


def test_bare_weights_need_their_architecture_and_labels(real_images, labels_path, empty_workspace, tmp_path):
    network = create_network()
    weights_path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(network.state_dict(), weights_path)
    (tmp_path / "input.toml").write_text("input_size = 48")
    options = ["--labels", labels_path, "--preprocessing", tmp_path / "input.toml"]
    assert "--architecture" in read_import_error(empty_workspace, weights_path, *options)
    assert "--labels" in read_import_error(empty_workspace, weights_path, "--architecture", _ARCHITECTURE)
    assert "does not fit" in read_import_error(
        empty_workspace, weights_path, *options, "--architecture", "test_vit"
    )

    import_model(empty_workspace, weights_path, *options, "--architecture", _ARCHITECTURE)

    expected_probabilities = run_timm(network, real_images, {"img_size": 48})
    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), expected_probabilities, atol=1e-4
    )


class MarkerWriter:
    """Creates `marker_path` when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def test_pickled_code_is_refused_and_not_executed(empty_workspace, tmp_path):
    torch.save({"state_dict": MarkerWriter(tmp_path / "marker")}, tmp_path / "model.pth")

    assert "never executed" in read_import_error(empty_workspace, tmp_path / "model.pth")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"architecture": "resnet18", "num_classes": 0}, "is a backbone"),
        ({"architectures": ["Dinov2Model"], "image_size": 518}, "is a backbone"),
        ({"architectures": ["DetrForObjectDetection"]}, "is a detector"),
        ({"architectures": ["BertForMaskedLM"]}, "not an image classifier"),
        ({"architectures": ["ViTForImageClassification"]}, "has no .safetensors file"),
    ],
)
def test_other_kinds_of_hub_model_are_refused(config, expected_message, empty_workspace, tmp_path):
    assert expected_message in read_import_error(empty_workspace, write_config(tmp_path / "model", config))


def test_timm_backbone_is_refused_by_name(empty_workspace):
    assert "is a backbone" in read_import_error(empty_workspace, "vit_small_patch14_dinov2.lvd142m")


def test_transformers_classifier_equals_transformers(real_images, empty_workspace, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(LABELS))
    )
    classifier = transformers.ResNetForImageClassification(config).eval()
    classifier.classifier[1].weight.data *= 10
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 40}, crop_pct=0.85)
    classifier.save_pretrained(tmp_path / "resnet")
    processor.save_pretrained(tmp_path / "resnet")
    with torch.no_grad():
        logits = classifier(
            **processor([Image.open(path) for path in real_images], return_tensors="pt")
        ).logits

    model = import_model(empty_workspace, tmp_path / "resnet")

    assert logits.softmax(dim=1).std(dim=0).max() > 0.01
    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), logits.softmax(dim=1), atol=1e-3
    )
    assert model.manifest.members[0].has_embeddings
    assert b".py" not in model.get_graph_path(0).read_bytes()


def test_code_beside_a_transformers_model_is_not_executed(empty_workspace, tmp_path):
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageClassification": "custom.Model"}
    config = {"architectures": ["CustomForImageClassification"], "model_type": "custom", "auto_map": auto_map}
    directory = write_config(tmp_path / "model", config)
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, directory / "model.safetensors")

    assert "never executed" in read_import_error(empty_workspace, directory)
    assert not (tmp_path / "marker").exists()
