"""Stage 2, decode: turns each input's bytes into the pixels to classify and the copy to store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from taxastream.errors import BadImageError
from taxastream.media.decoding import DecodedImage, decode_box_crops, decode_image, encode_stored_copy
from taxastream.media.preprocessing import Preprocessing
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.rejects import RejectedInput


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    preprocessing: Preprocessing | None
    """None if there is no model. An image is then decoded only to validate it, and has no regions."""
    input_px: int
    """The model's argument for `decode_image`. It exceeds `largest_member_px` if no image may be reduced."""
    largest_member_px: int
    should_store_original: bool
    """If False, an image that decoding has reduced is stored reduced."""
    max_batch_pixels: int


VALIDATION_OPTIONS = DecodingOptions(
    preprocessing=None, input_px=0, largest_member_px=0, should_store_original=True, max_batch_pixels=1
)
"""For inputs with no model. Only the original can give a later model the pixels that it needs."""


@dataclass(frozen=True, slots=True)
class DecodedInput:
    identified: IdentifiedRecord
    regions: list[DecodedImage]
    """What the model is to see: the whole image, or, after a detector, one crop per animal box."""
    full_size: tuple[int, int]
    diameter_px: float | None
    stored_data: bytes
    """The record's own bytes, or a reduced copy."""


@dataclass(frozen=True)
class DecodedBatch:
    inputs: list[DecodedInput]
    rejects: list[RejectedInput]


def decode_in_batches(inputs: Iterable[IdentifiedRecord], options: DecodingOptions) -> Iterator[DecodedBatch]:
    """Decode `inputs` lazily, and end a batch when it reaches `options.max_batch_pixels`.

    The decoded frames of a whole source batch would not fit in memory.
    """
    decoded_inputs: list[DecodedInput] = []
    rejects: list[RejectedInput] = []
    pixel_count = 0
    for identified in inputs:
        try:
            decoded = _decode_input(identified, options)
        except BadImageError as error:
            rejects.append(RejectedInput(identified, str(error)))
            continue
        decoded_inputs.append(decoded)
        # The next stage holds a resized copy beside each region.
        for region in decoded.regions:
            pixel_count += region.image.width * region.image.height + options.largest_member_px**2
        if pixel_count >= options.max_batch_pixels:
            yield DecodedBatch(decoded_inputs, rejects)
            decoded_inputs = []
            rejects = []
            pixel_count = 0
    if decoded_inputs or rejects:
        yield DecodedBatch(decoded_inputs, rejects)


def _decode_input(identified: IdentifiedRecord, options: DecodingOptions) -> DecodedInput:
    record = identified.record
    whole_image = decode_image(record.data, options.input_px)
    if options.preprocessing is None:
        return DecodedInput(identified, [], whole_image.full_size, record.diameter_px, record.data)
    if record.boxes is None:
        regions = [whole_image]
    else:
        boxes = [(box.x, box.y, box.width, box.height) for box in identified.animal_boxes]
        # A small box needs the frame at a higher resolution than `whole_image` has.
        regions = decode_box_crops(record.data, boxes, options.input_px) if boxes else []
    stored_data = record.data
    if not options.should_store_original:
        reduced_image = whole_image
        if options.largest_member_px != options.input_px:
            reduced_image = decode_image(record.data, options.largest_member_px)
        stored_data = encode_stored_copy(record.data, reduced_image)
    diameter_px = record.diameter_px or options.preprocessing.measure_diameter_px(whole_image)
    return DecodedInput(identified, regions, whole_image.full_size, diameter_px, stored_data)
