"""The counts of one deployment as time series, and the selections that a chart and its points stand for."""

import threading
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Literal

import pyarrow as pa
from cachetools import LRUCache
from dateutil.relativedelta import relativedelta

from taxastream.analytics.caveats import list_caveats
from taxastream.analytics.figures import compute_counts
from taxastream.analytics.hourly_rollup import HourlyRollup
from taxastream.analytics.local_time import PERIOD_FORMATS
from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import ANALYTICS_CATALOG, open_analysis_session
from taxastream.analytics.sql_session import SqlCatalog
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.delta_tables import read_table_version
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.schemas import CORE_SCHEMAS, Row

CHART_CATALOG = SqlCatalog(Path(__file__).parent / "sql" / "abundance_chart", parent=ANALYTICS_CATALOG)

ChartInterval = Literal["hour", "day", "week", "month"]

_MAX_CACHED_CHARTS = 12
_INTERVAL_LENGTHS = {
    "hour": relativedelta(hours=1),
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "month": relativedelta(months=1),
}


@dataclass(frozen=True)
class AbundanceChart:
    counts: pa.Table
    """The result of `taxastream counts` for the selection."""
    periods: list[str]
    """The time axis, with no period missing."""
    model_versions: list[str | None]
    """For each period, the space-separated versions that classified its images."""
    series: list[Row]
    """The rows of chart_series.sql."""
    caveats: list[str]


def build_range_selection(
    workspace: Workspace,
    rollup: HourlyRollup,
    deployment: str,
    interval: ChartInterval,
    day_count: int,
    last_day: date | None = None,
    rank: str | None = None,
) -> Selection:
    """Select the `day_count` days up to `last_day`, extended back to the start of a period.

    A `day_count` of 0 has no lower bound. Without `last_day`, the days are counted back from the last image.
    """
    until = datetime.combine(last_day, time.min) + timedelta(days=1) if last_day else None
    last_captured_at = rollup.load_snapshot().get_activity(deployment).last_captured_at
    if last_captured_at and not last_day:
        last_day = read_declared_deployments(workspace)[deployment].convert_to_local(last_captured_at).date()

    since = None
    if day_count and last_day:
        first_day = last_day - timedelta(days=day_count - 1)
        if interval == "week":
            first_day -= timedelta(days=first_day.weekday())
        elif interval == "month":
            first_day = first_day.replace(day=1)
        since = datetime.combine(first_day, time.min)
    return Selection(by=interval, rank=rank, deployments=[deployment], since=since, until=until)


def build_period_selection(
    deployment: str, interval: ChartInterval, period: str, rank: str | None = None
) -> Selection:
    """Select the one period that `period` names, such as "2024-05" for the interval "month"."""
    try:
        since = datetime.strptime(period, PERIOD_FORMATS[interval])
        until = since + _INTERVAL_LENGTHS[interval]
        return Selection(by=interval, rank=rank, deployments=[deployment], since=since, until=until)
    except (ValueError, OverflowError) as error:
        raise UserError(f"{period!r} is not the name of a period. Click a point of the chart.") from error


class AbundanceChartCache:
    """Keeps recent charts until a table changes. Thread-safe."""

    def __init__(self, workspace: Workspace, clock: Clock = SYSTEM_CLOCK) -> None:
        self._workspace = workspace
        self._clock = clock
        self._lock = threading.Lock()
        self._charts: LRUCache[Hashable, AbundanceChart] = LRUCache(_MAX_CACHED_CHARTS)

    def load_chart(self, selection: Selection) -> AbundanceChart:
        """Return the chart of `selection`, which must name one deployment and group by a `ChartInterval`."""
        cache_key = self._build_cache_key(selection)
        with self._lock:
            chart = self._charts.get(cache_key)
        if chart is None:
            chart = _compute_chart(self._workspace, selection, self._clock)
            with self._lock:
                self._charts[cache_key] = chart
        return chart

    def _build_cache_key(self, selection: Selection) -> Hashable:
        table_versions = tuple(
            read_table_version(self._workspace.tables, name) for name in CORE_SCHEMAS if name != "images"
        )
        # A live deployment's effort grows with time, even while no table changes.
        is_live = read_declared_deployments(self._workspace)[selection.deployments[0]].live
        current_minute = self._clock.now().replace(second=0, microsecond=0) if is_live else None
        return selection, table_versions, current_minute


def _compute_chart(workspace: Workspace, selection: Selection, clock: Clock) -> AbundanceChart:
    with open_analysis_session(workspace, selection, catalog=CHART_CATALOG, clock=clock) as session:
        counts = compute_counts(session)
        caveats = list_caveats(session)
        series = session.query_table("chart_series").to_pylist()
        versions_by_period = dict(
            session.fetch_rows(
                "SELECT period, max(model_versions) FROM cell_summaries WHERE period NOT NULL GROUP BY period"
            )
        )
        untimed_count = session.fetch_value("SELECT sum(prediction_count) FROM tallies WHERE period IS NULL")
    if untimed_count:
        caveats.append(f"Images with no capture time, which are in no chart: {untimed_count:,}.")
    periods = _list_consecutive_periods(versions_by_period, selection.by)
    model_versions = [versions_by_period.get(period) for period in periods]
    return AbundanceChart(counts, periods, model_versions, series, caveats)


def _list_consecutive_periods(periods: Collection[str], interval: str) -> list[str]:
    """Return every period from the first of `periods` to the last.

    With no known effort, a period without images has no row. It is still a gap on the time axis.
    """
    if not periods:
        return []
    period_format = PERIOD_FORMATS[interval]
    period_start = datetime.strptime(min(periods), period_format)
    last_start = datetime.strptime(max(periods), period_format)
    consecutive_periods = []
    while period_start <= last_start:
        consecutive_periods.append(period_start.strftime(period_format))
        period_start += _INTERVAL_LENGTHS[interval]
    return consecutive_periods
