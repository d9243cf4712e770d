"""The pipeline resumes from its committed offset, and stores each input once."""

import pytest

from taxastream.domain.records import ImageRecord
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.runner import run_pipeline
from taxastream.sources.base import InMemorySource
from tests.support.pipeline import classify_as_fox
from tests.support.tables import open_writer, read_column

RECORDS = [ImageRecord("ridge", f"{index}.jpg", bytes([index])) for index in range(6)]


def run_from_committed_offset(workspace_root, classify):
    writer = open_writer(workspace_root)
    source = InMemorySource(RECORDS, batch_size=2, start_offset=writer.get_next_offset("memory") or 0)
    metrics = PipelineMetrics()
    run_pipeline(source.read_batches(), classify, writer, metrics)
    return metrics


@pytest.mark.parametrize("failing_index", [0, 3, 5])
def test_a_failed_batch_holds_back_the_offset_and_is_stored_after_a_restart(tmp_path, failing_index):
    def classify_or_fail(inputs):
        if any(identified.record is RECORDS[failing_index] for identified in inputs):
            raise RuntimeError("The worker failed.")
        return classify_as_fox(inputs)

    with pytest.raises(RuntimeError, match="The worker failed"):
        run_from_committed_offset(tmp_path, classify_or_fail)
    committed_count = failing_index // 2 * 2
    assert (open_writer(tmp_path).get_next_offset("memory") or 0) == committed_count

    metrics = run_from_committed_offset(tmp_path, classify_as_fox)

    assert (metrics.classified_count, metrics.already_stored_count) == (len(RECORDS) - committed_count, 0)
    assert read_column(open_writer(tmp_path), "source") == [record.source for record in RECORDS]
