"""Builds DuckDB relations on demand from `.sql` files that declare their dependencies.

A file `NAME.sql` holds a header comment and one statement. `CREATE TEMP TABLE|VIEW|MACRO NAME` defines a
relation, which is built at most once per session and never modified. Any other statement is a query.

    -- One row per deployment with images since `since`.
    --
    -- requires: predictions
    -- parameters: since
    CREATE TEMP TABLE active_deployments AS
    SELECT DISTINCT deployment FROM predictions WHERE captured_at >= $since

The header's fields are:

    requires        The relations, macros and stored tables that the statement reads.
    parameters      Each `$name` in the statement. Values are bound, never formatted into the text.
    fragments       Each `{name}` in the statement, which is replaced by SQL that Python generates.
    build if        A parameter. If its value is false or empty, the relation is an empty table and its
                    requirements are not built, which saves the time to plan them.
    empty columns   The column definitions of that empty table.

A `CREATE TEMP TABLE NAME (columns)` without a query is filled by a row provider or by `SqlSession.load_rows`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from taxastream.storage.query import Connection

type Rows = Iterable[tuple[Any, ...]] | pa.Table
"""A table's values, matched to its columns by position."""
type Provider[Value] = Callable[[Any], Value]
"""A function of the session, which is of the `SqlSession` subclass that its catalog is used with."""

_HEADER_FIELD = re.compile(r"-- (requires|parameters|fragments|build if|empty columns): (.+)")
_CREATE_CLAUSE = re.compile(r"CREATE TEMP (?:TABLE|VIEW|MACRO) \w+")
_COLUMN_LIST_CLAUSE = re.compile(r"CREATE TEMP TABLE \w+ \(")
_PLACEHOLDER = re.compile(r"\$(?P<parameter>\w+)|\{(?P<fragment>\w+)\}")
_TABLE_REFERENCE = re.compile(r"\b(?:FROM|JOIN)\s+(\w+)", re.IGNORECASE)


@dataclass(frozen=True)
class SqlFile:
    name: str
    statement: str
    requirements: tuple[str, ...]
    parameter_names: tuple[str, ...]
    fragment_names: tuple[str, ...]
    condition_parameter: str | None
    empty_columns: str

    @property
    def is_relation(self) -> bool:
        return bool(_CREATE_CLAUSE.match(self.statement))

    @property
    def is_filled_by_python(self) -> bool:
        return bool(_COLUMN_LIST_CLAUSE.match(self.statement))


def read_sql_file(path: Path) -> SqlFile:
    lines = path.read_text(encoding="utf-8").splitlines()
    header_length = next(index for index, line in enumerate(lines) if line and not line.startswith("--"))
    fields: dict[str, list[str]] = defaultdict(list)
    for line in lines[:header_length]:
        if match := _HEADER_FIELD.fullmatch(line):
            field_name, values = match.groups()
            fields[field_name] += filter(None, map(str.strip, values.split(",")))
    return SqlFile(
        name=path.stem,
        statement="\n".join(lines[header_length:]).rstrip().removesuffix(";"),
        requirements=tuple(fields["requires"]),
        parameter_names=tuple(fields["parameters"]),
        fragment_names=tuple(fields["fragments"]),
        condition_parameter=next(iter(fields["build if"]), None),
        empty_columns=", ".join(fields["empty columns"]),
    )


class SqlCatalog:
    """The `.sql` files of one directory and of `parent`, with the Python that supplies their inputs.

    Args:
        parameters: By name, a constant or a provider of the value.
        fragments: By name, SQL text or a provider of it.
        row_providers: By name, the provider of a table that is defined only by its columns.
        preconditions: By name, a function that raises if that relation must not be built.
    """

    def __init__(
        self,
        directory: Path,
        *,
        parent: SqlCatalog | None = None,
        parameters: Mapping[str, object] | None = None,
        fragments: Mapping[str, str | Provider[str]] | None = None,
        row_providers: Mapping[str, Provider[Rows]] | None = None,
        preconditions: Mapping[str, Provider[None]] | None = None,
    ) -> None:
        self.directory = directory
        self.parameters = dict(parameters or {})
        self.fragments = dict(fragments or {})
        self.row_providers = dict(row_providers or {})
        self.preconditions = dict(preconditions or {})
        self.paths = {path.stem: path for path in directory.glob("*.sql")}
        if parent:
            self.parameters = _merge_unique(parent.parameters, self.parameters)
            self.fragments = _merge_unique(parent.fragments, self.fragments)
            self.row_providers = _merge_unique(parent.row_providers, self.row_providers)
            self.preconditions = _merge_unique(parent.preconditions, self.preconditions)
            self.paths = _merge_unique(parent.paths, self.paths)
        self._files: dict[str, SqlFile] = {}

    def load_file(self, name: str) -> SqlFile:
        if name not in self.paths:
            raise LookupError(f"There is no {name}.sql in {self.directory} or in a parent catalog.")
        if name not in self._files:
            self._files[name] = read_sql_file(self.paths[name])
        return self._files[name]


def _merge_unique[Value](inherited: dict[str, Value], added: dict[str, Value]) -> dict[str, Value]:
    if duplicate_names := inherited.keys() & added.keys():
        raise ValueError(f"The parent catalog already defines {', '.join(sorted(duplicate_names))}.")
    return inherited | added


class SqlSession:
    """Builds the relations of `catalog` on `connection`, which no other session may share."""

    def __init__(self, connection: Connection, catalog: SqlCatalog) -> None:
        self.connection = connection
        self.catalog = catalog
        self._built_names: set[str] = set()
        self._parameter_values: dict[str, object] = {}
        self._variable_names: set[str] = set()

    def require(self, *names: str) -> None:
        """Build the named relations and their requirements, unless they exist.

        A name that the catalog lacks is taken for a stored table, which the connection must have opened.
        """
        for name in names:
            if name in self.catalog.paths and name not in self._built_names:
                self._build_relation(self.catalog.load_file(name))

    def bind(self, **values: object) -> None:
        """Set parameters for the rest of the session. None may have a value or a provider already."""
        for name, value in values.items():
            if name in self._parameter_values or name in self.catalog.parameters:
                raise ValueError(f"The SQL parameter {name!r} already has a value.")
            self._parameter_values[name] = value

    def load_rows(self, name: str, rows: Rows) -> None:
        """Build the table `name`, whose file lists only its columns, from `rows`."""
        if not isinstance(rows, pa.Table):
            columns = zip(*rows, strict=True)
            rows = pa.table({str(index): column for index, column in enumerate(columns)})
        self.connection.execute(self._render_statement(self.catalog.load_file(name)))
        if len(rows):
            self.connection.register("provided_rows", rows)
            self.connection.execute(f"INSERT INTO {name} FROM provided_rows")
            self.connection.unregister("provided_rows")
        self._built_names.add(name)

    def render_query(self, name: str) -> str:
        """Return the text of the query file `name`, ready to run on `connection`."""
        return self._render_statement(self.catalog.load_file(name))

    def query_table(self, name: str, /, **parameters: object) -> pa.Table:
        """Run the query file `name`. The values of `parameters` hold for this call only."""
        statement = self._render_statement(self.catalog.load_file(name), parameters.keys())
        return self.connection.sql(statement, params=parameters or None).to_arrow_table()

    def query_rows(self, name: str, /, **parameters: object) -> list[tuple[Any, ...]]:
        statement = self._render_statement(self.catalog.load_file(name), parameters.keys())
        return self.connection.execute(statement, parameters).fetchall()

    def fetch_table(self, sql: str, *parameters: object) -> pa.Table:
        """Run inline `sql`, after building each relation that it names after FROM or JOIN."""
        self._require_referenced_relations(sql)
        return self.connection.sql(sql, params=parameters or None).to_arrow_table()

    def fetch_rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        self._require_referenced_relations(sql)
        return self.connection.execute(sql, parameters).fetchall()

    def fetch_column(self, sql: str, *parameters: object) -> list[Any]:
        return [value for (value,) in self.fetch_rows(sql, *parameters)]

    def fetch_value(self, sql: str, *parameters: object) -> Any:
        [value] = self.fetch_column(sql, *parameters)
        return value

    def has_rows(self, sql: str, *parameters: object) -> bool:
        return bool(self.fetch_rows(f"SELECT 1 FROM ({sql}) LIMIT 1", *parameters))

    def get_parameter(self, name: str) -> Any:
        """Return the session's value of the parameter `name`. Its provider runs at most once."""
        if name not in self._parameter_values:
            if name not in self.catalog.parameters:
                raise LookupError(f"The SQL parameter {name!r} has no value. Pass it, or call `bind`.")
            self._parameter_values[name] = self._evaluate_provider(self.catalog.parameters[name])
        return self._parameter_values[name]

    def _build_relation(self, file: SqlFile) -> None:
        if not file.is_relation:
            raise ValueError(f"{file.name}.sql is a query, so it cannot be required. Call `query_table`.")
        if precondition := self.catalog.preconditions.get(file.name):
            precondition(self)
        if file.condition_parameter and not self.get_parameter(file.condition_parameter):
            self.connection.execute(f"CREATE TEMP TABLE {file.name} ({file.empty_columns})")
        elif not file.is_filled_by_python:
            self.connection.execute(self._render_statement(file))
        elif row_provider := self.catalog.row_providers.get(file.name):
            self.load_rows(file.name, row_provider(self))
        else:
            raise LookupError(f"The table {file.name!r} has no row provider. Call `load_rows` first.")
        self._built_names.add(file.name)

    def _render_statement(self, file: SqlFile, call_parameter_names: Collection[str] = ()) -> str:
        """Build the requirements of `file`, and replace each placeholder but `call_parameter_names`."""
        self.require(*file.requirements)

        def replace_placeholder(match: re.Match[str]) -> str:
            if match["fragment"] in file.fragment_names:
                return str(self._evaluate_provider(self.catalog.fragments[match["fragment"]]))
            if match["parameter"] in file.parameter_names and match["parameter"] not in call_parameter_names:
                return self._bind_variable(match["parameter"])
            return match[0]

        return _PLACEHOLDER.sub(replace_placeholder, file.statement)

    def _bind_variable(self, name: str) -> str:
        """Return SQL that reads the parameter `name`.

        Views and macros take no prepared parameters, but they can read variables. DuckDB folds those to
        constants before it plans, so file pruning still applies and a false branch costs nothing.
        """
        if name not in self._variable_names:
            self.connection.execute(f'SET VARIABLE "{name}" = ?', [self.get_parameter(name)])
            self._variable_names.add(name)
        return f"getvariable('{name}')"

    def _evaluate_provider(self, provider_or_constant: object) -> object:
        return provider_or_constant(self) if callable(provider_or_constant) else provider_or_constant

    def _require_referenced_relations(self, sql: str) -> None:
        self.require(*_TABLE_REFERENCE.findall(sql))
