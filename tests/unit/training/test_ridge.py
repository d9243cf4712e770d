import numpy as np
import pytest
from sklearn.linear_model import Ridge

from taxastream.training.ridge import RidgeRegression


@pytest.mark.parametrize("seed", range(5))
def test_batches_of_any_size_give_the_weighted_ridge_solution(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(3, 2, (60, 8))
    targets = np.eye(4)[rng.integers(4, size=60)]
    weights = rng.uniform(0.1, 2, 60)
    regression = RidgeRegression(feature_count=8, class_count=4)
    for batch in np.split(np.arange(60), np.sort(rng.choice(np.arange(1, 60), 4, replace=False))):
        regression.add_batch(features[batch], targets[batch], weights[batch])

    coefficients, intercepts = regression.solve_coefficients(relative_penalty=0.01, prior=np.zeros((8, 4)))

    total_variance = np.trace(np.cov(features.T, aweights=weights, ddof=0))
    expected = Ridge(alpha=0.01 * total_variance * weights.sum()).fit(features, targets, weights)
    np.testing.assert_allclose(coefficients, expected.coef_.T, atol=1e-9)
    np.testing.assert_allclose(intercepts, expected.intercept_, atol=1e-9)


def test_an_inherited_head_supplies_what_few_images_cannot():
    rng = np.random.default_rng(0)
    true_coefficients = rng.normal(size=(50, 3))
    features = rng.normal(size=(10, 50))
    regression = RidgeRegression(feature_count=50, class_count=3)
    regression.add_batch(features, features @ true_coefficients, np.ones(10))

    inherited, _ = regression.solve_coefficients(1e-3, prior=12 * true_coefficients)
    fresh, _ = regression.solve_coefficients(1e-3, prior=np.zeros((50, 3)))

    np.testing.assert_allclose(inherited, true_coefficients, atol=1e-6)
    assert np.abs(fresh - true_coefficients).mean() > 0.5
