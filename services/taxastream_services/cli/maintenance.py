"""The commands `maintain`, `verify`, `backup` and `retry`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.errors import UserError
from taxastream_services.cli.options import (
    FormatOption,
    ModelNameOption,
    OptionalDeploymentOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def run_maintenance(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Compact, vacuum and checkpoint the tables. A running service does this every hour."""
    from taxastream.storage.maintenance import MaintenanceError, maintain_tables

    workspace = open_workspace(context, workspace_path)
    try:
        results = maintain_tables(workspace)
    except MaintenanceError as error:
        if error.results:
            _print_dataclasses(error.results, output_format)
        raise
    if not results:
        raise UserError(f"There are no tables in {workspace.tables}. Check --workspace.")
    _print_dataclasses(results, output_format)


def run_verification(
    context: typer.Context,
    should_repair: Annotated[
        bool, typer.Option("--repair", description="Recover what can be recovered. Stop all writers first.")
    ] = False,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Check the logs, data files, tables and models against each other. Exit with 1 if any is damaged."""
    from taxastream.models.verification import verify_models
    from taxastream.storage.repair import repair_workspace
    from taxastream.storage.verification import verify_workspace

    workspace = open_workspace(context, workspace_path)
    if should_repair:
        findings = repair_workspace(workspace, verify_models)
    else:
        findings = verify_workspace(workspace, verify_models)
    _print_dataclasses(findings, output_format)
    failures = [finding for finding in findings if finding.is_failure]
    if not failures:
        return
    message_lines = [f"{finding.subject} ({finding.status}): {finding.detail}" for finding in failures]
    if not should_repair and any(finding.is_about_table for finding in failures):
        message_lines.append("Restore a backup, or stop all writers and run `taxastream verify --repair`.")
    raise UserError("\n".join(message_lines))


def run_backup(
    context: typer.Context,
    output_directory: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", description="A new or empty directory, or an earlier backup to update."
        ),
    ],
    workspace_path: WorkspaceOption = None,
) -> None:
    """Copy the tables, models, alert state and settings to OUT. It is safe while a service is running."""
    from taxastream.models.backup import copy_models
    from taxastream.storage.backup import back_up_workspace

    if output_directory.parts[:1] == ("s3:",):
        raise UserError("OUT must be a local directory. Back up into one, and then upload it.")
    backup = back_up_workspace(open_workspace(context, workspace_path), output_directory, copy_models)
    print(
        f"{backup.copied_file_count:,} files copied ({backup.copied_byte_count / 1e6:,.1f} MB), "
        f"{backup.deleted_file_count:,} superseded files deleted. The backup is in {output_directory}."
    )


def run_reject_retry(
    context: typer.Context,
    deployment: OptionalDeploymentOption = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Classify the open rejects again from their stored bytes, after their cause has been fixed."""
    from taxastream.pipeline.retry import retry_rejects

    metrics = retry_rejects(open_workspace(context, workspace_path), model_name, deployment)
    print(f"{metrics}.")


def _print_dataclasses(instances: Sequence[DataclassInstance], output_format: OutputFormat) -> None:
    """Print a row per instance, with a column per field."""
    import pyarrow as pa

    print_rows(pa.Table.from_pylist([asdict(instance) for instance in instances]), output_format)
