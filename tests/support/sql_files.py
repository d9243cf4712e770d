"""Checks that no `.sql` file depends on what a session has built before it."""

from contextlib import suppress

import duckdb


def assert_requirable_alone(catalog, open_session):
    """Build each relation of `catalog.directory`, and bind each query, in a new session of its own.

    A file that another file requires is built as part of that one. tests/unit/analytics/test_sql_headers.py
    checks that its header declares all that it reads.

    Args:
        open_session: Returns a context manager for a session with `catalog`. It must bind the parameters of
            relations that have no provider. A query that takes parameters per call is not bound; only its
            requirements are built.
    """
    paths = sorted(catalog.directory.glob("*.sql"))
    files = [catalog.load_file(path.stem) for path in paths]
    required_names = {name for file in files if not file.condition_parameter for name in file.requirements}
    for path in paths:
        if path.stem in required_names:
            continue
        with open_session() as session:
            # On a few rows the optimizer costs more than it saves, and it cannot affect name resolution.
            session.connection.execute("PRAGMA disable_optimizer; SET threads = 1")
            _load_empty_caller_tables(session)
            try:
                _require_file(session, catalog.load_file(path.stem))
            except Exception as error:
                error.add_note(f"This happened while requiring {path} on its own.")
                raise


def _require_file(session, file):
    if file.is_relation:
        session.require(file.name)
        return
    session.require(*file.requirements)
    if set(file.parameter_names) <= session.catalog.parameters.keys():
        session.connection.execute(f"DESCRIBE {session.render_query(file.name)}")


def _load_empty_caller_tables(session):
    """Create the tables that a caller fills with `load_rows`, unless it has done so."""
    for name in session.catalog.paths.keys() - session.catalog.row_providers.keys():
        if session.catalog.load_file(name).is_filled_by_python:
            with suppress(duckdb.CatalogException):
                session.load_rows(name, [])
