"""The state that the review services of one process share."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from taxastream.analytics.hourly_rollup import HourlyRollup
from taxastream.analytics.sql_session import SqlSession
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.review.image_cache import ImageCache
from taxastream.review.sessions import open_review_session, read_column_by_image
from taxastream.storage.repositories.deployments import read_declared_deployments

_MAX_CACHED_MODEL_VERSIONS = 100_000


@dataclass(frozen=True)
class ModelScope:
    """The images of one model name: those of its versions, and the unclassified ones of its deployments."""

    versions: list[str]
    """Empty until the first model."""
    deployments: list[str]

    def has_image(self, model_version: str | None, deployment: str) -> bool:
        return model_version in self.versions if model_version else deployment in self.deployments


class ReviewContext:
    """A workspace with its caches. Thread-safe.

    Attributes:
        default_model_name: The model of the deployments that name none.
        write_lock: Held for each write, so that this process's writes do not conflict with each other.
    """

    def __init__(self, workspace: Workspace, default_model_name: str) -> None:
        self.workspace = workspace
        self.default_model_name = default_model_name
        self.registry = ModelRegistry(workspace)
        self.rollup = HourlyRollup(workspace)
        self.image_cache = ImageCache(workspace)
        self.write_lock = threading.Lock()
        self._version_cache_lock = threading.Lock()
        self._model_versions_by_image: LRUCache[str, str] = LRUCache(_MAX_CACHED_MODEL_VERSIONS)

    def require_models(self, model_name: str) -> list[ModelVersion]:
        """Return all versions of `model_name`, and raise `UserError` if it has none."""
        models = [model for model in self.registry.list_models() if model.model_name == model_name]
        if not models:
            raise _create_missing_model_error(model_name)
        return models

    def resolve_model_scope(self, model_name: str) -> ModelScope:
        """Raise `UserError` if `model_name` has neither a version nor a deployment that waits for one."""
        model_names = self.map_deployments_to_model_names()
        deployments = [deployment for deployment, name in model_names.items() if name == model_name]
        versions = self.registry.list_versions(model_name)
        if not (versions or deployments):
            raise _create_missing_model_error(model_name)
        return ModelScope(versions, deployments)

    def map_deployments_to_model_names(self) -> dict[str, str]:
        """Return, sorted by deployment, the model that last classified it, or else the one that will."""
        model_names_by_version = {model.version: model.model_name for model in self.registry.list_models()}
        model_names = {
            name: deployment.model or self.default_model_name
            for name, deployment in read_declared_deployments(self.workspace).items()
        }
        for name, activity in self.rollup.load_snapshot().activities.items():
            if activity.last_model_version in model_names_by_version:
                model_names[name] = model_names_by_version[activity.last_model_version]
            else:
                model_names.setdefault(name, self.default_model_name)
        return dict(sorted(model_names.items()))

    def resolve_renamed_deployments(self, deployments_at_draw: Mapping[str, str]) -> dict[str, str]:
        """Return each audit image's current deployment, given its deployment in `audits`, by image id.

        A renamed deployment's old name may be in use again, so only the image's prediction can tell.
        """
        deployments = read_declared_deployments(self.workspace).values()
        former_names = {name for deployment in deployments for name in deployment.former_names}
        renamed_ids = [image_id for image_id, name in deployments_at_draw.items() if name in former_names]
        if not renamed_ids:
            return dict(deployments_at_draw)
        with open_review_session(self.workspace, ["predictions"]) as session:
            return {
                **deployments_at_draw,
                **read_column_by_image(session, "predictions", "deployment", renamed_ids),
            }

    def cache_model_versions(self, versions_by_image: Mapping[str, str | None]) -> None:
        """Keep the model versions of shown images, since finding scattered ids among millions is slow."""
        with self._version_cache_lock:
            for image_id, version in versions_by_image.items():
                if version:
                    self._model_versions_by_image[image_id] = version

    def find_model_versions(self, session: SqlSession, image_ids: Collection[str]) -> dict[str, str | None]:
        """Return the model version of each stored image of `image_ids`. It is None if unclassified."""
        with self._version_cache_lock:
            cached_versions = {
                image_id: version
                for image_id in image_ids
                if (version := self._model_versions_by_image.get(image_id))
            }
        uncached_ids = set(image_ids) - cached_versions.keys()
        stored_versions = read_column_by_image(session, "predictions", "model_version", uncached_ids)
        return {**cached_versions, **stored_versions}


def _create_missing_model_error(model_name: str) -> UserError:
    return UserError(
        f"No model named {model_name!r}. Run `taxastream train --model {model_name}` with a directory of "
        "labelled images or `--from-labels`, or `taxastream models import`."
    )
