"""The command `predict`, which classifies images and stores nothing."""

from pathlib import Path
from typing import Annotated

import typer

from taxastream.core.names import DEFAULT_MODEL_NAME, validate_model_name
from taxastream.errors import UserError
from taxastream_services.cli.options import (
    FormatOption,
    OutputFormat,
    PathsArgument,
    VersionOption,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows


def predict_images(
    context: typer.Context,
    paths: PathsArgument,
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_FILE", description="A model of the workspace, or a file from `models export`."
        ),
    ] = DEFAULT_MODEL_NAME,
    version: VersionOption = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print each image's label, confidence and agreement. Nothing is stored."""
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no file or directory at {path}. Check the path.")

    from taxastream.predictor import load_model

    if Path(model).is_file():
        predictor = load_model(model, version=version)
    else:
        predictor = load_model(
            open_workspace(context, workspace_path), _parse_model_name(model), version=version
        )
    predictions = predictor.predict(paths)
    print_rows(predictions, output_format)
    if len(predictions) and predictions["label"].null_count == len(predictions):
        raise UserError("None of the images can be read. Give JPEG, PNG, TIFF or BMP files.")


def _parse_model_name(text: str) -> str:
    try:
        return validate_model_name(text)
    except ValueError as error:
        raise UserError(
            f"--model {text!r} is neither a file nor a model's name: {error}. Check the path."
        ) from error
