"""What the user tells an import, and what the reader of each foreign format returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from taxastream.errors import UserError
from taxastream.exchange.input_spec import InputSpec, Runtime

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import Tensor

OutputKind = Literal["logits", "probabilities", "sigmoid_logits", "sigmoid_probabilities"]


@dataclass(frozen=True, kw_only=True)
class SourceOverrides:
    """The facts that a source may lack. Each takes precedence over what the source states."""

    labels: list[str] | None = None
    input_spec: InputSpec | None = None
    output_kind: OutputKind | None = None
    architecture: str | None = None

    def select_labels(self, source_labels: list[str] | None, source_name: str) -> list[str]:
        labels = self.labels or source_labels
        if not labels:
            raise UserError(
                f"{source_name} does not name its classes. "
                "Pass --labels FILE, with one label per line in the order of the model's outputs."
            )
        return labels


@dataclass(frozen=True)
class OnnxWeights:
    graph: ModelProto
    output_kind: OutputKind
    output_name: str


@dataclass(frozen=True)
class TimmWeights:
    architecture: str
    state_dict: Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class ForeignModel:
    name: str
    """Shared with the model, so it holds no path."""
    weights: OnnxWeights | TimmWeights
    labels: list[str]
    input_spec: InputSpec
    runtime: Runtime = "torchvision"
    license: str | None = None


def reject_detector(source: str | Path, evidence: str) -> NoReturn:
    raise UserError(
        f"{source} is a detector ({evidence}), and only classifiers can be imported. Run the detector "
        "with its own tool, and leave its MegaDetector JSON file beside the frames (docs/instruments.md)."
    )


def reject_backbone(source: str | Path) -> NoReturn:
    raise UserError(
        f"{source} is a backbone: it has no classes, so it cannot classify. To train a classifier on a timm "
        "backbone, name it as a member's `model` in a recipe (docs/training.md), and run `taxastream train`."
    )
