"""Writes simulated images and instrument files, for tests and benchmarks."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_IFCB_RUN_S = 1200
_IFCB_INHIBIT_S = 240


def create_noise_image(seed: int | Sequence[int] = 0, size: tuple[int, int] = (40, 30)) -> Image.Image:
    """Return an RGB image of uniform noise, whose `size` is (width, height)."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encode_image(image: Image.Image, image_format: str = "JPEG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_exif(
    time: str | None = None, offset: str | None = None, orientation: int | None = None
) -> Image.Exif:
    """Return EXIF tags with `time` as DateTimeOriginal and `offset` as OffsetTimeOriginal."""
    tags = Image.Exif()
    exif_ifd = tags.get_ifd(ExifTags.IFD.Exif)
    if time:
        exif_ifd[ExifTags.Base.DateTimeOriginal] = time
    if offset:
        exif_ifd[ExifTags.Base.OffsetTimeOriginal] = offset
    if orientation:
        tags[ExifTags.Base.Orientation] = orientation
    return tags


def write_ifcb_bin(
    directory: Path, name: str = "D20240501T100000_IFCB001", image_count: int = 3, extra_header: str = ""
) -> Path:
    """Write a bin of 40 x 30 px images with a volume of 4 ml, and return the path of its `.adc` file."""
    directory.mkdir(parents=True, exist_ok=True)
    width, height = 40, 30
    adc_lines = []
    for trigger in range(1, image_count + 1):
        progress = trigger / image_count
        run_s = _IFCB_RUN_S * progress
        geometry = [5, 5, width, height, (trigger - 1) * width * height]
        cells = [trigger, run_s, *[0] * 11, *geometry, 0, 0, 0, 0, run_s, _IFCB_INHIBIT_S * progress]
        adc_lines.append(",".join(map(str, cells)) + "\n")
    adc_file = directory / f"{name}.adc"
    adc_file.write_text("".join(adc_lines))
    header = f"syringeSize: 5\nrunTime: {_IFCB_RUN_S}\ninhibitTime: {_IFCB_INHIBIT_S}\n{extra_header}"
    adc_file.with_suffix(".hdr").write_text(header)
    rng = np.random.default_rng(list(name.encode()))
    adc_file.with_suffix(".roi").write_bytes(rng.bytes(image_count * width * height))
    return adc_file


def write_ecotaxa_table(
    directory: Path, objects: Iterable[dict[str, Any]], name: str = "ecotaxa_net.tsv", **shared_columns: Any
) -> Path:
    """Write a table with a row and an image per item of `objects`, whose cells override `shared_columns`."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, object_columns in enumerate(objects):
        row = {
            "object_id": f"o{index}",
            "object_date": "20240501",
            "object_time": "93000",
            "sample_id": "net",
        }
        row |= shared_columns | object_columns
        row["img_file_name"] = f"{row['object_id']}.jpg"
        image = create_noise_image(list(row["object_id"].encode()))
        (directory / row["img_file_name"]).write_bytes(encode_image(image))
        rows.append(row)
    column_names = list(dict.fromkeys(column_name for row in rows for column_name in row))
    lines = [column_names, ["[t]"] * len(column_names)]
    lines += [[str(row.get(column_name, "")) for column_name in column_names] for row in rows]
    table_path = directory / name
    table_path.write_text("".join("\t".join(cells) + "\n" for cells in lines), encoding="utf-8")
    return table_path


def write_camera_card(directory: Path, times: Iterable[str | None], seed: int = 0) -> Path:
    """Write IMG0.JPG, IMG1.JPG and so on, one for each EXIF time in `times`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, time in enumerate(times):
        frame = create_noise_image([seed, index], (120, 90))
        (directory / f"IMG{index}.JPG").write_bytes(encode_image(frame, exif=create_exif(time)))
    return directory


def write_detector_file(file: Path, detections_by_frame: Mapping[str, Iterable[tuple[int, float]]]) -> Path:
    """Write MegaDetector v5 JSON from (category, score) pairs by frame path, and return `file`."""
    images = []
    for frame_path, frame_detections in detections_by_frame.items():
        detections = [
            # The first box starts just outside the frame, as real ones can.
            {"category": str(category), "conf": score, "bbox": [0.3 * index - 5e-7, 0.2, 0.25, 0.5]}
            for index, (category, score) in enumerate(frame_detections)
        ]
        images.append({"file": frame_path, "detections": detections})
    document = {
        "images": images,
        "detection_categories": {"1": "animal", "2": "person", "3": "vehicle"},
        "info": {"format_version": "1.4", "detector": "md_v5a.0.0.pt"},
    }
    file.write_text(json.dumps(document))
    return file
