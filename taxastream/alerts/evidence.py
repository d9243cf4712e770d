"""The images that accompany an alert. None of them may show a person, or reveal a label in a blind audit."""

import io
from collections.abc import Sequence
from datetime import timedelta

from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertSubject
from taxastream.alerts.rules.abundance import CAMERA_PERIOD_DAYS
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.sessions import (
    ALERTS_CATALOG,
    CheckContext,
    find_covered_taxon_ids,
    open_recent_session,
    open_untimed_session,
)
from taxastream.analytics.person_filter import PersonFilter, PersonStatus
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import SqlSession
from taxastream.core.workspace import Workspace
from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_image
from taxastream.storage.predicates import build_in_predicate
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.images import read_stored_images

_MAX_EVIDENCE_COUNT = 4
# Screening may remove most candidates.
_MAX_CANDIDATE_COUNT = 24
_THUMBNAIL_SIZE_PX = 320
_PERSON_STATUSES = {PersonStatus.PERSON, PersonStatus.POSSIBLE_PERSON, PersonStatus.NEAR_PERSON}


def select_evidence(
    context: CheckContext, inputs: RuleInputs, subject: AlertSubject, firing: AlertFiring
) -> list[str]:
    """Return the ids of the images that the alert may name: the rule's own, or else recent examples."""
    candidate_ids = firing.evidence or _find_candidate_images(context, inputs, subject, firing)
    return list(_screen_images(context.workspace, candidate_ids))[:_MAX_EVIDENCE_COUNT]


def load_thumbnails(workspace: Workspace, image_ids: Sequence[str]) -> dict[str, bytes | None]:
    """Return a JPEG for each of `image_ids` that may be named, or None where it is withheld or has expired.

    The images are screened again, since a label or an audit may have come while the notification was queued.
    """
    statuses = _screen_images(workspace, image_ids)
    attachable_statuses = {PersonStatus.PUBLIC}
    if workspace.settings.alerts.send_unscreened_frames:
        attachable_statuses.add(PersonStatus.UNSCREENED)
    attachable_ids = [image_id for image_id, status in statuses.items() if status in attachable_statuses]

    thumbnails: dict[str, bytes | None] = dict.fromkeys(statuses)
    for row in read_stored_images(workspace, attachable_ids):
        thumbnails[row["image_id"]] = _encode_thumbnail(row["bytes"])
    return thumbnails


def _find_candidate_images(
    context: CheckContext, inputs: RuleInputs, subject: AlertSubject, firing: AlertFiring
) -> list[str]:
    """Return the ids of the best images of the subject's taxon, or with no taxon, of the latest images."""
    deployment = inputs.deployment
    first_day = deployment.convert_to_local(firing.observed_at).date()
    if subject.kind == AlertKind.SIGHTING:
        # Its message counts every fresh image, also those from before midnight.
        first_day = deployment.convert_to_local(inputs.fresh_since).date()
    elif subject.kind in (AlertKind.LIMIT, AlertKind.BLOOM) and inputs.history.is_camera:
        first_day -= timedelta(days=CAMERA_PERIOD_DAYS - 1)

    with open_recent_session(context, [deployment.name], first_day) as session:
        if not subject.taxon:
            return session.fetch_column(
                "SELECT image_id FROM predictions WHERE deployment = ? ORDER BY captured_at DESC LIMIT ?",
                deployment.name,
                _MAX_CANDIDATE_COUNT,
            )
        image_ids = _find_most_confident_images(session, deployment.name, subject.taxon)
    if subject.kind == AlertKind.SIGHTING and subject.taxon in inputs.history.untimed_sightings:
        with open_untimed_session(context, [deployment.name]) as session:
            image_ids += _find_most_confident_images(session, deployment.name, subject.taxon)
    return image_ids


def _find_most_confident_images(session: AnalysisSession, deployment_name: str, taxon: str) -> list[str]:
    rows = session.query_rows(
        "most_confident_images",
        deployment_name=deployment_name,
        taxon_ids=find_covered_taxon_ids(session, taxon),
        max_image_count=_MAX_CANDIDATE_COUNT,
    )
    return [image_id for (image_id,) in rows]


def _screen_images(workspace: Workspace, image_ids: Sequence[str]) -> dict[str, PersonStatus]:
    """Return, in order, the status of each of `image_ids` that an alert may name.

    An image that is pending in an audit is omitted, since the alert would reveal the model's label.
    """
    if not image_ids:
        return {}
    with open_connection(workspace, ["audits", "current_labels"]) as connection:
        query = f"SELECT image_id FROM pending_audits WHERE {build_in_predicate('image_id', image_ids)}"
        pending_audit_ids = set(SqlSession(connection, ALERTS_CATALOG).fetch_column(query))
    return {
        image_id: status
        for image_id, status in PersonFilter(workspace).get_statuses(image_ids).items()
        if status not in _PERSON_STATUSES and image_id not in pending_audit_ids
    }


def _encode_thumbnail(image_bytes: bytes) -> bytes | None:
    """Return a small JPEG without metadata, or None if `image_bytes` cannot be decoded."""
    try:
        image = decode_image(image_bytes).image
    except BadImageError:
        return None
    image.thumbnail((_THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX))
    # Metadata may hold the location of a rare species.
    image.info.clear()
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()
