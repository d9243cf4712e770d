"""The Kafka message format: an encoded image as the value, and JSON in the `meta` header."""

import zlib
from collections.abc import Sequence

from taxastream.domain.records import (
    MAX_IMAGE_BYTES,
    UNKNOWN_DEPLOYMENT,
    ReadFailure,
    Record,
    SampleRecord,
    get_file_name,
)
from taxastream.sources.message import decode_message, serialize_header

MAX_MESSAGE_BYTES = MAX_IMAGE_BYTES + 2**20
_META_HEADER_NAME = "meta"

Headers = Sequence[tuple[str, bytes | None]]


def compute_message_key(record: Record) -> bytes:
    """Return a hash of the file name, so that a frame and its later boxes stay in order in one partition."""
    # The key is short because the client hashes it in pure Python.
    file_name = get_file_name(record.source or "")
    return zlib.crc32(file_name.lower().encode()).to_bytes(4)


def get_message_value(record: Record) -> bytes:
    return b"" if isinstance(record, SampleRecord) else record.data


def build_message_headers(record: Record) -> list[tuple[str, bytes]]:
    return [(_META_HEADER_NAME, serialize_header(record).encode())]


def get_meta_header(headers: Headers) -> bytes:
    """Return the value of the last `meta` header, which is empty if there is none."""
    return dict(headers).get(_META_HEADER_NAME) or b""


def parse_message(value: bytes | None, headers: Headers, position: str) -> Record:
    """Return the message's record, or a `ReadFailure` if it is malformed. Never raises.

    Args:
        position: The `source` of a record whose message does not name one.
    """
    return decode_message(get_meta_header(headers), value or b"", position)


def format_message_position(topic_id: str, partition: int, offset: int) -> str:
    """Return the `source` that identifies a message by its position in the log."""
    return f"kafka:{topic_id}:{partition}:{offset}"


def create_loss_notice(position: str, description: str, damaged_bytes: bytes = b"") -> ReadFailure:
    """Return the record whose reject is the permanent evidence that Kafka lost messages at `position`."""
    reason = f"{description}; feed that period's files again"
    return ReadFailure(UNKNOWN_DEPLOYMENT, position, damaged_bytes, reason=reason)
