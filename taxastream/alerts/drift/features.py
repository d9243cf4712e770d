"""Measures what the drift detector needs to know about one image."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_image
from taxastream.sources.registry import parse_object_centre
from taxastream.storage.schemas import Row

# In 8-bit levels.
_MAX_NIGHT_CHROMA = 3
_MAX_NIGHT_BRIGHTNESS = 50
# Keeps the ratio finite in a uniform image.
_DETAIL_FLOOR = 0.05


class ImageObservation(NamedTuple):
    """The detector's state stores it as an array, so the order of the fields is a stored format."""

    image_id: str
    time_s: float
    model_version: str
    label: str
    group: str
    """Quality is compared within a group: a crop's label, or a frame's `day` or `night`."""
    sharpness: float
    """A logarithm, so that a difference is a ratio."""
    contrast: float
    """A logarithm too."""
    agreement: float | None
    """Among the first tier's members."""
    novelty: float | None
    centre_x_px: float | None = None
    """A crop's position in the instrument's field of view, where its file name gives one."""
    centre_y_px: float | None = None


def measure_image(prediction: Row, image_bytes: bytes, *, is_camera: bool) -> ImageObservation | None:
    """Return the features of a stored image and its row of `predictions`, or None if it cannot be decoded."""
    try:
        image = decode_image(image_bytes).image
    except BadImageError:
        return None
    group = prediction["label"]
    if is_camera:
        # The burnt-in strip with the date stays sharp whatever is on the lens.
        margin_px = image.height // 8
        image = image.crop((0, margin_px, image.width, image.height - margin_px))
        group = "night" if _is_night_frame(image) else "day"
    sharpness, contrast = _measure_sharpness_and_contrast(image)
    centre_x_px, centre_y_px = parse_object_centre(prediction["source"] or "") or (None, None)
    return ImageObservation(
        image_id=prediction["image_id"],
        time_s=prediction["captured_at"].timestamp(),
        model_version=prediction["model_version"],
        label=prediction["label"],
        group=group,
        sharpness=round(sharpness, 3),
        contrast=round(contrast, 3),
        agreement=prediction["quorum_agreement"],
        novelty=prediction["novelty"],
        centre_x_px=centre_x_px,
        centre_y_px=centre_y_px,
    )


def _is_night_frame(image: Image.Image) -> bool:
    """An infrared flash gives a grey frame, and a white flash a dark one."""
    pixels = np.asarray(image.reduce(4))
    is_grey = np.ptp(pixels, axis=2).mean() < _MAX_NIGHT_CHROMA
    return bool(is_grey or np.median(pixels) < _MAX_NIGHT_BRIGHTNESS)


def _measure_sharpness_and_contrast(image: Image.Image) -> tuple[float, float]:
    grey_image = image.convert("L")
    original, lightly_blurred, heavily_blurred = (
        np.asarray(grey_image.filter(ImageFilter.GaussianBlur(sigma_px)), np.float32)
        for sigma_px in (0, 1, 3)
    )
    # The ratio of fine to coarse detail does not depend on brightness.
    fine_detail = _compute_rms(original - lightly_blurred)
    coarse_detail = _compute_rms(lightly_blurred - heavily_blurred)
    sharpness = math.log((fine_detail + _DETAIL_FLOOR) / (coarse_detail + _DETAIL_FLOOR))

    # The distance from the background serves dark-field and bright-field images alike.
    background_distances = np.abs(lightly_blurred - np.median(lightly_blurred))
    contrast = math.log(float(np.percentile(background_distances, 99.5)) + 1)
    return sharpness, contrast


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
