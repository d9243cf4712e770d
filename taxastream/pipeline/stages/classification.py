"""Stage 3, classify: runs a model's cascade on every region of a decoded batch."""

from dataclasses import dataclass

from taxastream.inference.cascade import Cascade, CascadeResult
from taxastream.media.decoding import DecodedImage
from taxastream.models.manifest import Manifest
from taxastream.pipeline.rejects import RejectedInput
from taxastream.pipeline.stages.decoding import DecodedBatch, DecodedInput


@dataclass(frozen=True, slots=True)
class ClassifiedInput:
    decoded: DecodedInput
    result_slice: slice
    """Selects this input's regions from the arrays of `ClassifiedBatch.result`."""


@dataclass(frozen=True)
class ClassifiedBatch:
    inputs: list[ClassifiedInput]
    rejects: list[RejectedInput]
    manifest: Manifest | None
    """None if there is no model."""
    result: CascadeResult | None
    """None if no input has a region, as when a detector has found no animal in any frame."""


def classify_batch(batch: DecodedBatch, cascade: Cascade | None) -> ClassifiedBatch:
    regions: list[DecodedImage] = []
    classified_inputs = []
    for decoded in batch.inputs:
        start_index = len(regions)
        regions += decoded.regions
        classified_inputs.append(ClassifiedInput(decoded, slice(start_index, len(regions))))
    if cascade is None:
        return ClassifiedBatch(classified_inputs, batch.rejects, manifest=None, result=None)
    result = cascade.predict(regions) if regions else None
    return ClassifiedBatch(classified_inputs, batch.rejects, cascade.manifest, result)
