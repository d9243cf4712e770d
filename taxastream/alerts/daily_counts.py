"""Reads a session's counts by day into arrays: deployments x days x classes are millions of rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from taxastream.alerts.state import DailyReading, TaxonAmount
from taxastream.analytics.session import AnalysisSession


@dataclass(frozen=True)
class DailyCounts:
    """One deployment, local day and depth layer. The arrays have an entry per taxon with a known count."""

    deployment: str
    day: date
    layer: str
    effort: float | None
    model_versions: str | None
    unit: str | None
    is_incomplete: bool
    is_out_of_domain: bool
    has_unclassified: bool
    taxon_ids: np.ndarray
    counts: np.ndarray
    """Images, or a camera trap's independent events."""
    abundances: np.ndarray
    """NaN without a known effort or conversion factor."""

    def list_countable_taxa(self, bloom_names: Mapping[int, str]) -> set[str]:
        """Return the values of `bloom_names` that have a count on this day, zero included."""
        return {bloom_names[taxon_id] for taxon_id in self.taxon_ids.tolist() if taxon_id in bloom_names}

    def build_reading(self, bloom_names: Mapping[int, str], taxon_set_key: str) -> DailyReading:
        """Return the amounts that are above zero, summed by the values of `bloom_names`."""
        indexes_by_name = defaultdict(list)
        for index in np.flatnonzero((self.counts > 0) | (self.abundances > 0)).tolist():
            taxon_id = int(self.taxon_ids[index])
            if taxon_id in bloom_names:
                indexes_by_name[bloom_names[taxon_id]].append(index)
        return DailyReading(
            day=self.day,
            layer=self.layer,
            effort=self.effort,
            model_versions=self.model_versions,
            total_count=int(self.counts.sum()),
            taxon_amounts={name: self._sum_entries(indexes) for name, indexes in indexes_by_name.items()},
            taxon_set_key=taxon_set_key,
            is_incomplete=self.is_incomplete,
            is_out_of_domain=self.is_out_of_domain,
            has_unclassified=self.has_unclassified,
        )

    def sum_taxa(self, taxon_ids: Sequence[int]) -> TaxonAmount | None:
        """Return the total over `taxon_ids`, or None if none of them has a known count."""
        is_included = np.isin(self.taxon_ids, taxon_ids)
        return self._sum_entries(is_included) if is_included.any() else None

    def find_taxa_without_factor(self, taxon_ids: Sequence[int]) -> list[int]:
        """Return those of `taxon_ids` whose missing abundance makes their total incomplete or unknown."""
        is_included = np.isin(self.taxon_ids, taxon_ids)
        has_abundance = ~np.isnan(self.abundances)
        is_missing = is_included & ~has_abundance
        if (is_included & has_abundance).any():
            # The total is complete as long as the labels without a factor are not seen.
            is_missing &= self.counts > 0
        return self.taxon_ids[is_missing].tolist()

    def _sum_entries(self, indexes_or_mask: np.ndarray | list[int]) -> TaxonAmount:
        abundances = self.abundances[indexes_or_mask]
        abundance = None if np.isnan(abundances).all() else float(np.nansum(abundances))
        return TaxonAmount(int(self.counts[indexes_or_mask].sum()), abundance)


def read_daily_counts(session: AnalysisSession) -> list[DailyCounts]:
    """Return the counts in the session's measure, ordered by deployment, day and layer."""
    table = session.query_table("daily_taxon_counts")
    daily_counts = []
    for row, taxa in zip(table.drop_columns("taxa").to_pylist(), table["taxa"], strict=True):
        taxon_ids, counts, abundances = (
            column.to_numpy(zero_copy_only=False) for column in taxa.values.flatten()
        )
        daily_counts.append(DailyCounts(**row, taxon_ids=taxon_ids, counts=counts, abundances=abundances))
    return daily_counts


def read_bloom_names(session: AnalysisSession) -> dict[int, str]:
    """Return, by `taxon_id`, the name under which each organism can bloom: its own, or at `bloom_rank`."""
    rank = session.workspace.settings.alerts.bloom_rank
    bloom_names = {}
    for taxon_id, name, model_version, label in session.query_rows("organism_labels"):
        if rank:
            name = session.label_resolver.resolve_label(model_version, label).get_taxon_at(rank).name
        bloom_names[taxon_id] = name
    return bloom_names
