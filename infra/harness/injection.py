"""Directories for PYTHONPATH whose `sitecustomize` injects a fault into every Python process.

Python imports only the first `sitecustomize` on its path. To combine both faults, put the clock's first.
"""

import os
from pathlib import Path

POISON_PATH = Path(__file__).parent / "poison_site"
"""Kills a process that decodes an image of `POISON_SIZE_PX`."""
POISON_SIZE_PX = (37, 11)

CLOCK_PATH = Path(__file__).parent / "clock_site"
"""Shifts the wall clock by the seconds in the file that `CLOCK_FILE_VARIABLE` names."""
CLOCK_FILE_VARIABLE = "TAXASTREAM_FAULTS_CLOCK_FILE"


def build_python_path(*directories: Path) -> str:
    """Return a value for PYTHONPATH that has `directories` before its current entries."""
    entries = [*map(str, directories), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, entries))
