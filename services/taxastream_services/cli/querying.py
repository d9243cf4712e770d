"""The commands `sql` and `status`."""

from typing import Annotated

import typer

from taxastream.core.logging import logger
from taxastream_services.cli.options import (
    FormatOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
    parse_time_option,
)
from taxastream_services.cli.output import print_rows


def print_query_result(
    context: typer.Context,
    query: str,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", description="Query the tables as they were at this time.")
    ] = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Run SQL on the tables, such as predictions, samples and labels."""
    from taxastream.survey import Survey

    survey = Survey(open_workspace(context, workspace_path))
    print_rows(survey.sql(query, parse_time_option("--as-of", as_of)), output_format)


def print_status(
    context: typer.Context,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Show each deployment's image count, open rejects and latest activity."""
    from taxastream.models.registry import ModelRegistry
    from taxastream.pipeline.backlog_notices import describe_backlog
    from taxastream.storage.query import read_deployment_status

    workspace = open_workspace(context, workspace_path)
    status_rows = read_deployment_status(workspace)
    registry = ModelRegistry(workspace)
    for model_name in registry.list_model_names():
        version = registry.get_current_version(model_name)
        if version:
            logger.info(f"The model {model_name} uses the version {version}.")
        else:
            logger.info(f"The model {model_name} has no current version.")
    if any(status_rows["unclassified"].to_pylist()):
        for notice in describe_backlog(workspace):
            logger.info(notice)
    print_rows(status_rows, output_format)
