"""Validates and formats the names of models and deployments."""

import re
import unicodedata

DEFAULT_MODEL_NAME = "default"
_MAX_DEPLOYMENT_NAME_LENGTH = 200
# `str.isprintable` rejects these, but Japanese, Persian, Indic and French names are spelled with them.
_SPACES_AND_JOINERS = re.compile("[\u2000-\u200a\u200c-\u200f\u202f\u205f\u3000]")


def validate_model_name(name: str) -> str:
    """Return `name`, or raise ValueError."""
    # The name is a directory name, also on case-insensitive file systems.
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise ValueError("a model name is 1 to 64 lower-case letters, digits, - or _")
    return name


def validate_deployment_name(name: str) -> str:
    """Return `name` in Unicode NFC without surrounding whitespace, or raise ValueError."""
    name = unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip()
    visible_characters = _SPACES_AND_JOINERS.sub("", name)
    is_printable = bool(visible_characters) and visible_characters.isprintable()
    if not is_printable or len(name) > _MAX_DEPLOYMENT_NAME_LENGTH:
        raise ValueError(f"a deployment's name is 1 to {_MAX_DEPLOYMENT_NAME_LENGTH} printable characters")
    return name


def format_model_option(model_name: str) -> str:
    """Return the `--model` suffix of a suggested command, which is empty for the default model."""
    return "" if model_name == DEFAULT_MODEL_NAME else f" --model {model_name}"
