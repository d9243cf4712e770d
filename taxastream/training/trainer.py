"""Trains one member through the stages of its recipe, alone or as one rank of a process group."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from timm.optim import RMSpropTF
from torch import distributed, nn

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.hardware import has_native_bf16
from taxastream.models.metrics import compute_macro_f1, compute_top_k_accuracy
from taxastream.models.network import Network
from taxastream.training.augmentation import DRAWS_PER_IMAGE, augment_batch
from taxastream.training.batches import BatchSampler, TargetEncoder
from taxastream.training.job import MemberJob
from taxastream.training.recipe import Stage
from taxastream.training.ridge import HeadFitter
from taxastream.training.step import TrainingStep

_WARM_UP_FRACTION = 0.05
_VALIDATION_BATCH_SIZE = 64
# Reading the loss makes the host wait for a GPU, so it is sampled.
_LOSS_SAMPLE_INTERVAL_STEPS = 8
_LOSS_SMOOTHING = 0.2
# The stored names of the fields of `TrainingProgress`, in order.
_PROGRESS_KEYS = ("stage", "step", "done", "images_seen", "loss", "scores", "stale_validations", "rate_cuts")

type Checkpoint = dict[str, Any]
type StepCallback = Callable[[float], None]


@dataclass
class TrainingProgress:
    """A trainer's position. All but `stage_index` and `seen_image_count` start again with each stage."""

    stage_index: int = 0
    step: int = 0
    """In a ridge stage, the number of views that were embedded."""
    completed_fraction: float = 0.0
    """Of the stage, in steps or in time, whichever is further."""
    seen_image_count: int = 0
    smoothed_loss: float = 0.0
    validation_scores: list[float] = field(default_factory=list)
    stale_validation_count: int = 0
    rate_cut_count: int = 0


class MemberTrainer:
    optimizer: torch.optim.Optimizer | None = None
    """That of the current stage. A ridge stage has none."""

    def __init__(
        self,
        job: MemberJob,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Start from `checkpoint` if there is one, and otherwise from the job's initial weights."""
        self._job = job
        self._device = device
        self._clock = clock
        self._use_bf16 = has_native_bf16(device.type) and (device.type == "cuda" or job.member.bf16_on_cpu)
        self._rank = distributed.get_rank() if distributed.is_initialized() else 0
        self._world_size = distributed.get_world_size() if distributed.is_initialized() else 1

        self.progress = TrainingProgress()
        self._best_weights: dict[str, torch.Tensor] | None = None
        self._resumed_optimizer_state: dict[str, Any] | None = None
        if checkpoint:
            self.progress = TrainingProgress(*(checkpoint["progress"][key] for key in _PROGRESS_KEYS))
            self._best_weights = checkpoint["best"]
            self._resumed_optimizer_state = checkpoint["optimiser"]

        self._head_labels = job.image_sets[job.stages[self.progress.stage_index].data].labels
        torch.manual_seed(job.recipe.seed * 1000 + job.member_index)
        self.network = Network(job.member, len(self._head_labels))
        if checkpoint:
            self.network.load_state_dict(checkpoint["network"])
        elif job.initial_weights_path:
            # Pretrained weights have no head.
            self.network.load_state_dict(load_file(job.initial_weights_path), strict=False)

    def run_stages(self, deadline: float | None = None, after_step: StepCallback | None = None) -> None:
        """Train to the end of the recipe, compressing its schedule if needed to end at `deadline`.

        Args:
            deadline: In Unix time.
            after_step: Receives the Unix time. All ranks receive the same value, so they can act together.
        """
        stages = self._job.stages
        while True:
            stage_deadline = None if deadline is None else self._compute_stage_deadline(deadline)
            stage = stages[self.progress.stage_index]
            self._prepare_network(stage)
            run_stage = self._run_ridge_stage if stage.optimiser == "ridge" else self._run_gradient_stage
            run_stage(stage, stage_deadline, after_step)
            if self.progress.stage_index == len(stages) - 1:
                return
            self.progress = TrainingProgress(
                stage_index=self.progress.stage_index + 1, seen_image_count=self.progress.seen_image_count
            )

    def create_checkpoint(self) -> Checkpoint:
        return {
            "progress": dict(zip(_PROGRESS_KEYS, astuple(self.progress), strict=True)),
            "network": self.network.state_dict(),
            "optimiser": self.optimizer.state_dict() if self.optimizer else None,
            "best": self._best_weights,
        }

    def _compute_stage_deadline(self, deadline: float) -> float:
        """Give the current stage a share of the time until `deadline`, in proportion to its steps left."""
        current_stage, *later_stages = self._job.stages[self.progress.stage_index :]
        current_step_count = self._job.count_steps(current_stage) * (1 - self.progress.completed_fraction)
        later_step_count = sum(self._job.count_steps(stage) for stage in later_stages)
        now = self._read_shared_time()
        return now + (deadline - now) * current_step_count / max(current_step_count + later_step_count, 1e-9)

    def _prepare_network(self, stage: Stage) -> None:
        """Give the network a head for the stage's classes, and move it to the device."""
        labels = self._job.image_sets[stage.data].labels
        if labels != self._head_labels:
            self.network.reset_head(len(labels))
            self._head_labels = labels
        self.network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _run_ridge_stage(
        self, stage: Stage, stage_deadline: float | None, after_step: StepCallback | None
    ) -> None:
        """Fit the head. Its sums are in no checkpoint, so a resumed run starts the stage again."""
        progress = self.progress
        self.optimizer = None
        fitter = HeadFitter(self.network, self._job, stage, self._device)
        progress.seen_image_count -= progress.step
        progress.step = 0
        for view_count in fitter.accumulate_batches():
            progress.step += view_count
            progress.seen_image_count += view_count
            progress.completed_fraction = progress.step / fitter.view_count
            now = self._read_shared_time()
            if after_step:
                after_step(now)
            if stage_deadline is not None and now > stage_deadline:
                break
        fitter.write_head()
        progress.completed_fraction = 1.0

    def _run_gradient_stage(
        self, stage: Stage, stage_deadline: float | None, after_step: StepCallback | None
    ) -> None:
        progress = self.progress
        optimizer = self.optimizer = _create_optimizer(self.network, stage, self._job.member.learning_rate)
        train_on_step = self._prepare_steps(stage, optimizer)
        step_count = self._job.count_steps(stage)
        started_at = self._read_shared_time()
        start_fraction = progress.completed_fraction
        while progress.completed_fraction < 1:
            schedule_factor = _compute_schedule_factor(stage, progress.completed_fraction)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule_factor / 10**progress.rate_cut_count

            loss = train_on_step(progress.step)
            if progress.step % _LOSS_SAMPLE_INTERVAL_STEPS == 0:
                loss_weight = _LOSS_SMOOTHING if progress.step else 1
                progress.smoothed_loss += (loss.item() - progress.smoothed_loss) * loss_weight
            progress.step += 1
            progress.seen_image_count += stage.batch_size

            now = self._read_shared_time()
            time_fraction = 0.0
            if stage_deadline is not None:
                stage_duration_s = max(stage_deadline - started_at, 1e-3)
                time_fraction = start_fraction + (1 - start_fraction) * (now - started_at) / stage_duration_s
            progress.completed_fraction = min(1.0, max(progress.step / step_count, time_fraction))

            if self._is_validation_due(stage):
                self._record_validation_score(stage, self._compute_validation_score(stage))
            if after_step:
                after_step(now)
        if self._best_weights:
            self.network.load_state_dict(self._best_weights)
            self._best_weights = None

    def _prepare_steps(self, stage: Stage, optimizer: torch.optim.Optimizer) -> Callable[[int], torch.Tensor]:
        """Return a function that trains one step and returns its loss."""
        job = self._job
        image_set = job.get_stage_images(stage)
        self.network.train()
        if self._resumed_optimizer_state:
            optimizer.load_state_dict(self._resumed_optimizer_state)
            self._resumed_optimizer_state = None
        training_step = TrainingStep(
            nn.parallel.DistributedDataParallel(self.network) if self._world_size > 1 else self.network,
            optimizer,
            partial(augment_batch, limits=job.recipe.augmentation, preprocessing=job.preprocessing),
            use_bf16=self._use_bf16,
            should_compile=job.recipe.compile,
        )

        seed = [job.recipe.seed, job.member_index, self.progress.stage_index]
        sampler = BatchSampler(image_set.classes, stage, seed)
        target_encoder = TargetEncoder(job, stage)
        pixels = image_set.map_pixels(job.member.size_px)
        soft_targets = None
        if job.soft_targets_path and stage.data == "train":
            soft_targets = np.load(job.soft_targets_path, mmap_mode="r")
        rank_shard = slice(self._rank, None, self._world_size)

        def train_on_step(step: int) -> torch.Tensor:
            # Every rank draws the whole batch and takes its shard, so the number of ranks changes nothing.
            batch = sampler.sample_batch(step)[rank_shard]
            draws = np.random.default_rng([*seed, step, 1]).uniform(
                -1, 1, (stage.batch_size, DRAWS_PER_IMAGE)
            )
            return training_step.train_on_batch(
                pixels[image_set.rows[batch]],
                draws[rank_shard].astype(np.float32),
                target_encoder.encode_classes(image_set.classes[batch]),
                None if soft_targets is None else soft_targets[batch].astype(np.float32),
            )

        return train_on_step

    def _is_validation_due(self, stage: Stage) -> bool:
        if not stage.validate_every:
            return False
        interval_steps = self._job.count_steps(stage, stage.validate_every)
        return self.progress.completed_fraction == 1 or self.progress.step % interval_steps == 0

    def _compute_validation_score(self, stage: Stage) -> float:
        """Return rank 0's score on the validation images, by the metric `stage.best_by`."""
        image_set = self._job.image_sets["validation"]
        pixels = image_set.map_pixels(self._job.member.size_px)
        batch_logits = []
        self.network.eval()
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            for start in range(0, len(image_set.rows), _VALIDATION_BATCH_SIZE):
                batch_pixels = pixels[image_set.rows[start : start + _VALIDATION_BATCH_SIZE]]
                batch_logits.append(self.network(torch.from_numpy(batch_pixels).to(self._device))[0])
        self.network.train()
        logits = torch.cat(batch_logits).float().cpu().numpy()
        if stage.best_by == "top3":
            score = compute_top_k_accuracy(image_set.classes, logits, 3)
        else:
            score = compute_macro_f1(image_set.classes, logits.argmax(axis=1))
        return self._broadcast_from_rank_zero(score)

    def _record_validation_score(self, stage: Stage, score: float) -> None:
        """Keep the best weights. On a plateau, cut the learning rate, or end the stage after the last cut."""
        progress = self.progress
        if score > max(progress.validation_scores, default=-1):
            self._best_weights = copy.deepcopy(self.network.state_dict())
            progress.stale_validation_count = 0
        else:
            progress.stale_validation_count += 1
        progress.validation_scores.append(score)
        if progress.stale_validation_count == stage.patience:
            progress.stale_validation_count = 0
            if progress.rate_cut_count == stage.rate_cuts:
                progress.completed_fraction = 1.0
            else:
                progress.rate_cut_count += 1

    def _read_shared_time(self) -> float:
        """Return rank 0's Unix time."""
        return self._broadcast_from_rank_zero(self._clock.now().timestamp())

    def _broadcast_from_rank_zero(self, value: float) -> float:
        """Return rank 0's `value`. Ranks that branched on different values would deadlock."""
        if self._world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device=self._device)
        distributed.broadcast(tensor, src=0)
        return tensor.item()


def _create_optimizer(network: Network, stage: Stage, default_learning_rate: float) -> torch.optim.Optimizer:
    """Create the stage's optimizer. Each parameter group holds its peak learning rate under "peak"."""
    backbone_rate = stage.learning_rate or default_learning_rate
    head_rate = stage.head_learning_rate or backbone_rate
    head_parameter_names = network.head_parameter_names
    parameters_by_settings: dict[tuple[float, float], list[torch.Tensor]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        peak_rate = head_rate if name in head_parameter_names else backbone_rate
        weight_decay = stage.weight_decay if parameter.ndim > 1 else 0.0
        parameters_by_settings[peak_rate, weight_decay].append(parameter)
    parameter_groups = [
        {"params": parameters, "peak": peak_rate, "weight_decay": weight_decay}
        for (peak_rate, weight_decay), parameters in parameters_by_settings.items()
    ]
    if stage.optimiser == "adamw":
        return torch.optim.AdamW(parameter_groups, fused=True)
    if stage.optimiser == "rmsprop":
        # Inception's settings, which the learning rates in its papers assume.
        return RMSpropTF(parameter_groups, alpha=0.9, momentum=0.9, eps=1.0)
    return torch.optim.SGD(parameter_groups, momentum=0.9)


def _compute_schedule_factor(stage: Stage, completed_fraction: float) -> float:
    """Return the factor in 0..1 on the peak learning rate, at `completed_fraction` of the stage."""
    if stage.schedule == "linear":
        warm_up_factor = (completed_fraction + 1e-3) / _WARM_UP_FRACTION
        decay_factor = (1 - completed_fraction) / (1 - _WARM_UP_FRACTION)
        return min(warm_up_factor, decay_factor, 1.0)
    if stage.schedule == "cosine":
        return (1 + math.cos(math.pi * completed_fraction)) / 2
    return 1.0
