"""The estimator's intervals cover the truth in simulated audits, and its forecasts are calibrated."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from taxastream.analytics.allocation import BAND_COUNT, compute_inclusion_probabilities, draw_sample_sizes
from taxastream.analytics.error_model import AuditAnswers, Strata
from taxastream.analytics.estimator import estimate_totals, forecast_required_answers

TRUE_SHARES = np.array([0.5, 0.25, 0.12, 0.06, 0.04, 0.02, 0.007, 0.003])
LABEL_COUNT = len(TRUE_SHARES)
ONE_TAXON_PER_LABEL = np.eye(LABEL_COUNT)


@dataclass(frozen=True)
class Population:
    """Images with known true labels, sorted by stratum. Each array is (images,)."""

    true_labels: np.ndarray
    weights: np.ndarray
    stratum_indices: np.ndarray
    strata: Strata

    def compute_true_totals(self, label_values=ONE_TAXON_PER_LABEL):
        return self.weights @ label_values[self.true_labels]

    def compute_plain_totals(self):
        return np.bincount(self.strata.predicted_labels, self.strata.total_weights, LABEL_COUNT)

    def select_answers(self, image_indices, probabilities):
        columns = (self.stratum_indices, self.true_labels, self.weights, probabilities)
        return AuditAnswers(*(column[image_indices] for column in columns))

    def draw_answers(self, answer_count, rng):
        if not answer_count:
            return self.select_answers(np.array([], int), self.weights)
        sizes = self.strata.image_counts
        probabilities = compute_inclusion_probabilities(
            sizes, self.strata.bands, np.zeros_like(sizes), answer_count
        )
        sample_sizes = draw_sample_sizes(probabilities, sizes, rng)
        first_indices = np.cumsum(sizes) - sizes
        image_indices = [
            first_index + rng.choice(size, sample_size, replace=False)
            for first_index, size, sample_size in zip(first_indices, sizes, sample_sizes, strict=True)
        ]
        return self.select_answers(np.concatenate(image_indices), probabilities[self.stratum_indices])


@cache
def simulate_population(error_rate, image_count=10_000, *, is_weighted=False):
    """Return a population in which half of the errors go to the next label. The last is never predicted."""
    rng = np.random.default_rng(0)
    true_labels = rng.choice(LABEL_COUNT, image_count, p=TRUE_SHARES)
    is_next_label = rng.random(image_count) < 0.5
    wrong_labels = np.where(is_next_label, true_labels + 1, rng.integers(LABEL_COUNT, size=image_count))
    is_error = rng.random(image_count) < error_rate
    predicted_labels = np.where(is_error, wrong_labels, true_labels) % (LABEL_COUNT - 1)
    bands = np.where(
        predicted_labels == true_labels,
        rng.choice(BAND_COUNT, image_count, p=[0.03, 0.1, 0.87]),
        rng.choice(BAND_COUNT, image_count),
    )
    weights = rng.choice([1.0, 8.0], image_count, p=[0.7, 0.3]) if is_weighted else np.ones(image_count)
    keys, stratum_indices, sizes = np.unique(
        predicted_labels * BAND_COUNT + bands, return_inverse=True, return_counts=True
    )
    strata = Strata(keys // BAND_COUNT, keys % BAND_COUNT, sizes, np.bincount(stratum_indices, weights))
    order = np.argsort(stratum_indices, kind="stable")
    return Population(true_labels[order], weights[order], stratum_indices[order], strata)


def estimate_repeated_audits(population, answer_count, audit_count, label_values=ONE_TAXON_PER_LABEL):
    """Return (3, audits, taxa): the estimates, and their lower and upper bounds."""
    rng = np.random.default_rng(1)
    intervals = [
        estimate_totals(population.strata, population.draw_answers(answer_count, rng), label_values)
        for _ in range(audit_count)
    ]
    return np.stack(intervals, axis=1)


def compute_worst_coverage(true_totals, low, high):
    return ((low <= true_totals) & (true_totals <= high)).mean(axis=0).min()


@pytest.mark.parametrize("error_rate", [0.03, 0.25])
@pytest.mark.parametrize("answer_count", [5, 40, 500])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_interval_covers_every_taxon(error_rate, answer_count, is_weighted):
    population = simulate_population(error_rate, is_weighted=is_weighted)

    estimates, low, high = estimate_repeated_audits(population, answer_count, audit_count=150)

    assert compute_worst_coverage(population.compute_true_totals(), low, high) >= 0.93
    assert ((low >= 0) & (low <= estimates) & (estimates <= high)).all()


def test_interval_covers_roll_ups_and_cells_per_image():
    label_values = np.array(
        [[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 40, 0, 0, 0, 300], [2, 1, 1, 9, 1, 3, 1, 1]]
    ).T
    population = simulate_population(0.1)

    _, low, high = estimate_repeated_audits(population, 300, audit_count=200, label_values=label_values)

    assert compute_worst_coverage(population.compute_true_totals(label_values), low, high) >= 0.93


@pytest.mark.parametrize("is_weighted", [False, True])
def test_estimate_is_unbiased_where_the_plain_count_is_not(is_weighted):
    population = simulate_population(0.2, is_weighted=is_weighted)
    true_totals = population.compute_true_totals()

    estimates, _, _ = estimate_repeated_audits(population, 500, audit_count=300)

    tolerances = 4 * estimates.std(axis=0) / np.sqrt(len(estimates))
    assert (np.abs(estimates.mean(axis=0) - true_totals) < tolerances).all()
    assert np.abs(population.compute_plain_totals() - true_totals)[0] > 10 * tolerances[0]


def test_probabilities_may_differ_inside_a_stratum():
    population = simulate_population(0.2)
    true_totals = population.compute_true_totals()
    rng = np.random.default_rng(2)
    # The periods with more of the commonest taxon were audited less.
    is_audited_less = rng.random(10_000) < np.where(population.true_labels == 0, 0.8, 0.3)
    probabilities = np.where(is_audited_less, 0.02, 0.2)
    audits = [
        population.select_answers(rng.random(10_000) < probabilities, probabilities) for _ in range(200)
    ]

    intervals = [estimate_totals(population.strata, answers, ONE_TAXON_PER_LABEL) for answers in audits]

    estimates, low, high = np.stack(intervals, axis=1)
    assert compute_worst_coverage(true_totals, low, high) >= 0.93
    assert estimates.mean(axis=0)[:3] == pytest.approx(true_totals[:3], rel=0.02)


def test_good_classifier_gives_narrower_intervals_than_random_labels():
    _, low, high = estimate_repeated_audits(simulate_population(0.02), 500, audit_count=30)

    random_label_widths = 2 * 1.96 * 10_000 * np.sqrt(TRUE_SHARES * (1 - TRUE_SHARES) / 500)
    assert np.median((high - low) / random_label_widths) < 0.5


@pytest.mark.parametrize("probability", [1.0, 0.6])
def test_census_gives_the_true_totals(probability):
    population = simulate_population(0.2, image_count=300, is_weighted=True)
    answers = population.select_answers(np.arange(300), np.full(300, probability))

    for bound in estimate_totals(population.strata, answers, ONE_TAXON_PER_LABEL):
        assert bound == pytest.approx(population.compute_true_totals())


def test_bounds_never_contradict_the_answers():
    population = simulate_population(0.4, image_count=60)
    rng = np.random.default_rng(3)
    for answer_count in range(1, 60):
        answers = population.draw_answers(answer_count, rng)
        answered_totals = np.bincount(answers.true_labels, minlength=LABEL_COUNT)

        _, low, high = estimate_totals(population.strata, answers, ONE_TAXON_PER_LABEL)

        assert (low >= answered_totals).all()
        assert (high <= answered_totals + 60 - answer_count).all()


def test_plain_count_gets_a_wide_interval_without_answers():
    population = simulate_population(0.25)

    estimates, low, high = estimate_totals(
        population.strata, population.draw_answers(0, None), ONE_TAXON_PER_LABEL
    )

    assert estimates == pytest.approx(population.compute_plain_totals())
    assert (high - low > 5_000).all()


def test_answers_in_one_stratum_do_not_narrow_a_large_stratum_without_any():
    strata = Strata(np.array([0, 1]), np.array([2, 2]), np.array([600, 9000]), np.array([600.0, 9000.0]))
    answers = AuditAnswers(np.zeros(500, int), np.zeros(500, int), np.ones(500), np.full(500, 5 / 6))

    assert estimate_totals(strata, answers, np.eye(2)).low[1] < 4500


def test_total_that_no_error_can_change_is_exact():
    population = simulate_population(0.25)
    label_values = np.column_stack([np.ones(LABEL_COUNT), np.zeros(LABEL_COUNT)])
    answers = population.draw_answers(40, np.random.default_rng(4))

    for bound in estimate_totals(population.strata, answers, label_values):
        assert bound == pytest.approx([10_000, 0])


def test_cell_without_images_counts_nothing():
    empty_columns = [np.array([])] * 4
    strata = Strata(*empty_columns)
    answers = AuditAnswers(*empty_columns)

    assert not np.any(estimate_totals(strata, answers, ONE_TAXON_PER_LABEL))
    assert np.isnan(forecast_required_answers(strata, answers, ONE_TAXON_PER_LABEL, 0.1)).all()


@pytest.mark.parametrize(
    ("error_rate", "first_answer_count", "taxon_index", "target_half_width", "tolerance_factor"),
    [
        (0.03, 1500, 2, 0.02, 1.25),
        (0.2, 300, 1, 0.04, 1.25),
        (0.2, 300, 4, 0.15, 1.25),
        (0.2, 2000, 5, 0.05, 1.25),
        # The first answers hold hardly any of the taxon's errors, so the forecast relies on its prior.
        (0.03, 0, 1, 0.05, 2),
        (0.03, 200, 2, 0.05, 2),
        (0.2, 300, 5, 0.05, 2),
    ],
)
def test_forecast_audit_size_gives_about_the_target_precision(
    error_rate, first_answer_count, taxon_index, target_half_width, tolerance_factor
):
    population = simulate_population(error_rate)
    # The other taxa would only keep the forecast searching after this one's target is met.
    label_values = ONE_TAXON_PER_LABEL[:, [taxon_index]]
    rng = np.random.default_rng(5)
    half_widths = []
    for _ in range(40):
        first_answers = population.draw_answers(first_answer_count, rng)
        [further_count] = forecast_required_answers(
            population.strata, first_answers, label_values, target_half_width
        )
        all_answers = population.draw_answers(first_answer_count + int(further_count), rng)
        [estimate], [low], [high] = estimate_totals(population.strata, all_answers, label_values)
        half_widths.append((high - low) / 2 / estimate)

    assert (
        target_half_width / tolerance_factor < np.median(half_widths) < target_half_width * tolerance_factor
    )


def test_joint_forecast_equals_the_forecast_of_each_taxon_alone():
    population = simulate_population(0.2)
    answers = population.draw_answers(300, np.random.default_rng(5))

    joint_counts = forecast_required_answers(population.strata, answers, ONE_TAXON_PER_LABEL, 0.05)
    separate_counts = [
        forecast_required_answers(population.strata, answers, ONE_TAXON_PER_LABEL[:, [index]], 0.05)[0]
        for index in range(LABEL_COUNT)
    ]

    assert joint_counts == pytest.approx(separate_counts, nan_ok=True)


def test_forecast_ranges_from_zero_to_all_unaudited_images():
    population = simulate_population(0.1)
    strata = population.strata
    answers = population.draw_answers(500, np.random.default_rng(6))
    no_answers = population.draw_answers(0, None)

    assert forecast_required_answers(strata, answers, ONE_TAXON_PER_LABEL, 0.5)[0] == 0
    assert forecast_required_answers(strata, answers, ONE_TAXON_PER_LABEL, 1e-9)[0] == 9500
    assert np.isnan(forecast_required_answers(strata, no_answers, ONE_TAXON_PER_LABEL, 0.1)[-1])


@pytest.mark.parametrize("sample_size", [1, 7, 500, 3000, 10**6])
def test_every_image_can_be_drawn_and_the_sample_size_is_exact(sample_size):
    rng = np.random.default_rng(7)
    sizes = rng.lognormal(1, 2, 200).astype(int)
    bands = rng.choice(BAND_COUNT, 200)
    cell_ids = rng.choice(9, 200) * 5
    expected_size = min(sample_size, sizes.sum())

    probabilities = compute_inclusion_probabilities(sizes, bands, cell_ids, sample_size)
    draws = np.array([draw_sample_sizes(probabilities, sizes, rng) for _ in range(1000)])

    assert ((probabilities > 0) & (probabilities <= 1)).all()
    assert probabilities @ sizes == pytest.approx(expected_size)
    assert set(draws.sum(axis=1)) == {expected_size}
    assert (draws <= sizes).all()
    assert draws.mean(axis=0) == pytest.approx(probabilities * sizes, abs=0.07)


def test_uncertain_images_and_small_cells_are_more_likely_to_be_drawn():
    sizes, bands, cell_ids = np.array([[1000, 1000, 100, 100], [0, 2, 0, 2], [0, 0, 1, 1]])

    uncertain, confident, _, confident_in_small_cell = compute_inclusion_probabilities(
        sizes, bands, cell_ids, 100
    )

    assert uncertain > confident < confident_in_small_cell
