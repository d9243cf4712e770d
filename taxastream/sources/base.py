"""The lifecycle that all sources share, and the batches that they yield."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from taxastream.domain.records import AnyInputRecord, Record, SampleRecord

MAX_BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class SourceBatch:
    records: list[Record]
    next_offsets: Mapping[str, int] = field(default_factory=dict)
    """By partition: the offset from which the source resumes once this batch is committed."""
    has_more: bool = False
    """The next batch is ready, so its processing may overlap that of this one."""

    @property
    def inputs(self) -> list[AnyInputRecord]:
        """All records except the samples."""
        return [record for record in self.records if not isinstance(record, SampleRecord)]

    @property
    def samples(self) -> list[SampleRecord]:
        return [record for record in self.records if isinstance(record, SampleRecord)]


class Source(Protocol):
    """A resumable stream of record batches. Its lifecycle has four steps:

    1. The caller constructs it with the committed offsets and, if it is unbounded, a stop event.
    2. `read_batches` yields from those offsets on. An idle source yields empty batches, so that the caller
       can finish pending work. Bad input becomes a `ReadFailure`, and never raises.
    3. The caller commits each batch together with its `next_offsets`, in order. Progress counts only then,
       so after a crash a new source yields the uncommitted records again.
    4. The generator returns at the end of the input or on the stop event. Closing it releases its resources.
    """

    def read_batches(self) -> Generator[SourceBatch]:
        """Yield batches in commit order. Call it once per source."""


@dataclass(frozen=True)
class InMemorySource(Source):
    """A source with one partition, whose offsets are indexes into `records`."""

    records: Sequence[Record]
    batch_size: int = 256
    partition: str = "memory"
    start_offset: int = 0

    def read_batches(self) -> Generator[SourceBatch]:
        next_offset = self.start_offset
        for batch in split_into_batches(self.records[self.start_offset :], self.batch_size):
            next_offset += len(batch.records)
            yield replace(batch, next_offsets={self.partition: next_offset})


def split_into_batches(records: Iterable[Record], max_record_count: int) -> Iterator[SourceBatch]:
    """Yield at least one batch. A batch ends once it reaches `max_record_count` or `MAX_BATCH_BYTES`."""
    batch_records: list[Record] = []
    batch_bytes = 0
    for record in records:
        if len(batch_records) >= max_record_count or batch_bytes >= MAX_BATCH_BYTES:
            yield SourceBatch(batch_records, has_more=True)
            batch_records = []
            batch_bytes = 0
        batch_records.append(record)
        if not isinstance(record, SampleRecord):
            batch_bytes += len(record.data)
    yield SourceBatch(batch_records)
