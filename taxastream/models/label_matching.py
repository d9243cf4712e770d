"""Finds a model's classes by label, never by position."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from taxastream_taxonomy.lineages import normalize_name


def match_labels(
    labels: Iterable[str], model_labels: Sequence[str], rename_label: Callable[[str], str] = str
) -> list[list[int]]:
    """Return, for each of `labels`, the indexes of the `model_labels` that mean the same taxon.

    A label matches its own spelling in any letter case. A former name that the model still has matches only
    that class, and any other label matches all that `rename_label` gives its name: several after a merge.
    """
    indexes_by_spelling = {normalize_name(label): index for index, label in enumerate(model_labels)}
    indexes_by_current_name = defaultdict(list)
    for index, label in enumerate(model_labels):
        indexes_by_current_name[normalize_name(rename_label(label))].append(index)
    matches = []
    for label in labels:
        spelling = normalize_name(label)
        current_name = normalize_name(rename_label(label))
        if spelling != current_name and spelling in indexes_by_spelling:
            matches.append([indexes_by_spelling[spelling]])
        else:
            matches.append(indexes_by_current_name.get(current_name, []))
    return matches


def match_labels_uniquely(
    labels: Sequence[str], model_labels: Sequence[str], rename_label: Callable[[str], str] = str
) -> list[int | None]:
    """Return the one class of each of `labels`: that of its spelling, else its only match, else None."""
    matches = zip(
        match_labels(labels, model_labels), match_labels(labels, model_labels, rename_label), strict=True
    )
    candidates = (same_spelling or same_taxon for same_spelling, same_taxon in matches)
    return [indexes[0] if len(indexes) == 1 else None for indexes in candidates]
