"""The records that a source yields: images, samples, detection updates and read failures.

A record's fields, in their order, are the keys of the Kafka header and of `rejects.meta`, so they are a
stored format. The annotations are enforced only when a record is built from external data.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat, PlainValidator, TypeAdapter, with_config

from taxastream.core.settings import DeploymentName

MAX_IMAGE_BYTES = 32 * 2**20
MAX_BOXES = 100
VALID_YEARS = range(1900, 2201)
UNKNOWN_DEPLOYMENT = "(unknown)"
CAMERA = "camera"
"""The `instrument` of every camera trap."""
UNREAD_VIDEO_REASON = "it is a video clip, which this release does not read"
"""The `reason` of a clip's reject. A camera with such an open reject has no rates and no absences."""

_HEADER_KEYS_BY_FIELD = {
    "sample_id": "sample",
    "reason": "problem",
    "has_person_category": "detects_people",
    "author": "by",
    "labelled_at": "at",
}


def get_header_key(field_name: str) -> str:
    """Return the key under which a message header stores the record field `field_name`."""
    return _HEADER_KEYS_BY_FIELD.get(field_name, field_name)


def _parse_iso_timestamp(value: object) -> datetime:
    # pydantic's own parser would read 20240501 as seconds since 1970.
    timestamp = datetime.fromisoformat(str(value))
    if timestamp.year not in VALID_YEARS:
        raise ValueError(f"the year must be from {VALID_YEARS[0]} to {VALID_YEARS[-1]}")
    return timestamp


Timestamp = Annotated[datetime, PlainValidator(_parse_iso_timestamp)]
Proportion = Annotated[float, Field(ge=0, le=1)]
PositiveNumber = Annotated[FiniteFloat, Field(gt=0)]
Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-180, le=180)]
InstrumentName = Annotated[str, Field(max_length=40), AfterValidator(str.lower)]
BoxKind = Literal["animal", "person", "vehicle"]
ScreeningResult = Literal["person", "vehicle", "restricted"]
SampleFlag = Literal["beads", "aborted", "missing file", "incomplete", "skipped", "implausible volume"]
UNFINISHED_FLAGS: tuple[SampleFlag, ...] = ("missing file", "incomplete")
"""The flags of a sample whose files may still be arriving."""

_VALIDATE_BY_HEADER_KEY = ConfigDict(alias_generator=get_header_key)


@dataclass(frozen=True, slots=True)
class Box:
    """A bounding box, in fractions of the upright frame, with the origin at the top left."""

    kind: BoxKind
    score: Proportion
    x: Proportion
    y: Proportion
    width: Proportion
    height: Proportion


def create_clamped_box(
    kind: BoxKind, score: float, x: float, y: float, width: float, height: float
) -> Box | None:
    """Clamp a box to the frame and `score` to [0, 1], with 5 decimals. Return None if no area remains."""
    left, top, right, bottom, clamped_score = (
        round(min(max(float(value), 0), 1), 5) for value in (x, y, x + width, y + height, score)
    )
    if not (right > left and bottom > top):
        return None
    return Box(kind, clamped_score, left, top, round(right - left, 5), round(bottom - top, 5))


@with_config(_VALIDATE_BY_HEADER_KEY)
@dataclass(frozen=True, slots=True)
class PersonLabel:
    """A label that a person gave, as opposed to a model's prediction."""

    label: Annotated[str, Field(min_length=1)]
    author: str | None = None
    labelled_at: Timestamp | None = None
    hierarchy: str | None = None
    """The label's ancestors, as `root>leaf`."""
    individual_count: Annotated[int, Field(ge=1, lt=2**40)] | None = None
    is_inferred: bool = False
    """The label was given to the image's event, so the person may not have seen this image."""


@dataclass(frozen=True, slots=True)
class Screening:
    """Evidence against publishing an image, in addition to what its `boxes` and `labels` show."""

    result: ScreeningResult
    """`restricted`: its owner has marked the file as not public, or it has a box of an unknown category."""
    origin: Literal["detector", "package"]
    score: Proportion | None = None


@dataclass(frozen=True, slots=True)
class CaptureMetadata:
    """What an instrument recorded in an image's file name or EXIF data."""

    time: datetime | None = None
    """Naive if the instrument recorded no time zone."""
    raw_time: str | None = None
    """The time as the instrument wrote it, even if it is invalid."""
    object_number: str | None = None
    instrument: str | None = None


@with_config(_VALIDATE_BY_HEADER_KEY)
@dataclass(frozen=True, slots=True)
class InputRecord:
    """The fields that `ImageRecord`, `DetectionUpdate` and `ReadFailure` share. Create one of those.

    `dataclasses.replace` keeps a record's type. Use `replace_data` and `to_failure` for the changes that
    alter what the record means.
    """

    deployment: DeploymentName
    source: str
    """A file path, an object id or a message position."""
    data: bytes = b""
    """The encoded image."""
    time: Timestamp | None = None
    """The capture time according to a table or a sender. Most images carry their own time instead."""
    sample_id: str | None = None
    instrument: InstrumentName | None = None
    object_number: str | None = None
    depth_m: FiniteFloat | None = None
    diameter_px: PositiveNumber | None = None
    boxes: Annotated[tuple[Box, ...], Field(max_length=MAX_BOXES)] | None = None
    """None if no detector has run, and empty if one found nothing."""
    labels: tuple[PersonLabel, ...] = ()
    screenings: Annotated[tuple[Screening, ...], Field(max_length=MAX_BOXES)] = ()
    has_person_category: bool = True
    """False if `boxes` come from a detector that cannot detect people, and so are no person check."""
    original_id: Annotated[str, Field(max_length=64)] | None = None
    """For an image in a taxastream export: its id in the workspace that exported it."""

    @property
    def file_name(self) -> str:
        return get_file_name(self.source)

    def replace_data(self, data: bytes) -> AnyInputRecord:
        """Return a copy with `data`. Boxes without image bytes make it a `DetectionUpdate`."""
        record_type = DetectionUpdate if self.boxes is not None and not data else ImageRecord
        shared_fields = self._get_shared_fields()
        shared_fields["data"] = data
        return record_type(**shared_fields)

    def to_failure(self, reason: str) -> ReadFailure:
        """Return a failure that keeps all fields, `data` included, so that its reject can be retried."""
        return ReadFailure(**self._get_shared_fields(), reason=reason)

    def _get_shared_fields(self) -> dict[str, Any]:
        return {shared_field.name: getattr(self, shared_field.name) for shared_field in fields(InputRecord)}


@dataclass(frozen=True, slots=True)
class ImageRecord(InputRecord):
    """An encoded image to classify. `data` may still turn out to be undecodable."""


@dataclass(frozen=True, slots=True)
class DetectionUpdate(InputRecord):
    """A detector's `boxes` for the stored frame whose path ends with `source`. It has no `data`."""


@dataclass(frozen=True, slots=True)
class ReadFailure(InputRecord):
    """An input that is known before decoding to be unclassifiable. It becomes a reject with `reason`."""

    reason: str = field(kw_only=True)

    def replace_data(self, data: bytes) -> ReadFailure:
        return replace(self, data=data)

    def to_failure(self, reason: str) -> ReadFailure:
        return replace(self, reason=reason)


@dataclass(frozen=True, slots=True)
class UnreadMessage(ReadFailure):
    """A message that this release cannot parse. A later release may, so `retry` parses `header` again."""

    header: str = field(default="", kw_only=True)


@dataclass(frozen=True, slots=True)
class SampleRecord:
    """A unit of sampling effort: a water sample, one acquisition of a net's catch, or a camera's stay."""

    deployment: DeploymentName
    sample_id: Annotated[str, Field(min_length=1)]
    expected_images: Annotated[int, Field(ge=0, lt=2**40)] | None = None
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None
    instrument: InstrumentName | None = None
    source: str | None = None
    flag: SampleFlag | None = None
    volume_ml: PositiveNumber | None = None
    """The volume of water that the whole haul represents."""
    volume_method: str | None = None
    haul: str | None = None
    """Shared by all acquisitions of one catch."""
    fraction: str | None = None
    """Acquisitions of one fraction are replicates. Different fractions hold different organisms."""
    imaged_share: PositiveNumber | None = 1.0
    """The proportion of the fraction that was imaged."""
    location: str | None = None
    latitude: Latitude | None = None
    longitude: Longitude | None = None
    depth_min_m: FiniteFloat | None = None
    depth_max_m: FiniteFloat | None = None
    pixel_um: PositiveNumber | None = None
    coordinate_uncertainty_m: PositiveNumber | None = None
    is_subset: bool = False
    """Only a selection of its objects was exported, so a missing taxon is not a zero count."""
    is_analysis_time: bool = False
    """`started_at` is the time of analysis in a laboratory, and the time of collection is unknown."""
    warnings: tuple[str, ...] = ()
    """One for each value in its files that was discarded as unreadable or implausible."""
    original_id: Annotated[str, Field(max_length=64)] | None = None
    """For a sample in a taxastream export: the `original_id` of one of its images."""


AnyInputRecord = ImageRecord | DetectionUpdate | ReadFailure
Record = ImageRecord | SampleRecord | DetectionUpdate | ReadFailure


@cache
def get_record_validator(record_type: type[Record]) -> TypeAdapter[Record]:
    """Return the validator of `record_type`. It is built on first use, which keeps imports fast."""
    return TypeAdapter(record_type)


def validate_sample(sample_fields: Mapping[str, Any]) -> SampleRecord:
    """Build a sample from external values, or raise `pydantic.ValidationError`."""
    sample = get_record_validator(SampleRecord).validate_python(sample_fields)
    assert isinstance(sample, SampleRecord)
    return sample


def build_clock_columns(time: datetime | None) -> dict[str, Any]:
    """Return the columns that store `time` uncorrected, so that clock corrections can be applied again."""
    if time is None:
        return {"clock_time": None, "clock_has_zone": False}
    return {"clock_time": assume_utc(time), "clock_has_zone": time.tzinfo is not None}


def assume_utc(time: datetime) -> datetime:
    """Return `time` unchanged if it has a time zone, and otherwise with the zone UTC."""
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def get_file_name(source: str) -> str:
    """Return the last component of the path `source`, which may use Windows or POSIX separators."""
    return source.replace("\\", "/").rpartition("/")[2]
