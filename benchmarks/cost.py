"""Measures the duration and the peak memory of one Python process."""

import subprocess
import sys
from dataclasses import dataclass

CLI_ARGUMENTS = ("-m", "taxastream_services")
# A child inherits its parent's peak memory, so a small intermediate process starts the measured one.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
started_at = time.perf_counter()
exit_status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
print(time.perf_counter() - started_at, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(exit_status)
"""


@dataclass(frozen=True)
class ProcessCost:
    duration_s: float
    peak_memory_gb: float | None = None

    def __str__(self) -> str:
        if not self.peak_memory_gb:
            return f"{self.duration_s:.2f} s"
        return f"{self.duration_s:.2f} s, {self.peak_memory_gb:.2f} GB"


def measure_process_cost(*python_arguments: object) -> ProcessCost:
    """Run Python with `python_arguments`, and discard its output. Raises ChildProcessError if it fails."""
    command = [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, python_arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ChildProcessError(result.stderr)
    duration_s, peak_memory_kb = map(float, result.stdout.split())
    return ProcessCost(duration_s, peak_memory_kb / 2**20)
