"""Converts each cell's tallies and human labels to the estimator's arrays, and its results to rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from taxastream.analytics.error_model import AuditAnswers, Interval, Strata
from taxastream.analytics.estimator import ChosenLabels, estimate_totals, forecast_required_answers
from taxastream.analytics.session import AnalysisSession
from taxastream.storage.schemas import Row

type _Outcome = tuple[tuple[int, float | None], ...]
"""All that an image shows: each label's taxon id and measure factor. It is one label to the estimator."""


@dataclass(frozen=True)
class _Cell:
    cell_id: int
    taxon_ids: list[int]
    strata: list[Row]
    """Rows of `estimator_strata.sql`."""

    @property
    def has_weighted_labels(self) -> bool:
        return any(group["weight"] for row in self.strata for group in row["validated_groups"] or ())


@dataclass(frozen=True)
class _EstimatorInputs:
    strata: Strata
    answers: AuditAnswers
    label_values: np.ndarray
    chosen_labels: ChosenLabels


def build_correction_rows(session: AnalysisSession) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `corrections`."""
    if not session.has_rows("FROM cell_draws"):
        return
    for cell in _load_cells(session, should_include_unaudited=False):
        columns: list[Any] = [bound.tolist() for bound in _estimate_cell_totals(cell, is_weighted=False)]
        if cell.has_weighted_labels:
            columns += [bound.tolist() for bound in _estimate_cell_totals(cell, is_weighted=True)]
        else:
            columns += [[None] * len(cell.taxon_ids) for _ in Interval._fields]
        for taxon_id, *bounds in zip(cell.taxon_ids, *columns, strict=True):
            yield cell.cell_id, taxon_id, *bounds


def build_forecast_rows(
    session: AnalysisSession, relative_half_width: float
) -> Iterator[tuple[int, int, int]]:
    """Yield the rows of `audit_forecasts`."""
    for cell in _load_cells(session, should_include_unaudited=True):
        inputs = _build_estimator_inputs(cell, is_weighted=False)
        answer_counts = forecast_required_answers(
            inputs.strata, inputs.answers, inputs.label_values, relative_half_width, inputs.chosen_labels
        )
        for taxon_id, answer_count in zip(cell.taxon_ids, answer_counts, strict=True):
            if np.isfinite(answer_count):
                yield cell.cell_id, taxon_id, round(answer_count)


def _load_cells(session: AnalysisSession, *, should_include_unaudited: bool) -> list[_Cell]:
    strata = session.query_table("estimator_strata", should_include_unaudited=should_include_unaudited)
    strata_by_cell = defaultdict(list)
    for row in strata.to_pylist():
        strata_by_cell[row["cell_id"]].append(row)
    taxon_ids_by_cell = dict(session.query_rows("cell_taxa", cell_ids=list(strata_by_cell)))
    return [_Cell(cell_id, taxon_ids_by_cell[cell_id], rows) for cell_id, rows in strata_by_cell.items()]


def _estimate_cell_totals(cell: _Cell, *, is_weighted: bool) -> Interval:
    inputs = _build_estimator_inputs(cell, is_weighted=is_weighted)
    return estimate_totals(inputs.strata, inputs.answers, inputs.label_values, inputs.chosen_labels)


def _build_estimator_inputs(cell: _Cell, *, is_weighted: bool) -> _EstimatorInputs:
    """If `is_weighted`, the inputs are for abundance, to which only images with known effort add."""
    stratum_rows = [row for row in cell.strata if row["total_weight"] or not is_weighted]
    groups = [
        group | {"stratum_index": stratum_index}
        for stratum_index, row in enumerate(stratum_rows)
        for group in row["validated_groups"] or ()
        if group["weight"] or not is_weighted
    ]
    predicted_outcomes = [((row["taxon_id"], row["measure_factor"]),) for row in stratum_rows]
    true_outcomes = [
        tuple((taxon["taxon_id"], taxon["measure_factor"]) for taxon in group["true_taxa"])
        for group in groups
    ]
    outcome_indices = _index_outcomes([*predicted_outcomes, *true_outcomes], cell.taxon_ids)

    image_counts = _extract_column(
        stratum_rows, "weighted_image_count" if is_weighted else "image_count", float
    )
    strata = Strata(
        predicted_labels=np.array([outcome_indices[outcome] for outcome in predicted_outcomes]),
        bands=_extract_column(stratum_rows, "confidence_band", int),
        image_counts=image_counts,
        total_weights=_extract_column(stratum_rows, "total_weight", float) if is_weighted else image_counts,
    )

    stratum_indices = _extract_column(groups, "stratum_index", int)
    true_labels = np.array([outcome_indices[outcome] for outcome in true_outcomes], int)
    group_sizes = _extract_column(groups, "image_count", int)
    weights = _extract_column(groups, "weight", float) if is_weighted else np.ones(len(groups))
    probabilities = _extract_column(groups, "probability", float)
    is_chosen = np.isnan(probabilities)
    answer_groups = np.repeat(np.flatnonzero(~is_chosen), group_sizes[~is_chosen])
    answers = AuditAnswers(
        stratum_indices=stratum_indices[answer_groups],
        true_labels=true_labels[answer_groups],
        weights=weights[answer_groups],
        probabilities=probabilities[answer_groups],
    )
    chosen_labels = ChosenLabels(
        stratum_indices=stratum_indices[is_chosen],
        true_labels=true_labels[is_chosen],
        image_counts=group_sizes[is_chosen],
        total_weights=(group_sizes * weights)[is_chosen],
        exposures=_extract_column(groups, "exposure", float)[is_chosen],
    )
    label_values = _build_label_values(outcome_indices, cell.taxon_ids, is_weighted=is_weighted)
    return _EstimatorInputs(strata, answers, label_values, chosen_labels)


def _extract_column(rows: list[Row], column_name: str, dtype: type) -> np.ndarray:
    return np.array([row[column_name] for row in rows], dtype)


def _index_outcomes(outcomes: list[_Outcome], taxon_ids: list[int]) -> dict[_Outcome, int]:
    """Number the distinct `outcomes`. Each taxon in none of them gets one too, and so an upper bound."""
    observed_taxon_ids = {taxon_id for outcome in outcomes for taxon_id, _ in outcome}
    unobserved_outcomes = [((taxon_id, None),) for taxon_id in set(taxon_ids) - observed_taxon_ids]
    distinct_outcomes = dict.fromkeys([*outcomes, *unobserved_outcomes])
    return {outcome: index for index, outcome in enumerate(distinct_outcomes)}


def _build_label_values(
    outcome_indices: dict[_Outcome, int], taxon_ids: list[int], *, is_weighted: bool
) -> np.ndarray:
    """Return (outcomes, taxa): what one image of each outcome adds to each taxon."""
    column_indices = {taxon_id: index for index, taxon_id in enumerate(taxon_ids)}
    label_values = np.zeros((len(outcome_indices), len(taxon_ids)))
    for outcome, row_index in outcome_indices.items():
        for taxon_id, measure_factor in outcome:
            # A model's label that people have replaced on every image has no row in the result.
            if taxon_id in column_indices:
                value = measure_factor if is_weighted and measure_factor is not None else 1
                label_values[row_index, column_indices[taxon_id]] += value
    return label_values
