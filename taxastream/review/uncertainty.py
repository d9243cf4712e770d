"""Selects the images whose labels would improve the next model most."""

from datetime import datetime

from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.review.sessions import open_review_session

# Choosing among more candidates keeps one confusable pair of classes from filling the queue.
_CANDIDATES_PER_IMAGE = 4


def select_uncertain_images(
    workspace: Workspace,
    model_name: str,
    max_count: int,
    deployment: str | None = None,
    until: datetime | None = None,
) -> list[str]:
    """Return the ids of low-confidence images with no label and no audit, from each label in turn.

    Args:
        until: If given, only images captured before this time are selected.
    """
    candidate_count = _CANDIDATES_PER_IMAGE * max_count
    with open_review_session(workspace, ["predictions"]) as session:
        excluded_count = session.fetch_value(
            "SELECT count(*) FROM (SELECT image_id FROM current_labels UNION SELECT image_id FROM audits)"
        )
        rows = session.query_rows(
            "uncertain_image_ids",
            model_versions=ModelRegistry(workspace).list_versions(model_name),
            deployment=deployment or None,
            captured_before=until,
            scan_count=candidate_count + excluded_count,
            candidate_count=candidate_count,
            max_count=max_count,
        )
    return [image_id for (image_id,) in rows]
