import json
import zipfile

import numpy as np
import onnx
import pytest
import torch

from taxastream.core.workspace import Workspace
from taxastream.inference.backends import loader
from taxastream.inference.cascade import Cascade, Route
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.media.decoding import decode_image
from taxastream.media.input_transform import InputTransform
from taxastream.models.manifest import Architecture, CascadeCalibration, ExitGate, ExternalMember, OnnxGraph
from taxastream.models.network import Network
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords
from tests.support.commands import invoke_command, read_command_rows
from tests.support.foreign_models import (
    build_onnx_classifier,
    import_model,
    predict_probabilities,
    read_import_error,
    run_sparrow_engine,
)

pytestmark = pytest.mark.usefixtures("fake_backend")


def get_default_model(workspace_root):
    return ModelRegistry(Workspace.open(workspace_root)).get_current_model("default")


@pytest.fixture
def export_path(workspace, tmp_path):
    invoke_command(workspace, "models", "export", "current", tmp_path / "lake.taxastream")
    return tmp_path / "lake.taxastream"


def rewrite_archive_entry(archive_path, file_name, change_content):
    with zipfile.ZipFile(archive_path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    contents[file_name] = change_content(contents[file_name])
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_export_serves_the_same_probabilities_as_a_file_and_once_imported(
    workspace, export_path, real_images, empty_workspace
):
    expected_probabilities = predict_probabilities(workspace, real_images)

    model = import_model(empty_workspace, export_path)
    import_model(empty_workspace, export_path.copy(export_path.with_suffix(".pt")))

    assert model.manifest == get_default_model(workspace).manifest
    assert [row["current"] for row in read_command_rows(empty_workspace, "models", "list")] == [True]
    for source in (empty_workspace, export_path):
        np.testing.assert_array_equal(predict_probabilities(source, real_images), expected_probabilities)
    invoke_command(empty_workspace, "verify")
    result = invoke_command(
        empty_workspace, "models", "import", export_path, "--model", "b", should_succeed=False
    )
    assert "already has a version" in result.stderr


def test_export_replaces_only_an_earlier_export(workspace, export_path):
    content = export_path.read_bytes()
    invoke_command(workspace, "models", "export", "current", export_path)
    assert export_path.read_bytes() == content

    export_path.write_text("field notes")
    invoke_command(workspace, "models", "export", "current", export_path, should_succeed=False)
    assert export_path.read_text() == "field notes"


def test_damaged_version_is_not_exported(workspace, tmp_path):
    weights_path = get_default_model(workspace).get_weights_path(1)
    weights_path.write_bytes(weights_path.read_bytes()[:-1] + b"x")

    result = invoke_command(workspace, "models", "export", "current", tmp_path / "out", should_succeed=False)

    assert "member-1.safetensors does not match its checksum" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file_name", "change_content", "expected_message"),
    [
        ("member-0.safetensors", lambda content: content[:-1] + b"x", "does not match its checksum"),
        ("manifest.json", lambda content: content[:50], "no valid taxastream manifest.json"),
        (
            "manifest.json",
            lambda content: json.dumps(json.loads(content) | {"version": "../x"}),
            "invalid version",
        ),
        (
            "manifest.json",
            lambda content: json.dumps(json.loads(content) | {"format": 99}),
            "Upgrade taxastream",
        ),
    ],
)
def test_damaged_export_is_refused(file_name, change_content, expected_message, export_path, empty_workspace):
    rewrite_archive_entry(export_path, file_name, change_content)

    assert expected_message in read_import_error(empty_workspace, export_path)


def replace_members_with_networks(model):
    """Give the synthetic `model` a timm and an ONNX member, and calibrations that all differ."""
    manifest = model.manifest
    timm_member = Architecture(model="test_vit", size_px=32, blocks=1, views="two-turns")
    torch.manual_seed(0)
    network = Network(timm_member, len(manifest.labels))
    network.backbone.get_classifier().weight.data *= 20
    network.save_weights(model.get_weights_path(0))
    onnx_member = ExternalMember(
        model="tiny",
        size_px=32,
        preprocessing=InputTransform(width_px=32, height_px=24, method="resize_crop", shorter_side_px=36),
        onnx=OnnxGraph(channels="bgr", output_kind="probabilities", class_indexes=(1, 0, 2, 4, 3)),
    )
    onnx.save(build_onnx_classifier(final_op="Softmax"), model.get_graph_path(1))
    embeddings = np.random.default_rng(0).random((20, network.backbone.num_features))
    scorer = MahalanobisScorer.fit_to_embeddings({0: embeddings}, np.arange(20) % 5)
    scorer.save_tensors(model.full_scorer_path)
    scorer.save_tensors(model.first_tier_scorer_path)

    def build_calibration(member_temperatures, weights, temperature):
        calibration = manifest.cascade.first_tier
        means = {
            mean: fit.model_copy(update={"weights": weights, "temperature": temperature})
            for mean, fit in calibration.means.items()
        }
        return calibration.model_copy(update={"member_temperatures": member_temperatures, "means": means})

    gate = ExitGate(rival_weights=[1] * 5, max_uncertainty=0.9, max_novelty=1)
    cascade = CascadeCalibration(
        gates=dict.fromkeys(manifest.cascade.gates, gate),
        first_tier=manifest.cascade.first_tier,
        escalated=build_calibration([2, 0.7], [0.8, 0.2], 1.5),
    )
    calibration = build_calibration([0.8, 1.3], [0.3, 0.7], 0.6)
    fields = {"members": [timm_member, onnx_member], "calibration": calibration, "cascade": cascade}
    model.write_manifest(manifest.model_copy(update=fields))


def test_onnx_bundle_gives_the_served_probabilities_in_sparrow_engine(
    workspace, real_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(loader, "load_backends", loader.load_eager_backends)
    replace_members_with_networks(get_default_model(workspace))
    # Like the bundle, a spot check runs all views on an image that passes the exit gate.
    (workspace / "taxastream.toml").write_text('audit_share = 1\nmean = "arithmetic"')
    model = get_default_model(workspace)
    images = [path.read_bytes() for path in real_images]
    TrainingRecords(Workspace.open(workspace)).save_check_images(model.version, images)
    bundle = tmp_path / "zoo" / "lake"

    result = invoke_command(workspace, "models", "export", "current", bundle, "--format", "onnx")

    cascade_result = Cascade(model, Workspace.open(workspace)).predict(map(decode_image, images))
    assert set(cascade_result.routes) == {Route.ESCALATED, Route.SPOT_CHECK}
    probabilities = run_sparrow_engine(bundle, real_images, model.manifest.labels)
    np.testing.assert_allclose(probabilities, cascade_result.served.probabilities, atol=2e-3)
    assert f"on {len(images)} of {len(images)} check images" in result.stderr
    onnx.checker.check_model(bundle / "model.onnx")
    assert b".py" not in (bundle / "model.onnx").read_bytes()
