"""Maps a renamed deployment's former name to its new one, for senders that still use the former."""

from collections.abc import Collection

from taxastream.domain.deployment import Deployments
from taxastream.storage.repository_set import RepositorySet


class DeploymentRedirects:
    """A former name is redirected until it is declared again."""

    def __init__(self, repositories: RepositorySet) -> None:
        self._repositories = repositories
        self._cached_table_version = -1
        self._cached_new_names: dict[str, str | None] = {}

    def find_new_names(self, names: Collection[str]) -> dict[str, str]:
        """Return the new name of each of `names` that is redirected. `predictions` is not refreshed."""
        deployments = self._repositories.deployments.load_deployments()
        table_version = self._repositories.deployments.loaded_version
        if table_version != self._cached_table_version:
            self._cached_table_version = table_version
            self._cached_new_names = {}
        for name in set(names) - deployments.keys() - self._cached_new_names.keys():
            self._cached_new_names[name] = self._find_new_name(name, deployments)
        return {name: new_name for name in names if (new_name := self._cached_new_names.get(name))}

    def _find_new_name(self, former_name: str, deployments: Deployments) -> str | None:
        new_names = [
            name for name, deployment in deployments.items() if former_name in deployment.former_names
        ]
        if not new_names or self._was_name_reused_in_format_1(former_name):
            return None
        return self._repositories.deployments.find_last_stored_name(new_names)

    def _was_name_reused_in_format_1(self, former_name: str) -> bool:
        """Table format 1 released a former name without a declaration, so another instrument may have it."""
        upgraded_at = self._repositories.aliases.created_at
        return self._repositories.predictions.has_arrivals_before(former_name, upgraded_at)
