"""Checks on real images that a member keeps its labels at a lower precision."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from taxastream.core.workspace import Workspace
from taxastream.errors import BadImageError
from taxastream.inference.backends.base import Backend
from taxastream.media.decoding import decode_image, encode_stored_copy
from taxastream.media.tta import MemberPreprocessing
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords

# A lower precision is used only if it keeps this share of the FP32 labels.
MIN_LABEL_AGREEMENT = 0.995
# Below 200 images the check allows no changed label at all. Below this count, even that proves too little.
MIN_STORED_IMAGE_COUNT = 100
_MAX_STORED_IMAGE_COUNT = 1000


class PrecisionCheck:
    """Compares backends with a reference backend on `pixels`, which is (images, size, size, 3) uint8."""

    def __init__(self, reference_backend: Backend, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self._reference_classes = self._predict_classes(reference_backend)

    def measure_label_agreement(self, backend: Backend) -> float:
        """Return the share of the images on which `backend` predicts the same class as the reference."""
        return float(np.mean(self._predict_classes(backend) == self._reference_classes))

    def _predict_classes(self, backend: Backend) -> np.ndarray:
        return backend.run_inference(self._pixels).logits.argmax(axis=1)


def preprocess_check_images(
    encoded_images: Sequence[bytes], size_px: int, preprocessing: MemberPreprocessing
) -> np.ndarray:
    """Return the plain view of each image, as (images, size_px, size_px, 3) uint8."""
    return np.stack(
        [preprocessing.create_model_input(decode_image(image, size_px), size_px) for image in encoded_images]
    )


def find_check_images(workspace: Workspace, model: ModelVersion, input_px: int) -> list[bytes]:
    """Return the encoded check images of `model`, else recent images of its model name, else none."""
    recorded_images = TrainingRecords(workspace).load_check_images(model)
    return recorded_images or _read_recent_images(workspace, model, input_px)


def _read_recent_images(workspace: Workspace, model: ModelVersion, input_px: int) -> list[bytes]:
    """Return the latest stored images that a version of the same model name classified, if enough exist."""
    # These load DuckDB and deltalake, which a model with recorded check images does not need.
    from taxastream.storage.query import read_latest_image_ids
    from taxastream.storage.repositories.images import read_stored_images

    # The images of another model name may come from another instrument, and give INT8 the wrong ranges.
    versions = [model.version, *ModelRegistry(workspace).list_versions(model.model_name)]
    image_ids = read_latest_image_ids(workspace, versions, _MAX_STORED_IMAGE_COUNT)
    if len(image_ids) < MIN_STORED_IMAGE_COUNT:
        return []
    images_by_id = {}
    for image_row in read_stored_images(workspace, image_ids):
        with suppress(BadImageError):
            decoded_image = decode_image(image_row["bytes"], input_px)
            images_by_id[image_row["image_id"]] = encode_stored_copy(image_row["bytes"], decoded_image)
    if len(images_by_id) < MIN_STORED_IMAGE_COUNT:
        return []
    return [images_by_id[image_id] for image_id in sorted(images_by_id)]
