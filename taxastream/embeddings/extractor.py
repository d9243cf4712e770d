"""Runs an embedder's networks on decoded or stored images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.embeddings import backbone
from taxastream.embeddings.regions import ImageRegions, decode_regions
from taxastream.embeddings.representation import Features, join_backbone_outputs, join_model_outputs
from taxastream.media.decoding import DecodedImage
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import Architecture, compute_input_px
from taxastream.models.registry import ModelRegistry
from taxastream.storage.schemas import Row

if TYPE_CHECKING:
    from taxastream.inference.members import MemberRunner

type ProgressCallback = Callable[[int, int], None]
"""Gets the numbers of images that are done and in all. It may raise to cancel."""

_MAX_BATCH_REGIONS = 128
_MAX_BATCH_PIXELS = 16_000_000


class FeatureBatch(NamedTuple):
    image_count: int
    region_rows: list[Row]
    """`image_id`, `boxes_id`, `detection_id` and `score` of each row of `features`."""
    features: Features


class ProgressReporter:
    """Counts embedded images, for the log and for a callback."""

    def __init__(self, total_count: int, on_progress: ProgressCallback | None) -> None:
        self.done_count = 0
        self._total_count = total_count
        self._on_progress = on_progress
        self._log_timer = IntervalTimer()
        self.add_images(0)

    def add_images(self, image_count: int) -> None:
        self.done_count += image_count
        if self._log_timer.is_due():
            logger.info(f"Embedded {self.done_count:,} of {self._total_count:,} images.")
        if self._on_progress:
            self._on_progress(self.done_count, self._total_count)


@dataclass(frozen=True)
class FeatureExtractor:
    """The networks are loaded on first use."""

    workspace: Workspace
    model: ModelVersion | None
    """None for the pretrained backbone."""
    architectures: list[Architecture]
    preprocessing: Preprocessing
    thread_count: int

    @property
    def input_px(self) -> int:
        return compute_input_px(self.architectures)

    def extract_features(self, images: Sequence[DecodedImage]) -> Features:
        """Run on at least one image that was decoded for `input_px`."""
        _, member_outputs = self._runner.run_first_tier_and_tta(images)
        return join_model_outputs(member_outputs) if self.model else join_backbone_outputs(member_outputs)

    def iterate_stored_features(self, images: pa.Table) -> Iterator[FeatureBatch]:
        """Yield the features of `images`, which has `image_id` and `boxes_id`. No image spans two batches."""
        for batch in _group_into_batches(decode_regions(self.workspace, images, self.input_px)):
            region_rows = [
                {
                    "image_id": image.image_id,
                    "boxes_id": image.boxes_id,
                    "detection_id": box.get("detection_id"),
                    "score": box.get("score"),
                }
                for image in batch
                for box in image.boxes or [{}]
            ]
            features = self.extract_features([region for image in batch for region in image.regions])
            yield FeatureBatch(len(batch), region_rows, features)

    @cached_property
    def _runner(self) -> MemberRunner:
        # These load SciPy, which a query by id does not need.
        from taxastream.inference.backends import loader
        from taxastream.inference.members import MemberRunner

        if self.model:
            model = ModelRegistry(self.workspace).fetch_files(self.model)
            class_count = len(model.manifest.labels)
            request = loader.BackendRequest(
                self.workspace, model, self.architectures, class_count, self.preprocessing, self.thread_count
            )
            backends = loader.load_backends(request).backends
        else:
            backends = [
                backbone.load_backbone_backend(self.workspace, architecture, self.thread_count)
                for architecture in self.architectures
            ]
        return MemberRunner(self.architectures, backends, self.preprocessing)


def _group_into_batches(images: Iterable[ImageRegions]) -> Iterator[list[ImageRegions]]:
    batch: list[ImageRegions] = []
    region_count = 0
    pixel_count = 0
    for image in images:
        batch.append(image)
        region_count += len(image.regions)
        pixel_count += sum(region.image.width * region.image.height for region in image.regions)
        if region_count >= _MAX_BATCH_REGIONS or pixel_count >= _MAX_BATCH_PIXELS:
            yield batch
            batch = []
            region_count = 0
            pixel_count = 0
    if batch:
        yield batch
