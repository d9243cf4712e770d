"""The Python API for ecologists: each figure of the command line, as an Arrow table."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from taxastream.analytics import figures
from taxastream.analytics.caveats import list_caveats
from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.query import run_query

__all__ = ["Selection", "Survey", "UserError"]

_DEFAULT_SELECTION = Selection()
_MAX_PRECISION = 10


class Survey:
    """Computes figures from a workspace. docs/ecology.md defines their columns.

    Each call reads the current tables, and logs what its figure excludes as warnings to `taxastream`.
    """

    def __init__(self, workspace: Workspace | Path | str) -> None:
        self._workspace = workspace if isinstance(workspace, Workspace) else Workspace.open(Path(workspace))

    def counts(self, selection: Selection = _DEFAULT_SELECTION, sparse: bool = False) -> pa.Table:
        """Return abundance with its effort and errors. If `sparse`, taxa that were not seen get no row."""
        with self._open_session(selection) as session:
            return figures.compute_counts(session, is_sparse=sparse)

    def diversity(self, selection: Selection = _DEFAULT_SELECTION) -> pa.Table:
        """Return richness, Shannon's H in nats and Simpson's 1 - D."""
        with self._open_session(selection) as session:
            return figures.compute_diversity(session)

    def dissimilarity(self, selection: Selection = _DEFAULT_SELECTION, all_pairs: bool = False) -> pa.Table:
        """Return Bray-Curtis between each sampled period and the next, or between `all_pairs` of periods."""
        with self._open_session(selection) as session:
            return figures.compute_dissimilarity(session, should_compare_all_pairs=all_pairs)

    def activity(self, selection: Selection = _DEFAULT_SELECTION) -> pa.Table:
        """Return each taxon's counts by the hour of the local day. `selection.by` is ignored."""
        with self._open_session(replace(selection, by="hour-of-day")) as session:
            return figures.compute_activity(session)

    def sizes(self, selection: Selection = _DEFAULT_SELECTION) -> pa.Table:
        """Return counts by equivalent diameter, of the images whose pixel size is known."""
        with self._open_session(selection) as session:
            return figures.compute_size_distribution(session)

    def detection_history(
        self, taxon: str, selection: Selection = _DEFAULT_SELECTION, occasion_days: int = 7
    ) -> pa.Table:
        """Return one row per location, with 1, 0 or null for each occasion, and then the effort in each."""
        with self._open_session(replace(selection, by="day", rank=None, per="location")) as session:
            return figures.compute_detection_history(session, taxon, occasion_days)

    def audits_needed(self, precision: float, selection: Selection = _DEFAULT_SELECTION) -> pa.Table:
        """Return the further audit answers that bring each half-width to `precision` times its count."""
        if not 0 < precision <= _MAX_PRECISION:
            raise UserError(
                f"precision must be above 0 and at most {_MAX_PRECISION}, not {precision:g}. "
                "Pass a share of the count, such as 0.2."
            )
        with self._open_session(selection) as session:
            return figures.forecast_audit_sizes(session, precision)

    def sql(self, query: str, as_of: datetime | None = None) -> pa.Table:
        """Run a DuckDB `query` on the stored tables. `as_of` is read like `Selection.as_of`."""
        return run_query(self._workspace, query, Selection(as_of=as_of).as_of)

    @contextmanager
    def _open_session(self, selection: Selection) -> Generator[AnalysisSession]:
        with open_analysis_session(self._workspace, selection, should_pool_stations=True) as session:
            for caveat in list_caveats(session):
                logger.warning(caveat)
            yield session
