"""Finds what an export must not reveal: images of people, and the locations of sensitive taxa.

Neither depends on the selected dates or on `as_of`. An export of last May must not reveal where a lynx was in
June, nor show a frame in which somebody has since found a person.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from taxastream.analytics.person_filter import PersonFilter
from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.analytics.sql_session import Rows
from taxastream.errors import UserError
from taxastream_taxonomy.lineages import normalize_name

_METRES_PER_DEGREE = 111_320


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The privacy options of an export. The fields are named after the command-line options."""

    include_people: bool = False
    blur_degrees: float = 0.1
    """Where a sensitive taxon was seen, coordinates are rounded to a multiple of this."""

    def __post_init__(self) -> None:
        if not 0.001 <= self.blur_degrees <= 10:
            raise UserError(
                f"--blur-degrees {self.blur_degrees:g} is out of range. Give a number from 0.001 to 10."
            )

    @property
    def blur_uncertainty_m(self) -> int:
        """The distance from the centre of a grid cell to its corner, at the equator."""
        return math.ceil(self.blur_degrees * _METRES_PER_DEGREE / math.sqrt(2))


def read_person_statuses(session: AnalysisSession) -> pa.Table:
    """Provide the relation `person_statuses`."""
    camera_names = session.fetch_column("SELECT deployment FROM sites WHERE is_camera")
    return PersonFilter(session.workspace).list_nonpublic(session.selection.deployments, camera_names)


def build_blurred_deployment_rows(session: AnalysisSession) -> Rows:
    """Provide the relation `blurred_deployments`, from the session's tables and from today's."""
    blurred_names = _find_sensitive_deployments(session)
    if session.selection.as_of:
        selection = Selection(by="all", taxonomy=session.selection.taxonomy)
        with open_analysis_session(session.workspace, selection, catalog=session.catalog) as current_session:
            for name in _find_sensitive_deployments(current_session):
                blurred_names.update([name, *current_session.declared_deployments[name].former_names])
    return [(name,) for name in blurred_names]


def _find_sensitive_deployments(session: AnalysisSession) -> set[str]:
    """Return the deployments that ever reported a sensitive taxon, and those that share a location.

    An unclassified image may show such a taxon, so it counts as a report until it has a label.
    """
    sensitive_taxa = session.fetch_rows("SELECT label, scientific_name FROM taxa WHERE sensitive")
    if not sensitive_taxa:
        return set()
    # A taxon that is marked under one label is just as sensitive under another.
    sensitive_keys = {normalize_name(name) for names in sensitive_taxa for name in names if name}
    hierarchies = dict(session.query_rows("label_hierarchies"))

    sensitive_deployments = {name for (name,) in session.query_rows("unclassified_deployments")}
    for version, label, deployment_names in session.query_rows("label_deployments"):
        resolution = session.label_resolver.resolve_label(version, label, hierarchies.get(label))
        names = (label, resolution.attributes["scientific_name"], *resolution.lineage)
        if resolution.is_sensitive or any(normalize_name(name) in sensitive_keys for name in names if name):
            sensitive_deployments.update(deployment_names)
    if not sensitive_deployments:
        return set()
    return _expand_to_shared_locations(sensitive_deployments, session.query_rows("location_keys"))


def _expand_to_shared_locations(
    deployment_names: set[str], names_and_location_keys: Collection[tuple[str, str]]
) -> set[str]:
    """Return `deployment_names` with every deployment that shares a location with one, transitively."""
    expanded_names = set(deployment_names)
    while True:
        location_keys = {key for name, key in names_and_location_keys if name in expanded_names}
        neighbour_names = {name for name, key in names_and_location_keys if key in location_keys}
        if neighbour_names <= expanded_names:
            return expanded_names
        expanded_names |= neighbour_names
