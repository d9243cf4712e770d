"""Fixtures that all three levels of tests share."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from infra.local_kafka import KafkaUnavailableError, find_free_port, run_local_kafka
from taxastream.sources import simulator
from tests.support.embeddings import use_fake_backbone
from tests.support.environment import skip_or_fail
from tests.support.models import train_test_models, use_fake_backend, write_synthetic_models

_UNIT_TEST_DIRECTORY = Path(__file__).with_name("unit")
_SLOW_FIXTURES = {"trained_template", "kafka_address"}
# The space and the # catch code that builds a URL from a path without quoting it.
_WORKSPACE_NAME = "work space #1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    slow_fixtures = _SLOW_FIXTURES.intersection(item.fixturenames)
    if slow_fixtures and item.path.is_relative_to(_UNIT_TEST_DIRECTORY):
        pytest.fail(f"A unit test must not use {', '.join(slow_fixtures)}. Move it to tests/integration.")


@pytest.fixture(scope="session")
def build_cached_fixture(tmp_path_factory):
    """Return a function that calls `build(directory)` once for all test processes of a `make test`."""
    cache_directory = Path(os.environ.get("TAXASTREAM_TEST_DIRECTORY") or tmp_path_factory.mktemp("shared"))

    def load_or_build_fixture(name, build):
        result_path = cache_directory / f"{name}.pickle"
        with FileLock(cache_directory / f"{name}.lock"):
            if not result_path.exists():
                # An interrupted build may have left files.
                shutil.rmtree(cache_directory / name, ignore_errors=True)
                result_path.write_bytes(pickle.dumps(build(cache_directory / name)))
        return pickle.loads(result_path.read_bytes())

    return load_or_build_fixture


@pytest.fixture(scope="session")
def simulated_lake(build_cached_fixture):
    """A directory with simulated images by class in `train` and `val`, and their `taxonomy.csv`."""

    def write_labelled_images(directory):
        simulator.write_class_directories(directory / "train", images_per_class=60)
        simulator.write_class_directories(directory / "val", images_per_class=12, seed=5)
        (directory / "taxonomy.csv").write_text(simulator.TAXONOMY_CSV)
        return directory

    return build_cached_fixture("lake", write_labelled_images)


@pytest.fixture(scope="session")
def simulated_season(simulated_lake, build_cached_fixture):
    """The true label of each simulated image in `simulated_lake / "season"`, by path."""
    return build_cached_fixture(
        "season", lambda _: simulator.write_season(simulated_lake / "season", day_count=35, images_per_day=3)
    )


@pytest.fixture(scope="session")
def synthetic_template(build_cached_fixture):
    """A read-only workspace with untrained models: `default` has five classes, and `pond` two."""
    return build_cached_fixture("synthetic", write_synthetic_models)


@pytest.fixture(scope="session")
def trained_template(simulated_lake, build_cached_fixture):
    """A read-only workspace with the same models as `synthetic_template`, really trained."""
    return build_cached_fixture("trained", lambda root: train_test_models(root, simulated_lake))


@pytest.fixture
def workspace(synthetic_template, tmp_path):
    """The root of a new workspace with synthetic models and no tables."""
    return shutil.copytree(synthetic_template, tmp_path / _WORKSPACE_NAME)


@pytest.fixture
def trained_workspace(trained_template, tmp_path):
    """The root of a new workspace with trained models and no tables."""
    return shutil.copytree(trained_template, tmp_path / _WORKSPACE_NAME)


@pytest.fixture
def fake_backend(monkeypatch):
    """Run every model that this process loads on the NumPy backend."""
    use_fake_backend(monkeypatch)


@pytest.fixture
def fake_backbone(monkeypatch):
    """Replace the pretrained backbones of this process by pixel statistics."""
    use_fake_backbone(monkeypatch)


@pytest.fixture(scope="session")
def kafka_address(tmp_path_factory):
    try:
        with run_local_kafka(tmp_path_factory.mktemp("kafka"), find_free_port()) as broker:
            yield broker.address
            # Its data is discarded, so a clean shutdown would only cost time.
            broker.process.kill()
    except KafkaUnavailableError as error:
        skip_or_fail(str(error))
