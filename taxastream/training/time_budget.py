"""Reserves time for the work after training, so that `--minutes` bounds the whole command."""

from collections.abc import Sequence
from dataclasses import dataclass

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.hardware import has_cuda
from taxastream.media.tta import VIEW_COUNTS
from taxastream.models.manifest import Architecture

# Fewer images cannot show that a lower precision keeps 99.5% of the labels.
MIN_CHECK_IMAGE_COUNT = 200
_MIN_IMAGE_COUNT = 48
# With only two images of a class, its mean embedding is too noisy to detect what is unlike it.
_PREFERRED_MIN_NOVELTY_IMAGE_COUNT = 150
# Compiling one member for the CPU takes a fixed time, plus about that of running it on this many images.
_CPU_COMPILE_S = 8.0
_CPU_COMPILE_IMAGE_EQUIVALENT = 1500
_CUDA_COMPILE_S = 60.0
_SHUTDOWN_S = 8.0
# The shares of the remaining time that finalization should take, and may take.
_PREFERRED_TIME_SHARE = 0.12
_MAX_TIME_SHARE = 0.3


@dataclass(frozen=True)
class FinalizationPlan:
    """Upper limits on the work of `finalize_model`. The defaults apply when there is no deadline."""

    validation_image_count: int = 3000
    check_image_count: int = 1500
    novelty_image_count: int = 3000
    """The training images on which the Mahalanobis scorers are fitted."""
    should_compile: bool = True
    """If False, calibration runs in eager torch, and the members are compiled when they are first used."""
    estimated_duration_s: float = 0.0


@dataclass(frozen=True)
class FinalizationWorkload:
    """The sizes and measured speeds from which the duration of finalization is estimated."""

    members: Sequence[Architecture]
    view_durations_s: Sequence[float]
    """Per member, for one view of one image."""
    decode_duration_s: float
    validation_image_count: int
    train_image_count: int


def plan_finalization(workload: FinalizationWorkload, remaining_s: float | None) -> FinalizationPlan:
    """Use fewer images, and then defer compiling, until training keeps most of `remaining_s`."""
    if remaining_s is None:
        return FinalizationPlan()
    for image_share in (1, 0.5, 0.2):
        plan = _build_scaled_plan(workload, image_share, should_compile=True)
        if plan.estimated_duration_s <= _PREFERRED_TIME_SHARE * remaining_s:
            return plan
    reduced_plans = [
        _build_scaled_plan(workload, 0.1, should_compile=True),
        *(_build_scaled_plan(workload, share, should_compile=False) for share in (0.1, 0.05, 0.02, 0.01, 0)),
    ]
    for plan in reduced_plans:
        if plan.estimated_duration_s <= _MAX_TIME_SHARE * remaining_s:
            return plan
    return reduced_plans[-1]


def compute_partial_deadline(
    deadline: float | None, time_share: float, clock: Clock = SYSTEM_CLOCK
) -> float | None:
    """Return the Unix time at which `time_share` of the time from now until `deadline` will have passed."""
    if deadline is None:
        return None
    return deadline - (deadline - clock.now().timestamp()) * (1 - time_share)


def _build_scaled_plan(
    workload: FinalizationWorkload, image_share: float, *, should_compile: bool
) -> FinalizationPlan:
    """Plan for about `image_share` of the default image counts, and estimate the plan's duration."""
    full_plan = FinalizationPlan()
    # The validation images are reduced last, since every calibrated probability depends on them.
    validation_limit = max(int(full_plan.validation_image_count * min(1, 3 * image_share)), _MIN_IMAGE_COUNT)
    validation_count = min(workload.validation_image_count, validation_limit)
    check_limit = max(min(validation_count, full_plan.check_image_count), MIN_CHECK_IMAGE_COUNT)
    check_count = min(workload.validation_image_count + workload.train_image_count, check_limit)
    novelty_limit = max(
        int(full_plan.novelty_image_count * image_share),
        min(validation_count, _PREFERRED_MIN_NOVELTY_IMAGE_COUNT),
        _MIN_IMAGE_COUNT,
    )
    novelty_count = min(workload.train_image_count, novelty_limit)

    member_count = len(workload.members)
    decode_s = workload.decode_duration_s
    eager_image_s = decode_s + sum(
        view_s * VIEW_COUNTS[member.views]
        for view_s, member in zip(workload.view_durations_s, workload.members, strict=True)
    )
    eager_calibration_s = (validation_count + novelty_count) * eager_image_s
    duration_s = _SHUTDOWN_S + check_count * decode_s
    if not should_compile:
        duration_s += 1.3 * eager_calibration_s
    elif has_cuda():
        duration_s += member_count * (_CUDA_COMPILE_S + check_count * decode_s) + eager_calibration_s
    else:
        duration_s += sum(
            _CPU_COMPILE_S + _CPU_COMPILE_IMAGE_EQUIVALENT * view_s for view_s in workload.view_durations_s
        )
        # The check images run at both precisions. Once compiled, even FP32 is faster than eager torch.
        duration_s += check_count * (eager_image_s + member_count * decode_s) + 0.7 * eager_calibration_s
    return FinalizationPlan(validation_count, check_count, novelty_count, should_compile, duration_s)
