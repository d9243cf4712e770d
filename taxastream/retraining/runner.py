"""One retraining, from people's labels to a stored decision."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np

from taxastream.alerts.checker import raise_notice
from taxastream.core.workspace import Workspace
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry, generate_version
from taxastream.models.training_records import TrainingRecords
from taxastream.retraining.class_mapping import ClassMapping, list_lost_classes, predict_current_labels
from taxastream.retraining.dataset import RetrainingDataset, build_retraining_dataset
from taxastream.retraining.decisions import Decision, ModelComparison, format_failure_reason, store_decision
from taxastream.retraining.schedule import MANUAL_CAUSE, count_newly_labelled_images
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.retraining import read_last_retraining_time
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.training.inputs import TrainingInputs
from taxastream.training.recipe import Recipe, load_recipe
from taxastream.training.workspace_inputs import add_pseudo_labelled_images
from taxastream_taxonomy.lineages import normalize_name

if TYPE_CHECKING:
    from taxastream.inference.backends.loader import BackendLoader

TrainFunction = Callable[[TrainingInputs, Recipe], ModelVersion]

_MIN_FREQUENT_CLASS_SHARE = 0.01
_MIN_REFUTING_LABEL_COUNT = 5
_MAX_LISTED_LABELS = 20
# A class that people have only ever corrected is an error of the champion, however frequent it is.
_FREQUENT_LABELS_QUERY = """
    SELECT predictions.label
    FROM predictions LEFT JOIN current_labels person USING (image_id)
    WHERE model_version = $1 AND route IS DISTINCT FROM 'detector'
    GROUP BY predictions.label
    QUALIFY count(*) >= $2 * sum(count(*)) OVER ()
        AND (count(person.label) < least($3, count(*))
             OR bool_or(lower(person.label) = lower(predictions.label)))"""


def retrain_model(
    workspace: Workspace,
    model_name: str,
    cause: str,
    train_model: TrainFunction,
    *,
    backend_loader: BackendLoader | None = None,
) -> Decision:
    """Train a challenger, compare it with the champion, and store the decision. Nothing is promoted.

    Unless `cause` is `MANUAL_CAUSE`, a failure is stored as a decision and raised as an alert.

    Args:
        backend_loader: Passed to `Cascade` for the comparison.
    """
    champion = ModelRegistry(workspace).get_current_model(model_name)
    last_trained_at = read_last_retraining_time(workspace, model_name, must_have_challenger=True)
    new_label_count = count_newly_labelled_images(workspace, model_name, last_trained_at)
    decision = Decision(
        decision_id=generate_version(),
        model_name=model_name,
        cause=cause,
        champion=champion.version,
        started_at=datetime.now(UTC),
        new_label_count=new_label_count,
    )
    if new_label_count or cause == MANUAL_CAUSE:
        decision = _train_and_compare(workspace, champion, decision, train_model, backend_loader)
    else:
        decision = replace(decision, reason="There were no new labels, so nothing was trained.")
    store_decision(workspace, decision)
    return decision


def _train_and_compare(
    workspace: Workspace,
    champion: ModelVersion,
    decision: Decision,
    train_model: TrainFunction,
    backend_loader: BackendLoader | None,
) -> Decision:
    """Return `decision` completed with a challenger and its comparison, or with the reason for a failure."""
    try:
        recipe = _load_champion_recipe(workspace, champion)
        dataset = build_retraining_dataset(workspace, champion, backend_loader=backend_loader)
        # Recorded as it is, so that the next retraining does not lower the learning rates twice.
        origin = dataset.inputs.origin.model_copy(update={"recipe": recipe.model_dump(mode="json")})
        inputs = replace(dataset.inputs, origin=origin)
        if champion.content_hashes.get("pseudo"):
            # Without them, the challenger would lose what the champion gained from the unlabelled images.
            minutes = workspace.settings.retrain.minutes
            inputs = add_pseudo_labelled_images(workspace, champion.model_name, inputs, minutes)
        challenger = train_model(inputs, recipe.derive_fine_tuning_recipe())
        decision = replace(decision, challenger=challenger.version)
        comparison = _compare_on_test_set(workspace, champion, challenger, dataset, backend_loader)
    except Exception as error:
        if decision.cause == MANUAL_CAUSE:
            raise
        # A stored failure keeps the schedule from trying again each minute, and the alert tells someone.
        reason = f"Retraining the model {decision.model_name} failed. {format_failure_reason(error)}"
        raise_notice(workspace, decision.decision_id, reason)
        return replace(decision, reason=reason)
    return replace(
        decision, has_passed=comparison.has_passed, reason=comparison.reason, comparison=comparison
    )


def _load_champion_recipe(workspace: Workspace, champion: ModelVersion) -> Recipe:
    """Return the recipe of the champion's first version. An imported model takes the default's stages."""
    from taxastream.training.initial_weights import adapt_recipe_to_parent

    recorded_recipe = TrainingRecords(workspace).load_origin(champion).get("recipe")
    recipe = Recipe.model_validate(recorded_recipe) if recorded_recipe else load_recipe("default")
    return adapt_recipe_to_parent(recipe, champion)


def _compare_on_test_set(
    workspace: Workspace,
    champion: ModelVersion,
    challenger: ModelVersion,
    dataset: RetrainingDataset,
    backend_loader: BackendLoader | None,
) -> ModelComparison:
    """Run both models on the test examples, and score both in the challenger's classes."""
    # SciPy is not loaded unless there is a challenger.
    from taxastream.retraining.comparison import compare_models

    # A name may have changed during the training.
    names = read_taxon_names(workspace)
    test_examples = [*dataset.random_test_examples, *dataset.selected_test_examples]
    true_labels = [names.get_current_name(example.label) for example in test_examples]
    lost_labels = list_lost_classes(champion, challenger, names)
    best_answers = {
        label: names.get_current_name(answer)
        for label, answer in dataset.class_mapping.best_answers.items()
        if label in lost_labels
    }

    def compute_correctness_mask(model: ModelVersion) -> np.ndarray:
        predicted_labels = predict_current_labels(
            workspace, model, test_examples, backend_loader=backend_loader
        )
        predicted_keys = [normalize_name(best_answers.get(label, label)) for label in predicted_labels]
        return np.array(predicted_keys) == np.array([normalize_name(label) for label in true_labels])

    if dataset.has_library:
        required_labels = {names.get_current_name(example.label) for example in dataset.inputs.train}
    else:
        required_labels = _list_frequent_labels(workspace, champion)
    comparison = compare_models(
        true_labels=true_labels,
        is_champion_correct=compute_correctness_mask(champion),
        is_challenger_correct=compute_correctness_mask(challenger),
        is_random_sample=np.arange(len(test_examples)) < len(dataset.random_test_examples),
        dropped_labels=[label for label in lost_labels if label in required_labels],
    )
    class_notes = _describe_lost_classes(
        [label for label in lost_labels if label not in required_labels], dataset.class_mapping
    )
    return replace(comparison, reason=" ".join([comparison.reason, *class_notes]))


def _list_frequent_labels(workspace: Workspace, champion: ModelVersion) -> set[str]:
    """Return the classes that the champion predicts too often for a challenger to go without them."""
    relation_names = ["predictions", "current_labels"]
    with open_connection(workspace, relation_names, should_use_current_names=True) as connection:
        parameters = [champion.version, _MIN_FREQUENT_CLASS_SHARE, _MIN_REFUTING_LABEL_COUNT]
        rows = connection.execute(_FREQUENT_LABELS_QUERY, parameters).fetchall()
    return {label for (label,) in rows}


def _describe_lost_classes(labels: Sequence[str], mapping: ClassMapping) -> list[str]:
    notes = []
    moves = [
        f"{label} as {' and '.join(mapping.successors[label])}"
        for label in labels
        if label in mapping.successors
    ]
    if moves:
        notes.append(f"It has {', '.join(moves)}.")
    if removed_labels := [label for label in labels if label not in mapping.successors]:
        listed_labels = ", ".join(removed_labels[:_MAX_LISTED_LABELS])
        if len(removed_labels) > _MAX_LISTED_LABELS:
            listed_labels += f" and {len(removed_labels) - _MAX_LISTED_LABELS:,} more"
        notes.append(f"It has no class for {listed_labels}.")
    return notes
