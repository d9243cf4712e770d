"""Partitions a run's images into the sets that it trains and validates on."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taxastream.core.logging import logger, warn_with_examples
from taxastream.errors import UserError
from taxastream.media.preprocessing import Preprocessing, infer_preprocessing
from taxastream.models.layout import ModelVersion
from taxastream.training.examples import Example, ExampleMetadata, encode_labels
from taxastream.training.initial_weights import get_parent_preprocessing
from taxastream.training.inputs import TrainingInputs
from taxastream.training.job import ImageSet
from taxastream.training.pixel_cache import build_pixel_cache, decode_sample_thumbnails
from taxastream.training.recipe import Recipe
from taxastream.training.splits import select_balanced_subset, select_validation_images
from taxastream_taxonomy.lineages import Taxonomy


@dataclass(frozen=True)
class TrainingDataset:
    """`examples`, `classes` and `content_hashes` are indexed by the rows of every set except "related"."""

    examples: list[Example]
    classes: np.ndarray
    content_hashes: list[str]
    image_sets: dict[str, ImageSet]
    """Always "train" and "validation". "balanced", "related" and "pseudo" exist if they have images."""
    preprocessing: Preprocessing
    taxonomy: Taxonomy
    validation_origin: str
    """How the validation images were chosen, as the manifest records it."""
    decode_duration_s: float
    """The time to read and decode one image."""

    @property
    def labels(self) -> tuple[str, ...]:
        return self.image_sets["train"].labels


def build_dataset(
    inputs: TrainingInputs, recipe: Recipe, run_directory: Path, audited_hashes: Collection[str] = ()
) -> TrainingDataset:
    """Cache the pixels under `run_directory` and split the images, leaving out those in `audited_hashes`."""
    preprocessing, decode_duration_s = _choose_preprocessing_and_time_decoding(inputs, recipe)
    sizes_px = {member.size_px for member in recipe.members}
    cache_directory = run_directory / "images"
    examples = [*inputs.train, *inputs.validation, *inputs.pseudo_labelled]
    metadata = _cache_pixels_and_report_failures(examples, preprocessing, sizes_px, cache_directory)
    usable_rows = _find_usable_rows(examples, metadata, audited_hashes)
    set_ends = np.cumsum([len(inputs.train), len(inputs.validation)])
    train_rows, validation_rows, pseudo_rows = np.split(usable_rows, usable_rows.searchsorted(set_ends))
    labels = tuple(sorted({examples[row].label for row in train_rows}))
    if len(labels) < 2:
        raise UserError("Fewer than two classes have an image that can be decoded. Give more classes.")
    classes, all_labels = encode_labels(examples, labels)

    if inputs.validation:
        if unlearned_labels := all_labels[len(labels) :]:
            logger.warning(
                f"Skipping the classes with no usable training image: {', '.join(unlearned_labels)}."
            )
        validation_rows = validation_rows[classes[validation_rows] < len(labels)]
        validation_rows = _drop_leaked_rows(validation_rows, train_rows, examples, metadata, inputs.parent)
        validation_origin = inputs.validation_origin
    else:
        validation_origin, is_held_out = select_validation_images(
            [examples[row] for row in train_rows],
            [metadata[row] for row in train_rows],
            has_numbered_bursts=preprocessing.is_upright,
            trained_hashes=inputs.parent.trained_content_hashes if inputs.parent else (),
        )
        validation_rows = train_rows[is_held_out]
        train_rows = train_rows[~is_held_out]

    rows_by_set = {"train": train_rows, **_partition_validation_rows(validation_rows, classes, recipe)}
    labelled_hashes = {metadata[row].content_hash for row in [*train_rows, *validation_rows]}
    # A copy of a labelled image may be stored, without its label, under another id.
    unseen_pseudo_rows = [
        row
        for row in pseudo_rows
        if classes[row] < len(labels) and metadata[row].content_hash not in labelled_hashes
    ]
    if unseen_pseudo_rows:
        rows_by_set["pseudo"] = np.array(unseen_pseudo_rows)
        logger.info(f"Adding {len(unseen_pseudo_rows):,} unlabelled images, with pseudo-labels.")
    image_sets = {
        name: ImageSet(cache_directory, rows, classes[rows], labels) for name, rows in rows_by_set.items()
    }
    if inputs.related:
        image_sets["related"] = _build_related_set(
            inputs.related, preprocessing, sizes_px, run_directory / "related"
        )
    for set_name in sorted({stage.data for stage in recipe.stages} - image_sets.keys()):
        logger.info(f"Skipping the recipe's {set_name} stage, which has no images.")
    logger.info(
        f"{len(labels)} classes of {preprocessing.kind}s: {len(train_rows):,} images to train on, "
        f"{len(rows_by_set['validation']):,} to validate on ({validation_origin})."
    )
    return TrainingDataset(
        examples=examples,
        classes=classes,
        content_hashes=[entry.content_hash for entry in metadata],
        image_sets=image_sets,
        preprocessing=preprocessing,
        taxonomy=(inputs.taxonomy or Taxonomy({})).select_labels(labels),
        validation_origin=validation_origin,
        decode_duration_s=decode_duration_s,
    )


def _choose_preprocessing_and_time_decoding(
    inputs: TrainingInputs, recipe: Recipe
) -> tuple[Preprocessing, float]:
    """Return the run's preprocessing, and the seconds that it takes to read one decodable image."""
    started_at = time.monotonic()
    thumbnails = decode_sample_thumbnails(inputs.train, inputs.footer_px)
    preprocessing = inputs.preprocessing or infer_preprocessing(thumbnails)
    decode_duration_s = (time.monotonic() - started_at) / len(thumbnails)
    if inputs.parent and (parent_preprocessing := get_parent_preprocessing(inputs.parent)):
        return parent_preprocessing, decode_duration_s
    overrides = {"footer_px": inputs.footer_px}
    if not recipe.size_cue:
        overrides["reference_px"] = 1  # Every crop is at least this long, so every crop fills the input.
    return preprocessing.model_copy(update=overrides), decode_duration_s


def _cache_pixels_and_report_failures(
    examples: Sequence[Example], preprocessing: Preprocessing, sizes_px: set[int], cache_directory: Path
) -> list[ExampleMetadata]:
    metadata = build_pixel_cache(examples, preprocessing, sizes_px, cache_directory)
    failures = [
        f"{example.path}: {entry.problem}"
        for example, entry in zip(examples, metadata, strict=True)
        if entry.problem
    ]
    warn_with_examples(failures, "files cannot be decoded")
    return metadata


def _find_usable_rows(
    examples: Sequence[Example], metadata: Sequence[ExampleMetadata], audited_hashes: Collection[str]
) -> np.ndarray:
    """Return the indexes of the examples that were decoded and are in no audit."""
    audited_paths = [
        str(example.path)
        for example, entry in zip(examples, metadata, strict=True)
        if entry.content_hash in audited_hashes
    ]
    # A model that had trained on these would score better in the audit than on new images.
    warn_with_examples(audited_paths, "images were drawn for an audit, and are never trained on")
    return np.flatnonzero(
        [entry.problem is None and entry.content_hash not in audited_hashes for entry in metadata]
    )


def _drop_leaked_rows(
    validation_rows: np.ndarray,
    train_rows: np.ndarray,
    examples: Sequence[Example],
    metadata: Sequence[ExampleMetadata],
    parent: ModelVersion | None,
) -> np.ndarray:
    """Return `validation_rows` without the content that this run or `parent` trains on."""
    train_paths_by_hash = {metadata[row].content_hash: str(examples[row].path) for row in train_rows}
    if parent:
        train_paths_by_hash |= dict.fromkeys(parent.trained_content_hashes, f"an image of {parent.version}")
    is_leaked = np.array([metadata[row].content_hash in train_paths_by_hash for row in validation_rows], bool)
    duplicate_pairs = [
        f"{examples[row].path} = {train_paths_by_hash[metadata[row].content_hash]}"
        for row in validation_rows[is_leaked]
    ]
    warn_with_examples(
        duplicate_pairs, "files are in both the training and the validation images, and are only trained on"
    )
    return validation_rows[~is_leaked]


def _partition_validation_rows(
    validation_rows: np.ndarray, classes: np.ndarray, recipe: Recipe
) -> dict[str, np.ndarray]:
    """Return the rows of "validation", and of "balanced" if a stage of `recipe` trains on a part of them."""
    if not len(validation_rows):
        raise UserError(
            "No image is left to validate on. Give some class at least three different images, "
            "or pass other images of the same classes as --val."
        )
    if any(stage.data == "balanced" for stage in recipe.stages):
        # The images of the balanced stage are trained on, so they can no longer score or calibrate.
        is_balanced = select_balanced_subset(classes[validation_rows])
        if is_balanced.any():
            return {"validation": validation_rows[~is_balanced], "balanced": validation_rows[is_balanced]}
    return {"validation": validation_rows}


def _build_related_set(
    examples: Sequence[Example], preprocessing: Preprocessing, sizes_px: set[int], cache_directory: Path
) -> ImageSet:
    """Build the image set of `--related`, which has its own pixel cache and labels."""
    metadata = _cache_pixels_and_report_failures(examples, preprocessing, sizes_px, cache_directory)
    rows = np.flatnonzero([entry.problem is None for entry in metadata])
    classes, labels = encode_labels(examples[row] for row in rows.tolist())
    if len(labels) < 2:
        raise UserError("The --related images have fewer than two classes. Give more, or omit the option.")
    return ImageSet(cache_directory, rows, classes, tuple(labels))
