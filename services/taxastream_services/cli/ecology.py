"""The commands that print ecological figures."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream_services.cli.options import FormatOption, OutputFormat, WorkspaceOption, open_workspace
from taxastream_services.cli.output import print_nonempty_columns, print_rows
from taxastream_services.cli.selection_options import add_selection_options

if TYPE_CHECKING:
    from taxastream.survey import Survey


def open_survey(context: typer.Context, workspace_path: Path | None) -> Survey:
    from taxastream.survey import Survey

    return Survey(open_workspace(context, workspace_path))


@add_selection_options()
def print_counts(
    context: typer.Context,
    selection: Selection,
    *,
    is_sparse: Annotated[
        bool, typer.Option("--sparse", description="Omit the rows of taxa that were not seen.")
    ] = False,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", description="Also plot the series, as PNG, SVG or PDF."),
    ] = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print abundance per deployment, period and taxon, with its effort and errors."""
    counts = open_survey(context, workspace_path).counts(selection, is_sparse)
    if plot_path:
        from taxastream.analytics.plots import plot_counts

        plot_counts(counts, plot_path, has_time_axis=selection.by not in ("sample", "hour-of-day"))
    print_nonempty_columns(counts, output_format)


@add_selection_options(by="month")
def print_diversity(
    context: typer.Context,
    selection: Selection,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print richness, and Shannon's and Simpson's diversity."""
    print_nonempty_columns(open_survey(context, workspace_path).diversity(selection), output_format)


@add_selection_options(by="month")
def print_dissimilarity(
    context: typer.Context,
    selection: Selection,
    *,
    should_compare_all_pairs: Annotated[
        bool, typer.Option("--all-pairs", description="Compare every pair of periods.")
    ] = False,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print Bray-Curtis dissimilarity between each sampled period and the next."""
    pairs = open_survey(context, workspace_path).dissimilarity(selection, should_compare_all_pairs)
    print_nonempty_columns(pairs, output_format)


@add_selection_options("by")
def print_activity(
    context: typer.Context,
    selection: Selection,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print each taxon's activity by the hour of the local day."""
    print_nonempty_columns(open_survey(context, workspace_path).activity(selection), output_format)


@add_selection_options("measure", "event_gap_min", by="all")
def print_sizes(
    context: typer.Context,
    selection: Selection,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print size distributions of the images whose pixel size is known."""
    print_nonempty_columns(open_survey(context, workspace_path).sizes(selection), output_format)


@add_selection_options("by", "rank", "per", "measure", "event_gap_min")
def print_detection_history(
    context: typer.Context,
    taxon: Annotated[str, typer.Argument(description="A label, or a taxon at any rank.")],
    selection: Selection,
    occasion_days: Annotated[int, typer.Option(description="The length of an occasion, in days.")] = 7,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print a taxon's detections by location and occasion, for occupancy models."""
    history = open_survey(context, workspace_path).detection_history(taxon, selection, occasion_days)
    first_day = history.schema.metadata[b"first_day"].decode()
    logger.info(f"The first occasion starts on {first_day}.")
    print_rows(history, output_format)
