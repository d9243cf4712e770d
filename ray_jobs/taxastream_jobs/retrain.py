"""Retrains models on Ray, and acts on each decision."""

import time
from collections.abc import Mapping
from functools import partial

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.models.layout import ModelVersion
from taxastream.retraining.decisions import Decision, find_unfinished_decision
from taxastream.retraining.job_lock import RETRAIN_JOB, JobAlreadyRunningError, acquire_job_lock
from taxastream.retraining.promotion import finish_passed_decision
from taxastream.retraining.runner import retrain_model
from taxastream.retraining.schedule import MANUAL_CAUSE, UNFINISHED_CAUSE, find_due_models
from taxastream.training.inputs import TrainingInputs
from taxastream.training.recipe import Recipe
from taxastream_jobs.backfill import backfill_on_ray
from taxastream_jobs.cluster import LazyRaySession
from taxastream_jobs.training.session import TrainingSession


def retrain_on_request(workspace: Workspace, model_name: str) -> list[Decision]:
    """Retrain one model now, whether or not it is due."""
    with acquire_job_lock(workspace, RETRAIN_JOB):
        return _retrain_models(workspace, {model_name: MANUAL_CAUSE})


def retrain_due_models(workspace: Workspace, only_model_name: str | None = None) -> list[Decision]:
    """Retrain the models that are due. If another job is running, log that and return no decision."""
    try:
        with acquire_job_lock(workspace, RETRAIN_JOB):
            causes = find_due_models(workspace)
            if only_model_name:
                causes = {name: cause for name, cause in causes.items() if name == only_model_name}
            return _retrain_models(workspace, causes)
    except JobAlreadyRunningError as error:
        # On a schedule this is no failure: whatever is still due afterwards runs then.
        logger.info(str(error))
        return []


def _retrain_models(workspace: Workspace, causes_by_model_name: Mapping[str, str]) -> list[Decision]:
    """Retrain each model and finish its promotion. Ray starts only if there is work for it."""
    decisions = []
    with LazyRaySession() as ray_session:
        run_backfill = partial(backfill_on_ray, ray_session, workspace)
        for model_name, cause in causes_by_model_name.items():
            if cause != UNFINISHED_CAUSE:
                train_model = partial(_train_on_ray, ray_session, workspace, model_name)
                decisions.append(retrain_model(workspace, model_name, cause, train_model))
            unfinished_decision = find_unfinished_decision(workspace, model_name)
            if unfinished_decision:
                finish_passed_decision(workspace, unfinished_decision, run_backfill)
    return decisions


def _train_on_ray(
    ray_session: LazyRaySession, workspace: Workspace, model_name: str, inputs: TrainingInputs, recipe: Recipe
) -> ModelVersion:
    # Starting Ray counts against `retrain.minutes`.
    started_at = time.time()
    ray_session.start()
    timed_recipe = recipe.model_copy(update={"minutes": workspace.settings.retrain.minutes})
    return TrainingSession(timed_recipe).train_model(workspace, model_name, inputs, started_at)
