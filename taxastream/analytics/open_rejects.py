"""Counts the open rejects repeatedly, without joining all rejects to all predictions each time."""

import threading
from collections import Counter, defaultdict
from datetime import datetime, timedelta

import pyarrow as pa

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import Connection, open_connection

# `stored_at` is set before a row's commit, and perhaps by another machine's clock.
_STORED_AT_TOLERANCE = timedelta(minutes=15)


class OpenRejectCounter:
    """A reject is open until its image has a prediction. Thread-safe."""

    def __init__(self, workspace: Workspace, clock: Clock = SYSTEM_CLOCK) -> None:
        self._workspace = workspace
        self._clock = clock
        self._lock = threading.Lock()
        self._open_ids: set[str] = set()
        self._closed_ids: set[str] = set()
        self._checked_at = clock.now()

    def count_by_reason(self) -> dict[str, Counter[str]]:
        """Return, by deployment, the number of open rejects for each reason."""
        if not table_exists(self._workspace.tables, "rejects"):
            return {}
        with self._lock:
            started_at = self._clock.now()
            with open_connection(self._workspace, ["predictions", "rejects"]) as connection:
                rejects = connection.sql("SELECT image_id, deployment, reason FROM rejects").fetchall()
                candidate_ids = {image_id for image_id, _, _ in rejects} - self._closed_ids
                self._closed_ids |= _find_classified_ids(connection, candidate_ids - self._open_ids)
                # Only a newer prediction can have closed a reject that was open at the last check.
                self._closed_ids |= _find_classified_ids(
                    connection, candidate_ids & self._open_ids, self._checked_at - _STORED_AT_TOLERANCE
                )
            self._open_ids = candidate_ids - self._closed_ids
            self._checked_at = started_at

            reason_counts: dict[str, Counter[str]] = defaultdict(Counter)
            for image_id, deployment, reason in rejects:
                if image_id in self._open_ids:
                    reason_counts[deployment][reason] += 1
            return dict(reason_counts)


def _find_classified_ids(
    connection: Connection, image_ids: set[str], stored_since: datetime | None = None
) -> set[str]:
    if not image_ids:
        return set()
    connection.register("requested_images", pa.table({"image_id": list(image_ids)}))
    # The id range and the time let the scan skip whole files.
    rows = connection.execute(
        """SELECT image_id FROM predictions SEMI JOIN requested_images USING (image_id)
           WHERE image_id BETWEEN $1 AND $2 AND ($3::TIMESTAMPTZ IS NULL OR stored_at >= $3::TIMESTAMPTZ)""",
        [min(image_ids), max(image_ids), stored_since],
    )
    return {image_id for (image_id,) in rows.fetchall()}
