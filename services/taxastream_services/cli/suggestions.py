"""The command `labels suggest`."""

from typing import Annotated

import typer

from taxastream.core.logging import logger
from taxastream_services.cli.options import (
    FormatOption,
    ImageDirectoryOption,
    OptionalDeploymentOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows


def print_suggested_images(
    context: typer.Context,
    image_count: Annotated[
        int, typer.Option("--images", ge=1, le=5000, description="The number of images to suggest.")
    ] = 100,
    deployment: OptionalDeploymentOption = None,
    model_name: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="NAME", description="Needed if the images are of several model names."
        ),
    ] = None,
    image_directory: ImageDirectoryOption = None,
    output_format: FormatOption = OutputFormat.CSV,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print the unlabelled images whose labels would teach most, as a sheet for `labels import`."""
    import pyarrow as pa

    from taxastream.embeddings.regions import resolve_model_name
    from taxastream.review.audits import check_no_other_sheet_images, write_audit_images
    from taxastream.review.suggestions import read_suggestion_sheet, suggest_images

    workspace = open_workspace(context, workspace_path)
    deployments = [deployment] if deployment else []
    model_name = model_name or resolve_model_name(workspace, deployments)
    image_ids = suggest_images(workspace, image_count, model_name=model_name, deployments=deployments)
    if len(image_ids) < image_count:
        logger.info(f"Only {len(image_ids):,} images have no label and are in no audit.")
    if image_directory:
        check_no_other_sheet_images(image_ids, image_directory)
        write_audit_images(workspace, image_ids, image_directory)
    sheet = read_suggestion_sheet(workspace, image_ids)
    if output_format is OutputFormat.CSV:
        sheet = sheet.append_column("label", pa.nulls(len(sheet), pa.string()))
    print_rows(sheet, output_format)
