"""Runs a model on labelled images, keeping every member's output beside the true class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from taxastream.core.logging import logger, warn_with_examples
from taxastream.errors import BadImageError, UserError
from taxastream.inference.cascade import Cascade, ExhaustiveResult
from taxastream.inference.ensemble import PredictionBatch
from taxastream.media.decoding import DecodedImage, decode_image
from taxastream.media.hashing import compute_content_hash
from taxastream.models.label_matching import match_labels
from taxastream.sources.files import read_image_bytes
from taxastream.training.examples import Example, encode_labels, iterate_with_progress


@dataclass(frozen=True)
class Evaluation:
    cascade: Cascade
    examples: list[Example]
    """Those that could be decoded, in the order of every per-image array."""
    true_classes: np.ndarray
    labels: list[str]
    """The model's labels, followed by any that only the examples have."""
    exhaustive_result: ExhaustiveResult
    unreadable_count: int
    trained_on_count: int

    @property
    def served_predictions(self) -> PredictionBatch:
        return self.exhaustive_result.cascade_result.served

    @property
    def predicted_classes(self) -> np.ndarray:
        return self.served_predictions.classes

    @property
    def is_correct(self) -> np.ndarray:
        return self.predicted_classes == self.true_classes


def evaluate_examples(
    cascade: Cascade, examples: Sequence[Example], rename_label: Callable[[str], str] = str
) -> Evaluation:
    """Classify `examples` exhaustively. Warn about unreadable or trained-on images, and new classes.

    Args:
        rename_label: Returns a label's current name. Labels that have the same one count as equal.
    """
    trained_hashes = cascade.model.trained_content_hashes
    decoded_examples = []
    decode_failures = []
    trained_on_paths = []

    def decode_readable_examples() -> Iterator[DecodedImage]:
        for example in iterate_with_progress(examples, "Scoring"):
            try:
                image_bytes = read_image_bytes(example.path)
                image = decode_image(image_bytes, cascade.input_px)
            except BadImageError as error:
                decode_failures.append(f"{example.path}: {error}")
                continue
            decoded_examples.append(example)
            if compute_content_hash(image_bytes) in trained_hashes:
                trained_on_paths.append(str(example.path))
            yield image

    images = decode_readable_examples()
    first_image = next(images, None)
    result = None if first_image is None else cascade.predict_exhaustively(chain([first_image], images))
    warn_with_examples(decode_failures, "files cannot be decoded, and are skipped")
    warn_with_examples(trained_on_paths, "files were trained on, so the scores are too optimistic")
    if result is None:
        raise UserError("None of the images can be decoded. Give JPEG, PNG, TIFF or BMP files.")

    relabelled_examples = _convert_to_model_labels(
        decoded_examples, cascade.manifest.labels, result.cascade_result.served.probabilities, rename_label
    )
    true_classes, labels = encode_labels(relabelled_examples, cascade.manifest.labels)
    if unlearned_labels := labels[len(cascade.manifest.labels) :]:
        logger.warning(
            "The model never learned these classes, so their images count as errors: "
            f"{', '.join(unlearned_labels)}."
        )
    return Evaluation(
        cascade=cascade,
        examples=decoded_examples,
        true_classes=true_classes,
        labels=labels,
        exhaustive_result=result,
        unreadable_count=len(decode_failures),
        trained_on_count=len(trained_on_paths),
    )


def _convert_to_model_labels(
    examples: Sequence[Example],
    model_labels: Sequence[str],
    probabilities: np.ndarray,
    rename_label: Callable[[str], str],
) -> Iterator[Example]:
    """Spell each label as the model does. Of several merged classes, the most probable one is taken."""
    matches = match_labels((rename_label(example.label) for example in examples), model_labels, rename_label)
    for example, classes, image_probabilities in zip(examples, matches, probabilities, strict=True):
        if classes:
            yield replace(example, label=model_labels[classes[image_probabilities[classes].argmax()]])
        else:
            yield example
