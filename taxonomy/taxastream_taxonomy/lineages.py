"""The lineage of each label: its taxon's name at every Linnaean rank."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

RANKS = ("kingdom", "phylum", "class", "order", "family", "genus", "species")

Lineage = tuple[str | None, ...]
"""One name per rank, or None where it is unknown."""
NO_LINEAGE: Lineage = (None,) * len(RANKS)


def normalize_name(name: str) -> str:
    """Return a key for comparing names: `Keratella quadrata` equals `keratella_quadrata`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def truncate_lineage(lineage: Lineage, rank_count: int) -> Lineage:
    """Keep the `rank_count` coarsest ranks, and set the others to None."""
    return lineage[:rank_count] + NO_LINEAGE[rank_count:]


def find_common_lineage(lineages: Sequence[Lineage]) -> Lineage:
    """Return the ranks above the first at which `lineages` differ."""
    for depth, names in enumerate(zip(*lineages, strict=True)):
        if len(set(names)) > 1:
            return truncate_lineage(lineages[0], depth)
    return lineages[0]


def get_finest_name(lineage: Lineage) -> str:
    """Return the name at the finest known rank, or "" if no rank is known."""
    return next(filter(None, reversed(lineage)), "")


@dataclass(frozen=True)
class Taxonomy:
    lineages: Mapping[str, Lineage]
    non_living: frozenset[str] = frozenset()

    def get_lineage(self, label: str) -> Lineage:
        return self.lineages.get(label, NO_LINEAGE)

    def compute_group_ids(self, labels: Sequence[str]) -> np.ndarray:
        """Return (ranks, labels) integers that are equal where two labels share their ancestor at a rank.

        An ancestor is identified by its whole lineage, because names are ambiguous: Iris is a plant and a
        mantis. A label with no name at a rank forms its own group there.
        """
        import numpy as np  # Every command imports RANKS, even for its --help.

        ids_by_group: dict[Lineage | str, int] = {}
        group_ids = np.empty((len(RANKS), len(labels)), dtype=int)
        for depth in range(len(RANKS)):
            for label_index, label in enumerate(labels):
                lineage = self.get_lineage(label)
                group = lineage[: depth + 1] if lineage[depth] else label
                group_ids[depth, label_index] = ids_by_group.setdefault(group, len(ids_by_group))
        return group_ids

    def drop_non_living(self) -> Taxonomy:
        """Return a copy without the non-living labels: a moult resembles its animal, but is not one."""
        return Taxonomy(
            {label: lineage for label, lineage in self.lineages.items() if label not in self.non_living}
        )

    def select_labels(self, labels: Iterable[str]) -> Taxonomy:
        """Return a copy with only the entries of `labels`, spelled as in `labels`."""
        spellings = self._index_spellings()
        lineages = {}
        non_living = set()
        for label in labels:
            spelling = spellings.get(normalize_name(label))
            if spelling is None:
                continue
            lineages[label] = self.lineages[spelling]
            if spelling in self.non_living:
                non_living.add(label)
        return Taxonomy(lineages, frozenset(non_living))

    def find_similar_labels(self, label: str) -> list[str]:
        spellings = self._index_spellings()
        similar_keys = difflib.get_close_matches(normalize_name(label), spellings, cutoff=0.75)
        return [spellings[key] for key in similar_keys]

    def _index_spellings(self) -> dict[str, str]:
        return {normalize_name(label): label for label in self.lineages}
