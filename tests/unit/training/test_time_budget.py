from datetime import UTC, datetime

from taxastream.training.recipe import load_recipe
from taxastream.training.time_budget import FinalizationWorkload, compute_partial_deadline, plan_finalization
from tests.support.clock import FakeClock

WORKLOAD = FinalizationWorkload(
    members=load_recipe("default").members,
    view_durations_s=[0.002, 0.002, 0.008],
    decode_duration_s=0.001,
    validation_image_count=1000,
    train_image_count=12_000,
)


def test_a_short_time_limit_reduces_finalization_instead_of_training():
    long_plan = plan_finalization(WORKLOAD, remaining_s=3600)
    short_plan = plan_finalization(WORKLOAD, remaining_s=60)

    assert long_plan.should_compile
    assert long_plan.validation_image_count == 1000
    assert not short_plan.should_compile
    assert short_plan.validation_image_count < 1000
    assert short_plan.estimated_duration_s <= 20


def test_more_time_never_means_fewer_validation_images():
    image_counts = [
        plan_finalization(WORKLOAD, remaining_s).validation_image_count for remaining_s in range(20, 3600, 10)
    ]

    assert image_counts == sorted(image_counts)


def test_a_partial_deadline_counts_from_the_current_time():
    clock = FakeClock(datetime.fromtimestamp(1000, UTC))

    assert compute_partial_deadline(1100, 0.25, clock) == 1025
    assert compute_partial_deadline(1100, 1, clock) == 1100
    assert compute_partial_deadline(None, 0.25, clock) is None
