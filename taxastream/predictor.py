"""The Python API for classifying images with no deployment, table or Ray. It stores nothing."""

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from taxastream.core.logging import warn_with_examples
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import UNKNOWN_DEPLOYMENT, ImageRecord, ReadFailure
from taxastream.errors import BadImageError, UserError, get_first_line
from taxastream.inference.backends import loader
from taxastream.inference.cascade import Cascade
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.identification import IdentifiedRecord, identify_record
from taxastream.pipeline.stages.classification import ClassifiedBatch, classify_batch
from taxastream.pipeline.stages.decoding import DecodingOptions, decode_in_batches
from taxastream.pipeline.stages.serialization import serialize_batch
from taxastream.sources.files import format_source, read_image_file
from taxastream.sources.scanner import InputScanner
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import PREDICTIONS

__all__ = ["Predictor", "UserError", "load_model"]

type ImageInput = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray
)
"""A file or a directory, an encoded image or a stream of one, or its pixels."""

_COLUMN_NAMES = ["source", "label", "confidence", "agreement"]
_RESULT_SCHEMA = pa.schema([PREDICTIONS.field(name).with_nullable(True) for name in _COLUMN_NAMES])
_CHANNEL_COUNTS = (1, 3, 4)


def load_model(
    workspace_or_file: Workspace | str | os.PathLike[str],
    model_name: str = DEFAULT_MODEL_NAME,
    *,
    version: str | None = None,
) -> Predictor:
    """Load a file that `taxastream models export` wrote, or a workspace's model.

    Args:
        model_name: In a workspace, the model whose current version is loaded.
        version: In a workspace, the version to load instead.
    """
    if isinstance(workspace_or_file, Workspace):
        workspace = workspace_or_file
    else:
        path = Path(workspace_or_file).expanduser()
        if path.is_file():
            return _load_model_file(path, version)
        if not path.is_dir():
            raise UserError(f"There is no workspace or model file at {path}. Check the path.")
        workspace = Workspace.open(path)
    return Predictor(ModelRegistry(workspace).fetch_selected_model(model_name, version), workspace)


class Predictor:
    """One loaded model version, which gives the results that `classify` would store. It is thread-safe."""

    def __init__(self, model: ModelVersion, workspace: Workspace) -> None:
        manifest = model.manifest
        self.version = manifest.version
        self._get_current_name = read_taxon_names(workspace).get_current_name
        self.labels = [self._get_current_name(label) for label in manifest.labels]
        """One per class. After `taxa merge`, several classes have the same label."""
        self._cascade = Cascade(model, workspace, backend_loader=_load_interactive_backends)
        self._decoding_options = DecodingOptions(
            preprocessing=manifest.preprocessing,
            input_px=manifest.input_px,
            largest_member_px=manifest.largest_member_px,
            should_store_original=True,
            max_batch_pixels=self._cascade.member_runner.max_chunk_pixels,
        )

    def __repr__(self) -> str:
        return f"<Predictor of version {self.version}, {len(self.labels)} classes>"

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> pa.Table:
        """Return `source`, `label`, `confidence` and `agreement`, with one row per image, in order.

        An image that cannot be read keeps its row, with a null `label`, and is logged as a warning.
        """
        sources: list[str | None] = []
        scores_by_index = {}
        for batch in self._classify_inputs(_read_inputs(images), sources):
            predictions = serialize_batch(replace(batch, rejects=[])).predictions
            for row in predictions.select(["image_id", *_COLUMN_NAMES]).to_pylist():
                scores_by_index[int(row["image_id"])] = row | {"label": self._get_current_name(row["label"])}
        rows = [scores_by_index.get(index, {}) | {"source": source} for index, source in enumerate(sources)]
        return pa.Table.from_pylist(rows, _RESULT_SCHEMA)

    def predict_probabilities(self, images: ImageInput | Iterable[ImageInput]) -> np.ndarray:
        """Return (images, classes) in the order of `labels`, with NaN for an image that cannot be read.

        Each image is classified whole, even if a detector's file lies beside it.
        """
        inputs = (
            replace(identified, record=replace(identified.record, boxes=None))
            for identified in _read_inputs(images)
        )
        sources: list[str | None] = []
        rows = []
        batch_probabilities = []
        for batch in self._classify_inputs(inputs, sources):
            if batch.result:
                rows += [int(classified.decoded.identified.image_id) for classified in batch.inputs]
                batch_probabilities.append(batch.result.served.probabilities)
        probabilities = np.full((len(sources), len(self.labels)), np.nan)
        if rows:
            probabilities[rows] = np.concatenate(batch_probabilities)
        return probabilities

    def _classify_inputs(
        self, inputs: Iterable[IdentifiedRecord], sources: list[str | None]
    ) -> Iterator[ClassifiedBatch]:
        """Append each input's source to `sources`, and classify it with its index there as its id."""
        failures = []

        def number_readable_inputs() -> Iterator[IdentifiedRecord]:
            for index, identified in enumerate(inputs):
                sources.append(identified.record.source or None)
                if isinstance(identified.record, ReadFailure):
                    failures.append((index, identified.record.reason))
                else:
                    # Two equal images have one id, and each needs its own row.
                    yield replace(identified, image_id=ImageId(str(index)))

        for batch in decode_in_batches(number_readable_inputs(), self._decoding_options):
            failures += [(int(reject.identified.image_id), reject.reason) for reject in batch.rejects]
            yield classify_batch(batch, self._cascade)
        warn_with_examples(
            [f"{sources[index] or f'index {index}'}: {reason}" for index, reason in sorted(failures)],
            "images cannot be read, and have no label",
        )


def _load_interactive_backends(request: loader.BackendRequest) -> loader.LoadedBackends:
    return loader.load_backends(replace(request, is_interactive=True))


def _load_model_file(path: Path, version: str | None) -> Predictor:
    """Extract and compile the file in a temporary directory, which lives as long as the predictor."""
    from taxastream.exchange.archive import extract_model_file

    workspace = Workspace.open(Path(tempfile.mkdtemp(prefix="taxastream-")))
    # The predictor's cascade holds the workspace.
    weakref.finalize(workspace, shutil.rmtree, workspace.root, ignore_errors=True)
    model = extract_model_file(path, workspace.cache / "extracted")
    if version not in (None, model.manifest.version):
        raise UserError(
            f"{path} holds the version {model.manifest.version}, not {version}. Omit the version."
        )
    return Predictor(model, workspace)


def _read_inputs(images: ImageInput | Iterable[ImageInput]) -> Iterator[IdentifiedRecord]:
    """Yield a record for each image, reading lazily."""
    is_single_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
    # A stream is iterable too, over its lines.
    is_single_image = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | io.IOBase)
    items: Iterable[Any] = (
        [images] if is_single_array or is_single_image or not isinstance(images, Iterable) else images
    )
    # Consecutive paths are scanned together, since several files can form one instrument run.
    for is_existing_path, group in groupby(items, key=_is_existing_path):
        if is_existing_path:
            yield from _read_paths([Path(item).expanduser() for item in group])
        else:
            yield from map(_read_item, group)


def _is_existing_path(item: object) -> bool:
    if not isinstance(item, str | os.PathLike) or not os.fspath(item):
        return False
    path = Path(item).expanduser()
    return path.is_file() or path.is_dir()


def _read_paths(paths: list[Path]) -> Iterator[IdentifiedRecord]:
    """Read files, directories, zips and instrument runs as `classify` does."""
    scanner = InputScanner()
    scan_result = scanner.scan_paths(paths)
    # Without its boxes, each frame of an unreadable detector file would get another label.
    for bundle in scan_result.bundles:
        if bundle.is_detector_file:
            list(scanner.read_bundle(bundle, scan_result, UNKNOWN_DEPLOYMENT))
    scanner.raise_read_errors()
    for record in scanner.read_records(scan_result, UNKNOWN_DEPLOYMENT):
        if isinstance(record, ImageRecord | ReadFailure):
            yield identify_record(record)


def _read_item(item: object) -> IdentifiedRecord:
    """Read anything but the path of an existing file or directory."""
    if isinstance(item, str | os.PathLike):
        return identify_record(read_image_file(Path(item), UNKNOWN_DEPLOYMENT))
    if isinstance(item, io.BufferedIOBase | io.RawIOBase):
        item = item.read()
    if isinstance(item, bytes | bytearray | memoryview):
        return identify_record(ImageRecord(UNKNOWN_DEPLOYMENT, "", bytes(item)))
    if not isinstance(item, Image.Image | np.ndarray):
        raise UserError(
            f"Cannot classify a value of type {type(item).__name__}. "
            "Pass paths, bytes, binary streams, PIL images or NumPy arrays."
        )
    file_name = getattr(item, "filename", "")
    source = format_source(Path(os.fsdecode(file_name))) if file_name else ""
    try:
        return IdentifiedRecord(ImageId(""), ImageRecord(UNKNOWN_DEPLOYMENT, source, _encode_pixels(item)))
    except BadImageError as error:
        return IdentifiedRecord(ImageId(""), ReadFailure(UNKNOWN_DEPLOYMENT, source, reason=str(error)))


def _encode_pixels(pixels: Image.Image | np.ndarray) -> bytes:
    """Return an uncompressed TIFF, so that pixels take the same conversion and reduction as a file."""
    buffer = io.BytesIO()
    try:
        image = _convert_array(pixels) if isinstance(pixels, np.ndarray) else ImageOps.exif_transpose(pixels)
        if image.has_transparency_data:
            image = image.convert("RGBA")
        image.save(buffer, "TIFF", compression="raw")
    except (OSError, ValueError, SyntaxError) as error:
        raise BadImageError(f"the image is damaged or incomplete: {get_first_line(error)}") from error
    return buffer.getvalue()


def _convert_array(array: np.ndarray) -> Image.Image:
    has_channels = array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS
    if not array.size or not (array.ndim == 2 or has_channels):
        raise BadImageError(
            f"the array has the shape {array.shape}; pass (height, width), or (height, width, 3) in RGB order"
        )
    levels = array[:, :, 0] if has_channels and array.shape[2] == 1 else array
    if levels.dtype != np.uint8 and not (levels.dtype == np.uint16 and levels.ndim == 2):
        raise BadImageError(
            f"the array has the type {levels.dtype}, whose scale is unknown; pass uint8, or uint16 for grey"
        )
    return Image.fromarray(levels)
