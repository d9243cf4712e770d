import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.special import softmax

from taxastream.sources import simulator
from tests.support.commands import invoke_command, read_command_rows
from tests.support.foreign_models import (
    build_onnx_classifier,
    import_model,
    predict_probabilities,
    read_import_error,
    run_onnx_runtime,
    write_sparrow_bundle,
)

_RESIZE = 'method = "resize"\nnormalization = "unit"\n'


def write_onnx_files(directory, graph, preprocessing_text=_RESIZE):
    """Return the graph's path, followed by the option that describes its preprocessing."""
    onnx.save(graph, directory / "model.onnx")
    (directory / "input.toml").write_text(preprocessing_text)
    return directory / "model.onnx", "--preprocessing", directory / "input.toml"


@pytest.mark.parametrize(
    ("input_shape", "final_op"),
    [(("batch", 3, 24, 32), None), ((1, 24, 32, 3), "Softmax"), ((1, 1, 24, 32), "Sigmoid")],
)
def test_bare_graph_equals_onnx_runtime(
    input_shape, final_op, real_images, labels_path, empty_workspace, tmp_path
):
    graph = build_onnx_classifier(input_shape, final_op=final_op)
    mode = "L" if input_shape[1] == 1 else "RGB"
    images = [
        Image.open(path).resize((32, 24), Image.Resampling.BICUBIC).convert(mode) for path in real_images
    ]
    values = (np.stack([np.atleast_3d(image) for image in images]) / 255 - 0.4) / 0.3
    scores = np.concatenate(
        run_onnx_runtime(graph, values if input_shape[3] == 3 else values.transpose(0, 3, 1, 2))
    )
    preprocessing_text = 'method = "resize"\ninterpolation = "bicubic"\nmean = 0.4\nstd = 0.3'

    model = import_model(
        empty_workspace, *write_onnx_files(tmp_path, graph, preprocessing_text), "--labels", labels_path
    )

    expected_probabilities = scores if final_op else softmax(scores, axis=1)
    np.testing.assert_allclose(
        predict_probabilities(empty_workspace, real_images), expected_probabilities, atol=1e-4
    )
    assert model.manifest.members[0].has_embeddings


@pytest.mark.parametrize(
    ("final_op", "preprocessing_text", "options", "expected_message"),
    [
        (None, "", [], "with: method, normalization (or mean and std)"),
        (None, 'method = "letterbox"\nnormalization = "unit"', [], "with: pad_value"),
        (None, 'method = "resize"\nmean = [124, 116, 104]\nstd = 58', [], "divide both by 255"),
        (None, _RESIZE + "size = 3", [], "size: not a known name"),
        ("Relu", _RESIZE, [], "Pass --outputs logits or --outputs probabilities"),
        ("Softmax", _RESIZE, ["--outputs", "logits"], "outputs no logits"),
        (None, _RESIZE, ["--outputs", "probabilities"], "logits and not probabilities"),
    ],
)
def test_unknown_or_contradictory_facts_are_refused(
    final_op, preprocessing_text, options, expected_message, labels_path, empty_workspace, tmp_path
):
    arguments = write_onnx_files(tmp_path, build_onnx_classifier(final_op=final_op), preprocessing_text)

    assert expected_message in read_import_error(
        empty_workspace, *arguments, "--labels", labels_path, *options
    )


def test_missing_labels_and_unreadable_sources_are_refused(empty_workspace, tmp_path):
    graph_path, *options = write_onnx_files(tmp_path, build_onnx_classifier())
    assert "Pass --labels FILE" in read_import_error(empty_workspace, graph_path, *options)
    graph_path.write_bytes(graph_path.read_bytes()[:1000])
    assert "as ONNX" in read_import_error(empty_workspace, graph_path)
    assert "does not exist" in read_import_error(empty_workspace, "absent/model.onnx")
    assert "no known model format" in read_import_error(empty_workspace, tmp_path / "input.toml")


def test_first_import_classifies_stored_images_and_exports_no_stack_trace(
    real_images, labels_path, empty_workspace, tmp_path
):
    graph = build_onnx_classifier()
    graph.graph.node[0].doc_string = "/home/alice/train.py(12)"
    graph.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/alice/model.py")
    graph.metadata_props.add(key="license", value="MIT")
    invoke_command(empty_workspace, "classify", *real_images, "--deployment", "forest")

    model = import_model(empty_workspace, *write_onnx_files(tmp_path, graph), "--labels", labels_path)
    invoke_command(empty_workspace, "models", "export", model.version, tmp_path / "shared.taxastream")

    query = "select count(label) labelled, count(agreement) agreements from predictions"
    assert read_command_rows(empty_workspace, "sql", query) == [
        {"labelled": len(real_images), "agreements": 0}
    ]
    assert model.manifest.training["license"] == "MIT"
    exported_content = (tmp_path / "shared.taxastream").read_bytes()
    assert b"alice" not in exported_content
    assert str(tmp_path).encode() not in exported_content


def test_calibration_is_part_of_an_atomic_import_and_versions_combine(
    simulated_lake, empty_workspace, tmp_path
):
    labels_text = "\n".join(simulator.LABELS)
    bundles = [
        write_sparrow_bundle(tmp_path / f"lake{seed}", build_onnx_classifier(seed=seed), labels_text)
        for seed in range(2)
    ]
    other_bundle = write_sparrow_bundle(tmp_path / "mammals")
    data = simulated_lake / "val"
    assert "Skipping the labels" in read_import_error(empty_workspace, other_bundle, "--calibrate", data)

    calibrated_model = import_model(empty_workspace, bundles[0], "--calibrate", data)
    plain_model = import_model(empty_workspace, bundles[1])
    invoke_command(empty_workspace, "models", "calibrate", plain_model.version, data)
    invoke_command(
        empty_workspace,
        "models",
        "combine",
        calibrated_model.version,
        plain_model.version,
        "--calibrate",
        data,
    )

    assert calibrated_model.manifest.preprocessing.kind == "crop"
    assert calibrated_model.manifest.has_novelty
    rows = read_command_rows(empty_workspace, "models", "list")
    assert [(row["source"], row["accuracy"] is not None) for row in rows] == [
        ("lake0", True),
        ("lake1", False),
        ("lake1", True),
        ("lake0; lake1", True),
    ]
