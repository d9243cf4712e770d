import io

import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.media.containers import strip_metadata


def decode_upright_image(image_bytes):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(image_bytes)))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [None, 6])
def test_copied_image_keeps_its_upright_pixels_and_no_metadata(image_format, orientation):
    exif = create_exif(orientation=orientation)
    exif[ExifTags.Base.ImageDescription] = "Badger wood"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "Badger datum"
    png_text = PngImagePlugin.PngInfo()
    png_text.add_text("Comment", "Badger wood")
    options_by_format = {
        "JPEG": {"comment": "Badger", "xmp": b"Badger", "progressive": True},
        "PNG": {"pnginfo": png_text},
        "TIFF": {},
    }
    original = encode_image(
        create_noise_image(), image_format, exif=exif.tobytes(), **options_by_format[image_format]
    )
    original += b"Badger"

    stripped, _ = strip_metadata(original)

    assert b"Badger" not in stripped
    expected_image = decode_upright_image(original)
    stripped_image = decode_upright_image(stripped)
    assert stripped_image.size == expected_image.size
    assert stripped_image.tobytes() == expected_image.tobytes()
