from itertools import count

import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ImageRecord
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from taxastream_services.classifier.replica import StallWatchdog
from tests.support.clock import FakeClock
from tests.support.models import FakeBackend, load_fake_backends


def test_classifier_reports_how_long_a_batch_has_made_no_progress(workspace, monkeypatch):
    clock = FakeClock()
    classifier = BatchClassifier(
        Workspace.open(workspace), "pond", backend_loader=load_fake_backends, clock=clock
    )
    classifier.load_cascade("pond")
    stall_durations_s = []
    run_inference = FakeBackend.run_inference

    def run_slow_inference(backend, pixels):
        clock.advance(30)
        stall_durations_s.append(classifier.stall_duration_s)
        return run_inference(backend, pixels)

    monkeypatch.setattr(FakeBackend, "run_inference", run_slow_inference)
    record = ImageRecord("lake", "a.jpg", encode_image(create_noise_image()))

    rows = classifier.classify_records([identify_record(record)])

    assert stall_durations_s[0] >= 30
    assert (len(rows.predictions), classifier.stall_duration_s) == (1, 0)


@pytest.mark.parametrize(
    ("is_on_gpu", "cpu_s_per_check", "timeout_s"),
    [
        pytest.param(False, 0, 300, id="idle-cpu"),
        pytest.param(False, 3, 3600, id="busy-cpu"),
        pytest.param(True, 3, 300, id="busy-gpu"),
    ],
)
def test_only_a_busy_cpu_replica_may_stall_for_over_five_minutes(is_on_gpu, cpu_s_per_check, timeout_s):
    clock = FakeClock()
    cpu_times_s = count(step=cpu_s_per_check)
    watchdog = StallWatchdog(is_on_gpu=is_on_gpu, clock=clock, get_cpu_time_s=lambda: next(cpu_times_s))

    clock.advance(3)
    watchdog.raise_if_hung(timeout_s - 1)
    clock.advance(3)
    with pytest.raises(TimeoutError, match="has made no progress"):
        watchdog.raise_if_hung(timeout_s + 1)
