"""The table `deployments`, with one row per declared deployment."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.storage.delta_tables import open_table
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.schemas import DEPLOYMENTS, conform_to_schema


class DeploymentRepository(KeyedDeltaTable):
    table_name = "deployments"
    _cached_version = -1
    _cached_deployments: Deployments

    def load_deployments(self) -> Deployments:
        """Refresh, and return all declarations. They are parsed once per table version."""
        version = self.refresh()
        if version != self._cached_version:
            self._cached_deployments = parse_deployment_rows(self.read_rows())
            self._cached_version = version
        return self._cached_deployments

    def store_deployments(self, deployments: Iterable[Deployment]) -> None:
        """Add or replace declarations, and nothing else. See `RepositorySet.declare_deployments`."""
        self.upsert_table(build_deployment_rows(deployments))

    def find_last_stored_name(self, names: Sequence[str]) -> str:
        """Return the one of `names` whose declaration changed last, or the first if none is declared."""
        rows = self.read_by_keys(names, ["name", "stored_at"]).to_pylist()
        if not rows:
            return names[0]
        return max(rows, key=lambda row: row["stored_at"])["name"]


def read_declared_deployments(workspace: Workspace) -> Deployments:
    table = open_table(workspace.tables, "deployments")
    if table is None:
        return Deployments()
    return parse_deployment_rows(conform_to_schema(pa.table(table.scan()), DEPLOYMENTS))


def build_deployment_rows(deployments: Iterable[Deployment]) -> pa.Table:
    rows = [deployment.model_dump(mode="json") for deployment in deployments]
    return pa.Table.from_pylist(rows, DEPLOYMENTS)


def parse_deployment_rows(rows: pa.Table) -> Deployments:
    deployments = map(Deployment.model_validate, rows.drop_columns("stored_at").to_pylist())
    return Deployments({deployment.name: deployment for deployment in deployments})
