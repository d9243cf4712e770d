import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taxastream_taxonomy.lineages import Taxonomy
from taxastream_taxonomy.rollup import UNKNOWN_TAXON, AncestorSelector, roll_up_label
from taxastream_taxonomy.smoothing import ContextualSmoother

CRUSTACEAN = ("Animalia", "Arthropoda", "Branchiopoda", "Anomopoda")
TAXONOMY = Taxonomy(
    {
        "magna": (*CRUSTACEAN, "Daphniidae", "Daphnia", "Daphnia magna"),
        "pulex": (*CRUSTACEAN, "Daphniidae", "Daphnia", "Daphnia pulex"),
        "cerio": (*CRUSTACEAN, "Daphniidae", "Ceriodaphnia", None),
        "bosmina": (*CRUSTACEAN, "Bosminidae", "Bosmina", None),
        "mantis": ("Animalia", "Arthropoda", "Insecta", "Mantodea", "Eremiaphilidae", "Iris", None),
        "iris": ("Plantae", "Tracheophyta", "Liliopsida", "Asparagales", "Iridaceae", "Iris", None),
        "fish": ("Animalia", "Chordata", None, None, None, None, None),
    }
)
LABELS = [*TAXONOMY.lineages, "dirt"]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("magna", {"magna": 0.8, "pulex": 0.1, "cerio": 0.1}),
        ("cerio", {"cerio": 0.8, "magna": 0.1, "pulex": 0.1}),
        ("bosmina", {"bosmina": 0.8, "magna": 0.2 / 3, "pulex": 0.2 / 3, "cerio": 0.2 / 3}),
        ("iris", {"iris": 1}),
        ("fish", {"fish": 1}),
        ("dirt", {"dirt": 1}),
    ],
)
def test_the_smoothed_share_goes_to_the_nearest_relatives_below_kingdom(label, expected):
    target = ContextualSmoother(TAXONOMY, LABELS).build_targets(np.array([LABELS.index(label)]))[0]
    assert {name: share for name, share in zip(LABELS, target, strict=True) if share} == pytest.approx(
        expected
    )


@given(st.lists(st.tuples(*[st.sampled_from([None, "A", "B"])] * 7), min_size=2, max_size=12))
def test_targets_sum_to_one_and_favour_the_truth_in_any_tree(lineages):
    taxonomy = Taxonomy({str(number): lineage for number, lineage in enumerate(lineages)})
    targets = ContextualSmoother(taxonomy, list(taxonomy.lineages)).build_targets(np.arange(len(lineages)))
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    assert targets.diagonal().min() > 0.799


def test_thousands_of_classes_need_no_square_matrix():
    taxonomy = Taxonomy(
        {str(index): tuple(str(index // 3**depth) for depth in range(6, -1, -1)) for index in range(8142)}
    )
    tracemalloc.start()
    ContextualSmoother(taxonomy, list(taxonomy.lineages)).build_targets(np.arange(32))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8142**2 / 3


def test_coarse_and_non_living_labels_are_shown_as_they_are():
    taxonomy = Taxonomy({**TAXONOMY.lineages, "moult": TAXONOMY.get_lineage("magna")}, frozenset({"moult"}))
    taxa = [roll_up_label(taxonomy, label, "order")[:2] for label in ("magna", "fish", "dirt", "moult")]
    assert taxa == [("Anomopoda", "order"), ("Chordata", "phylum"), ("dirt", None), ("moult", None)]


def test_two_genera_of_one_name_stay_apart():
    assert roll_up_label(TAXONOMY, "iris", "genus") != roll_up_label(TAXONOMY, "mantis", "genus")


def test_an_uncertain_prediction_rolls_up_to_the_common_ancestor():
    def split_probability(first_label, second_label):
        return [0.6 * (label == first_label) + 0.4 * (label == second_label) for label in LABELS]

    probabilities = np.array(
        [split_probability("magna", other) for other in ("magna", "pulex", "bosmina", "fish", "dirt")]
    )
    taxa = AncestorSelector(TAXONOMY, LABELS).select_taxa(probabilities, threshold=0.9)
    assert [taxon[:2] for taxon in taxa] == [
        ("magna", "species"),
        ("Daphnia", "genus"),
        ("Anomopoda", "order"),
        ("Animalia", "kingdom"),
        UNKNOWN_TAXON[:2],
    ]
