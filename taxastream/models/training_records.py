"""The training data of a model version that must not be shared with it: check images and local paths.

The records are in `training-records/VERSION/`, beside `tables` and `models`, so on S3 every machine of the
workspace has them. Release 0.1.0 kept both in the model's directory, where they are still read.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.models.layout import CHECK_IMAGES_FILE_NAME, ModelVersion
from taxastream.storage.file_store import FileStore

_ORIGIN_FILE_NAME = "origin.json"


class TrainingRecords:
    def __init__(self, workspace: Workspace) -> None:
        self._record_store = FileStore(workspace.training_records)

    def save_check_images(self, version: str, encoded_images: Sequence[bytes]) -> None:
        """Store the images on which each machine checks that a lower precision keeps the labels."""
        tensors = {
            "bytes": np.frombuffer(b"".join(encoded_images), np.uint8),
            "ends": np.cumsum([len(image) for image in encoded_images]),
        }
        self._record_store.write_bytes(f"{version}/{CHECK_IMAGES_FILE_NAME}", safetensors.numpy.save(tensors))

    def load_check_images(self, model: ModelVersion) -> list[bytes]:
        """Return the encoded check images, or an empty list if this workspace does not have them."""
        content = FileStore(model.path).read_bytes(CHECK_IMAGES_FILE_NAME)
        if not content:
            content = self._record_store.read_bytes(f"{model.version}/{CHECK_IMAGES_FILE_NAME}")
        if content is None:
            return []
        try:
            tensors = safetensors.numpy.load(content)
        except SafetensorError:
            logger.warning(f"Ignoring the damaged {CHECK_IMAGES_FILE_NAME} of version {model.version}.")
            return []
        return [image.tobytes() for image in np.split(tensors["bytes"], tensors["ends"][:-1])]

    def save_origin(self, version: str, origin_fields: dict[str, Any]) -> None:
        content = json.dumps(origin_fields, indent=1).encode()
        self._record_store.write_bytes(f"{version}/{_ORIGIN_FILE_NAME}", content)

    def load_origin(self, model: ModelVersion) -> dict[str, Any]:
        """Return the fields of `TrainingOrigin`. For a model from another workspace, they hold no paths."""
        try:
            return json.loads(self._record_store.read_bytes(f"{model.version}/{_ORIGIN_FILE_NAME}") or b"")
        except ValueError:
            return model.manifest.training["origin"]
