"""The command group `taxa`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream_services.cli.options import FormatOption, OutputFormat, WorkspaceOption, open_workspace
from taxastream_services.cli.output import print_nonempty_columns, print_rows

if TYPE_CHECKING:
    from taxastream.catalog.taxon_changes import AppliedChange
    from taxastream.domain.taxon_names import TaxonChange

app = typer.Typer(
    description="Define, rename and merge the taxa that labels stand for.", no_args_is_help=True
)


@app.command("import")
def import_taxa_file(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(description="A CSV with one row per label or taxon.")],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Store lineages, kinds, published names, factors for cells and biovolume, and sensitive taxa."""
    from taxastream.catalog.taxa import import_taxa

    taxon_count = import_taxa(open_workspace(context, workspace_path), file)
    print(f"{taxon_count:,} taxa stored.")


@app.command("list")
def print_resolved_labels(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Show the taxon and the kind that each label resolves to."""
    from taxastream.catalog.taxa import describe_labels

    print_nonempty_columns(describe_labels(open_workspace(context, workspace_path)), output_format)


@app.command("rename")
def run_rename_command(
    context: typer.Context,
    old_label: Annotated[str, typer.Argument(metavar="OLD", description="The taxon's current name.")],
    new_label: Annotated[str, typer.Argument(metavar="NEW", description="A name that no other taxon has.")],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Change a taxon's name in predictions, labels, audits, alerts, exports and retraining."""
    from taxastream.catalog.taxon_changes import rename_taxon

    _print_applied_change(rename_taxon(open_workspace(context, workspace_path), old_label, new_label))


@app.command("merge")
def run_merge_command(
    context: typer.Context,
    labels: Annotated[list[str], typer.Argument(metavar="LABEL...", description="The taxa to merge.")],
    new_label: Annotated[
        str, typer.Option("--into", metavar="NEW", description="A new name, or an existing taxon.")
    ],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Make several taxa one in predictions, labels, audits, alerts, exports and retraining."""
    from taxastream.catalog.taxon_changes import merge_taxa

    _print_applied_change(merge_taxa(open_workspace(context, workspace_path), labels, new_label))


@app.command("undo")
def run_undo_command(
    context: typer.Context,
    change_number: Annotated[
        int | None,
        typer.Argument(metavar="[CHANGE]", description="A number from `taxa history`. Default: the latest."),
    ] = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Undo a rename or a merge."""
    from taxastream.catalog.taxon_changes import undo_taxon_change

    change = undo_taxon_change(open_workspace(context, workspace_path), change_number)
    print(f"Undid change {change.number}: {_describe_change(change)}.")


@app.command("history")
def print_taxon_changes(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the renames and merges, and when each was undone."""
    from taxastream.catalog.taxon_changes import list_taxon_changes

    print_rows(list_taxon_changes(open_workspace(context, workspace_path)), output_format)


def _describe_change(change: TaxonChange) -> str:
    old_labels = ", ".join(map(repr, change.replaced_labels))
    if change.action == "rename":
        return f"renamed {old_labels} to {change.new_label!r}"
    return f"merged {old_labels} into {change.new_label!r}"


def _print_applied_change(applied: AppliedChange) -> None:
    taxon = applied.taxon
    properties = [f"kind {taxon.kind}"]
    if any(taxon.lineage):
        properties.append(f"lineage {' > '.join(filter(None, taxon.lineage))}")
    if taxon.attributes["scientific_name"]:
        properties.append(f"published as {taxon.attributes['scientific_name']}")
    if taxon.is_sensitive:
        properties.append("sensitive")
    change = applied.change
    print(f"Change {change.number}: {_describe_change(change)}. `taxastream taxa undo` reverts it.")
    print(f"{taxon.label}: {'; '.join(properties)}. `taxastream taxa import` changes these.")
