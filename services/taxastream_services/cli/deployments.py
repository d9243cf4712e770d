"""The `load` command, and the `deployments` commands that declare and correct deployments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream_services.cli.options import (
    DeploymentNameArgument,
    FormatOption,
    ModelNameOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
    parse_assignments,
    parse_time_option,
)
from taxastream_services.cli.output import print_nonempty_columns, print_rows
from taxastream_services.supervision import supervise_command

if TYPE_CHECKING:
    from taxastream.pipeline.card_loading import CardPreview

app = typer.Typer(
    description="Declare and correct deployments: where and when an instrument ran.", no_args_is_help=True
)
SheetArgument = Annotated[Path, typer.Argument(description="A CSV file with one row per deployment.")]
DayFirstOption = Annotated[
    bool | None,
    typer.Option(
        "--day-first/--month-first", description="How to read 03/04/2024, if the sheet's dates are ambiguous."
    ),
]


def load_cards(
    context: typer.Context,
    sheet: SheetArgument,
    cards_directory: Annotated[
        Path | None,
        typer.Option(
            "--cards",
            metavar="DIR",
            description="Contains one directory per deployment. Default: the sheet's directory.",
        ),
    ] = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", description="Report what would be loaded, and store nothing.")
    ] = False,
    should_allow_copies: Annotated[
        bool,
        typer.Option("--allow-copies", description="Load images that another deployment or card has too."),
    ] = False,
    is_day_first: DayFirstOption = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Declare the deployments of a sheet, and classify each one's memory card."""
    is_isolated = supervise_command()
    from taxastream.pipeline.card_loading import CardLoader

    workspace = open_workspace(context, workspace_path)
    loader = CardLoader(workspace, sheet, cards_directory, is_day_first=is_day_first)
    if is_dry_run:
        _print_card_previews(loader.preview_cards(), output_format)
    else:
        metrics = loader.load_cards(
            model_name, should_allow_copies=should_allow_copies, is_isolated=is_isolated
        )
        print(f"{metrics}.")
    loader.raise_read_errors()


@app.command("import")
def import_sheet(
    context: typer.Context,
    sheet: SheetArgument,
    is_day_first: DayFirstOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Declare or correct the deployments of a sheet, and recompute their images' capture times."""
    from taxastream.pipeline.deployment_edits import import_deployment_sheet

    result = import_deployment_sheet(
        open_workspace(context, workspace_path), sheet, is_day_first=is_day_first
    )
    retimed_message = _format_retimed_count(result.retimed_image_count)
    logger.info(f"Declared {result.deployment_count:,} deployments. {retimed_message}")


@app.command("set")
def set_fields(
    context: typer.Context,
    name: DeploymentNameArgument,
    fields: Annotated[
        list[str], typer.Argument(metavar="FIELD=VALUE...", description="Such as utc_offset=+01:00.")
    ],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Declare or correct one deployment. FIELD= restores the field's default."""
    from taxastream.catalog.deployment_fields import EDITABLE_DEPLOYMENT_FIELDS
    from taxastream.pipeline.deployment_edits import set_deployment_fields

    field_texts = parse_assignments(fields, EDITABLE_DEPLOYMENT_FIELDS)
    retimed_count = set_deployment_fields(open_workspace(context, workspace_path), name, field_texts)
    logger.info(f"Declared {name}. {_format_retimed_count(retimed_count)}")


@app.command("outage")
def declare_outage(
    context: typer.Context,
    name: DeploymentNameArgument,
    start: Annotated[str, typer.Argument(description="The first local day or time without data.")],
    end: Annotated[
        str, typer.Argument(description="The last day without data, or the time at which recording resumed.")
    ],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Add a period in which the instrument was not working. Neither its effort nor its images count."""
    from taxastream.pipeline.deployment_edits import add_outage

    add_outage(open_workspace(context, workspace_path), name, start, end)


@app.command("fix-clock")
def fix_clock(
    context: typer.Context,
    name: DeploymentNameArgument,
    shown_text: Annotated[
        str, typer.Option("--shown", metavar="TIME", description="What the clock showed at some moment.")
    ],
    true_text: Annotated[
        str, typer.Option("--true", metavar="TIME", description="The true local time at that moment.")
    ],
    since_text: Annotated[
        str | None, typer.Option("--since", metavar="TIME", description="The first clock reading to correct.")
    ] = None,
    until_text: Annotated[
        str | None, typer.Option("--until", metavar="TIME", description="The last clock reading to correct.")
    ] = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Correct a wrong clock, for stored and for future images."""
    from taxastream.pipeline.deployment_edits import correct_clock

    shown_time = parse_time_option("--shown", shown_text)
    true_time = parse_time_option("--true", true_text)
    assert shown_time
    assert true_time
    first_reading = parse_time_option("--since", since_text)
    last_reading = parse_time_option("--until", until_text, is_range_end=True)
    workspace = open_workspace(context, workspace_path)
    retimed_count = correct_clock(workspace, name, shown_time, true_time, first_reading, last_reading)
    logger.info(_format_retimed_count(retimed_count))


@app.command("rename")
def rename_or_join_deployment(
    context: typer.Context,
    old: DeploymentNameArgument,
    new: DeploymentNameArgument,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Rename a deployment, or join it to another. People's labels are kept, and no image counts twice."""
    from taxastream.pipeline.deployment_rename import rename_deployment

    merged_count = rename_deployment(open_workspace(context, workspace_path), old, new)
    message = f"Renamed {old} to {new}."
    if merged_count:
        message += f" {merged_count:,} images were in both, and are kept once."
    logger.info(message)


@app.command("list")
def print_deployments(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the deployments that are declared, or that have images or samples."""
    from taxastream.pipeline.deployment_edits import list_deployments

    print_nonempty_columns(list_deployments(open_workspace(context, workspace_path)), output_format)


@app.command("copies")
def print_shared_images(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the deployments that hold the same images."""
    from taxastream.analytics.listings import list_shared_images

    print_rows(list_shared_images(open_workspace(context, workspace_path)), output_format)


@app.command("duplicates")
def list_or_merge_duplicates(
    context: typer.Context,
    should_merge: Annotated[
        bool,
        typer.Option("--merge", description="Keep each exposure once, with the labels of all its copies."),
    ] = False,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the images that repeat another stored image of the same exposure."""
    from taxastream.pipeline.stored_duplicates import find_stored_duplicates, merge_duplicates

    workspace = open_workspace(context, workspace_path)
    duplicates = find_stored_duplicates(workspace)
    print_rows(duplicates.drop_columns("content_hash"), output_format)
    if should_merge:
        merge_duplicates(workspace, duplicates)
        logger.info(f"Merged {len(duplicates):,} duplicates. `past_predictions` keeps their rows.")


def _format_retimed_count(image_count: int) -> str:
    return f"Recomputed `captured_at` for {image_count:,} images."


def _print_card_previews(previews: Sequence[CardPreview], output_format: OutputFormat) -> None:
    import pyarrow as pa

    rows = [
        {
            "deployment": preview.card.deployment.name,
            "folder": str(preview.card.directory),
            "images": preview.image_count,
            "new": preview.new_count,
            "first": preview.first_local_time,
            "last": preview.last_local_time,
            "no_time": preview.untimed_count,
            "outside_dates": preview.outside_dates_count,
            "copies": preview.copy_counts.total(),
            "copies_of": ", ".join(sorted(preview.copy_counts)) or None,
            "retimed": preview.retimed_count,
        }
        for preview in previews
    ]
    print_rows(pa.Table.from_pylist(rows), output_format)
