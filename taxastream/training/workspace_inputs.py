"""The inputs of `train --from-labels`: people's labels in the workspace, and its unlabelled images."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from taxastream.catalog.direct_labels import DirectLabel, read_direct_labels
from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.catalog.taxonomy_files import read_taxonomy_for_labels
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import resolve_embedder
from taxastream.embeddings.regions import create_no_images_error, list_model_names
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.annotations import read_audited_content_hashes
from taxastream.training.examples import Example, read_decodable_examples
from taxastream.training.inputs import TrainingInputs, unify_label_spellings
from taxastream.training.pixel_cache import choose_preprocessing
from taxastream.training.pseudo_labels import choose_pseudo_labels
from taxastream.training.splits import select_validation_images
from taxastream.training.stored_examples import write_stored_examples
from taxastream_taxonomy.lineages import Taxonomy

# Boxes are cut before the recipe is chosen, at a size that suits every built-in recipe.
_BOX_CROP_PX = 598
DEFAULT_MINUTES = 10
# The last step may take as long as all earlier ones, so embedding may take twice this share.
_EMBEDDING_TIME_SHARE = 0.15


def read_workspace_inputs(
    workspace: Workspace,
    model_name: str,
    file_inputs: TrainingInputs,
    taxonomy_path: Path | None,
    minutes: float | None,
) -> TrainingInputs:
    """Return `file_inputs`, which may have no images, with the stored images of `model_name` added."""
    inputs = _add_labelled_images(workspace, model_name, file_inputs, taxonomy_path)
    return add_pseudo_labelled_images(workspace, model_name, inputs, minutes)


def _add_labelled_images(
    workspace: Workspace, model_name: str, inputs: TrainingInputs, taxonomy_path: Path | None
) -> TrainingInputs:
    """Add those that are neither in an audit nor in `inputs.validation`.

    A label in the workspace replaces that of the same image in a training file.
    """
    resolver = load_workspace_resolver(workspace)
    version = ModelRegistry(workspace).get_current_version(model_name)
    direct_labels = read_direct_labels(workspace, resolver, version)
    if not direct_labels:
        raise _create_too_few_labels_error(workspace, model_name, [])
    excluded_hashes = read_audited_content_hashes(workspace) | {
        metadata.content_hash for _, metadata in read_decodable_examples(inputs.validation, "Reading")
    }
    stored_examples = [
        stored
        for stored in write_stored_examples(workspace, model_name, direct_labels, _BOX_CROP_PX)
        if stored.content_hashes.isdisjoint(excluded_hashes)
    ]
    relabelled_hashes = {content_hash for stored in stored_examples for content_hash in stored.content_hashes}
    file_examples = [
        example
        for example, metadata in read_decodable_examples(inputs.train, "Reading")
        if metadata.content_hash not in relabelled_hashes
    ]
    train = [*file_examples, *(stored.example for stored in stored_examples)]
    # Files keep the names that their taxa had before a rename or a merge.
    examples = unify_label_spellings(
        [
            replace(example, label=resolver.names.get_current_name(example.label))
            for example in [*train, *inputs.validation]
        ]
    )
    train, validation = examples[: len(train)], examples[len(train) :]
    labels = sorted({example.label for example in train})
    if len(labels) < 2 or not stored_examples:
        raise _create_too_few_labels_error(workspace, model_name, labels if stored_examples else [])
    logger.info(f"Using the labels of {len(stored_examples):,} stored images.")

    if file_examples or inputs.footer_px is not None:
        preprocessing = choose_preprocessing(train, inputs.footer_px)
    else:
        # A sample of all stored images says more about the instrument than a few chosen ones.
        preprocessing = resolve_embedder(workspace, model_name, use_backbone=True).preprocessing
    if taxonomy_path:
        taxonomy = read_taxonomy_for_labels(taxonomy_path, labels)
    else:
        taxonomy = _resolve_taxonomy(train, resolver, version)
    inputs = replace(
        inputs, train=train, validation=validation, taxonomy=taxonomy, preprocessing=preprocessing
    )
    return inputs if inputs.validation else _hold_out_validation(inputs, is_upright=preprocessing.is_upright)


def add_pseudo_labelled_images(
    workspace: Workspace, model_name: str, inputs: TrainingInputs, minutes: float | None
) -> TrainingInputs:
    """Return `inputs` with pseudo-labelled images. A share of `minutes` is spent on embedding them."""
    deadline = time.time() + 60 * (minutes or DEFAULT_MINUTES) * _EMBEDDING_TIME_SHARE
    with open_connection(workspace, ["current_labels", "audits"]) as connection:
        rows = connection.sql("SELECT image_id FROM current_labels UNION SELECT image_id FROM audits")
        excluded_ids = {image_id for (image_id,) in rows.fetchall()}
    backbone = resolve_embedder(workspace, model_name, use_backbone=True)
    labels_by_id = choose_pseudo_labels(workspace, backbone, inputs.train, excluded_ids, deadline)
    pseudo_labels = {image_id: DirectLabel(label, None) for image_id, label in labels_by_id.items()}
    stored_examples = write_stored_examples(workspace, model_name, pseudo_labels, _BOX_CROP_PX)
    return replace(inputs, pseudo_labelled=[stored.example for stored in stored_examples])


def _hold_out_validation(inputs: TrainingInputs, *, is_upright: bool) -> TrainingInputs:
    """Split before any pseudo-label is made, so that none is derived from a validation image's label."""
    examples, metadata = zip(*read_decodable_examples(inputs.train, "Reading"), strict=True)
    validation_origin, is_held_out = select_validation_images(
        examples,
        metadata,
        has_numbered_bursts=is_upright,
        trained_hashes=inputs.parent.trained_content_hashes if inputs.parent else (),
    )
    if not is_held_out.any():
        raise UserError(
            f"The {len(examples):,} labelled images leave none to validate on. "
            "Label more, so that some class has at least three new, different images."
        )
    return replace(
        inputs,
        train=list(compress(examples, ~is_held_out)),
        validation=list(compress(examples, is_held_out)),
        validation_origin=validation_origin,
    )


def _resolve_taxonomy(examples: Sequence[Example], resolver: LabelResolver, version: str | None) -> Taxonomy:
    """Return what the workspace knows of each label's lineage and kind."""
    hierarchies = {example.label: example.hierarchy for example in examples}
    taxa = {
        label: resolver.resolve_label(version, label, hierarchy) for label, hierarchy in hierarchies.items()
    }
    return Taxonomy(
        {label: taxon.lineage for label, taxon in taxa.items()},
        frozenset(label for label, taxon in taxa.items() if taxon.kind == "non-living"),
    )


def _create_too_few_labels_error(workspace: Workspace, model_name: str, labels: Collection[str]) -> UserError:
    model_names = list_model_names(workspace)
    if model_names and model_name not in model_names:
        return create_no_images_error(workspace, model_name)
    state = f"only images labelled {', '.join(labels)}" if labels else "no labelled images"
    return UserError(
        f"{workspace.root} has {state} for the model name {model_name!r}, apart from any in an audit or in "
        "--val. Training needs two classes. Label images in `taxastream console`, or with `taxastream labels "
        "suggest` and `taxastream labels import`, and check --model and --workspace."
    )
