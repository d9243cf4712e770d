"""A session builds each relation once, on demand, from its file."""

import duckdb
import pyarrow as pa
import pytest

from taxastream.analytics.sql_session import SqlCatalog, SqlSession

SQL_TEXTS = {
    "numbers": "-- One row per number.\nCREATE TEMP TABLE numbers (number INT)",
    "large_numbers": """-- One row per large number.
-- requires: numbers
-- parameters: minimum
CREATE TEMP VIEW large_numbers AS FROM numbers WHERE number >= $minimum""",
    "optional_numbers": """-- One row per number, if enabled.
-- requires: numbers
-- build if: is_enabled
-- empty columns: number INT
CREATE TEMP TABLE optional_numbers AS FROM numbers""",
    "scaled_sum": """-- One row with an aggregate.
-- requires: large_numbers
-- parameters: factor
-- fragments: aggregate
SELECT {aggregate}(number) * $factor, {'text': '^x$'}.text FROM large_numbers""",
    "echo": "-- One row with a text.\n-- parameters: text\nCREATE TEMP VIEW echo AS SELECT $text AS text",
}


@pytest.fixture
def sql_directory(tmp_path):
    for name, text in SQL_TEXTS.items():
        (tmp_path / f"{name}.sql").write_text(text)
    return tmp_path


@pytest.fixture
def provider_calls():
    return []


@pytest.fixture
def session(sql_directory, provider_calls):
    def provide_numbers(_session):
        provider_calls.append("numbers")
        return [(1,), (2,), (3,)]

    catalog = SqlCatalog(
        sql_directory,
        parameters={"minimum": lambda _session: 2},
        fragments={"aggregate": "sum"},
        row_providers={"numbers": provide_numbers},
    )
    with duckdb.connect() as connection:
        yield SqlSession(connection, catalog)


def test_requirements_are_built_once_and_on_demand(session, provider_calls):
    assert provider_calls == []

    session.require("large_numbers", "numbers")
    session.require("large_numbers")

    assert provider_calls == ["numbers"]
    assert session.connection.execute("FROM large_numbers").fetchall() == [(2,), (3,)]


def test_inline_sql_requires_the_relations_that_it_reads(session):
    assert session.fetch_value("SELECT count(*) FROM large_numbers WHERE number > ?", 2) == 1


def test_query_takes_other_parameter_values_in_each_call(session):
    assert session.query_rows("scaled_sum", factor=2) == [(10, "^x$")]
    assert session.query_table("scaled_sum", factor=3)[0].to_pylist() == [15]


def test_parameter_of_a_view_is_bound_and_cannot_change(session):
    session.bind(text="O'Brien's {aggregate} $minimum")

    assert session.fetch_value("FROM echo") == "O'Brien's {aggregate} $minimum"
    with pytest.raises(ValueError, match="'text' already has a value"):
        session.bind(text="other")


@pytest.mark.parametrize(("is_enabled", "expected_calls"), [(True, ["numbers"]), (False, [])])
def test_false_condition_gives_an_empty_table_without_its_requirements(
    session, provider_calls, is_enabled, expected_calls
):
    session.bind(is_enabled=is_enabled)

    assert session.has_rows("SELECT number FROM optional_numbers") == is_enabled
    assert provider_calls == expected_calls


def test_table_without_a_provider_is_loaded_by_the_caller_exactly_once(sql_directory):
    with duckdb.connect() as connection:
        session = SqlSession(connection, SqlCatalog(sql_directory))
        with pytest.raises(LookupError, match="load_rows"):
            session.require("numbers")

        session.load_rows("numbers", pa.table({"value": [7]}))

        with pytest.raises(duckdb.CatalogException, match="already exists"):
            session.load_rows("numbers", [(8,)])
        assert session.fetch_column("FROM numbers") == [7]


def test_errors_name_the_missing_file_or_parameter(session):
    with pytest.raises(LookupError, match=r"no missing\.sql"):
        session.query_rows("missing")
    with pytest.raises(LookupError, match="'factor' has no value"):
        session.query_rows("scaled_sum")
    with pytest.raises(ValueError, match="is a query"):
        session.require("scaled_sum")


def test_catalog_cannot_redefine_a_name_of_its_parent(sql_directory):
    with pytest.raises(ValueError, match="already defines echo"):
        SqlCatalog(sql_directory, parent=SqlCatalog(sql_directory))
