"""Acts on a challenger that passed. After a crash at any point, it resumes from there."""

from collections.abc import Callable

from taxastream.alerts.checker import raise_notice
from taxastream.core.workspace import Workspace
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.retraining.backfill import adopt_results
from taxastream.retraining.class_mapping import list_lost_classes
from taxastream.retraining.decisions import (
    Decision,
    PromotionStep,
    format_failure_reason,
    read_promotion_step,
    record_promotion_step,
)
from taxastream.retraining.job_lock import BACKFILL_JOB, JobAlreadyRunningError, acquire_job_lock
from taxastream.storage.repositories.taxon_changes import read_taxon_names

BackfillFunction = Callable[[ModelVersion], object]

# The second pass covers the batches that the old version was classifying when it was replaced.
_BACKFILL_PASS_COUNT = 2


def finish_passed_decision(workspace: Workspace, decision: Decision, run_backfill: BackfillFunction) -> None:
    """Announce the challenger. With `retrain.unattended`, also promote it and backfill the stored images.

    A new version puts a discontinuity in the time series, so by default a person promotes it.
    """
    if read_promotion_step(workspace, decision) < PromotionStep.ANNOUNCED:
        _announce_and_maybe_promote(workspace, decision)
        record_promotion_step(workspace, decision, PromotionStep.ANNOUNCED)
    if workspace.settings.retrain.unattended:
        current_model = ModelRegistry(workspace).get_current_model(decision.model_name)
        if current_model.version == decision.challenger:
            _backfill_and_adopt(workspace, current_model, run_backfill)
    record_promotion_step(workspace, decision, PromotionStep.FINISHED)


def _announce_and_maybe_promote(workspace: Workspace, decision: Decision) -> None:
    """Promote the challenger if retraining is unattended, and raise an alert about it either way."""
    registry = ModelRegistry(workspace)
    version = decision.challenger
    assert version is not None
    is_unattended = workspace.settings.retrain.unattended
    # A person who has chosen a third version meanwhile is not overruled.
    is_due = is_unattended and registry.get_current_version(decision.model_name) in (
        decision.champion,
        version,
    )
    if is_due and not _has_lost_classes(workspace, decision.champion, version):
        registry.promote_model(registry.find_model(version))
        next_step = "It is now current, and the stored images are being classified again with it."
    elif is_due:
        next_step = f"Its classes differ, so it waits for: taxastream models promote {version}"
    else:
        next_step = f"To use it, run: taxastream models promote {version}"
    message = (
        f"The model {decision.model_name} has a better version, {version}. {decision.reason} {next_step}"
    )
    raise_notice(workspace, version, message)


def _has_lost_classes(workspace: Workspace, champion_version: str, challenger_version: str) -> bool:
    """Return whether a promotion would end a time series, as after a directory was deleted by accident."""
    champion, challenger = map(ModelRegistry(workspace).find_model, (champion_version, challenger_version))
    return bool(list_lost_classes(champion, challenger, read_taxon_names(workspace)))


def _backfill_and_adopt(workspace: Workspace, model: ModelVersion, run_backfill: BackfillFunction) -> None:
    try:
        with acquire_job_lock(workspace, BACKFILL_JOB):
            for _ in range(_BACKFILL_PASS_COUNT):
                run_backfill(model)
                adopt_results(workspace, model)
    except JobAlreadyRunningError:
        raise
    except Exception as error:
        message = (
            f"The backfill of {model.model_name} stopped, and will resume. {format_failure_reason(error)}"
        )
        raise_notice(workspace, f"backfill {model.version}", message)
        raise
