"""Out-of-distribution (OOD) detection: how unlike every learned class an image is."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from taxastream.inference.backends.base import MemberOutputs
from taxastream.inference.combination import compute_uncertainty
from taxastream.models.manifest import Calibration

# An image whose OOD score exceeds that of this share of the validation images gets the taxon "unknown".
UNKNOWN_NOVELTY_THRESHOLD = 0.99


class MahalanobisScorer:
    """Measures the distance to the nearest class in the embedding spaces of some members.

    Its tensors are `INDEX.centre` (features,), `INDEX.whitening` (features, features) and the whitened
    `INDEX.means` (classes, features), for each member index.
    """

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._stored_tensors = dict(tensors)
        # In float32, the last digits of a matrix product depend on the number of images in the batch.
        self._float64_tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
        self._member_indexes = sorted({int(name.partition(".")[0]) for name in tensors})

    @classmethod
    def fit_to_embeddings(
        cls, embeddings_by_member: Mapping[int, np.ndarray], classes: np.ndarray
    ) -> MahalanobisScorer:
        """Fit on (images, features) embeddings. A class absent from the (images,) `classes` gets no mean."""
        _, classes = np.unique(classes, return_inverse=True)
        tensors = {}
        for member_index, embeddings in embeddings_by_member.items():
            centre = embeddings.mean(axis=0)
            directions = _normalize_embeddings(embeddings, centre)
            class_means = np.zeros((classes.max() + 1, embeddings.shape[1]))
            np.add.at(class_means, classes, directions / np.bincount(classes)[classes, None])
            residuals = directions - class_means[classes]
            variances, eigenvectors = np.linalg.eigh(residuals.T @ residuals / len(classes))
            # The covariance is shrunk halfway to a sphere, since there may be fewer images than features.
            whitening = eigenvectors / np.sqrt(variances + variances.mean() + 1e-6)
            member_tensors = {"centre": centre, "whitening": whitening, "means": class_means @ whitening}
            for name, tensor in member_tensors.items():
                tensors[f"{member_index}.{name}"] = np.ascontiguousarray(tensor, np.float32)
        return cls(tensors)

    @classmethod
    def load_tensors(cls, path: Path) -> MahalanobisScorer:
        return cls(safetensors.numpy.load_file(path))

    def save_tensors(self, path: Path) -> None:
        path.write_bytes(safetensors.numpy.save(self._stored_tensors))

    def compute_distances(self, member_outputs: Sequence[MemberOutputs]) -> np.ndarray:
        """Return (images,): the log of the squared distance, averaged over members, to the nearest class."""
        log_distances = []
        for member_index in self._member_indexes:
            centre = self._float64_tensors[f"{member_index}.centre"]
            whitening = self._float64_tensors[f"{member_index}.whitening"]
            class_means = self._float64_tensors[f"{member_index}.means"]
            points = _normalize_embeddings(member_outputs[member_index].embeddings, centre) @ whitening
            point_norms = (points**2).sum(axis=1, keepdims=True)
            squared_distances = point_norms - 2 * points @ class_means.T + (class_means**2).sum(axis=1)
            log_distances.append(np.log(squared_distances.clip(min=1e-6)))
        return np.mean(log_distances, axis=0).min(axis=1)


def compute_novelty(
    distances: np.ndarray, member_probabilities: np.ndarray, calibration: Calibration
) -> np.ndarray:
    """Return (images,): the share of the validation images that had a lower OOD score.

    Args:
        distances: (images,), from `MahalanobisScorer.compute_distances`.
        member_probabilities: (members, images, classes).
    """
    ood_scores = distances + calibration.uncertainty_weight * compute_uncertainty(member_probabilities)
    quantiles = calibration.ood_score_quantiles
    return np.interp(ood_scores, quantiles, np.linspace(0, 1, len(quantiles)))


def _normalize_embeddings(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the unit vectors from `centre` to each row of `embeddings`."""
    offsets = embeddings - centre
    return offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-9)
