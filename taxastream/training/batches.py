"""Which images each training step sees, and the targets that it fits."""

import numpy as np

from taxastream.training.job import MemberJob
from taxastream.training.recipe import Stage
from taxastream_taxonomy.smoothing import ContextualSmoother


class BatchSampler:
    """Each batch depends only on the seed and the step, so workers agree and a resumed run is identical."""

    def __init__(self, classes: np.ndarray, stage: Stage, seed: list[int]) -> None:
        self._seed = seed
        self._batch_size = stage.batch_size
        image_weights = np.bincount(classes)[classes] ** -stage.balance
        self._cumulative_weights = np.cumsum(image_weights) * len(classes) / image_weights.sum()
        self._cached_epoch = -1
        self._cached_order = np.empty(0, dtype=int)

    def sample_batch(self, step: int) -> np.ndarray:
        """Return (batch_size,) indexes into `classes`. A batch may span two epochs."""
        epoch_length = len(self._cumulative_weights)
        image_indexes = []
        for position in range(step * self._batch_size, (step + 1) * self._batch_size):
            epoch, offset = divmod(position, epoch_length)
            image_indexes.append(self._get_epoch_order(epoch)[offset])
        return np.array(image_indexes)

    def _get_epoch_order(self, epoch: int) -> np.ndarray:
        if epoch != self._cached_epoch:
            rng = np.random.default_rng([*self._seed, epoch])
            # Systematic sampling repeats an image only as often as its weight requires.
            sample_points = np.arange(len(self._cumulative_weights)) + rng.uniform(1e-3, 1 - 1e-3)
            self._cached_order = rng.permutation(np.searchsorted(self._cumulative_weights, sample_points))
            self._cached_epoch = epoch
        return self._cached_order


class TargetEncoder:
    """Encodes classes as a member's one-hot, uniformly smoothed or contextually smoothed targets."""

    def __init__(self, job: MemberJob, stage: Stage) -> None:
        image_set = job.get_stage_images(stage)
        self._member = job.member
        self._class_count = len(image_set.labels)
        self._smoother = ContextualSmoother(job.taxonomy, image_set.labels, job.member.smoothing)
        self._class_weights = np.ones(self._class_count)
        if stage.class_weights:
            class_sizes = np.bincount(image_set.classes, minlength=self._class_count).clip(min=1)
            self._class_weights = len(image_set.rows) / (self._class_count * class_sizes)

    def encode_classes(self, classes: np.ndarray) -> np.ndarray:
        """Map (images,) classes to (images, classes) float32 targets, scaled by any class weight."""
        if self._member.target == "contextual":
            targets = self._smoother.build_targets(classes)
        else:
            smoothing = self._member.smoothing if self._member.target == "uniform" else 0.0
            is_true_class = classes[:, None] == np.arange(self._class_count)
            targets = np.where(is_true_class, 1 - smoothing, smoothing / (self._class_count - 1))
        return (targets * self._class_weights[classes, None]).astype(np.float32)
