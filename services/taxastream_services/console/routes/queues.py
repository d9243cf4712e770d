"""The review queues. A response has `cards`, and may have `next`, the value of `after` for the next page.

A null `next` ends the queue. With no `next`, the client requests the queue again from its start, since
labelled images leave it.
"""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, NaiveDatetime

from taxastream.analytics.abundance_chart import ChartInterval, build_period_selection, build_range_selection
from taxastream.domain.taxon_names import TaxonNames
from taxastream.review.audits import draw_audit
from taxastream.review.cards import MAX_CARDS_PER_REQUEST, ImageCard, list_current_names, read_undrawn_cards
from taxastream.review.event_queue import EventCard, read_event_page
from taxastream.review.judgements import Judgement
from taxastream.review.queues import AuditCard, read_audit_page, read_chart_point_page, read_taxon_page
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream_services.console.routes.abundance import MAX_DAY_COUNT, LastDay
from taxastream_services.console.state import ConsoleState, ImageIdText, JsonObject, ModelNameQuery, State

router = APIRouter(prefix="/api/review")


class AuditDrawRequest(BaseModel):
    deployment: str
    image_count: int = Field(alias="images")
    interval: ChartInterval = Field("week", alias="by")
    day_count: int = Field(0, alias="days", ge=0, le=MAX_DAY_COUNT)
    last_day: LastDay | None = Field(None, alias="ending")


class CardsRequest(BaseModel):
    image_ids: list[ImageIdText] = Field(max_length=MAX_CARDS_PER_REQUEST)


@router.get("/audit")
def get_audit_page(state: State, model_name: ModelNameQuery, deployment: str | None = None) -> JsonObject:
    page = read_audit_page(state.context, model_name, deployment)
    return {"cards": [_serialize_audit_card(card) for card in page.cards], "total": page.total_count}


@router.post("/draws")
def create_audit_draw(state: State, request: AuditDrawRequest) -> JsonObject:
    selection = build_range_selection(
        state.workspace,
        state.context.rollup,
        request.deployment,
        request.interval,
        request.day_count,
        request.last_day,
    )
    with state.context.write_lock:
        return {"draw": draw_audit(state.workspace, selection, request.image_count)}


@router.get("/doubtful")
def get_uncertain_page(
    state: State, model_name: ModelNameQuery, deployment: str | None = None, after: str = ""
) -> JsonObject:
    page = state.uncertain_queue.read_page(model_name, deployment, after)
    body: JsonObject = {"cards": _serialize_image_cards(state, page.cards)}
    if page.next_cursor:
        body["next"] = page.next_cursor
    return body


@router.get("/taxon")
def get_taxon_page(
    state: State, model_name: ModelNameQuery, taxon: str, deployment: str | None = None, after: str = ""
) -> JsonObject:
    page = read_taxon_page(state.context, model_name, taxon, deployment, after)
    return {"cards": _serialize_image_cards(state, page.cards), "next": page.next_cursor}


@router.get("/events")
def get_event_page(
    state: State, model_name: ModelNameQuery, deployment: str, after: NaiveDatetime | None = None
) -> JsonObject:
    page = read_event_page(state.context, model_name, deployment, until=after)
    names = read_taxon_names(state.workspace)
    return {"cards": [_serialize_event_card(card, names) for card in page.cards], "next": page.next_cursor}


@router.get("/point")
def get_chart_point_page(
    state: State,
    deployment: str,
    period: str,
    taxon_path: Annotated[str, Query(alias="path")],
    interval: Annotated[ChartInterval, Query(alias="by")] = "day",
    rank: str | None = None,
    depth_layer: Annotated[str, Query(alias="layer")] = "",
    after: str = "",
) -> JsonObject:
    selection = build_period_selection(deployment, interval, period, rank)
    page = read_chart_point_page(state.context, selection, taxon_path, depth_layer, after)
    cards = _serialize_image_cards(state, page.cards)
    return {"cards": cards, "total": page.total_count, "next": page.next_cursor}


@router.post("/cards")
def get_cards(state: State, request: CardsRequest) -> JsonObject:
    """The client pages through the ids that a search has returned."""
    return {"cards": _serialize_image_cards(state, read_undrawn_cards(state.context, request.image_ids))}


def serialize_judgement(judgement: Judgement, names: TaxonNames) -> JsonObject:
    """The client sends `version` back with a new label, so that a change in between is detected."""
    return {
        "labels": list_current_names(judgement.labels, names),
        "labelled_by": ", ".join(judgement.authors) or None,
        "is_inferred": judgement.is_inferred,
        "version": judgement.version_token,
    }


def _serialize_audit_card(card: AuditCard) -> JsonObject:
    fields: JsonObject = {"image_id": card.image_id, "deployment": card.deployment, "labels": []}
    if card.version_token:
        fields["version"] = card.version_token
    return fields


def _serialize_image_cards(state: ConsoleState, cards: list[ImageCard]) -> list[JsonObject]:
    names = read_taxon_names(state.workspace)
    return [_serialize_image_card(card, names) for card in cards]


def _serialize_image_card(card: ImageCard, names: TaxonNames) -> JsonObject:
    return {**card.prediction, "guess": card.predicted_labels, **serialize_judgement(card.judgement, names)}


def _serialize_event_card(card: EventCard, names: TaxonNames) -> JsonObject:
    frames = [
        {
            "image_id": frame.image_id,
            "confidence": frame.confidence,
            "others": frame.other_labels,
            **serialize_judgement(frame.judgement, names),
        }
        for frame in card.frames
    ]
    return {
        **_serialize_image_card(card.cover, names),
        "guess": [card.label],
        "labels": [card.label] if card.is_human_label else [],
        "labelled_by": ", ".join(card.authors) or None,
        "seconds": card.duration_s,
        "frames": frames,
    }
