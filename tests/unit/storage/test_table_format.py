import pytest
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.maintenance import maintain_tables
from taxastream.storage.query import run_query
from taxastream.storage.schemas import FORMAT_PROPERTY, SCHEMAS


@pytest.mark.parametrize("newer_table_name", SCHEMAS)
def test_table_of_a_newer_format_is_refused_by_readers_writers_and_maintenance(tmp_path, newer_table_name):
    class TableUnderTest(KeyedDeltaTable):
        table_name = newer_table_name

    workspace = Workspace.open(tmp_path)
    already_open_table = TableUnderTest(workspace.tables)
    assert already_open_table.delta.metadata().configuration[FORMAT_PROPERTY] == "2"

    delta_table = DeltaTable(workspace.tables / newer_table_name)
    delta_table.alter.set_table_properties({FORMAT_PROPERTY: "3"}, raise_if_not_exists=False)

    for operation in (
        lambda: TableUnderTest(workspace.tables),
        lambda: already_open_table.write_marker("p0", 1),
        lambda: already_open_table.remove_rows("true"),
        lambda: run_query(workspace, f"from {newer_table_name}"),
        lambda: maintain_tables(workspace),
    ):
        with pytest.raises(UserError, match=r"format 3.*Upgrade"):
            operation()


@pytest.mark.parametrize("table_name", ["decisions", "backfill", "alerts"])
def test_table_created_by_a_newer_release_is_refused(tmp_path, table_name):
    workspace = Workspace.open(tmp_path)
    DeltaTable.create(
        workspace.tables / table_name,
        SCHEMAS[table_name],
        configuration={FORMAT_PROPERTY: "99"},
        raise_if_key_not_exists=False,
    )
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        run_query(workspace, f"from {table_name}")
