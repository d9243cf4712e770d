"""Analysis sessions over recent rows only. Each restriction lets DuckDB skip whole files of older rows."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path

from taxastream.analytics.selection import Measure, Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.session_factory import ANALYTICS_CATALOG, connect_analysis_session
from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.core.alert_settings import HISTORY_DAYS
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.domain.records import CAMERA
from taxastream.storage.predicates import quote_literal
from taxastream_taxonomy.lineages import normalize_name

HISTORY_DURATION = timedelta(days=HISTORY_DAYS)
MAX_CAPTURE_LEAD = timedelta(hours=15)
"""An instrument's clock in an undeclared zone is up to 14 hours ahead. One that is further ahead is wrong."""
MAX_WRITE_LEAD = timedelta(hours=1)
"""A write timestamp that is further ahead of the system time comes from a wrong clock."""
# An event or a haul may begin before midnight.
_DAY_START_MARGIN = timedelta(hours=2)


def _has_new_labels(session: SqlSession) -> bool:
    session.require("is_new_write")
    return session.has_rows("FROM labels WHERE is_new_write(stored_at)")


ALERTS_CATALOG = SqlCatalog(
    Path(__file__).with_name("sql"), parent=ANALYTICS_CATALOG, parameters={"has_new_labels": _has_new_labels}
)


@dataclass(frozen=True)
class CheckContext:
    """The workspace and the times of one check."""

    workspace: Workspace
    now: datetime
    """The time as of which the rules are evaluated."""
    clock_step_back_s: float = 0
    """The sum of the backward steps of the system clock so far."""
    clock: Clock = SYSTEM_CLOCK
    """The clock that write timestamps are compared with, whatever `now` is."""

    @property
    def fresh_since(self) -> datetime:
        """The earliest capture time that may raise an alert."""
        return self.now - timedelta(hours=self.workspace.settings.alerts.fresh_h)


def build_untimed_predicate(context: CheckContext) -> str:
    """Return an SQL condition for the predictions that arrived lately and have no usable capture time.

    After the system clock has stepped back, it may be the one that is wrong. Captures that are ahead of it
    by no more than that step are therefore dated by their arrival too.
    """
    fresh_since = _format_timestamp(context.fresh_since)
    max_arrival_time = _format_timestamp(context.clock.now() + MAX_CAPTURE_LEAD)
    max_capture_time = context.now + MAX_CAPTURE_LEAD
    max_explained_time = max_capture_time + timedelta(seconds=context.clock_step_back_s)
    return f"""stored_at >= {fresh_since}
               AND coalesce(arrived_at, stored_at) BETWEEN {fresh_since} AND {max_arrival_time}
               AND (captured_at IS NULL
                    OR (captured_at > {_format_timestamp(max_capture_time)}
                        AND captured_at <= {_format_timestamp(max_explained_time)}))"""


@contextmanager
def open_recent_session(
    context: CheckContext, deployment_names: Sequence[str], first_day: date, measure: Measure = "images"
) -> Generator[AnalysisSession]:
    """Yield the session of `counts --by day`, with its tables restricted to the days from `first_day` on."""
    local_start = datetime.combine(first_day, time())
    selection = Selection(deployments=deployment_names, per="deployment", since=local_start, measure=measure)
    with _connect_single_threaded_session(context, selection) as session:
        deployments = [session.declared_deployments[name] for name in deployment_names]
        start = min(deployment.convert_to_utc(local_start) for deployment in deployments)

        # A camera trap's package is one sample, and only all of its frames show whether it is complete.
        is_package = f"instrument = '{CAMERA}' AND coalesce(ended_at >= {_format_timestamp(start)}, true)"
        package_start = session.fetch_value(
            f"SELECT min(started_at) FROM samples WHERE {is_package} AND list_contains(?, deployment)",
            list(deployment_names),
        )
        start = min(start, package_start or start)

        # A live plankton camera has effort from midnight only if the day before has an image.
        has_live_flow = any(deployment.live and deployment.ml_per_frame for deployment in deployments)
        start -= timedelta(days=1) if has_live_flow else _DAY_START_MARGIN

        end = context.now + MAX_CAPTURE_LEAD
        time_range = f"BETWEEN {_format_timestamp(start)} AND {_format_timestamp(end)}"
        session.restrict_table("predictions", f"captured_at {time_range}")
        session.restrict_table("samples", f"started_at {time_range} OR {is_package}")
        _restrict_annotation_tables(session)
        yield session


@contextmanager
def open_untimed_session(
    context: CheckContext, deployment_names: Sequence[str]
) -> Generator[AnalysisSession]:
    """Yield a session over only the images that `build_untimed_predicate` selects."""
    selection = Selection(by="all", deployments=deployment_names, per="deployment")
    with _connect_single_threaded_session(context, selection) as session:
        session.restrict_table("predictions", build_untimed_predicate(context))
        _restrict_annotation_tables(session)
        yield session


def find_covered_taxon_ids(session: AnalysisSession, taxon: str) -> list[int]:
    """Return the `taxon_id` of the label named `taxon`, and of each living taxon below that name.

    A non-living label matches only by its own name: a water flea's shed skin is no water flea.
    """
    taxon_key = normalize_name(taxon)
    current_name = session.label_resolver.names.find_current_name(taxon)
    taxon_ids = []
    for taxon_id, label, kind, ancestor_path, species in session.query_rows("taxon_ancestries"):
        covering_names = [label] if kind == "non-living" else [label, *ancestor_path.split("/"), species]
        if label == current_name or taxon_key in map(normalize_name, covering_names):
            taxon_ids.append(taxon_id)
    return taxon_ids


@contextmanager
def _connect_single_threaded_session(
    context: CheckContext, selection: Selection
) -> Generator[AnalysisSession]:
    workspace = context.workspace
    with connect_analysis_session(workspace, selection, now=context.now, catalog=ALERTS_CATALOG) as session:
        # A check runs beside the classifier, which needs the cores.
        session.connection.execute("SET threads = 1")
        yield session


def _restrict_annotation_tables(session: AnalysisSession) -> None:
    """Restrict `labels` and `detections` to the id range of the restricted `predictions`."""
    min_image_id = session.fetch_value("SELECT min(image_id) FROM predictions")
    predicate = f"image_id >= {quote_literal(min_image_id)}" if min_image_id else "false"
    session.restrict_table("labels", predicate)
    session.restrict_table("detections", predicate)
    # An audit corrects an abundance long after an alert is of use.
    session.restrict_table("audits", "false")


def _format_timestamp(timestamp: datetime) -> str:
    return f"TIMESTAMPTZ '{timestamp.isoformat()}'"
