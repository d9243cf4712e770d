"""Serves a model version as a list of tiers, each of which runs only on the images that are still pending."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.hardware import count_cpu_cores
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_first_line
from taxastream.inference.backends import loader
from taxastream.inference.backends.base import OnnxMemberError
from taxastream.inference.backends.loader import BackendLoader, BackendRequest
from taxastream.inference.backends.precision_check import find_check_images
from taxastream.inference.ensemble import CalibratedEnsemble, PredictionBatch, UncalibratedMember
from taxastream.inference.members import EnsembleOutputs, MemberRunner, TierOutputs, select_output_rows
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.media.decoding import DecodedImage
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT, Calibration, ExitGate
from taxastream_taxonomy.rollup import AncestorSelector

_CHECK_IMAGES_POLL_INTERVAL_S = 60


class Route(StrEnum):
    """The path of an image through the cascade. The values are stored in the column `route`."""

    EARLY_EXIT = "quorum"
    """It passed the exit gate, so the full ensemble did not run."""
    ESCALATED = "doubt"
    """It failed the exit gate."""
    SPOT_CHECK = "audit"
    """It passed the exit gate, but was sampled to run through the full ensemble."""
    ALL_MEMBERS = "all"
    """There is no exit gate: the cascade is disabled, or the full ensemble is the first tier."""


_ROUTE_DTYPE = np.array(list(Route)).dtype


@dataclass(frozen=True)
class Tier:
    """One step of the cascade: the model's first `member_count` members, and their calibration."""

    member_count: int
    ensemble: CalibratedEnsemble | UncalibratedMember
    escalated_ensemble: CalibratedEnsemble | None = None
    """Used instead of `ensemble` for escalated images, which are harder than average."""
    exit_gate: ExitGate | None = None
    """Without one, every image goes on to the next tier."""


@dataclass(frozen=True)
class CascadeResult:
    served: PredictionBatch
    """Each image's prediction from the last tier that ran on it."""
    first_tier: PredictionBatch
    routes: np.ndarray
    """(images,) values of `Route`."""

    @classmethod
    def concatenate(cls, results: Sequence[CascadeResult]) -> CascadeResult:
        return cls(
            served=PredictionBatch.concatenate([result.served for result in results]),
            first_tier=PredictionBatch.concatenate([result.first_tier for result in results]),
            routes=np.concatenate([result.routes for result in results]),
        )


@dataclass(frozen=True)
class ExhaustiveResult:
    """The cascade's result, beside that of running every member and view on every image."""

    cascade_result: CascadeResult
    full_ensemble: PredictionBatch
    member_probabilities: np.ndarray
    """(members, images, classes), each member calibrated."""


def compute_weighted_uncertainty(probabilities: np.ndarray, rival_weights: np.ndarray) -> np.ndarray:
    """Return (images,): the sum of the (images, classes) probabilities but the top one, weighted by class."""
    weighted_probabilities = probabilities * rival_weights
    weighted_probabilities[np.arange(len(probabilities)), probabilities.argmax(axis=1)] = 0
    return weighted_probabilities.sum(axis=1)


def compute_early_exit_mask(gate: ExitGate, predictions: PredictionBatch) -> np.ndarray:
    """Return (images,): whether the members are unanimous, and uncertainty and novelty are within `gate`."""
    is_unanimous = predictions.vote_share == 1
    uncertainty = compute_weighted_uncertainty(predictions.probabilities, np.array(gate.rival_weights))
    return is_unanimous & (uncertainty <= gate.max_uncertainty) & (predictions.novelty <= gate.max_novelty)


def _load_scorer(path: Path, calibration: Calibration) -> MahalanobisScorer | None:
    return MahalanobisScorer.load_tensors(path) if calibration.has_novelty else None


class Cascade:
    """A loaded model version. Several threads may call it at once.

    The first tier runs on the plain view of every image. Later tiers use all TTA views of their members.
    """

    def __init__(
        self,
        model: ModelVersion,
        workspace: Workspace,
        thread_count: int | None = None,
        *,
        backend_loader: BackendLoader | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Load the members with `backend_loader`, by default the fastest backends of this machine."""
        self.model = model
        self.manifest = model.manifest
        self.mean = workspace.settings.mean or self.manifest.mean
        self.input_px = self.manifest.input_px
        self._workspace = workspace
        self._clock = clock
        self._next_poll_at = 0.0
        request = BackendRequest(
            workspace=workspace,
            model=model,
            members=self.manifest.members,
            class_count=len(self.manifest.labels),
            preprocessing=self.manifest.preprocessing,
            thread_count=thread_count or count_cpu_cores(),
        )
        try:
            loaded = (backend_loader or loader.load_backends)(request)
            self.tiers = self._load_tiers()
        except (SafetensorError, FileNotFoundError, OnnxMemberError) as error:
            raise UserError(
                f"A file in {model.path} is missing or damaged: {get_first_line(error)} "
                "Restore it from a backup, or train again."
            ) from error
        self._is_precision_checked = loaded.is_precision_checked
        self.member_runner = MemberRunner(self.manifest.members, loaded.backends, self.manifest.preprocessing)

    def is_precision_check_due(self) -> bool:
        """Return whether the model runs in FP32 for lack of check images, and now has some.

        If so, the caller should load it again. Storage is polled at most once a minute.
        """
        if self._is_precision_checked or self._clock.monotonic() < self._next_poll_at:
            return False
        self._next_poll_at = self._clock.monotonic() + _CHECK_IMAGES_POLL_INTERVAL_S
        return bool(find_check_images(self._workspace, self.model, self.manifest.largest_member_px))

    def predict(self, images: Iterable[DecodedImage]) -> CascadeResult:
        """Classify `images`, which is consumed lazily and must not be empty."""
        chunks = self.member_runner.run_first_tier(images)
        return CascadeResult.concatenate([self._predict_chunk(chunk) for chunk in chunks])

    def predict_exhaustively(self, images: Iterable[DecodedImage]) -> ExhaustiveResult:
        """Classify as `predict` does, and also run every member and view on every image."""
        full_ensemble = self.tiers[-1].ensemble
        cascade_results = []
        full_predictions = []
        member_probabilities = []
        for chunk in self.member_runner.run_first_tier(images):
            tta_outputs = self.member_runner.run_tta(chunk) if self.manifest.cascade else chunk.member_outputs
            cascade_results.append(self._predict_chunk(chunk, tta_outputs))
            full_predictions.append(full_ensemble.compute_predictions(tta_outputs))
            member_probabilities.append(full_ensemble.compute_member_probabilities(tta_outputs))
        return ExhaustiveResult(
            cascade_result=CascadeResult.concatenate(cascade_results),
            full_ensemble=PredictionBatch.concatenate(full_predictions),
            member_probabilities=np.concatenate(member_probabilities, axis=1),
        )

    def _load_tiers(self) -> list[Tier]:
        """Build the two tiers that a manifest describes: the first members, then the full ensemble.

        A single member is one tier.
        """
        manifest = self.manifest
        settings = self._workspace.settings
        ancestor_selector = AncestorSelector(manifest.taxonomy, manifest.labels)
        if manifest.calibration is None:
            return [Tier(1, UncalibratedMember(manifest.members[0].has_sigmoid_outputs, ancestor_selector))]
        full_ensemble = CalibratedEnsemble(
            calibration=manifest.calibration,
            scorer=_load_scorer(self.model.full_scorer_path, manifest.calibration),
            ancestor_selector=ancestor_selector,
            mean=self.mean,
            max_taxon_error_rate=settings.taxon_error_rate,
        )
        if manifest.cascade is None:
            return [Tier(1, full_ensemble)]
        first_tier_ensemble = replace(
            full_ensemble,
            calibration=manifest.cascade.first_tier,
            scorer=_load_scorer(self.model.first_tier_scorer_path, manifest.cascade.first_tier),
        )
        escalated_ensemble = replace(full_ensemble, calibration=manifest.cascade.escalated)
        has_more_members = len(manifest.members) > FIRST_TIER_MEMBER_COUNT
        has_more_views = any(member.views != "whole" for member in manifest.members)
        # Without novelty, the gate could not tell an easy image from one that is unlike every class.
        has_gate = settings.cascade and manifest.cascade.first_tier.has_novelty
        can_exit_early = has_gate and (has_more_members or has_more_views)
        exit_gate = manifest.cascade.gates[self.mean] if can_exit_early else None
        return [
            Tier(FIRST_TIER_MEMBER_COUNT, first_tier_ensemble, exit_gate=exit_gate),
            Tier(len(manifest.members), full_ensemble, escalated_ensemble),
        ]

    def _predict_chunk(self, chunk: TierOutputs, tta_outputs: EnsembleOutputs | None = None) -> CascadeResult:
        """Pass `chunk` through the tiers. With `tta_outputs` for the whole chunk, no member runs again."""
        first_tier_predictions = self.tiers[0].ensemble.compute_predictions(chunk.member_outputs)
        served = first_tier_predictions
        routes = np.full(chunk.image_count, Route.ALL_MEMBERS, _ROUTE_DTYPE)
        for previous_tier, tier in pairwise(self.tiers):
            if previous_tier.exit_gate is not None:
                gate_routes = self._assign_routes(previous_tier.exit_gate, served, chunk)
                routes = np.where(routes == Route.EARLY_EXIT, routes, gate_routes)
            pending_rows = np.flatnonzero(routes != Route.EARLY_EXIT)
            if not len(pending_rows):
                break
            if tta_outputs is None:
                outputs = self.member_runner.run_tta(
                    chunk.select_images(pending_rows), range(tier.member_count)
                )
            else:
                outputs = select_output_rows(tta_outputs[: tier.member_count], pending_rows)
            is_escalated = routes[pending_rows] == Route.ESCALATED
            for ensemble, mask in (
                (tier.escalated_ensemble or tier.ensemble, is_escalated),
                (tier.ensemble, ~is_escalated),
            ):
                if mask.any():
                    predictions = ensemble.compute_predictions(select_output_rows(outputs, mask))
                    served = served.replace_rows(pending_rows[mask], predictions)
        return CascadeResult(served, first_tier_predictions, routes)

    def _assign_routes(self, gate: ExitGate, predictions: PredictionBatch, chunk: TierOutputs) -> np.ndarray:
        """Return (images,) routes: escalated if `gate` fails, and otherwise early exit or spot check."""
        # The draw is a hash of the pixels, so that neither batching nor a replay changes an image's route.
        plain_view = self.member_runner.build_plain_view(chunk.view_builder, self.manifest.members[0])
        uniform_draws = np.array([zlib.crc32(pixels) for pixels in plain_view]) / 2**32
        is_spot_check = uniform_draws < self._workspace.settings.audit_share
        confident_routes = np.where(is_spot_check, Route.SPOT_CHECK, Route.EARLY_EXIT)
        return np.where(compute_early_exit_mask(gate, predictions), confident_routes, Route.ESCALATED)
