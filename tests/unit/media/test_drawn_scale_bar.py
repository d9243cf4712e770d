"""Removal of a simulated scale bar, at a detected or a given height."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from infra.simulated_files import encode_image
from taxastream.media.decoding import decode_image
from taxastream.media.scale_bar import remove_footer


@pytest.mark.parametrize(("width", "height"), [(90, 120), (1500, 2000)])
def test_footer_is_removed_at_detected_or_given_height(width, height):
    image = Image.new("L", (width, height), 254)
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((10, 5, width - 10, height - 40), fill=90)
    canvas.text((10, height - 22), "1 mm", fill=0)
    canvas.rectangle((10, height - 8, 60, height - 5), fill=0)
    decoded = decode_image(encode_image(image, "JPEG", quality=92))

    cropped_pixels = np.asarray(remove_footer(decoded, None).image)
    assert cropped_pixels[-3:].min() > 200
    assert remove_footer(decoded, 31).full_size[1] == pytest.approx(height - 31, abs=2)
