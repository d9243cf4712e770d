"""Converts an image classifier of the transformers library to ONNX, so that serving does not need it."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from taxastream.errors import UserError, get_first_line
from taxastream.exchange.foreign_model import ForeignModel, OnnxWeights, OutputKind, SourceOverrides
from taxastream.exchange.input_spec import DOCS_PAGE, InputSpec
from taxastream.exchange.label_files import number_duplicate_labels
from taxastream.exchange.torch_export import OUTPUT_NAME, convert_to_onnx
from taxastream.media.decoding import DecodedImage

type _ImageProcessor = Callable[..., Mapping[str, Any]]

_LOADING_OPTIONS = {"trust_remote_code": False, "local_files_only": True}
_PLACEHOLDER_LABEL = re.compile(r"LABEL_\d+")
# Odd and unequal sides reveal how a processor rounds sizes and offsets.
_PROBE_SIZES = ((331, 187), (149, 262))
# torchvision and Pillow round differently in some pixels.
_MAX_MEAN_LEVEL_ERROR = 0.5
_DEFAULT_CROP_FRACTION = 224 / 256


def read_transformers_model(directory: Path, source_name: str, overrides: SourceOverrides) -> ForeignModel:
    if overrides.output_kind not in (None, "logits", "sigmoid_logits"):
        raise UserError(f"{source_name} is a transformers model, which outputs logits. Remove --outputs.")
    if not any(directory.glob("*.safetensors")):
        raise UserError(
            f"{source_name} has no .safetensors file, and its other weights are pickles. Where you trust it, "
            "load it in transformers, call save_pretrained(DIRECTORY), and import that directory."
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    classifier = _load_classifier(directory, source_name)
    config = classifier.config
    config_labels = [str(config.id2label[index]) for index in sorted(config.id2label)]
    has_names = not all(_PLACEHOLDER_LABEL.fullmatch(label) for label in config_labels)
    labels = overrides.labels or number_duplicate_labels(
        overrides.select_labels(config_labels if has_names else None, source_name)
    )

    input_spec = overrides.input_spec
    if input_spec is None or input_spec.list_missing_keys():
        input_spec = _describe_processor(directory, source_name).apply_overrides(input_spec)
    transform = input_spec.create_transform(source_name, "transformers")
    channel_count = 1 if input_spec.channel_order == "grey" else 3
    graph = convert_to_onnx(
        classifier, [1, channel_count, transform.height_px, transform.width_px], source_name
    )
    is_multi_label = config.problem_type == "multi_label_classification"
    output_kind: OutputKind = overrides.output_kind or ("sigmoid_logits" if is_multi_label else "logits")
    return ForeignModel(
        name=source_name,
        weights=OnnxWeights(graph, output_kind, OUTPUT_NAME),
        labels=labels,
        input_spec=input_spec,
        runtime="transformers",
    )


def _load_classifier(directory: Path, source_name: str) -> Any:
    try:
        classifier, loading_report = transformers.AutoModelForImageClassification.from_pretrained(
            directory,
            use_safetensors=True,
            dtype=torch.float32,
            # The configuration could otherwise name a kernel to download from the hub.
            attn_implementation="eager",
            output_loading_info=True,
            **_LOADING_OPTIONS,
        )
    except (OSError, ValueError, RuntimeError, TypeError, ImportError, SafetensorError) as error:
        raise UserError(
            f"transformers cannot load {source_name}: {get_first_line(error)} A model's own code is never "
            "executed here. If it needs any, export it to ONNX and import that file."
        ) from error
    if missing_names := sorted(loading_report["missing_keys"]):
        raise UserError(
            f"{source_name} lacks {len(missing_names)} of its weights, such as {missing_names[0]}, which "
            "would be random. Give a trained classifier."
        )
    return classifier


def _describe_processor(directory: Path, source_name: str) -> InputSpec:
    """Find the description that reproduces the processor on probe images.

    Each processor class reads the same configuration keys in its own way, so the keys alone prove nothing.
    """
    remedy = f"Pass --preprocessing FILE with its method, input_size, mean and std. See {DOCS_PAGE}."
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **_LOADING_OPTIONS)
        black, white, red = (
            _run_processor(processor, Image.new("RGB", _PROBE_SIZES[0], color))
            for color in ("black", "white", "red")
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(f"{source_name} has no usable preprocessor_config.json. {remedy}") from error

    height_px, width_px, _ = black.shape
    offsets = black[height_px // 2, width_px // 2]
    gains = white[height_px // 2, width_px // 2] - offsets
    is_bgr = bool(red[height_px // 2, width_px // 2, 0] == offsets[0])
    rgb_order = slice(None, None, -1 if is_bgr else 1)
    probe_images = [_draw_probe_image(size) for size in _PROBE_SIZES]
    expected_levels = [
        ((_run_processor(processor, image) - offsets) / gains * 255)[:, :, rgb_order]
        for image in probe_images
    ]
    common_fields = {
        "input_size": (width_px, height_px),
        "mean": tuple((-offsets / gains)[rgb_order].round(6).tolist()),
        "std": tuple((1 / gains)[rgb_order].round(9).tolist()),
        "channel_order": "bgr" if is_bgr else "rgb",
    }
    errors_by_spec = {}
    for geometry_fields in _list_candidate_geometries(processor, width_px, height_px):
        input_spec = InputSpec.model_validate(common_fields | geometry_fields)
        transform = input_spec.create_transform(source_name, "transformers")
        errors_by_spec[input_spec] = max(
            np.abs(transform.create_model_input(DecodedImage(image, image.size)) - levels).mean()
            for image, levels in zip(probe_images, expected_levels, strict=True)
            if levels.shape == black.shape
        )
    best_spec = min(errors_by_spec, key=errors_by_spec.__getitem__)
    has_fixed_size = all(levels.shape == black.shape for levels in expected_levels)
    if not has_fixed_size or errors_by_spec[best_spec] > _MAX_MEAN_LEVEL_ERROR:
        raise UserError(f"The {type(processor).__name__} of {source_name} is not supported. {remedy}")
    return best_spec


def _run_processor(processor: _ImageProcessor, image: Image.Image) -> np.ndarray:
    """Return (height, width, channels) float64."""
    pixel_values = processor(image, return_tensors="pt")["pixel_values"]
    return np.asarray(pixel_values[0].permute(1, 2, 0), np.float64)


def _draw_probe_image(size: tuple[int, int]) -> Image.Image:
    """Return coarse noise, in which a shift by one pixel or another filter changes the levels."""
    coarse_levels = np.random.default_rng(0).integers(
        256, size=(size[1] // 3, size[0] // 3, 3), dtype=np.uint8
    )
    return Image.fromarray(coarse_levels).resize(size, Image.Resampling.BILINEAR)


def _list_candidate_geometries(processor: Any, width_px: int, height_px: int) -> Iterator[dict[str, Any]]:
    configured_size = dict(getattr(processor, "size", None) or {})
    side_px = configured_size.get("shortest_edge") or configured_size.get("height") or height_px
    enlarged_side_px = int(side_px / (getattr(processor, "crop_pct", None) or _DEFAULT_CROP_FRACTION))
    exact_size = (configured_size.get("width") or side_px, side_px)
    for interpolation in ("bilinear", "bicubic", "lanczos", "nearest"):
        yield {"method": "resize", "interpolation": interpolation}
        for resize_size in (side_px, enlarged_side_px, exact_size):
            if np.min(resize_size) >= max(width_px, height_px):
                yield {"method": "resize_crop", "resize_size": resize_size, "interpolation": interpolation}
