"""Commands that list, exclude and correct samples."""

from typing import Annotated

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream_services.cli.options import (
    FormatOption,
    OptionalDeploymentOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
    parse_assignments,
)
from taxastream_services.cli.output import print_nonempty_columns
from taxastream_services.cli.selection_options import add_selection_options

app = typer.Typer(
    description="List, exclude and correct bins, net fractions and other samples.", no_args_is_help=True
)


@app.command("list")
@add_selection_options("by", "rank", "per", "taxonomy", "measure", "event_gap_min")
def print_samples(
    context: typer.Context,
    selection: Selection,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the samples, with the reason for each exclusion and a warning for each ignored value."""
    from taxastream.analytics.listings import list_samples

    print_nonempty_columns(list_samples(open_workspace(context, workspace_path), selection), output_format)


@app.command("exclude")
def exclude_samples(
    context: typer.Context,
    samples: Annotated[list[str], typer.Argument(description="Ids of samples, or of whole hauls.")],
    reason: Annotated[str, typer.Option(description="The reason to store with each sample.")] = "by a person",
    should_undo: Annotated[bool, typer.Option("--undo", description="Include the samples again.")] = False,
    deployment: OptionalDeploymentOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Exclude samples from counts and effort. Their images and labels stay stored."""
    from taxastream.catalog.samples import edit_samples
    from taxastream.storage.repository_set import RepositorySet

    repositories = RepositorySet(open_workspace(context, workspace_path).tables)
    sample_count = edit_samples(
        repositories, samples, deployment, {"excluded": None if should_undo else reason}
    )
    state = "no longer excluded" if should_undo else "excluded"
    logger.info(f"{sample_count:,} samples are {state}.")


@app.command("set")
def set_sample_fields(
    context: typer.Context,
    sample: Annotated[str, typer.Argument(description="The id of a sample, or of a whole haul.")],
    fields: Annotated[
        list[str], typer.Argument(metavar="FIELD=VALUE...", description="Such as volume_ml=4.2.")
    ],
    deployment: OptionalDeploymentOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Set values that a sample's files lack or get wrong. FIELD= clears a field, such as a flag."""
    from taxastream.catalog.samples import EDITABLE_SAMPLE_FIELDS, edit_samples, parse_sample_fields
    from taxastream.storage.repository_set import RepositorySet

    values = parse_sample_fields(parse_assignments(fields, EDITABLE_SAMPLE_FIELDS))
    repositories = RepositorySet(open_workspace(context, workspace_path).tables)
    sample_count = edit_samples(repositories, [sample], deployment, values)
    logger.info(f"Samples changed: {sample_count:,}.")
