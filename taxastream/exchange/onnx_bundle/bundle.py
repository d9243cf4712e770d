"""Builds the files of a SPARROW bundle, and measures how well it agrees with the model that it came from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import tomli_w
from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped]

from taxastream.core.hardware import count_cpu_cores
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_first_line
from taxastream.exchange.input_spec import InputSpec
from taxastream.exchange.onnx_bundle.ensemble_graph import EnsembleGraph, build_ensemble_graph
from taxastream.exchange.onnx_bundle.source_recovery import CANVAS_PX, PAD_LEVEL
from taxastream.exchange.sparrow_bundle import BUNDLE_MANIFEST_NAME
from taxastream.inference.backends.onnx_backend import OnnxBackend
from taxastream.inference.backends.precision_check import find_check_images
from taxastream.inference.cascade import Cascade
from taxastream.media.decoding import decode_image
from taxastream.media.input_transform import InputTransform
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import ExternalMember
from taxastream.models.verification import check_local_files
from taxastream.parsing.cells import clean_name
from taxastream.storage.repositories.taxon_changes import read_taxon_names

_GRAPH_FILE_NAME = "model.onnx"
_LABELS_FILE_NAME = "labels.txt"
_MAX_CHECK_IMAGE_COUNT = 200
_MIN_EXPECTED_AGREEMENT = 0.98


@dataclass(frozen=True)
class _LabelAgreement:
    equal_count: int
    image_count: int


def build_bundle_files(workspace: Workspace, model: ModelVersion, bundle_id: str) -> dict[str, bytes]:
    """Return the content of each file of the bundle by name, and log how many labels the bundle keeps."""
    check_local_files(model)
    cascade = Cascade(model, workspace)
    logger.info(f"Converting version {model.version} to one ONNX graph.")
    try:
        graph = build_ensemble_graph(cascade)
        graph_content = graph.model.SerializeToString()
    except (onnx.version_converter.ConvertError, RuntimeError, ProtobufError, ValueError) as error:
        raise UserError(
            f"The members of {model.version} do not fit into one ONNX graph of at most 2 GB: "
            f"{get_first_line(error)} Export it with --format taxastream."
        ) from error
    _log_agreement(model, _measure_label_agreement(workspace, cascade, graph, graph_content))

    get_current_name = read_taxon_names(workspace).get_current_name
    labels = [clean_name(get_current_name(label)) for label in model.manifest.labels]
    return {
        BUNDLE_MANIFEST_NAME: _format_manifest(model, bundle_id, graph, graph_content).encode(),
        _GRAPH_FILE_NAME: graph_content,
        _LABELS_FILE_NAME: "".join(f"{label}\n" for label in labels).encode(),
    }


def _format_manifest(model: ModelVersion, bundle_id: str, graph: EnsembleGraph, graph_content: bytes) -> str:
    model_section = {
        "id": bundle_id,
        "format": "onnx",
        "file": _GRAPH_FILE_NAME,
        "version": model.version,
        "description": "An image classifier exported by taxastream",
        "onnx_sha256": hashlib.sha256(graph_content).hexdigest(),
        "onnx_size_bytes": len(graph_content),
    }
    if license_name := model.manifest.training.get("license"):
        model_section["license"] = license_name
    postprocessing_section: dict[str, Any] = {"method": "softmax"}
    if graph.has_sigmoid_outputs:
        postprocessing_section = {"method": "sigmoid", "confidence_threshold": 0.0}
    return tomli_w.dumps(
        {
            "model": model_section,
            "preprocessing": _build_preprocessing_section(graph.transform),
            "inference": {"strategy": "single"},
            "postprocessing": postprocessing_section,
            "labels": {"file": _LABELS_FILE_NAME, "format": "one_per_line"},
        }
    )


def _build_preprocessing_section(transform: InputTransform) -> dict[str, Any]:
    section: dict[str, Any] = {
        "method": transform.method,
        "input_size": [transform.width_px, transform.height_px],
        "layout": "nchw",
        "normalization": "none",
        "interpolation": transform.interpolation,
    }
    if transform.method == "letterbox":
        section["pad_value"] = PAD_LEVEL
    elif transform.method == "resize_crop":
        section |= {
            "pre_crop_square": transform.should_crop_square,
            "resize_mode": "exact" if transform.resize_px else "shorter_side",
            "resize_size": transform.resize_px or [transform.shorter_side_px] * 2,
            "center_crop": True,
        }
    return section


def _measure_label_agreement(
    workspace: Workspace, cascade: Cascade, graph: EnsembleGraph, graph_content: bytes
) -> _LabelAgreement:
    """Compare `cascade` with the graph, behind our reproduction of SPARROW's preprocessing."""
    check_images = find_check_images(workspace, cascade.model, cascade.manifest.largest_member_px)
    if not check_images:
        return _LabelAgreement(0, 0)
    image_count = min(len(check_images), _MAX_CHECK_IMAGE_COUNT)
    images = [check_images[index] for index in np.linspace(0, len(check_images) - 1, image_count, dtype=int)]
    served_classes = cascade.predict(decode_image(image, cascade.input_px) for image in images).served.classes

    with TemporaryDirectory(prefix="taxastream-") as directory_name:
        graph_path = Path(directory_name, _GRAPH_FILE_NAME)
        graph_path.write_bytes(graph_content)
        description = InputSpec(normalization="none").create_graph_description()
        size_px = max(graph.transform.width_px, graph.transform.height_px)
        member = ExternalMember(
            model="bundle", size_px=size_px, preprocessing=graph.transform, onnx=description
        )
        backend = OnnxBackend(graph_path, member, count_cpu_cores())
    bundle_classes = []
    for image in images:
        pixels = graph.transform.create_model_input(decode_image(image, CANVAS_PX))
        bundle_classes.append(backend.run_inference(pixels[None]).logits.argmax())
    return _LabelAgreement(int(np.sum(served_classes == bundle_classes)), image_count)


def _log_agreement(model: ModelVersion, agreement: _LabelAgreement) -> None:
    if model.manifest.preprocessing.footer_px:
        logger.warning(
            f"The bundle removes too tall a footer from images that are longer than {CANVAS_PX} px, since "
            "SPARROW does not tell it their size. Compare it with `taxastream predict` on such images."
        )
    if not agreement.image_count:
        logger.warning(
            f"This workspace has no images of {model.version}, so the bundle's labels were not compared "
            "with those of `taxastream predict`."
        )
        return
    share = agreement.equal_count / agreement.image_count
    message = (
        f"The bundle gives the label of `taxastream predict` on {agreement.equal_count} of "
        f"{agreement.image_count} check images ({share:.1%}). SPARROW's own JPEG decoder can change more."
    )
    if share >= _MIN_EXPECTED_AGREEMENT:
        logger.info(message)
    else:
        logger.warning(f"{message} Where the labels must be the same, export with --format taxastream.")
