"""The review queue of a camera trap's events, each of which is labelled as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.analytics.sql_session import SqlSession
from taxastream.errors import UserError
from taxastream.review.cards import (
    MAX_CARDS_PER_REQUEST,
    ImageCard,
    QueuePage,
    build_image_cards,
    list_current_names,
)
from taxastream.review.context import ReviewContext
from taxastream.review.judgements import Judgement, read_judgements
from taxastream.review.sessions import REVIEW_CATALOG, read_pending_audit_ids
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import Row

_WINDOW_FRAME_COUNT = 5000


@dataclass(frozen=True)
class EventFrame:
    image_id: str
    model_version: str
    confidence: float | None
    other_labels: list[str]
    """The species of the other events that this frame belongs to."""
    judgement: Judgement


@dataclass(frozen=True)
class EventCard:
    cover: ImageCard
    """The frame with the highest confidence."""
    label: str
    is_human_label: bool
    """Whether people have labelled all of the frames."""
    duration_s: float
    frames: list[EventFrame]

    @property
    def authors(self) -> list[str]:
        return sorted({author for frame in self.frames for author in frame.judgement.authors})


def read_event_page(
    context: ReviewContext,
    model_name: str,
    deployment: str,
    until: datetime | None,
    window_frame_count: int = _WINDOW_FRAME_COUNT,
) -> QueuePage[EventCard]:
    """Return the newest events that start before the local time `until`. The cursor is such a time.

    Args:
        window_frame_count: Events are computed over as many whole days as it takes to cover this many frames.
    """
    since = _find_window_start(context, deployment, until, window_frame_count)
    selection = Selection(deployments=[deployment], since=since, until=until)
    with open_analysis_session(context.workspace, selection, catalog=REVIEW_CATALOG) as session:
        if not session.has_rows("FROM sites WHERE is_camera AND is_selected"):
            raise UserError(
                f"{deployment!r} is not a camera trap, so it has no events. If it is one, run "
                "`taxastream deployments set NAME kind=camera`."
            )
        event_rows = session.query_table(
            "events_with_frames",
            # In the analytics relations, an unclassified frame has an empty version.
            model_versions=[*context.resolve_model_scope(model_name).versions, ""],
            max_count=MAX_CARDS_PER_REQUEST,
        ).to_pylist()
        cards = _build_event_cards(context, session, event_rows)
    next_until = event_rows[-1]["local_time"] if len(event_rows) >= MAX_CARDS_PER_REQUEST else since
    return QueuePage(cards, next_cursor=next_until.isoformat() if next_until else None)


def _find_window_start(
    context: ReviewContext, deployment_name: str, until: datetime | None, min_frame_count: int
) -> datetime | None:
    """Return a local time with at least `min_frame_count` frames up to `until`, or None to take them all."""
    deployment = read_declared_deployments(context.workspace)[deployment_name]
    daily_counts = context.rollup.load_snapshot().daily_image_counts.get(deployment_name, {})
    frame_count = 0
    for day, image_count in daily_counts.items():
        local_day_end = deployment.convert_to_local(day + timedelta(days=1))
        if frame_count >= min_frame_count:
            return local_day_end
        if until is None or local_day_end <= until:
            frame_count += image_count
    return None


def _build_event_cards(context: ReviewContext, session: SqlSession, event_rows: list[Row]) -> list[EventCard]:
    """Return a card for each row of events_with_frames.sql that has a frame outside the pending audits."""
    image_ids = {frame["image_id"] for event in event_rows for frame in event["frame_rows"]}
    judgements = read_judgements(session.connection, image_ids - read_pending_audit_ids(session))
    names = read_taxon_names(context.workspace)
    visible_events = []
    for event in event_rows:
        event["label"] = names.get_current_name(event["label"])
        for frame_row in event["frame_rows"]:
            other_labels = list_current_names(frame_row["other_labels"], names)
            frame_row["other_labels"] = [label for label in other_labels if label != event["label"]]
        if frames := _build_visible_frames(event["frame_rows"], judgements):
            context.cache_model_versions({frame.image_id: frame.model_version for frame in frames})
            context.image_cache.register_pages([frame.image_id for frame in frames])
            visible_events.append((event, frames))

    cover_ids = [_select_cover_id(frames) for _, frames in visible_events]
    covers = {card.image_id: card for card in build_image_cards(context, session, cover_ids)}
    return [
        EventCard(covers[cover_id], event["label"], event["is_human_label"], event["duration_s"], frames)
        for cover_id, (event, frames) in zip(cover_ids, visible_events, strict=True)
    ]


def _build_visible_frames(
    frame_rows: list[Row], visible_judgements: Mapping[str, Judgement]
) -> list[EventFrame]:
    """Return the frames whose image ids are in `visible_judgements`."""
    return [
        EventFrame(**row, judgement=visible_judgements[row["image_id"]])
        for row in frame_rows
        if row["image_id"] in visible_judgements
    ]


def _select_cover_id(frames: list[EventFrame]) -> str:
    return max(frames, key=lambda frame: frame.confidence or 0).image_id
