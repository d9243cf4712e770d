"""Turns trained weights into a complete model version: compiled, calibrated, scored and described."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from taxastream.core.hardware import count_cpu_cores
from taxastream.core.workspace import Workspace
from taxastream.inference.backends.loader import BackendRequest, load_backends, load_eager_backends
from taxastream.inference.members import MemberRunner
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.media.decoding import DecodedImage, decode_image, encode_stored_copy
from taxastream.models.layout import CLASS_SET_PREFIX, ModelVersion
from taxastream.models.manifest import Manifest, remove_local_paths
from taxastream.models.training_records import TrainingRecords
from taxastream.sources.files import read_image_bytes
from taxastream.training.dataset import TrainingDataset
from taxastream.training.draft_calibration import DraftCalibration, TierSample, calibrate_draft
from taxastream.training.examples import read_images
from taxastream.training.inputs import TrainingOrigin
from taxastream.training.recipe import Recipe
from taxastream.training.splits import order_round_robin_by_class
from taxastream.training.time_budget import MIN_CHECK_IMAGE_COUNT, FinalizationPlan
from taxastream_taxonomy.rollup import AncestorSelector


@dataclass(frozen=True)
class TrainingHistory:
    """The facts about a run that its model version records."""

    epoch_counts: Sequence[float]
    """Per member, the number of passes over the training images."""
    origin: TrainingOrigin
    parent: ModelVersion | None


def finalize_model(
    workspace: Workspace,
    draft: ModelVersion,
    recipe: Recipe,
    dataset: TrainingDataset,
    plan: FinalizationPlan,
    history: TrainingHistory,
) -> None:
    """Complete `draft`, whose directory holds only the weights of the members of `recipe`."""
    architectures = [member.architecture for member in recipe.members]
    input_px = max(member.size_px for member in architectures)
    records = TrainingRecords(workspace)
    records.save_check_images(draft.version, _encode_check_images(dataset, plan.check_image_count, input_px))
    records.save_origin(draft.version, history.origin.model_dump(mode="json"))

    # Calibration uses the backends that will serve, so that it accounts for their precision.
    request = BackendRequest(
        workspace, draft, architectures, len(dataset.labels), dataset.preprocessing, count_cpu_cores()
    )
    loaded = load_backends(request) if plan.should_compile else load_eager_backends(request)
    runner = MemberRunner(architectures, loaded.backends, dataset.preprocessing)
    calibration_result = _calibrate_on_dataset(draft, runner, recipe, dataset, plan)

    _write_content_hashes(draft, dataset, history.parent)
    draft.write_manifest(_build_manifest(draft, recipe, dataset, calibration_result, history))


def _encode_check_images(dataset: TrainingDataset, max_image_count: int, input_px: int) -> list[bytes]:
    """Return reduced copies of validation images, topped up with training images if they are too few."""
    validation_rows = _select_evenly_spaced(dataset.image_sets["validation"].rows, max_image_count)
    missing_count = max(0, MIN_CHECK_IMAGE_COUNT - len(validation_rows))
    train_rows = _select_evenly_spaced(dataset.image_sets["train"].rows, missing_count)
    check_images = []
    for row in [*validation_rows, *train_rows]:
        image_bytes = read_image_bytes(dataset.examples[row].path)
        check_images.append(encode_stored_copy(image_bytes, decode_image(image_bytes, input_px)))
    return check_images


def _calibrate_on_dataset(
    draft: ModelVersion,
    runner: MemberRunner,
    recipe: Recipe,
    dataset: TrainingDataset,
    plan: FinalizationPlan,
) -> DraftCalibration:
    """Fit the Mahalanobis scorers on training images, and calibrate `draft` on validation images."""
    first_tier_scorers, full_scorer = _fit_scorers(runner, dataset, plan.novelty_image_count)
    validation_rows = _select_evenly_spaced(
        dataset.image_sets["validation"].rows, plan.validation_image_count
    )
    true_classes = dataset.classes[validation_rows]
    validation_images = _decode_dataset_rows(dataset, validation_rows, runner.input_px)
    first_tier_outputs, full_outputs = runner.run_first_tier_and_tta(validation_images)
    return calibrate_draft(
        draft,
        [TierSample.measure_distances(first_tier_outputs, scorer) for scorer in first_tier_scorers],
        TierSample.measure_distances(full_outputs, full_scorer),
        true_classes,
        AncestorSelector(dataset.taxonomy, dataset.labels),
        class_sizes=_count_training_images_by_class(dataset),
        mean=recipe.mean,
        should_fit_weights=recipe.weighted,
    )


def _count_training_images_by_class(dataset: TrainingDataset) -> np.ndarray:
    return np.bincount(dataset.image_sets["train"].classes, minlength=len(dataset.labels))


def _fit_scorers(
    runner: MemberRunner, dataset: TrainingDataset, max_image_count: int
) -> tuple[list[MahalanobisScorer], MahalanobisScorer]:
    """Return a scorer for each first-tier member alone, and one over the members with `judges_novelty`."""
    train_set = dataset.image_sets["train"]
    # Every class needs at least one image.
    image_count = max(max_image_count, len(dataset.labels))
    rows = train_set.rows[order_round_robin_by_class(train_set.classes)[:image_count]]
    classes = dataset.classes[rows]
    novelty_member_indexes = [
        index for index, member in enumerate(runner.architectures) if member.judges_novelty
    ]
    images = _decode_dataset_rows(dataset, rows, runner.input_px)
    first_tier_outputs, tta_outputs = runner.run_first_tier_and_tta(images, novelty_member_indexes)
    first_tier_scorers = [
        MahalanobisScorer.fit_to_embeddings({index: outputs.embeddings}, classes)
        for index, outputs in enumerate(first_tier_outputs)
    ]
    tta_embeddings = {
        index: outputs.embeddings for index, outputs in zip(novelty_member_indexes, tta_outputs, strict=True)
    }
    return first_tier_scorers, MahalanobisScorer.fit_to_embeddings(tta_embeddings, classes)


def _write_content_hashes(draft: ModelVersion, dataset: TrainingDataset, parent: ModelVersion | None) -> None:
    """Record the hashes of each image set. A model has also trained on all that its `parent` did."""
    hashes_by_set = {
        set_name: {dataset.content_hashes[row] for row in image_set.rows}
        for set_name, image_set in dataset.image_sets.items()
        if set_name != "related"
    }
    for row in dataset.image_sets["train"].rows:
        class_set_name = CLASS_SET_PREFIX + dataset.labels[dataset.classes[row]]
        hashes_by_set.setdefault(class_set_name, set()).add(dataset.content_hashes[row])
    if parent:
        hashes_by_set["train"] |= parent.trained_content_hashes
        hashes_by_set["original"] = parent.content_hashes.get("original", parent.content_hashes["train"])
    draft.write_content_hashes(hashes_by_set)


def _build_manifest(
    draft: ModelVersion,
    recipe: Recipe,
    dataset: TrainingDataset,
    calibration_result: DraftCalibration,
    history: TrainingHistory,
) -> Manifest:
    class_sizes = _count_training_images_by_class(dataset).tolist()
    training = {
        "passes": list(history.epoch_counts),
        "origin": history.origin.model_dump(mode="json"),
        "parent": history.parent.version if history.parent else None,
        "validation": dataset.validation_origin,
        "images_per_class": dict(zip(dataset.labels, class_sizes, strict=True)),
        "recipe": recipe.model_dump(mode="json"),
    }
    if history.parent:
        # The licence of imported weights also covers those that are derived from them.
        parent_training = history.parent.manifest.training
        training |= {key: parent_training[key] for key in ("source", "license") if key in parent_training}
    return Manifest(
        version=draft.version,
        created_at=datetime.now(UTC),
        labels=list(dataset.labels),
        lineages=dict(dataset.taxonomy.lineages),
        non_living=sorted(dataset.taxonomy.non_living),
        preprocessing=dataset.preprocessing,
        members=[member.architecture for member in recipe.members],
        mean=recipe.mean,
        calibration=calibration_result.calibration,
        cascade=calibration_result.cascade,
        scores=calibration_result.scores,
        training=remove_local_paths(training),
    )


def _decode_dataset_rows(dataset: TrainingDataset, rows: np.ndarray, input_px: int) -> Iterator[DecodedImage]:
    return read_images([dataset.examples[row] for row in rows], input_px, "Calibrating")


def _select_evenly_spaced(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]
