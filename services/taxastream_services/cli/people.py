"""The `people` commands, which list the images that may show people and clear those that do not."""

from pathlib import Path
from typing import Annotated

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream_services.cli.options import FormatOption, OutputFormat, WorkspaceOption, open_workspace
from taxastream_services.cli.output import print_rows
from taxastream_services.cli.selection_options import add_selection_options

app = typer.Typer(
    no_args_is_help=True,
    description="List the images that exports and alerts withhold, and clear those that show no person.",
)


@app.command("list")
@add_selection_options("by", "rank", "per", "since", "until", "as_of", "taxonomy", "measure", "event_gap_min")
def print_nonpublic_images(
    context: typer.Context,
    selection: Selection,
    export_path: Annotated[
        Path | None,
        typer.Option(
            "--export",
            metavar="PATH",
            description="Only the images whose files this earlier export contains.",
        ),
    ] = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the images that are not public, each with the reason as its status."""
    from taxastream.exports.nonpublic_images import list_nonpublic_images

    workspace = open_workspace(context, workspace_path)
    print_rows(list_nonpublic_images(workspace, selection.deployments, export_path), output_format)


@app.command("clear")
def record_person_clearances(
    context: typer.Context,
    image_ids: Annotated[
        list[str], typer.Argument(metavar="IMAGE_ID...", description="As `people list` shows them.")
    ],
    reviewer: Annotated[
        str, typer.Option("--by", metavar="NAME", description="The person who viewed the images.")
    ],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Record that a reviewer has viewed these images and found no person, which makes them public."""
    from taxastream.analytics.person_filter import PersonFilter

    cleared_count = PersonFilter(open_workspace(context, workspace_path)).clear_images(image_ids, reviewer)
    logger.info(f"Images cleared: {cleared_count:,}. New evidence of a person withholds an image again.")
