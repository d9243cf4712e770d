"""The `export` commands. Each imports the library when it runs, so that `--help` starts quickly."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream_services.cli.options import WorkspaceOption, open_workspace
from taxastream_services.cli.selection_options import add_selection_options

if TYPE_CHECKING:
    from taxastream.exports import ExportPlan

app = typer.Typer(
    no_args_is_help=True, description="Show a plan, and write the results in a standard format."
)

_GROUPING_OPTIONS = ("by", "per", "measure")
# EcoTaxa and MegaDetector exports have labels as they are, and no events.
_TAXON_AND_EVENT_OPTIONS = ("rank", "taxonomy", "event_gap_min")
_DEFAULT_BLUR_DEGREES = 0.1

PackagePathArgument = Annotated[
    Path,
    typer.Argument(description="The output: a zip if the name ends with .zip, and else a new directory."),
]
MetadataOption = Annotated[
    Path | None,
    typer.Option(
        "--metadata",
        metavar="FILE",
        description="The dataset's title, license and contact. Default: the workspace's dataset.toml.",
    ),
]
IncludePeopleOption = Annotated[
    bool, typer.Option("--include-people", description="Keep the frames that show people.")
]
BlurDegreesOption = Annotated[
    float, typer.Option(description="The grid to which the coordinates of sensitive taxa are rounded.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", description="Show the plan, and write nothing.")]


@app.command("dwca")
@add_selection_options(*_GROUPING_OPTIONS)
def write_darwin_core_archive(
    context: typer.Context,
    out: PackagePathArgument,
    selection: Selection,
    *,
    metadata_path: MetadataOption = None,
    should_list_absences: Annotated[
        bool,
        typer.Option(
            "--absences/--no-absences",
            description="Also list the taxa that could have been seen and were not.",
        ),
    ] = True,
    should_include_people: IncludePeopleOption = False,
    blur_degrees: BlurDegreesOption = _DEFAULT_BLUR_DEGREES,
    is_dry_run: DryRunOption = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write a Darwin Core Archive for OBIS and GBIF."""
    from taxastream.exports import Privacy, export_dwca

    plan = export_dwca(
        open_workspace(context, workspace_path),
        out,
        selection,
        metadata=metadata_path,
        absences=should_list_absences,
        privacy=Privacy(include_people=should_include_people, blur_degrees=blur_degrees),
        dry_run=is_dry_run,
    )
    _log_export_outcome(plan, is_dry_run=is_dry_run)


@app.command("camtrap-dp")
@add_selection_options(*_GROUPING_OPTIONS)
def write_camtrap_package(
    context: typer.Context,
    out: PackagePathArgument,
    selection: Selection,
    *,
    metadata_path: MetadataOption = None,
    media_mode: Annotated[
        Literal["safe", "all", "none"],
        typer.Option(
            "--media",
            description="The frames to copy. Safe ones neither show a person nor name a blurred location.",
        ),
    ] = "safe",
    should_include_people: IncludePeopleOption = False,
    blur_degrees: BlurDegreesOption = _DEFAULT_BLUR_DEGREES,
    is_dry_run: DryRunOption = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write a Camtrap DP 1.0.2 package."""
    from taxastream.exports import Privacy, export_camtrap_dp

    plan = export_camtrap_dp(
        open_workspace(context, workspace_path),
        out,
        selection,
        metadata=metadata_path,
        media=media_mode,
        privacy=Privacy(include_people=should_include_people, blur_degrees=blur_degrees),
        dry_run=is_dry_run,
    )
    _log_export_outcome(plan, is_dry_run=is_dry_run)


@app.command("ecotaxa")
@add_selection_options(*_GROUPING_OPTIONS, *_TAXON_AND_EVENT_OPTIONS)
def write_ecotaxa_package(
    context: typer.Context,
    out: PackagePathArgument,
    selection: Selection,
    *,
    should_include_people: IncludePeopleOption = False,
    blur_degrees: BlurDegreesOption = _DEFAULT_BLUR_DEGREES,
    is_dry_run: DryRunOption = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write a zip that EcoTaxa imports."""
    from taxastream.exports import Privacy, export_ecotaxa

    workspace = open_workspace(context, workspace_path)
    privacy = Privacy(include_people=should_include_people, blur_degrees=blur_degrees)
    plan = export_ecotaxa(workspace, out, selection, privacy=privacy, dry_run=is_dry_run)
    _log_export_outcome(plan, is_dry_run=is_dry_run)


@app.command("megadetector")
@add_selection_options(*_GROUPING_OPTIONS, *_TAXON_AND_EVENT_OPTIONS)
def write_megadetector_json(
    context: typer.Context,
    out: Annotated[Path, typer.Argument(description="The JSON file to write.")],
    selection: Selection,
    *,
    root_directory: Annotated[
        Path | None,
        typer.Option(
            "--root",
            metavar="DIR",
            description="The directory that paths start from. Default: the deepest with every frame.",
        ),
    ] = None,
    should_include_people: IncludePeopleOption = False,
    is_dry_run: DryRunOption = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write MegaDetector's JSON, with species, for Timelapse."""
    from taxastream.exports import Privacy, export_megadetector

    workspace = open_workspace(context, workspace_path)
    privacy = Privacy(include_people=should_include_people)
    plan = export_megadetector(
        workspace, out, selection, root=root_directory, privacy=privacy, dry_run=is_dry_run
    )
    _log_export_outcome(plan, is_dry_run=is_dry_run)


@app.command("folders")
@add_selection_options(*_GROUPING_OPTIONS, "event_gap_min")
def write_label_directories(
    context: typer.Context,
    out: PackagePathArgument,
    selection: Selection,
    *,
    is_validated_only: Annotated[
        bool, typer.Option("--validated-only", description="Write only the images that people have labelled.")
    ] = False,
    should_include_people: IncludePeopleOption = False,
    is_dry_run: DryRunOption = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write the images into one directory per label, as `train` reads them."""
    from taxastream.exports import Privacy, export_folders

    plan = export_folders(
        open_workspace(context, workspace_path),
        out,
        selection,
        validated_only=is_validated_only,
        privacy=Privacy(include_people=should_include_people),
        dry_run=is_dry_run,
    )
    _log_export_outcome(plan, is_dry_run=is_dry_run)


def _log_export_outcome(plan: ExportPlan, *, is_dry_run: bool) -> None:
    logger.info("Nothing was written, because this is a dry run." if is_dry_run else f"Wrote {plan.out}.")
