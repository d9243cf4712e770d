"""Reads a timm model: a checkpoint file, or a directory with `config.json` as on the hub."""

import argparse
import json
import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.models import clean_state_dict, split_model_name_tag

from taxastream.core.logging import logger
from taxastream.core.text_files import read_text
from taxastream.errors import UserError, format_validation_error, get_first_line, get_last_line
from taxastream.exchange.foreign_model import (
    ForeignModel,
    OnnxWeights,
    SourceOverrides,
    TimmWeights,
    reject_backbone,
)
from taxastream.exchange.input_spec import DOCS_PAGE, InputSpec, expand_size
from taxastream.exchange.label_files import number_duplicate_labels, order_label_mapping

_WEIGHTS_PATTERNS = ("model.safetensors", "pytorch_model.bin", "*.safetensors", "*.pth", "*.pth.tar", "*.pt")
# In timm's own order of preference.
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
# Arguments that change no output in evaluation, or that follow from the labels and the input.
_IGNORED_MODEL_ARGUMENTS = {"num_classes", "img_size", "in_chans", "drop_rate", "drop_path_rate"}
# These arguments of `timm.create_model` would make it read a file or a URL that the source names.
_FACTORY_ARGUMENTS = {
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "checkpoint_path",
    "cache_dir",
}
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True, kw_only=True)
class _TimmMetadata:
    """What a source states beside its weights."""

    architecture: str | None = None
    model_arguments: dict[str, Any] = field(default_factory=dict)
    data_arguments: dict[str, Any] | None = None
    """The keys of `resolve_data_config`. None if the source says nothing about its input."""
    labels: list[str] | None = None
    license: str | None = None


def is_timm_config(config: Mapping[str, Any]) -> bool:
    return "architecture" in config


def read_timm_checkpoint(path: Path, overrides: SourceOverrides) -> ForeignModel:
    """Read a file of weights, with the `args` of timm's train.py in it or a hub `config.json` beside it."""
    checkpoint = _load_checkpoint(path, str(path))
    arguments = checkpoint.get("args")
    if isinstance(arguments, argparse.Namespace):
        arguments = vars(arguments)
    config_path = path.with_name("config.json")
    if isinstance(arguments, dict) and "model" in arguments:
        metadata = _parse_training_arguments(arguments)
    elif config_path.is_file() and is_timm_config(config := read_config(config_path)):
        logger.info(f"Using the architecture and preprocessing in {config_path}.")
        metadata = _parse_hub_config(config_path, config, str(path))
    else:
        architecture = checkpoint.get("arch")
        metadata = _TimmMetadata(architecture=architecture if isinstance(architecture, str) else None)
    return _build_foreign_model(path.name, _select_state_dict(checkpoint, str(path)), metadata, overrides)


def read_timm_directory(directory: Path, source_name: str, overrides: SourceOverrides) -> ForeignModel:
    config_path = directory / "config.json"
    metadata = _parse_hub_config(config_path, read_config(config_path), source_name)
    weights_paths = next(filter(None, (sorted(directory.glob(pattern)) for pattern in _WEIGHTS_PATTERNS)), [])
    if len(weights_paths) != 1:
        raise UserError(
            f"{source_name} has {len(weights_paths)} files of weights. "
            "Pass the one file to import, with config.json beside it."
        )
    checkpoint = _load_checkpoint(weights_paths[0], source_name)
    return _build_foreign_model(source_name, _select_state_dict(checkpoint, source_name), metadata, overrides)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Copy or download it again.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a JSON object. Give the config.json that was saved with the model.")
    return config


def _load_checkpoint(path: Path, source_name: str) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many types on damaged input.
        holds_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        if holds_code or _is_torchscript_archive(path):
            raise UserError(
                f"{source_name} holds Python objects or code, which are never executed here. Where you trust "
                "it, load it and save only the weights: torch.save(model.state_dict(), 'weights.pth'). "
                "If it is not a timm model, export it to ONNX."
            ) from error
        cause = get_first_line(error) if isinstance(error, SafetensorError | OSError) else "It is damaged."
        raise UserError(f"Cannot read {source_name} as a checkpoint. {cause} Copy it again.") from error
    return checkpoint if isinstance(checkpoint, dict) else {}


def _is_torchscript_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _select_state_dict(checkpoint: Mapping[str, Any], source_name: str) -> dict[str, torch.Tensor]:
    key = next((key for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), dict)), None)
    state_dict = checkpoint[key] if key else checkpoint
    if not state_dict or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in state_dict.items()
    ):
        raise UserError(f"{source_name} holds no state dict. Give a file of a timm model's `state_dict()`.")
    if key and "ema" in key:
        logger.info(f"Using the averaged weights of {source_name}, `{key}`, as timm does.")
    cleaned_state_dict: dict[str, torch.Tensor] = clean_state_dict(dict(state_dict))
    # Lightning modules and other wrappers hold the timm model in one attribute.
    prefixes = {name.partition(".")[0] for name in cleaned_state_dict}
    if len(prefixes) == 1:
        return {name.partition(".")[2]: tensor for name, tensor in cleaned_state_dict.items()}
    return cleaned_state_dict


def _parse_training_arguments(arguments: Mapping[str, Any]) -> _TimmMetadata:
    model_arguments = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    if isinstance(arguments.get("model_kwargs"), dict):
        model_arguments |= arguments["model_kwargs"]
    return _TimmMetadata(
        architecture=str(arguments["model"]), model_arguments=model_arguments, data_arguments=dict(arguments)
    )


def _parse_hub_config(config_path: Path, config: Mapping[str, Any], source_name: str) -> _TimmMetadata:
    # Before timm 0.8, the keys of `pretrained_cfg` were at the top level.
    pretrained_config = config.get("pretrained_cfg", config)
    model_arguments = config.get("model_args") or {}
    if not (isinstance(pretrained_config, dict) and isinstance(model_arguments, dict)):
        raise UserError(f"{config_path} is not timm's. Give the config.json that was saved with the model.")
    class_count = config.get("num_classes", pretrained_config.get("num_classes"))
    if class_count == 0:
        reject_backbone(source_name)
    architecture = str(config["architecture"])
    tagged_name = f"{architecture}.{pretrained_config.get('tag')}"
    labels = config.get("label_names") or pretrained_config.get("label_names") or config.get("labels")
    if isinstance(labels, dict):
        labels = order_label_mapping(config_path, labels)
    is_published = tagged_name in timm.list_pretrained(tagged_name)
    if not isinstance(labels, list):
        labels = _list_imagenet_labels(tagged_name, class_count) if is_published else None
    return _TimmMetadata(
        architecture=tagged_name if is_published else architecture,
        model_arguments=model_arguments,
        data_arguments=dict(pretrained_config),
        labels=[str(label) for label in labels] if labels else None,
        license=pretrained_config.get("license"),
    )


def _list_imagenet_labels(tagged_name: str, class_count: object) -> list[str] | None:
    """Return ImageNet's names if the model has as many classes as timm's weights of that name."""
    published_class_count = timm.get_pretrained_cfg(tagged_name).num_classes
    subset = infer_imagenet_subset({"num_classes": published_class_count})
    if class_count != published_class_count or subset is None:
        return None
    return list(ImageNetInfo(subset).label_descriptions())


def _build_foreign_model(
    name: str, state_dict: dict[str, torch.Tensor], metadata: _TimmMetadata, overrides: SourceOverrides
) -> ForeignModel:
    if overrides.output_kind not in (None, "logits", "sigmoid_logits"):
        raise UserError(f"{name} is a timm model, which outputs logits. Remove --outputs.")
    architecture = _validate_architecture(overrides.architecture or metadata.architecture, name)
    metadata = replace(metadata, architecture=architecture)
    timm_config = timm.get_pretrained_cfg(architecture).to_dict()
    head_names = timm_config["classifier"]
    head_name = head_names if isinstance(head_names, str) else head_names[0]
    stem_names = timm_config["first_conv"]
    stem_weight = state_dict.get(f"{stem_names if isinstance(stem_names, str) else stem_names[0]}.weight")
    if stem_weight is not None and not any(key.startswith(head_name) for key in state_dict):
        reject_backbone(name)
    is_grey = stem_weight is not None and stem_weight.ndim == 4 and stem_weight.shape[1] == 1

    input_spec = _resolve_input_spec(name, timm_config, metadata, overrides, is_grey=is_grey)
    labels = overrides.labels or number_duplicate_labels(overrides.select_labels(metadata.labels, name))
    model_arguments = {
        key: value
        for key, value in metadata.model_arguments.items()
        if value is not None and key not in _IGNORED_MODEL_ARGUMENTS | _FACTORY_ARGUMENTS
    }
    transform = input_spec.create_transform(name)
    is_trainable = (
        not model_arguments
        and input_spec.channel_order == "rgb"
        and transform.has_uint8_output
        and overrides.output_kind != "sigmoid_logits"
        and (transform.width_px == transform.height_px or not timm_config["fixed_input_size"])
    )
    weights: TimmWeights | OnnxWeights = TimmWeights(architecture, state_dict)
    if not is_trainable:
        from taxastream.exchange.torch_export import OUTPUT_NAME, convert_to_onnx

        input_shape = [1, 1 if is_grey else 3, transform.height_px, transform.width_px]
        if timm_config["fixed_input_size"]:
            model_arguments["img_size"] = tuple(input_shape[2:])
        head_weight = state_dict.get(f"{head_name}.weight")
        model_arguments["num_classes"] = len(labels if head_weight is None else head_weight)
        model_arguments["in_chans"] = input_shape[1]
        network = _create_network(name, architecture, model_arguments, state_dict)
        graph = convert_to_onnx(network, input_shape, name)
        weights = OnnxWeights(graph, overrides.output_kind or "logits", OUTPUT_NAME)
    return ForeignModel(
        name=name, weights=weights, labels=labels, input_spec=input_spec, license=metadata.license
    )


def _validate_architecture(architecture: str | None, source_name: str) -> str:
    if not architecture:
        raise UserError(
            f"{source_name} does not name its architecture. "
            "Pass timm's name for it, such as --architecture resnet50."
        )
    model_name, tag = split_model_name_tag(architecture)
    if not timm.is_model(model_name) or (tag and architecture not in timm.list_pretrained(architecture)):
        raise UserError(
            f"timm has no model named {architecture!r}. "
            f"Pass the architecture of {source_name} as --architecture, from `timm.list_models()`."
        )
    return architecture


def _create_network(
    source_name: str, architecture: str, arguments: dict[str, Any], state_dict: dict[str, torch.Tensor]
) -> torch.nn.Module:
    try:
        network: torch.nn.Module = timm.create_model(architecture, pretrained=False, **arguments)
        network.load_state_dict(state_dict)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"{source_name} does not fit timm's {architecture} with {arguments}: "
            f"{get_last_line(error)[:_MAX_ERROR_LENGTH]} "
            "Give the architecture and the input size that it was trained with."
        ) from error
    return network


def _resolve_input_spec(
    source_name: str,
    timm_config: dict[str, Any],
    metadata: _TimmMetadata,
    overrides: SourceOverrides,
    *,
    is_grey: bool,
) -> InputSpec:
    """Describe timm's evaluation transform, amended by the user's keys."""
    user_spec = overrides.input_spec or InputSpec()
    if metadata.data_arguments is None and not overrides.input_spec:
        logger.warning(
            f"{source_name} does not say how its images were prepared, so timm's defaults for "
            f"{metadata.architecture} apply. If it was trained otherwise, import it with --preprocessing."
        )
    try:
        data_config = resolve_data_config(metadata.data_arguments or {}, timm_config)
        _, height_px, width_px = data_config["input_size"]
        width_px, height_px = expand_size(user_spec.input_size or (width_px, height_px))
        resize_size = tuple(math.floor(side / data_config["crop_pct"]) for side in (width_px, height_px))
        is_squashed = data_config["crop_mode"] == "squash"
        # timm's other transforms pad with the mean, or resize by a rule that `InputTransform` lacks.
        is_supported = is_squashed or (data_config["crop_mode"] == "center" and width_px == height_px)
        if not is_supported and not user_spec.method:
            raise UserError(
                f"timm's crop_mode {data_config['crop_mode']!r} at {width_px} x {height_px} px, which "
                f"{source_name} uses, is not supported. Pass --preprocessing with a method ({DOCS_PAGE})."
            )
        mean, std = (tuple(data_config[key]) for key in ("mean", "std"))
        if is_grey and len(set(mean)) > 1 and not (user_spec.normalization or user_spec.std):
            raise UserError(
                f"{source_name} takes one channel, but its mean is for three. "
                "Pass --preprocessing with the mean and std that it was trained with."
            )
        timm_spec = InputSpec(
            method="resize_crop",
            input_size=(width_px, height_px),
            resize_size=resize_size if is_squashed else min(resize_size),
            interpolation=data_config["interpolation"],
            mean=mean[0] if len(mean) == 1 else mean,
            std=std[0] if len(std) == 1 else std,
            channel_order="grey" if is_grey else "rgb",
        )
    except (ValueError, TypeError, AssertionError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise UserError(
            f"{source_name} states a preprocessing that is not supported: {cause}. "
            "Save only its state dict, and import that with --architecture and --preprocessing."
        ) from error
    return timm_spec.apply_overrides(overrides.input_spec).model_copy(update={"layout": "nchw"})
