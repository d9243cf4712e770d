"""What a reviewer is shown of an image: its prediction, and people's labels for it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from taxastream.analytics.sql_session import SqlSession
from taxastream.domain.taxon_names import TaxonNames
from taxastream.review.context import ReviewContext
from taxastream.review.image_cache import split_ids_into_scans
from taxastream.review.judgements import Judgement, read_judgements
from taxastream.review.sessions import open_review_session, read_drawn_ids, read_pending_audit_ids
from taxastream.storage.predicates import build_in_predicate
from taxastream.storage.repositories.predictions import read_predictions
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import Row

MAX_CARDS_PER_REQUEST = 120
"""The browser splits these into pages."""

_PREDICTION_COLUMNS = (
    "image_id",
    "deployment",
    "captured_at",
    "source",
    "model_version",
    "label",
    "confidence",
    "agreement",
    "novelty",
    "member_labels",
    "top_labels",
    "top_probabilities",
    "boxes_id",
)


@dataclass(frozen=True)
class ImageCard:
    prediction: Row
    """Some columns of the image's row in `predictions`, with the current names of its labels."""
    predicted_labels: list[str]
    """What accepting the prediction stores: the image's label, and then those of its other boxes.

    It is empty for an unclassified image.
    """
    judgement: Judgement

    @property
    def image_id(self) -> str:
        return self.prediction["image_id"]


@dataclass(frozen=True)
class QueuePage[Card]:
    cards: list[Card]
    next_cursor: str | None = None
    """The `after` of the following page, or None if there is none."""
    total_count: int | None = None
    """The number of cards from this page on, if the queue counts them."""


def build_image_cards(
    context: ReviewContext, session: SqlSession, image_ids: Sequence[str]
) -> list[ImageCard]:
    """Return the cards of `image_ids` in that order, without the images that are pending in an audit.

    `session` must have the table `detections`.
    """
    pending_ids = read_pending_audit_ids(session)
    visible_ids = [image_id for image_id in image_ids if image_id not in pending_ids]
    if not visible_ids:
        return []
    # Delta's reader skips to the pages that hold these rows, where DuckDB's decodes all before them.
    predictions = read_predictions(context.workspace, split_ids_into_scans(visible_ids), _PREDICTION_COLUMNS)
    stored_ids = [image_id for image_id in visible_ids if image_id in predictions]
    judgements = read_judgements(session.connection, stored_ids)
    box_labels = _read_box_labels(session, predictions)

    names = read_taxon_names(context.workspace)
    cards = []
    for image_id in stored_ids:
        prediction = _apply_current_names(predictions[image_id], names)
        # A person's labels replace a frame's boxes, so accepting one species alone would lose the others.
        labels = filter(None, [prediction["label"], *box_labels.get(image_id, ())])
        predicted_labels = list_current_names(labels, names)
        cards.append(ImageCard(prediction, predicted_labels, judgements[image_id]))
    context.cache_model_versions({card.image_id: card.prediction["model_version"] for card in cards})
    context.image_cache.register_pages(stored_ids)
    return cards


def read_undrawn_cards(context: ReviewContext, image_ids: Sequence[str]) -> list[ImageCard]:
    """Return the cards of `image_ids` in that order, without the images that any audit has drawn."""
    with open_review_session(context.workspace, ["detections"]) as session:
        drawn_ids = read_drawn_ids(session)
        undrawn_ids = [image_id for image_id in dict.fromkeys(image_ids) if image_id not in drawn_ids]
        return build_image_cards(context, session, undrawn_ids)


def list_current_names(labels: Iterable[str], names: TaxonNames) -> list[str]:
    """Return the current name of each of `labels` in order. Merged labels appear once."""
    return list(dict.fromkeys(map(names.get_current_name, labels)))


def _apply_current_names(prediction: Row, names: TaxonNames) -> Row:
    if not (names and prediction["label"]):
        return prediction
    probabilities: Counter[str] = Counter()
    top_classes = zip(prediction["top_labels"] or (), prediction["top_probabilities"] or (), strict=True)
    for label, probability in top_classes:
        probabilities[names.get_current_name(label)] += probability
    ranking = dict(probabilities.most_common())
    return prediction | {
        "label": names.get_current_name(prediction["label"]),
        "member_labels": [names.get_current_name(vote) for vote in prediction["member_labels"] or ()],
        "top_labels": list(ranking),
        "top_probabilities": list(ranking.values()),
    }


def _read_box_labels(session: SqlSession, predictions: Mapping[str, Row]) -> dict[str, list[str]]:
    """Return the sorted labels of the current boxes of each image in `predictions`, by image id."""
    if not any(prediction["boxes_id"] for prediction in predictions.values()):
        return {}
    predicate = build_in_predicate("image_id", predictions)
    rows = session.connection.sql(
        f"SELECT DISTINCT image_id, boxes_id, label FROM detections WHERE {predicate} ORDER BY label"
    )
    box_labels = defaultdict(list)
    for image_id, boxes_id, label in rows.fetchall():
        if boxes_id == predictions[image_id]["boxes_id"]:
            box_labels[image_id].append(label)
    return box_labels
