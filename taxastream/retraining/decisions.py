"""The outcome of each retraining, and how far a challenger that passed has been acted on."""

from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_last_line
from taxastream.storage.repositories.retraining import (
    DecisionRepository,
    read_decision_marker,
    read_last_passed_decision,
)
from taxastream.storage.schemas import Row


@dataclass(frozen=True)
class ClassResult:
    label: str
    image_count: int
    champion_correct_count: int
    challenger_correct_count: int


@dataclass(frozen=True)
class ModelComparison:
    """How the champion and the challenger did on the same test images."""

    has_passed: bool
    reason: str
    test_image_count: int
    only_champion_correct_count: int
    only_challenger_correct_count: int
    champion_accuracy: float
    challenger_accuracy: float
    p_value: float
    class_results: list[ClassResult]


@dataclass(frozen=True)
class Decision:
    """A row of `decisions`. `champion` and `challenger` are model versions."""

    decision_id: str
    model_name: str
    cause: str
    champion: str
    started_at: datetime
    new_label_count: int
    reason: str = ""
    challenger: str | None = None
    has_passed: bool = False
    comparison: ModelComparison | None = None
    """None if no challenger was compared. It is not loaded from the table."""


class PromotionStep(IntEnum):
    """Stored as a marker in `decisions`, so that any machine can resume after a crash."""

    STORED = 0
    ANNOUNCED = 1
    FINISHED = 2


def store_decision(workspace: Workspace, decision: Decision) -> None:
    DecisionRepository(workspace.tables).append_rows([build_decision_row(decision)])


def build_decision_row(decision: Decision) -> Row:
    row: Row = {
        "decision_id": decision.decision_id,
        "line": decision.model_name,
        "cause": decision.cause,
        "champion": decision.champion,
        "challenger": decision.challenger,
        "passed": decision.has_passed,
        "reason": decision.reason,
        "new_labels": decision.new_label_count,
        "started_at": decision.started_at,
    }
    comparison = decision.comparison
    if comparison is None:
        return row
    class_rows = [
        {
            "label": result.label,
            "images": result.image_count,
            "champion_right": result.champion_correct_count,
            "challenger_right": result.challenger_correct_count,
        }
        for result in comparison.class_results
    ]
    return row | {
        "test_images": comparison.test_image_count,
        "only_champion_right": comparison.only_champion_correct_count,
        "only_challenger_right": comparison.only_challenger_correct_count,
        "champion_accuracy": comparison.champion_accuracy,
        "challenger_accuracy": comparison.challenger_accuracy,
        "p_value": comparison.p_value,
        "classes": class_rows,
    }


def find_unfinished_decision(workspace: Workspace, model_name: str) -> Decision | None:
    """Return the last decision that passed, unless its promotion has reached `PromotionStep.FINISHED`."""
    row = read_last_passed_decision(workspace, model_name)
    if row is None:
        return None
    decision = Decision(
        decision_id=row["decision_id"],
        model_name=row["line"],
        cause=row["cause"],
        champion=row["champion"],
        started_at=row["started_at"],
        new_label_count=row["new_labels"],
        reason=row["reason"],
        challenger=row["challenger"],
        has_passed=True,
    )
    return decision if read_promotion_step(workspace, decision) < PromotionStep.FINISHED else None


def read_promotion_step(workspace: Workspace, decision: Decision) -> PromotionStep:
    marker_value = read_decision_marker(workspace, _format_marker_name(decision))
    return PromotionStep(marker_value or PromotionStep.STORED)


def record_promotion_step(workspace: Workspace, decision: Decision, step: PromotionStep) -> None:
    DecisionRepository(workspace.tables).write_marker(_format_marker_name(decision), step)


def format_failure_reason(error: Exception) -> str:
    """Describe `error` for a decision or an alert, with no traceback."""
    if isinstance(error, UserError):
        return str(error)
    return f"{type(error).__name__}: {get_last_line(error)}"


def _format_marker_name(decision: Decision) -> str:
    return f"decision:{decision.decision_id}"
