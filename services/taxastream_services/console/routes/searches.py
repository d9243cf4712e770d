"""Searches by embedding. Each runs as a background task, since it may have to embed images first.

A response has `groups` of image ids once the task has ended. Until then it has `task`, which the client
polls, and the `done` and `total` numbers of images.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from taxastream.review.discovery import (
    ImageGroups,
    ImagePool,
    PoolName,
    find_clusters,
    find_similar_images,
    grow_class,
    list_suggested_images,
    split_images,
)
from taxastream.review.tasks import BackgroundTask
from taxastream_services.console.state import ConsoleState, ImageIdText, JsonObject, ModelName, State

router = APIRouter(prefix="/api/searches")

_POLL_WAIT_S = 0.7
_MAX_SPLIT_IMAGES = 20_000


class PoolRequest(BaseModel):
    model_name: ModelName = Field(alias="line")
    deployment: str | None = None
    pool_name: PoolName = Field("unlabelled", alias="scope")
    taxon: str | None = None

    def build_pool(self) -> ImagePool:
        return ImagePool(
            model_name=self.model_name,
            deployment=self.deployment or None,
            name=self.pool_name,
            label=self.taxon,
        )


class GrowthRequest(PoolRequest):
    label: str


class SimilarityRequest(BaseModel):
    image_id: ImageIdText
    pool: PoolRequest | None = None


class SplitRequest(BaseModel):
    model_name: ModelName = Field(alias="line")
    image_ids: tuple[ImageIdText, ...] = Field(max_length=_MAX_SPLIT_IMAGES)


@router.post("/clusters")
def start_clustering(state: State, request: PoolRequest) -> JsonObject:
    return _start_search(state, find_clusters, request.build_pool())


@router.post("/split")
def start_split(state: State, request: SplitRequest) -> JsonObject:
    return _start_search(state, split_images, request.model_name, request.image_ids)


@router.post("/growth")
def start_class_growth(state: State, request: GrowthRequest) -> JsonObject:
    return _start_search(state, grow_class, request.build_pool(), request.label)


@router.post("/similar")
def start_similarity_search(state: State, request: SimilarityRequest) -> JsonObject:
    pool = request.pool.build_pool() if request.pool else None
    return _start_search(state, find_similar_images, pool, request.image_id)


@router.post("/suggested")
def start_suggestion_search(state: State, request: PoolRequest) -> JsonObject:
    return _start_search(state, list_suggested_images, request.build_pool())


@router.get("/{task_id}")
def poll_search(state: State, task_id: str) -> JsonObject:
    return _serialize_task(state.searches.get_task(task_id))


def _start_search(state: ConsoleState, search: Callable[..., ImageGroups], *arguments: Any) -> JsonObject:
    """`search` takes the context, the hashable `arguments`, and a progress callback."""
    task = state.searches.start_task((search, *arguments), partial(search, state.context, *arguments))
    return _serialize_task(task)


def _serialize_task(task: BackgroundTask[ImageGroups]) -> JsonObject:
    if not task.wait_until_done(_POLL_WAIT_S):
        completed_count, total_count = task.progress
        return {"task": task.task_id, "done": completed_count, "total": total_count}
    return vars(task.future.result())
