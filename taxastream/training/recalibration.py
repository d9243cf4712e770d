"""Makes a new version from registered ones and labelled images, with no training: calibrated, or combined."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from taxastream.core.hardware import count_cpu_cores
from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.errors import BadImageError, UserError
from taxastream.inference.backends import loader
from taxastream.inference.members import EnsembleOutputs, MemberRunner, select_output_rows
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.media.decoding import decode_image, encode_stored_copy
from taxastream.media.hashing import compute_content_hash
from taxastream.models.label_matching import match_labels_uniquely
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import (
    MODEL_FORMAT,
    Architecture,
    ExternalMember,
    Manifest,
    remove_local_paths,
)
from taxastream.models.registry import ModelRegistry, create_draft
from taxastream.models.training_records import TrainingRecords
from taxastream.models.verification import check_local_files
from taxastream.sources.files import read_image_bytes
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.training.draft_calibration import DraftCalibration, TierSample, calibrate_draft
from taxastream.training.examples import Example, read_images
from taxastream.training.time_budget import MIN_CHECK_IMAGE_COUNT, FinalizationPlan
from taxastream_taxonomy.rollup import AncestorSelector

_MIN_IMAGE_COUNT = 10
_NOVELTY_FOLD_COUNT = 5
_MAX_LISTED_LABELS = 8

type _RenameLabel = Callable[[str], str]


@dataclass(frozen=True)
class _CalibrationSet:
    examples: list[Example]
    classes: np.ndarray
    content_hashes: list[str]


def calibrate_model(
    workspace: Workspace, model: ModelVersion, examples: Sequence[Example], *, model_name: str | None = None
) -> ModelVersion:
    """Register a copy of `model` that is calibrated and scored on `examples`, by default under its name."""
    return _register_calibrated_version(workspace, [model], examples, model_name or model.model_name)


def combine_models(
    workspace: Workspace, models: Sequence[ModelVersion], examples: Sequence[Example], *, model_name: str
) -> ModelVersion:
    """Register one ensemble of all members of `models`, calibrated and scored on `examples`.

    It has the labels of the first model. Each other model must have them all, and loses its other classes.
    """
    versions = [model.version for model in models]
    if len(versions) < 2 or len(set(versions)) < len(versions):
        raise UserError(
            f"Cannot combine {', '.join(versions)}. Give at least two versions, and each of them once."
        )
    return _register_calibrated_version(workspace, models, examples, model_name)


def _register_calibrated_version(
    workspace: Workspace, models: Sequence[ModelVersion], examples: Sequence[Example], model_name: str
) -> ModelVersion:
    registry = ModelRegistry(workspace)
    rename_label = read_taxon_names(workspace).get_current_name
    first_model = models[0]
    labels = first_model.manifest.labels
    class_indexes = [_match_model_classes(model, first_model, rename_label) for model in models]
    for model in models:
        check_local_files(registry.fetch_files(model))
    _check_members_are_distinct(models)
    trained_hashes = set().union(*(model.trained_content_hashes for model in models))
    calibration_set = _select_calibration_set(examples, labels, trained_hashes, rename_label)

    with create_draft(workspace) as draft:
        members: list[Architecture] = []
        for model, indexes in zip(models, class_indexes, strict=True):
            for member_index in range(len(model.manifest.members)):
                member = _copy_member(model, member_index, indexes, draft, len(members))
                members.append(_keep_preprocessing(member, model.manifest, first_model.manifest))
        _copy_training_records(workspace, first_model, draft, members, calibration_set)
        result = _run_calibration(workspace, draft, first_model, members, calibration_set, len(models) > 1)

        hashes_by_set = first_model.content_hashes | {"train": trained_hashes}
        hashes_by_set["validation"] = {*hashes_by_set["validation"], *calibration_set.content_hashes}
        draft.write_content_hashes(hashes_by_set)
        changed_fields = {
            "format": MODEL_FORMAT,
            "version": draft.version,
            "created_at": datetime.now(UTC),
            "members": members,
            "training": _describe_provenance(models),
            **vars(result),
        }
        kept_fields = {name: getattr(first_model.manifest, name) for name in Manifest.model_fields}
        draft.write_manifest(Manifest(**kept_fields | changed_fields))
        return registry.register_model(draft, model_name)


def _match_model_classes(
    model: ModelVersion, first_model: ModelVersion, rename_label: _RenameLabel
) -> list[int]:
    """Return the index in `model` of each label of `first_model`."""
    labels = first_model.manifest.labels
    matches = match_labels_uniquely(labels, model.manifest.labels, rename_label)
    if missing_labels := [label for label, index in zip(labels, matches, strict=True) if index is None]:
        raise UserError(
            f"Version {model.version} lacks {len(missing_labels):,} of the labels of {first_model.version}: "
            f"{_format_labels(missing_labels)}. A combination has the labels of its first version, and each "
            "other version needs them all. Put the version with fewer labels first, or give two spellings of "
            "a taxon one name with `taxastream taxa merge`."
        )
    class_indexes = [index for index in matches if index is not None]
    if dropped_indexes := set(range(len(model.manifest.labels))) - set(class_indexes):
        dropped_labels = [model.manifest.labels[index] for index in sorted(dropped_indexes)]
        logger.warning(
            f"Leaving out {len(dropped_labels):,} classes of {model.version} that {first_model.version} "
            f"lacks: {_format_labels(dropped_labels)}."
        )
    return class_indexes


def _check_members_are_distinct(models: Sequence[ModelVersion]) -> None:
    """Refuse a member that two versions share, since its agreement with itself would measure nothing."""
    versions_by_checksum: dict[str, str] = {}
    for model in models:
        for file_name, checksum in model.manifest.checksums.items():
            first_version = versions_by_checksum.setdefault(checksum, model.version)
            if file_name.startswith("member-") and first_version != model.version:
                raise UserError(
                    f"The versions {first_version} and {model.version} have a member with the same weights. "
                    "Combine versions that were trained separately."
                )


def _select_calibration_set(
    examples: Sequence[Example], labels: Sequence[str], trained_hashes: set[str], rename_label: _RenameLabel
) -> _CalibrationSet:
    """Keep a bounded random sample of the distinct, decodable examples that no member was trained on."""
    example_labels = sorted({example.label for example in examples})
    class_by_label = dict(
        zip(example_labels, match_labels_uniquely(example_labels, labels, rename_label), strict=True)
    )
    if unmatched_labels := [label for label, class_index in class_by_label.items() if class_index is None]:
        logger.warning(
            f"Skipping the labels that are not one class of the model: {_format_labels(unmatched_labels)}."
        )
    examples_by_hash: dict[str, Example] = {}
    failures = []
    trained_on_paths = []
    for index in np.random.default_rng(0).permutation(len(examples)):
        example = examples[index]
        if class_by_label[example.label] is None:
            continue
        try:
            image_bytes = read_image_bytes(example.path)
            decode_image(image_bytes)
        except BadImageError as error:
            failures.append(f"{example.path}: {error}")
            continue
        content_hash = compute_content_hash(image_bytes)
        if content_hash in trained_hashes:
            trained_on_paths.append(str(example.path))
        else:
            examples_by_hash.setdefault(content_hash, example)
        if len(examples_by_hash) == FinalizationPlan().validation_image_count:
            break
    warn_with_examples(failures, "files cannot be decoded, and are skipped")
    warn_with_examples(trained_on_paths, "files were trained on, and are skipped")
    selected_examples = list(examples_by_hash.values())
    classes = np.array([class_by_label[example.label] for example in selected_examples], dtype=int)
    if len(classes) < _MIN_IMAGE_COUNT or len(set(classes)) < 2:
        raise UserError(
            f"Only {len(classes)} of the {len(examples):,} images, in {len(set(classes))} classes, can "
            f"calibrate the model. Give at least {_MIN_IMAGE_COUNT} that it was not trained on, with two or "
            f"more of its labels: {_format_labels(labels)}."
        )
    return _CalibrationSet(selected_examples, classes, list(examples_by_hash))


def _copy_member(
    model: ModelVersion, member_index: int, class_indexes: list[int], draft: ModelVersion, draft_index: int
) -> Architecture:
    """Copy a member's file into `draft`, and return the member, with the outputs `class_indexes`."""
    member = model.manifest.members[member_index]
    has_same_classes = class_indexes == list(range(len(model.manifest.labels)))
    if isinstance(member, ExternalMember) and member.onnx:
        shutil.copyfile(model.get_graph_path(member_index), draft.get_graph_path(draft_index))
        if has_same_classes:
            return member
        output_indexes = member.onnx.class_indexes or range(len(model.manifest.labels))
        selected_indexes = tuple(output_indexes[index] for index in class_indexes)
        graph = member.onnx.model_copy(update={"class_indexes": selected_indexes})
        return member.model_copy(update={"onnx": graph})
    weights_path = model.get_weights_path(member_index)
    if has_same_classes:
        shutil.copyfile(weights_path, draft.get_weights_path(draft_index))
    else:
        from taxastream.models.network import load_with_new_head

        network = load_with_new_head(member, weights_path, [[index] for index in class_indexes])
        network.save_weights(draft.get_weights_path(draft_index))
    return member


def _keep_preprocessing(member: Architecture, source: Manifest, destination: Manifest) -> Architecture:
    """Return `member` of `source` such that it gets the same input as a member of `destination`."""
    if isinstance(member, ExternalMember) or source.preprocessing == destination.preprocessing:
        return member
    return ExternalMember(**dict(member), preprocessing=source.preprocessing)


def _copy_training_records(
    workspace: Workspace,
    first_model: ModelVersion,
    draft: ModelVersion,
    members: Sequence[Architecture],
    calibration_set: _CalibrationSet,
) -> None:
    """Give `draft` the origin that retraining needs, and check images if a member may leave FP32."""
    records = TrainingRecords(workspace)
    records.save_origin(draft.version, records.load_origin(first_model))
    sizes_px = [member.size_px for member in members if not member.is_imported]
    if not sizes_px:
        return
    check_images = records.load_check_images(first_model)
    if not check_images and len(calibration_set.examples) >= MIN_CHECK_IMAGE_COUNT:
        for example in calibration_set.examples[: FinalizationPlan().check_image_count]:
            image_bytes = read_image_bytes(example.path)
            check_images.append(encode_stored_copy(image_bytes, decode_image(image_bytes, max(sizes_px))))
    if check_images:
        records.save_check_images(draft.version, check_images)


def _run_calibration(
    workspace: Workspace,
    draft: ModelVersion,
    first_model: ModelVersion,
    members: Sequence[Architecture],
    calibration_set: _CalibrationSet,
    is_combination: bool,
) -> DraftCalibration:
    manifest = first_model.manifest
    request = loader.BackendRequest(
        workspace, draft, members, len(manifest.labels), manifest.preprocessing, count_cpu_cores()
    )
    runner = MemberRunner(members, loader.load_backends(request).backends, manifest.preprocessing)
    first_tier_outputs, full_outputs = runner.run_first_tier_and_tta(
        read_images(calibration_set.examples, runner.input_px, "Calibrating")
    )
    classes = calibration_set.classes
    sizes_by_label = manifest.training.get("images_per_class", {})
    if sizes_by_label and manifest.has_novelty:
        # These scorers were fitted on training images, which cover every class.
        first_tier_scorer = MahalanobisScorer.load_tensors(first_model.first_tier_scorer_path)
        first_tier_candidates = [TierSample.measure_distances(first_tier_outputs, first_tier_scorer)]
        full_scorer = MahalanobisScorer.load_tensors(first_model.full_scorer_path)
        full_sample = TierSample.measure_distances(full_outputs, full_scorer)
    else:
        novelty_indexes = [index for index, member in enumerate(members) if member.judges_novelty]
        full_sample = _cross_fit_scorer(full_outputs, novelty_indexes, classes)
        first_tier_indexes = range(len(first_tier_outputs)) if len(members) > 1 else ()
        first_tier_candidates = [
            _cross_fit_scorer(first_tier_outputs, [index], classes) for index in first_tier_indexes
        ]
        if full_sample.scorer:
            _warn_about_absent_classes(manifest.labels, classes)
    return calibrate_draft(
        draft,
        first_tier_candidates,
        full_sample,
        classes,
        AncestorSelector(manifest.taxonomy, manifest.labels),
        class_sizes=np.array([sizes_by_label.get(label, 1) for label in manifest.labels]),
        mean=manifest.mean,
        # Members of different origins can differ widely in accuracy.
        should_fit_weights=is_combination
        or manifest.training.get("recipe", {}).get("weighted", len(members) > 1),
    )


def _cross_fit_scorer(
    outputs: EnsembleOutputs, member_indexes: Sequence[int], classes: np.ndarray
) -> TierSample:
    """Fit a scorer on all images, and measure each image's distance with one fitted on the other folds."""
    embeddings = {
        index: outputs[index].embeddings for index in member_indexes if outputs[index].embeddings.size
    }
    if not embeddings:
        return TierSample(outputs)
    folds = np.empty(len(classes), int)
    folds[np.argsort(classes, kind="stable")] = np.arange(len(classes)) % _NOVELTY_FOLD_COUNT
    distances = np.empty(len(classes))
    for fold in range(_NOVELTY_FOLD_COUNT):
        is_held_out = folds == fold
        fold_embeddings = {index: rows[~is_held_out] for index, rows in embeddings.items()}
        fold_scorer = MahalanobisScorer.fit_to_embeddings(fold_embeddings, classes[~is_held_out])
        distances[is_held_out] = fold_scorer.compute_distances(select_output_rows(outputs, is_held_out))
    return TierSample(outputs, MahalanobisScorer.fit_to_embeddings(embeddings, classes), distances)


def _warn_about_absent_classes(labels: Sequence[str], classes: np.ndarray) -> None:
    if absent_labels := [labels[index] for index in np.setdiff1d(range(len(labels)), classes)]:
        logger.warning(
            f"{len(absent_labels):,} classes have no calibration image, so their images will have a high "
            f"novelty: {_format_labels(absent_labels)}."
        )


def _describe_provenance(models: Sequence[ModelVersion]) -> dict[str, Any]:
    """Return `Manifest.training`: that of the first model, with the sources and licences of all."""
    # A model of release 0.1.0 has paths in its manifest.
    training = remove_local_paths(models[0].manifest.training)
    training["calibrated_from"] = [model.version for model in models]
    for key in ("source", "license"):
        values = dict.fromkeys(filter(None, (model.manifest.training.get(key) for model in models)))
        if values:
            training[key] = "; ".join(values)
    return training


def _format_labels(labels: Sequence[str]) -> str:
    listed_labels = ", ".join(labels[:_MAX_LISTED_LABELS])
    return f"{listed_labels} and more" if len(labels) > _MAX_LISTED_LABELS else listed_labels
