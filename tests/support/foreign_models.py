"""Tiny classifiers in other tools' formats, and the runtimes that they come from."""

import os

import numpy as np
import onnx
import tomli_w
from onnx import TensorProto, helper, numpy_helper

import taxastream
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from tests.support.commands import invoke_command
from tests.support.environment import get_sample_path

# The reference runtimes are test dependencies, and ONNX Runtime reports its use unless this is set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

LABELS = ["boar", "deer", "fox", "hare", "lynx"]
FEATURE_COUNT = 12


def build_onnx_classifier(
    input_shape=(1, 3, 24, 32), *, final_op=None, input_gain=1.0, opset_version=13, seed=0
):
    """Return a two-layer graph in which every input value has its own weight, so that a shift shows."""
    rng = np.random.default_rng(seed)
    value_count = int(np.prod(input_shape[1:]))
    weights = {
        "hidden_weight": rng.normal(0, input_gain / value_count**0.5, (value_count, FEATURE_COUNT)),
        "head_weight": rng.normal(0, 1, (FEATURE_COUNT, len(LABELS))),
        "head_bias": rng.normal(0, 0.1, len(LABELS)),
    }
    nodes = [
        helper.make_node("Flatten", ["image"], ["values"]),
        helper.make_node("MatMul", ["values", "hidden_weight"], ["hidden"]),
        helper.make_node("Tanh", ["hidden"], ["features"]),
        helper.make_node("Gemm", ["features", "head_weight", "head_bias"], ["logits"]),
        helper.make_node(final_op or "Identity", ["logits"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [input_shape[0], len(LABELS)])],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)], ir_version=8)


def write_sparrow_bundle(directory, graph=None, labels_text=None, **section_overrides):
    """Write a bundle, with the keys in `section_overrides` added to the sections of those names."""
    sections = {
        "model": {"id": directory.name, "format": "onnx", "file": "model.onnx"},
        "preprocessing": {
            "method": "resize",
            "input_size": [32, 24],
            "layout": "nchw",
            "normalization": "unit",
        },
        "inference": {"strategy": "single"},
        "postprocessing": {"method": "softmax"},
        "labels": {"file": "labels.txt", "format": "one_per_line"},
    }
    directory.mkdir(parents=True)
    manifest = {name: keys | section_overrides.get(name, {}) for name, keys in sections.items()}
    (directory / "manifest.toml").write_text(tomli_w.dumps(manifest))
    (directory / "labels.txt").write_text(labels_text or "\n".join(LABELS))
    onnx.save(graph or build_onnx_classifier(), directory / "model.onnx")
    return directory


def run_sparrow_engine(bundle_directory, image_paths, labels):
    """Return (images, labels) probabilities from PyPI's sparrow-engine."""
    import sparrow_engine

    sparrow_engine.init("cpu", str(bundle_directory.parent))
    results = sparrow_engine.classify(list(image_paths), bundle_directory.name, top_k=len(labels))
    confidences = [{entry.label: entry.confidence for entry in result.classifications} for result in results]
    return np.array([[by_label[label] for label in labels] for by_label in confidences])


def run_onnx_runtime(graph, input_values):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return [session.run(None, {"image": values[None].astype(np.float32)})[0] for values in input_values]


def list_real_images(relative_directory, image_count):
    """Return evenly spaced sample images."""
    paths = sorted(path for path in get_sample_path(relative_directory).glob("*/*") if path.is_file())
    return paths[:: len(paths) // image_count][:image_count]


def import_model(workspace_root, source, *options):
    """Run `models import`, and return the registered version."""
    version = invoke_command(workspace_root, "models", "import", source, *options).stdout.strip()
    return ModelRegistry(Workspace.open(workspace_root)).find_model(version)


def read_import_error(workspace_root, source, *options):
    """Run a `models import` that must fail and leave nothing behind, and return its message."""
    result = invoke_command(workspace_root, "models", "import", source, *options, should_succeed=False)
    assert not list(workspace_root.glob("models/*")) + list(workspace_root.glob("runs/*"))
    return result.stderr


def predict_probabilities(workspace_or_file, image_paths, version=None):
    return taxastream.load_model(workspace_or_file, version=version).predict_probabilities(image_paths)
