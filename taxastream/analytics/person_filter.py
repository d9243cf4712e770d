"""Decides which images may leave the workspace. Exports, alerts and the console all use it.

The filter reads today's tables with their history, whatever dates or `as_of` its caller has selected.
"""

from collections.abc import Collection
from enum import StrEnum

import pyarrow as pa

from taxastream.analytics.person_evidence import EvidenceScope, EvidenceSession, open_evidence_session
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.repositories.annotations import ScreeningRepository
from taxastream.storage.schemas import SCREENINGS, conform_to_schema


class PersonStatus(StrEnum):
    """An image has the first status that applies. Only a `PUBLIC` one may leave by default."""

    PERSON = "person"
    """A reviewer, a model or a detector has reported a person in it, or someone handling the camera."""
    POSSIBLE_PERSON = "possible_person"
    """Weak evidence: a box under the detector's threshold, or a model's runner-up label."""
    RESTRICTED = "restricted"
    """The package that it came in marks its file as not public."""
    VEHICLE = "vehicle"
    """Passengers may be visible."""
    NEAR_PERSON = "near_person"
    """Within `BURST_GAP_S` of a `PERSON` or `POSSIBLE_PERSON` frame at the same location."""
    UNSCREENED = "unscreened"
    """A camera trap's frame that has had no person check."""
    PUBLIC = "public"


class PersonFilter:
    """Each call reads a new snapshot of the tables, so pass many ids in one call."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def get_statuses(self, image_ids: Collection[str]) -> dict[str, PersonStatus]:
        """Return the status of each of `image_ids`, in order. An id that was never stored is omitted."""
        if not image_ids:
            return {}
        with open_evidence_session(self._workspace, EvidenceScope(image_ids=image_ids)) as session:
            statuses = dict(session.fetch_rows("SELECT image_id, status FROM image_statuses"))
        return {image_id: PersonStatus(statuses[image_id]) for image_id in image_ids if image_id in statuses}

    def select_public(self, image_ids: Collection[str]) -> list[str]:
        """Return, in order, those of `image_ids` whose pixels may leave the workspace."""
        statuses = self.get_statuses(image_ids)
        return [image_id for image_id, status in statuses.items() if status is PersonStatus.PUBLIC]

    def list_nonpublic(
        self, deployments: Collection[str] = (), camera_deployments: Collection[str] = ()
    ) -> pa.Table:
        """Return `image_id`, `status` and `is_restricted` for each image that is not `PUBLIC`.

        Args:
            deployments: Only these, by a current or former name, and the others at their locations.
            camera_deployments: Camera traps, besides those that their `kind` or their images identify.
        """
        scope = EvidenceScope(deployment_names=deployments, camera_deployment_names=camera_deployments)
        with open_evidence_session(self._workspace, scope) as session:
            return session.fetch_table(
                "SELECT image_id, status, is_restricted FROM image_statuses WHERE status != 'public'"
            )

    def clear_images(self, image_ids: Collection[str], reviewer: str) -> int:
        """Record that `reviewer` has viewed each image and found no person. Return the number of images.

        A clearance names the evidence that it overrides, so later evidence counts again whatever its
        timestamp.

        Raises:
            UserError: An id is not stored, or its current label is a person. Nothing is cleared then.
        """
        if not reviewer.strip():
            raise UserError("The reviewer's name is empty. Name the person who viewed the images.")
        if not image_ids:
            return 0
        with open_evidence_session(self._workspace, EvidenceScope(image_ids=image_ids)) as session:
            _validate_requested_clearances(session)
            clearances = session.query_table("new_clearances", reviewer=reviewer.strip())
        ScreeningRepository(self._workspace.tables).append_table(conform_to_schema(clearances, SCREENINGS))
        return len(set(image_ids))


def _validate_requested_clearances(session: EvidenceSession) -> None:
    unknown_ids = session.fetch_column(
        "FROM requested_ids ANTI JOIN requested_images USING (image_id) ORDER BY 1"
    )
    if unknown_ids:
        raise UserError(
            f"No image has the id {unknown_ids[0]!r}, so nothing was cleared. "
            "`taxastream people list` shows the ids."
        )
    if labelled_people := session.query_rows("labelled_people"):
        image_id, label = labelled_people[0]
        raise UserError(
            f"A reviewer has labelled {image_id} as {label!r}, so nothing was cleared. "
            "If that label is wrong, correct it first."
        )
