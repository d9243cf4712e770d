"""Reads a user's TOML file into a validated pydantic model."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from taxastream.core.text_files import read_text
from taxastream.errors import UserError, check_format_version, format_validation_error

_USER_INPUT_CONTEXT = "user input"


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, so that a typo cannot silently select a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_user_string(cls, value: object, info: ValidationInfo) -> object:
        """Accept a keyword in any letter case, and a path with Windows separators."""
        if info.context != _USER_INPUT_CONTEXT or not isinstance(value, str):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        alternatives = list(_flatten_annotation(annotation))
        if Path in alternatives:
            return _normalize_path_separators(value)
        for keyword in alternatives:
            if isinstance(keyword, str) and keyword.lower() == value.lower():
                return keyword
        return value


def read_toml[Model: StrictModel](path: Path, model_type: type[Model], docs_page: str) -> Model:
    """Read and validate `path`. Error messages refer the user to `docs_page`."""
    try:
        document = tomllib.loads(read_text(path))
        format_field = model_type.model_fields.get("format")
        if format_field and isinstance(document.get("format"), int):
            check_format_version(path, document["format"], format_field.default)
        return model_type.model_validate(document, context=_USER_INPUT_CONTEXT)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. "
            "Write decimals with a point, text in straight quotes, and paths with /."
        ) from error
    except ValidationError as error:
        raise UserError(
            f"{path}: {format_validation_error(error)}. See {docs_page} for what is allowed."
        ) from error


def _flatten_annotation(annotation: Any) -> Iterator[object]:
    """Yield the annotation, the member types of its unions, and the values of its literals."""
    yield annotation
    for argument in get_args(annotation):
        yield from _flatten_annotation(argument)


def _normalize_path_separators(path_text: str) -> str:
    if any(character < " " for character in path_text):
        raise ValueError("between double quotes, \\t and \\n are escape sequences; write the path with /")
    return path_text.replace("\\", "/")
