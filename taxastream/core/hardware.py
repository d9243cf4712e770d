"""Detects the CPU cores, GPU and number formats that this process can use."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_CGROUP_CPU_LIMIT_FILE = Path("/sys/fs/cgroup/cpu.max")
_MIN_TRITON_COMPUTE_CAPABILITY = (8, 0)


@cache
def count_cpu_cores() -> int:
    core_count = os.process_cpu_count() or 1
    # A container sees all of its host's cores, whatever its quota.
    if _CGROUP_CPU_LIMIT_FILE.exists():
        quota_us, period_us = _CGROUP_CPU_LIMIT_FILE.read_text().split()
        if quota_us != "max":
            return max(1, min(core_count, int(quota_us) // int(period_us)))
    return core_count


@cache
def has_cuda() -> bool:
    # Importing torch takes seconds, so rule out the machines that have no driver first.
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return False
    import torch

    return torch.cuda.is_available()


def has_native_bf16(device: str) -> bool:
    """Return whether `device` ("cpu" or "cuda") supports bf16 in hardware. Emulation is slower than FP32."""
    import torch

    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def can_compile_for_cuda() -> bool:
    """Return whether `torch.compile` can run. It needs Triton, which needs a C compiler and a recent GPU."""
    import torch

    has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    if not (has_compiler and find_spec("triton")):
        return False
    return torch.cuda.get_device_capability() >= _MIN_TRITON_COMPUTE_CAPABILITY
