"""Details of an image beyond its card: its person status, and the input of its attention map.

Both can reveal the prediction, so both are withheld for an image that is pending in an audit.
"""

from collections.abc import Collection
from dataclasses import dataclass

from taxastream.analytics.person_filter import PersonFilter, PersonStatus
from taxastream.errors import UserError
from taxastream.review.context import ReviewContext
from taxastream.review.sessions import open_review_session, read_pending_audit_ids


class PendingAuditError(UserError):
    """The operation would reveal something of an image that is pending in an audit."""


@dataclass(frozen=True)
class ClassifiedRegion:
    """The part of an image that gave it its label."""

    model_version: str
    box: tuple[float, float, float, float] | None
    """The x, y, width and height of a detection, or None for the whole image."""


def find_classified_region(context: ReviewContext, image_id: str) -> ClassifiedRegion | None:
    """Return None if `image_id` is not classified. Raise `PendingAuditError` if it is pending."""
    with open_review_session(context.workspace, ["predictions", "detections"]) as session:
        if session.has_rows("FROM pending_audits WHERE image_id = $1", image_id):
            raise PendingAuditError(
                "This image is pending in the random audit, so its attention map is hidden."
            )
        model_version = context.find_model_versions(session, [image_id]).get(image_id)
        boxes = session.fetch_rows(
            "SELECT x, y, width, height FROM detections WHERE image_id = $1 "
            "ORDER BY score * confidence DESC LIMIT 1",
            image_id,
        )
    return ClassifiedRegion(model_version, boxes[0] if boxes else None) if model_version else None


def list_withheld_statuses(context: ReviewContext, image_ids: Collection[str]) -> dict[str, PersonStatus]:
    """Return the person status of each of `image_ids` that is neither public nor pending in an audit."""
    with open_review_session(context.workspace) as session:
        visible_ids = set(image_ids) - read_pending_audit_ids(session)
    statuses = PersonFilter(context.workspace).get_statuses(visible_ids)
    return {image_id: status for image_id, status in statuses.items() if status is not PersonStatus.PUBLIC}


def clear_person_evidence(context: ReviewContext, image_id: str, reviewer: str) -> int:
    """Record that `reviewer` saw no person in `image_id`, and return the number of images cleared.

    It takes one image that can be shown, since a clearance vouches that the reviewer has seen that frame.
    """
    with open_review_session(context.workspace) as session:
        if image_id in read_pending_audit_ids(session):
            raise PendingAuditError(f"{image_id} is pending in the random audit. Answer it there first.")
    if context.image_cache.load_image(image_id) is None:
        raise UserError(
            f"The image {image_id} is not stored, so the console cannot show it. "
            "View its source file, and run `taxastream people clear`."
        )
    with context.write_lock:
        return PersonFilter(context.workspace).clear_images([image_id], reviewer)
