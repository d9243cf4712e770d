"""Contextual label smoothing: part of each training target goes to taxonomically related classes."""

from collections.abc import Sequence

import numpy as np

from taxastream_taxonomy.lineages import RANKS, Taxonomy

_GENUS_DEPTH = RANKS.index("genus")
_FAMILY_DEPTH = RANKS.index("family")
_PHYLUM_DEPTH = RANKS.index("phylum")


class ContextualSmoother:
    """Builds targets per batch, so that memory is linear and not quadratic in the number of classes.

    Half of `smoothing_share` goes to the other classes of the genus, and half to the rest of the family.
    An empty group's half goes to the other group. If both are empty, the nearest rank below kingdom that
    has a related class takes it all. With no related class the target is one-hot.
    """

    def __init__(self, taxonomy: Taxonomy, labels: Sequence[str], smoothing_share: float = 0.2) -> None:
        self._smoothing_share = smoothing_share
        self._group_ids = taxonomy.compute_group_ids(labels)

    def build_targets(self, class_indices: np.ndarray) -> np.ndarray:
        """Turn (images,) class indices into (images, classes) targets that sum to 1."""
        one_hot = class_indices[:, None] == np.arange(self._group_ids.shape[1])

        def find_related_classes(rank_depth: int) -> np.ndarray:
            group_ids = self._group_ids[rank_depth]
            return (group_ids[class_indices, None] == group_ids) & ~one_hot

        is_close = find_related_classes(_GENUS_DEPTH)
        is_distant = find_related_classes(_FAMILY_DEPTH) & ~is_close
        for depth in range(_FAMILY_DEPTH - 1, _PHYLUM_DEPTH - 1, -1):
            has_no_relatives = ~(is_close | is_distant).any(axis=1)
            is_distant[has_no_relatives] = find_related_classes(depth)[has_no_relatives]

        relative_weights = _normalize_rows(_normalize_rows(is_close) + _normalize_rows(is_distant))
        relative_targets = relative_weights * self._smoothing_share
        true_class_targets = 1 - relative_targets.sum(axis=1, keepdims=True)
        return (relative_targets + one_hot * true_class_targets).astype(np.float32)


def _normalize_rows(weights: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1, and leave a row of zeros unchanged."""
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)
