"""The `taxastream` command: registers the subcommands, and reports user errors without a traceback."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager

import typer

from taxastream.core.logging import logger
from taxastream.errors import UserError
from taxastream_services.cli import (
    alerts,
    console,
    deployments,
    ecology,
    evaluation,
    exports,
    labels,
    maintenance,
    models,
    people,
    prediction,
    querying,
    retraining,
    samples,
    similarity,
    streaming,
    suggestions,
    taxa,
    training,
)
from taxastream_services.cli.options import WorkspaceOption
from taxastream_services.cli.startup import (
    shorten_command_that_may_run_model,
    skip_pandas_and_final_collection,
)

# Imports allocate many objects and no garbage. At the default threshold, scanning them takes a fifth of a
# query's time.
_GC_ALLOCATION_THRESHOLD = 200_000

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.run_demo_command,
    "train": training.train_model,
    "retrain": retraining.run_retraining_command,
    "backfill": retraining.run_backfill_command,
    "evaluate": evaluation.evaluate_model,
    "cross-validate": training.cross_validate_recipe,
    "explain": evaluation.explain_image,
    "predict": prediction.predict_images,
    "classify": streaming.classify_images,
    "load": deployments.load_cards,
    "feed": streaming.feed_files,
    "serve": streaming.serve_classifier,
    "similar": similarity.print_similar_images,
    "embed": similarity.run_embedding_command,
    "sql": querying.print_query_result,
    "counts": ecology.print_counts,
    "diversity": ecology.print_diversity,
    "dissimilarity": ecology.print_dissimilarity,
    "activity": ecology.print_activity,
    "sizes": ecology.print_sizes,
    "detection-history": ecology.print_detection_history,
    "status": querying.print_status,
    "console": console.serve_console,
    "retry": maintenance.run_reject_retry,
    "maintain": maintenance.run_maintenance,
    "verify": maintenance.run_verification,
    "backup": maintenance.run_backup,
}
_COMMAND_GROUPS = {
    "models": models.app,
    "deployments": deployments.app,
    "samples": samples.app,
    "labels": labels.labels_app,
    "taxa": taxa.app,
    "audit": labels.audit_app,
    "people": people.app,
    "export": exports.app,
    "alerts": alerts.app,
}
_COMMANDS_WITHOUT_MODEL = {
    *("sql", "status", "counts", "diversity", "dissimilarity", "activity", "sizes", "detection-history"),
    *("deployments", "samples", "taxa", "audit", "people", "export"),
    *("maintain", "verify", "backup", "feed"),
}

labels.labels_app.command("suggest")(suggestions.print_suggested_images)

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command_name, handler in _COMMANDS.items():
    app.command(command_name)(handler)
for group_name, group in _COMMAND_GROUPS.items():
    app.add_typer(group, name=group_name)


@app.callback()
def prepare_subcommand(context: typer.Context, workspace_path: WorkspaceOption = None) -> None:
    """Classify plankton and camera-trap images with model ensembles, and count what they show."""
    context.obj = workspace_path
    if context.invoked_subcommand in _COMMANDS_WITHOUT_MODEL:
        context.with_resource(skip_pandas_and_final_collection())


@labels.labels_app.callback()
def prepare_labels_subcommand(context: typer.Context) -> None:
    if context.invoked_subcommand == "suggest":
        shorten_command_that_may_run_model()
    else:
        context.with_resource(skip_pandas_and_final_collection())


@contextmanager
def exit_on_user_error() -> Generator[None]:
    """Turn an error that the user can correct into a one-line message and the exit status 1."""
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        # For a full disk or a read-only workspace, the operating system's message names the cause.
        if error.strerror is None:
            raise
        sys.exit(
            f"Error: {error.filename or 'A file or socket'}: {error.strerror}. "
            "Check the path, its permissions and the free space."
        )


def main() -> None:
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Labels and file names may be in any script, whatever the locale of a scheduled job.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with exit_on_user_error():
        app()
