"""The `alerts` commands. Each imports the library when it runs, so that `--help` starts quickly."""

from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.logging import logger
from taxastream.errors import UserError
from taxastream_services.cli.options import (
    DeploymentNameArgument,
    FormatOption,
    OptionalDeploymentOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_nonempty_columns

if TYPE_CHECKING:
    import pyarrow as pa

app = typer.Typer(
    no_args_is_help=True,
    description="List and check alerts on silent instruments, blooms, watched taxa and drift.",
)
_TERMINAL_COLUMNS = ["deployment", "kind", "taxon", "raised_at", "cleared_at", "message", "delivery_error"]


@app.command("list")
def print_stored_alerts(
    context: typer.Context,
    *,
    is_open_only: Annotated[
        bool, typer.Option("--open", description="Omit the alerts that have cleared.")
    ] = False,
    deployment: OptionalDeploymentOption = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the alerts, oldest first."""
    from taxastream.storage.repositories.alerts import read_alerts

    workspace = open_workspace(context, workspace_path)
    _print_alerts(
        read_alerts(workspace, deployment_name=deployment, is_open_only=is_open_only), output_format
    )


@app.command("check")
def run_alert_check(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Check once, as `serve` does each minute, and list the alerts that were raised or cleared."""
    from taxastream.alerts.checker import check_alerts

    _print_alerts(check_alerts(open_workspace(context, workspace_path)), output_format)


@app.command("test")
def send_test_alert(context: typer.Context, workspace_path: WorkspaceOption = None) -> None:
    """Send a test message to the webhook and by e-mail. Nothing is stored."""
    from taxastream.alerts.delivery import send_test_notification
    from taxastream.core.workspace import SETTINGS_FILE

    workspace = open_workspace(context, workspace_path)
    errors_by_channel = send_test_notification(workspace)
    for channel in workspace.settings.alerts.channels:
        if channel not in errors_by_channel:
            logger.info(f"The {channel} was sent.")
    if errors_by_channel:
        raise UserError(f"{workspace.root / SETTINGS_FILE}: {' '.join(errors_by_channel.values())}")


@app.command("accept")
def accept_image_drift(
    context: typer.Context, name: DeploymentNameArgument, workspace_path: WorkspaceOption = None
) -> None:
    """Reset a deployment's drift reference, as after a new lamp, and clear its drift alerts."""
    from taxastream.alerts.checker import reset_drift_reference

    reset_drift_reference(open_workspace(context, workspace_path), name)
    logger.info(f"The next images of {name!r} will form its drift reference.")


def _print_alerts(alerts: pa.Table, output_format: OutputFormat) -> None:
    if output_format is OutputFormat.TABLE:
        alerts = alerts.select(_TERMINAL_COLUMNS)
    print_nonempty_columns(alerts, output_format)
