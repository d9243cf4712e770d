"""Reads a classifier bundle of microsoft/SPARROW-Engine: `manifest.toml`, an ONNX graph and a label file."""

import hashlib
import tomllib
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from taxastream.core.logging import logger
from taxastream.core.text_files import read_text
from taxastream.errors import UserError, format_validation_error
from taxastream.exchange.foreign_model import (
    ForeignModel,
    OnnxWeights,
    OutputKind,
    SourceOverrides,
    reject_backbone,
    reject_detector,
)
from taxastream.exchange.input_spec import InputSpec
from taxastream.exchange.label_files import LabelFormat, read_label_file
from taxastream.exchange.onnx_file import detect_output_kind
from taxastream.exchange.onnx_graphs import load_graph

BUNDLE_MANIFEST_NAME = "manifest.toml"
_DETECTOR_METHODS = ("yolo_e2e", "megadet_v5a", "rtdetr_topk", "heatmap_peaks", "retinanet_soft_nms")
_AUDIO_METHODS = ("mel_spectrogram", "raw_audio", "pcen_spectrogram")
_DEFAULT_PAD_VALUE = 114 / 255
_MAX_LICENSE_LENGTH = 200


class _ModelSection(BaseModel):
    id: str
    format: Literal["onnx"]
    file: str
    """Always the FP32 graph. A half-precision copy is optional, and not used here."""
    onnx_sha256: str | None = None
    license: str | None = None


class _PreprocessingSection(BaseModel):
    # A key of a later SPARROW release could change the pixels.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    method: Literal["resize", "resize_crop", "letterbox"]
    input_size: tuple[PositiveInt, PositiveInt]
    layout: Literal["nchw", "nhwc"]
    normalization: Literal["imagenet", "unit", "none"]
    pad_value: float = _DEFAULT_PAD_VALUE
    channel_order: Literal["rgb", "bgr"] = "rgb"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "cv2_bilinear"] = "bilinear"
    pre_crop_square: bool = False
    resize_size: tuple[PositiveInt, int] | None = None
    resize_mode: Literal["exact", "shorter_side"] = "exact"
    center_crop: bool = False


class _InferenceSection(BaseModel):
    strategy: Literal["single"] = "single"


class _PostprocessingSection(BaseModel):
    method: Literal["softmax", "sigmoid"]


class _LabelsSection(BaseModel):
    file: str
    format: LabelFormat


class _BundleManifest(BaseModel):
    model: _ModelSection
    preprocessing: _PreprocessingSection
    inference: _InferenceSection = _InferenceSection()
    postprocessing: _PostprocessingSection
    labels: _LabelsSection | None = None


def read_sparrow_bundle(directory: Path, source_name: str, overrides: SourceOverrides) -> ForeignModel:
    manifest = _read_manifest(directory, source_name)
    graph_path = _locate_bundle_file(directory, manifest.model.file, source_name)
    graph = load_graph(graph_path, f"{manifest.model.file} in {source_name}")
    if manifest.model.onnx_sha256:
        with graph_path.open("rb") as graph_file:
            checksum = hashlib.file_digest(graph_file, "sha256").hexdigest()
        if checksum != manifest.model.onnx_sha256.lower():
            raise UserError(
                f"{manifest.model.file} in {source_name} does not match its onnx_sha256. Download it again."
            )

    bundle_labels = None
    if manifest.labels and not overrides.labels:
        labels_path = _locate_bundle_file(directory, manifest.labels.file, source_name)
        bundle_labels = read_label_file(labels_path, manifest.labels.format)

    output_name = graph.graph.output[0].name
    declared_kind: OutputKind = "sigmoid_logits" if manifest.postprocessing.method == "sigmoid" else "logits"
    detected_kind = detect_output_kind(graph, output_name)
    if detected_kind not in (None, "logits") and not overrides.output_kind:
        logger.warning(
            f"The graph of {source_name} already outputs probabilities. As in SPARROW, "
            f"{manifest.postprocessing.method} is applied to them again, which lowers every confidence. "
            f"To avoid that, import it with --outputs {detected_kind}."
        )
    return ForeignModel(
        name=PureWindowsPath(manifest.model.id).name,
        weights=OnnxWeights(graph, overrides.output_kind or declared_kind, output_name),
        labels=overrides.select_labels(bundle_labels, source_name),
        input_spec=_create_input_spec(manifest.preprocessing, source_name).apply_overrides(
            overrides.input_spec
        ),
        runtime="sparrow",
        license=manifest.model.license or _read_license_title(directory),
    )


def _read_manifest(directory: Path, source_name: str) -> _BundleManifest:
    location = f"{BUNDLE_MANIFEST_NAME} in {source_name}"
    try:
        document = tomllib.loads(read_text(directory / BUNDLE_MANIFEST_NAME))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(
            f"{location} is not valid TOML: {error}. Correct it, or download it again."
        ) from error

    postprocessing_method = _get_method(document, "postprocessing")
    if postprocessing_method in _DETECTOR_METHODS:
        reject_detector(source_name, f"postprocessing {postprocessing_method}")
    if postprocessing_method == "embedding":
        reject_backbone(source_name)
    if _get_method(document, "preprocessing") in _AUDIO_METHODS:
        raise UserError(f"{source_name} is an audio model. Give the bundle of an image classifier.")
    try:
        return _BundleManifest.model_validate(document)
    except ValidationError as error:
        raise UserError(
            f"{location} is not supported: {format_validation_error(error)}. "
            "Give the ONNX bundle of an image classifier, or import its .onnx file with --preprocessing."
        ) from error


def _get_method(document: dict[str, Any], section_name: str) -> object:
    section = document.get(section_name)
    return section.get("method") if isinstance(section, dict) else None


def _locate_bundle_file(directory: Path, relative_path: str, source_name: str) -> Path:
    windows_path = PureWindowsPath(relative_path)
    path = directory.joinpath(*windows_path.parts)
    if windows_path.anchor or "\0" in relative_path or not path.resolve().is_relative_to(directory.resolve()):
        raise UserError(
            f"{source_name} refers to {relative_path!r}, which lies outside the bundle. "
            f"Put the file beside {BUNDLE_MANIFEST_NAME}, and name it there."
        )
    if not path.is_file():
        raise UserError(f"{source_name} lacks {relative_path}. Download or copy the whole bundle again.")
    return path


def _create_input_spec(section: _PreprocessingSection, source_name: str) -> InputSpec:
    """Translate `section`, leaving out the keys that SPARROW ignores for its method."""
    fields = section.model_dump(
        include={"method", "input_size", "layout", "normalization", "channel_order", "interpolation"}
    )
    if section.method == "letterbox":
        fields["pad_value"] = section.pad_value
    elif section.method == "resize_crop":
        resize_size = section.resize_size or section.input_size
        is_exact = section.resize_mode == "exact"
        if min(resize_size) < 1 and is_exact:
            raise UserError(
                f"{source_name} has the resize_size {list(resize_size)}. Give two positive sizes."
            )
        fields["resize_size"] = resize_size if is_exact else resize_size[0]
        fields["pre_crop_square"] = section.pre_crop_square
        is_size_constant = is_exact or section.pre_crop_square
        resized_size = resize_size if is_exact else (resize_size[0], resize_size[0])
        if not section.center_crop and not (is_size_constant and resized_size == section.input_size):
            raise UserError(
                f"The resize_size of {source_name} does not give its input_size. "
                f"Set center_crop = true in {BUNDLE_MANIFEST_NAME}."
            )
    return InputSpec(**fields)


def _read_license_title(directory: Path) -> str | None:
    """Return the first line of the bundle's licence file, if it has one."""
    for path in sorted(directory.glob("LICEN[CS]E*", case_sensitive=False)):
        if path.is_file() and not path.is_symlink():
            title = read_text(path).strip().partition("\n")[0].strip("# \r")
            return title[:_MAX_LICENSE_LENGTH] or None
    return None
