"""Models for tests: synthetic ones that need neither training nor torch, and two small trained ones.

A synthetic member is a linear classifier on the brightness and edge strength in concentric rings. It is
accurate on the simulator's classes. It exists twice with equal results: as `FakeBackend` in NumPy, and as a
graph in the workspace's OpenVINO cache, so that a subprocess can serve it with nothing injected.
"""

import json
import shutil
import tempfile
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from taxastream.catalog.taxonomy_files import read_taxonomy
from taxastream.core.workspace import Workspace
from taxastream.inference.backends import loader
from taxastream.inference.backends.base import MemberOutputs
from taxastream.inference.combination import compute_member_probabilities, compute_uncertainty
from taxastream.inference.members import stack_member_logits
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.media.decoding import DecodedImage
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.layout import ModelVersion, list_tensor_file_names
from taxastream.models.manifest import (
    FIRST_TIER_MEMBER_COUNT,
    Architecture,
    Calibration,
    CascadeCalibration,
    ExitGate,
    Manifest,
    MeanCalibration,
    RollUpPoint,
)
from taxastream.models.registry import ModelRegistry, generate_version
from taxastream.sources import simulator
from taxastream.storage.file_store import FileStore
from taxastream_taxonomy.lineages import Taxonomy

SIMULATED_LABELS = tuple(sorted(simulator.LABELS))
# The model "pond" knows two of the simulated classes, under other names.
_POND_CLASSES = {"flea": "daphnia", "speck": "dirt"}
_MEAN_TYPES = ("geometric", "arithmetic")
_SIZE_PX = 40
_RING_COUNT = 10
_CROP_PREPROCESSING = Preprocessing(kind="crop", is_upright=False, reference_px=114)
_FITTING_IMAGES_PER_CLASS = 40
_UNCERTAINTY_WEIGHT = 0.5


class FakeBackend:
    """Runs a synthetic member in NumPy."""

    precision = "fp32"

    def __init__(self, head_tensors):
        self._head_tensors = head_tensors

    def run_inference(self, pixels):
        features = _compute_ring_features(pixels)
        return MemberOutputs(features @ self._head_tensors["weight"] + self._head_tensors["bias"], features)


def load_fake_backends(request):
    """Implement `BackendLoader` for a synthetic model."""
    weights_paths = [request.model.get_weights_path(index) for index in range(len(request.members))]
    return loader.LoadedBackends([FakeBackend(safetensors.numpy.load_file(path)) for path in weights_paths])


def use_fake_backend(monkeypatch):
    """Make `load_fake_backends` the default loader of this process."""
    monkeypatch.setattr(loader, "load_backends", load_fake_backends)


def build_manifest(labels=SIMULATED_LABELS, taxonomy=None, member_count=3, kind="crop", **field_overrides):
    """Return a valid manifest. By default, the simulated labels have the simulator's taxonomy."""
    taxonomy = (taxonomy or _read_simulated_taxonomy()).select_labels(labels)
    members = [
        Architecture(model=f"synthetic{index}", size_px=_SIZE_PX, views="whole" if index else "two-turns")
        for index in range(member_count)
    ]
    recipe = {"members": [{"target": "uniform"}] * member_count, "weighted": False}
    gate = ExitGate(rival_weights=[1] * len(labels), max_uncertainty=0.05, max_novelty=0.95)
    full_calibration = _build_calibration(member_count)
    fields = {
        "version": generate_version(),
        "created_at": datetime.now(UTC),
        "labels": list(labels),
        "lineages": dict(taxonomy.lineages),
        "non_living": sorted(taxonomy.non_living),
        "preprocessing": _CROP_PREPROCESSING.model_copy(update={"kind": kind, "is_upright": kind == "frame"}),
        "members": members,
        "mean": "geometric",
        "calibration": full_calibration,
        "cascade": CascadeCalibration(
            gates=dict.fromkeys(_MEAN_TYPES, gate),
            first_tier=_build_calibration(FIRST_TIER_MEMBER_COUNT),
            escalated=full_calibration,
        ),
        "scores": {"images": 30, "accuracy": 0.95, "macro_f1": 0.95, "log_loss": 0.2, "settled_share": 0.5},
        "training": {
            "origin": {"data": [], "validation": None, "boxes": False, "recipe": recipe},
            "images_per_class": dict.fromkeys(labels, _FITTING_IMAGES_PER_CLASS),
            "recipe": recipe,
        },
    }
    return Manifest(**fields | field_overrides)


def write_synthetic_model(workspace_root, model_name="default", *, version=None, **manifest_options):
    """Register a version that classifies and verifies, and return it. `build_manifest` takes the options.

    It has no torch weights, so it cannot be retrained, explained, or compiled again without its cache.
    """
    workspace = Workspace.open(workspace_root)
    registry = ModelRegistry(workspace)
    version = version or generate_version(model.version for model in registry.list_models())
    manifest = build_manifest(version=version, **manifest_options)
    draft = ModelVersion(workspace.root / version)
    draft.path.mkdir(parents=True)

    pixels, simulated_classes = _draw_fitting_images()
    member_outputs = []
    for index in range(len(manifest.members)):
        head_tensors = _fit_linear_head(manifest.labels, ridge=2e-5 * (index + 1))
        safetensors.numpy.save_file(head_tensors, draft.get_weights_path(index))
        _cache_openvino_graph(workspace, draft, index, head_tensors)
        member_outputs.append(FakeBackend(head_tensors).run_inference(pixels))
    scorer = MahalanobisScorer.fit_to_embeddings({0: member_outputs[0].embeddings}, simulated_classes)
    scorer.save_tensors(draft.full_scorer_path)
    scorer.save_tensors(draft.first_tier_scorer_path)
    draft.content_hashes_path.write_text(json.dumps({"train": [], "validation": []}))

    full_calibration = _fit_novelty_quantiles(scorer, member_outputs)
    first_tier_calibration = _fit_novelty_quantiles(scorer, member_outputs[:FIRST_TIER_MEMBER_COUNT])
    cascade = CascadeCalibration(
        gates=manifest.cascade.gates, first_tier=first_tier_calibration, escalated=full_calibration
    )
    checksums = {
        name: FileStore(draft.path).compute_sha256(name) for name in list_tensor_file_names(manifest)
    }
    manifest = manifest.model_copy(
        update={"calibration": full_calibration, "cascade": cascade, "checksums": checksums}
    )
    draft.manifest_path.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return registry.register_model(draft, model_name)


def write_synthetic_models(workspace_root):
    """Register "default", with the five simulated classes, and "pond", with two. Return `workspace_root`."""
    write_synthetic_model(workspace_root, "default")
    write_synthetic_model(workspace_root, "pond", labels=tuple(_POND_CLASSES), member_count=2)
    return workspace_root


def fit_members_in_process(jobs, run_directory, deadline):
    """Implement `FitMembers` without Ray, one member after another on the CPU."""
    import torch

    from taxastream.training.job import TrainedMember
    from taxastream.training.trainer import MemberTrainer

    trained_members = []
    for job in jobs:
        trainer = MemberTrainer(job, torch.device("cpu"))
        trainer.run_stages(deadline)
        weights_path = run_directory / f"{job.member_index}.safetensors"
        trainer.network.save_weights(weights_path)
        trained_members.append(TrainedMember(weights_path, trainer.progress.seen_image_count))
    return trained_members


def train_test_models(workspace_root, simulated_lake):
    """Train and compile models with the names and labels of `write_synthetic_models`. Return the root.

    "default" is accurate. "pond" is barely trained, so that a retraining can beat it.
    """
    from taxastream.training.inputs import read_training_inputs
    from taxastream.training.recipe import Member, Recipe, Stage
    from taxastream.training.runner import train_model

    workspace = Workspace.open(workspace_root)
    deit = {"model": "deit_tiny_patch16_224.fb_in1k", "size_px": 64, "learning_rate": 5e-4}
    # Smaller members train faster, but had large INT8 errors or missed noise images as novel.
    members = [
        Member(**deit, blocks=3, target="contextual", views="two-turns"),
        Member(model="resnet18.a1_in1k", size_px=48, learning_rate=2e-3),
        Member(**deit, blocks=2, judges_novelty=False),
    ]
    recipe = Recipe(stages=[Stage(epochs=10, head_learning_rate=2e-3)], members=members)
    inputs = read_training_inputs([simulated_lake / "train"], simulated_lake / "taxonomy.csv")
    train_model(workspace, "default", inputs, recipe, fit_members_in_process)

    pond_directory = workspace_root.with_name("pond")
    for label, simulated_label in _POND_CLASSES.items():
        shutil.copytree(simulated_lake / "val" / simulated_label, pond_directory / label, dirs_exist_ok=True)
    pond_recipe = Recipe(stages=[Stage(steps=3)], members=[Member(**deit, blocks=1)] * 2)
    train_model(
        workspace, "pond", read_training_inputs([pond_directory]), pond_recipe, fit_members_in_process
    )
    return workspace.root


@cache
def _read_simulated_taxonomy() -> Taxonomy:
    with tempfile.TemporaryDirectory() as directory:
        taxonomy_path = Path(directory) / "taxonomy.csv"
        taxonomy_path.write_text(simulator.TAXONOMY_CSV)
        return read_taxonomy(taxonomy_path, SIMULATED_LABELS)


def _build_calibration(member_count, ood_score_quantiles=(0.0, 10.0)):
    """Return a calibration with equal member weights and temperatures of 1."""
    roll_up_curve = [RollUpPoint(threshold=0.5, error_rate=0.1), RollUpPoint(threshold=0.8, error_rate=0.01)]
    mean_calibration = MeanCalibration(
        weights=[1 / member_count] * member_count, temperature=1, roll_up_curve=roll_up_curve
    )
    return Calibration(
        member_temperatures=[1] * member_count,
        means=dict.fromkeys(_MEAN_TYPES, mean_calibration),
        uncertainty_weight=_UNCERTAINTY_WEIGHT,
        ood_score_quantiles=list(ood_score_quantiles),
    )


def _fit_novelty_quantiles(scorer, member_outputs):
    """Return a calibration whose novelty is the quantile among the images of `member_outputs`."""
    member_count = len(member_outputs)
    probabilities = compute_member_probabilities(stack_member_logits(member_outputs), [1] * member_count)
    ood_scores = scorer.compute_distances(member_outputs) + _UNCERTAINTY_WEIGHT * compute_uncertainty(
        probabilities
    )
    return _build_calibration(member_count, np.quantile(ood_scores, np.linspace(0, 1, 201)).tolist())


@cache
def _draw_fitting_images():
    """Return (images, size, size, 3) model inputs, and their indexes into `SIMULATED_LABELS`."""
    rng = np.random.default_rng(1000)
    classes = np.repeat(np.arange(len(SIMULATED_LABELS)), _FITTING_IMAGES_PER_CLASS)
    images = [simulator.draw_organism(SIMULATED_LABELS[index], rng) for index in classes]
    pixels = [
        _CROP_PREPROCESSING.create_model_input(DecodedImage(image, image.size), _SIZE_PX) for image in images
    ]
    return np.stack(pixels), classes


def _fit_linear_head(labels, ridge):
    """Fit a linear discriminant with one output per label, and return its `weight` and `bias`.

    A label that is not simulated stands for the simulated class at its index. Later ones are never predicted.
    """
    pixels, classes = _draw_fitting_images()
    features = _compute_ring_features(pixels)
    class_means = np.stack(
        [features[classes == index].mean(axis=0) for index in range(len(SIMULATED_LABELS))]
    )
    covariance = np.cov(features - class_means[classes], rowvar=False) + ridge * np.eye(features.shape[1])
    simulated_labels = [_POND_CLASSES.get(label, label) for label in labels]
    source_classes = [
        SIMULATED_LABELS.index(label) if label in SIMULATED_LABELS else index % len(SIMULATED_LABELS)
        for index, label in enumerate(simulated_labels)
    ]
    # Centring keeps the logits small, so that float32 rounding does not depend on the batch.
    feature_mean = features.mean(axis=0)
    output_means = class_means[source_classes] - feature_mean
    weight = np.linalg.solve(covariance, output_means.T)
    bias = -(output_means * weight.T).sum(axis=1) / 2 - feature_mean @ weight
    is_repeated_class = np.array(
        [source in source_classes[:index] for index, source in enumerate(source_classes)]
    )
    bias -= 20 * is_repeated_class
    return {"weight": np.ascontiguousarray(weight / 2, np.float32), "bias": (bias / 2).astype(np.float32)}


@cache
def _build_ring_averaging_matrix():
    """Return (pixels, rings), whose columns average a flattened image over concentric rings."""
    offsets_px = np.arange(_SIZE_PX) - (_SIZE_PX - 1) / 2
    radii_px = np.hypot(offsets_px[:, None], offsets_px).ravel()
    ring_indexes = (radii_px / (_SIZE_PX / 2) * _RING_COUNT).astype(int).clip(max=_RING_COUNT - 1)
    membership = np.eye(_RING_COUNT, dtype=np.float32)[ring_indexes]
    return membership / membership.sum(axis=0)


def _compute_ring_features(pixels):
    """Map (images, size, size, 3) to (images, 3 * rings): brightness, its square, and edge strength."""
    grey = pixels.astype(np.float32).mean(axis=3)
    grey /= grey.max(axis=(1, 2), keepdims=True) + 1
    neighbour_sum = sum(np.roll(grey, shift, axis) for shift in (-1, 1) for axis in (1, 2))
    planes = (grey, grey * grey, np.abs(4 * grey - neighbour_sum))
    ring_means = [plane.reshape(len(pixels), -1) @ _build_ring_averaging_matrix() for plane in planes]
    return np.concatenate(ring_means, axis=1)


def _cache_openvino_graph(workspace, model, member_index, head_tensors):
    """Write the OpenVINO equivalent of `FakeBackend(head_tensors)` where the real loader looks for it."""
    import openvino
    from openvino import opset13 as ops

    from taxastream.inference.backends import graph_cache
    from taxastream.inference.backends.openvino_backend import CHUNK_SIZE

    pixels = ops.parameter([CHUNK_SIZE, _SIZE_PX, _SIZE_PX, 3], np.uint8)
    grey = ops.reduce_mean(ops.convert(pixels, np.float32), [3])
    grey = ops.divide(grey, ops.add(ops.reduce_max(grey, [1, 2], keep_dims=True), np.float32(1)))
    laplacian = ops.multiply(grey, np.float32(4))
    for shift, axis in ((-1, 1), (-1, 2), (1, 1), (1, 2)):
        laplacian = ops.subtract(laplacian, ops.roll(grey, [shift], [axis]))
    ring_means = [
        ops.matmul(ops.reshape(plane, [CHUNK_SIZE, -1], False), _build_ring_averaging_matrix(), False, False)
        for plane in (grey, ops.multiply(grey, grey), ops.abs(laplacian))
    ]
    features = ops.concat(ring_means, axis=1)
    logits = ops.add(ops.matmul(features, head_tensors["weight"], False, False), head_tensors["bias"])

    compiled_directory = graph_cache.get_compiled_directory(model, workspace.cache)
    compiled_directory.mkdir(parents=True, exist_ok=True)
    graph_path = graph_cache.get_graph_path(compiled_directory, member_index)
    graph_cache.save_graph(graph_path, openvino.Model([logits, features], [pixels]), "fp32", {})
