"""Writes and reads a workspace's tables directly. `workspace` is a `Workspace` or its root directory."""

import uuid
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from taxastream.catalog.deployment_fields import update_deployment_from_text
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import build_clock_columns
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import run_query
from taxastream.storage.repositories.alerts import AlertRepository
from taxastream.storage.repositories.aliases import AliasRepository
from taxastream.storage.repositories.annotations import (
    AuditRepository,
    LabelRepository,
    ScreeningRepository,
    TaxonRepository,
)
from taxastream.storage.repositories.deployments import DeploymentRepository
from taxastream.storage.repositories.images import ImageRepository
from taxastream.storage.repositories.predictions import DetectionRepository, PredictionRepository
from taxastream.storage.repositories.rejects import RejectRepository
from taxastream.storage.repositories.retraining import BackfillRepository, DecisionRepository
from taxastream.storage.repositories.samples import SampleRepository
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import PREDICTIONS
from taxastream.storage.writer import BatchRows, BatchWriter

_REPOSITORY_TYPES = {
    repository_type.table_name: repository_type
    for repository_type in (
        AlertRepository,
        AliasRepository,
        AuditRepository,
        BackfillRepository,
        DecisionRepository,
        DeploymentRepository,
        DetectionRepository,
        ImageRepository,
        LabelRepository,
        PredictionRepository,
        RejectRepository,
        SampleRepository,
        ScreeningRepository,
        TaxonRepository,
    )
}


def open_writer(workspace, **options):
    return BatchWriter(_coerce_to_workspace(workspace).tables, **options)


def open_repositories(workspace, **options):
    return RepositorySet(_coerce_to_workspace(workspace).tables, **options)


def open_repository(workspace, table_name, **options):
    return _REPOSITORY_TYPES[table_name](_coerce_to_workspace(workspace).tables, **options)


def append_rows(workspace, table_name, rows, **options):
    return open_repository(workspace, table_name, **options).append_rows(rows)


def store_samples(workspace, samples):
    open_repositories(workspace).store_samples(samples)


def declare_deployment(workspace, deployment_name, **field_texts):
    """Set fields as `deployments set` does. Return the number of images whose time changed."""
    repositories = open_repositories(workspace)
    deployment = repositories.deployments.load_deployments()[deployment_name]
    return repositories.declare_deployments([update_deployment_from_text(deployment, field_texts)])


def store_predictions(workspace, deployment_name, images, *, clock=SYSTEM_CLOCK, **shared_columns):
    """Commit predictions of the current `default` model, with no image bytes. Return their ids.

    Args:
        images: Tuples of a local time (a datetime, ISO text or None), a label, and optionally a dict of
            other columns.
    """
    workspace = _coerce_to_workspace(workspace)
    model_version = ModelRegistry(workspace).get_current_version("default")
    rows = []
    for capture_time, label, *optional_columns in images:
        if isinstance(capture_time, str):
            capture_time = datetime.fromisoformat(capture_time)
        image_id = str(ImageId.compute(deployment_name, capture_time, None, uuid.uuid4().hex))
        default_columns = {
            "image_id": image_id,
            "deployment": deployment_name,
            "source": image_id,
            "label": label,
            "confidence": 0.99,
            "agreement": 0.9,
            "model_version": model_version,
            "classified_at": clock.now(),
            **build_clock_columns(capture_time),
        }
        rows.append(default_columns | shared_columns | dict(*optional_columns))
    open_writer(workspace, clock=clock).commit_batch(BatchRows(pa.Table.from_pylist(rows, PREDICTIONS)), {})
    return [row["image_id"] for row in rows]


def query_rows(workspace, query, as_of=None):
    """Run SQL, and return a dict per row."""
    return run_query(_coerce_to_workspace(workspace), query, as_of).to_pylist()


def read_column(writer, column_name, table_name="predictions"):
    """Return the sorted values of one column of a core table."""
    attribute_name = "aliases" if table_name == "image_aliases" else table_name
    rows = getattr(writer.repositories, attribute_name).read_rows(columns=[column_name])
    return sorted(rows[column_name].to_pylist(), key=str)


def _coerce_to_workspace(workspace):
    return workspace if isinstance(workspace, Workspace) else Workspace.open(Path(workspace))
