"""Determines which models are due for retraining, and why."""

from datetime import UTC, datetime

from cronsim import CronSim

from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.retraining.decisions import find_unfinished_decision
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.retraining import read_last_retraining_time

# The values of the column `decisions.cause`.
MANUAL_CAUSE = "by hand"
SCHEDULE_CAUSE = "schedule"
NEW_LABELS_CAUSE = "labels"

UNFINISHED_CAUSE = "unfinished"
"""No training is due, but the promotion of the last challenger was interrupted."""


def find_due_models(workspace: Workspace) -> dict[str, str]:
    """Return the cause for each model name that is due for retraining."""
    registry = ModelRegistry(workspace)
    causes = {}
    for model_name in registry.list_model_names():
        # A model whose only versions are at chance level has no champion.
        if not registry.get_current_version(model_name):
            continue
        cause = find_retraining_cause(workspace, model_name)
        if cause:
            causes[model_name] = cause
    return causes


def find_retraining_cause(workspace: Workspace, model_name: str, now: datetime | None = None) -> str | None:
    """Return why retraining is due, if it is. Only the last run counts, so one makes up for all missed."""
    settings = workspace.settings.retrain
    last_started_at = read_last_retraining_time(workspace, model_name)
    if find_unfinished_decision(workspace, model_name):
        return UNFINISHED_CAUSE
    if settings.schedule:
        since = last_started_at or ModelRegistry(workspace).get_current_model(model_name).manifest.created_at
        next_run_at = next(CronSim(settings.schedule, since.astimezone(UTC)))
        if next_run_at <= (now or datetime.now(UTC)):
            return SCHEDULE_CAUSE
    min_label_count = settings.after_labels
    if (
        min_label_count
        and count_newly_labelled_images(workspace, model_name, last_started_at) >= min_label_count
    ):
        return NEW_LABELS_CAUSE
    return None


def count_newly_labelled_images(workspace: Workspace, model_name: str, since: datetime | None) -> int:
    """Count the model's images that got a direct label after `since`. Audited ones are never trained on."""
    model_versions = ModelRegistry(workspace).list_versions(model_name)
    with open_connection(workspace, ["predictions", "current_labels", "audits"]) as connection:
        connection.execute(
            """CREATE TEMP TABLE newly_labelled AS
               SELECT DISTINCT image_id FROM current_labels ANTI JOIN audits USING (image_id)
               WHERE coalesce(stored_at > $1, true) AND is_inferred IS NOT TRUE""",
            [since],
        )
        # This saves a scan of `predictions` each minute.
        if not connection.sql("FROM newly_labelled LIMIT 1").fetchall():
            return 0
        [(image_count,)] = connection.execute(
            """SELECT count(*) FROM predictions SEMI JOIN newly_labelled USING (image_id)
               WHERE list_contains($1, model_version)""",
            [model_versions],
        ).fetchall()
    return image_count
