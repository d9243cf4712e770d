"""Finds the current embedder of a model name, or fits and stores one.

An embedder is a model version or the backbone, with a preprocessing and a projection. Vectors of two
embedders are never compared.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa
from deltalake.exceptions import CommitFailedError
from pydantic import ValidationError

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.hardware import count_cpu_cores
from taxastream.core.logging import logger
from taxastream.core.toml_files import StrictModel
from taxastream.core.workspace import Workspace
from taxastream.embeddings import backbone
from taxastream.embeddings.extractor import FeatureExtractor, ProgressCallback, ProgressReporter
from taxastream.embeddings.index import delete_index
from taxastream.embeddings.regions import PredictionSnapshot, create_no_images_error, decode_regions
from taxastream.embeddings.representation import (
    MIN_PROJECTION_SAMPLE_SIZE,
    REPRESENTATION_VERSION,
    Features,
    Projection,
    compute_vectors,
)
from taxastream.media.decoding import DecodedImage
from taxastream.media.preprocessing import Preprocessing, create_thumbnail, infer_preprocessing
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT, Architecture
from taxastream.models.registry import ModelRegistry
from taxastream.storage.repositories.embeddings import (
    EmbedderRepository,
    EmbeddingRepository,
    open_lazy_repository,
    read_embedder_rows,
    read_projection,
)
from taxastream.storage.schemas import replace_column

ON_DEMAND_LIMITS = {"crop": 20_000, "frame": 2_000}
"""How many images a query embeds at most, by `Preprocessing.kind`."""
FULL_SAMPLE_SIZE = 1000
"""An embedder that was fitted on fewer images is superseded when they have doubled."""
SUPERSEDED_RETENTION = timedelta(days=7)
"""How long the vectors of an embedder that is not current are kept, so that a rollback can use them."""

_PREPROCESSING_SAMPLE_SIZE = 200


class EmbedderDefinition(StrictModel):
    """The column `definition` of `embedders`."""

    representation: int
    architectures: list[Architecture] | None
    """The backbone's networks. None for a model, whose manifest lists them."""
    preprocessing: Preprocessing
    sample_size: int
    """On how many stored images it was fitted."""


@dataclass(frozen=True)
class Embedder:
    """Maps decoded images to unit vectors. Its networks are loaded on first use."""

    embedder_id: str
    model_name: str
    extractor: FeatureExtractor
    sample_size: int

    @property
    def workspace(self) -> Workspace:
        return self.extractor.workspace

    @property
    def model_version(self) -> str | None:
        return self.extractor.model.version if self.extractor.model else None

    @property
    def architectures(self) -> list[Architecture]:
        return self.extractor.architectures

    @property
    def preprocessing(self) -> Preprocessing:
        return self.extractor.preprocessing

    @property
    def input_px(self) -> int:
        return self.extractor.input_px

    @property
    def on_demand_limit(self) -> int:
        return ON_DEMAND_LIMITS[self.preprocessing.kind]

    @cached_property
    def projection(self) -> Projection | None:
        content = read_projection(self.workspace, self.embedder_id)
        return Projection.from_bytes(content) if content else None

    def embed_images(self, images: Sequence[DecodedImage]) -> np.ndarray:
        """Return (images, features) float32 with unit rows, for at least one image decoded for `input_px`."""
        return compute_vectors(self.extractor.extract_features(images), self.projection)

    def is_current(self) -> bool:
        model = _find_embedding_model(self.workspace, self.model_name)
        current = _find_stored_embedder(self.workspace, self.model_name, model, self.extractor.thread_count)
        return current is not None and current.embedder_id == self.embedder_id


def resolve_embedder(
    workspace: Workspace,
    model_name: str,
    *,
    use_backbone: bool = False,
    thread_count: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Embedder:
    """Return the embedder of the current model of `model_name`, or of the backbone if that has none.

    The first call fits it, which embeds up to `FULL_SAMPLE_SIZE` images.
    """
    thread_count = thread_count or count_cpu_cores()
    model = None if use_backbone else _find_embedding_model(workspace, model_name)
    embedder = _find_stored_embedder(workspace, model_name, model, thread_count)
    if embedder and not _has_outgrown_sample(embedder):
        return embedder
    return _fit_embedder(workspace, model_name, model, thread_count, on_progress)


def remove_superseded_vectors(embedder: Embedder, clock: Clock = SYSTEM_CLOCK) -> int:
    """Delete the old vectors and the indexes of the model name's other embedders. Return the row count."""
    workspace = embedder.workspace
    embedder_rows = read_embedder_rows(workspace, embedder.model_name)
    other_ids = {row["embedder_id"] for row in embedder_rows} - {embedder.embedder_id}
    if not other_ids:
        return 0
    for embedder_id in other_ids:
        delete_index(workspace, embedder_id)
    repository = open_lazy_repository(EmbeddingRepository, workspace)
    # After a conflict with another writer, the next call deletes them.
    with suppress(CommitFailedError):
        return repository.remove_old_rows(other_ids, clock.now() - SUPERSEDED_RETENTION)
    return 0


def _find_embedding_model(workspace: Workspace, model_name: str) -> ModelVersion | None:
    registry = ModelRegistry(workspace)
    version = registry.get_current_version(model_name)
    model = registry.find_model(version) if version else None
    return model if model and any(member.has_embeddings for member in _list_first_tier(model)) else None


def _list_first_tier(model: ModelVersion) -> list[Architecture]:
    """Return the first tier with only the plain view, which costs a fraction of the whole ensemble's TTA."""
    members = model.manifest.members[:FIRST_TIER_MEMBER_COUNT]
    return [member.model_copy(update={"views": "whole"}) for member in members]


def _find_stored_embedder(
    workspace: Workspace, model_name: str, model: ModelVersion | None, thread_count: int
) -> Embedder | None:
    """Return the newest embedder of `model`, or of the backbone, whose vectors this release would compute."""
    for row in read_embedder_rows(workspace, model_name):
        if row["model_version"] != (model.version if model else None):
            continue
        try:
            definition = EmbedderDefinition.model_validate_json(row["definition"])
        except ValidationError:
            # Another release has written it.
            continue
        extractor = _create_extractor(workspace, model, definition.preprocessing, thread_count)
        if definition == _create_definition(extractor, definition.sample_size):
            return Embedder(row["embedder_id"], model_name, extractor, definition.sample_size)
    return None


def _has_outgrown_sample(embedder: Embedder) -> bool:
    """Return whether a much larger sample can be had. A feed's first images are a poor one."""
    if embedder.sample_size >= FULL_SAMPLE_SIZE:
        return False
    required_count = min(2 * embedder.sample_size, FULL_SAMPLE_SIZE)
    return PredictionSnapshot(embedder.workspace).has_images(embedder.model_name, required_count)


def _fit_embedder(
    workspace: Workspace,
    model_name: str,
    model: ModelVersion | None,
    thread_count: int,
    on_progress: ProgressCallback | None,
) -> Embedder:
    """Fit an embedder on a sample of the stored images, and store it with the sample's vectors."""
    sample = PredictionSnapshot(workspace).sample_images(model_name, FULL_SAMPLE_SIZE)
    preprocessing = model.manifest.preprocessing if model else _infer_preprocessing(workspace, sample)
    if not (sample and preprocessing):
        raise create_no_images_error(workspace, model_name)
    extractor = _create_extractor(workspace, model, preprocessing, thread_count)
    logger.info(
        f"Fitting the embedder of {model.version if model else 'the backbone'} on {len(sample):,} images."
    )
    progress = ProgressReporter(len(sample), on_progress)
    batches = []
    for batch in extractor.iterate_stored_features(sample):
        batches.append(batch)
        progress.add_images(batch.image_count)
    if not batches:
        raise create_no_images_error(workspace, model_name)

    # Another process may have fitted one meanwhile, and stored many vectors with it.
    concurrent_embedder = _find_stored_embedder(workspace, model_name, model, thread_count)
    if concurrent_embedder and not _has_outgrown_sample(concurrent_embedder):
        return concurrent_embedder
    features = Features.concatenate([batch.features for batch in batches])
    has_projection = len(features.embeddings) >= MIN_PROJECTION_SAMPLE_SIZE
    projection = Projection.fit_to_features(features) if has_projection else None
    embedder = _store_embedder(model_name, extractor, len(sample), projection)
    region_rows = [row for batch in batches for row in batch.region_rows]
    repository = open_lazy_repository(EmbeddingRepository, workspace)
    repository.append_vectors(embedder.embedder_id, region_rows, compute_vectors(features, projection))
    if embedder.is_current():
        remove_superseded_vectors(embedder)
    return embedder


def _store_embedder(
    model_name: str, extractor: FeatureExtractor, sample_size: int, projection: Projection | None
) -> Embedder:
    model_version = extractor.model.version if extractor.model else None
    definition = _create_definition(extractor, sample_size).model_dump_json()
    projection_bytes = projection.to_bytes() if projection else None
    digest = hashlib.sha256(f"{model_name} {definition}".encode() + (projection_bytes or b"")).hexdigest()
    embedder_id = f"{model_version or 'backbone'}-{digest[:12]}"
    row = {
        "embedder_id": embedder_id,
        "model_name": model_name,
        "model_version": model_version,
        "definition": definition,
        "projection": projection_bytes,
    }
    open_lazy_repository(EmbedderRepository, extractor.workspace).append_rows([row])
    return Embedder(embedder_id, model_name, extractor, sample_size)


def _create_extractor(
    workspace: Workspace, model: ModelVersion | None, preprocessing: Preprocessing, thread_count: int
) -> FeatureExtractor:
    architectures = _list_first_tier(model) if model else backbone.BACKBONES[preprocessing.kind]
    return FeatureExtractor(workspace, model, architectures, preprocessing, thread_count)


def _create_definition(extractor: FeatureExtractor, sample_size: int) -> EmbedderDefinition:
    return EmbedderDefinition(
        representation=REPRESENTATION_VERSION,
        architectures=None if extractor.model else extractor.architectures,
        preprocessing=extractor.preprocessing,
        sample_size=sample_size,
    )


def _infer_preprocessing(workspace: Workspace, sample: pa.Table) -> Preprocessing | None:
    """Return what suits the whole images of `sample`, or None if none can be decoded."""
    whole_images = replace_column(sample[:_PREPROCESSING_SAMPLE_SIZE], "boxes_id", None)
    images = decode_regions(workspace, whole_images, input_px=0)
    thumbnails = [create_thumbnail(image.regions[0], footer_px=None) for image in images]
    return infer_preprocessing(thumbnails) if thumbnails else None
