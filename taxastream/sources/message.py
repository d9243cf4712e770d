"""The JSON header that carries all of a record but its image, in Kafka messages and in `rejects.meta`."""

import json
from dataclasses import fields
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from taxastream.domain.records import (
    MAX_IMAGE_BYTES,
    UNKNOWN_DEPLOYMENT,
    DetectionUpdate,
    ImageRecord,
    ReadFailure,
    Record,
    SampleRecord,
    UnreadMessage,
    get_header_key,
    get_record_validator,
    validate_sample,
)
from taxastream.errors import format_validation_error

HEADER_VERSION = 1
MAX_HEADER_BYTES = 64 * 2**10


class _HeaderField(NamedTuple):
    name: str
    key: str
    default: object


class _Envelope(BaseModel):
    """The keys that describe the header itself. Unknown keys are ignored, so senders can add their own."""

    model_config = ConfigDict(extra="allow")
    version: Annotated[int, Field(ge=1)]
    kind: Literal["image", "sample"] = "image"

    @field_validator("version")
    @classmethod
    def _reject_newer_version(cls, version: int) -> int:
        if version > HEADER_VERSION:
            raise ValueError(f"this release reads up to {HEADER_VERSION}; upgrade taxastream")
        return version


def serialize_header(record: Record) -> str:
    """Return compact JSON without `data` and default values. Some reject ids hash these exact bytes."""
    header: dict[str, Any] = {"version": HEADER_VERSION}
    if isinstance(record, SampleRecord):
        header["kind"] = "sample"
    record_type: type = type(record)
    for name, key, default in _list_header_fields(record_type):
        value = getattr(record, name)
        if value != default:
            header[key] = value
    return json.dumps(header, ensure_ascii=False, separators=(",", ":"), default=_convert_to_json_value)


def parse_header(header: str | bytes, data: bytes, default_source: str) -> Record:
    """Build a record from `header` and the image `data`, or raise `pydantic.ValidationError`."""
    envelope = _Envelope.model_validate_json(header)
    values = envelope.model_extra or {}
    values |= {"source": values.get("source") or default_source, "data": data}
    if envelope.kind == "sample":
        return validate_sample(values | {"sample_id": values.get("sample")})

    record_type: type = ImageRecord
    if values.get("problem") not in (None, ""):
        record_type = ReadFailure
    elif values.get("boxes") is not None and not data:
        record_type = DetectionUpdate
    return get_record_validator(record_type).validate_python(values)


def decode_message(header: bytes, data: bytes, position: str) -> Record:
    """Return a message's record. An invalid message gives an `UnreadMessage` that keeps all its bytes.

    Args:
        position: Identifies the message, and is the `source` if the header has none.
    """
    if not header:
        return create_unread_message(header, data, position, "the message has no meta header")
    if len(header) > MAX_HEADER_BYTES:
        reason = f"the meta header is larger than the limit of {MAX_HEADER_BYTES >> 10} KB"
        return create_unread_message(header, data, position, reason)
    try:
        record = parse_header(header, data, position)
    except ValidationError as error:
        reason = f"the meta header is not valid ({format_validation_error(error)})"
        return create_unread_message(header, data, position, reason)
    if len(data) > MAX_IMAGE_BYTES and not isinstance(record, SampleRecord):
        return record.to_failure(f"the image is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")
    return record


def create_unread_message(header: bytes, data: bytes, position: str, reason: str) -> UnreadMessage:
    header_text = header.decode(errors="backslashreplace")
    return UnreadMessage(UNKNOWN_DEPLOYMENT, position, data, reason=reason, header=header_text)


@cache
def _list_header_fields(record_type: type[Record]) -> list[_HeaderField]:
    defaults = {field.name: field.default for field in fields(record_type)}
    names = [name for name in defaults if name not in ("data", "reason")]
    # A subclass declares `reason` last, but the stored format has it here.
    if "reason" in defaults:
        names.insert(names.index("sample_id") + 1, "reason")
    return [_HeaderField(name, get_header_key(name), defaults[name]) for name in names]


def _convert_to_json_value(value: Any) -> str | dict[str, Any]:
    """Convert a timestamp, or a nested dataclass such as a `Box`."""
    if isinstance(value, datetime):
        return value.isoformat()
    return {get_header_key(field.name): getattr(value, field.name) for field in fields(value)}
