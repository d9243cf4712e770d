"""Finds a message on which the pipeline raises, so that it becomes a reject and its partition moves on.

After a failure, everything that was read is suspect. The suspects are stored again in chunks, each alone,
and the chunk size shrinks with each further failure until one message fails by itself.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, groupby

from taxastream.domain.records import UnreadMessage
from taxastream.errors import UserError, get_last_line
from taxastream.sources.message import create_unread_message
from taxastream_services.kafka.message import get_meta_header
from taxastream_services.kafka.record_batches import LogEntry, PartitionEntry

# Failures of the storage, the broker, a replica or the memory have none of these types.
_DATA_ERROR_TYPES = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    AssertionError,
    RecursionError,
    struct.error,
)
_FIRST_CHUNK_SIZE = 64
_CHUNK_SIZE_DIVISOR = 8
_FAILURES_BEFORE_REJECT = 2
# After those failures, one attempt stores a reject with the message's bytes, and one stores it without.
_ATTEMPTS_PER_CYCLE = _FAILURES_BEFORE_REJECT + 2


@dataclass(frozen=True)
class EntryChunk:
    entries: list[PartitionEntry]
    is_isolated: bool
    """The chunk must be stored before the next one is requested."""


class MessageQuarantine:
    """Outlives the consumer, which is replaced after every failure and reads the same messages again."""

    def __init__(self) -> None:
        self._last_read_offsets: dict[int, int] = {}
        self._last_suspect_offsets: dict[int, int] = {}
        self._chunk_size = _FIRST_CHUNK_SIZE
        self._chunk_in_pipeline: EntryChunk | None = None
        self._failure_counts: Counter[tuple[int, int]] = Counter()
        """By (partition, offset): how often that message has failed alone."""
        self._last_error_summary = ""

    def split_into_chunks(self, entries: list[PartitionEntry]) -> Iterator[EntryChunk]:
        """Yield `entries` as one chunk, or as isolated chunks if any of them is suspect."""
        self._last_read_offsets |= _get_last_offsets(entries)
        if self._last_suspect_offsets and any(map(self._is_suspect, entries)):
            chunks = self._isolate_suspects(entries)
        else:
            chunks = [EntryChunk(entries, is_isolated=False)]
        for chunk in chunks:
            self._chunk_in_pipeline = chunk
            yield chunk
            self._chunk_in_pipeline = None

    def narrow_suspects_after_error(self, error: BaseException) -> None:
        """Narrow down the suspects if `error` came from the pipeline and a message can have caused it."""
        chunk = self._chunk_in_pipeline
        self._chunk_in_pipeline = None
        if chunk is None or isinstance(error, UserError) or not isinstance(error, _DATA_ERROR_TYPES):
            return
        self._last_error_summary = f"{type(error).__name__}: {get_last_line(error)}"
        if not (chunk.is_isolated and chunk.entries):
            # Several batches were in flight, and any of them may have failed.
            self._last_suspect_offsets = dict(self._last_read_offsets)
            self._chunk_size = _FIRST_CHUNK_SIZE
            return
        self._last_suspect_offsets = _get_last_offsets(chunk.entries)
        self._chunk_size = max(1, len(chunk.entries) // _CHUNK_SIZE_DIVISOR)
        if len(chunk.entries) == 1:
            partition, entry = chunk.entries[0]
            self._failure_counts[partition, entry.first_offset] += 1

    def create_reject_if_quarantined(
        self, partition: int, entry: LogEntry, position: str
    ) -> UnreadMessage | None:
        """Return the record that replaces a message that has repeatedly failed alone, or else None."""
        if not self._failure_counts:
            return None
        # If the reject fails too, its bytes may be the cause. If it also fails without them, the message is
        # not the cause, and the cycle starts again with the original.
        attempt_index = self._failure_counts[partition, entry.first_offset] % _ATTEMPTS_PER_CYCLE
        if attempt_index < _FAILURES_BEFORE_REJECT:
            return None
        reason = f"the message could not be processed ({self._last_error_summary})"
        if attempt_index == _FAILURES_BEFORE_REJECT:
            return create_unread_message(get_meta_header(entry.headers), entry.value, position, reason)
        return create_unread_message(b"", b"", position, f"{reason}, and its bytes could not be kept")

    def _isolate_suspects(self, entries: list[PartitionEntry]) -> list[EntryChunk]:
        """Split the suspects among `entries` into chunks of the current size, preserving the order."""
        # The empty chunk flushes earlier batches, whose failure would be blamed on a suspect.
        chunks = [EntryChunk([], is_isolated=True)]
        for is_suspect, consecutive_entries in groupby(entries, self._is_suspect):
            chunk_size = self._chunk_size if is_suspect else len(entries)
            for chunk_entries in batched(consecutive_entries, chunk_size, strict=False):
                chunks.append(EntryChunk(list(chunk_entries), is_isolated=True))
        return chunks

    def _is_suspect(self, partition_entry: PartitionEntry) -> bool:
        partition, entry = partition_entry
        return entry.first_offset <= self._last_suspect_offsets.get(partition, -1)


def _get_last_offsets(entries: list[PartitionEntry]) -> dict[int, int]:
    """Return the highest offset of each partition."""
    return {partition: entry.last_offset for partition, entry in entries}
