"""The review queues of single images: the audit, uncertain images, one taxon, and one point of a chart."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import LRUCache

from taxastream.analytics.hourly_rollup import RollupSnapshot
from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.review.cards import MAX_CARDS_PER_REQUEST, ImageCard, QueuePage, build_image_cards
from taxastream.review.context import ReviewContext
from taxastream.review.image_cache import PAGE_SIZE
from taxastream.review.judgements import read_judgements
from taxastream.review.sessions import REVIEW_CATALOG, open_review_session
from taxastream.review.uncertainty import select_uncertain_images
from taxastream.storage.repositories.taxon_changes import read_taxon_names

_FIRST_SCAN_IMAGE_COUNT = 100_000
_SCAN_GROWTH_FACTOR = 10
_BOUND_AFTER_ALL_IDS = "~"
_MAX_CACHED_SELECTIONS = 32


@dataclass(frozen=True)
class AuditCard:
    """It has nothing that hints at the answer. Even the inclusion probability reveals the confidence."""

    image_id: str
    deployment: str
    version_token: str
    """Of a judgement from before the draw, which stays hidden but is replaced by the answer. Else ""."""


def read_audit_page(context: ReviewContext, model_name: str, deployment: str | None) -> QueuePage[AuditCard]:
    """Return the first pending audit images, in their random order. Answered ones leave the queue."""
    model_names = context.map_deployments_to_model_names()
    with open_review_session(context.workspace) as session:
        rows = session.fetch_rows("SELECT image_id, deployment FROM pending_audits ORDER BY draw, position")
        deployments_by_image = context.resolve_renamed_deployments(dict(rows))
        pending_ids = [
            image_id
            for image_id, image_deployment in deployments_by_image.items()
            if model_names.get(image_deployment) == model_name and deployment in (None, image_deployment)
        ]
        page_ids = pending_ids[:MAX_CARDS_PER_REQUEST]
        judgements = read_judgements(session.connection, page_ids)
    context.image_cache.register_pages(page_ids)
    cards = [
        AuditCard(image_id, deployments_by_image[image_id], judgements[image_id].version_token)
        for image_id in page_ids
    ]
    return QueuePage(cards, total_count=len(pending_ids))


class UncertainImageQueue:
    """Selects several pages of ids by a few columns, and reads the other columns per page. Thread-safe."""

    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._selected_ids: LRUCache[tuple[str, str | None], list[str]] = LRUCache(_MAX_CACHED_SELECTIONS)

    def read_page(self, model_name: str, deployment: str | None, after_id: str) -> QueuePage[ImageCard]:
        """Continue the last selection after `after_id`, or else make a new one.

        A page with no `next_cursor` ends only its selection: a new one lacks the images labelled since.
        """
        with self._lock:
            selected_ids = self._selected_ids.get((model_name, deployment), [])
        if after_id in selected_ids[:-1]:
            remaining_ids = selected_ids[selected_ids.index(after_id) + 1 :]
        else:
            workspace = self._context.workspace
            remaining_ids = select_uncertain_images(workspace, model_name, MAX_CARDS_PER_REQUEST, deployment)
            with self._lock:
                self._selected_ids[model_name, deployment] = remaining_ids

        page_ids = remaining_ids[:PAGE_SIZE]
        with open_review_session(self._context.workspace, ["detections"]) as session:
            cards = build_image_cards(self._context, session, page_ids)
        return QueuePage(cards, next_cursor=page_ids[-1] if len(remaining_ids) > PAGE_SIZE else None)


def read_taxon_page(
    context: ReviewContext,
    model_name: str,
    label: str,
    deployment: str | None,
    after_id: str,
    first_scan_image_count: int = _FIRST_SCAN_IMAGE_COUNT,
) -> QueuePage[ImageCard]:
    """Return the next images that count as `label`, by a person's label or else the model's, oldest first.

    Args:
        first_scan_image_count: The minimum number of images in the first id range that is searched. A common
            label fills the page from it, and the rest of the table is never read.
    """
    scope = context.resolve_model_scope(model_name)
    stored_labels = read_taxon_names(context.workspace).list_stored_names(label)
    scan_bounds = _iterate_scan_bounds(context.rollup.load_snapshot(), after_id, first_scan_image_count)
    image_ids: list[str] = []
    with open_review_session(context.workspace, ["predictions", "detections"]) as session:
        for before_id in scan_bounds:
            rows = session.query_rows(
                "taxon_image_ids",
                labels=stored_labels,
                after_id=after_id,
                before_id=before_id,
                model_versions=scope.versions,
                deployment=deployment or None,
                max_count=PAGE_SIZE,
            )
            image_ids = [image_id for (image_id,) in rows]
            if len(image_ids) == PAGE_SIZE:
                break
        cards = build_image_cards(context, session, image_ids)
    # The query cannot apply these filters to labels and boxes.
    matching_cards = [
        card
        for card in cards
        if scope.has_image(card.prediction["model_version"], card.prediction["deployment"])
        and deployment in (None, card.prediction["deployment"])
    ]
    return QueuePage(matching_cards, next_cursor=image_ids[-1] if len(image_ids) == PAGE_SIZE else None)


def _iterate_scan_bounds(snapshot: RollupSnapshot, after_id: str, min_image_count: int) -> Iterator[str]:
    """Yield upper bounds of ever wider id ranges from `after_id`, the last of which has all later ids."""
    daily_counts = sorted(
        day_and_count for counts in snapshot.daily_image_counts.values() for day_and_count in counts.items()
    )
    covered_count = 0
    for day, image_count in daily_counts:
        # An id starts with its capture date and "T", and "U" sorts after that.
        bound = f"{day:%Y%m%d}U"
        if bound <= after_id:
            continue
        covered_count += image_count
        if covered_count >= min_image_count:
            yield bound
            min_image_count = _SCAN_GROWTH_FACTOR * covered_count
    yield _BOUND_AFTER_ALL_IDS


def read_chart_point_page(
    context: ReviewContext, period_selection: Selection, taxon_path: str, depth_layer: str, after_id: str
) -> QueuePage[ImageCard]:
    """Return the next images behind one point. `taxon_path` and `depth_layer` identify its series."""
    with open_analysis_session(context.workspace, period_selection, catalog=REVIEW_CATALOG) as session:
        rows = session.query_rows(
            "point_image_ids",
            taxon_path=taxon_path,
            depth_layer=depth_layer,
            after_id=after_id,
            max_count=MAX_CARDS_PER_REQUEST,
        )
        image_ids = [image_id for image_id, _ in rows]
        cards = build_image_cards(context, session, image_ids)
    total_count = rows[0][1] if rows else 0
    next_cursor = image_ids[-1] if total_count > len(image_ids) else None
    return QueuePage(cards, next_cursor, total_count)
