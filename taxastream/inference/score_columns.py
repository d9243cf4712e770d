"""Lays a cascade's result out as the model's columns of `predictions`. What was not measured is null."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from taxastream.inference.cascade import CascadeResult

_TOP_LABEL_COUNT = 5


def build_score_rows(result: CascadeResult, class_labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the model's columns for each image in `result`."""
    labels = np.array(class_labels, dtype=object)
    served = result.served
    top_classes = np.argsort(-served.probabilities, axis=1, kind="stable")[:, :_TOP_LABEL_COUNT]
    top_probabilities = np.take_along_axis(served.probabilities, top_classes, axis=1)
    # A single member is no first tier of a larger ensemble.
    has_first_tier = ~np.isnan(result.first_tier.agreement)
    columns = {
        "label": labels[top_classes[:, 0]],
        "confidence": top_probabilities[:, 0].tolist(),
        "agreement": _replace_nan_with_none(served.agreement),
        "vote_share": _replace_nan_with_none(served.vote_share),
        "divergence": _replace_nan_with_none(served.divergence),
        "novelty": _replace_nan_with_none(served.novelty),
        "members_run": [len(votes) for votes in served.member_classes],
        "member_labels": [labels[votes].tolist() for votes in served.member_classes],
        "route": result.routes.tolist(),
        "quorum_label": np.where(has_first_tier, labels[result.first_tier.classes], np.array(None)),
        "quorum_agreement": _replace_nan_with_none(result.first_tier.agreement),
        "taxon": [taxon.name for taxon in served.taxa],
        "taxon_rank": [taxon.rank for taxon in served.taxa],
        "top_labels": labels[top_classes].tolist(),
        "top_probabilities": top_probabilities.tolist(),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _replace_nan_with_none(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
