"""Decodes and preprocesses labelled images once, into arrays on disk from which every member trains."""

import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import astuple
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from taxastream.core.atomic_io import write_atomically
from taxastream.core.hardware import count_cpu_cores
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import DecodedImage, decode_image
from taxastream.media.preprocessing import Preprocessing, create_thumbnail, infer_preprocessing
from taxastream.sources.files import read_image_bytes
from taxastream.training.examples import (
    Example,
    ExampleMetadata,
    iterate_with_progress,
    read_example_metadata,
    read_image,
)
from taxastream.training.job import get_pixels_path

_MAX_SAMPLE_SIZE = 200
_CHUNK_SIZE = 128
_METADATA_FILE_NAME = "facts.json"


def choose_preprocessing(examples: Sequence[Example], footer_px: int | None = None) -> Preprocessing:
    """Infer the default preprocessing from a random sample of `examples`."""
    return infer_preprocessing(decode_sample_thumbnails(examples, footer_px))


def decode_sample_thumbnails(examples: Sequence[Example], footer_px: int | None = None) -> list[DecodedImage]:
    """Return reduced, footerless images of a random sample of `examples`, without the undecodable ones."""
    sample: list[DecodedImage] = []
    for index in np.random.default_rng(0).permutation(len(examples))[:_MAX_SAMPLE_SIZE]:
        with suppress(BadImageError):
            sample.append(create_thumbnail(read_image(examples[index].path, input_px=0), footer_px))
    if not sample:
        raise UserError(
            f"The images, such as {examples[0].path}, cannot be decoded. Give JPEG, PNG, TIFF or BMP files."
        )
    return sample


def build_pixel_cache(
    examples: Sequence[Example],
    preprocessing: Preprocessing,
    sizes_px: Collection[int],
    cache_directory: Path,
) -> list[ExampleMetadata]:
    """Write one row per example to an array for each size, and return each example's metadata.

    An undecodable example gets a row of zeros. A cache that an earlier run completed is reused.
    """
    metadata_path = cache_directory / _METADATA_FILE_NAME
    if metadata_path.exists():
        return [ExampleMetadata(*fields) for fields in json.loads(metadata_path.read_text())]
    cache_directory.mkdir(parents=True, exist_ok=True)
    preprocess = partial(_preprocess_example, preprocessing=preprocessing, sizes_px=sizes_px)
    metadata = []
    # The files are written sequentially, since a full disk kills a process that writes through a memory map.
    with ExitStack() as stack:
        array_files = []
        for size_px in sizes_px:
            array_file = stack.enter_context(get_pixels_path(cache_directory, size_px).open("wb"))
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(examples), size_px, size_px, 3)}
            np.lib.format.write_array_header_1_0(array_file, header)
            array_files.append(array_file)
        pool = stack.enter_context(ThreadPoolExecutor(count_cpu_cores()))
        for chunk in batched(iterate_with_progress(examples, "Reading"), _CHUNK_SIZE, strict=False):
            for example_metadata, arrays in pool.map(preprocess, chunk):
                for array_file, array in zip(array_files, arrays, strict=True):
                    array_file.write(array.tobytes())
                metadata.append(example_metadata)
    # Written last, as the marker of a complete cache.
    write_atomically(metadata_path, json.dumps([astuple(entry) for entry in metadata]))
    return metadata


def _preprocess_example(
    example: Example, preprocessing: Preprocessing, sizes_px: Collection[int]
) -> tuple[ExampleMetadata, list[np.ndarray]]:
    """Return the example's metadata, and its (size, size, 3) uint8 model input at each of `sizes_px`."""
    try:
        image_bytes = read_image_bytes(example.path)
        decoded_image = decode_image(image_bytes, max(sizes_px))
    except BadImageError as error:
        return ExampleMetadata(problem=str(error)), [np.zeros((size, size, 3), np.uint8) for size in sizes_px]
    model_inputs = [preprocessing.create_model_input(decoded_image, size) for size in sizes_px]
    return read_example_metadata(example, image_bytes), model_inputs
