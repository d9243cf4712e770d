"""Runs the members on images: the first tier on the plain view, then any member on all its TTA views."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, logsumexp

from taxastream.inference.backends.base import Backend, MemberOutputs
from taxastream.media.decoding import DecodedImage
from taxastream.media.preprocessing import Preprocessing
from taxastream.media.tta import VIEW_COUNTS, TtaBatchBuilder
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT, Architecture, compute_input_px

# Bounds the memory of one chunk: some hundreds of small crops, or some tens of frames.
_MAX_CHUNK_PIXELS = 24_000_000

type EnsembleOutputs = list[MemberOutputs]
"""One entry per member, all over the same images."""


@dataclass(frozen=True)
class TierOutputs:
    """The first tier's outputs for a chunk of images, with the views that later tiers can reuse."""

    view_builder: TtaBatchBuilder
    member_outputs: EnsembleOutputs

    @property
    def image_count(self) -> int:
        return len(self.member_outputs[0].logits)

    def select_images(self, rows: np.ndarray) -> TierOutputs:
        return TierOutputs(
            self.view_builder.select_images(rows), select_output_rows(self.member_outputs, rows)
        )


class MemberRunner:
    def __init__(
        self,
        architectures: Sequence[Architecture],
        backends: Sequence[Backend],
        preprocessing: Preprocessing,
        max_chunk_pixels: int = _MAX_CHUNK_PIXELS,
    ) -> None:
        self.architectures = architectures
        self.backends = backends
        self.input_px = compute_input_px(architectures)
        self.largest_member_px = max(member.size_px for member in architectures)
        self.max_chunk_pixels = max_chunk_pixels
        self._preprocessing = preprocessing

    def run_first_tier(self, images: Iterable[DecodedImage]) -> Iterator[TierOutputs]:
        """Yield the outputs for the plain view chunk by chunk, so that `images` can decode lazily."""
        chunk: list[DecodedImage] = []
        pixel_count = 0
        for image in images:
            chunk.append(image)
            pixel_count += image.image.width * image.image.height + self.largest_member_px**2
            if pixel_count >= self.max_chunk_pixels:
                yield self._run_first_tier_on_chunk(chunk)
                chunk = []
                pixel_count = 0
        if chunk:
            yield self._run_first_tier_on_chunk(chunk)

    def run_tta(self, first_tier: TierOutputs, member_indexes: Sequence[int] = ()) -> EnsembleOutputs:
        """Return the mean over all views for each of `member_indexes`, or by default for every member."""
        return [
            self._run_member_tta(index, first_tier) for index in member_indexes or range(len(self.backends))
        ]

    def run_first_tier_and_tta(
        self, images: Iterable[DecodedImage], member_indexes: Sequence[int] = ()
    ) -> tuple[EnsembleOutputs, EnsembleOutputs]:
        """Return the outputs of `run_first_tier` and of `run_tta` for all `images`, which is not empty."""
        first_tier_chunks = []
        tta_chunks = []
        for first_tier in self.run_first_tier(images):
            first_tier_chunks.append(first_tier.member_outputs)
            tta_chunks.append(self.run_tta(first_tier, member_indexes))
        return _concatenate_chunk_outputs(first_tier_chunks), _concatenate_chunk_outputs(tta_chunks)

    def build_plain_view(self, view_builder: TtaBatchBuilder, member: Architecture) -> np.ndarray:
        """Return the (images, height, width, 3) input of `member`, which `view_builder` caches."""
        return view_builder.build_plain_view(member.size_px, member.get_preprocessing(self._preprocessing))

    def _run_first_tier_on_chunk(self, images: list[DecodedImage]) -> TierOutputs:
        view_builder = TtaBatchBuilder(images, self._preprocessing)
        first_tier_members = self.architectures[:FIRST_TIER_MEMBER_COUNT]
        member_outputs = [
            backend.run_inference(self.build_plain_view(view_builder, member))
            for member, backend in zip(first_tier_members, self.backends, strict=False)
        ]
        return TierOutputs(view_builder, member_outputs)

    def _run_member_tta(self, member_index: int, first_tier: TierOutputs) -> MemberOutputs:
        """Average one member over its views, reusing the plain view's outputs if it is in the first tier."""
        member = self.architectures[member_index]
        # Resizing the whole chunk here caches the result for every member of this size.
        self.build_plain_view(first_tier.view_builder, member)
        image_count = first_tier.image_count
        images_per_call = max(1, self.max_chunk_pixels // (VIEW_COUNTS[member.views] * member.size_px**2))
        averaged_outputs = []
        for start in range(0, image_count, images_per_call):
            rows = np.arange(start, min(start + images_per_call, image_count))
            pending_views = first_tier.view_builder.select_images(rows).build_views(
                member.size_px, member.views, member.get_preprocessing(self._preprocessing)
            )
            view_outputs = []
            if member_index < FIRST_TIER_MEMBER_COUNT:
                view_outputs.append(first_tier.member_outputs[member_index].select_images(rows))
                pending_views = pending_views[1:]
            if pending_views:
                view_outputs.append(self.backends[member_index].run_inference(np.concatenate(pending_views)))
            averaged_outputs.append(_average_over_views(MemberOutputs.concatenate(view_outputs), len(rows)))
        return MemberOutputs.concatenate(averaged_outputs)


def select_output_rows(ensemble_outputs: EnsembleOutputs, rows: np.ndarray) -> EnsembleOutputs:
    """Keep the images at `rows`, given as indexes or as a mask, for every member."""
    return [outputs.select_images(rows) for outputs in ensemble_outputs]


def stack_member_logits(ensemble_outputs: EnsembleOutputs) -> np.ndarray:
    """Return (members, images, classes)."""
    return np.stack([outputs.logits for outputs in ensemble_outputs])


def _average_over_views(view_outputs: MemberOutputs, image_count: int) -> MemberOutputs:
    """Reduce (views * images, ...) outputs, in view order, to log mean probabilities and mean embeddings."""
    logits = view_outputs.logits.reshape(-1, image_count, view_outputs.logits.shape[1])
    embeddings = view_outputs.embeddings.reshape(len(logits), image_count, view_outputs.embeddings.shape[1])
    log_mean_probabilities = logsumexp(log_softmax(logits, axis=2), axis=0, b=1 / len(logits))
    return MemberOutputs(log_mean_probabilities, embeddings.mean(axis=0))


def _concatenate_chunk_outputs(chunk_outputs: Sequence[EnsembleOutputs]) -> EnsembleOutputs:
    return [MemberOutputs.concatenate(member_chunks) for member_chunks in zip(*chunk_outputs, strict=True)]
