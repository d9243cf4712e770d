"""Summaries of a workspace's deployments, open alerts and models, for the console's pages."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from taxastream.analytics.hourly_rollup import DeploymentActivity
from taxastream.core.workspace import Workspace
from taxastream.domain.records import CAMERA
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.review.cards import list_current_names
from taxastream.review.context import ReviewContext
from taxastream.review.sessions import open_review_session, read_pending_audit_ids
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repositories.taxon_changes import read_taxon_names

_RECENT_DAY_COUNT = 30
_MAX_EVIDENCE_IMAGES = 6


@dataclass(frozen=True)
class DeploymentSummary:
    activity: DeploymentActivity
    model_name: str
    is_live: bool
    is_camera: bool
    recent_daily_counts: list[int]
    """The images of each of the 30 UTC days up to its last image, oldest first. Empty with no timed image."""


@dataclass(frozen=True)
class OpenAlert:
    deployment: str | None
    kind: str
    taxon: str | None
    message: str
    raised_at: datetime
    evidence: list[str]
    """Image ids."""


@dataclass(frozen=True)
class ModelSummary:
    model: ModelVersion
    labels: list[str]
    """The current names of its classes."""
    is_current: bool
    report_names: list[str]


def summarize_deployments(context: ReviewContext) -> list[DeploymentSummary]:
    """Return a summary of each deployment that is declared or has images, sorted by name."""
    model_names = context.map_deployments_to_model_names()
    deployments = read_declared_deployments(context.workspace)
    snapshot = context.rollup.load_snapshot()
    summaries = []
    for name, model_name in model_names.items():
        activity = snapshot.get_activity(name)
        summaries.append(
            DeploymentSummary(
                activity=activity,
                model_name=model_name,
                is_live=deployments[name].live,
                is_camera=deployments[name].kind == CAMERA or bool(activity.has_camera_images),
                recent_daily_counts=_list_recent_daily_counts(snapshot.daily_image_counts.get(name, {})),
            )
        )
    return summaries


def _list_recent_daily_counts(image_counts_by_day: Mapping[datetime, int]) -> list[int]:
    if not image_counts_by_day:
        return []
    first_day = max(image_counts_by_day) - timedelta(days=_RECENT_DAY_COUNT - 1)
    days = [first_day + timedelta(days=offset) for offset in range(_RECENT_DAY_COUNT)]
    return [image_counts_by_day.get(day, 0) for day in days]


def list_open_alerts(context: ReviewContext) -> list[OpenAlert]:
    """Return the alerts that have not cleared, newest first, each with its first few evidence images."""
    if not table_exists(context.workspace.tables, "alerts"):
        return []
    with open_review_session(context.workspace, ["alerts"]) as session:
        rows = session.fetch_table(
            """SELECT deployment, kind, taxon, message, raised_at, evidence FROM alerts
               WHERE cleared_at IS NULL ORDER BY raised_at DESC"""
        ).to_pylist()
        # As the evidence for a taxon, an audit image would reveal its prediction.
        pending_ids = read_pending_audit_ids(session) if rows else set()
    names = read_taxon_names(context.workspace)
    alerts = []
    for row in rows:
        visible_ids = [image_id for image_id in row["evidence"] or () if image_id not in pending_ids]
        evidence_ids = visible_ids[:_MAX_EVIDENCE_IMAGES]
        context.image_cache.register_pages(evidence_ids)
        taxon = row["taxon"] and names.get_current_name(row["taxon"])
        alerts.append(OpenAlert(**row | {"taxon": taxon, "evidence": evidence_ids}))
    return alerts


def find_image_captured_at(workspace: Workspace, deployment: str, captured_at: datetime) -> str | None:
    """Return the id of an image of `deployment` with exactly this capture time, if there is one."""
    with open_connection(workspace, ["predictions"]) as connection:
        [(image_id,)] = connection.execute(
            "SELECT max(image_id) FROM predictions WHERE deployment = $1 AND captured_at = $2",
            [deployment, captured_at],
        ).fetchall()
    return image_id


def summarize_models(context: ReviewContext) -> list[ModelSummary]:
    """Return a summary of every model version, newest first."""
    models = _list_models_newest_first(context.registry)
    model_names = {model.model_name for model in models}
    current_versions = {name: context.registry.get_current_version(name) for name in model_names}
    report_names = list_report_paths(context.workspace).keys()
    names = read_taxon_names(context.workspace)
    return [
        ModelSummary(
            model=model,
            labels=list_current_names(model.manifest.labels, names),
            is_current=current_versions[model.model_name] == model.version,
            report_names=[name for name in report_names if model.version in name],
        )
        for model in models
    ]


def list_report_paths(workspace: Workspace) -> dict[str, Path]:
    """Return the reports of `taxastream evaluate`, by file name."""
    paths = sorted((workspace.root / "reports").glob("*.html"))
    return {path.name: path for path in paths if path.is_file()}


def list_frame_model_names(registry: ModelRegistry) -> list[str]:
    """Return the model names whose newest readable version classifies whole frames, as opposed to crops."""
    input_kinds: dict[str, str] = {}
    for model in _list_models_newest_first(registry):
        if model.model_name not in input_kinds:
            # Every page of the console needs this list, so a damaged manifest must not fail it.
            with suppress(UserError):
                input_kinds[model.model_name] = model.manifest.preprocessing.kind
    return sorted(name for name, input_kind in input_kinds.items() if input_kind == "frame")


def _list_models_newest_first(registry: ModelRegistry) -> list[ModelVersion]:
    return sorted(registry.list_models(), key=lambda model: model.version, reverse=True)
