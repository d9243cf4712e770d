"""The state of one analysis: a snapshot of the tables, a selection, and the relations built from them."""

from collections import defaultdict
from datetime import datetime
from functools import cached_property

from taxastream.analytics.selection import Selection
from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.taxa import load_label_resolver
from taxastream.catalog.taxonomy_files import read_taxonomy_for_labels
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment, Deployments, Outage
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import Connection
from taxastream.storage.repositories.deployments import parse_deployment_rows

UNCLASSIFIED_LABEL = "(unclassified)"
"""Stands for a null label in the relations. A model may have a real class that is named `unclassified`."""


class AnalysisSession(SqlSession):
    """Builds the relations of one `selection`. Create it with the functions of `session_factory`.

    Attributes:
        now: The time up to which live deployments have effort. It is no later than `selection.as_of`.
        should_pool_stations: Whether cameras that watch one location at the same time are one site, even
            if the selection is per deployment.
    """

    def __init__(
        self,
        connection: Connection,
        catalog: SqlCatalog,
        workspace: Workspace,
        selection: Selection,
        *,
        now: datetime,
        should_pool_stations: bool = False,
    ) -> None:
        super().__init__(connection, catalog)
        self.workspace = workspace
        self.selection = selection
        self.now = min(now, selection.as_of or now)
        self.should_pool_stations = should_pool_stations
        self._restricted_tables: set[str] = set()

    def restrict_table(self, table: str, predicate: str) -> None:
        """Hide the rows of the stored `table` that fail the SQL `predicate` from all relations."""
        if self._built_names:
            raise RuntimeError(f"Cannot restrict the table {table!r} after a relation has been built.")
        self._restricted_tables.add(table)
        unrestricted_view = self.get_unrestricted_view(table)
        self.connection.execute(
            f"""ALTER VIEW {table} RENAME TO {unrestricted_view};
                CREATE TEMP VIEW {table} AS FROM {unrestricted_view} WHERE {predicate}"""
        )

    def get_unrestricted_view(self, table: str) -> str:
        """Return the name of the view that has all rows of the stored `table`."""
        return f"{table}_before_restriction" if table in self._restricted_tables else table

    @cached_property
    def declared_deployments(self) -> Deployments:
        return parse_deployment_rows(self.fetch_table("FROM deployments"))

    @cached_property
    def localized_deployments(self) -> Deployments:
        """The declared deployments, with the UTC offsets of `solar_offsets`."""
        deployments = Deployments(self.declared_deployments)
        for name, utc_offset in self.fetch_rows("FROM solar_offsets"):
            deployments[name] = _replace_utc_offset(deployments[name], utc_offset)
        return deployments

    @cached_property
    def effective_deployments(self) -> Deployments:
        """The localized deployments, with `inferred_outages` added. Effort is computed from these."""
        outages_by_name = defaultdict(list)
        for name, start, end in self.fetch_rows("FROM inferred_outages"):
            outages_by_name[name].append(Outage(start=start, end=end))
        deployments = Deployments(self.localized_deployments)
        for name, inferred_outages in outages_by_name.items():
            outages = (*deployments[name].outages, *inferred_outages)
            deployments[name] = deployments[name].model_copy(update={"outages": outages})
        return deployments

    @cached_property
    def label_resolver(self) -> LabelResolver:
        """A resolver over the model versions in `deployment_models` and the selection's taxonomy."""
        versions = set(self.fetch_column("SELECT DISTINCT model_version FROM deployment_models"))
        registry = ModelRegistry(self.workspace)
        manifests = dict(sorted(registry.load_manifests(versions).items()))
        taxonomy = None
        if self.selection.taxonomy:
            labels = set(self.fetch_column("SELECT DISTINCT label FROM tallies WHERE label NOT NULL"))
            labels.discard(UNCLASSIFIED_LABEL)
            for manifest in manifests.values():
                labels.update(manifest.labels)
            if labels:
                taxonomy = read_taxonomy_for_labels(self.selection.taxonomy, sorted(labels))
        return load_label_resolver(
            self.connection, manifests, taxonomy, load_all_manifests=registry.load_manifests
        )


def _replace_utc_offset(deployment: Deployment, utc_offset: str) -> Deployment:
    """Return `deployment` at `utc_offset`. Dates that were given with a zone stay the same instants."""
    shifted = deployment.model_copy(update={"utc_offset": utc_offset})
    if not deployment.dates_have_zone:
        return shifted
    shifted_dates = {
        field_name: shifted.convert_to_local(deployment.convert_to_utc(local_time))
        for field_name, local_time in (("start", deployment.start), ("end", deployment.end))
        if local_time
    }
    return shifted.model_copy(update=shifted_dates)
