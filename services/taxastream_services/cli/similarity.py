"""The commands `similar` and `embed`."""

import logging
import os
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from taxastream.core.logging import logger
from taxastream.errors import UserError
from taxastream_services.cli.options import (
    FormatOption,
    OptionalDeploymentOption,
    OptionalModelNameOption,
    OutputFormat,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows
from taxastream_services.cli.startup import shorten_command_that_may_run_model

_MAX_TOP_COUNT = 100_000


def print_similar_images(
    context: typer.Context,
    query: Annotated[
        str, typer.Argument(metavar="IMAGE_OR_ID", description="An image file, or a stored image's id.")
    ],
    top_count: Annotated[
        int, typer.Option("--top", metavar="K", ge=1, le=_MAX_TOP_COUNT, description="How many to print.")
    ] = 10,
    deployment: OptionalDeploymentOption = None,
    model_name: OptionalModelNameOption = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Print the stored images that are most similar to one image, nearest first."""
    from taxastream.domain.image_id import ImageId
    from taxastream.embeddings.search import find_similar_to_file, find_similar_to_ids

    shorten_command_that_may_run_model()
    workspace = open_workspace(context, workspace_path)
    deployments = [deployment] if deployment else []
    if image_id := ImageId.parse(query.strip()):
        result = find_similar_to_ids(
            workspace, [image_id], top_count, model_name=model_name, deployments=deployments
        )
    else:
        result = find_similar_to_file(
            workspace, Path(query), top_count, model_name=model_name, deployments=deployments
        )
    if result.notice:
        logger.warning(result.notice)
    print_rows(result.rows.select(["image_id", "source", "similarity"]), output_format)


def run_embedding_command(
    context: typer.Context,
    model_name: OptionalModelNameOption = None,
    should_rebuild_index: Annotated[
        bool, typer.Option("--rebuild-index", description="Build the search index again from the table.")
    ] = False,
    is_background: Annotated[
        bool,
        typer.Option(
            "--background", description="As `serve` runs it: one thread, new images only, and no output."
        ),
    ] = False,
    parent_process_id: Annotated[int | None, typer.Option("--parent-pid", ge=1, hidden=True)] = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Compute the embeddings that stored images lack. It can be interrupted, and run beside a service."""
    if parent_process_id:
        threading.Thread(target=_exit_with_process, args=(parent_process_id,), daemon=True).start()

    import pyarrow as pa

    from taxastream.embeddings.job import update_all_embeddings

    workspace = open_workspace(context, workspace_path)
    if is_background:
        logger.setLevel(logging.WARNING)
    results = update_all_embeddings(
        workspace, model_name, should_rebuild_index=should_rebuild_index, is_background=is_background
    )
    if is_background:
        return
    if not results:
        raise UserError(
            f"There are no images to embed in {workspace.root}. "
            "Check --workspace, or store some with `taxastream classify`."
        )
    print_rows(pa.Table.from_pylist([asdict(result) for result in results]), output_format)


def _exit_with_process(process_id: int) -> None:
    """Exit once `process_id` has ended. A service that gets SIGKILL cannot terminate its job."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        psutil.Process(process_id).wait()
    os._exit(1)
