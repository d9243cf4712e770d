"""Finds what has become of the champion's classes in a library that was reorganised.

The content hashes that the champion records per class show which directories hold them now. For a version
without that record, its predictions on the library's training images do. No test image is used.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.taxon_names import TaxonNames
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.retraining.library import Library, LibraryImage
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.training.examples import Example, read_images
from taxastream_taxonomy.lineages import normalize_name

if TYPE_CHECKING:
    from taxastream.inference.backends.loader import BackendLoader

_MAX_IMAGES_PER_CLASS = 200
# A class was moved if this share of its images remains, or if they make up a share of a new class.
_MIN_MOVED_SHARE = 0.5
_MIN_NEW_CLASS_SHARE = 0.2
_MIN_EVIDENCE_COUNT = 3
# A smaller share of a class in another directory is a correction, and no split.
_MIN_PART_SHARE = 0.1


@dataclass(frozen=True)
class ClassMapping:
    """Relates the classes that the library no longer has to those that it has."""

    successors: Mapping[str, list[str]]
    """By former class, the classes that hold its images, largest first. One that was removed has no entry."""
    best_answers: Mapping[str, str]
    """By former class, the class that is most often correct where the champion predicts it."""

    def translate_true_label(self, label: str) -> str | None:
        """Return a person's label in the library's classes, or None if its class was split."""
        successors = self.successors.get(label, [label])
        return successors[0] if len(successors) == 1 else None

    def list_predecessors(self, label: str) -> list[str]:
        return [former_label for former_label, labels in self.successors.items() if label in labels]


def infer_class_mapping(
    workspace: Workspace,
    library: Library,
    champion: ModelVersion,
    resolver: LabelResolver,
    backend_loader: BackendLoader | None,
) -> ClassMapping:
    """Return the mapping, including what earlier retrainings have found. The champion runs only if needed.

    Raises:
        UserError: A directory holds a sensitive taxon or people under a name that is not protected.
    """
    get_current_name = resolver.names.get_current_name
    library_labels = {image.example.label for image in library.train}
    champion_labels = set(map(get_current_name, champion.manifest.labels))
    former_labels = sorted(champion_labels - library_labels) if library_labels else []

    successors: dict[str, list[str]] = {}
    best_answers: dict[str, str] = {}
    if former_labels:
        predict_labels = partial(predict_current_labels, workspace, champion, backend_loader=backend_loader)
        predicted_counts = _count_predictions(library.train, predict_labels)
        best_answers = {
            label: predicted_counts[label].most_common(1)[0][0]
            for label in former_labels
            if predicted_counts[label]
        }
        evidence = _ClassEvidence(library, champion, resolver.names, predicted_counts)
        for label in former_labels:
            if labels := evidence.find_successors(label):
                successors[label] = labels
                _log_reorganisation(label, labels)
                _check_protection_is_kept(label, labels, champion, resolver)

    for former_label, labels in library.origin.former_classes.items():
        current_labels = [
            successor for name in map(get_current_name, labels) for successor in successors.get(name, [name])
        ]
        if get_current_name(former_label) not in library_labels:
            successors.setdefault(get_current_name(former_label), list(dict.fromkeys(current_labels)))
    return ClassMapping(successors, best_answers)


def predict_current_labels(
    workspace: Workspace,
    model: ModelVersion,
    examples: Sequence[Example],
    *,
    backend_loader: BackendLoader | None,
) -> list[str]:
    """Run `model` as it is served, and return its label for each example, under the current name."""
    # The inference stack is not loaded unless a model runs.
    from taxastream.inference.cascade import Cascade

    labels = list(map(read_taxon_names(workspace).get_current_name, model.manifest.labels))
    cascade = Cascade(model, workspace, backend_loader=backend_loader)
    result = cascade.predict(read_images(examples, cascade.input_px, f"Running {model.version}"))
    return [labels[class_index] for class_index in result.served.classes]


def list_lost_classes(champion: ModelVersion, challenger: ModelVersion, names: TaxonNames) -> list[str]:
    """Return, by their current names, the champion's classes that the challenger lacks."""
    challenger_keys = {normalize_name(names.get_current_name(label)) for label in challenger.manifest.labels}
    champion_labels = set(map(names.get_current_name, champion.manifest.labels))
    return sorted(label for label in champion_labels if normalize_name(label) not in challenger_keys)


def _count_predictions(
    images: Sequence[LibraryImage], predict_labels: Callable[[Sequence[Example]], list[str]]
) -> defaultdict[str, Counter[str]]:
    """Estimate, by predicted label, the number of `images` in each class, from a sample of each."""
    images_by_label = defaultdict(list)
    for image in sorted(images, key=lambda image: image.content_hash):
        images_by_label[image.example.label].append(image)
    examples = [
        image.example for images in images_by_label.values() for image in images[:_MAX_IMAGES_PER_CLASS]
    ]
    sample_counts = Counter(
        zip(predict_labels(examples), (example.label for example in examples), strict=True)
    )
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (predicted_label, label), sample_count in sample_counts.items():
        sampling_share = min(1, _MAX_IMAGES_PER_CLASS / len(images_by_label[label]))
        counts[predicted_label][label] = round(sample_count / sampling_share)
    return counts


class _ClassEvidence:
    """Tells a class that was moved from one that was removed, of which a few images may have been kept."""

    def __init__(
        self,
        library: Library,
        champion: ModelVersion,
        names: TaxonNames,
        predicted_counts: Mapping[str, Counter[str]],
    ) -> None:
        self._library = library
        self._predicted_counts = predicted_counts
        self._class_sizes = Counter(image.example.label for image in library.train)
        self._champion_labels = set(map(names.get_current_name, champion.manifest.labels))
        trained_hashes = champion.trained_content_hashes
        self._known_sizes = Counter(
            image.example.label for image in library.train if image.content_hash in trained_hashes
        )
        self._recorded_hashes: dict[str, set[str]] = defaultdict(set)
        for label, content_hashes in champion.content_hashes_by_class.items():
            self._recorded_hashes[names.get_current_name(label)] |= content_hashes

    def find_successors(self, former_label: str) -> list[str]:
        """Return the classes that hold the images of `former_label`, largest first."""
        former_hashes = self._recorded_hashes.get(former_label)
        if not former_hashes:
            # A new species also resembles some old one, so only a directory of known files counts.
            return [
                label
                for label, image_count in self._predicted_counts[former_label].most_common()
                if self._is_new_class_made_of(label, image_count)
                and self._known_sizes[label] >= _MIN_MOVED_SHARE * self._class_sizes[label]
            ]
        counts = Counter(
            image.example.label for image in self._library.train if image.content_hash in former_hashes
        )
        is_moved = counts.total() >= _MIN_MOVED_SHARE * len(former_hashes) or any(
            self._is_new_class_made_of(label, image_count) for label, image_count in counts.items()
        )
        if not is_moved:
            return []
        min_count = min(_MIN_PART_SHARE * counts.total(), max(counts.values()))
        return [
            label
            for label, image_count in counts.most_common()
            if image_count >= min_count or self._is_new_class_made_of(label, image_count)
        ]

    def _is_new_class_made_of(self, label: str, image_count: int) -> bool:
        min_count = max(_MIN_EVIDENCE_COUNT, _MIN_NEW_CLASS_SHARE * self._known_sizes[label])
        return label not in self._champion_labels and image_count >= min_count


def _log_reorganisation(former_label: str, labels: Sequence[str]) -> None:
    if len(labels) > 1:
        logger.info(
            f"The library has split {former_label!r} into {', '.join(map(repr, labels))}. Human labels of "
            f"{former_label!r} are not used until they are replaced in the console."
        )
    else:
        logger.info(
            f"The library has {former_label!r} under {labels[0]!r}. To use that name for the stored images "
            f"too, run `taxastream taxa merge` with --into."
        )


def _check_protection_is_kept(
    former_label: str, labels: Sequence[str], champion: ModelVersion, resolver: LabelResolver
) -> None:
    former = resolver.resolve_label(champion.version, former_label)
    for label in labels:
        taxon = resolver.resolve_label(champion.version, label)
        stated_attributes = resolver.get_stated_attributes(label)
        is_sensitivity_lost = former.is_sensitive and not (
            taxon.is_sensitive or "sensitive" in stated_attributes
        )
        is_withheld = taxon.kind == "human" or (former.is_vehicle and taxon.is_vehicle)
        was_withheld = former.kind == "human" or former.is_vehicle
        if is_sensitivity_lost or (was_withheld and not is_withheld and "kind" not in stated_attributes):
            raise UserError(
                f"The library's class {label!r} holds the images of {former_label!r}, which exports protect, "
                f"but {label!r} is not protected. Rename the taxon with `taxastream taxa rename`, or state "
                f"`sensitive` and `kind` for {label!r} with `taxastream taxa import`."
            )
