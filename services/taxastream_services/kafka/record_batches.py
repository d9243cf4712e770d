"""Decodes the record batches of a fetch response so that every offset is accounted for.

kafka-python's decoder raises on the first malformed record without naming its offset, and hides
transaction markers. The layout is that of https://kafka.apache.org/documentation/#recordbatch.
"""

import gzip
import io
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kafka.codec import snappy_decode
from kafka.record.util import calc_crc32c, decode_varint

_MAX_DECOMPRESSED_BYTES = 256 * 2**20
_MAX_RECORD_COUNT = 1_000_000

_BATCH_HEADER = struct.Struct(">qiibIhiqqqhii")
_LENGTH_FIELD_END = struct.calcsize(">qi")
_CHECKSUM_FIELD_END = struct.calcsize(">qiibI")
_MAGIC_INDEX = struct.calcsize(">qii")
_SUPPORTED_MAGIC = 2
_CODEC_MASK = 0x07
_TRANSACTIONAL_FLAG = 0x10
_CONTROL_FLAG = 0x20
_GZIP, _SNAPPY, _LZ4, _ZSTD = range(1, 5)


class LogEntry(NamedTuple):
    """A message, or a range of offsets that holds no readable message."""

    first_offset: int
    last_offset: int
    checksum: int | None
    """The CRC of its record batch, or None if the batch has no valid header."""
    value: bytes = b""
    headers: Sequence[tuple[str, bytes]] = ()
    is_skipped: bool = False
    """The range is a transaction marker or part of an aborted transaction."""
    failure_reason: str | None = None
    """Why the range cannot be read. `value` then holds its raw bytes, if there are any."""


PartitionEntry = tuple[int, LogEntry]
"""An entry with the index of its partition."""


class _BatchHeader(NamedTuple):
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    checksum: int
    attributes: int
    last_offset_delta: int
    first_timestamp_ms: int
    max_timestamp_ms: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int

    @property
    def last_offset(self) -> int:
        return self.base_offset + self.last_offset_delta

    @property
    def batch_size(self) -> int:
        """In bytes, including this header."""
        return _LENGTH_FIELD_END + self.length

    @property
    def codec(self) -> int:
        return self.attributes & _CODEC_MASK

    @property
    def is_transactional(self) -> bool:
        return bool(self.attributes & _TRANSACTIONAL_FLAG)

    @property
    def is_control_batch(self) -> bool:
        """The batch holds a transaction marker instead of messages."""
        return bool(self.attributes & _CONTROL_FLAG)


def decode_log_entries(
    data: bytes,
    fetch_offset: int,
    high_watermark: int,
    aborted_transactions: Iterable[tuple[int, int]] = (),
    max_decompressed_bytes: int = _MAX_DECOMPRESSED_BYTES,
) -> Iterator[LogEntry]:
    """Yield entries that cover consecutive offsets from `fetch_offset`. Never raises on malformed `data`.

    Args:
        aborted_transactions: (first offset, producer id) pairs, as the fetch response lists them.
        max_decompressed_bytes: A batch that decompresses to more is reported as malformed.
    """
    pending_aborts = deque(sorted(aborted_transactions))
    aborted_producer_ids: set[int] = set()
    remaining_data = memoryview(data)
    next_offset = fetch_offset
    while remaining_data:
        header = _read_batch_header(remaining_data, next_offset, high_watermark)
        if header is None:
            # Later in a response, this is normally the partial batch at the fetch size limit. If it is
            # damaged instead, it comes first in the next response. But given a wrong magic byte, the broker
            # may fail to deliver that one.
            has_wrong_magic = (
                len(remaining_data) > _MAGIC_INDEX and remaining_data[_MAGIC_INDEX] != _SUPPORTED_MAGIC
            )
            if next_offset == fetch_offset or has_wrong_magic:
                yield create_unreadable_entry(next_offset, bytes(remaining_data))
            return
        batch = remaining_data[: header.batch_size]
        remaining_data = remaining_data[len(batch) :]
        if header.base_offset > next_offset:
            reason = "Kafka's log has a gap there, as compaction or a deleted segment leaves"
            yield LogEntry(next_offset, header.base_offset - 1, None, failure_reason=reason)
            next_offset = header.base_offset

        while pending_aborts and pending_aborts[0][0] <= header.last_offset:
            _, producer_id = pending_aborts.popleft()
            aborted_producer_ids.add(producer_id)
        if header.is_control_batch:
            # A producer has one open transaction at a time, and any marker ends it, even a damaged one.
            aborted_producer_ids.discard(header.producer_id)
        batch_entry = LogEntry(next_offset, header.last_offset, header.checksum)
        is_aborted = header.is_transactional and header.producer_id in aborted_producer_ids
        if not _has_valid_checksum(header, batch):
            reason = "the record batch fails its CRC check"
            yield batch_entry._replace(value=bytes(batch), failure_reason=reason)
        elif header.is_control_batch or is_aborted:
            yield batch_entry._replace(is_skipped=True)
        else:
            yield from _decode_batch_messages(header, batch, batch_entry, max_decompressed_bytes)
        next_offset = header.last_offset + 1


def create_unreadable_entry(offset: int, data: bytes = b"") -> LogEntry:
    """Return an entry for `offset` alone: without a valid header, the extent of the damage is unknown."""
    return LogEntry(offset, offset, None, data, failure_reason="the record batch has no valid header")


def _read_batch_header(data: memoryview, next_offset: int, high_watermark: int) -> _BatchHeader | None:
    """Return None unless `data` starts with a complete batch whose offsets are plausible."""
    if len(data) < _BATCH_HEADER.size:
        return None
    header = _BatchHeader(*_BATCH_HEADER.unpack_from(data))
    if header.magic != _SUPPORTED_MAGIC or not _BATCH_HEADER.size <= header.batch_size <= len(data):
        return None
    # A damaged offset must not move the consumer past intact messages. The CRC does not cover `base_offset`.
    if header.last_offset < next_offset:
        return None
    if header.base_offset > next_offset and header.last_offset >= high_watermark:
        return None
    has_consistent_count = header.record_count == header.last_offset_delta + 1
    if not has_consistent_count and not _has_valid_checksum(header, data):
        return None
    return header


def _has_valid_checksum(header: _BatchHeader, data: memoryview) -> bool:
    """Check the CRC of the batch at the start of `data`."""
    return bool(calc_crc32c(data[_CHECKSUM_FIELD_END : header.batch_size]) == header.checksum)


def _decode_batch_messages(
    header: _BatchHeader, batch: memoryview, batch_entry: LogEntry, max_decompressed_bytes: int
) -> list[LogEntry]:
    """Return the messages in the offset range of `batch_entry`, or that entry with a `failure_reason`."""
    try:
        payload = _decompress_payload(
            bytes(batch[_BATCH_HEADER.size :]), header.codec, max_decompressed_bytes
        )
        messages = _decode_records(header, payload)
    except MemoryError, ImportError:
        raise
    except Exception as error:  # Each codec has its own exception types.
        reason = f"the record batch is malformed ({error})"
        return [batch_entry._replace(value=bytes(batch), failure_reason=reason)]
    if header.base_offset < batch_entry.first_offset:
        messages = [message for message in messages if message.first_offset >= batch_entry.first_offset]
    if len(messages) == batch_entry.last_offset - batch_entry.first_offset + 1:
        return messages
    return list(_insert_gap_entries(messages, batch_entry))


def _insert_gap_entries(messages: list[LogEntry], batch_entry: LogEntry) -> Iterator[LogEntry]:
    """Yield `messages`, and an entry for each offset range of `batch_entry` that they do not cover."""
    gap = batch_entry._replace(failure_reason="compaction has removed them from their record batch")
    next_offset = batch_entry.first_offset
    for message in messages:
        if message.first_offset > next_offset:
            yield gap._replace(first_offset=next_offset, last_offset=message.first_offset - 1)
        yield message
        next_offset = message.last_offset + 1
    if next_offset <= batch_entry.last_offset:
        yield gap._replace(first_offset=next_offset)


def _decompress_payload(payload: bytes, codec: int, max_bytes: int) -> bytes:
    # The imports are local because `feed` is installed without the codecs.
    if not codec:
        return payload
    if codec == _GZIP:
        decompressed = gzip.GzipFile(fileobj=io.BytesIO(payload)).read(max_bytes + 1)
    elif codec == _SNAPPY:
        # Snappy cannot expand its input more than about 21 times.
        decompressed = snappy_decode(payload)
    elif codec == _LZ4:
        import lz4.frame  # type: ignore[import-untyped]

        decompressed = lz4.frame.LZ4FrameFile(io.BytesIO(payload)).read(max_bytes + 1)
    elif codec == _ZSTD:
        import zstandard

        reader = zstandard.ZstdDecompressor().stream_reader(payload, read_across_frames=True)
        decompressed = reader.read(max_bytes + 1)
    else:
        raise ValueError(f"unknown compression codec {codec}")
    if len(decompressed) > max_bytes:
        raise ValueError(f"it decompresses to more than {max_bytes >> 20} MB")
    return decompressed


def _decode_records(header: _BatchHeader, payload: bytes) -> list[LogEntry]:
    """Parse the decompressed `payload` of one batch. Raises if a size or an offset is inconsistent."""
    if header.record_count > _MAX_RECORD_COUNT:
        raise ValueError(f"it has more than {_MAX_RECORD_COUNT:,} records")
    messages: list[LogEntry] = []
    index = 0
    previous_offset = header.base_offset - 1
    last_offset = header.last_offset
    for _ in range(header.record_count):
        record_size, index = decode_varint(payload, index)
        record_end = index + record_size
        # One byte of unused attributes precedes the timestamp delta.
        _, index = decode_varint(payload, index + 1)
        offset_delta, index = decode_varint(payload, index)
        _, index = _read_sized_field(payload, index)
        value, index = _read_sized_field(payload, index)
        header_count, index = decode_varint(payload, index)
        headers = []
        for _ in range(header_count):
            header_name, index = _read_sized_field(payload, index)
            header_value, index = _read_sized_field(payload, index)
            # The broker accepts any bytes as a name, although the protocol specifies UTF-8.
            headers.append((header_name.decode(errors="replace"), header_value))
        offset = header.base_offset + offset_delta
        if index != record_end or index > len(payload) or not previous_offset < offset <= last_offset:
            raise ValueError(f"record {len(messages)} has an invalid size or offset")
        messages.append(LogEntry(offset, offset, header.checksum, value, headers))
        previous_offset = offset
    if index != len(payload):
        raise ValueError(f"{len(payload) - index} bytes follow the last record")
    return messages


def _read_sized_field(payload: bytes, index: int) -> tuple[bytes, int]:
    """Return a length-prefixed field, which is empty if null, and the index after it."""
    size, index = decode_varint(payload, index)
    if size <= 0:
        return b"", index
    return payload[index : index + size], index + size
