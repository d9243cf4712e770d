import shutil

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import taxastream
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.backends import loader
from taxastream.inference.backends.onnx_backend import OnnxBackend
from taxastream.inference.cascade import Cascade
from taxastream.media.decoding import DecodedImage
from taxastream.models.manifest import MODEL_FORMAT
from taxastream.models.metrics import compute_log_loss
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords
from taxastream.training.examples import Example, encode_labels, read_images
from taxastream.training.inputs import read_examples
from taxastream.training.recalibration import calibrate_model, combine_models
from tests.support.commands import invoke_command
from tests.support.models import SIMULATED_LABELS, FakeBackend
from tests.support.onnx_members import build_onnx_classifier, fit_onnx_head, register_onnx_classifier


@pytest.fixture(scope="module")
def examples(simulated_lake):
    return read_examples(simulated_lake / "val")


@pytest.fixture(scope="module")
def head(simulated_lake):
    return fit_onnx_head(simulated_lake / "train")


def predict_exhaustively(workspace, model, examples):
    cascade = Cascade(model, workspace)
    return cascade.predict_exhaustively(read_images(examples, cascade.input_px, "Testing"))


def load_mixed_backends(request):
    """Implement `BackendLoader` for a combination of synthetic and ONNX members."""
    return loader.LoadedBackends(
        [
            OnnxBackend(request.model.get_graph_path(index), member, 1)
            if member.is_onnx
            else FakeBackend(safetensors.numpy.load_file(request.model.get_weights_path(index)))
            for index, member in enumerate(request.members)
        ]
    )


def test_calibration_makes_a_new_version_with_the_same_labels_and_a_lower_loss(tmp_path, examples, head):
    workspace = Workspace.open(tmp_path / "workspace")
    underconfident_model = register_onnx_classifier(
        workspace.root, build_onnx_classifier(head=head / 20), embedding_name="features"
    )
    manifest_before = underconfident_model.manifest_path.read_bytes()

    calibrated_model = calibrate_model(workspace, underconfident_model, examples)

    before = predict_exhaustively(workspace, underconfident_model, examples).cascade_result.served
    after = predict_exhaustively(workspace, calibrated_model, examples).cascade_result.served
    true_classes, _ = encode_labels(examples, SIMULATED_LABELS)
    scores = calibrated_model.manifest.scores
    assert after.classes.tolist() == before.classes.tolist()
    assert scores["accuracy"] == np.mean(after.classes == true_classes)
    assert scores["log_loss"] == pytest.approx(compute_log_loss(true_classes, after.probabilities))
    assert scores["log_loss"] < 0.8 * compute_log_loss(true_classes, before.probabilities)
    assert np.isnan(after.agreement).all()
    assert underconfident_model.manifest_path.read_bytes() == manifest_before
    assert ModelRegistry(workspace).get_current_version("default") == underconfident_model.version

    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    noise_result = Cascade(calibrated_model, workspace).predict([DecodedImage(noise, noise.size)])
    assert noise_result.served.novelty[0] > 0.9 > np.median(after.novelty)


def test_members_are_joined_by_label_and_never_by_position(tmp_path, simulated_lake, examples, head):
    workspace = Workspace.open(tmp_path / "workspace")
    first_model = register_onnx_classifier(workspace.root, build_onnx_classifier(head=head))
    other_head = fit_onnx_head(simulated_lake / "train", seed=1)
    reversed_head = np.column_stack([other_head[:, 0] - 1, other_head[:, ::-1]])
    reversed_labels = ["whale", *(label.upper() for label in reversed(SIMULATED_LABELS))]
    second_model = register_onnx_classifier(
        workspace.root, build_onnx_classifier(head=reversed_head, seed=1), "other", labels=reversed_labels
    )

    combined_model = combine_models(workspace, [first_model, second_model], examples, model_name="both")

    result = predict_exhaustively(workspace, combined_model, examples)
    second_probabilities = predict_exhaustively(workspace, second_model, examples).member_probabilities[0]
    assert combined_model.manifest.labels == list(SIMULATED_LABELS)
    assert (result.member_probabilities[1].argmax(1) == second_probabilities[:, :0:-1].argmax(1)).all()
    assert result.cascade_result.served.agreement.mean() > 0.5
    assert np.isnan(result.cascade_result.served.novelty).all()
    assert set(result.cascade_result.routes) == {"all"}
    invoke_command(workspace.root, "verify")
    with pytest.raises(UserError, match=f"{first_model.version} lacks 1 of the labels .*: whale"):
        combine_models(workspace, [second_model, first_model], examples, model_name="both")
    with pytest.raises(UserError, match="a member with the same weights"):
        combine_models(workspace, [combined_model, first_model], examples, model_name="both")


@pytest.mark.parametrize("is_import_first", [False, True])
def test_an_import_joins_a_trained_ensemble_and_each_keeps_its_preprocessing(
    workspace, monkeypatch, examples, head, is_import_first
):
    monkeypatch.setattr(loader, "load_backends", load_mixed_backends)
    opened_workspace = Workspace.open(workspace)
    models = [
        ModelRegistry(opened_workspace).get_current_model("default"),
        register_onnx_classifier(workspace, build_onnx_classifier(head=head), "imported"),
    ]
    if is_import_first:
        models.reverse()

    combined_model = combine_models(opened_workspace, models, examples, model_name="both")

    def rank_classes(model):
        return predict_exhaustively(opened_workspace, model, examples).member_probabilities.argsort(axis=2)

    np.testing.assert_array_equal(rank_classes(combined_model), np.concatenate([*map(rank_classes, models)]))
    assert combined_model.manifest.has_novelty
    assert combined_model.manifest.scores["accuracy"] > 0.9
    assert taxastream.load_model(workspace, "both").predict(examples[0].path)["agreement"][0].as_py() > 0.3


def test_a_copy_of_a_released_version_has_the_current_format_and_no_paths(workspace, examples, fake_backend):
    opened_workspace = Workspace.open(workspace)
    registry = ModelRegistry(opened_workspace)
    model = registry.get_current_model("default")
    training = model.manifest.training | {"origin": {"data": ["/home/alice/library"]}}
    model.write_manifest(model.manifest.model_copy(update={"format": 1, "training": training}))
    shutil.rmtree(opened_workspace.training_records, ignore_errors=True)

    copy = calibrate_model(opened_workspace, registry.get_current_model("default"), examples)

    assert copy.manifest.format == MODEL_FORMAT
    assert "alice" not in copy.manifest_path.read_text()
    assert TrainingRecords(opened_workspace).load_origin(copy)["data"] == ["/home/alice/library"]


def test_too_few_usable_images_are_refused(tmp_path, examples, head):
    workspace = Workspace.open(tmp_path / "workspace")
    model = register_onnx_classifier(workspace.root, build_onnx_classifier(head=head))
    (tmp_path / "empty.png").touch()
    unusable_examples = [
        *[examples[0], examples[-1]] * 10,
        *(Example(example.path, "whale") for example in examples),
        Example(tmp_path / "empty.png", examples[0].label),
    ]

    with pytest.raises(UserError, match=r"Only 2 of the \d+ images, in 2 classes, can calibrate"):
        calibrate_model(workspace, model, unusable_examples)

    assert len(ModelRegistry(workspace).list_models()) == 1
