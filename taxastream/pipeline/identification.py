"""Computes the image id of an input record, by the identity policy of its instrument."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from taxastream.domain.image_id import ImageId
from taxastream.domain.records import (
    AnyInputRecord,
    Box,
    CaptureMetadata,
    ReadFailure,
    build_clock_columns,
)
from taxastream.media.containers import count_tiff_pages
from taxastream.media.hashing import compute_content_hash, compute_file_hash, compute_pixel_hash
from taxastream.sources.registry import get_file_policy, get_record_policy, read_capture_metadata
from taxastream.storage.schemas import Row


@dataclass(frozen=True, slots=True)
class IdentifiedRecord:
    image_id: ImageId
    record: AnyInputRecord
    metadata: CaptureMetadata = field(default_factory=CaptureMetadata)
    """What the file says about itself, in its name or its EXIF."""
    content_hash: str | None = None
    model_name: str | None = None
    """The model that the record's deployment names. None selects the classifier's default."""

    @property
    def animal_boxes(self) -> list[Box]:
        return [box for box in self.record.boxes or () if box.kind == "animal"]

    @property
    def boxes_id(self) -> str | None:
        """A stored digest of the detector's boxes, or None if no detector has seen the image."""
        if self.record.boxes is None:
            return None
        rounded_boxes = [
            (box.kind, *(f"{number:.5f}" for number in (box.score, box.x, box.y, box.width, box.height)))
            for box in self.record.boxes
        ]
        return hashlib.sha256(repr(rounded_boxes).encode()).hexdigest()[:12]

    def build_description_columns(self) -> Row:
        """Return the columns of `predictions` that need no model. The writer adds `captured_at`."""
        record = self.record
        return {
            "image_id": self.image_id,
            "deployment": record.deployment,
            "instrument_time": self.metadata.raw_time or (record.time and record.time.isoformat()),
            "sample_id": record.sample_id,
            "source": record.source,
            "instrument": record.instrument or self.metadata.instrument,
            "depth_m": record.depth_m,
            **build_clock_columns(record.time or self.metadata.time),
        }


def identify_record(record: AnyInputRecord) -> IdentifiedRecord:
    """Compute the id of `record`. A multi-page TIFF with no object number becomes a `ReadFailure`."""
    metadata = read_capture_metadata(record.file_name, record.data)
    file_policy = get_file_policy(metadata.instrument)
    record_policy = get_record_policy(record.instrument)
    # The file's own time and number come first, so that what a sender adds cannot change the id.
    object_number = metadata.object_number or record.object_number
    capture_time = metadata.time
    if not capture_time and record.time and record_policy.is_record_time_in_id:
        capture_time = normalize_record_time(record.time)

    page_count = 1 if object_number else count_tiff_pages(record.data)
    if page_count > 1 and not isinstance(record, ReadFailure):
        # The content hash covers only the first page, whose own prediction must not close this reject.
        content_hash = compute_file_hash(record.data)
        record = record.to_failure(
            f"it is a TIFF stack of {page_count:,} pages, which may be one object or several; "
            "save each page that is to be counted as a file of its own"
        )
    elif "pixels" in (file_policy.hashed_content, record_policy.hashed_content):
        content_hash = compute_pixel_hash(record.data)
    else:
        content_hash = compute_content_hash(record.data)
    image_id = ImageId.compute(record.deployment, capture_time, object_number, content_hash)
    return IdentifiedRecord(image_id, record, metadata, content_hash)


def normalize_record_time(time: datetime) -> datetime:
    """Convert a zoned time to UTC, so that every spelling of one instant gives the same id."""
    return time.astimezone(UTC) if time.tzinfo else time
