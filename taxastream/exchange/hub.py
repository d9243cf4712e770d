"""Downloads a model from the Hugging Face hub, and reads a directory in the hub's layout."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import timm

from taxastream.core.logging import logger
from taxastream.core.text_files import read_text
from taxastream.errors import UserError, get_first_line
from taxastream.exchange.foreign_model import ForeignModel, SourceOverrides, reject_backbone, reject_detector
from taxastream.exchange.timm_checkpoint import is_timm_config, read_config, read_timm_directory

_HUB_PREFIX = re.compile(r"^(hf[-_]hub:|hf://|https://huggingface\.co/)")
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MODEL_CARD_LICENSE = re.compile(r"^license(_name)?:\s*(- )?['\"]?(?P<name>[\w.+ -]+)", re.MULTILINE)


def read_hub_model(name: str, overrides: SourceOverrides) -> ForeignModel:
    """Download `name`: a timm model, or `OWNER/MODEL` with an optional `@REVISION`."""
    repository_id, _, revision = _find_repository_id(name).partition("@")
    logger.info(f"Downloading {repository_id} from the Hugging Face hub.")
    try:
        config_path = Path(
            huggingface_hub.hf_hub_download(repository_id, "config.json", revision=revision or None)
        )
        config = read_config(config_path)
        _check_is_classifier(config, repository_id)
        directory = config_path.parent
        # The directory is named by the commit, so all files come from one state of the repository.
        commit = directory.name
        _download_if_present(repository_id, "README.md", commit)
        if not is_timm_config(config):
            _download_if_present(repository_id, "preprocessor_config.json", commit)
        if not _download_if_present(repository_id, "model.safetensors", commit) and is_timm_config(config):
            _download_if_present(repository_id, "pytorch_model.bin", commit)
    except UserError:
        raise
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        raise UserError(
            f"{name} is no file or directory here, and {repository_id} cannot be downloaded from the Hugging "
            f"Face hub: {get_first_line(error)} Check the name and the connection. For a private model, "
            "set HF_TOKEN."
        ) from error
    return read_hub_directory(directory, repository_id, overrides)


def read_hub_directory(directory: Path, source_name: str, overrides: SourceOverrides) -> ForeignModel:
    config = read_config(directory / "config.json")
    _check_is_classifier(config, source_name)
    if is_timm_config(config):
        model = read_timm_directory(directory, source_name, overrides)
    else:
        from taxastream.exchange.transformers_model import read_transformers_model

        model = read_transformers_model(directory, source_name, overrides)
    return replace(model, license=_read_model_card_license(directory) or model.license)


def _find_repository_id(name: str) -> str:
    unprefixed_name = _HUB_PREFIX.sub("", name).rstrip("/")
    if _REPOSITORY_ID.fullmatch(unprefixed_name.partition("@")[0]):
        return unprefixed_name
    try:
        timm_config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(
            f"{name} is not a file, a directory, a timm model or a Hugging Face name such as "
            "microsoft/resnet-50. Check its spelling."
        ) from error
    if not timm_config.num_classes:
        reject_backbone(name)
    if not timm_config.hf_hub_id:
        raise UserError(
            f"timm has no weights for {name} on the hub. Choose a name from `timm.list_pretrained()`."
        )
    return str(timm_config.hf_hub_id)


def _download_if_present(repository_id: str, file_name: str, commit: str) -> bool:
    try:
        huggingface_hub.hf_hub_download(repository_id, file_name, revision=commit)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return False
    return True


def _check_is_classifier(config: Mapping[str, Any], source_name: str) -> None:
    """Refuse other kinds of model by their configuration, before their weights are downloaded."""
    if is_timm_config(config):
        if config.get("num_classes") == 0:
            reject_backbone(source_name)
        return
    class_names = " ".join(map(str, config.get("architectures") or []))
    if "ForObjectDetection" in class_names:
        reject_detector(source_name, class_names)
    if class_names.endswith(("Model", "Backbone")) and ("image_size" in config or "num_channels" in config):
        reject_backbone(source_name)
    if "ForImageClassification" not in class_names:
        raise UserError(
            f"{source_name} is not an image classifier of timm or transformers: its config.json names "
            f"{class_names or 'no architecture'}. Give an image classifier, or export it to ONNX."
        )


def _read_model_card_license(directory: Path) -> str | None:
    card_path = directory / "README.md"
    card_sections = read_text(card_path).split("---", 2) if card_path.is_file() else []
    has_front_matter = len(card_sections) == 3 and not card_sections[0].strip()
    # `license_name` follows `license: other`.
    names = (
        [match["name"] for match in _MODEL_CARD_LICENSE.finditer(card_sections[1])]
        if has_front_matter
        else []
    )
    return names[-1].strip() if names else None
