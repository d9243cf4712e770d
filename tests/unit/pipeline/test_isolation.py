import pytest
from hypothesis import given
from hypothesis import strategies as st

from taxastream.domain.records import ImageRecord
from taxastream.pipeline.identification import identify_record
from taxastream.pipeline.isolation import PROBE_SOURCE, ClassifierDiedError, PoisonInputIsolator
from tests.support.pipeline import classify_as_fox


def classify_with_faults(input_count, should_fail, error_type=ClassifierDiedError):
    """Send inputs with the sources "0", "1"... through an isolator.

    Its classifier raises `error_type` for each batch for whose list of sources `should_fail` is true.
    """

    def classify_or_raise(inputs):
        if should_fail([identified.record.source for identified in inputs]):
            raise error_type
        return classify_as_fox(inputs)

    records = [ImageRecord("lake", str(index), b"%d" % index) for index in range(input_count)]
    return PoisonInputIsolator(classify_or_raise).classify_records(
        [identify_record(record) for record in records]
    )


@given(st.integers(1, 40), st.sets(st.integers(0, 39).map(str), max_size=3))
def test_only_poison_inputs_are_rejected(input_count, poison_sources):
    rows = classify_with_faults(input_count, poison_sources.intersection)

    sources = [str(index) for index in range(input_count)]
    assert rows.rejects["source"].to_pylist() == [source for source in sources if source in poison_sources]
    assert rows.predictions["source"].to_pylist() == [
        source for source in sources if source not in poison_sources
    ]


@pytest.mark.parametrize("input_count", [1, 9])
def test_transient_crash_or_oversized_batch_rejects_no_input(input_count):
    transient_crashes = iter([True])
    rows = classify_with_faults(input_count, lambda sources: next(transient_crashes, len(sources) > 3))
    assert len(rows.predictions) == input_count
    assert len(rows.rejects) == 0


def test_classifier_that_also_crashes_on_the_probe_raises():
    with pytest.raises(ClassifierDiedError):
        classify_with_faults(4, lambda _: True)


def test_memory_error_splits_the_batch():
    rows = classify_with_faults(9, lambda sources: len(sources) > 2, MemoryError)
    assert len(rows.predictions) == 9


def test_memory_error_on_a_single_input_raises_and_rejects_nothing():
    with pytest.raises(MemoryError):
        classify_with_faults(9, lambda sources: sources != [PROBE_SOURCE], MemoryError)
