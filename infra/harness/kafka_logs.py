"""Writes what no well-behaved sender or broker would: malformed messages, and damaged log segments."""

import os
import struct
from contextlib import closing
from pathlib import Path

from kafka import KafkaProducer

from taxastream_services.kafka.topic import Topic

DAMAGEABLE_BYTE_INDEXES = (500, 16, 8, 2)
"""In a record batch: a byte of a value, the magic byte, and high bytes of the length and the offset."""
# The first two fields of a record batch: its base offset, and the length of the rest.
_BATCH_PREFIX = struct.Struct(">qi")


class _NonUtf8HeaderName(str):
    def encode(self, *_: str) -> bytes:
        return b"\xff\xfe"


def send_message_with_invalid_header_name(
    topic: Topic, value: bytes, headers: list[tuple[str, bytes]]
) -> None:
    """Send a message with `headers` and one more, whose name is not UTF-8."""
    with closing(KafkaProducer(**topic.client_options)) as producer:
        invalid_header = (_NonUtf8HeaderName("name"), b"")
        producer.send(topic.name, value, headers=[invalid_header, *headers]).get()


def find_last_log_segment(log_directory: Path, topic_name: str, partition: int) -> Path:
    return max((log_directory / f"{topic_name}-{partition}").glob("*.log"))


def read_batch_byte_ranges(segment_path: Path) -> dict[int, slice]:
    """Return the byte range of each record batch in a log segment, by the batch's first offset."""
    data = segment_path.read_bytes()
    byte_ranges = {}
    start = 0
    while start + _BATCH_PREFIX.size <= len(data):
        base_offset, length = _BATCH_PREFIX.unpack_from(data, start)
        end = start + _BATCH_PREFIX.size + length
        byte_ranges[base_offset] = slice(start, end)
        start = end
    return byte_ranges


def invert_file_byte(path: Path, byte_index: int) -> None:
    with path.open("r+b") as file:
        file.seek(byte_index)
        inverted_byte = file.read(1)[0] ^ 0xFF
        file.seek(byte_index)
        file.write(bytes([inverted_byte]))


def truncate_log_segment(segment_path: Path, end_offset: int) -> None:
    """Remove the batches from `end_offset` on, as a power cut may. Kill the broker first."""
    for base_offset, byte_range in read_batch_byte_ranges(segment_path).items():
        if base_offset >= end_offset:
            os.truncate(segment_path, byte_range.start)
            return
