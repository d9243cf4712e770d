import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.util import calc_crc32c

from taxastream_services.kafka.record_batches import decode_log_entries

CODEC_IDS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
CHECKSUM_INDEX = 17
ATTRIBUTES_INDEX = 21
PAYLOAD_INDEX = 61
TRANSACTIONAL_FLAG = 0x10
CONTROL_FLAG = 0x20
NO_PRODUCER_ID = -1


def build_record_batch(base_offset, values, codec="none", offset_deltas=None):
    builder = DefaultRecordBatchBuilder(2, CODEC_IDS[codec], False, NO_PRODUCER_ID, -1, -1, 2**24)
    for offset_delta, value in zip(offset_deltas or range(len(values)), values, strict=True):
        builder.append(offset_delta, 0, b"key", value, [("meta", b"{}")])
    batch = bytearray(builder.build())
    struct.pack_into(">q", batch, 0, base_offset)
    return batch


def recompute_batch_checksum(batch):
    struct.pack_into(">I", batch, CHECKSUM_INDEX, calc_crc32c(bytes(batch[ATTRIBUTES_INDEX:])))


def decode_to_offsets_and_values(data, fetch_offset=0, **options):
    """Return (first offset, last offset, failure reason or value) for each entry."""
    entries = decode_log_entries(bytes(data), fetch_offset, high_watermark=100, **options)
    return [(entry.first_offset, entry.last_offset, entry.failure_reason or entry.value) for entry in entries]


def test_fetch_may_start_inside_a_batch_and_end_with_a_partial_one():
    partial_batch = build_record_batch(3, [b"d"])[:-1]
    data = build_record_batch(0, [b"a", b"b"]) + build_record_batch(2, [None]) + partial_batch

    assert decode_to_offsets_and_values(data, fetch_offset=1) == [(1, 1, b"b"), (2, 2, b"")]


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_malformed_batch_keeps_its_bytes_and_the_next_batch_is_read(codec):
    malformed_batch = build_record_batch(0, [b"a" * 999, b"b" * 999], codec)
    malformed_batch[PAYLOAD_INDEX:] = b"\xff" * (len(malformed_batch) - PAYLOAD_INDEX)
    recompute_batch_checksum(malformed_batch)

    first, second = decode_log_entries(bytes(malformed_batch + build_record_batch(2, [b"c"])), 0, 3)

    assert (first.first_offset, first.last_offset, first.value) == (0, 1, malformed_batch)
    assert "is malformed" in first.failure_reason
    assert (second.first_offset, second.value) == (2, b"c")


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_decompression_is_bounded(codec):
    small_batch = build_record_batch(0, [bytes(2**19)], codec)
    large_batch = build_record_batch(0, [bytes(2**21)], codec)

    assert decode_to_offsets_and_values(small_batch, max_decompressed_bytes=2**20) == [(0, 0, bytes(2**19))]
    [(_, _, reason)] = decode_to_offsets_and_values(large_batch, max_decompressed_bytes=2**20)
    assert "more than 1 MB" in reason


def test_offsets_removed_by_compaction_are_reported():
    data = build_record_batch(2, [b"c", b"e"], offset_deltas=[0, 2])

    entries = decode_log_entries(bytes(data), 0, 5)

    assert [(entry.first_offset, entry.last_offset, bool(entry.failure_reason)) for entry in entries] == [
        (0, 1, True),
        (2, 2, False),
        (3, 3, True),
        (4, 4, False),
    ]


@settings(max_examples=300)
@given(st.data())
def test_damaged_byte_never_changes_a_message_or_moves_past_the_log(data):
    values = [b"zero", b"one", b"two", b"three"]
    log = build_record_batch(0, values[:2]) + build_record_batch(2, values[2:])
    log[data.draw(st.integers(0, len(log) - 1))] ^= data.draw(st.integers(1, 255))

    entries = list(decode_log_entries(bytes(log), 0, len(values)))

    offsets = [offset for entry in entries for offset in range(entry.first_offset, entry.last_offset + 1)]
    assert offsets == list(range(len(values)))[: max(1, len(offsets))]
    assert {entry.value for entry in entries if not entry.failure_reason} <= set(values)


def test_damaged_abort_marker_does_not_hide_the_next_transaction():
    def build_transactional_batch(offset, value, extra_flags=0):
        batch = build_record_batch(offset, [value])
        struct.pack_into(">h", batch, ATTRIBUTES_INDEX, TRANSACTIONAL_FLAG | extra_flags)
        recompute_batch_checksum(batch)
        return batch

    abort_marker = build_transactional_batch(1, b"", CONTROL_FLAG)
    abort_marker[-1] ^= 0xFF
    log = build_transactional_batch(0, b"aborted") + abort_marker + build_transactional_batch(2, b"committed")

    entries = list(decode_log_entries(bytes(log), 0, 3, aborted_transactions=[(0, NO_PRODUCER_ID)]))

    assert [entry.is_skipped for entry in entries] == [True, False, False]
    assert entries[2].value == b"committed"
