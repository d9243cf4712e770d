import pytest

from taxastream.errors import UserError
from taxastream_services.kafka.quarantine import MessageQuarantine
from taxastream_services.kafka.record_batches import LogEntry

BATCH_SIZE = 100
MAX_RESTART_COUNT = 30


def consume_with_restarts(values, run_pipeline):
    """Store batches as the intake does, restarting after each failure. Return what was stored."""
    quarantine = MessageQuarantine()
    stored_records = []
    for _ in range(MAX_RESTART_COUNT):
        try:
            for first_offset in range(len(stored_records), len(values), BATCH_SIZE):
                offsets = range(first_offset, min(first_offset + BATCH_SIZE, len(values)))
                entries = [(0, LogEntry(offset, offset, 0, values[offset])) for offset in offsets]
                for chunk in quarantine.split_into_chunks(entries):
                    records = [
                        quarantine.create_reject_if_quarantined(0, entry, f"offset {entry.first_offset}")
                        or entry.value
                        for _, entry in chunk.entries
                    ]
                    run_pipeline(records)
                    stored_records += records
            break
        except Exception as error:
            quarantine.narrow_suspects_after_error(error)
    return stored_records


@pytest.mark.parametrize("is_reject_with_bytes_fatal", [False, True])
def test_only_messages_that_make_the_pipeline_raise_become_rejects(is_reject_with_bytes_fatal):
    values = [b"poison" if offset in (70, 131) else b"image" for offset in range(250)]

    def raise_on_poison(records):
        for record in records:
            if record == b"poison" or (is_reject_with_bytes_fatal and getattr(record, "data", None)):
                raise OverflowError("date value out of range")

    stored_records = consume_with_restarts(values, raise_on_poison)

    rejects = [record for record in stored_records if record != b"image"]
    assert len(stored_records) == 250
    assert [reject.source for reject in rejects] == ["offset 70", "offset 131"]
    assert {reject.data for reject in rejects} == {b"" if is_reject_with_bytes_fatal else b"poison"}
    assert "date value out of range" in rejects[0].reason


@pytest.mark.parametrize("error", [OSError("No space left"), MemoryError(), UserError("The table is gone")])
def test_environment_failure_is_never_blamed_on_a_message(error):
    def raise_on_image(records):
        if b"image" in records:
            raise error

    assert consume_with_restarts([b"image"], raise_on_image) == []
