"""A classifier on image vectors that is fitted in a second, for choosing and for pseudo-labelling images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Fitting takes cubic time in the number of labelled vectors.
MAX_LABELLED_COUNT = 3000
# For unit vectors, the kernel is exp(cosine - 1).
_KERNEL_GAMMA = 0.5
_RIDGE_PENALTY = 0.03
_CHUNK_SIZE = 2000


@dataclass(frozen=True)
class KernelPredictions:
    labels: list[str]
    margins: np.ndarray
    """(images,) the best class's score less the runner-up's: about 1 if certain, and 0 if undecided."""


def select_balanced_indexes(labels: Sequence[str], max_count: int) -> list[int]:
    """Return up to `max_count` indexes into `labels`, taken at random from each label in turn."""
    seen_counts: Counter[str] = Counter()
    ranks = {}
    for index in np.random.default_rng(0).permutation(len(labels)).tolist():
        ranks[index] = seen_counts[labels[index]]
        seen_counts[labels[index]] += 1
    return sorted(ranks, key=ranks.__getitem__)[:max_count]


def predict_labels(
    labelled_matrix: np.ndarray, labels: Sequence[str], query_matrix: np.ndarray
) -> KernelPredictions:
    """Fit a kernel ridge regression to one-hot `labels`, and apply it. Both matrices have unit rows."""
    from sklearn.kernel_ridge import KernelRidge

    class_names, classes = np.unique(labels, return_inverse=True)
    # The last column stays zero. It is the runner-up where there is one class, or no other scores above 0.
    targets = np.eye(len(class_names) + 1)[classes]
    regression = KernelRidge(alpha=_RIDGE_PENALTY, kernel="rbf", gamma=_KERNEL_GAMMA)
    regression.fit(labelled_matrix.astype(np.float64), targets)
    chunks = np.split(query_matrix, range(_CHUNK_SIZE, len(query_matrix), _CHUNK_SIZE))
    scores = np.concatenate([regression.predict(chunk) for chunk in chunks])
    runner_up_scores, best_scores = np.sort(scores, axis=1)[:, -2:].T
    predicted_labels = class_names[scores[:, :-1].argmax(axis=1)].tolist()
    return KernelPredictions(predicted_labels, best_scores - runner_up_scores)
