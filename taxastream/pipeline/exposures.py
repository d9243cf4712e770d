"""The rule that decides whether two images with different ids are one exposure.

One exposure gets a second id when a tool rewrites or strips its time, when it arrives both with and without
its table, or when it is exported and read back. Yet equal pixels alone prove nothing: a camera takes many
identical black frames.
"""

import re
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import CaptureMetadata, get_file_name
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.sources.registry import (
    get_file_policy,
    get_record_policy,
    is_record_numbered,
    recover_capture_metadata,
)
from taxastream.storage.schemas import Row

EXPOSURE_COLUMNS = [
    "image_id",
    "deployment",
    "source",
    "sample_id",
    "instrument",
    "instrument_time",
    "clock_time",
    "clock_has_zone",
    "captured_at",
]
"""The columns of `predictions` that `Exposure.from_stored_row` needs."""
IMAGE_SUFFIX_PATTERN = r"(?i)\.(jpe?g|png|tiff?|bmp)$"
_FRAME_COUNTER_PATTERN = re.compile(r"(?<!\d)\d{1,5}(?=\.\w+$)")
_ISO_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT")
_DEFAULT_POLICY = IdentityPolicy()


class Evidence(Enum):
    """What distinguishes an image from others with the same content."""

    NONE = auto()
    FILE_TIME = auto()
    """A time in the file's metadata, which users' tools rewrite."""
    RECORD_TIME = auto()
    """A time in a package's table."""
    OBJECT_NUMBER = auto()
    """A number that a reader found in the file's name or in a table."""
    SENDER = auto()
    """A message's own `time` or `object_number`."""


class Exposure(NamedTuple):
    """An input or a stored image, reduced to what identifies it."""

    image_id: ImageId
    deployment: str
    source: str
    sample_id: str | None
    evidence: Evidence
    policy: IdentityPolicy
    """The policy of the reader that supplied `evidence`."""
    clock_reading: datetime | None
    """What the instrument's clock showed, without a zone."""
    unique_name: str | None
    """The part of the file name that `IdentityPolicy.unique_name_pattern` matches, in upper case."""
    clock_time: datetime | None = None
    """For a stored image, the time to which clock corrections apply. It has a zone if the input had one."""
    captured_at: datetime | None = None

    @classmethod
    def from_input(cls, identified: IdentifiedRecord) -> Exposure:
        record = identified.record
        metadata = identified.metadata
        file_policy = get_file_policy(metadata.instrument)
        evidence, policy = _determine_input_evidence(identified, file_policy)
        time = metadata.time or record.time
        return cls(
            image_id=identified.image_id,
            deployment=record.deployment,
            source=record.source,
            sample_id=record.sample_id,
            evidence=evidence,
            policy=policy,
            clock_reading=time and time.replace(tzinfo=None),
            unique_name=_extract_unique_name(record.source, file_policy),
        )

    @classmethod
    def from_stored_row(cls, row: Row, content_hash: str | None = None) -> Exposure:
        """Read `EXPOSURE_COLUMNS`. With `content_hash`, the id reveals whether a sender numbered it."""
        source = row["source"] or ""
        metadata = recover_stored_metadata(row)
        evidence, policy = _determine_stored_evidence(row, metadata, content_hash)
        time = metadata.time or _parse_iso_time(row["instrument_time"])
        clock_time = row["clock_time"]
        if clock_time and not row["clock_has_zone"]:
            clock_time = clock_time.replace(tzinfo=None)
        return cls(
            image_id=ImageId(row["image_id"]),
            deployment=row["deployment"],
            source=source,
            sample_id=row["sample_id"],
            evidence=evidence,
            policy=policy,
            clock_reading=time and time.replace(tzinfo=None),
            unique_name=_extract_unique_name(source, get_file_policy(metadata.instrument)),
            clock_time=clock_time,
            captured_at=row["captured_at"],
        )

    @property
    def file_name(self) -> str:
        return get_file_name(self.source)

    @property
    def has_only_editable_time(self) -> bool:
        """True for a camera's frame: nothing but a time that users' tools rewrite distinguishes it."""
        return self.evidence in (Evidence.FILE_TIME, Evidence.RECORD_TIME) and self.policy.is_time_editable


def is_same_exposure(
    first: Exposure,
    second: Exposure,
    is_content_distinctive: Callable[[], bool],
    clock_shifts: Collection[timedelta] = (),
) -> bool:
    """Decide whether two images of one deployment that have equal content are one exposure.

    Args:
        is_content_distinctive: Decodes the image, so it is called only where its answer decides.
        clock_shifts: By how much other frames of the deployment were later than their stored duplicates.
    """
    evidence_kinds = {first.evidence, second.evidence}
    has_same_name = first.file_name.casefold() == second.file_name.casefold()
    has_same_reading = first.clock_reading == second.clock_reading
    if Evidence.SENDER in evidence_kinds:
        return False
    if evidence_kinds == {Evidence.OBJECT_NUMBER}:
        return first.policy == second.policy and first.policy.is_time_editable and has_same_name
    if Evidence.OBJECT_NUMBER in evidence_kinds:
        has_no_conflicting_time = Evidence.NONE in evidence_kinds or has_same_reading
        can_arrive_without_table = first.policy.has_loose_files or second.policy.has_loose_files
        return (has_no_conflicting_time and can_arrive_without_table) or is_content_distinctive()

    if not has_same_reading and _differ_only_in_frame_counter(first.source, second.source):
        return False
    if not (first.clock_reading and second.clock_reading):
        return has_same_name or is_content_distinctive()
    if not (first.has_only_editable_time and second.has_only_editable_time):
        return False
    # A name with no number, such as `snapshot.jpg`, is shared by all of a camera's frames.
    has_same_numbered_name = has_same_name and any(character.isdigit() for character in first.file_name)
    is_known_shift = first.clock_reading - second.clock_reading in clock_shifts
    if has_same_reading or (has_same_numbered_name and is_known_shift):
        return True
    # A package that lists one image under two names and times states that there were two exposures.
    if evidence_kinds == {Evidence.RECORD_TIME} and not has_same_name:
        return False
    return is_content_distinctive()


def get_original_id(identified: IdentifiedRecord) -> ImageId | None:
    """For an image from one of our exports, return its id in the workspace that exported it."""
    record = identified.record
    return ImageId.parse(record.original_id or "") or parse_id_from_file_name(record.source)


def parse_id_from_file_name(source: str) -> ImageId | None:
    """Return the image id by which one of our exports has named the file at `source`."""
    return ImageId.parse(get_image_stem(source))


def get_image_stem(source: str) -> str:
    """Return the file name without an image suffix. Any other suffix stays, as in an object id with dots."""
    return re.sub(IMAGE_SUFFIX_PATTERN, "", get_file_name(source))


def recover_stored_metadata(row: Row) -> CaptureMetadata:
    """Return what the file of a stored image said about itself, from its row of `predictions`."""
    raw_time = row["instrument_time"]
    # A time in ISO format came from the record, and not from the file.
    if raw_time and _ISO_TIME_PATTERN.match(raw_time):
        raw_time = None
    return recover_capture_metadata(get_file_name(row["source"] or ""), raw_time)


def _determine_input_evidence(
    identified: IdentifiedRecord, file_policy: IdentityPolicy
) -> tuple[Evidence, IdentityPolicy]:
    record = identified.record
    record_policy = get_record_policy(record.instrument)
    if identified.metadata.object_number:
        return Evidence.OBJECT_NUMBER, file_policy
    if record.object_number and is_record_numbered(record.instrument):
        # Records with an editable time are matched by name, which must then contain the number.
        if record_policy.is_time_editable and record.object_number not in record.file_name:
            return Evidence.OBJECT_NUMBER, _DEFAULT_POLICY
        return Evidence.OBJECT_NUMBER, record_policy
    if record.time and record.sample_id and record_policy.is_time_editable:
        return Evidence.RECORD_TIME, record_policy
    if record.time or record.object_number:
        return Evidence.SENDER, _DEFAULT_POLICY
    if identified.metadata.time:
        return Evidence.FILE_TIME, file_policy
    return Evidence.NONE, _DEFAULT_POLICY


def _determine_stored_evidence(
    row: Row, metadata: CaptureMetadata, content_hash: str | None
) -> tuple[Evidence, IdentityPolicy]:
    """Mirror `_determine_input_evidence` for a row, which has no `object_number` column."""
    file_policy = get_file_policy(metadata.instrument)
    record_policy = get_record_policy(row["instrument"])
    if metadata.object_number:
        return Evidence.OBJECT_NUMBER, file_policy
    if is_record_numbered(row["instrument"]):
        return Evidence.OBJECT_NUMBER, record_policy
    if row["clock_time"] and row["sample_id"] and record_policy.is_time_editable:
        return Evidence.RECORD_TIME, record_policy
    if row["clock_time"] and not metadata.time:
        return Evidence.SENDER, _DEFAULT_POLICY
    if content_hash and _has_object_number_in_id(ImageId(row["image_id"]), metadata.time, content_hash):
        return Evidence.SENDER, _DEFAULT_POLICY
    if metadata.time:
        return Evidence.FILE_TIME, file_policy
    return Evidence.NONE, _DEFAULT_POLICY


def _has_object_number_in_id(image_id: ImageId, file_time: datetime | None, content_hash: str) -> bool:
    # An image that was stored with no time keeps that id when it gains one.
    unnumbered_ids = [ImageId.compute("", time, None, content_hash) for time in (file_time, None)]
    return all(image_id.base_id != unnumbered_id.base_id for unnumbered_id in unnumbered_ids)


def _differ_only_in_frame_counter(first_source: str, second_source: str) -> bool:
    """Return whether two paths belong to one numbered sequence, as in a static time-lapse."""
    first_template = _FRAME_COUNTER_PATTERN.sub("#", first_source)
    second_template = _FRAME_COUNTER_PATTERN.sub("#", second_source)
    return first_template == second_template and first_source != second_source


def _parse_iso_time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:
        return None


def _extract_unique_name(source: str, policy: IdentityPolicy) -> str | None:
    match = policy.unique_name_pattern and policy.unique_name_pattern.match(get_file_name(source))
    return match[0].upper() if match else None
