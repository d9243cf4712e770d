"""Per-deployment statistics of `predictions`, kept current at the cost of reading each data file once."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.core.workspace import Workspace
from taxastream.domain.records import CAMERA
from taxastream.storage.delta_tables import TableVersion, open_table
from taxastream.storage.query import build_parquet_scan, list_local_data_files, open_connection

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _build_prediction_scan(session: SqlSession) -> str:
    """Return SQL for the rows of the session's `data_file_paths`, or of the whole table if that is None."""
    paths = session.get_parameter("data_file_paths")
    return "(SELECT *, 0 AS file_index FROM predictions)" if paths is None else build_parquet_scan(paths)


HOURLY_ROLLUP_CATALOG = SqlCatalog(
    Path(__file__).parent / "sql" / "hourly_rollup",
    parameters={"camera_instrument": CAMERA},
    fragments={"prediction_scan": _build_prediction_scan},
)


@dataclass(frozen=True)
class DeploymentActivity:
    """A row of deployment_activity.sql. The defaults describe a deployment with no image."""

    deployment: str
    image_count: int = 0
    first_hour: datetime | None = None
    last_captured_at: datetime | None = None
    last_classified_at: datetime | None = None
    lag_s: float | None = None
    """The time from the capture of the last image to its classification."""
    recent_images_per_hour: float | None = None
    recent_mean_agreement: float | None = None
    mean_agreement: float | None = None
    has_camera_images: bool | None = None
    last_model_version: str | None = None
    backlog_count: int = 0
    """The images that were stored with no model, including frames that a detector has labelled."""


@dataclass(frozen=True)
class RollupSnapshot:
    """Both mappings are by deployment, and omit those with no image."""

    activities: dict[str, DeploymentActivity] = field(default_factory=dict)
    daily_image_counts: dict[str, dict[datetime, int]] = field(default_factory=dict)
    """The inner keys are the starts of UTC days, newest first."""

    def get_activity(self, deployment: str) -> DeploymentActivity:
        return self.activities.get(deployment) or DeploymentActivity(deployment)


class HourlyRollup:
    """Keeps hourly sums per data file, which stay valid since Delta never modifies a file. Thread-safe."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = threading.Lock()
        self._table_version: TableVersion | None = None
        self._sums_by_file: pa.Table | None = None
        self._snapshot = RollupSnapshot()

    def load_snapshot(self) -> RollupSnapshot:
        """Return the statistics of the current version of `predictions`."""
        with self._lock:
            table = open_table(self._workspace.tables, "predictions")
            if table is None:
                return RollupSnapshot()
            table_version = TableVersion(str(table.metadata().id), table.version())
            if table_version != self._table_version:
                self._snapshot = self._compute_snapshot(table)
                self._table_version = table_version
            return self._snapshot

    def _compute_snapshot(self, table: DeltaTable) -> RollupSnapshot:
        paths = list_local_data_files(self._workspace, "predictions", table)
        # Where the files cannot be read one by one, as on S3, the whole table is read again.
        with open_connection(self._workspace, ["predictions"] if paths is None else []) as connection:
            session = SqlSession(connection, HOURLY_ROLLUP_CATALOG)
            if paths is None:
                session.bind(data_file_paths=None)
                sums = session.query_table("hourly_sums_by_file").drop_columns("file_index")
            else:
                sums = self._update_file_sums(session, paths)
            if not sums:
                return RollupSnapshot()
            session.load_rows("hourly_sums", sums)
            return _summarize_hourly_sums(session)

    def _update_file_sums(self, session: SqlSession, current_paths: list[str]) -> pa.Table | None:
        """Drop the sums of removed files, add those of new files, and return the sums of `current_paths`."""
        parts = []
        cached_paths = set()
        if self._sums_by_file:
            is_current = pc.is_in(self._sums_by_file["path"], pa.array(current_paths, pa.string()))
            parts.append(self._sums_by_file.filter(is_current))
            cached_paths = set(self._sums_by_file["path"].unique().to_pylist())
        if new_paths := sorted(set(current_paths) - cached_paths):
            session.bind(data_file_paths=new_paths)
            new_sums = session.query_table("hourly_sums_by_file")
            path_column = pa.array(new_paths).take(new_sums["file_index"])
            parts.append(new_sums.drop_columns("file_index").append_column("path", path_column))
        if not parts:
            return None
        self._sums_by_file = pa.concat_tables(parts).combine_chunks()
        return self._sums_by_file.drop_columns("path")


def _summarize_hourly_sums(session: SqlSession) -> RollupSnapshot:
    activity_rows = session.query_table("deployment_activity").to_pylist()
    activities = {row["deployment"]: DeploymentActivity(**row) for row in activity_rows}
    daily_image_counts: dict[str, dict[datetime, int]] = defaultdict(dict)
    for deployment, epoch_day, image_count in session.query_rows("daily_image_counts"):
        daily_image_counts[deployment][_UNIX_EPOCH + timedelta(days=epoch_day)] = image_count
    return RollupSnapshot(activities, dict(daily_image_counts))
