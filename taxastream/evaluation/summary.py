"""Every score of an evaluation, as the JSON document that `evaluate --json` prints and the report renders."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from taxastream.core.settings import MeanType
from taxastream.evaluation.results import Evaluation
from taxastream.inference.cascade import Route
from taxastream.inference.combination import average_with_calibration
from taxastream.models import metrics
from taxastream_taxonomy.lineages import Taxonomy
from taxastream_taxonomy.rollup import UNKNOWN_TAXON, Taxon, roll_up_label

# In training images per class.
MIN_HEAD_CLASS_SIZE = 100
MAX_TAIL_CLASS_SIZE = 30
# The support that a class needs to count in `macro_f1_classes_of_ten`.
_MIN_RELIABLE_SUPPORT = 10
_SUBSET_DRAWS_PER_SIZE = 20

type JsonObject = dict[str, Any]


def summarize_evaluation(evaluation: Evaluation) -> JsonObject:
    true_classes = evaluation.true_classes
    predicted_classes = evaluation.predicted_classes
    reliable_macro_f1 = metrics.compute_macro_f1(true_classes, predicted_classes, _MIN_RELIABLE_SUPPORT)
    mean_agreement = float(evaluation.served_predictions.agreement.mean())
    return {
        "model_version": evaluation.cascade.model.version,
        "mean": evaluation.cascade.mean,
        "images": len(true_classes),
        "unreadable_images": evaluation.unreadable_count,
        "images_trained_on": evaluation.trained_on_count,
        **_score_probabilities(true_classes, evaluation.served_predictions.probabilities),
        "accuracy_interval": metrics.compute_bootstrap_interval(
            metrics.compute_accuracy, true_classes, predicted_classes
        ),
        "macro_f1_interval": metrics.compute_bootstrap_interval(
            metrics.compute_macro_f1, true_classes, predicted_classes
        ),
        "macro_f1_classes_of_ten": None if math.isnan(reliable_macro_f1) else reliable_macro_f1,
        "mean_agreement": None if math.isnan(mean_agreement) else mean_agreement,
        "members": _score_each_member(evaluation),
        "means": _score_each_mean_type(evaluation),
        "cascade": _compare_cascade_with_full_ensemble(evaluation),
        "routes": _score_each_route(evaluation),
        "top_k": [_score_top_k(evaluation, k) for k in (1, 2, 3, 5)],
        "taxon": _score_roll_up_taxa(evaluation),
        "head_and_tail": _score_head_and_tail_classes(evaluation),
        "patterns": _score_member_vote_patterns(evaluation),
        "ensemble_sizes": _score_member_subsets_by_size(evaluation),
        "classes": _score_each_class(evaluation),
    }


def _score_probabilities(true_classes: np.ndarray, probabilities: np.ndarray) -> JsonObject:
    """Return the accuracy, macro-F1, log loss and calibration error of (images, classes) `probabilities`."""
    predicted_classes = probabilities.argmax(axis=1)
    has_learned_class = true_classes.min() < probabilities.shape[1]
    return {
        "accuracy": metrics.compute_accuracy(true_classes, predicted_classes),
        "macro_f1": metrics.compute_macro_f1(true_classes, predicted_classes),
        "log_loss": metrics.compute_log_loss(true_classes, probabilities) if has_learned_class else None,
        "calibration_error": metrics.compute_calibration_error(
            probabilities.max(axis=1), predicted_classes == true_classes
        ),
    }


def _list_member_target_types(evaluation: Evaluation) -> list[str]:
    """Return the recipe's `target` of each member: one-hot, uniform or contextual, or else "unknown"."""
    manifest = evaluation.cascade.manifest
    # A combination records the recipe of its first version, whose members come first.
    target_types = [member["target"] for member in manifest.training.get("recipe", {}).get("members", [])]
    return target_types + ["unknown"] * (len(manifest.members) - len(target_types))


def _score_each_member(evaluation: Evaluation) -> list[JsonObject]:
    cascade = evaluation.cascade
    target_types = _list_member_target_types(evaluation)
    calibration = cascade.manifest.calibration
    member_weights = calibration.means[cascade.mean].weights if calibration else [1.0]
    return [
        {
            "name": member.name,
            "target": target_types[index],
            "precision": cascade.member_runner.backends[index].precision,
            "weight": member_weights[index],
            **_score_probabilities(
                evaluation.true_classes, evaluation.exhaustive_result.member_probabilities[index]
            ),
        }
        for index, member in enumerate(cascade.manifest.members)
    ]


def _average_members(
    evaluation: Evaluation, mean: MeanType, member_indexes: Sequence[int] = ()
) -> np.ndarray:
    """Return the (images, classes) mean over `member_indexes`, or by default over all members."""
    member_probabilities = evaluation.exhaustive_result.member_probabilities
    calibration = evaluation.cascade.manifest.calibration
    if calibration is None:
        return member_probabilities[0]
    return average_with_calibration(member_probabilities, calibration, mean, member_indexes)


def _score_each_mean_type(evaluation: Evaluation) -> list[JsonObject]:
    rows = []
    for mean in get_args(MeanType):
        probabilities = _average_members(evaluation, mean)
        rows.append({"mean": mean, **_score_probabilities(evaluation.true_classes, probabilities)})
    return rows


def _compare_cascade_with_full_ensemble(evaluation: Evaluation) -> JsonObject:
    full_classes = evaluation.exhaustive_result.full_ensemble.classes
    return {
        "settled_share": float(
            np.mean(evaluation.exhaustive_result.cascade_result.routes == Route.EARLY_EXIT)
        ),
        "labels_kept": float(np.mean(evaluation.predicted_classes == full_classes)),
        "full_accuracy": metrics.compute_accuracy(evaluation.true_classes, full_classes),
        "full_macro_f1": metrics.compute_macro_f1(evaluation.true_classes, full_classes),
    }


def _score_each_route(evaluation: Evaluation) -> list[JsonObject]:
    rows = []
    for route in Route:
        is_on_route = evaluation.exhaustive_result.cascade_result.routes == route
        if not is_on_route.any():
            continue
        confidences = evaluation.served_predictions.confidences[is_on_route]
        is_correct = evaluation.is_correct[is_on_route]
        rows.append(
            {
                "route": route,
                "images": len(is_correct),
                "accuracy": float(is_correct.mean()),
                "mean_confidence": float(confidences.mean()),
                "calibration_error": metrics.compute_calibration_error(confidences, is_correct),
            }
        )
    return rows


def _score_top_k(evaluation: Evaluation, k: int) -> JsonObject:
    true_classes = evaluation.true_classes
    top_k_classes = metrics.select_top_k_predictions(
        true_classes, evaluation.served_predictions.probabilities, k
    )
    return {
        "k": k,
        "accuracy": metrics.compute_accuracy(true_classes, top_k_classes),
        "macro_f1": metrics.compute_macro_f1(true_classes, top_k_classes),
    }


def _score_roll_up_taxa(evaluation: Evaluation) -> JsonObject:
    """Return the error rate over the images with a known taxon, and the shares at full depth and unknown."""
    taxonomy = evaluation.cascade.manifest.taxonomy
    taxa = evaluation.served_predictions.taxa
    taxon_label_pairs = [
        (taxon, evaluation.labels[true_class])
        for taxon, true_class in zip(taxa, evaluation.true_classes, strict=True)
        if taxon is not UNKNOWN_TAXON
    ]
    error_count = sum(
        not _is_label_within_taxon(label, taxon, taxonomy) for taxon, label in taxon_label_pairs
    )
    return {
        "error_rate": error_count / len(taxon_label_pairs) if taxon_label_pairs else None,
        "full_depth_share": sum(taxon.is_label for taxon, _ in taxon_label_pairs) / len(taxa),
        "unknown_share": 1 - len(taxon_label_pairs) / len(taxa),
    }


def _is_label_within_taxon(label: str, taxon: Taxon, taxonomy: Taxonomy) -> bool:
    if taxon.is_label:
        return taxon.name == label
    return taxon == roll_up_label(taxonomy, label, str(taxon.rank))


def _score_head_and_tail_classes(evaluation: Evaluation) -> list[JsonObject]:
    """Score the images in three groups, by the number of training images of their true class, if known."""
    sizes_by_label = evaluation.cascade.manifest.training.get("images_per_class")
    if not sizes_by_label:
        return []
    class_sizes = np.array([sizes_by_label.get(label, 0) for label in evaluation.labels])
    true_class_sizes = class_sizes[evaluation.true_classes]
    is_head = true_class_sizes >= MIN_HEAD_CLASS_SIZE
    is_tail = true_class_sizes <= MAX_TAIL_CLASS_SIZE
    masks_by_part = {"head": is_head, "middle": ~is_head & ~is_tail, "tail": is_tail}
    return [
        {
            "part": part,
            "images": int(mask.sum()),
            "accuracy": float(evaluation.is_correct[mask].mean()),
            "top3_accuracy": metrics.compute_top_k_accuracy(
                evaluation.true_classes[mask], evaluation.served_predictions.probabilities[mask], 3
            ),
        }
        for part, mask in masks_by_part.items()
        if mask.any()
    ]


def _score_member_vote_patterns(evaluation: Evaluation) -> list[JsonObject]:
    """Return the ensemble's accuracy for each pattern of right and wrong members."""
    image_counts: Counter[str] = Counter()
    correct_counts: Counter[str] = Counter()
    votes_per_image = evaluation.exhaustive_result.member_probabilities.argmax(axis=2).T
    for votes, true_class, is_correct in zip(
        votes_per_image, evaluation.true_classes, evaluation.is_correct, strict=True
    ):
        pattern = _format_vote_pattern(votes, true_class)
        image_counts[pattern] += 1
        correct_counts[pattern] += int(is_correct)
    return [
        {
            "pattern": pattern,
            "images": image_count,
            "ensemble_accuracy": correct_counts[pattern] / image_count,
        }
        for pattern, image_count in sorted(image_counts.items())
    ]


def _format_vote_pattern(member_classes: np.ndarray, true_class: int) -> str:
    """Return one letter per member, R for right or W for wrong, and whether several wrong ones agree."""
    wrong_classes = member_classes[member_classes != true_class]
    letters = "R" * (len(member_classes) - len(wrong_classes)) + "W" * len(wrong_classes)
    if len(wrong_classes) < 2:
        return letters
    return f"{letters} (equal)" if len(set(wrong_classes)) == 1 else f"{letters} (different)"


def _score_member_subsets_by_size(evaluation: Evaluation) -> list[JsonObject]:
    """Average the accuracy over random subsets of each size: of all members, and of each target type's."""
    target_types = np.array(_list_member_target_types(evaluation))
    member_groups = {"all": np.arange(len(target_types))}
    if len(set(target_types)) > 1:
        for target_type in np.unique(target_types):
            member_groups[str(target_type)] = np.flatnonzero(target_types == target_type)
    rng = np.random.default_rng(0)
    rows = []
    for group_name, member_indexes in member_groups.items():
        for size in range(1, len(member_indexes) + 1):
            subsets = {
                tuple(sorted(rng.choice(member_indexes, size, replace=False)))
                for _ in range(_SUBSET_DRAWS_PER_SIZE)
            }
            accuracies = [_compute_subset_top1_and_top3(evaluation, subset) for subset in subsets]
            top1, top3 = np.mean(accuracies, axis=0)
            rows.append(
                {"members": group_name, "size": size, "accuracy": float(top1), "top3_accuracy": float(top3)}
            )
    return rows


def _compute_subset_top1_and_top3(evaluation: Evaluation, member_indexes: tuple[int, ...]) -> list[float]:
    probabilities = _average_members(evaluation, evaluation.cascade.mean, member_indexes)
    return [metrics.compute_top_k_accuracy(evaluation.true_classes, probabilities, k) for k in (1, 3)]


def _score_each_class(evaluation: Evaluation) -> list[JsonObject]:
    true_classes = evaluation.true_classes
    class_count = len(evaluation.labels)
    served_scores = metrics.compute_class_scores(true_classes, evaluation.predicted_classes, class_count)
    full_scores = metrics.compute_class_scores(
        true_classes, evaluation.exhaustive_result.full_ensemble.classes, class_count
    )
    return [
        {
            "label": label,
            "images": int(served_scores.support[index]),
            "precision": float(served_scores.precision[index]),
            "recall": float(served_scores.recall[index]),
            "f1": float(served_scores.f1[index]),
            "recall_without_cascade": float(full_scores.recall[index]),
        }
        for index, label in enumerate(evaluation.labels)
        if served_scores.support[index]
    ]
