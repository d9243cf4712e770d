"""A simulated camera that records the expected image id of every file that it writes."""

import shutil
import threading
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from infra.harness.injection import POISON_SIZE_PX
from infra.simulated_files import encode_image
from taxastream.domain.records import ImageRecord
from taxastream.pipeline.identification import identify_record

DEPLOYMENT = "lake"
IMAGE_SIZE_PX = (32, 24)
_FILES_PER_DIRECTORY = 500
_FILES_PER_DAMAGED_FILE = 499
_FIRST_CAPTURE_TIME_S = 1_700_000_000
_IMAGES_PER_SECOND = 2


class SimulatedCamera:
    """Several threads may use it at once."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.directory = directory
        self.valid_ids: set[str] = set()
        self.damaged_ids: set[str] = set()
        """Of the truncated files, which must become rejects."""
        self.poison_ids: set[str] = set()
        """Of the images that kill a process under `injection.POISON_PATH`."""
        self._seed = seed
        self._image_numbers = count()
        self._ids_by_directory: dict[Path, set[str]] = {}
        self._lock = threading.Lock()
        directory.mkdir()

    def write_images(self, image_count: int, *, is_poison: bool = False) -> list[Path]:
        """Write small JPEGs into numbered subdirectories. One in 499 is truncated, unless `is_poison`."""
        with self._lock:
            return [self._write_next_image(is_poison=is_poison) for _ in range(image_count)]

    def write_uncompressed_frame(self, size_px: tuple[int, int]) -> tuple[str, int]:
        """Write a BMP, and return its image id and its size in bytes."""
        with self._lock:
            image_number = next(self._image_numbers)
            path = self.directory / f"frame-{image_number}.bmp"
            data = self._encode_noise_image(image_number, size_px, "BMP")
            path.write_bytes(data)
            image_id = _compute_image_id(path.name, data)
            self.valid_ids.add(image_id)
        return image_id, len(data)

    def create_record_without_file(self, *, should_be_stored: bool) -> ImageRecord:
        """Return a new image for a sender other than the feeder."""
        with self._lock:
            image_number = next(self._image_numbers)
            file_name = f"direct-{image_number}.jpeg"
            data = self._encode_noise_image(image_number, IMAGE_SIZE_PX, "JPEG")
            if should_be_stored:
                self.valid_ids.add(_compute_image_id(file_name, data))
        return ImageRecord(DEPLOYMENT, file_name, data)

    def pause_writing(self) -> AbstractContextManager[object]:
        """Return a context manager during which no file is written."""
        return self._lock

    def delete_stored_directories(self, stored_ids: set[str]) -> None:
        """Delete the older subdirectories whose images are all stored, as instruments with small disks do."""
        with self._lock:
            for directory in list(self._ids_by_directory)[:-1]:
                if self._ids_by_directory[directory] <= stored_ids:
                    shutil.rmtree(directory)
                    del self._ids_by_directory[directory]

    def _write_next_image(self, *, is_poison: bool) -> Path:
        image_number = next(self._image_numbers)
        data = self._encode_noise_image(image_number, POISON_SIZE_PX if is_poison else IMAGE_SIZE_PX, "JPEG")
        if is_poison:
            expected_ids = self.poison_ids
        elif (image_number + 1) % _FILES_PER_DAMAGED_FILE == 0:
            expected_ids = self.damaged_ids
            data = data[:-200]
        else:
            expected_ids = self.valid_ids
        directory = self.directory / str(image_number // _FILES_PER_DIRECTORY)
        directory.mkdir(exist_ok=True)
        capture_time_s = _FIRST_CAPTURE_TIME_S + image_number // _IMAGES_PER_SECOND
        path = directory / f"SPC-{capture_time_s}-{image_number}-1-0-0-8-8.jpeg"
        path.write_bytes(data)
        image_id = _compute_image_id(path.name, data)
        assert image_id not in expected_ids, f"two different files have the id {image_id}"
        expected_ids.add(image_id)
        self._ids_by_directory.setdefault(directory, set()).add(image_id)
        return path

    def _encode_noise_image(self, image_number: int, size_px: tuple[int, int], image_format: str) -> bytes:
        width, height = size_px
        generator = np.random.default_rng([self._seed, image_number])
        pixels = generator.integers(0, 256, (height, width, 3), np.uint8)
        return encode_image(Image.fromarray(pixels), image_format)


def _compute_image_id(file_name: str, data: bytes) -> str:
    return identify_record(ImageRecord(DEPLOYMENT, file_name, data)).image_id
