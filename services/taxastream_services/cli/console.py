"""The command that serves the console."""

from typing import Annotated

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream_services.cli.options import ModelNameOption, WorkspaceOption, open_workspace
from taxastream_services.shutdown import install_stop_signal_handlers

_AddressOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        description="The listening address. Default: `console` under [serving] in the settings, or "
        "127.0.0.1:8765. Any address but loopback requires $TAXASTREAM_TOKEN.",
    ),
]


def serve_console(
    context: typer.Context,
    address: _AddressOption = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Serve the web console for monitoring deployments, reviewing images and promoting models."""
    from taxastream.core.settings import ServingSettings
    from taxastream_services.console.server import run_console

    workspace = open_workspace(context, workspace_path)
    # The settings may turn off the console of `serve`, which does not apply to this command.
    address = address or workspace.settings.serving.console or str(ServingSettings().console)
    with run_console(workspace, address, model_name) as url:
        stop_event = install_stop_signal_handlers()
        logger.info(f"The console of {workspace.root} is at {url}\nPress Ctrl-C to stop.")
        stop_event.wait()
