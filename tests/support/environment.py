"""Locates the sample data and external programs that some tests need."""

import os
from pathlib import Path

import pytest

from infra.local_kafka import has_kafka_tools

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLES_DIRECTORY = Path(os.environ.get("TAXASTREAM_SAMPLES", REPOSITORY_ROOT.parent / "shared"))


def get_sample_path(relative_path):
    """Return the path of a real sample file. The samples are not part of the repository."""
    path = SAMPLES_DIRECTORY / relative_path
    if not path.exists():
        pytest.skip(f"the real samples are not at {path}; set TAXASTREAM_SAMPLES")
    return path


def skip_or_fail(reason):
    """Skip a test whose prerequisite is missing, or fail it if `CI=true`."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_kafka_tools():
    """Skip or fail unless a local Kafka broker can be started."""
    if not has_kafka_tools():
        skip_or_fail("a local Kafka needs Java 25 and Maven 3.10")
