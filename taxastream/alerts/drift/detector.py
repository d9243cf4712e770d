"""The state machine that follows one deployment's images, and tells image drift from community drift."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from taxastream.alerts.drift import signals
from taxastream.alerts.drift.features import ImageObservation
from taxastream.alerts.drift.signals import DriftSignal
from taxastream.alerts.episodes import AlertKind
from taxastream.alerts.state import PersistentState
from taxastream.analytics.events import BURST_GAP_S

DRIFT_KINDS = (AlertKind.IMAGE_DRIFT, AlertKind.COMMUNITY_DRIFT)


class _DriftTest(StrEnum):
    """The values are keys in the stored state."""

    FIELD_SHIFT = "whole field"
    DEGRADED_PATCH = "patch"
    STUCK_OBJECT = "stuck"
    FRAME_DEGRADATION = "frames"
    COMMUNITY_CHANGE = "community"


class _WindowSchedule(NamedTuple):
    """Each field is a number of images."""

    warm_up_count: int
    """The first images form the reference, and are not tested."""
    window_size: int
    test_interval: int


class ScoreBaseline(NamedTuple):
    """Running means for one model version. The order of the fields is a stored format."""

    image_count: int = 0
    mean_agreement: float = 0
    high_novelty_share: float = 0


_CROP_SCHEDULE = _WindowSchedule(warm_up_count=200, window_size=240, test_interval=20)
_FRAME_SCHEDULE = _WindowSchedule(warm_up_count=40, window_size=32, test_interval=4)
_FIELD_SHIFT_WINDOW_SIZE = 120
_MAX_CROP_REFERENCE_SIZE = 40
_MAX_FRAME_REFERENCE_SIZE = 150
_MIN_BASELINE_IMAGE_COUNT = 200
_MAX_BASELINE_IMAGE_COUNT = 2000
_MAX_ALARM_OBSERVATION_COUNT = 24
# An alarm clears once its strength has been below this in so many consecutive tests.
_CLEAR_STRENGTH = 0.7
_CLEAR_STREAK_LENGTH = 3
# An animal may rest on the viewport for a while, and dew or fog may last a night.
_MIN_DURATIONS_S = {_DriftTest.STUCK_OBJECT: 600, _DriftTest.FRAME_DEGRADATION: 86_400}


class DriftDetector(PersistentState):
    """Compares a sliding window with the deployment's own past.

    Images join the reference as they leave the window, unless there is a sign of image drift.
    """

    FILE_STEM = "detector"

    is_camera: bool = False
    stored_until: datetime | None = None
    """The write timestamp up to which images have been sampled."""
    captured_until: datetime | None = None
    """A later capture is new whatever its `stored_at`, which a clock that steps back puts in the past."""
    observation_count: Annotated[int, Field(alias="seen")] = 0
    window: list[ImageObservation] = Field(default_factory=list)
    reference: dict[str, list[ImageObservation]] = Field(default_factory=dict)
    """By group."""
    score_baselines: Annotated[dict[str, ScoreBaseline], Field(alias="scores")] = Field(default_factory=dict)
    """By model version, since each has its own typical agreement and novelty."""
    latest_strengths: Annotated[dict[str, float], Field(alias="strengths")] = Field(default_factory=dict)
    """By test, as are the next three."""
    clear_streaks: Annotated[dict[str, int], Field(alias="calm_steps")] = Field(default_factory=dict)
    suspected_since_s: dict[str, float] = Field(default_factory=dict)
    alarms: dict[str, DriftSignal] = Field(default_factory=dict)
    recovered_kinds: Annotated[set[str], Field(alias="recovered")] = Field(default_factory=set)
    """The kinds whose alarm it has seen end. A detector that lost its state cannot clear an alert."""

    def get_strongest_alarm(self, kind: AlertKind) -> DriftSignal | None:
        alarms = [signal for test, signal in self.alarms.items() if _get_alert_kind(test) == kind]
        return max(alarms, key=lambda signal: signal.strength, default=None)

    def copy_without_reference(self) -> Self:
        """Return a detector that builds a new reference from the images that this one has not sampled."""
        return type(self)(
            is_camera=self.is_camera, stored_until=self.stored_until, captured_until=self.captured_until
        )

    def add_observations(self, observations: Iterable[ImageObservation]) -> None:
        """Advance the window over `observations`, which are in capture order, and run the tests when due."""
        schedule = _FRAME_SCHEDULE if self.is_camera else _CROP_SCHEDULE
        for observation in observations:
            if self._continues_burst(observation):
                continue
            self.observation_count += 1
            self.window.append(observation)
            count_since_warm_up = self.observation_count - schedule.warm_up_count
            if count_since_warm_up <= 0:
                self._add_to_reference(observation)
            if len(self.window) > schedule.window_size:
                oldest_observation = self.window.pop(0)
                # The images of the warm-up are in the reference already.
                if count_since_warm_up > schedule.window_size:
                    self._add_to_reference(oldest_observation)
            if count_since_warm_up > 0 and self.observation_count % schedule.test_interval == 0:
                run_tests = self._run_frame_tests if self.is_camera else self._run_crop_tests
                run_tests(self.window[-count_since_warm_up:])

    def _continues_burst(self, observation: ImageObservation) -> bool:
        if not self.is_camera or not self.window:
            return False
        return abs(observation.time_s - self.window[-1].time_s) <= BURST_GAP_S

    def _is_free_of_drift(self, kind: AlertKind) -> bool:
        """Return whether no test of `kind` has an alarm or is close to one."""
        strengths = [
            strength for test, strength in self.latest_strengths.items() if _get_alert_kind(test) == kind
        ]
        return self.get_strongest_alarm(kind) is None and max(strengths, default=0) < _CLEAR_STRENGTH

    def _add_to_reference(self, observation: ImageObservation) -> None:
        if not self._is_free_of_drift(AlertKind.IMAGE_DRIFT):
            return
        group_reference = self.reference.setdefault(observation.group, [])
        if self.is_camera:
            # A scene follows the seasons.
            group_reference.append(observation)
            del group_reference[:-_MAX_FRAME_REFERENCE_SIZE]
        elif len(group_reference) < _MAX_CROP_REFERENCE_SIZE:
            # A taxon's reference is never replaced, or slow fouling would become part of it.
            group_reference.append(observation)
        self._update_score_baseline(observation)

    def _update_score_baseline(self, observation: ImageObservation) -> None:
        if not signals.has_scores(observation):
            return
        baseline = self.score_baselines.get(observation.model_version, ScoreBaseline())
        is_established = baseline.image_count >= _MIN_BASELINE_IMAGE_COUNT
        if is_established and not self._is_free_of_drift(AlertKind.COMMUNITY_DRIFT):
            return
        # The cap on the count turns the means into exponential moving averages.
        image_count = min(baseline.image_count + 1, _MAX_BASELINE_IMAGE_COUNT)
        agreement_step = ((observation.agreement or 0) - baseline.mean_agreement) / image_count
        novelty_step = (signals.has_high_novelty(observation) - baseline.high_novelty_share) / image_count
        self.score_baselines[observation.model_version] = ScoreBaseline(
            image_count, baseline.mean_agreement + agreement_step, baseline.high_novelty_share + novelty_step
        )

    def _run_frame_tests(self, window: Sequence[ImageObservation]) -> None:
        # The first nights cannot be compared with the days before them.
        comparable_frames = [
            observation
            for observation in window
            if len(self.reference.get(observation.group, ())) >= signals.MIN_REFERENCE_GROUP_SIZE
        ]
        current, _ = signals.compute_quality_features(comparable_frames, self.reference)
        self._record_signal(_DriftTest.FRAME_DEGRADATION, signals.measure_frame_degradation(current))

    def _run_crop_tests(self, window: Sequence[ImageObservation]) -> None:
        current, reference = signals.compute_quality_features(window, self.reference)
        latest = current.select_images(range(len(current.observations))[-_FIELD_SHIFT_WINDOW_SIZE:])
        is_alarm_raised = _DriftTest.FIELD_SHIFT in self.alarms
        field_signal = signals.measure_field_shift(latest, reference, is_alarm_raised=is_alarm_raised)
        self._record_signal(_DriftTest.FIELD_SHIFT, field_signal)
        self._record_signal(_DriftTest.DEGRADED_PATCH, signals.measure_degraded_patch(current, reference))
        self._record_signal(_DriftTest.STUCK_OBJECT, signals.measure_stuck_object(window))
        # A fault also makes the members disagree, so the community is tested only without image drift.
        if self._is_free_of_drift(AlertKind.IMAGE_DRIFT):
            self._run_community_test(window)

    def _run_community_test(self, window: Sequence[ImageObservation]) -> None:
        model_version = window[-1].model_version
        scored_observations = [
            observation
            for observation in window
            if observation.model_version == model_version and signals.has_scores(observation)
        ]
        baseline = self.score_baselines.get(model_version, ScoreBaseline())
        has_enough_images = len(scored_observations) >= _CROP_SCHEDULE.window_size // 2
        if has_enough_images and baseline.image_count >= _MIN_BASELINE_IMAGE_COUNT:
            signal = signals.measure_community_change(
                scored_observations, baseline.mean_agreement, baseline.high_novelty_share
            )
            self._record_signal(_DriftTest.COMMUNITY_CHANGE, signal)

    def _record_signal(self, test: _DriftTest, signal: DriftSignal | None) -> None:
        """Store the latest result of `test`, and raise or clear its alarm with hysteresis."""
        if signal is None:
            return
        self.latest_strengths[test] = float(signal.strength)
        if signal.strength < _CLEAR_STRENGTH:
            self.clear_streaks[test] = self.clear_streaks.get(test, 0) + 1
            self.suspected_since_s.pop(test, None)
            if self.clear_streaks[test] >= _CLEAR_STREAK_LENGTH and test in self.alarms:
                del self.alarms[test]
                self.recovered_kinds.add(_get_alert_kind(test))
            return
        self.clear_streaks[test] = 0
        if signal.strength >= 1 and test not in self.alarms:
            self._raise_alarm_if_persistent(test, signal)

    def _raise_alarm_if_persistent(self, test: _DriftTest, signal: DriftSignal) -> None:
        observations = signal.observations if test == _DriftTest.STUCK_OBJECT else self.window[-1:]
        times_s = [observation.time_s for observation in observations]
        # A start that lies after these images was recorded before the clock stepped back.
        if self.suspected_since_s.get(test, math.inf) > max(times_s):
            self.suspected_since_s[test] = min(times_s)
        if max(times_s) - self.suspected_since_s[test] >= _MIN_DURATIONS_S.get(test, 0):
            evidence = list(signal.observations[:_MAX_ALARM_OBSERVATION_COUNT])
            self.alarms[test] = DriftSignal(float(signal.strength), signal.description, evidence)


def _get_alert_kind(test: str) -> AlertKind:
    return AlertKind.COMMUNITY_DRIFT if test == _DriftTest.COMMUNITY_CHANGE else AlertKind.IMAGE_DRIFT
