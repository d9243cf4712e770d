"""The append-only table `taxon_changes`: the log of renames, merges and undos."""

from dataclasses import asdict

import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.domain.taxon_names import TaxonChange, TaxonNames
from taxastream.storage.current_names import parse_taxon_changes
from taxastream.storage.delta_tables import open_table, translate_damage_errors
from taxastream.storage.keyed_table import KeyedDeltaTable


class TaxonChangeRepository(KeyedDeltaTable):
    table_name = "taxon_changes"

    def append_change(self, change: TaxonChange) -> bool:
        """Store `change`, or return False if a concurrent writer has taken its position in the log."""
        return bool(self.append_rows([asdict(change)]))


def read_taxon_names(workspace: Workspace) -> TaxonNames:
    """Return the workspace's current names. No table is created."""
    table = open_table(workspace.tables, "taxon_changes")
    if table is None:
        return TaxonNames()
    with translate_damage_errors(workspace.tables, ["taxon_changes"]):
        return parse_taxon_changes(pa.table(table.scan()))
