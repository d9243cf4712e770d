"""The commands `retrain` and `backfill`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME, format_model_option
from taxastream_services.cli.options import (
    FormatOption,
    ModelNameOption,
    OptionalModelNameOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
    validate_minutes,
)
from taxastream_services.cli.output import print_nonempty_columns, print_rows
from taxastream_services.cli.selection_options import add_selection_options

if TYPE_CHECKING:
    from taxastream.core.workspace import Workspace

_PRINTED_DECISION_COLUMNS = (
    "line",
    "challenger",
    "passed",
    "test_images",
    "champion_accuracy",
    "challenger_accuracy",
    "reason",
)


def run_retraining_command(
    context: typer.Context,
    minutes: Annotated[
        float | None,
        typer.Option(callback=validate_minutes, description="The training time. Default: retrain.minutes."),
    ] = None,
    data_path: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DIR",
            description="The training images, if they have moved or the model has none.",
        ),
    ] = None,
    validation_path: Annotated[
        Path | None,
        typer.Option("--val", metavar="DIR", description="The new location of the original `--val` images."),
    ] = None,
    is_only_if_due: Annotated[
        bool, typer.Option("--if-due", description="Retrain only the models that are due under the settings.")
    ] = False,
    model_name: OptionalModelNameOption = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Fine-tune the current model on people's labels, and compare the result with it."""
    import pyarrow as pa

    from taxastream.retraining.decisions import build_decision_row
    from taxastream.storage.schemas import DECISIONS
    from taxastream_jobs.retrain import retrain_due_models, retrain_on_request

    workspace = _override_retrain_settings(
        open_workspace(context, workspace_path),
        minutes=minutes,
        data=data_path.absolute() if data_path else None,
        validation=validation_path.absolute() if validation_path else None,
    )
    if is_only_if_due:
        decisions = retrain_due_models(workspace, model_name)
    else:
        decisions = retrain_on_request(workspace, model_name or DEFAULT_MODEL_NAME)
    for decision in decisions:
        if decision.has_passed and not workspace.settings.retrain.unattended:
            logger.info(f"To use the new version, run: taxastream models promote {decision.challenger}")
    rows = pa.Table.from_pylist([build_decision_row(decision) for decision in decisions], DECISIONS)
    print_rows(rows.select(_PRINTED_DECISION_COLUMNS), output_format)


@add_selection_options("deployment", "since", "until", "as_of", "taxonomy", "event_gap_min", by="month")
def run_backfill_command(
    context: typer.Context,
    selection: Selection,
    should_adopt: Annotated[
        bool, typer.Option("--adopt", description="Then replace the stored predictions with the results.")
    ] = False,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Classify stored images again with the current model, and show how the counts would change.

    Unclassified images get their labels at once.
    """
    from taxastream_jobs.backfill import run_backfill_job

    workspace = open_workspace(context, workspace_path)
    report = run_backfill_job(workspace, model_name, selection, should_adopt=should_adopt)
    if not (report.has_results or should_adopt):
        logger.info(
            f"No image has a new result of {report.model_version} to adopt, so no count would change."
        )
        if output_format is OutputFormat.TABLE:
            return
    if should_adopt:
        logger.info(
            f"{report.adopted_image_count:,} images now have the labels of {report.model_version}. "
            f"For the earlier results, pass --as-of {report.compared_at.isoformat()}."
        )
    elif report.has_results:
        logger.info(
            f"To adopt the results, run: taxastream backfill --adopt{format_model_option(model_name)}"
        )
    print_nonempty_columns(report.count_changes, output_format)


def _override_retrain_settings(workspace: Workspace, **overrides: object) -> Workspace:
    """Return `workspace` with each key of `[retrain]` replaced whose override is not None."""
    updates = {key: value for key, value in overrides.items() if value is not None}
    retrain_settings = workspace.settings.retrain.model_copy(update=updates)
    return replace(workspace, settings=workspace.settings.model_copy(update={"retrain": retrain_settings}))
