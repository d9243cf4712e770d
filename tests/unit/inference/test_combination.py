from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from taxastream.inference.combination import (
    average_probabilities,
    compute_agreement,
    compute_divergence,
    compute_vote_share,
)

SEEDS = st.integers(0, 999)
MEMBER_COUNTS = st.integers(2, 5)
MEAN_TYPES = st.sampled_from(["geometric", "arithmetic"])


def draw_member_probabilities(seed, member_count):
    """Return (member_count, 20 images, 4 classes)."""
    return np.random.default_rng(seed).dirichlet(np.full(4, 0.5), (member_count, 20))


def test_arithmetic_and_geometric_means_can_predict_different_classes():
    member_probabilities = np.array([[[0.9, 0.1]], [[0.9, 0.1]], [[0.001, 0.999]]])
    geometric_odds = (81 / 999) ** (1 / 3)

    assert average_probabilities(member_probabilities, "arithmetic")[0] == pytest.approx(
        [1.801 / 3, 1.199 / 3]
    )
    assert average_probabilities(member_probabilities, "geometric")[0] == pytest.approx(
        [geometric_odds / (1 + geometric_odds), 1 / (1 + geometric_odds)]
    )
    assert compute_vote_share(member_probabilities, np.array([1])) == pytest.approx([1 / 3])


@given(SEEDS, MEMBER_COUNTS, MEAN_TYPES)
def test_mean_of_identical_members_equals_one_member(seed, member_count, mean):
    single_member = draw_member_probabilities(seed, 1)
    copies = single_member.repeat(member_count, axis=0)
    unequal_weights = list(range(1, member_count + 1))

    np.testing.assert_allclose(average_probabilities(copies, mean), single_member[0], atol=1e-12)
    np.testing.assert_allclose(
        average_probabilities(copies, mean, 1, unequal_weights), single_member[0], atol=1e-12
    )
    np.testing.assert_allclose(compute_divergence(copies), 0, atol=1e-12)


@given(SEEDS, MEMBER_COUNTS)
def test_agreement_is_the_mean_dot_product_over_member_pairs(seed, member_count):
    member_probabilities = draw_member_probabilities(seed, member_count)
    pair_products = [(first * second).sum(axis=1) for first, second in combinations(member_probabilities, 2)]

    np.testing.assert_allclose(
        compute_agreement(member_probabilities), np.mean(pair_products, axis=0), atol=1e-12
    )


@given(SEEDS)
def test_divergence_is_jensen_shannon(seed):
    member_probabilities = draw_member_probabilities(seed, 2)
    expected = jensenshannon(*member_probabilities, base=2, axis=1) ** 2

    np.testing.assert_allclose(compute_divergence(member_probabilities), expected, atol=1e-9)
