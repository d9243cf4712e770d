"""The pretrained networks that embed a model name's images until it has a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock

from taxastream.core.hardware import has_cuda
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_first_line
from taxastream.models.manifest import Architecture

if TYPE_CHECKING:
    from taxastream.inference.backends.base import Backend
    from taxastream.models.network import Network

BACKBONES: dict[Literal["crop", "frame"], list[Architecture]] = {
    "crop": [
        Architecture(
            model="mobilenetv4_conv_small.e2400_r224_in1k",
            size_px=112,
            blocks=4,
            pooling="blocks",
            views="four-turns",
        )
    ],
    "frame": [Architecture(model="vit_small_patch14_dinov2.lvd142m", size_px=224)],
}
"""The networks whose embeddings are concatenated, by `Preprocessing.kind`. A change makes a new embedder."""


def load_backbone_backend(workspace: Workspace, architecture: Architecture, thread_count: int) -> Backend:
    """Load one network in FP32, since it has no labels with which to check a lower precision.

    On a CPU, only the first call needs torch and the model hub. Later ones read the compiled graph.
    """
    if has_cuda():
        from taxastream.inference.backends.torch_backend import TorchBackend

        return TorchBackend(_load_pretrained_network(architecture), "cuda", use_bf16=False)

    from taxastream.inference.backends import graph_cache
    from taxastream.inference.backends.openvino_backend import compute_processor_key

    network_key = (
        f"{architecture.model}-{architecture.size_px}-{architecture.blocks or 'all'}-{architecture.pooling}"
    )
    compiled_directory = workspace.cache / "backbones" / network_key / compute_processor_key()
    graph_path = graph_cache.get_graph_path(compiled_directory, 0)
    if not graph_cache.is_graph_cached(graph_path):
        compiled_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(compiled_directory / ".lock"):
            if not graph_cache.is_graph_cached(graph_path):
                _compile_graph(architecture, graph_path)
    return graph_cache.load_cached_backend(graph_path, thread_count)


def _compile_graph(architecture: Architecture, graph_path: Path) -> None:
    from taxastream.inference.backends.conversion import convert_network
    from taxastream.inference.backends.graph_cache import save_graph

    logger.info(f"Fetching the pretrained backbone {architecture.name}, and compiling it for this processor.")
    graph = convert_network(_load_pretrained_network(architecture), architecture.size_px)
    save_graph(graph_path, graph, "fp32", label_agreements={})


def _load_pretrained_network(architecture: Architecture) -> Network:
    from safetensors import SafetensorError

    from taxastream.models.network import Network

    try:
        # The head is unused, but with none the graph's two outputs would be one tensor.
        return Network(architecture, class_count=1, pretrained=True).eval()
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot get the pretrained weights of {architecture.model}: {get_first_line(error)} "
            "Connect to the model hub once, or copy $HF_HOME from a machine that has the weights."
        ) from error
