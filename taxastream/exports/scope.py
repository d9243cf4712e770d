"""Narrows an analysis session to what may be published. Every format starts here.

The main relations in `sql/` are `exported_deployments`, with each deployment's public name and position, and
`published_sightings`. A format has a catalog of its own in a subdirectory.
"""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from taxastream.analytics.caveats import list_caveats
from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.session_factory import ANALYTICS_CATALOG, open_analysis_session
from taxastream.analytics.sql_session import SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.exports.deployments import DeploymentPolicy, build_deployment_detail_rows, choose_deployments
from taxastream.exports.destination import ExportDestination
from taxastream.exports.plan import ExportPlan, format_count_notes, format_missing_field, format_name_notes
from taxastream.exports.privacy import Privacy, build_blurred_deployment_rows, read_person_statuses
from taxastream.exports.scientific_names import build_scientific_label_rows
from taxastream.pipeline.stored_duplicates import find_equal_content_duplicates
from taxastream.storage.delta_tables import read_table_version

SOFTWARE_VERSION = version("taxastream")
DEFAULT_SELECTION = Selection()
DEFAULT_PRIVACY = Privacy()
SQL_DIRECTORY = Path(__file__).with_name("sql")
_MAX_THREAD_COUNT = 2
_MIN_MEMORY_LIMIT_MB = 1000
_MEMORY_PER_IMAGE_BYTES = 500
_NONPUBLIC_REASONS = {
    "blurred": "a blurred location may be burnt into them",
    "person": "they show a person",
    "possible_person": "there is weak evidence of a person in them",
    "restricted": "their package marks them as not public",
    "vehicle": "they show a vehicle, which may have passengers",
    "near_person": "their burst may show a person",
    "unscreened": "they have had no person check (or, if they show plankton, set kind=plankton)",
}


def _read_workspace_salt(session: AnalysisSession) -> str:
    """Return a random id that no export contains: that of the table `predictions`."""
    table_version = read_table_version(session.workspace.tables, "predictions")
    return table_version.table_id if table_version else ""


def _should_withhold_possible_people(session: AnalysisSession) -> bool:
    if session.get_parameter("should_include_people"):
        return False
    return session.has_rows("FROM person_statuses WHERE status = 'possible_person'")


EXPORTS_CATALOG = SqlCatalog(
    SQL_DIRECTORY,
    parent=ANALYTICS_CATALOG,
    parameters={
        "software_version": SOFTWARE_VERSION,
        "workspace_salt": _read_workspace_salt,
        "should_withhold_possible_people": _should_withhold_possible_people,
    },
    row_providers={
        "blurred_deployments": build_blurred_deployment_rows,
        "equal_content_images": lambda session: find_equal_content_duplicates(session.workspace),
        "person_statuses": read_person_statuses,
        "scientific_labels": build_scientific_label_rows,
    },
)


class ExportScope:
    """A session whose deployments are chosen, with the parts of a plan that several formats share."""

    def __init__(
        self,
        session: AnalysisSession,
        destination: ExportDestination,
        omitted_deployment_names: Sequence[str],
    ) -> None:
        self.session = session
        self._destination = destination
        self.blurred_deployment_names = self.list_distinct_values(
            "SELECT deployment FROM exported_deployments WHERE is_blurred"
        )
        # These open connections of their own, so they run before a format's tables fill the memory.
        self._withheld_frame_count = self.count_rows(
            "SELECT DISTINCT image_id FROM scoped_sightings SEMI JOIN withheld_images USING (image_id)"
        )
        self._common_notes = self._list_common_notes(omitted_deployment_names)

    def count_rows(self, query: str) -> int:
        return self.session.fetch_value(f"SELECT count(*) FROM ({query})")

    def list_distinct_values(self, one_column_query: str) -> list[str]:
        return self.session.fetch_column(f"SELECT DISTINCT * FROM ({one_column_query}) ORDER BY 1")

    def create_plan(
        self,
        *,
        contents: dict[str, int],
        published: dict[str, str],
        notes: Sequence[str],
        left_out: dict[str, str] | None = None,
        missing: Sequence[str] = (),
        template: str = "",
    ) -> ExportPlan:
        """Return one format's fields of `ExportPlan`, completed with those that all formats share."""
        return ExportPlan(
            out=self._destination.path,
            contents=contents,
            published=published,
            left_out=left_out or {},
            withheld_frames=self._withheld_frame_count,
            blurred=self.blurred_deployment_names,
            notes=[*self._common_notes, *notes],
            missing=list(missing),
            template=template,
        )

    def list_missing_utc_offsets(self) -> list[str]:
        """Return the entry of `ExportPlan.missing` for the unknown offsets that a published time needs."""
        return format_missing_field(
            "utc_offset",
            [name for (name,) in self.session.query_rows("deployments_without_offset")],
            "`taxastream deployments set NAME utc_offset=...`, such as -07:00, or +00:00 if the clock "
            "showed UTC",
        )

    def describe_withheld_events(self) -> list[str]:
        description = "Animal events omitted, because each of their frames shows a person"
        return format_count_notes({description: self.count_rows("FROM withheld_events")})

    def describe_nonpublic_frames(self, frame_query: str, outcome: str) -> list[str]:
        """Return a note per `status` among the rows of `frame_query`. `outcome` says what happens to them."""
        rows = self.session.fetch_rows(f"SELECT status, count(*) FROM ({frame_query}) GROUP BY 1 ORDER BY 1")
        return format_count_notes(
            {f"Frames {outcome}, because {_NONPUBLIC_REASONS[status]}": count for status, count in rows}
        )

    def _list_common_notes(self, omitted_deployment_names: Sequence[str]) -> list[str]:
        notes = []
        if self._destination.has_earlier_export:
            notes.append("It replaces the earlier export at that path.")
        notes += format_name_notes(
            {"Deployments omitted, because this format is not for their kind": omitted_deployment_names}
        )
        notes += list_caveats(self.session)
        notes += format_name_notes(
            {
                "Cameras that count one picture at two times, as after its EXIF was rewritten; list and "
                "merge them with `taxastream deployments duplicates`": self._find_cameras_with_duplicates()
            }
        )
        return notes

    def _find_cameras_with_duplicates(self) -> list[str]:
        session = self.session
        # Each condition spares a scan of all images.
        if not session.has_rows("FROM exported_deployments WHERE is_camera"):
            return []
        if not session.has_rows("FROM equal_content_images"):
            return []
        return [name for (name,) in session.query_rows("deployments_with_duplicates")]


@contextmanager
def open_export_scope(
    workspace: Workspace | Path | str,
    destination: ExportDestination,
    selection: Selection,
    privacy: Privacy,
    catalog: SqlCatalog,
    deployment_policy: DeploymentPolicy,
) -> Generator[ExportScope]:
    """Yield the scope of one export. `catalog` is the format's, whose parent is `EXPORTS_CATALOG`."""
    if not isinstance(workspace, Workspace):
        workspace = Workspace.open(Path(workspace))
    daily_selection = replace(selection, by="day", per="deployment", measure="images")
    with open_analysis_session(workspace, daily_selection, catalog=catalog) as session:
        _limit_memory_and_threads(session)
        session.bind(
            should_include_people=privacy.include_people,
            blur_degrees=float(privacy.blur_degrees),
            blur_uncertainty_m=privacy.blur_uncertainty_m,
        )
        choice = choose_deployments(session, deployment_policy)
        session.load_rows("deployment_details", build_deployment_detail_rows(session, choice.exported_names))
        yield ExportScope(session, destination, choice.omitted_names)


def _limit_memory_and_threads(session: AnalysisSession) -> None:
    """Make sorts that would take most of the machine's memory spill to the workspace's cache."""
    thread_count = min(session.fetch_value("SELECT current_setting('threads')"), _MAX_THREAD_COUNT)
    # DuckDB fails if the part of a join that cannot spill does not fit, so the limit grows with the data.
    image_count = session.fetch_value("SELECT coalesce(sum(prediction_count), 0) FROM raw_tallies")
    memory_limit_mb = max(_MIN_MEMORY_LIMIT_MB, image_count * _MEMORY_PER_IMAGE_BYTES // 10**6)
    session.connection.execute(f"SET threads = {thread_count}; SET memory_limit = '{memory_limit_mb}MB'")
