"""Runs the real pipeline and tables with a stub in place of the model, and builds its inputs."""

import struct

import pyarrow as pa
from PIL import ExifTags, Image

from infra.simulated_files import encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ReadFailure
from taxastream.pipeline.local import classify_files
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.rejects import RejectedInput, serialize_rejects
from taxastream.pipeline.runner import run_pipeline
from taxastream.sources.base import SourceBatch
from taxastream.storage.schemas import IMAGES, PREDICTIONS
from taxastream.storage.writer import BatchRows, BatchWriter
from taxastream.survey import Selection, Survey


class RacedWriter(BatchWriter):
    """Calls `run_rival` once, after the pipeline's duplicate check and just before its first commit."""

    def __init__(self, location, run_rival):
        super().__init__(location)
        self._pending_rivals = [run_rival]

    def commit_batch(self, *arguments):
        if self._pending_rivals:
            self._pending_rivals.pop()()
        return super().commit_batch(*arguments)


def classify_as_fox(inputs):
    """A `ClassifyFunction` that decodes nothing, and labels every readable input `fox`."""
    prediction_rows = []
    image_rows = []
    rejects = []
    for identified in inputs:
        record = identified.record
        if isinstance(record, ReadFailure):
            rejects.append(RejectedInput(identified, record.reason))
            continue
        scores = {"label": "fox", "boxes_id": identified.boxes_id}
        prediction_rows.append(identified.build_description_columns() | scores)
        image_rows.append(
            {"image_id": identified.image_id, "content_hash": identified.content_hash, "bytes": record.data}
        )
    return BatchRows(
        predictions=pa.Table.from_pylist(prediction_rows, PREDICTIONS),
        images=pa.Table.from_pylist(image_rows, IMAGES),
        rejects=serialize_rejects(rejects),
    )


def reject_every_input(inputs):
    """A `ClassifyFunction` that leaves each input as an open reject, with its bytes."""
    rejects = [RejectedInput(identified, "a past fault") for identified in inputs]
    return BatchRows(rejects=serialize_rejects(rejects))


def send_batches(writer, *record_batches, classify=classify_as_fox, is_overlapping=False, **pipeline_options):
    """Run one pipeline over `record_batches`, and return its metrics.

    With `is_overlapping`, later batches are planned before earlier ones are committed.
    """
    metrics = PipelineMetrics()
    batches = (SourceBatch(list(records), has_more=is_overlapping) for records in record_batches)
    run_pipeline(batches, classify, writer, metrics, **pipeline_options)
    return metrics


def encode_frame_with_maker_note(maker_note):
    """Return a black JPEG whose only metadata is the EXIF MakerNote."""
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.MakerNote] = maker_note
    return encode_image(Image.new("RGB", (40, 30)), exif=exif)


def build_hyperfire_maker_note(hour, byte_order="<"):
    """Return a Reconyx HyperFire MakerNote for ten minutes past `hour` on 2024-05-02."""
    return b"\x01\xf1".ljust(22, b"\0") + struct.pack(f"{byte_order}6H", 0, 10, hour, 5, 2, 2024)


def classify_path(workspace_root, path, deployment="lake"):
    """Run `classify` on one file or directory, and return its metrics."""
    return classify_files(Workspace.open(workspace_root), [path], deployment)


def sum_counts_over_taxa(workspace_root, *extra_columns, **selection_fields):
    """Return a tuple per deployment and period: those two, `extra_columns`, the count and the abundance."""
    counts = Survey(workspace_root).counts(Selection(**selection_fields))
    groups = counts.group_by(["deployment", "period", *extra_columns], use_threads=False)
    totals = groups.aggregate([("count", "sum"), ("abundance", "sum")])
    return [
        tuple(round(value, 6) if isinstance(value, float) else value for value in row.values())
        for row in totals.to_pylist()
    ]
