"""Decodes JPEG, PNG, TIFF and BMP files to upright 8-bit RGB, within limits on time and memory.

Bad input raises `BadImageError`, whose message becomes the `reason` of a reject. `MemoryError` passes
through, because it is a fault of the machine and not of the image.
"""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from taxastream.errors import BadImageError

MAX_PIXELS = 80_000_000
# JPEG's own limit. Pillow allocates and processes each row separately, however narrow it is.
MAX_SIDE_PX = 65_535
MAX_SEGMENT_COUNT = 50_000
"""The limit on a file's JPEG segments, PNG chunks or TIFF directories."""

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP")
_MAX_READ_CALLS = 4 * MAX_SEGMENT_COUNT
# Each scan of a progressive JPEG passes over all pixels. Encoders write about ten.
_MAX_SCANNED_PIXELS = 32 * MAX_PIXELS
# No image is reduced below this, so that a stored copy is fit for review.
_MIN_REDUCED_SIDE_PX = 480
_STORED_COPY_QUALITY = 88
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_BOX_MARGIN_FACTOR = 1.1
_MIN_BOX_SIDE_FRACTION = 0.01
_MAX_12_BIT_LEVEL = 4095
_MAX_OUTLIER_FRACTION = 0.01
_MIN_OBJECT_SIDE_PX = 4

type PixelBounds = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
type RelativeBox = tuple[float, float, float, float]
"""Left, top, width and height, in fractions of the upright frame."""

# Pillow warns of odd metadata, which is harmless, and of large images, which `open_image` refuses.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image
    """Upright RGB, possibly reduced."""
    full_size: tuple[int, int]
    """The upright width and height before any reduction."""

    def crop(self, bounds: PixelBounds) -> DecodedImage:
        """Return the region `bounds`, given in the pixels of `image`, and at least one pixel."""
        left = int(bounds[0])
        top = int(bounds[1])
        right = max(round(bounds[2]), left + 1)
        bottom = max(round(bounds[3]), top + 1)
        region = self.image.crop((left, top, right, bottom))
        reduction = self.full_size[0] / self.image.width
        return DecodedImage(region, (round(region.width * reduction), round(region.height * reduction)))


class _ReadLimitedBuffer(io.BytesIO):
    """Stops a parser that crafted metadata sends through countless segments."""

    _read_count = 0

    def read(self, size: int | None = -1) -> bytes:
        self._read_count += 1
        if self._read_count > _MAX_READ_CALLS:
            raise BadImageError(f"it is past the limit of {MAX_SEGMENT_COUNT:,} segments or chunks")
        return super().read(size)


def open_image(data: bytes) -> Image.Image:
    """Parse the header and check the dimensions, without decoding any pixel."""
    if not data:
        raise BadImageError("the file is empty")
    try:
        image = Image.open(_ReadLimitedBuffer(data), formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise BadImageError("not a JPEG, PNG, TIFF or BMP image") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise BadImageError(f"the image's header cannot be read: {error}") from error
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadImageError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS:,}")
    if max(width, height) > MAX_SIDE_PX:
        raise BadImageError(f"{width} x {height} pixels is past the limit of {MAX_SIDE_PX:,} on each side")
    return image


def read_exif(image: Image.Image) -> Image.Exif:
    """Return the EXIF that precedes the pixels. A PNG's `getexif` would decode them all to look further."""
    return Image.Image.getexif(image)


def decode_image(data: bytes, input_px: int = 0) -> DecodedImage:
    """Decode `data`, reduced as far as leaves twice a model's `input_px` on both sides."""
    min_side_px = max(2 * input_px, _MIN_REDUCED_SIDE_PX)
    image = _open_for_decoding(data)
    width, height = image.size
    try:
        image.draft(None, (min_side_px, min_side_px))
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        # Pillow reports a TIFF's size upright already.
        full_size = (height, width) if is_transposed and image.format != "TIFF" else (width, height)
        ImageOps.exif_transpose(image, in_place=True)
        image = _convert_to_rgb(image)
        reduction = min(image.size) // min_side_px
        return DecodedImage(image.reduce(reduction) if reduction > 1 else image, full_size)
    except MemoryError:
        raise
    except Exception as error:
        raise BadImageError(f"the image is damaged or incomplete: {error}") from error


def decode_box_crops(data: bytes, boxes: Sequence[RelativeBox], input_px: int) -> list[DecodedImage]:
    """Return a square crop around each of `boxes`, at a scale that gives the smallest `input_px` pixels."""
    smallest_side_fraction = min(max(width, height) for _, _, width, height in boxes)
    required_frame_px = input_px / max(smallest_side_fraction, _MIN_BOX_SIDE_FRACTION)
    # `decode_image` doubles its argument.
    frame = decode_image(data, int(required_frame_px / 2))
    return [frame.crop(_compute_square_bounds(box, frame.image.size)) for box in boxes]


def decode_full_size(data: bytes) -> Image.Image:
    """Decode to grey or RGB with no reduction and no rotation, as a collage of many objects needs."""
    image = _open_for_decoding(data)
    try:
        image.load()
    except (OSError, ValueError, SyntaxError) as error:
        raise BadImageError(f"the image is damaged or incomplete: {error}") from error
    return image if image.mode == "L" else _convert_to_rgb(image)


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def encode_stored_copy(data: bytes, decoded: DecodedImage) -> bytes:
    """Return `data` itself if `decoded` is at full size, and otherwise the reduced image as a JPEG."""
    if decoded.image.size == decoded.full_size:
        return data
    buffer = io.BytesIO()
    decoded.image.save(buffer, "JPEG", quality=_STORED_COPY_QUALITY)
    return buffer.getvalue()


def _open_for_decoding(data: bytes) -> Image.Image:
    """Also refuse a progressive JPEG with so many scans that decoding it would take minutes."""
    image = open_image(data)
    if image.info.get("progressive"):
        scan_count = data.count(b"\xff\xda")
        max_scan_count = _MAX_SCANNED_PIXELS // (image.width * image.height)
        if scan_count > max_scan_count:
            raise BadImageError(
                f"its {scan_count:,} scans are past the limit of {max_scan_count:,} for its size"
            )
    return image


def _compute_square_bounds(box: RelativeBox, frame_size: tuple[int, int]) -> PixelBounds:
    """Return a square around `box` with a margin, shifted and clipped to lie inside the frame."""
    x, y, width, height = box
    frame_width, frame_height = frame_size
    side = max(width * frame_width, height * frame_height) * _BOX_MARGIN_FACTOR
    centre_x = (x + width / 2) * frame_width
    centre_y = (y + height / 2) * frame_height
    left = max(0, min(centre_x - side / 2, frame_width - side))
    top = max(0, min(centre_y - side / 2, frame_height - side))
    return left, top, min(left + side, frame_width), min(top + side, frame_height)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values instead of scaling them.
        levels = np.asarray(image).clip(0, 65535)
        dropped_bits = 4 if _is_12_bit_data(image, levels) else 8
        image = Image.fromarray((levels >> dropped_bits).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no agreed scale; save it with 8 or 16 bits")
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_12_bit_data(image: Image.Image, levels: np.ndarray) -> bool:
    """Detect 12-bit levels in 16-bit pixels, which would come out black if all 16 bits were scaled.

    Hot pixels and embedded counters exceed the 12-bit range in scattered pixels or thin lines. An object on a
    dark background exceeds it in a solid block.

    Args:
        levels: (height, width), the pixels of `image`.
    """
    is_out_of_range = levels > _MAX_12_BIT_LEVEL
    outlier_count = np.count_nonzero(is_out_of_range)
    if not outlier_count:
        return True
    declared_maximum = getattr(image, "tag_v2", {}).get(ExifTags.Base.MaxSampleValue)
    if declared_maximum in (_MAX_12_BIT_LEVEL, (_MAX_12_BIT_LEVEL,)):
        return True
    if outlier_count > _MAX_OUTLIER_FRACTION * levels.size:
        return False
    is_in_block = is_out_of_range
    for _ in range(_MIN_OBJECT_SIDE_PX - 1):
        is_in_block = is_in_block[1:] & is_in_block[:-1]
        is_in_block = is_in_block[:, 1:] & is_in_block[:, :-1]
    return not is_in_block.any()
