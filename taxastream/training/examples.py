"""Labelled images, and how their files are read."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger, warn_with_examples
from taxastream.domain.image_id import ImageId
from taxastream.errors import BadImageError
from taxastream.media.decoding import DecodedImage, decode_image
from taxastream.media.hashing import compute_content_hash
from taxastream.sources.files import read_image_bytes
from taxastream.sources.registry import read_capture_metadata
from taxastream_taxonomy.lineages import normalize_name


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled image."""

    path: Path
    label: str
    group: str | None = None
    """Its sample or sequence, whose images are correlated."""
    frame_path: Path | None = None
    """For the crop of a box, the frame that it was cut from."""
    hierarchy: str | None = None
    """The label's ancestors, as the annotation file gives them."""
    image_id: ImageId | None = None
    """Set for a stored image, whose `path` is a temporary copy."""
    source: str | None = None
    """The file that a stored image came from."""
    original_hash: str | None = None
    """The content hash of that file, if the stored copy is reduced and so has another."""


@dataclass(frozen=True, slots=True)
class ExampleMetadata:
    """The properties of an image that determine its side of a split, or why it is unusable."""

    content_hash: str = ""
    capture_time_s: float | None = None
    """The instrument's clock, in seconds since 1970."""
    problem: str | None = None


def encode_labels(examples: Iterable[Example], labels: Iterable[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Return each example's class index, and `labels` extended by those that only `examples` have."""
    all_labels = list(labels)
    class_indexes = {normalize_name(label): index for index, label in enumerate(all_labels)}
    classes = []
    for example in examples:
        label_key = normalize_name(example.label)
        if label_key not in class_indexes:
            class_indexes[label_key] = len(all_labels)
            all_labels.append(example.label)
        classes.append(class_indexes[label_key])
    return np.array(classes, dtype=int), all_labels


def iterate_with_progress(examples: Sequence[Example], activity: str) -> Iterator[Example]:
    """Yield `examples`, periodically logging "`activity`: N of M images."."""
    log_timer = IntervalTimer()
    for done_count, example in enumerate(examples):
        if log_timer.is_due():
            logger.info(f"{activity}: {done_count:,} of {len(examples):,} images.")
        yield example


def read_image(path: Path, input_px: int) -> DecodedImage:
    return decode_image(read_image_bytes(path), input_px)


def read_images(examples: Sequence[Example], input_px: int, activity: str) -> Iterator[DecodedImage]:
    """Decode `examples` lazily, logging progress under `activity`."""
    return (read_image(example.path, input_px) for example in iterate_with_progress(examples, activity))


def read_example_metadata(example: Example, image_bytes: bytes) -> ExampleMetadata:
    """Return the metadata of the image. A crop gets its frame's, so that both stay on one side of a split."""
    path = example.path
    if example.frame_path:
        path = example.frame_path
        image_bytes = read_image_bytes(path)
    capture_time = read_capture_metadata(path.name, image_bytes).time
    # Stored copies and the files of `export folders` have lost their metadata. An id starts with the time.
    image_id = example.image_id or ImageId.parse(path.stem)
    if not capture_time and image_id and image_id.has_capture_time:
        with suppress(ValueError):
            capture_time = datetime.fromisoformat(image_id.clock_prefix)
    capture_time_s = capture_time.replace(tzinfo=UTC).timestamp() if capture_time else None
    return ExampleMetadata(example.original_hash or compute_content_hash(image_bytes), capture_time_s)


def read_decodable_examples(
    examples: Sequence[Example], activity: str
) -> list[tuple[Example, ExampleMetadata]]:
    """Return each example that can be read, with its metadata, and warn of the others."""
    pairs = []
    failures = []
    for example in iterate_with_progress(examples, activity):
        try:
            pairs.append((example, read_example_metadata(example, read_image_bytes(example.path))))
        except BadImageError as error:
            failures.append(f"{example.path}: {error}")
    warn_with_examples(failures, "files cannot be decoded")
    return pairs
