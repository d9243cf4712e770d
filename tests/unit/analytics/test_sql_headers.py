"""The header of every `.sql` file in the library describes its statement exactly."""

import re
from pathlib import Path

import pytest

import taxastream
from taxastream.analytics.sql_session import read_sql_file
from taxastream.storage.schemas import SCHEMAS

LIBRARY_DIRECTORY = Path(taxastream.__file__).parent
FILES_BY_PATH = {path: read_sql_file(path) for path in sorted(LIBRARY_DIRECTORY.rglob("*.sql"))}
STORED_NAMES = {*SCHEMAS, "current_labels", "open_rejects"}
RELATION_NAMES = {file.name for file in FILES_BY_PATH.values() if file.is_relation}
MACRO_NAMES = {file.name for file in FILES_BY_PATH.values() if file.statement.startswith("CREATE TEMP MACRO")}


def strip_comments_and_literals(sql):
    return re.sub(r"--[^\n]*|'[^']*'", " ", sql)


def find_read_relations(file):
    """Return the relations after FROM or JOIN, the called macros, and the relations passed to them."""
    sql = strip_comments_and_literals(file.statement)
    sql = re.sub(r"^CREATE TEMP \w+ \w+", "", sql)
    names = set(re.findall(r"(?<!DISTINCT )\b(?:FROM|JOIN)\s+(\w+)", sql))
    for macro_name in MACRO_NAMES:
        for arguments in re.findall(rf"\b{macro_name}\(([^()]*)", sql):
            names.add(macro_name)
            if re.search(rf"(?:FROM|JOIN)\s+{macro_name}\(", sql):
                names.update(argument.strip() for argument in arguments.split(","))
    cte_names = re.findall(
        r"(?:WITH|RECURSIVE|,)\s+(\w+)(?: \([\w, ]+\))? AS (?:(?:NOT )?MATERIALIZED )?\(", sql
    )
    return (names - set(cte_names)) & (RELATION_NAMES | STORED_NAMES)


@pytest.fixture(params=FILES_BY_PATH, ids=lambda path: str(path.relative_to(LIBRARY_DIRECTORY)))
def sql_path(request):
    return request.param


def test_header_declares_exactly_what_the_statement_uses(sql_path):
    file = FILES_BY_PATH[sql_path]
    sql = strip_comments_and_literals(file.statement)

    assert sorted(file.requirements) == sorted(find_read_relations(file))
    assert sorted(file.parameter_names) == sorted(set(re.findall(r"\$(\w+)", sql)))
    assert sorted(file.fragment_names) == sorted(set(re.findall(r"\{(\w+)\}", sql)))
    assert bool(file.condition_parameter) == bool(file.empty_columns)


def test_each_file_is_one_described_statement_that_modifies_nothing():
    for path, file in FILES_BY_PATH.items():
        sql = strip_comments_and_literals(file.statement)

        assert re.match(r"-- [A-Z`]", path.read_text()), f"{path} starts with no description"
        assert not re.search(r";|\b(UPDATE|DELETE|INSERT|ALTER|DROP|OR REPLACE)\b", sql), path
        if sql.startswith("CREATE"):
            assert re.match(rf"CREATE TEMP (TABLE|VIEW|MACRO) {file.name}\b", sql), path
