"""Joins the workers of one member in a torch process group.

This replaces Ray's `TorchConfig`, whose rendezvous listens on a port on all addresses.
"""

import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero


class _SharedGpuBackend(Backend):
    # NCCL copies directly between a node's GPUs only if every worker can see all of them.
    share_cuda_visible_devices = True


class SharedGpuBackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpuBackend


@contextmanager
def join_process_group(run_directory: Path, *, use_gpu: bool) -> Generator[None]:
    """Rendezvous through a file in `run_directory`, which all workers share. One worker needs no group."""
    from torch import distributed

    context = ray.train.get_context()
    world_size = context.get_world_size()
    if world_size == 1:
        yield
        return
    if ip_address(ray.util.get_node_ip_address()).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Each attempt uses a new name, since a killed one leaves its file behind.
    rendezvous_path = run_directory / f"group-{broadcast_from_rank_zero(uuid.uuid4().hex)}"
    distributed.init_process_group(
        "nccl" if use_gpu else "gloo",
        store=distributed.FileStore(str(rendezvous_path), world_size),
        rank=context.get_world_rank(),
        world_size=world_size,
    )
    yield
    # Skipped after an error: it could wait for a dead worker, and Ray ends the processes anyway.
    distributed.destroy_process_group()
