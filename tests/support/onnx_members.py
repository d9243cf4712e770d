"""Tiny ONNX classifiers for tests: one random convolution, global pooling, and a linear head."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from taxastream.core.workspace import Workspace
from taxastream.inference.imported_models import ModelDescription, register_onnx_model
from taxastream.media.decoding import decode_image
from taxastream.media.input_transform import InputTransform
from taxastream.models.manifest import OnnxGraph
from tests.support.models import SIMULATED_LABELS

WIDTH_PX = 48
HEIGHT_PX = 32
TRANSFORM = InputTransform(width_px=WIDTH_PX, height_px=HEIGHT_PX)
_FILTER_COUNT = 16


def build_onnx_classifier(
    *,
    head=None,
    batch="batch",
    layout="nchw",
    channel_count=3,
    input_dtype=np.float32,
    activation=None,
    seed=0,
):
    """Return a graph that outputs `scores` and `features`. `head` is (features + 1, classes), bias last."""
    rng = np.random.default_rng(seed)
    filters = rng.normal(0, 0.3, (_FILTER_COUNT, channel_count, 4, 4))
    if input_dtype == np.uint8:
        filters /= 255
    if head is None:
        head = rng.normal(0, 0.3, (2 * _FILTER_COUNT + 1, len(SIMULATED_LABELS)))
    is_nchw = layout == "nchw"
    nodes = [
        helper.make_node("Cast", ["image"], ["levels"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["levels"], ["planes"], perm=[0, 1, 2, 3] if is_nchw else [0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "filters"], ["responses"], strides=[2, 2]),
        helper.make_node("Relu", ["responses"], ["activations"]),
        helper.make_node("GlobalAveragePool", ["activations"], ["means"]),
        helper.make_node("GlobalMaxPool", ["activations"], ["maxima"]),
        helper.make_node("Concat", ["means", "maxima"], ["pooled"], axis=1),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "weight", "bias"], ["logits"]),
        helper.make_node(activation or "Identity", ["logits"], ["scores"]),
    ]
    tensors = {"filters": filters, "weight": head[:-1], "bias": head[-1]}
    image_shape = [channel_count, HEIGHT_PX, WIDTH_PX] if is_nchw else [HEIGHT_PX, WIDTH_PX, channel_count]
    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("image", input_type, [batch, *image_shape])],
        [
            helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [batch, head.shape[1]]),
            helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, [batch, 2 * _FILTER_COUNT]),
        ],
        [numpy_helper.from_array(tensor.astype(np.float32), name) for name, tensor in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def run_onnx_runtime(onnx_model, inputs):
    """Return the outputs `scores` and `features` that ONNX Runtime computes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx_model.SerializeToString(), options).run(None, {"image": inputs})


def fit_onnx_head(train_directory, seed=0):
    """Return the `head` of a linear discriminant of `SIMULATED_LABELS`, for the graph of this `seed`."""
    paths = sorted(train_directory.glob("*/*"))
    pixels = np.stack([TRANSFORM.create_model_input(decode_image(path.read_bytes())) for path in paths])
    _, features = run_onnx_runtime(
        build_onnx_classifier(seed=seed), pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    )
    classes = np.array([SIMULATED_LABELS.index(path.parent.name) for path in paths])
    class_means = np.stack([features[classes == index].mean(axis=0) for index in np.unique(classes)])
    covariance = np.cov(features - class_means[classes], rowvar=False) + 1e-5 * np.eye(features.shape[1])
    weight = np.linalg.solve(covariance, class_means.T)
    return np.vstack([weight, -(class_means * weight.T).sum(axis=1) / 2])


def register_onnx_classifier(
    workspace_root,
    onnx_model,
    model_name="default",
    *,
    labels=SIMULATED_LABELS,
    transform=TRANSFORM,
    **graph_fields,
):
    """Import `onnx_model`, which `OnnxGraph(**graph_fields)` describes, and return the version."""
    description = ModelDescription(labels=labels, transform=transform, source="classifier.onnx")
    workspace = Workspace.open(workspace_root)
    graph_content = onnx_model.SerializeToString()
    return register_onnx_model(workspace, model_name, graph_content, OnnxGraph(**graph_fields), description)
