"""The commands that move images into the tables: `classify`, `feed` and `serve`."""

from pathlib import Path
from typing import Annotated

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.errors import UserError
from taxastream_services.cli.options import (
    ModelNameOption,
    OptionalDeploymentOption,
    OptionalModelNameOption,
    PathsArgument,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.shutdown import install_stop_signal_handlers
from taxastream_services.supervision import supervise_command

_KAFKA_OPTION = typer.Option(
    "--kafka", metavar="HOST:PORT", description="The Kafka broker; separate several with commas."
)


def classify_images(
    context: typer.Context,
    paths: PathsArgument,
    deployment: OptionalDeploymentOption = None,
    model_name: OptionalModelNameOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Classify images or an instrument's files, and exit. Skips images that are already stored.

    With no model, images are stored unclassified, and the first model classifies them.
    """
    is_isolated = supervise_command()
    from taxastream.pipeline.local import classify_files

    workspace = open_workspace(context, workspace_path)
    metrics = classify_files(workspace, paths, deployment, model_name, is_isolated=is_isolated)
    print(f"{metrics}.")
    if metrics.rejected_count:
        logger.info('For the reasons, run: taxastream sql "select source, reason from open_rejects"')


def feed_files(
    context: typer.Context,
    paths: PathsArgument,
    kafka_address: Annotated[str, _KAFKA_OPTION],
    deployment: OptionalDeploymentOption = None,
    *,
    should_watch: Annotated[
        bool, typer.Option("--watch", description="Keep sending new files until stopped.")
    ] = False,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Send an instrument's files to Kafka."""
    from taxastream.sources.scanner import InputScanner
    from taxastream_services.kafka.feeder import DirectoryFeeder, feed_records
    from taxastream_services.kafka.topic import Topic

    workspace = open_workspace(context, workspace_path)
    topic = Topic.from_address(kafka_address, workspace.settings.kafka)
    scanner = InputScanner(workspace.settings.detection_threshold)
    scan_result = scanner.scan_paths(paths, is_empty_allowed=should_watch)
    if should_watch:
        if not deployment:
            raise UserError("--watch needs the deployment that the files belong to. Give --deployment NAME.")
        stop_event = install_stop_signal_handlers()
        logger.info("Watching. Press Ctrl-C to stop.")
        sent_count = DirectoryFeeder(workspace, paths, deployment, topic).feed_until_stopped(stop_event)
    else:
        sent_count = feed_records(topic, scanner.read_records(scan_result, deployment))
    print(f"{sent_count:,} sent to {topic.name}.")
    scanner.raise_read_errors()


def serve_classifier(
    context: typer.Context,
    kafka_address: Annotated[str | None, _KAFKA_OPTION] = None,
    watched_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--watch", metavar="DIR", description="Classify the files that appear in this directory."
        ),
    ] = None,
    deployment: OptionalDeploymentOption = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Classify images from Kafka or a directory until stopped."""
    from taxastream_services.classifier.plan import ServicePlan, WatchedDirectories
    from taxastream_services.classifier.service import run_service
    from taxastream_services.kafka.topic import Topic

    if not (kafka_address or watched_paths):
        raise UserError(
            "There is nothing to serve. Give --kafka HOST:PORT, or --watch DIR with --deployment NAME."
        )
    if bool(watched_paths) != bool(deployment):
        raise UserError("--watch and --deployment go together. Kafka messages name their own deployment.")
    workspace = open_workspace(context, workspace_path)
    topic = Topic.from_address(kafka_address, workspace.settings.kafka) if kafka_address else None
    watched_directories = None
    if watched_paths and deployment:
        watched_directories = WatchedDirectories([path.absolute() for path in watched_paths], deployment)
    run_service(ServicePlan(workspace, model_name, topic, watched_directories))
