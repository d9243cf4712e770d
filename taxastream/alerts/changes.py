"""Finds the deployments and days that have changed since the last check.

New rows are selected by their write timestamp. A writer whose clock stepped back, or differs from ours,
stamps rows outside that window. So each check also counts the rows outside the window, and reads all recent
captures again if that count has grown.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from taxastream.alerts.sessions import (
    ALERTS_CATALOG,
    HISTORY_DURATION,
    MAX_CAPTURE_LEAD,
    MAX_WRITE_LEAD,
    CheckContext,
    build_untimed_predicate,
)
from taxastream.alerts.state import CheckProgress
from taxastream.analytics.sql_session import SqlSession
from taxastream.storage.query import open_connection

APPENDED_TABLES = ("predictions", "samples", "labels", "rejects")
"""The tables whose new rows are selected by their write timestamp."""
# Writers' clocks differ a little, and a row is stamped before it is committed.
_WINDOW_OVERLAP = timedelta(seconds=30)


@dataclass(frozen=True)
class ChangeSet:
    is_full_scan: bool
    """All recent captures count as new, whenever they were stored."""
    stored_until: datetime
    """The cursor of the next check."""
    skipped_row_counts: dict[str, int]
    """By table, the rows that the next check's window does not cover."""
    first_changed_times: dict[str, datetime]
    """By deployment, the earliest capture time whose figures may have changed."""
    new_capture_times: dict[str, list[datetime]]
    """By deployment, the last new capture of each hour."""
    untimed_deployment_names: set[str]
    """The deployments with a new or relabelled image that has no usable capture time."""


def read_changes(context: CheckContext, progress: CheckProgress, *, is_full_scan: bool) -> ChangeSet:
    """Return the changes after `progress.stored_until`, among the captures of the last `HISTORY_DAYS`."""
    with open_connection(context.workspace, APPENDED_TABLES) as connection:
        session = SqlSession(connection, ALERTS_CATALOG)
        system_time = context.clock.now()
        cursor = progress.stored_until
        # Rows that a wrong clock stamped far ahead would otherwise be read again by every check.
        window_end = system_time + MAX_WRITE_LEAD
        session.bind(write_window_start=cursor and cursor - _WINDOW_OVERLAP, write_window_end=window_end)

        # The cursor never passes the system time, where the next rows will be stamped.
        [(latest_write_time,)] = session.query_rows("latest_write_time")
        next_cursor = min(latest_write_time or cursor or system_time, system_time)

        is_cursor_usable = cursor is not None and cursor <= system_time
        # Without a stored count for a table, missed rows cannot be ruled out.
        has_missed_rows = any(name not in progress.skipped_row_counts for name in APPENDED_TABLES)
        next_skipped_counts = dict.fromkeys(APPENDED_TABLES, 0)
        skipped_rows = session.query_rows(
            "skipped_row_counts", next_window_start=next_cursor - _WINDOW_OVERLAP
        )
        for table_name, skipped_count, next_skipped_count in skipped_rows:
            next_skipped_counts[table_name] = next_skipped_count
            if skipped_count > progress.skipped_row_counts.get(table_name, 0):
                has_missed_rows = True

        is_full_scan = is_full_scan or has_missed_rows or not is_cursor_usable
        session.bind(is_full_scan=is_full_scan)
        first_changed_times, new_capture_times = _read_changed_times(session, context.now)
        return ChangeSet(
            is_full_scan=is_full_scan,
            stored_until=next_cursor,
            skipped_row_counts=next_skipped_counts,
            first_changed_times=first_changed_times,
            new_capture_times=new_capture_times,
            untimed_deployment_names=_find_untimed_deployments(session, context),
        )


def _read_changed_times(
    session: SqlSession, now: datetime
) -> tuple[dict[str, datetime], dict[str, list[datetime]]]:
    """Return `ChangeSet.first_changed_times` and `ChangeSet.new_capture_times`."""
    first_changed_times: dict[str, datetime] = {}
    new_capture_times = defaultdict(list)
    changed_hours = session.query_rows(
        "changed_hours", min_capture_time=now - HISTORY_DURATION, max_capture_time=now + MAX_CAPTURE_LEAD
    )
    for name, is_new_capture, first_time, last_time in changed_hours:
        first_changed_times[name] = min(first_time, first_changed_times.get(name, first_time))
        if is_new_capture:
            new_capture_times[name].append(last_time.astimezone(UTC))
    return first_changed_times, dict(new_capture_times)


def _find_untimed_deployments(session: SqlSession, context: CheckContext) -> set[str]:
    # An image without a capture time can raise only a sighting.
    if not context.workspace.settings.alerts.watch:
        return set()
    is_untimed = build_untimed_predicate(context)
    return set(
        session.fetch_column(f"SELECT DISTINCT deployment FROM changed_predictions WHERE {is_untimed}")
    )
