"""Tells a model name that has no model yet from one whose storage is unavailable.

An unmounted disk looks like an empty directory. Models are never deleted, so the evidence is a version that
this process has used, or that the tables name.
"""

from pathlib import Path

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry, NoModelError
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.deployments import read_declared_deployments

_LATEST_VERSIONS_QUERY = """
    SELECT deployment, arg_max(model_version, coalesce(classified_at, stored_at)) FROM predictions
    WHERE model_version NOT NULL GROUP BY ALL ORDER BY ALL"""


class ModelStoreUnavailableError(UserError):
    """A model name seems to have no current version, but it has had one, or its storage is missing."""


class ModelLookup:
    """Finds current versions. The tables are read only the first time that a model name has none."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._registry = ModelRegistry(workspace)
        self._last_versions_by_name: dict[str, str | None] = {}

    def find_current_model(self, model_name: str) -> ModelVersion | None:
        """Return the current version with all its files, or None if `model_name` has never had one.

        Raises:
            ModelStoreUnavailableError: It may have one that cannot be read now.
        """
        model = self._read_current_model(model_name)
        if model is None and (evidence := self._find_evidence_of_model(model_name)):
            # The first version may have become current, and been used, since the pointer was read.
            model = self._read_current_model(model_name)
            if model is None:
                raise ModelStoreUnavailableError(
                    f"The model {model_name!r} has no current version in {self._workspace.models}, but "
                    f"{evidence}. Mount that storage, or restore it from a backup. If the model is lost, "
                    "train or import another."
                )
        self._last_versions_by_name[model_name] = model.version if model else None
        return model

    def _read_current_model(self, model_name: str) -> ModelVersion | None:
        try:
            return self._registry.get_current_model(model_name)
        except NoModelError:
            return None

    def _find_evidence_of_model(self, model_name: str) -> str | None:
        """Return a clause that says why `model_name` may have a current version, or None."""
        if last_version := self._last_versions_by_name.get(model_name):
            return f"its version {last_version} was current earlier in this run"
        if isinstance(self._workspace.models, Path):
            for path in (self._workspace.models, self._workspace.models / model_name):
                if path.is_symlink() and not path.exists():
                    return f"{path} links to the missing {path.readlink()}"
        if model_name in self._last_versions_by_name:
            return None
        return self._find_evidence_in_tables(model_name)

    def _find_evidence_in_tables(self, model_name: str) -> str | None:
        if not table_exists(self._workspace.tables, "predictions"):
            return None
        with open_connection(self._workspace, ["predictions"]) as connection:
            latest_versions = connection.sql(_LATEST_VERSIONS_QUERY).fetchall()
        names_by_version = {model.version: model.model_name for model in self._registry.list_models()}
        deployments = read_declared_deployments(self._workspace)
        for deployment_name, version in latest_versions:
            may_use_model = deployments[deployment_name].model in (None, model_name) or not names_by_version
            is_missing = version not in names_by_version and may_use_model
            if is_missing or names_by_version.get(version) == model_name:
                return f"the version {version} has classified images of {deployment_name!r}"
        return None


def check_model_name(workspace: Workspace, model_name: str) -> None:
    """Raise `UserError` if `model_name` is probably misspelt: there are models, and nothing else names it."""
    registered_names = ModelRegistry(workspace).list_model_names()
    if not registered_names or model_name in (DEFAULT_MODEL_NAME, *registered_names):
        return
    if any(deployment.model == model_name for deployment in read_declared_deployments(workspace).values()):
        return
    raise UserError(
        f"No model named {model_name!r} in {workspace.models}, which has {', '.join(registered_names)}. "
        "Check --model. To store images for a model that does not exist yet, first run "
        f"`taxastream deployments set NAME model={model_name}`."
    )
