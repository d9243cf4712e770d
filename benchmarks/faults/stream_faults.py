"""Faults of messages, of Kafka's log, of the link, of the clock and of an S3 store.

Each function checks what is specific to its fault. The comparison of the ids after the run checks the rest.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from random import Random
from signal import SIGCONT, SIGSTOP

import pyarrow as pa
import pyarrow.compute as pc
from kafka import KafkaProducer
from kafka.errors import KafkaError

from benchmarks.faults.process_faults import wait_for_command_success
from infra.harness.camera import DEPLOYMENT, IMAGE_SIZE_PX
from infra.harness.kafka_logs import (
    DAMAGEABLE_BYTE_INDEXES,
    find_last_log_segment,
    invert_file_byte,
    read_batch_byte_ranges,
    send_message_with_invalid_header_name,
    truncate_log_segment,
)
from infra.harness.processes import signal_processes, wait_until
from infra.harness.proxies import StoreFault
from infra.harness.system import StreamingSystem
from taxastream.domain.records import ImageRecord
from taxastream.storage.delta_tables import open_existing_table
from taxastream.storage.writer import BatchWriter
from taxastream_services.kafka.message import build_message_headers, format_message_position
from taxastream_services.kafka.positions import PositionStore

# At 2 Mbit/s, the frame of 9.7 MB takes 39 s each way: more than kafka-python's request timeout.
_SLOW_LINK_BYTES_PER_S = 250_000
_LARGE_FRAME_SIZE_PX = (1800, 1800)
_CLOCK_OFFSETS_S = (3 * 3600, -100 * 86_400, 0)
_CLOCK_TOLERANCE_S = 1800
_POLL_INTERVAL_S = 0.25
_TASK_FAILURE_MESSAGE = "A task failed"


def send_malformed_batches(system: StreamingSystem, random: Random) -> None:
    """Send a header name that is not UTF-8, and then damage record batches on the broker's disk."""
    record = system.camera.create_record_without_file(should_be_stored=True)
    send_message_with_invalid_header_name(system.topic, record.data, build_message_headers(record))
    system.is_loss_expected = True
    with closing(_open_transactional_producer(system)) as producer:
        for byte_index in DAMAGEABLE_BYTE_INDEXES:
            _send_damaged_batch(system, producer, byte_index)
    _feed_all_files_again(system)


def _send_damaged_batch(system: StreamingSystem, producer: KafkaProducer, byte_index: int) -> None:
    """Invert one byte of a new record batch in the log, wait for its loss notice, and restore the byte."""
    # The open transaction keeps the consumers from reading the batch before it is damaged.
    producer.begin_transaction()
    paths = system.camera.write_images(5)
    records = [ImageRecord(DEPLOYMENT, str(path), path.read_bytes()) for path in paths]
    offset = _send_to_first_partition(system, producer, records)[0]
    segment_path = find_last_log_segment(system.kafka_log_directory, system.topic.name, 0)
    file_byte_index = read_batch_byte_ranges(segment_path)[offset].start + byte_index
    invert_file_byte(segment_path, file_byte_index)
    producer.commit_transaction()
    position = format_message_position(system.topic.ensure_exists(), 0, offset)
    wait_until(lambda: position in system.read_loss_notices(), interval_s=_POLL_INTERVAL_S)
    _wait_until_partition_is_stored(system, 0)
    # A later restart of the broker would truncate the log at the damage.
    invert_file_byte(segment_path, file_byte_index)


def commit_and_abort_transactions(system: StreamingSystem, random: Random) -> None:
    """The final comparison fails if an aborted image is stored, or a marker is reported as a loss."""
    camera = system.camera
    with closing(_open_transactional_producer(system)) as producer:
        for should_commit in (True, False, True, False):
            producer.begin_transaction()
            records = [camera.create_record_without_file(should_be_stored=should_commit) for _ in range(5)]
            _send_to_first_partition(system, producer, records)
            if should_commit:
                producer.commit_transaction()
            else:
                producer.abort_transaction()
    _wait_until_partition_is_stored(system, 0)


def truncate_partition_logs(system: StreamingSystem, random: Random) -> None:
    """Remove stored messages from partition 0 and unread ones from partition 1. The feeder refills both."""
    system.is_loss_expected = True
    earlier_positions = system.read_loss_notices().keys()
    position_store = _open_position_store(system)
    truncation_offsets = {0: _fetch_end_offset(system, 0)}
    wait_until(
        lambda: position_store.read_stored_offset(0) > truncation_offsets[0], interval_s=_POLL_INTERVAL_S
    )
    consumers = system.wait_for_replicas("Intake")
    signal_processes(consumers, SIGSTOP)
    # The fetch that was in flight still delivers to a stopped process, so the first message may be read.
    _wait_for_next_message(system, 1)
    truncation_offsets[1] = _wait_for_next_message(system, 1)
    # A later message proves that the feeder has received the acknowledgement of the earlier ones.
    _wait_for_next_message(system, 1)
    system.broker.process.kill()
    system.broker.process.wait()
    for partition, offset in truncation_offsets.items():
        segment_path = find_last_log_segment(system.kafka_log_directory, system.topic.name, partition)
        truncate_log_segment(segment_path, offset)
    system.start_broker()
    wait_until(lambda: _is_broker_ready(system), interval_s=_POLL_INTERVAL_S)
    signal_processes(consumers, SIGCONT)

    def read_partitions_with_new_losses() -> set[int]:
        new_positions = system.read_loss_notices().keys() - earlier_positions
        return {int(position.split(":")[2]) for position in new_positions}

    wait_until(lambda: read_partitions_with_new_losses() >= truncation_offsets.keys(), interval_s=1)
    if read_partitions_with_new_losses() != truncation_offsets.keys():
        sys.exit("FAILED: a loss was reported for an intact partition.")
    _feed_all_files_again(system)


def send_frame_over_slow_link(system: StreamingSystem, random: Random) -> None:
    """A large frame must cross a link of 2 Mbit/s to the broker once, and reach a consumer."""
    link = system.link_proxy
    link.bytes_per_s = _SLOW_LINK_BYTES_PER_S
    earlier_bytes = link.uploaded_bytes
    image_id, frame_bytes = system.camera.write_uncompressed_frame(_LARGE_FRAME_SIZE_PX)
    # Other images would add to the uploaded bytes.
    with system.camera.pause_writing():
        wait_until(lambda: image_id in system.read_image_ids("predictions"), timeout_s=600, interval_s=2)
    link.bytes_per_s = None
    uploaded_bytes = link.uploaded_bytes - earlier_bytes
    if not frame_bytes < uploaded_bytes < 2 * frame_bytes:
        sys.exit(f"FAILED: {uploaded_bytes:,} bytes were uploaded for a frame of {frame_bytes:,}.")


def step_wall_clock(system: StreamingSystem, random: Random) -> None:
    """Images must keep arriving while the product's clock is 3 hours ahead, and then 100 days behind."""
    for offset_s in _CLOCK_OFFSETS_S:
        _set_clock_offset_and_wait_for_rows(system, offset_s)
        # This image is both sent and stored after the step.
        _write_image_and_wait_until_stored(system)


def _set_clock_offset_and_wait_for_rows(system: StreamingSystem, offset_s: float) -> None:
    def count_rows_near_shifted_time() -> int:
        shifted_time_s = time.time() + offset_s
        predictions = open_existing_table(system.workspace.tables, "predictions")
        arrival_times = pc.drop_null(pa.table(predictions.scan(columns=["arrived_at"]))["arrived_at"])
        return sum(
            abs(arrived_at.timestamp() - shifted_time_s) < _CLOCK_TOLERANCE_S
            for arrived_at in arrival_times.to_pylist()
        )

    earlier_count = count_rows_near_shifted_time()
    system.clock_offset_path.write_text(str(offset_s))
    wait_until(lambda: count_rows_near_shifted_time() > earlier_count, interval_s=_POLL_INTERVAL_S)


def inject_s3_outage(system: StreamingSystem, random: Random) -> None:
    """Close every connection until the service has run out of retries and logged a failure."""
    earlier_failure_count = system.service.read_log().count(_TASK_FAILURE_MESSAGE)
    _inject_store_fault_until(
        system,
        StoreFault.OUTAGE,
        lambda _: system.service.read_log().count(_TASK_FAILURE_MESSAGE) > earlier_failure_count,
    )


def inject_s3_server_errors(system: StreamingSystem, random: Random) -> None:
    _inject_store_fault_until(system, StoreFault.SERVER_ERROR, _have_both_table_logs_failed_twice)


def drop_s3_commit_responses(system: StreamingSystem, random: Random) -> None:
    for fault in (StoreFault.LOST_RESPONSE, StoreFault.ERROR_AFTER_COMMIT):
        _inject_store_fault_until(system, fault, _have_both_table_logs_failed_twice)
        _write_image_and_wait_until_stored(system)


def _inject_store_fault_until(
    system: StreamingSystem, fault: StoreFault, is_finished: Callable[[list[str]], bool]
) -> None:
    """Keep `fault` active until `is_finished` accepts the paths of the requests that have failed."""
    proxy = system.store_proxy
    proxy.failed_paths = []
    proxy.fault = fault
    wait_until(lambda: proxy.failed_paths and is_finished(proxy.failed_paths), timeout_s=400)
    proxy.fault = None


def _have_both_table_logs_failed_twice(failed_paths: list[str]) -> bool:
    return all(
        sum(f"/{table_name}/_delta_log/" in path for path in failed_paths) >= 2
        for table_name in ("images", "predictions")
    )


def _open_transactional_producer(system: StreamingSystem) -> KafkaProducer:
    producer = KafkaProducer(**system.topic.client_options, transactional_id="harness", linger_ms=1000)
    producer.init_transactions()
    return producer


def _send_to_first_partition(
    system: StreamingSystem, producer: KafkaProducer, records: Sequence[ImageRecord]
) -> list[int]:
    """Return the offsets of `records` in partition 0."""
    futures = [
        producer.send(system.topic.name, record.data, headers=build_message_headers(record), partition=0)
        for record in records
    ]
    producer.flush()
    return [future.get().offset for future in futures]


def _open_position_store(system: StreamingSystem) -> PositionStore:
    return PositionStore(BatchWriter(system.workspace.tables), system.topic, system.topic.ensure_exists())


def _fetch_end_offset(system: StreamingSystem, partition: int) -> int:
    with system.topic.open_admin() as admin:
        return system.topic.fetch_end_offsets(admin, [partition], is_committed_only=False)[partition]


def _is_broker_ready(system: StreamingSystem) -> bool:
    with suppress(KafkaError):
        return _fetch_end_offset(system, 0) >= 0
    return False


def _wait_for_next_message(system: StreamingSystem, partition: int) -> int:
    """Wait until another message is appended to `partition`, and return its offset."""
    offset = _fetch_end_offset(system, partition)
    wait_until(lambda: _fetch_end_offset(system, partition) > offset, interval_s=_POLL_INTERVAL_S)
    return offset


def _wait_until_partition_is_stored(system: StreamingSystem, partition: int) -> None:
    end_offset = _fetch_end_offset(system, partition)
    position_store = _open_position_store(system)
    wait_until(
        lambda: position_store.read_stored_offset(partition) >= end_offset, interval_s=_POLL_INTERVAL_S
    )


def _write_image_and_wait_until_stored(system: StreamingSystem) -> None:
    image_id, _ = system.camera.write_uncompressed_frame(IMAGE_SIZE_PX)
    wait_until(lambda: image_id in system.read_image_ids("predictions"), interval_s=1)


def _feed_all_files_again(system: StreamingSystem) -> None:
    """Apply the remedy that a loss notice gives."""
    with system.camera.pause_writing():
        wait_for_command_success(system.start_feed_command())
