"""Rolls labels up to their ancestors, at a fixed rank or until the probability reaches a threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taxastream_taxonomy.lineages import RANKS, Lineage, Taxonomy


class Taxon(NamedTuple):
    name: str
    rank: str | None
    ancestors: Lineage = ()
    """Distinguishes two taxa of one name."""
    is_label: bool = False


# The rank distinguishes it from a class that a user has named "unknown".
UNKNOWN_TAXON = Taxon("unknown", "root")


def roll_up_label(taxonomy: Taxonomy, label: str, rank: str) -> Taxon:
    """Return the label's ancestor at `rank`, or at the nearest coarser rank that is known.

    A label without a lineage keeps its name. So does a non-living one: a moult is not an animal.
    """
    if label not in taxonomy.non_living:
        lineage = taxonomy.get_lineage(label)
        for depth in range(RANKS.index(rank), -1, -1):
            if name := lineage[depth]:
                return Taxon(name, RANKS[depth], lineage[:depth])
    return Taxon(label, None, is_label=True)


class AncestorSelector:
    """Selects the finest ancestor of each predicted class whose summed probability reaches a threshold.

    Level 0 is the label itself, and levels 1 to 7 are the ranks from species up to kingdom.
    """

    def __init__(self, taxonomy: Taxonomy, labels: Sequence[str]) -> None:
        rank_group_ids = taxonomy.drop_non_living().compute_group_ids(labels)
        self._group_ids = np.vstack([np.arange(len(labels)), rank_group_ids[::-1]])
        finest_ranks = [roll_up_label(taxonomy, label, RANKS[-1]).rank for label in labels]
        self._taxa_by_level = [
            [Taxon(label, rank, is_label=True) for label, rank in zip(labels, finest_ranks, strict=True)]
        ]
        for rank in reversed(RANKS):
            self._taxa_by_level.append([roll_up_label(taxonomy, label, rank) for label in labels])

    def compute_ancestor_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Turn (images, classes) into (images, levels): the probability of the top class's ancestors."""
        top_classes = probabilities.argmax(axis=1)
        level_probabilities = []
        for group_ids in self._group_ids:
            shares_ancestor = group_ids[top_classes, None] == group_ids
            level_probabilities.append((probabilities * shares_ancestor).sum(axis=1))
        return np.stack(level_probabilities, axis=1)

    def compute_ancestor_hits(self, predicted_classes: np.ndarray, true_classes: np.ndarray) -> np.ndarray:
        """Return (images, levels): whether the predicted class's ancestor contains the true class."""
        return (self._group_ids[:, predicted_classes] == self._group_ids[:, true_classes]).T

    def select_taxa(self, probabilities: np.ndarray, threshold: float) -> list[Taxon]:
        """Return one taxon per row of (images, classes), or `UNKNOWN_TAXON` if no level is confident."""
        levels = find_first_confident_level(self.compute_ancestor_probabilities(probabilities), threshold)
        top_classes = probabilities.argmax(axis=1)
        return [
            UNKNOWN_TAXON if level < 0 else self._taxa_by_level[level][top_class]
            for level, top_class in zip(levels, top_classes, strict=True)
        ]


def find_first_confident_level(ancestor_probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Turn (images, levels) into (images,): the first level that reaches `threshold`, or -1."""
    is_confident = ancestor_probabilities >= threshold
    return np.where(is_confident.any(axis=1), is_confident.argmax(axis=1), -1)
