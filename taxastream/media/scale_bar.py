"""Removes the footer with a scale bar that scanning software draws below an object.

A model would otherwise learn to read the bar and its caption. Lengths in the constants are at full size.
"""

import numpy as np

from taxastream.media.decoding import DecodedImage

MAX_FOOTER_PX = 31
MAX_BAR_INDENT_PX = 16
MIN_BAR_LENGTH_PX = 7
MAX_BAR_THICKNESS_PX = 4
MAX_CAPTION_GAP_PX = 8
FOOTER_MARGIN_PX = 2
MIN_CORNER_LEVEL = 235
WHITE_THRESHOLD = 200
BLACK_THRESHOLD = 70
# Reduction blends a thin bar with its white surroundings.
_REDUCED_BLACK_THRESHOLD = 150
MIN_WHITE_FRACTION_ABOVE_BAR = 0.7


def remove_footer(decoded: DecodedImage, footer_px: int | None) -> DecodedImage:
    """Crop `footer_px` full-size rows off the bottom. With None, detect the footer by its scale bar."""
    width, height = decoded.image.size
    full_height = decoded.full_size[1]
    scale = height / full_height
    if footer_px is None:
        footer_px = _detect_footer_height_px(decoded, scale)
    if not 0 < footer_px < full_height:
        return decoded
    return decoded.crop((0, 0, width, height - footer_px * scale))


def _detect_footer_height_px(decoded: DecodedImage, scale: float) -> int:
    """Return the full-size height of the scale bar and its caption, or 0 if there is no bar."""
    width, height = decoded.image.size
    if decoded.full_size[1] <= MAX_FOOTER_PX:
        return 0
    bottom_left_pixel = decoded.image.getpixel((0, height - 1))
    assert isinstance(bottom_left_pixel, tuple)
    if min(bottom_left_pixel) < MIN_CORNER_LEVEL:
        return 0
    strip_image = decoded.image.crop((0, height - round(MAX_FOOTER_PX * scale), width, height))
    strip = np.asarray(strip_image.convert("L"))[::-1]
    blurred_row_count = 1 if scale < 1 else 0
    bar_end_row = _find_bar_end_row(strip, scale, blurred_row_count)
    if bar_end_row is None:
        return 0

    footer_row_count = bar_end_row
    is_white_row = (strip[bar_end_row + blurred_row_count :] > WHITE_THRESHOLD).all(axis=1)
    gap_row_count = _count_leading_true(is_white_row)
    has_caption = gap_row_count < len(is_white_row) and gap_row_count <= MAX_CAPTION_GAP_PX * scale
    if has_caption:
        caption_row_count = _count_leading_true(~is_white_row[gap_row_count:])
        footer_row_count += blurred_row_count + gap_row_count + caption_row_count
    return min(MAX_FOOTER_PX, round((footer_row_count + FOOTER_MARGIN_PX) / scale))


def _find_bar_end_row(strip: np.ndarray, scale: float, blurred_row_count: int) -> int | None:
    """Return the index of the first row above the scale bar, or None if there is no bar.

    No organism has a straight black edge with white directly above and below it.

    Args:
        strip: (rows, width) grey levels, with the image's bottom row first.
        blurred_row_count: The rows on each side of the bar that reduction has made grey.
    """
    is_black = strip < (BLACK_THRESHOLD if scale == 1 else _REDUCED_BLACK_THRESHOLD)
    black_rows = np.flatnonzero(is_black[:, : round(MAX_BAR_INDENT_PX * scale)].any(axis=1))
    if not len(black_rows) or black_rows[0] == 0:
        return None
    start_row = int(black_rows[0])
    start_column = is_black[start_row].argmax()
    bar_length = _count_leading_true(is_black[start_row, start_column:])
    bar_columns = slice(start_column, start_column + bar_length)
    bar_thickness = _count_leading_true(is_black[start_row:, bar_columns].all(axis=1))
    if bar_length < MIN_BAR_LENGTH_PX * scale or bar_thickness > MAX_BAR_THICKNESS_PX:
        return None

    end_row = start_row + bar_thickness
    row_below = max(start_row - 1 - blurred_row_count, 0)
    row_above = end_row + blurred_row_count
    is_white = strip[:, bar_columns] > WHITE_THRESHOLD
    is_between_white_rows = (
        row_above < len(strip)
        and is_white[row_below].all()
        and is_white[row_above].mean() > MIN_WHITE_FRACTION_ABOVE_BAR
    )
    return end_row if is_between_white_rows else None


def _count_leading_true(flags: np.ndarray) -> int:
    return int(np.append(flags, False).argmin())
