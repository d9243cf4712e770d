import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

import taxastream
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.imported_models import ModelDescription, register_timm_model
from taxastream.media.input_transform import InputTransform
from taxastream.models.registry import ModelRegistry
from taxastream.storage.repositories.images import read_stored_images
from tests.support.commands import invoke_command
from tests.support.models import SIMULATED_LABELS
from tests.support.onnx_members import (
    HEIGHT_PX,
    WIDTH_PX,
    build_onnx_classifier,
    fit_onnx_head,
    register_onnx_classifier,
    run_onnx_runtime,
)
from tests.support.tables import query_rows

MEAN = (0.2, 0.4, 0.6)
STD = (0.5, 0.3, 0.2)


@pytest.fixture(scope="module")
def jpeg_images():
    """Colourful JPEGs, of which the last is so large that a trained model would decode it reduced."""
    rng = np.random.default_rng(0)
    encoded_images = []
    for size in ((30, 50), (200, 90), (1400, 1000)):
        buffer = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(size).save(buffer, "JPEG")
        encoded_images.append(buffer.getvalue())
    return encoded_images


def resize_with_pillow(encoded_images, mode="RGB"):
    """Return (images, height, width, channels) float32 levels."""
    images = [Image.open(io.BytesIO(data)) for data in encoded_images]
    resized = [
        image.resize((WIDTH_PX, HEIGHT_PX), Image.Resampling.BILINEAR).convert(mode) for image in images
    ]
    return np.stack([np.atleast_3d(np.asarray(image, np.float32)) for image in resized])


def normalize_to_planes(levels):
    channel_count = levels.shape[3]
    normalized = (levels / 255 - MEAN[:channel_count]) / STD[:channel_count]
    return normalized.transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize(
    ("build_options", "graph_fields"),
    [
        ({}, {}),
        ({"batch": 1}, {"channels": "bgr"}),
        ({"batch": 2, "layout": "nhwc"}, {"layout": "nhwc"}),
        ({"channel_count": 1}, {"channels": "grey"}),
        ({"activation": "Softmax"}, {"output_kind": "probabilities"}),
        ({"activation": "Sigmoid"}, {"output_kind": "sigmoid_probabilities"}),
        ({}, {"output_kind": "sigmoid_logits"}),
    ],
)
def test_an_onnx_member_gives_the_probabilities_of_onnx_runtime(
    tmp_path, jpeg_images, build_options, graph_fields
):
    onnx_model = build_onnx_classifier(**build_options)
    register_onnx_classifier(tmp_path / "workspace", onnx_model, mean=MEAN, std=STD, **graph_fields)

    probabilities = taxastream.load_model(tmp_path / "workspace").predict_probabilities(jpeg_images)

    channels = graph_fields.get("channels")
    planes = normalize_to_planes(resize_with_pillow(jpeg_images, "L" if channels == "grey" else "RGB"))
    reference_model = build_onnx_classifier(channel_count=planes.shape[1])
    logits, _ = run_onnx_runtime(reference_model, planes[:, ::-1].copy() if channels == "bgr" else planes)
    is_sigmoid = "sigmoid" in graph_fields.get("output_kind", "")
    np.testing.assert_allclose(probabilities, expit(logits) if is_sigmoid else softmax(logits, 1), atol=2e-5)


def test_a_uint8_graph_gets_the_levels_unchanged(tmp_path, jpeg_images):
    onnx_model = build_onnx_classifier(layout="nhwc", input_dtype=np.uint8)
    register_onnx_classifier(tmp_path / "workspace", onnx_model, layout="nhwc", std=[1 / 255] * 3)

    probabilities = taxastream.load_model(tmp_path / "workspace").predict_probabilities(jpeg_images)

    logits, _ = run_onnx_runtime(onnx_model, resize_with_pillow(jpeg_images).astype(np.uint8))
    np.testing.assert_allclose(probabilities, softmax(logits, 1), atol=2e-5)


def test_a_timm_member_gives_the_probabilities_of_timm(tmp_path, jpeg_images):
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=5, img_size=32).eval()
    torch.nn.init.normal_(network.head.weight, std=0.3)
    transform = InputTransform(
        width_px=32, height_px=32, method="resize_crop", shorter_side_px=40, interpolation="bicubic"
    )
    description = ModelDescription(labels=SIMULATED_LABELS, transform=transform, source="best.safetensors")
    workspace = Workspace.open(tmp_path)
    register_timm_model(
        workspace, "default", "test_vit", network.state_dict(), description, mean=MEAN, std=STD
    )
    predictor = taxastream.load_model(tmp_path)

    single_probabilities = predictor.predict_probabilities(jpeg_images)
    compiled_blobs = [path.name for path in workspace.cache.rglob("*.blob")]
    chunk_probabilities = predictor.predict_probabilities(jpeg_images * 2)

    preprocess = timm.data.create_transform(32, crop_pct=0.8, interpolation="bicubic", mean=MEAN, std=STD)
    inputs = torch.stack([preprocess(Image.open(io.BytesIO(data))) for data in jpeg_images])
    np.testing.assert_allclose(single_probabilities, network(inputs).softmax(1).detach(), atol=2e-5)
    np.testing.assert_allclose(chunk_probabilities[:3], single_probabilities, atol=1e-6)
    assert [name.endswith("-single.blob") for name in compiled_blobs] == [True]
    description = ModelDescription(labels=["a", "b"], transform=transform, source="best.safetensors")
    with pytest.raises(UserError, match="has 5 outputs, but 2 labels"):
        register_timm_model(workspace, "default", "test_vit", network.state_dict(), description)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a", "b"]}, "has 5 outputs, but 2 labels"),
        ({"labels": ["a", "b", "Red deer", "c", "red_deer"]}, "Outputs 2 and 4 .* have the same label"),
        ({"layout": "nhwc"}, r"has the shape \[\?,3,32,48\], but the preprocessing gives \[1, 32, 48, 3\]"),
        ({"output_kind": "probabilities"}, "logits and not probabilities"),
        ({"embedding_name": "pooler"}, "no output named 'pooler', only: scores, features"),
    ],
)
def test_a_graph_that_contradicts_its_description_is_not_registered(tmp_path, options, message):
    with pytest.raises(UserError, match=message) as error:
        register_onnx_classifier(tmp_path / "workspace", build_onnx_classifier(), **options)

    assert "classifier.onnx" in str(error.value)
    assert not [path for path in (tmp_path / "workspace").rglob("*") if path.is_file()]


def test_an_unsupported_operation_is_named(tmp_path):
    with pytest.raises(UserError, match=r"OpenVINO cannot load the graph: .*NoSuchOperation"):
        register_onnx_classifier(tmp_path / "workspace", build_onnx_classifier(activation="NoSuchOperation"))


def test_an_uncalibrated_member_stores_null_for_all_that_it_does_not_measure(tmp_path, jpeg_images):
    workspace_root = tmp_path / "workspace"
    register_onnx_classifier(workspace_root, build_onnx_classifier(), embedding_name="features")
    (tmp_path / "frame.jpg").write_bytes(jpeg_images[-1])

    invoke_command(workspace_root, "classify", tmp_path / "frame.jpg", "--deployment", "forest")

    [row] = query_rows(workspace_root, "SELECT * FROM predictions")
    unmeasured_columns = [
        "agreement",
        "vote_share",
        "divergence",
        "novelty",
        "quorum_label",
        "quorum_agreement",
    ]
    assert [row[name] for name in unmeasured_columns] == [None] * 6
    assert (row["route"], row["members_run"], row["member_labels"]) == ("all", 1, [row["label"]])
    assert row["taxon"] == row["label"]
    [stored_image] = read_stored_images(Workspace.open(workspace_root), [row["image_id"]])
    assert Image.open(io.BytesIO(stored_image["bytes"])).size == (700, 500)


def test_evaluate_verify_and_backup_handle_an_onnx_member(tmp_path, simulated_lake):
    workspace_root = tmp_path / "workspace"
    model = register_onnx_classifier(
        workspace_root, build_onnx_classifier(head=fit_onnx_head(simulated_lake / "train"))
    )

    summary = json.loads(invoke_command(workspace_root, "evaluate", simulated_lake / "val", "--json").stdout)
    invoke_command(workspace_root, "backup", tmp_path / "backup")
    model.get_graph_path(0).write_bytes(model.get_graph_path(0).read_bytes()[:-10])
    verification = invoke_command(workspace_root, "verify", should_succeed=False)

    assert summary["accuracy"] > 0.7
    assert (summary["mean_agreement"], summary["head_and_tail"]) == (None, [])
    assert "member-0.onnx does not match its checksum" in verification.stdout + verification.stderr
    with pytest.raises(UserError, match="missing or damaged"):
        taxastream.load_model(workspace_root)
    backup_registry = ModelRegistry(Workspace.open(tmp_path / "backup"))
    backup_registry.check_files_intact(backup_registry.get_current_model("default"))
