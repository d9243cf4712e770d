import shutil

import pytest

from tests.support.exports import RIDGE_FIELDS, build_field_workspace, write_dataset_file
from tests.support.tables import declare_deployment


@pytest.fixture(scope="session")
def field_template(synthetic_template, build_cached_fixture):
    """A read-only workspace with four kinds of instrument."""
    return build_cached_fixture(
        "field", lambda directory: build_field_workspace(synthetic_template, directory)
    )


@pytest.fixture
def field_workspace(field_template, tmp_path):
    return shutil.copytree(field_template, tmp_path / "field")


@pytest.fixture(scope="session")
def ridge_template(synthetic_template, build_cached_fixture):
    """A read-only workspace with dataset.toml and the declared deployment `ridge`, and no image."""

    def build_ridge_workspace(directory):
        shutil.copytree(synthetic_template, directory)
        write_dataset_file(directory)
        declare_deployment(directory, "ridge", **RIDGE_FIELDS)
        return directory

    return build_cached_fixture("ridge", build_ridge_workspace)


@pytest.fixture
def ridge_workspace(ridge_template, tmp_path):
    return shutil.copytree(ridge_template, tmp_path / "ridge workspace #1")
