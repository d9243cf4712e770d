"""Fits the head of a frozen network in closed form, by ridge regression on its embeddings."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from taxastream.errors import UserError
from taxastream.models.network import Network
from taxastream.training.batches import TargetEncoder
from taxastream.training.job import MemberJob
from taxastream.training.recipe import Stage
from taxastream.training.splits import order_round_robin_by_class

# Targets lie in 0..1. Times this, they are logits that need a temperature near 1.
_LOGIT_SCALE = 12.0
_PSEUDO_LABEL_WEIGHT = 0.3
_STANDARDIZATION_IMAGE_COUNT = 256
_STD_FLOOR_SHARE = 1e-3


class RidgeRegression:
    """Accumulates weighted moments, so that memory does not grow with the number of images."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        self._weight_sum = 0.0
        self._feature_sums = np.zeros(feature_count)
        self._target_sums = np.zeros(class_count)
        self._feature_products = np.zeros((feature_count, feature_count))
        self._cross_products = np.zeros((feature_count, class_count))

    def add_batch(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add (images, features) with their (images, classes) targets and (images,) weights."""
        weighted_features = features.T.astype(np.float64) * weights
        self._weight_sum += weights.sum()
        self._feature_sums += weighted_features.sum(axis=1)
        self._target_sums += weights @ targets
        self._feature_products += weighted_features @ features
        self._cross_products += weighted_features @ targets

    def solve_coefficients(self, relative_penalty: float, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (features, classes) coefficients and the (classes,) intercepts.

        Args:
            relative_penalty: As a share of the total variance of the features.
            prior: The coefficients are shrunk towards the multiple of these that fits best. So an inherited
                head keeps what the new images do not contradict, and a random one has almost no effect.
        """
        feature_means = self._feature_sums / self._weight_sum
        target_means = self._target_sums / self._weight_sum
        covariance = self._feature_products / self._weight_sum - np.outer(feature_means, feature_means)
        cross_covariance = self._cross_products / self._weight_sum - np.outer(feature_means, target_means)
        prior_variance = np.sum(prior * (covariance @ prior))
        prior_scale = max(0.0, np.sum(prior * cross_covariance) / prior_variance) if prior_variance else 0.0
        penalty = max(relative_penalty * np.trace(covariance), 1e-12)
        coefficients = np.linalg.solve(
            covariance + penalty * np.eye(len(covariance)), cross_covariance + penalty * prior_scale * prior
        )
        return coefficients, target_means - feature_means @ coefficients


class HeadFitter:
    """Runs a stage whose `optimiser` is "ridge". Each epoch shows every image in another orientation."""

    def __init__(self, network: Network, job: MemberJob, stage: Stage, device: torch.device) -> None:
        if not isinstance(network.head, nn.Linear):
            raise UserError(
                f'{job.member.name} has no single linear head, which `optimiser = "ridge"` needs.'
            )
        self._network = network.eval()
        self._stage = stage
        self._device = device
        self._is_upright = job.preprocessing.is_upright
        self._image_set = job.get_stage_images(stage)
        self._pixels = self._image_set.map_pixels(job.member.size_px)
        self._target_encoder = TargetEncoder(job, stage)
        self._regression = RidgeRegression(network.head.in_features, network.head.out_features)

        labelled_classes = job.image_sets[stage.data].classes
        class_weights = np.bincount(labelled_classes)[labelled_classes] ** -stage.balance
        self._weights = np.full(len(self._image_set.rows), _PSEUDO_LABEL_WEIGHT)
        self._weights[: len(labelled_classes)] = class_weights / class_weights.mean()
        # If time runs out during the first epoch, the images that were seen are people's, of every class.
        self._order = np.concatenate(
            [
                order_round_robin_by_class(labelled_classes),
                len(labelled_classes)
                + order_round_robin_by_class(self._image_set.classes[len(labelled_classes) :]),
            ]
        )
        orientation_count = 2 if self._is_upright else 8
        self.view_count = min(job.count_steps(stage) * stage.batch_size, orientation_count * len(self._order))

    def accumulate_batches(self) -> Iterator[int]:
        """Embed `view_count` views in batches, and yield the size of each. The caller may stop early."""
        if self._network.has_block_pooling and not self._network.feature_mean.any():
            self._standardize_features()
        batch_size = self._stage.batch_size
        for epoch, epoch_start in enumerate(range(0, self.view_count, len(self._order))):
            epoch_order = self._order[: self.view_count - epoch_start]
            for batch in np.split(epoch_order, range(batch_size, len(epoch_order), batch_size)):
                targets = self._target_encoder.encode_classes(self._image_set.classes[batch])
                self._regression.add_batch(self._embed_images(batch, epoch), targets, self._weights[batch])
                yield len(batch)

    def write_head(self) -> None:
        """Replace the network's head with the solution for the batches so far."""
        head = self._network.head
        prior = head.weight.detach().cpu().numpy().T.astype(np.float64)
        coefficients, intercepts = self._regression.solve_coefficients(
            self._stage.weight_decay / self._weights.sum(), prior
        )
        with torch.no_grad():
            head.weight.copy_(torch.from_numpy(_LOGIT_SCALE * coefficients.T))
            head.bias.copy_(torch.from_numpy(_LOGIT_SCALE * intercepts))

    def _standardize_features(self) -> None:
        """Set the network's buffers so that each block statistic has mean 0 and variance 1 on a sample."""
        sample = np.random.default_rng(0).permutation(len(self._order))[:_STANDARDIZATION_IMAGE_COUNT]
        batch_size = self._stage.batch_size
        batches = np.split(sample, range(batch_size, len(sample), batch_size))
        embeddings = torch.from_numpy(np.concatenate([self._embed_images(batch, 0) for batch in batches]))
        statistics = embeddings.to(self._device) / self._network.feature_scale
        self._network.feature_mean.copy_(statistics.mean(dim=0))
        # The floor keeps a channel that is constant on the sample from being amplified without bound.
        self._network.feature_std.copy_(statistics.std(dim=0) + _STD_FLOOR_SHARE * statistics.std())

    def _embed_images(self, batch: np.ndarray, epoch: int) -> np.ndarray:
        """Return (images, features) for the orientation of `epoch`. The first four are those of TTA."""
        pixels = self._pixels[self._image_set.rows[batch]]
        if not self._is_upright:
            pixels = np.rot90(pixels, epoch, axes=(1, 2))
        if (epoch + epoch // 4) % 2:
            pixels = pixels[:, :, ::-1]
        with torch.no_grad():
            _, embeddings = self._network(torch.from_numpy(pixels.copy()).to(self._device))
        return embeddings.cpu().numpy()
