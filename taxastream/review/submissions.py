"""Validates and stores the labels that a reviewer gives in a queue, and undoes them."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cachetools import LRUCache

from taxastream.analytics.sql_session import SqlSession
from taxastream.domain.records import PersonLabel
from taxastream.errors import UserError
from taxastream.review.cards import MAX_CARDS_PER_REQUEST, list_current_names
from taxastream.review.context import ReviewContext
from taxastream.review.judgements import Judgement, read_judgements
from taxastream.review.label_store import LabelChange, apply_labels, undo_change
from taxastream.review.sessions import (
    open_review_session,
    read_column_by_image,
    read_drawn_ids,
    read_pending_audit_ids,
)
from taxastream.review.vocabulary import list_label_options
from taxastream.storage.repositories.taxon_changes import read_taxon_names

QueueName = Literal["audit", "doubtful", "taxon", "events", "point", "clusters", "similar", "suggested"]
"""These are stored in `labels.origin`. "doubtful" is the queue of uncertain images."""

# These select images by their appearance, so their labels must never be part of a random sample.
_EMBEDDING_QUEUE_NAMES = ("clusters", "similar", "suggested")
_MAX_UNDOABLE_CHANGES = 500


@dataclass(frozen=True, kw_only=True)
class LabelSubmission:
    model_name: str
    queue_name: QueueName
    author: str
    labels_by_image: Mapping[str, Sequence[str]]
    expected_versions: Mapping[str, str] = field(default_factory=dict)
    """By image id, the `Judgement.version_token` that the reviewer was shown."""
    seen_frame_ids: Collection[str] = frozenset()
    """In the queue "events", the frames that the reviewer saw. The labels of the others are inferred."""


@dataclass(frozen=True)
class SubmissionResult:
    change_id: str
    queue_name: QueueName
    change: LabelChange

    def is_judgement_hidden(self, image_id: str) -> bool:
        """Return whether the image is pending in the audit, where an earlier label would bias the answer."""
        return self.queue_name == "audit" and not self.change.current_judgements[image_id].is_audit_answer


class LabellingService:
    """Keeps its undo history in memory. Thread-safe."""

    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        # Guarded by `context.write_lock`.
        self._results_by_id: LRUCache[str, SubmissionResult] = LRUCache(_MAX_UNDOABLE_CHANGES)

    def submit_labels(self, submission: LabelSubmission) -> SubmissionResult:
        """Store the labels, except for the images whose labels have changed since they were shown.

        Raises:
            UserError: An image is not in the queue, or a label is not offered. Nothing is stored.
        """
        workspace = self._context.workspace
        with open_review_session(workspace, ["predictions"]) as session:
            self._validate_images(session, submission)
            judgements = read_judgements(session.connection, submission.labels_by_image)
        self._validate_labels(submission, judgements)

        expected_versions = {
            image_id: _get_expected_version(submission, image_id, judgement)
            for image_id, judgement in judgements.items()
        }
        labels_by_image = _build_person_labels(submission)
        origin = f"console: {submission.queue_name}"
        with self._context.write_lock:
            change = apply_labels(
                workspace,
                labels_by_image,
                origin,
                should_answer_audit=submission.queue_name not in _EMBEDDING_QUEUE_NAMES,
                expected_versions=expected_versions,
            )
            result = SubmissionResult(secrets.token_hex(8), submission.queue_name, change)
            self._results_by_id[result.change_id] = result
        return result

    def undo_submission(self, change_id: str) -> SubmissionResult:
        """Restore the replaced labels with their authors, except for the images labelled since."""
        with self._context.write_lock:
            result = self._results_by_id.get(change_id)
            if result is None:
                raise UserError(
                    "That change is no longer in the undo history, which a restart of the console clears. "
                    "Label the images again instead."
                )
            reverse_change = undo_change(self._context.workspace, result.change)
        return SubmissionResult(change_id, result.queue_name, reverse_change)

    def _validate_images(self, session: SqlSession, submission: LabelSubmission) -> None:
        image_ids = set(submission.labels_by_image)
        if submission.queue_name in _EMBEDDING_QUEUE_NAMES:
            _validate_embedding_queue_images(session, image_ids)
        if submission.queue_name == "audit":
            allowed_ids = self._filter_audit_images(session, image_ids, submission.model_name)
        elif pending_ids := image_ids & read_pending_audit_ids(session):
            raise UserError(
                f"{min(pending_ids)} is pending in the random audit, and can be labelled only there. "
                "Reload this page."
            )
        else:
            allowed_ids = self._filter_model_images(session, image_ids, submission.model_name)
        if foreign_ids := image_ids - allowed_ids:
            raise UserError(
                f"{min(foreign_ids)} is not in this queue of the model {submission.model_name!r}. "
                "Reload this page."
            )

    def _filter_audit_images(self, session: SqlSession, image_ids: set[str], model_name: str) -> set[str]:
        """Return those of `image_ids` that an audit drew from a deployment of `model_name`."""
        model_names = self._context.map_deployments_to_model_names()
        deployments_at_draw = read_column_by_image(session, "audits", "deployment", image_ids)
        deployments = self._context.resolve_renamed_deployments(deployments_at_draw)
        return {image_id for image_id, name in deployments.items() if model_names.get(name) == model_name}

    def _filter_model_images(self, session: SqlSession, image_ids: set[str], model_name: str) -> set[str]:
        """Return those of `image_ids` that a version of `model_name` has classified, or will classify."""
        scope = self._context.resolve_model_scope(model_name)
        versions_by_image = self._context.find_model_versions(session, image_ids)
        unclassified_ids = [image_id for image_id, version in versions_by_image.items() if not version]
        deployments = read_column_by_image(session, "predictions", "deployment", unclassified_ids)
        return {
            image_id
            for image_id, version in versions_by_image.items()
            if scope.has_image(version, deployments.get(image_id, ""))
        }

    def _validate_labels(self, submission: LabelSubmission, judgements: Mapping[str, Judgement]) -> None:
        offered_labels = {option.label for option in list_label_options(self._context, submission.model_name)}
        names = read_taxon_names(self._context.workspace)
        for image_id, labels in submission.labels_by_image.items():
            # An image's stored label may be another spelling of an offered one.
            stored_labels = list_current_names(judgements[image_id].labels, names)
            label = min(set(labels) - offered_labels - set(stored_labels), default=None)
            if label is None:
                continue
            if names.is_former_name(label):
                raise UserError(f"{label!r} is now {names.get_current_name(label)!r}. Reload this page.")
            raise UserError(f"The model {submission.model_name!r} has no taxon {label!r}. Add it first.")


def _validate_embedding_queue_images(session: SqlSession, image_ids: set[str]) -> None:
    if len(image_ids) > MAX_CARDS_PER_REQUEST:
        raise UserError(
            f"A page shows at most {MAX_CARDS_PER_REQUEST} images, so {len(image_ids):,} cannot be labelled "
            "at once. Label one page at a time."
        )
    if drawn_ids := image_ids & read_drawn_ids(session):
        raise UserError(
            f"{min(drawn_ids)} is in the random audit, so this queue cannot label it. Reload this page."
        )


def _build_person_labels(submission: LabelSubmission) -> dict[str, list[PersonLabel]]:
    person_labels = {}
    for image_id, labels in submission.labels_by_image.items():
        is_inferred = submission.queue_name == "events" and image_id not in submission.seen_frame_ids
        person_labels[image_id] = [
            PersonLabel(label, submission.author, is_inferred=is_inferred) for label in labels
        ]
    return person_labels


def _get_expected_version(submission: LabelSubmission, image_id: str, current: Judgement) -> str:
    if image_id in submission.expected_versions:
        return submission.expected_versions[image_id]
    # A client that sends no version may replace any labels but those of another reviewer.
    has_other_author = bool(set(current.authors) - {submission.author})
    return Judgement().version_token if has_other_author else current.version_token
