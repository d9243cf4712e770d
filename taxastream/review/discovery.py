"""Selects images for review by their embeddings: clusters, similar images, and suggestions.

Each function may have to embed images first, which can take minutes. None returns an image that an audit has
drawn: among its neighbours it would no longer be blind, and its label would enter the random sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from taxastream.analytics.model_domain import NOVELTY_THRESHOLD
from taxastream.embeddings.clustering import cluster_images, rank_by_similarity, split_cluster
from taxastream.embeddings.embedder import resolve_embedder
from taxastream.embeddings.extractor import ProgressCallback
from taxastream.embeddings.search import find_similar_to_ids
from taxastream.embeddings.vectors import ImageVectors, load_vectors, sample_vectors
from taxastream.errors import UserError
from taxastream.review.cards import MAX_CARDS_PER_REQUEST, list_current_names
from taxastream.review.context import ModelScope, ReviewContext
from taxastream.review.inspection import PendingAuditError
from taxastream.review.sessions import (
    open_review_session,
    read_drawn_ids,
    read_labelled_or_drawn_ids,
    read_pending_audit_ids,
)
from taxastream.review.suggestions import suggest_images
from taxastream.review.vocabulary import list_stored_spellings
from taxastream.storage.repositories.taxon_changes import read_taxon_names

PoolName = Literal["unlabelled", "novel", "class"]

_MAX_SIMILAR_IMAGES = 480
_MAX_CLASS_EXAMPLES = 200
# A round takes this fraction of the images that one query may embed, so that the first page comes sooner.
_ROUND_FRACTION = 0.25
# The share of the least confident images that stands in for the novel ones, if a model has no novelty.
_LOW_CONFIDENCE_SHARE = 0.1
_NO_NOVELTY_NOTICE = (
    f"This model has no novelty score, so these are its {_LOW_CONFIDENCE_SHARE:.0%} least confident images."
)


@dataclass(frozen=True, kw_only=True)
class ImagePool:
    """The images of one model name that a queue selects from."""

    model_name: str
    deployment: str | None = None
    name: PoolName = "unlabelled"
    label: str | None = None
    """For the pool "class", the label that its images count as, by a person's label or else the model's."""

    @property
    def deployments(self) -> tuple[str, ...]:
        return (self.deployment,) if self.deployment else ()


@dataclass(frozen=True)
class ImageGroups:
    """Lists of image ids, each in the order in which to show them."""

    groups: list[list[str]]
    similarities: dict[str, float] = field(default_factory=dict)
    """By image id, the cosine similarity to the query, if there is one."""
    notice: str | None = None
    """What the reviewer must know about how the images were selected."""
    has_frames: bool = False
    """Whether the images are whole camera frames, as opposed to crops."""
    class_labels: list[str] = field(default_factory=list)
    """For the clusters of the pool "class", each spelling that a card may have for that class."""


def find_clusters(context: ReviewContext, pool: ImagePool, on_progress: ProgressCallback) -> ImageGroups:
    """Cluster one round of `pool`. Images leave it as they are labelled, so the next call takes others."""
    vectors, notice = _load_pool_vectors(context, pool, on_progress)
    clusters = cluster_images(vectors) if vectors.image_ids else []
    groups = [cluster.image_ids for cluster in clusters]
    spellings = list_stored_spellings(context, pool.model_name, pool.label) if pool.label else []
    class_labels = list_current_names(spellings, read_taxon_names(context.workspace))
    return ImageGroups(
        groups, notice=notice, has_frames=_has_frames(context, pool), class_labels=class_labels
    )


def split_images(
    context: ReviewContext, model_name: str, image_ids: Sequence[str], on_progress: ProgressCallback
) -> ImageGroups:
    """Divide `image_ids` into two clusters."""
    with open_review_session(context.workspace) as session:
        drawn_ids = read_drawn_ids(session)
    undrawn_ids = [image_id for image_id in image_ids if image_id not in drawn_ids]
    vectors = load_vectors(context.workspace, model_name, undrawn_ids, on_progress=on_progress)
    if len(vectors.image_ids) < 2:
        raise UserError("A cluster needs at least 2 stored images to be split.")
    return ImageGroups([cluster.image_ids for cluster in split_cluster(vectors)])


def find_similar_images(
    context: ReviewContext, pool: ImagePool | None, image_id: str, on_progress: ProgressCallback
) -> ImageGroups:
    """Return one group of the images that are nearest to `image_id`.

    Args:
        pool: None searches labelled images too, in every deployment of the image's model name.
    """
    with open_review_session(context.workspace) as session:
        if image_id in read_pending_audit_ids(session):
            raise PendingAuditError(
                f"{image_id} is pending in the random audit, so similar images are hidden. Answer it first."
            )
    return _search_neighbours(context, pool, [image_id], on_progress)


def grow_class(
    context: ReviewContext, pool: ImagePool, label: str, on_progress: ProgressCallback
) -> ImageGroups:
    """Return one group of the images of `pool` that are nearest to those that people labelled `label`."""
    scope = context.resolve_model_scope(pool.model_name)
    with open_review_session(context.workspace, ["predictions"]) as session:
        rows = session.query_rows(
            "class_example_ids",
            labels=list_stored_spellings(context, pool.model_name, label),
            model_versions=scope.versions,
            model_deployments=scope.deployments,
            max_count=_MAX_CLASS_EXAMPLES,
        )
    labelled_ids = [image_id for (image_id,) in rows]
    example_ids = load_vectors(
        context.workspace, pool.model_name, labelled_ids, on_progress=on_progress
    ).image_ids
    if not example_ids:
        raise UserError(f"No stored image has the label {label!r} from a person. Label at least one first.")
    return _search_neighbours(context, pool, example_ids, on_progress)


def list_suggested_images(
    context: ReviewContext, pool: ImagePool, on_progress: ProgressCallback
) -> ImageGroups:
    """Return one group of the unlabelled images whose labels would improve a model most."""
    image_ids = suggest_images(
        context.workspace,
        MAX_CARDS_PER_REQUEST,
        model_name=pool.model_name,
        deployments=pool.deployments,
        on_progress=on_progress,
    )
    return ImageGroups([image_ids], has_frames=_has_frames(context, pool))


def _search_neighbours(
    context: ReviewContext, pool: ImagePool | None, query_ids: Sequence[str], on_progress: ProgressCallback
) -> ImageGroups:
    if pool and pool.name == "class":
        candidates, notice = _load_pool_vectors(context, pool, on_progress)
        queries = load_vectors(context.workspace, pool.model_name, query_ids, on_progress=on_progress)
        ranking = (
            rank_by_similarity(candidates, queries) if candidates.image_ids and queries.image_ids else []
        )
        similarities = dict(ranking[:_MAX_SIMILAR_IMAGES])
        return ImageGroups([list(similarities)], similarities, notice)

    # The neighbours of a new taxon need not be novel themselves, so any unlabelled image is a candidate.
    with open_review_session(context.workspace) as session:
        excluded_ids = read_labelled_or_drawn_ids(session) if pool else read_drawn_ids(session)
    result = find_similar_to_ids(
        context.workspace,
        query_ids,
        _MAX_SIMILAR_IMAGES,
        excluded_ids=excluded_ids,
        deployments=pool.deployments if pool else (),
        on_progress=on_progress,
    )
    image_ids = result.rows["image_id"].to_pylist()
    similarities = dict(zip(image_ids, result.rows["similarity"].to_pylist(), strict=True))
    return ImageGroups(
        [image_ids], similarities, result.notice, pool is not None and _has_frames(context, pool)
    )


def _load_pool_vectors(
    context: ReviewContext, pool: ImagePool, on_progress: ProgressCallback
) -> tuple[ImageVectors, str | None]:
    """Return the vectors of one round of `pool`, and a notice if that is not simply all of it."""
    workspace = context.workspace
    scope = context.resolve_model_scope(pool.model_name)
    if pool.name == "class" and not pool.label:
        raise UserError("The pool 'class' needs a taxon. Choose one.")
    if pool.name == "novel" and not scope.versions:
        raise UserError(
            f"Novelty needs a model, and there is none named {pool.model_name!r} yet. "
            "Cluster the unlabelled images instead."
        )
    embedder = resolve_embedder(workspace, pool.model_name, on_progress=on_progress)
    round_size = int(embedder.on_demand_limit * _ROUND_FRACTION)
    notices = []
    if pool.name == "unlabelled":
        with open_review_session(workspace) as session:
            excluded_ids = read_labelled_or_drawn_ids(session)
        vectors = sample_vectors(
            workspace,
            pool.model_name,
            round_size,
            deployments=pool.deployments,
            excluded_ids=excluded_ids,
            on_progress=on_progress,
        )
    else:
        rows = _query_pool_images(context, scope, pool, round_size)
        if pool.name == "novel" and rows and rows["novelty"].null_count == len(rows):
            notices.append(_NO_NOVELTY_NOTICE)
        vectors = load_vectors(
            workspace, pool.model_name, rows["image_id"].to_pylist(), on_progress=on_progress
        )
    if len(vectors.image_ids) == round_size:
        notices.append(f"A round has at most {round_size:,} images. The next one replaces those you label.")
    return vectors, " ".join(notices) or None


def _query_pool_images(
    context: ReviewContext, scope: ModelScope, pool: ImagePool, max_count: int
) -> pa.Table:
    """Return the rows of class_pool.sql or novel_pool.sql."""
    with open_review_session(context.workspace, ["predictions", "detections", "images"]) as session:
        session.bind(
            model_versions=scope.versions, model_deployments=scope.deployments, deployment=pool.deployment
        )
        if pool.name == "class":
            labels = list_stored_spellings(context, pool.model_name, pool.label or "")
            return session.query_table("class_pool", labels=labels, max_count=max_count)
        return session.query_table(
            "novel_pool",
            min_novelty=NOVELTY_THRESHOLD,
            low_confidence_share=_LOW_CONFIDENCE_SHARE,
            max_count=max_count,
        )


def _has_frames(context: ReviewContext, pool: ImagePool) -> bool:
    return resolve_embedder(context.workspace, pool.model_name).preprocessing.kind == "frame"
