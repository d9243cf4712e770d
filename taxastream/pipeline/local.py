"""Runs the pipeline over files in this process, which on one machine is faster than starting Ray."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Record
from taxastream.errors import UserError
from taxastream.pipeline.backlog import BacklogWorker
from taxastream.pipeline.backlog_notices import describe_backlog
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.isolation import open_isolated_classifier
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.model_lookup import check_model_name
from taxastream.pipeline.runner import ClassifyFunction, run_pipeline
from taxastream.sources.base import SourceBatch, split_into_batches
from taxastream.sources.scanner import InputScanner
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.writer import BatchWriter


def classify_files(
    workspace: Workspace,
    paths: Sequence[Path],
    deployment: str | None,
    model_name: str | None = None,
    *,
    is_isolated: bool = False,
) -> PipelineMetrics:
    """Store a prediction or a reject for each image under `paths` that has neither.

    A table or a package that cannot be read raises `UserError`, after everything else has been stored.

    Args:
        deployment: May be None for packages that name their own deployments.
        model_name: The model for a deployment that names none.
        is_isolated: As for `classify_records`.
    """
    declared_model_name = read_declared_deployments(workspace)[deployment or ""].model
    if model_name and declared_model_name and model_name != declared_model_name:
        raise UserError(
            f"The deployment {deployment!r} uses the model {declared_model_name!r}, not {model_name!r}. "
            "Omit --model, or change the deployment's model with `taxastream deployments set`."
        )
    default_model_name = declared_model_name or model_name or DEFAULT_MODEL_NAME
    scanner = InputScanner(workspace.settings.detection_threshold)
    records = scanner.read_records(scanner.scan_paths(paths), deployment)
    metrics = classify_records(workspace, records, default_model_name, is_isolated=is_isolated)
    if scanner.read_errors:
        logger.info(f"{metrics}.")
        scanner.raise_read_errors()
    return metrics


def classify_records(
    workspace: Workspace,
    records: Iterable[Record],
    default_model_name: str,
    *,
    required_model_names: Iterable[str] | None = None,
    is_isolated: bool = False,
) -> PipelineMetrics:
    """Store a prediction or a reject for each image in `records` that has neither, then classify the backlog.

    Args:
        required_model_names: The models that must load, if they exist, before anything is stored. By
            default, only `default_model_name`.
        is_isolated: Classify in a child process, which is slower, and reject an image that kills it.
    """
    check_model_name(workspace, default_model_name)
    classifier_context: AbstractContextManager[ClassifyFunction]
    if is_isolated:
        classifier_context = open_isolated_classifier(workspace, default_model_name)
    else:
        classifier = BatchClassifier(workspace, default_model_name)
        for model_name in required_model_names or [default_model_name]:
            classifier.load_cascade(model_name)
        classifier_context = nullcontext(classifier.classify_records)

    metrics = PipelineMetrics()
    batches = split_into_batches(records, workspace.settings.serving.batch_images)
    max_in_flight = 1 if is_isolated else 2
    deployment_names: set[str] = set()
    with classifier_context as classify:
        run_pipeline(
            _track_batches(batches, metrics, deployment_names),
            classify,
            BatchWriter(workspace.tables),
            metrics,
            default_model_name=default_model_name,
            max_in_flight=max_in_flight,
            can_read_original_files=True,
            should_follow_renames=False,
        )
        worker = BacklogWorker(workspace, classify, max_in_flight=max_in_flight)
        worker.classify_backlog(default_model_names=dict.fromkeys(deployment_names, default_model_name))
    metrics.backlog_count = worker.classified_count
    for notice in describe_backlog(workspace):
        logger.info(notice)
    return metrics


def _track_batches(
    batches: Iterable[SourceBatch], metrics: PipelineMetrics, deployment_names: set[str]
) -> Iterator[SourceBatch]:
    """Yield `batches`, log the progress, and add each record's deployment to `deployment_names`."""
    progress_timer = IntervalTimer()
    for batch in batches:
        if progress_timer.is_due():
            logger.info(f"So far: {metrics}.")
        deployment_names.update(record.deployment for record in batch.records)
        yield batch
