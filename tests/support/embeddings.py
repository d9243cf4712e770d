"""Stands in for the pretrained backbones, so that tests need neither torch nor the model hub."""

import numpy as np

from taxastream.embeddings import backbone
from taxastream.inference.backends.base import MemberOutputs
from taxastream.models.manifest import Architecture

_SIZE_PX = 40
_RING_COUNT = 10


class FakeBackboneBackend:
    """Embeds the mean colour and the edge strength in concentric rings."""

    precision = "fp32"

    def __init__(self):
        offsets_px = np.arange(_SIZE_PX) - (_SIZE_PX - 1) / 2
        radii_px = np.hypot(offsets_px[:, None], offsets_px)
        ring_indexes = (radii_px / (_SIZE_PX / 2) * _RING_COUNT).astype(int).clip(max=_RING_COUNT - 1)
        membership = np.eye(_RING_COUNT, dtype=np.float32)[ring_indexes.ravel()]
        self._ring_weights = membership / membership.sum(axis=0)

    def run_inference(self, pixels):
        levels = pixels.astype(np.float32) / 255
        grey = levels.mean(axis=3)
        edges = np.abs(4 * grey - sum(np.roll(grey, shift, axis) for shift in (-1, 1) for axis in (1, 2)))
        planes = [*np.moveaxis(levels, 3, 0), edges]
        features = np.hstack([plane.reshape(len(pixels), -1) @ self._ring_weights for plane in planes])
        return MemberOutputs(np.zeros((len(pixels), 1), np.float32), features)


def use_fake_backbone(monkeypatch):
    for kind in backbone.BACKBONES:
        monkeypatch.setitem(backbone.BACKBONES, kind, [Architecture(model=f"fake_{kind}", size_px=_SIZE_PX)])
    monkeypatch.setattr(backbone, "load_backbone_backend", lambda *_: FakeBackboneBackend())
