"""The command groups `labels` and `audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream_services.cli.ecology import open_survey
from taxastream_services.cli.options import (
    FormatOption,
    ImageDirectoryOption,
    OptionalDeploymentOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_nonempty_columns, print_rows
from taxastream_services.cli.selection_options import add_selection_options

if TYPE_CHECKING:
    from taxastream.core.workspace import Workspace

labels_app = typer.Typer(description="Store people's labels.", no_args_is_help=True)
audit_app = typer.Typer(
    description="Correct abundance from a random sample that people label.", no_args_is_help=True
)


@labels_app.command("import")
def import_label_file(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            description="A CSV of image_id or path, and label; a Camtrap DP package; or an export of "
            "EcoTaxa, Timelapse, camtrapR or Wildlife Insights."
        ),
    ],
    default_author: Annotated[
        str | None,
        typer.Option(
            "--by", metavar="NAME", description="The author of the labels for which FILE names none."
        ),
    ] = None,
    deployment: OptionalDeploymentOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Store labels for stored images. They override the model's, and answer any audit."""
    from taxastream.review.label_import import import_labels

    result = import_labels(open_workspace(context, workspace_path), file, deployment, default_author)
    print(f"{result.changed_count:,} labelled, {result.image_count - result.changed_count:,} already stored.")


@audit_app.command("draw")
@add_selection_options("rank", "per", "as_of", "taxonomy", "measure", "event_gap_min", by="month")
def draw_audit_sample(
    context: typer.Context,
    selection: Selection,
    image_count: Annotated[int, typer.Option("--images", description="The number of images to draw.")] = 500,
    image_directory: ImageDirectoryOption = None,
    seed: Annotated[int | None, typer.Option(ge=0, description="Makes the draw reproducible.")] = None,
    output_format: FormatOption = OutputFormat.CSV,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Draw images at random, and print a sheet to fill in and pass to `labels import`."""
    from taxastream.review.audits import draw_audit

    workspace = open_workspace(context, workspace_path)
    draw_name = draw_audit(workspace, selection, image_count, seed)
    _print_audit_sheet(workspace, draw_name, image_directory, output_format)


@audit_app.command("waiting")
def print_pending_audit_sheet(
    context: typer.Context,
    image_directory: ImageDirectoryOption = None,
    output_format: FormatOption = OutputFormat.CSV,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print the sheet of the drawn images that have no label yet."""
    _print_audit_sheet(open_workspace(context, workspace_path), None, image_directory, output_format)


@audit_app.command("needed")
@add_selection_options("measure", "event_gap_min", by="month")
def print_required_audit_sizes(
    context: typer.Context,
    selection: Selection,
    precision: Annotated[
        float, typer.Option(description="The interval's half-width, as a fraction of the count.")
    ] = 0.2,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Estimate how many more audited images each taxon and period needs to reach a precision."""
    survey = open_survey(context, workspace_path)
    print_nonempty_columns(survey.audits_needed(precision, selection), output_format)


def _print_audit_sheet(
    workspace: Workspace, draw_name: str | None, image_directory: Path | None, output_format: OutputFormat
) -> None:
    """Print the pending images of `draw_name`, or of all draws if it is None."""
    from taxastream.review.audits import read_pending_audit_sheet, write_audit_images

    sheet = read_pending_audit_sheet(workspace, draw_name)
    if image_directory:
        write_audit_images(workspace, sheet["image_id"].to_pylist(), image_directory)
    logger.info(f"{len(sheet):,} images need a label. Work from the top, and skip none.")
    print_rows(sheet, output_format)
