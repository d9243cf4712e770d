"""Reads the library, the labelled files that a model was first trained on, as it is today.

Files are recognized by their content, so they may have been moved, renamed, added or deleted.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from taxastream.core.workspace import Workspace
from taxastream.domain.taxon_names import TaxonNames
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.training_records import TrainingRecords
from taxastream.training.examples import Example, ExampleMetadata, read_decodable_examples
from taxastream.training.inputs import TrainingOrigin, read_examples
from taxastream.training.splits import select_validation_images
from taxastream_taxonomy.lineages import normalize_name

_MIN_VALIDATION_COUNT = 10
_MIN_REMAINING_VALIDATION_SHARE = 0.5
MOVED_DATA_ADVICE = "Give the location of the original images with --data and --val, or in the settings."


@dataclass(frozen=True, slots=True)
class LibraryImage:
    example: Example
    metadata: ExampleMetadata

    @property
    def content_hash(self) -> str:
        return self.metadata.content_hash


@dataclass(frozen=True)
class Library:
    """The two lists share no content, and the champion was not trained on `validation`."""

    origin: TrainingOrigin
    train: list[LibraryImage] = field(default_factory=list)
    """Empty for a champion that has no library."""
    validation: list[LibraryImage] = field(default_factory=list)


def read_library(workspace: Workspace, champion: ModelVersion, names: TaxonNames) -> Library:
    """Read the champion's library, if it has one, with each label under its current name.

    The images that calibrated the champion stay in validation, since the challenger starts from its weights.
    """
    recorded_origin = TrainingOrigin.model_validate(TrainingRecords(workspace).load_origin(champion))
    settings = workspace.settings.retrain
    origin = recorded_origin.model_copy(
        update={
            "data": [settings.data] if settings.data else recorded_origin.data,
            "validation": settings.validation or recorded_origin.validation,
        }
    )
    data_examples = []
    separate_examples = []
    try:
        if origin.data:
            data_examples = read_examples(*origin.data, include_boxes=origin.boxes)
        if origin.validation and (settings.validation or origin.validation.exists()):
            separate_examples = read_examples(origin.validation, include_boxes=origin.boxes)
    except UserError as error:
        raise UserError(f"{error} {MOVED_DATA_ADVICE}") from error

    class_names = {
        normalize_name(name): name for name in map(names.get_current_name, champion.manifest.labels)
    }
    images = []
    all_examples = [*data_examples, *separate_examples]
    for example, metadata in read_decodable_examples(all_examples, "Finding the original images"):
        name = names.get_current_name(example.label)
        label = class_names.setdefault(normalize_name(name), name)
        images.append(LibraryImage(replace(example, label=label), metadata))

    library = _split_images(origin, images, {example.path for example in separate_examples}, champion)
    if recorded_origin.data:
        _check_library_is_related(library, champion)
    if has_too_few_validation_images(len(library.validation), champion):
        return _hold_out_new_images(library, champion)
    return library


def has_too_few_validation_images(image_count: int, champion: ModelVersion) -> bool:
    """Return whether a challenger would be calibrated on far fewer images than `champion` was."""
    champion_count = len(champion.content_hashes["validation"])
    return image_count < max(_MIN_VALIDATION_COUNT, _MIN_REMAINING_VALIDATION_SHARE * champion_count)


def collect_content_hashes(images: Iterable[LibraryImage]) -> set[str]:
    return {image.content_hash for image in images}


def _split_images(
    origin: TrainingOrigin, images: list[LibraryImage], separate_paths: set[Path], champion: ModelVersion
) -> Library:
    """Assign `images` to the two lists. Those at `separate_paths`, from `--val`, are never trained on."""
    trained_hashes = champion.trained_content_hashes
    validation_hashes = champion.content_hashes["validation"] - trained_hashes
    train = [
        image
        for image in images
        if image.content_hash not in validation_hashes and image.example.path not in separate_paths
    ]
    seen_hashes = trained_hashes | collect_content_hashes(train)
    # An image that was moved may be left in both sources, and would then count twice.
    validation = {
        (image.content_hash, image.example.frame_path and image.example.path): image
        for image in reversed(images)
        if image.content_hash not in seen_hashes
    }
    return Library(origin, train, list(reversed(validation.values())))


def _check_library_is_related(library: Library, champion: ModelVersion) -> None:
    """Refuse a library with none of the champion's training images, which is probably a wrong path."""
    if champion.trained_content_hashes.isdisjoint(collect_content_hashes(library.train)):
        original_hashes = champion.content_hashes.get("original", champion.content_hashes["train"])
        raise UserError(
            f"None of the {len(original_hashes):,} images that the model was first trained on is in "
            f"{', '.join(map(str, library.origin.data))}. {MOVED_DATA_ADVICE} To train on other images "
            f"instead, run `taxastream train DATA --init {champion.version}`."
        )


def _hold_out_new_images(library: Library, champion: ModelVersion) -> Library:
    """Move a part of the images that are new to the champion into validation, keeping bursts together."""
    _, is_held_out = select_validation_images(
        [image.example for image in library.train],
        [image.metadata for image in library.train],
        has_numbered_bursts=champion.manifest.preprocessing.is_upright,
        trained_hashes=champion.trained_content_hashes,
    )
    train = list(compress(library.train, ~is_held_out))
    return Library(library.origin, train, [*library.validation, *compress(library.train, is_held_out)])
