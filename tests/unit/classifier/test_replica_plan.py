import pytest

from taxastream.core.settings import ServingSettings
from taxastream_services.classifier.plan import ReplicaPlan, plan_replicas


@pytest.mark.parametrize(
    ("cpu_count", "has_gpu", "replica_count", "gpus_per_replica", "thread_count"),
    [(2, False, 1, 0, None), (8, False, 2, 0, 4), (64, False, 4, 0, 16), (8, True, 4, 0.25, 2)],
)
def test_default_replicas_follow_the_hardware(
    cpu_count, has_gpu, replica_count, gpus_per_replica, thread_count
):
    assert plan_replicas(ServingSettings(), cpu_count, has_gpu=has_gpu) == ReplicaPlan(
        min_count=replica_count,
        max_count=replica_count,
        cpus_per_replica=0,
        gpus_per_replica=gpus_per_replica,
        thread_count=thread_count,
        batches_per_intake=2 * replica_count,
    )


def test_settings_override_the_defaults_and_consumers_share_the_batches():
    serving = ServingSettings(replicas=2, max_replicas=8, cpus_per_replica=3, gpus_per_replica=0, consumers=3)

    assert plan_replicas(serving, 64, has_gpu=True) == ReplicaPlan(
        min_count=2, max_count=8, cpus_per_replica=3, gpus_per_replica=0, thread_count=3, batches_per_intake=6
    )
