import json
import shutil

import numpy as np
import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.backends import conversion, loader
from taxastream.inference.cascade import Cascade
from taxastream.media.decoding import decode_image
from taxastream.models.layout import CHECK_IMAGES_FILE_NAME
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords
from taxastream.models.verification import verify_models
from taxastream.pipeline.local import classify_files
from taxastream.retraining.dataset import build_retraining_dataset
from taxastream.storage.verification import verify_workspace
from tests.support.commands import invoke_command


@pytest.fixture
def released_workspace(trained_template, tmp_path):
    """A workspace with only the small model "pond", in the layout of release 0.1.0."""
    template = Workspace.open(trained_template)
    model = get_pond_model(template)
    workspace = Workspace.open(tmp_path / "workspace")
    shutil.copytree(model.path.parent, workspace.models / "pond")
    shutil.copytree(template.cache / "compiled" / model.version, workspace.cache / "compiled" / model.version)
    version_directory = workspace.models / "pond" / model.version
    shutil.copy(template.training_records / model.version / CHECK_IMAGES_FILE_NAME, version_directory)
    manifest = json.loads(model.manifest_path.read_text())
    del manifest["checksums"]
    manifest["training"]["origin"] = TrainingRecords(template).load_origin(model)
    manifest["training"]["recipe"]["members"][0]["pretrained"] = "/home/alice/weights/start.safetensors"
    (version_directory / "manifest.json").write_text(json.dumps(manifest))
    return workspace


@pytest.fixture
def identity_quantization(monkeypatch):
    """Skip NNCF, which takes seconds per member: the INT8 candidate is the FP32 graph."""
    monkeypatch.setattr(conversion, "quantize_graph", lambda fp32_graph, *_, **__: fp32_graph)


def get_pond_model(workspace):
    return ModelRegistry(workspace).get_current_model("pond")


def list_model_finding_statuses(workspace):
    findings = verify_workspace(workspace, verify_models)
    return [finding.status for finding in findings if finding.subject.startswith("models")]


def list_backend_precisions(cascade):
    return [backend.precision for backend in cascade.member_runner.backends]


def predict_noise_probabilities(workspace):
    images = [decode_image(encode_image(create_noise_image(seed))) for seed in range(3)]
    return Cascade(get_pond_model(workspace), workspace).predict(images).served.probabilities


def test_export_of_a_released_model_keeps_its_predictions_and_no_training_data(released_workspace, tmp_path):
    released_model = get_pond_model(released_workspace)
    colleague = Workspace.open(tmp_path / "colleague")
    shutil.copytree(released_workspace.cache, colleague.cache)
    export_path = tmp_path / "pond.taxastream"
    assert list_model_finding_statuses(released_workspace) == ["notice"]
    assert build_retraining_dataset(released_workspace, released_model).inputs.train

    invoke_command(released_workspace.root, "models", "export", released_model.version, export_path)
    invoke_command(colleague.root, "models", "import", export_path, "--model", "pond")

    content = export_path.read_bytes()
    private_texts = ["alice", *released_model.manifest.training["origin"]["data"]]
    private_texts += released_model.trained_content_hashes
    assert not [text for text in private_texts if text.encode() in content]
    assert TrainingRecords(released_workspace).load_check_images(released_model)[0] not in content
    assert list_model_finding_statuses(colleague) == ["ok"]
    np.testing.assert_array_equal(
        predict_noise_probabilities(colleague), predict_noise_probabilities(released_workspace)
    )


def test_a_shared_model_runs_in_fp32_until_the_workspace_has_images(
    released_workspace, simulated_season, identity_quantization, monkeypatch
):
    monkeypatch.setattr(loader, "has_cuda", lambda: False)
    model = get_pond_model(released_workspace)
    (model.path / CHECK_IMAGES_FILE_NAME).unlink()
    shutil.rmtree(released_workspace.cache)
    unchecked_cascade = Cascade(model, released_workspace)
    assert list_backend_precisions(unchecked_cascade) == ["fp32"] * 2

    classify_files(released_workspace, list(simulated_season), "lake", "pond")

    assert unchecked_cascade.is_precision_check_due()
    checked_cascade = Cascade(model, released_workspace)
    assert list_backend_precisions(checked_cascade) == ["int8"] * 2
    assert not checked_cascade.is_precision_check_due()


def test_truncated_cache_files_are_compiled_again(released_workspace, identity_quantization):
    expected_probabilities = predict_noise_probabilities(released_workspace)
    for pattern, remaining_share in (("member-0.bin", 0.5), ("member-0.*.blob", 0), ("member-1.*.blob", 0.9)):
        for path in released_workspace.cache.rglob(pattern):
            path.write_bytes(path.read_bytes()[: int(path.stat().st_size * remaining_share)])

    np.testing.assert_allclose(
        predict_noise_probabilities(released_workspace), expected_probabilities, atol=0.02
    )


@pytest.mark.parametrize("file_name", ["member-1.safetensors", "content-hashes.json"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_a_version_with_a_damaged_file_cannot_become_current(released_workspace, file_name, is_missing):
    path = get_pond_model(released_workspace).path / file_name
    path.write_bytes(path.read_bytes()[:-1])
    if is_missing:
        path.unlink()

    with pytest.raises(UserError, match=f"cannot become current: {file_name}"):
        ModelRegistry(released_workspace).promote_model(get_pond_model(released_workspace))
    assert list_model_finding_statuses(released_workspace) == ["damaged"]
