"""Counts what a pipeline did with its inputs."""

import time
from dataclasses import dataclass, field, fields

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.domain.label_kinds import UNCLASSIFIED


@dataclass
class PipelineMetrics:
    """The runner updates these after each commit, and other threads may read them meanwhile."""

    classified_count: int = 0
    rejected_count: int = 0
    already_stored_count: int = 0
    unclassified_count: int = 0
    """Inputs that were stored with no label, since their model name has no model."""
    backlog_count: int = 0
    """Images that were stored unclassified, and have now been classified. They are no inputs."""
    sample_count: int = 0
    unmatched_box_count: int = 0
    """Detection updates that match no single stored frame. `rejected_count` includes them."""
    first_tier_agreement_sum: float = 0.0
    spot_check_count: int = 0
    spot_check_change_count: int = 0
    """Spot checks in which the full ensemble gave another label than the first tier."""
    last_progress_at: float = field(default_factory=time.monotonic, compare=False)
    """The monotonic time at which a batch was last committed, or the source was last idle."""

    def count_outcomes(self, input_count: int, new_predictions: pa.Table, reject_count: int) -> None:
        """Add one committed batch. An input with no new prediction and no reject was already stored."""
        unclassified_count = len(new_predictions.filter(pc.field("route") == UNCLASSIFIED))
        self.unclassified_count += unclassified_count
        self.classified_count += len(new_predictions) - unclassified_count
        self.rejected_count += reject_count
        self.already_stored_count += input_count - len(new_predictions) - reject_count
        self.first_tier_agreement_sum += pc.sum(new_predictions["quorum_agreement"], min_count=0).as_py()
        spot_checks = new_predictions.filter(pc.field("route") == "audit")
        self.spot_check_count += len(spot_checks)
        self.spot_check_change_count += len(spot_checks.filter(pc.field("label") != pc.field("quorum_label")))

    def __add__(self, other: PipelineMetrics) -> PipelineMetrics:
        counter_names = [counter.name for counter in fields(self) if counter.compare]
        return PipelineMetrics(**{name: getattr(self, name) + getattr(other, name) for name in counter_names})

    def __str__(self) -> str:
        summary = (
            f"{self.classified_count:,} classified, {self.rejected_count:,} rejected, "
            f"{self.already_stored_count:,} already stored"
        )
        if self.unclassified_count:
            summary = f"{self.unclassified_count:,} stored unclassified, {summary}"
        if self.sample_count:
            summary += f", in {self.sample_count:,} samples"
        if self.backlog_count:
            summary += f"; {self.backlog_count:,} classified that were stored with no model"
        return summary
