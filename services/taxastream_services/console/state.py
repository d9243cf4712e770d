"""The services that the console's handlers share, and the types of their common parameters."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from cachetools import LRUCache
from fastapi import Depends, Query, Request
from PIL import Image
from pydantic import AfterValidator, Field

from taxastream.analytics.abundance_chart import AbundanceChartCache
from taxastream.analytics.open_rejects import OpenRejectCounter
from taxastream.core.logging import logger
from taxastream.core.names import validate_model_name
from taxastream.core.workspace import Workspace
from taxastream.embeddings.extractor import ProgressCallback
from taxastream.errors import get_first_line
from taxastream.media.decoding import decode_box_crops, decode_image
from taxastream.review.context import ReviewContext
from taxastream.review.discovery import ImageGroups
from taxastream.review.inspection import ClassifiedRegion
from taxastream.review.queues import UncertainImageQueue
from taxastream.review.submissions import LabellingService
from taxastream.review.tasks import TaskRunner
from taxastream.storage.schemas import Row

if TYPE_CHECKING:
    from taxastream.evaluation.attention import AttentionRenderer
    from taxastream.pipeline.classifier import BatchClassifier

JsonObject = dict[str, Any]
ModelName = Annotated[str, AfterValidator(validate_model_name)]
ModelNameQuery = Annotated[ModelName, Query(alias="line")]
ImageIdText = Annotated[str, Field(pattern=r"^[\w-]{1,80}$")]

_MAX_LOADED_ATTENTION_MODELS = 2


class OnDemandInference:
    """Runs models for single requests, and imports their libraries only at the first.

    Requests run one at a time, so that a burst of them neither fills the memory nor starves `serve`.
    """

    def __init__(self, context: ReviewContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._attention_renderers: LRUCache[str, AttentionRenderer] = LRUCache(_MAX_LOADED_ATTENTION_MODELS)

    def classify_image(self, data: bytes, model_name: str) -> Row:
        """Return a row of `predictions` without storing it. Raise `BadImageError` for an unreadable image."""
        self._context.require_models(model_name)
        with self._lock:
            return self._classifier.classify_image(data, model_name)

    def render_attention_map(self, data: bytes, region: ClassifiedRegion) -> Image.Image:
        with self._lock:
            renderer = self._load_attention_renderer(region.model_version)
            if region.box:
                [decoded] = decode_box_crops(data, [region.box], renderer.input_px)
            else:
                decoded = decode_image(data, renderer.input_px)
            return renderer.render_overlay(decoded)

    @cached_property
    def _classifier(self) -> BatchClassifier:
        from taxastream.pipeline.classifier import BatchClassifier

        return BatchClassifier(self._context.workspace, self._context.default_model_name)

    def _load_attention_renderer(self, model_version: str) -> AttentionRenderer:
        from taxastream.evaluation.attention import AttentionRenderer

        if model_version not in self._attention_renderers:
            registry = self._context.registry
            model = registry.fetch_files(registry.find_model(model_version))
            self._attention_renderers[model_version] = AttentionRenderer(model)
        return self._attention_renderers[model_version]


class ConsoleState:
    def __init__(
        self,
        workspace: Workspace,
        default_model_name: str,
        get_consumer_lag: Callable[[], int | None] | None = None,
    ) -> None:
        self.workspace = workspace
        self.get_consumer_lag = get_consumer_lag or (lambda: None)
        self.context = ReviewContext(workspace, default_model_name)
        self.reject_counter = OpenRejectCounter(workspace)
        self.charts = AbundanceChartCache(workspace)
        self.uncertain_queue = UncertainImageQueue(self.context)
        self.labelling = LabellingService(self.context)
        self.inference = OnDemandInference(self.context)
        self.searches: TaskRunner[ImageGroups] = TaskRunner()
        self._backlog_tasks: TaskRunner[None] = TaskRunner()

    def start_backlog_task(self, model_name: str) -> None:
        """Classify the images that have waited for `model_name` in the background, and log any failure."""

        def process_backlog(_: ProgressCallback) -> None:
            from taxastream.pipeline.backlog import process_backlog_after_promotion

            try:
                process_backlog_after_promotion(self.workspace, model_name)
            except Exception as error:
                cause = get_first_line(error)
                logger.warning(f"Cannot classify the unclassified images: {cause} Run `taxastream backfill`.")

        self._backlog_tasks.start_task(model_name, process_backlog)


# FastAPI would run a synchronous dependency in a worker thread.
async def _get_console_state(request: Request) -> ConsoleState:
    return request.app.state.console


State = Annotated[ConsoleState, Depends(_get_console_state)]
