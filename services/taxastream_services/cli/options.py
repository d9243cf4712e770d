"""Options and arguments that several commands share."""

import os
from collections.abc import Callable, Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.names import validate_deployment_name, validate_model_name
from taxastream.errors import UserError

if TYPE_CHECKING:
    from taxastream.core.workspace import Workspace

_DEFAULT_WORKSPACE_DIRECTORY = "taxastream-data"


class OutputFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def _create_validation_callback(validate: Callable[[str], str]) -> Callable[[str | None], str | None]:
    """Adapt a validator that raises ValueError to a Typer callback that raises `UserError`."""

    def validate_option_value(value: str | None) -> str | None:
        try:
            return None if value is None else validate(value)
        except ValueError as error:
            raise UserError(f"{value!r} is not valid: {error}.") from error

    return validate_option_value


_validate_deployment_option = _create_validation_callback(validate_deployment_name)
_MODEL_NAME_OPTION = typer.Option(
    "--model",
    metavar="NAME",
    callback=_create_validation_callback(validate_model_name),
    description="The model's name. A deployment's `model` field takes precedence.",
)

WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        "--workspace",
        description="The directory with the settings, models and tables. "
        f"Default: $TAXASTREAM_WORKSPACE, or ./{_DEFAULT_WORKSPACE_DIRECTORY}.",
    ),
]
ImageDirectoryOption = Annotated[
    Path | None,
    typer.Option("--pictures", metavar="DIR", description="Also write the images to this directory."),
]
FormatOption = Annotated[
    OutputFormat, typer.Option("--format", case_sensitive=False, description="The output format.")
]
ModelNameOption = Annotated[str, _MODEL_NAME_OPTION]
OptionalModelNameOption = Annotated[str | None, _MODEL_NAME_OPTION]
VersionOption = Annotated[
    str | None, typer.Option(description="Use this model version instead of the current one.")
]
DeploymentNameArgument = Annotated[
    str, typer.Argument(callback=_validate_deployment_option, description="The deployment's name.")
]
OptionalDeploymentOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_validate_deployment_option,
        description="The deployment: one instrument at one location for a period of time.",
    ),
]
TaxonomyOption = Annotated[
    Path | None, typer.Option(metavar="FILE", description="A table of each label's lineage.")
]
DATA_DESCRIPTION = "Class directories, a CSV of path and label, EcoTaxa, COCO Camera Traps or Camtrap DP."
DataArgument = Annotated[Path, typer.Argument(description=DATA_DESCRIPTION)]
PathsArgument = Annotated[
    list[Path], typer.Argument(description="Images or an instrument's files, or directories or zips of them.")
]


def validate_minutes(minutes: float | None) -> float | None:
    if minutes is not None and not 0 < minutes < 1e7:
        raise UserError(f"--minutes {minutes:g} is out of range. Pass a number above 0 and below 10,000,000.")
    return minutes


def parse_time_option(option_name: str, text: str | None, *, is_range_end: bool = False) -> datetime | None:
    """Parse a date or time. With `is_range_end`, a date without a time means the end of that day."""
    if text is None:
        return None
    from taxastream.parsing.dates import parse_datetime

    try:
        return parse_datetime(text, is_end=is_range_end)
    except ValueError as error:
        raise UserError(f"{option_name}: {error}.") from error


def parse_assignments(assignments: Sequence[str], allowed_fields: Sequence[str]) -> dict[str, str]:
    """Parse FIELD=VALUE arguments into the text of each field."""
    field_texts = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        field = name.strip().lower().replace("-", "_")
        if not separator or field not in allowed_fields:
            raise UserError(
                f"Cannot set {name!r}. Write FIELD=VALUE, with one of: {', '.join(allowed_fields)}."
            )
        field_texts[field] = value.strip()
    return field_texts


def get_workspace_option(context: typer.Context, command_value: Path | None) -> Path | None:
    """Return `--workspace` as passed after the command's name (`command_value`), or else before it."""
    return command_value or context.find_root().obj


def open_workspace(context: typer.Context, command_value: Path | None) -> Workspace:
    """Open the workspace that `--workspace` or the environment names, or else the default one."""
    from taxastream.core.workspace import Workspace

    default_root = Path(os.environ.get("TAXASTREAM_WORKSPACE") or _DEFAULT_WORKSPACE_DIRECTORY)
    return Workspace.open(get_workspace_option(context, command_value) or default_root)
