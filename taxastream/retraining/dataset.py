"""Assembles a challenger's training and test examples from the library, if any, and people's labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.retraining.class_mapping import ClassMapping, infer_class_mapping
from taxastream.retraining.labelled_images import LabelledImage, Split, read_labelled_images
from taxastream.retraining.library import (
    MOVED_DATA_ADVICE,
    Library,
    collect_content_hashes,
    has_too_few_validation_images,
    read_library,
)
from taxastream.training.examples import Example
from taxastream.training.inputs import TrainingInputs
from taxastream_taxonomy.lineages import Taxonomy, find_common_lineage, normalize_name

if TYPE_CHECKING:
    from taxastream.inference.backends.loader import BackendLoader

_MIN_NEW_CLASS_SIZE = 5
# Newly labelled images are repeated until they number this share of the original ones.
_TARGET_LABELLED_SHARE = 0.3
_MAX_REPEAT_COUNT = 4


@dataclass(frozen=True)
class RetrainingDataset:
    inputs: TrainingInputs
    random_test_examples: list[Example]
    """The library's validation images and the audited ones, which nobody selected."""
    selected_test_examples: list[Example]
    """A fixed fifth of the other labelled images, and those that calibrated the champion."""
    class_mapping: ClassMapping

    @property
    def has_library(self) -> bool:
        return bool(self.inputs.origin.data)


def build_retraining_dataset(
    workspace: Workspace, champion: ModelVersion, *, backend_loader: BackendLoader | None = None
) -> RetrainingDataset:
    """Return training and test examples that share no image content, labelled in today's classes.

    Args:
        backend_loader: For the champion, which runs only if the library lacks one of its classes.
    """
    resolver = load_workspace_resolver(workspace)
    library = read_library(workspace, champion, resolver.names)
    mapping = infer_class_mapping(workspace, library, champion, resolver, backend_loader)
    labelled_images = [
        replace(image, example=example)
        for image in read_labelled_images(workspace, champion, resolver)
        for example in _translate_examples([image.example], mapping)
    ]
    if not library.train:
        _check_champion_had_no_library(labelled_images, champion)
    labelled_train, test_images = _split_labelled_images(labelled_images, library, champion)

    # A person's later label for an original image replaces its first one.
    relabelled_hashes = {content_hash for image in labelled_train for content_hash in image.content_hashes}
    original_examples = [
        image.example for image in library.train if image.content_hash not in relabelled_hashes
    ]
    champion_labels = set(map(resolver.names.get_current_name, champion.manifest.labels))
    established_labels = {image.example.label for image in library.train} or champion_labels
    new_examples = _drop_unlearnable_labels(
        [image.example for image in labelled_train], established_labels, champion, resolver
    )
    train_labels = {example.label for example in original_examples + new_examples}

    # A class that the user has removed from the library is not tested. One that merely has no images is.
    removed_labels = champion_labels - train_labels if library.train else set()
    validation_examples = [
        example
        for example in _translate_examples([image.example for image in library.validation], mapping)
        if example.label not in removed_labels
    ]
    test_images = [image for image in test_images if image.example.label not in removed_labels]
    audited_examples = [image.example for image in test_images if image.split is Split.AUDIT]
    held_out_examples = [image.example for image in test_images if image.split is not Split.AUDIT]
    calibration_examples = validation_examples
    if not library.train or has_too_few_validation_images(len(validation_examples), champion):
        calibration_examples = validation_examples + held_out_examples
    _validate_example_counts(train_labels, calibration_examples, champion)

    repeat_count = _compute_repeat_count(len(original_examples), len(new_examples))
    inputs = TrainingInputs(
        train=original_examples + new_examples * repeat_count,
        validation=calibration_examples,
        taxonomy=_build_taxonomy(original_examples + new_examples, mapping, champion, resolver),
        origin=library.origin.model_copy(update={"former_classes": mapping.successors}),
        parent=champion,
    )
    return RetrainingDataset(inputs, validation_examples + audited_examples, held_out_examples, mapping)


def _check_champion_had_no_library(labelled_images: Sequence[LabelledImage], champion: ModelVersion) -> None:
    """Refuse a champion that was trained on unknown files, all of which a challenger would unlearn."""
    trained_hashes = champion.trained_content_hashes
    if trained_hashes and all(image.content_hashes.isdisjoint(trained_hashes) for image in labelled_images):
        raise UserError(
            f"This workspace has no record of the images that the model was trained on. {MOVED_DATA_ADVICE} "
            f"To do without them, run `taxastream train --from-labels --init {champion.version}`."
        )


def _translate_examples(examples: Sequence[Example], mapping: ClassMapping) -> list[Example]:
    """Return `examples` in the library's classes, without those of a class that it has split."""
    return [
        replace(example, label=label)
        for example in examples
        if (label := mapping.translate_true_label(example.label))
    ]


def _split_labelled_images(
    images: Sequence[LabelledImage], library: Library, champion: ModelVersion
) -> tuple[list[LabelledImage], list[LabelledImage]]:
    """Return the training images, and test images that neither model is trained on, each content once."""
    trained_hashes = champion.trained_content_hashes
    library_validation_hashes = collect_content_hashes(library.validation)
    validation_hashes = (champion.content_hashes["validation"] - trained_hashes) | library_validation_hashes

    def is_training_image(image: LabelledImage) -> bool:
        if image.split is Split.AUDIT or not image.content_hashes.isdisjoint(validation_hashes):
            return False
        # A held-out image that the champion was trained on can test nothing.
        return image.split is Split.TRAIN or not image.content_hashes.isdisjoint(trained_hashes)

    train_images = list(filter(is_training_image, images))
    seen_hashes = trained_hashes | library_validation_hashes | collect_content_hashes(library.train)
    seen_hashes.update(*(image.content_hashes for image in train_images))
    # `export folders` names each file by its image id, and encodes a TIFF anew, which changes its hash.
    library_stems = {image.example.path.stem for image in (*library.train, *library.validation)}
    test_images = []
    for image in images:
        if image.content_hashes.isdisjoint(seen_hashes) and image.example.image_id not in library_stems:
            test_images.append(image)
            seen_hashes |= image.content_hashes
    return train_images, test_images


def _drop_unlearnable_labels(
    examples: Sequence[Example], established_labels: set[str], champion: ModelVersion, resolver: LabelResolver
) -> list[Example]:
    """Drop the examples of any other label that is rare, or that like Copepoda is above an existing class."""
    ancestor_names = {"animalia"}
    for label in established_labels:
        lineage_names = [name for name in resolver.resolve_label(champion.version, label).lineage if name]
        ancestor_names.update(map(normalize_name, lineage_names[:-1]))
    champion_labels = set(map(resolver.names.get_current_name, champion.manifest.labels))
    example_counts = Counter(example.label for example in examples)
    other_labels = example_counts.keys() - established_labels
    dropped_labels = {label for label in other_labels if example_counts[label] < _MIN_NEW_CLASS_SIZE}
    dropped_labels |= {
        label for label in other_labels - champion_labels if normalize_name(label) in ancestor_names
    }
    if dropped_labels:
        logger.info(
            f"These labels are too rare or too coarse to become classes: {', '.join(sorted(dropped_labels))}."
        )
    if new_labels := (established_labels | other_labels) - dropped_labels - champion_labels:
        logger.info(f"New classes: {', '.join(sorted(new_labels))}.")
    return [example for example in examples if example.label not in dropped_labels]


def _validate_example_counts(
    train_labels: Collection[str], calibration_examples: Sequence[Example], champion: ModelVersion
) -> None:
    remedy = "Label more images in `taxastream console`, or give labelled files with"
    if len(train_labels) < 2:
        raise UserError(
            f"Fewer than two classes have images on which to retrain {champion.version}. {remedy} --data."
        )
    if not any(example.label in train_labels for example in calibration_examples):
        raise UserError(
            f"No labelled image is left to calibrate and test on: version {champion.version} was trained on "
            f"them, or they are needed for training. {remedy} --val."
        )


def _compute_repeat_count(original_count: int, new_count: int) -> int:
    """Return how many times each newly labelled example appears in the training set."""
    ideal_count = round(_TARGET_LABELLED_SHARE * original_count / max(new_count, 1))
    return min(_MAX_REPEAT_COUNT, max(1, ideal_count))


def _build_taxonomy(
    examples: Sequence[Example], mapping: ClassMapping, champion: ModelVersion, resolver: LabelResolver
) -> Taxonomy:
    """Return the workspace's lineage of each label. A renamed directory keeps that of its former class."""
    lineages = {}
    non_living = set()
    for label, hierarchy in {example.label: example.hierarchy for example in examples}.items():
        taxon = resolver.resolve_label(champion.version, label, hierarchy)
        lineage = taxon.lineage
        kinds = {taxon.kind}
        former_labels = mapping.list_predecessors(label)
        if former_labels and not resolver.is_known_label(label):
            former_taxa = [resolver.resolve_label(champion.version, name) for name in former_labels]
            if not any(lineage):
                lineage = find_common_lineage([former_taxon.lineage for former_taxon in former_taxa])
            if taxon.kind == "organism":
                kinds = {former_taxon.kind for former_taxon in former_taxa}
        lineages[label] = lineage
        if kinds == {"non-living"}:
            non_living.add(label)
    return Taxonomy(lineages, frozenset(non_living))
