"""The session in which `PersonFilter` collects what the tables and their history say about people in images.

The relations are in `sql/person_filter/`, and `image_statuses` is their result. An exposure is an image's
base id, which its copies under other deployments share.
"""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from taxastream.analytics.events import BURST_GAP_S
from taxastream.analytics.sql_session import Rows, SqlCatalog, SqlSession
from taxastream.catalog.label_resolver import ResolvedLabel
from taxastream.catalog.taxa import load_label_resolver
from taxastream.core.workspace import Workspace
from taxastream.domain.instruments import PLANKTON_INSTRUMENTS
from taxastream.domain.records import CAMERA
from taxastream.models.manifest import Manifest
from taxastream.models.registry import ModelRegistry
from taxastream.storage.predicates import quote_literal
from taxastream.storage.query import Connection, open_connection
from taxastream_taxonomy.lineages import normalize_name

_RELATION_NAMES = (
    "predictions",
    "past_predictions",
    "detections",
    "past_detections",
    "backfill",
    "labels",
    "current_labels",
    "screenings",
    "image_aliases",
    "deployments",
    "taxa",
)


@dataclass(frozen=True, kw_only=True)
class EvidenceScope:
    """The images that get a status: `image_ids` with their bursts, or else those of `deployment_names`."""

    image_ids: Collection[str] = ()
    deployment_names: Collection[str] = ()
    """By default, all."""
    camera_deployment_names: Collection[str] = ()
    """Camera traps, besides those that their `kind` or their images identify."""


class EvidenceSession(SqlSession):
    """Its methods and properties are the providers of `PERSON_FILTER_CATALOG`."""

    def __init__(
        self, connection: Connection, manifests: Mapping[str, Manifest], scope: EvidenceScope
    ) -> None:
        super().__init__(connection, PERSON_FILTER_CATALOG)
        self.scope = scope
        self._manifests = manifests
        self._resolver = load_label_resolver(connection, manifests)
        crop_versions = [version for version in manifests if manifests[version].preprocessing.kind == "crop"]
        self.bind(
            crop_model_versions=crop_versions,
            is_deployment_scan=not scope.image_ids,
            min_requested_id=min(scope.image_ids, default=None),
            max_requested_id=max(scope.image_ids, default=None),
        )

    @cached_property
    def scoped_exposure_predicate(self) -> str:
        return self._build_exposure_predicate("SELECT exposure_id FROM scoped_images")

    @cached_property
    def related_exposure_predicate(self) -> str:
        """Also selects the duplicates that were merged into the scoped images."""
        return self._build_exposure_predicate(
            "SELECT exposure_id FROM scoped_images UNION SELECT former_id FROM former_exposures"
        )

    def list_scanned_deployments(self) -> list[str] | None:
        """Return the scope's deployments with the others at their locations, or None for all."""
        names = list(self.scope.deployment_names)
        if not names:
            return None
        return names + [name for (name,) in self.query_rows("related_deployments", deployment_names=names)]

    def compute_burst_time_range(self) -> list[datetime]:
        """Return the first and last time that is near a requested frame, or an empty list without one."""
        [(first_time, last_time)] = self.fetch_rows(
            "SELECT min(captured_at), max(captured_at) FROM requested_images WHERE needs_check"
        )
        burst_gap = timedelta(seconds=BURST_GAP_S)
        return [first_time - burst_gap, last_time + burst_gap] if first_time else []

    def list_person_class_versions(self) -> list[str]:
        """Return the model versions that have classified a whole frame and have a class for people."""
        versions = self.fetch_column("SELECT DISTINCT model_version FROM whole_frame_scores")
        return [version for version in versions if self._has_person_class(version)]

    def build_label_findings(self) -> Rows:
        """Resolve each distinct reported label once."""
        get_current_name = self._resolver.names.get_current_name
        model_label_keys = {
            normalize_name(get_current_name(label))
            for manifest in self._manifests.values()
            for label in manifest.labels
        }
        reported_labels = self.fetch_rows(
            "SELECT DISTINCT model_version, label, hierarchy FROM reported_labels WHERE label NOT NULL"
        )
        rows = []
        for version, label, hierarchy in reported_labels:
            # Any model's taxonomy may be the one that places a reviewer's label in Homo.
            candidate_versions = [version] if version else [None, *self._manifests]
            resolutions = [
                self._resolver.resolve_label(candidate, label, hierarchy) for candidate in candidate_versions
            ]
            finding = _get_label_finding(resolutions)
            # Among plankton, a camera-handling label such as `calibration` names beads.
            applies_to_plankton = any(map(_is_person_class, resolutions))
            is_model_label = normalize_name(get_current_name(label)) in model_label_keys
            is_check = finding is None and _is_identification(resolutions, is_model_label=is_model_label)
            is_unidentified = any(resolution.kind == "unidentified" for resolution in resolutions)
            rows.append((version, label, finding, applies_to_plankton, is_check, is_unidentified))
        return rows

    def _has_person_class(self, model_version: str) -> bool:
        manifest = self._manifests.get(model_version)
        # A model that measures no novelty cannot tell when a frame is too unfamiliar to rule out a person.
        labels = manifest.labels if manifest and manifest.has_novelty else ()
        return any(_is_person_class(self._resolver.resolve_label(model_version, label)) for label in labels)

    def _build_exposure_predicate(self, exposure_id_query: str) -> str:
        """Return an SQL condition on `image_id` that selects at least the exposures of `exposure_id_query`.

        It is generated for speed. With parameters, DuckDB would run the subquery in a full scan too.
        """
        if not self.scope.image_ids:
            return "true"
        # The range lets scans skip files. A tilde sorts after any deployment hash.
        [(min_id, max_id)] = self.fetch_rows(
            "SELECT coalesce(min(exposure_id), ''), coalesce(max(exposure_id), '') || '~' "
            f"FROM ({exposure_id_query})"
        )
        return (
            f"image_id BETWEEN {quote_literal(min_id)} AND {quote_literal(max_id)} "
            f"AND get_base_id(image_id) IN ({exposure_id_query})"
        )


PERSON_FILTER_CATALOG = SqlCatalog(
    Path(__file__).with_name("sql") / "person_filter",
    parameters={
        "min_plausible_probability": 0.05,
        "min_strong_probability": 0.5,
        # The highest usual threshold. A lower box that passed its own threshold is also in `other_boxes`.
        "min_strong_box_score": 0.8,
        # Above this, a model reports the taxon as `unknown`, so it has not ruled out a person either.
        "max_check_novelty": 0.99,
        "burst_gap_s": BURST_GAP_S,
        "camera_instrument": CAMERA,
        "plankton_instruments": list(PLANKTON_INSTRUMENTS),
        "has_frames": lambda session: session.has_rows("FROM scoped_images WHERE needs_check"),
        "burst_time_range": EvidenceSession.compute_burst_time_range,
        "scanned_deployment_names": EvidenceSession.list_scanned_deployments,
        "person_class_versions": EvidenceSession.list_person_class_versions,
    },
    fragments={
        "is_scoped_exposure": lambda session: session.scoped_exposure_predicate,
        "is_related_exposure": lambda session: session.related_exposure_predicate,
    },
    row_providers={
        "requested_ids": lambda session: [(image_id,) for image_id in set(session.scope.image_ids)],
        "camera_deployments": lambda session: [(name,) for name in session.scope.camera_deployment_names],
        "label_findings": EvidenceSession.build_label_findings,
    },
)


@contextmanager
def open_evidence_session(workspace: Workspace, scope: EvidenceScope) -> Generator[EvidenceSession]:
    """Yield a session on a new snapshot of today's tables and their history."""
    manifests = ModelRegistry(workspace).load_manifests()
    with open_connection(workspace, _RELATION_NAMES) as connection:
        yield EvidenceSession(connection, manifests, scope)


def _get_label_finding(resolutions: Sequence[ResolvedLabel]) -> str | None:
    """Return "person" or "vehicle" if any of `resolutions` names one, and else None."""
    if any(resolution.kind == "human" for resolution in resolutions):
        return "person"
    if any(resolution.is_vehicle for resolution in resolutions):
        return "vehicle"
    return None


def _is_person_class(resolution: ResolvedLabel) -> bool:
    return resolution.kind == "human" and not resolution.is_camera_handling


def _is_identification(resolutions: Sequence[ResolvedLabel], *, is_model_label: bool) -> bool:
    """Return whether a label says what a frame shows. An unknown word may be a tag, such as `Reviewed`."""
    if any(resolution.is_empty for resolution in resolutions):
        return True
    return any(
        resolution.kind == "organism"
        and (is_model_label or any(resolution.lineage) or resolution.attributes["scientific_name"])
        for resolution in resolutions
    )
