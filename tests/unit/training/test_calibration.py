from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from taxastream.inference.cascade import compute_early_exit_mask
from taxastream.inference.combination import average_with_calibration, compute_member_probabilities
from taxastream.inference.ensemble import PredictionBatch
from taxastream.inference.novelty import UNKNOWN_NOVELTY_THRESHOLD, compute_novelty
from taxastream.models.metrics import compute_calibration_error
from taxastream.training.calibration import fit_calibration, fit_exit_gate
from taxastream_taxonomy.lineages import Taxonomy
from taxastream_taxonomy.rollup import UNKNOWN_TAXON, AncestorSelector

CLASS_SIZES = np.array([900, 600, 400, 30, 10])
FIRST_RARE_CLASS = 3
FLAT_SELECTOR = AncestorSelector(Taxonomy({}), list("abcde"))


def simulate_tiers(seed, image_count):
    """Return a first tier's probabilities, and the classes of a full ensemble that has more evidence."""
    rng = np.random.default_rng(seed)
    class_shares = CLASS_SIZES / CLASS_SIZES.sum()
    one_hot_classes = np.eye(5)[rng.choice(5, image_count, p=class_shares)]
    first_tier_evidence, further_evidence = (
        signal * (signal * one_hot_classes + rng.normal(size=(image_count, 5))) for signal in (3.3, 1.5)
    )
    first_tier_logits = first_tier_evidence + np.log(class_shares)
    return softmax(first_tier_logits, axis=1), (first_tier_logits + further_evidence).argmax(axis=1)


def build_unanimous_predictions(probabilities):
    """Return predictions on which all members agree, and which have no novelty."""
    ones = np.ones(len(probabilities))
    return PredictionBatch(
        probabilities,
        member_classes=ones,
        agreement=ones,
        vote_share=ones,
        divergence=ones,
        novelty=0 * ones,
        taxa=ones,
    )


def calibrate_member_and_noisy_copy(image_count, *, should_fit_weights):
    rng = np.random.default_rng(0)
    true_classes = rng.integers(5, size=image_count)
    logits = 2.5 * np.eye(5)[true_classes] + rng.normal(size=(image_count, 5))
    member_logits = np.stack([logits, logits + 1.5 * rng.normal(size=(image_count, 5))])
    return fit_calibration(
        member_logits,
        np.zeros(image_count),
        true_classes,
        FLAT_SELECTOR,
        should_fit_weights=should_fit_weights,
    )


def test_a_fitted_gate_keeps_the_labels_of_new_images_and_lets_most_exit_early():
    kept_shares = []
    rare_kept_shares = []
    early_exit_shares = []
    for seed in range(10):
        gate = fit_exit_gate(*simulate_tiers(seed, 1000), CLASS_SIZES)
        probabilities, full_classes = simulate_tiers(seed + 100, 20_000)
        is_early_exit = compute_early_exit_mask(gate, build_unanimous_predictions(probabilities))
        is_same_class = probabilities.argmax(axis=1) == full_classes
        is_label_kept = ~is_early_exit | is_same_class
        kept_shares.append(is_label_kept.mean())
        rare_kept_shares.append(is_label_kept[full_classes >= FIRST_RARE_CLASS].mean())
        early_exit_shares.append(is_early_exit.mean())
        assert is_same_class.mean() < 0.99
    assert np.mean(kept_shares) > 0.998
    assert np.mean(rare_kept_shares) > 0.99
    assert np.mean(early_exit_shares) > 0.8


@given(st.integers(0, 999), st.integers(1, 3000))
def test_the_gate_changes_few_validation_labels_and_no_rare_one(seed, image_count):
    probabilities, full_classes = simulate_tiers(seed, image_count)
    full_classes[np.random.default_rng(seed).integers(image_count)] = 4

    gate = fit_exit_gate(probabilities, full_classes, CLASS_SIZES)

    is_early_exit = compute_early_exit_mask(gate, build_unanimous_predictions(probabilities))
    is_changed = is_early_exit & (probabilities.argmax(axis=1) != full_classes)
    assert is_changed.mean() <= 0.002
    assert not is_changed[full_classes >= FIRST_RARE_CLASS].any()


def test_a_split_vote_or_high_novelty_prevents_an_early_exit():
    gate = fit_exit_gate(*simulate_tiers(0, 1000), CLASS_SIZES)
    predictions = replace(
        build_unanimous_predictions(np.eye(5)[:3]),
        vote_share=np.array([1, 0.5, 1]),
        novelty=np.array([0, 0, 0.98]),
    )

    assert compute_early_exit_mask(gate, predictions).tolist() == [True, False, False]


def test_overconfident_members_become_calibrated_and_roll_up_taxa_meet_the_error_rate():
    rng = np.random.default_rng(0)
    true_classes = rng.integers(5, size=12_000)
    shared_logits = 2.2 * np.eye(5)[true_classes] + rng.normal(size=(12_000, 5))
    member_logits = 9 * (shared_logits + 0.4 * rng.normal(size=(3, 12_000, 5)))

    calibration = fit_calibration(
        member_logits[:, :4000], rng.random(4000), true_classes[:4000], FLAT_SELECTOR
    )

    test_logits = member_logits[:, 4000:]
    member_probabilities = compute_member_probabilities(test_logits, calibration.member_temperatures)
    probabilities = average_with_calibration(member_probabilities, calibration, "geometric")
    is_correct = probabilities.argmax(axis=1) == true_classes[4000:]
    uncalibrated_confidences = softmax(test_logits.mean(axis=0), axis=1).max(axis=1)
    assert compute_calibration_error(uncalibrated_confidences, is_correct) > 0.1
    assert compute_calibration_error(probabilities.max(axis=1), is_correct) < 0.02
    for error_rate in (0.01, 0.05):
        threshold = calibration.means["geometric"].find_roll_up_threshold(error_rate)
        has_taxon = np.array(
            [taxon is not UNKNOWN_TAXON for taxon in FLAT_SELECTOR.select_taxa(probabilities, threshold)]
        )
        assert error_rate / 3 < 1 - is_correct[has_taxon].mean() < error_rate * 1.15


@pytest.mark.parametrize("mean", ["geometric", "arithmetic"])
def test_a_redundant_member_loses_its_weight_as_the_validation_set_grows(mean):
    assert calibrate_member_and_noisy_copy(2000, should_fit_weights=True).means[mean].weights[1] < 0.1
    assert calibrate_member_and_noisy_copy(10, should_fit_weights=True).means[mean].weights[1] > 0.2
    assert calibrate_member_and_noisy_copy(2000, should_fit_weights=False).means[mean].weights == [0.5, 0.5]


def test_a_small_error_free_validation_set_does_not_fit_total_certainty():
    true_classes = np.arange(20) % 2
    member_logits = np.stack([4 * np.eye(2)[true_classes]] * 2)

    calibration = fit_calibration(
        member_logits, np.zeros(20), true_classes, AncestorSelector(Taxonomy({}), ["a", "b"])
    )

    member_probabilities = compute_member_probabilities(member_logits, calibration.member_temperatures)
    assert member_probabilities.max() == pytest.approx(21 / 22, abs=0.005)


@pytest.mark.parametrize("image_count", [1, 3, 9])
@pytest.mark.parametrize("is_correct", [True, False])
def test_a_few_images_of_one_class_give_a_moderate_confidence_and_no_novelty(image_count, is_correct):
    member_logits = np.tile(4 * np.eye(5)[0], (2, image_count, 1))
    true_classes = np.full(image_count, 0 if is_correct else 1)

    calibration = fit_calibration(member_logits, np.arange(image_count), true_classes, FLAT_SELECTOR)

    member_probabilities = compute_member_probabilities(member_logits, calibration.member_temperatures)
    confidence = average_with_calibration(member_probabilities, calibration, "geometric").max()
    assert (0.5 < confidence < 0.93) if is_correct else (0.2 < confidence < 0.4)
    assert not calibration.has_novelty


def test_twelve_images_call_about_one_percent_of_ordinary_images_unknown():
    rng = np.random.default_rng(0)
    member_logits = np.tile(4 * np.eye(5)[0], (1, 12, 1))
    unknown_shares = []
    for _ in range(20):
        calibration = fit_calibration(member_logits, rng.normal(size=12), np.zeros(12, int), FLAT_SELECTOR)
        probabilities = compute_member_probabilities(member_logits[:, :1], calibration.member_temperatures)
        ordinary_novelty = compute_novelty(rng.normal(size=2000), probabilities, calibration)
        unknown_shares.append(np.mean(ordinary_novelty > UNKNOWN_NOVELTY_THRESHOLD))
        assert compute_novelty(np.array([8.0]), probabilities, calibration) > UNKNOWN_NOVELTY_THRESHOLD

    # The highest of 12 scores would be exceeded by 1 in 13.
    assert np.mean(unknown_shares) < 0.025
