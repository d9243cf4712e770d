"""The schema of `manifest.json`, which describes a model version and is stored beside its weights."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from taxastream.core.settings import MeanType
from taxastream.core.toml_files import StrictModel
from taxastream.errors import UserError, check_format_version
from taxastream.media.decoding import MAX_SIDE_PX
from taxastream.media.input_transform import MAX_INPUT_SIDE_PX, InputTransform
from taxastream.media.preprocessing import Preprocessing
from taxastream.media.tta import ViewSet
from taxastream_taxonomy.lineages import Lineage, Taxonomy

MODEL_FORMAT = 2
# This many leading members form the cascade's first tier, which runs on every image.
FIRST_TIER_MEMBER_COUNT = 2
CHANCE_SIGNIFICANCE_LEVEL = 0.01


class DamagedManifestError(UserError):
    """A manifest is absent, is not JSON, or does not match the schema."""

    @property
    def cause(self) -> str:
        """The message without its remedy."""
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.cause}. Restore it from a backup, or train again."


class _AliasedModel(StrictModel):
    """A section of the manifest whose stored keys are the aliases of its fields."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Architecture(StrictModel):
    """An ensemble member apart from its weights. The fields are also recipe keys."""

    model: str = Field(pattern=r"^[\w.-]+$")
    """The name of a timm model."""
    size_px: int = Field(ge=32, le=1024)
    blocks: int | None = Field(default=None, ge=1)
    """Truncates a vision transformer, or a network with the `pooling` "blocks", to this many blocks."""
    # The default is not serialized, so that the keys of unfinished training runs stay valid.
    pooling: Literal["last", "blocks"] = Field(default="last", exclude_if=lambda pooling: pooling == "last")
    """With "blocks", the embedding is the spatial mean and standard deviation of each block's output."""
    views: ViewSet = "whole"
    judges_novelty: bool = True
    """Whether the member's embeddings contribute to the OOD score."""

    @property
    def name(self) -> str:
        return f"{self.model.partition('.')[0]}@{self.size_px}"

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of the member's input."""
        return self.size_px, self.size_px

    @property
    def is_imported(self) -> bool:
        """Whether the member must reproduce another runtime: from full-size images, and in FP32."""
        return False

    @property
    def is_onnx(self) -> bool:
        return False

    @property
    def has_embeddings(self) -> bool:
        return True

    @property
    def has_sigmoid_outputs(self) -> bool:
        """Whether the member's probabilities are independent, and need not sum to 1."""
        return False

    def get_preprocessing(self, model_preprocessing: Preprocessing) -> Preprocessing | InputTransform:
        """Return what makes the member's input, in a model that has `model_preprocessing`."""
        return model_preprocessing


class OnnxGraph(StrictModel):
    """How to feed an ONNX graph, and how to read its outputs."""

    layout: Literal["nchw", "nhwc"] = "nchw"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    mean: tuple[float, float, float] = (0, 0, 0)
    """The input is (level / 255 - mean) / std. Both are in RGB order, and grey uses their first entry."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)
    output_kind: Literal["logits", "probabilities", "sigmoid_logits", "sigmoid_probabilities"] = "logits"
    output_name: str | None = None
    """By default, the first output."""
    embedding_name: str | None = None
    class_indexes: tuple[NonNegativeInt, ...] | None = None
    """For each of the model's labels, its index in the output. By default, they are in the same order."""


class ExternalMember(Architecture):
    """A member that was trained for another model, whose preprocessing it keeps."""

    size_px: int = Field(ge=1, le=MAX_INPUT_SIDE_PX)
    """The longer side of the input."""
    preprocessing: InputTransform | Preprocessing
    onnx: OnnxGraph | None = None
    """With None, `model` is a timm model. Otherwise it is only a name."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.is_imported and self.views != "whole":
            raise ValueError("an imported member has only the view whole")
        if self.is_onnx and not self.is_imported:
            raise ValueError("an ONNX member needs an input transform as its preprocessing")
        return self

    @property
    def input_shape(self) -> tuple[int, int]:
        if isinstance(self.preprocessing, InputTransform):
            return self.preprocessing.height_px, self.preprocessing.width_px
        return super().input_shape

    @property
    def is_imported(self) -> bool:
        return isinstance(self.preprocessing, InputTransform)

    @property
    def is_onnx(self) -> bool:
        return self.onnx is not None

    @property
    def has_embeddings(self) -> bool:
        return self.onnx is None or self.onnx.embedding_name is not None

    @property
    def has_sigmoid_outputs(self) -> bool:
        return self.onnx is not None and self.onnx.output_kind.startswith("sigmoid")

    def get_preprocessing(self, model_preprocessing: Preprocessing) -> Preprocessing | InputTransform:
        return self.preprocessing


class RollUpPoint(StrictModel):
    """The validation error rate of the roll-up taxa at one threshold on an ancestor's probability."""

    threshold: float
    error_rate: float


class MeanCalibration(_AliasedModel):
    """The fitted parameters of one type of mean over the members."""

    weights: list[float]
    """One per member, summing to 1."""
    temperature: float
    roll_up_curve: list[RollUpPoint] = Field(alias="back_off")
    """In ascending order of threshold."""

    def find_roll_up_threshold(self, max_error_rate: float) -> float:
        """Return the lowest threshold that meets `max_error_rate`, or the highest one if none does."""
        for point in self.roll_up_curve:
            if point.error_rate <= max_error_rate:
                return point.threshold
        return self.roll_up_curve[-1].threshold


class Calibration(_AliasedModel):
    """The parameters that turn a group of members' logits into probabilities and novelty."""

    member_temperatures: list[float]
    means: dict[MeanType, MeanCalibration]
    uncertainty_weight: float = Field(alias="doubt_weight")
    """The OOD score is the distance to the nearest class plus the uncertainty times this weight."""
    ood_score_quantiles: list[float] = Field(alias="strangeness_quantiles")
    """Evenly spaced quantiles over the validation images. Empty if the group measures no novelty."""

    @property
    def has_novelty(self) -> bool:
        return bool(self.ood_score_quantiles)


class ExitGate(_AliasedModel):
    """The limits within which a tier's prediction is final."""

    rival_weights: list[float]
    """One per class: the factor by which its probability counts as uncertainty about another class."""
    max_uncertainty: float = Field(alias="most_doubt")
    max_novelty: float = Field(alias="most_novelty")


class CascadeCalibration(_AliasedModel):
    gates: dict[MeanType, ExitGate]
    first_tier: Calibration = Field(alias="quorum")
    escalated: Calibration = Field(alias="doubted")
    """The full ensemble's calibration, refitted on the hard images that the first tier escalates."""


class Manifest(StrictModel):
    format: int = MODEL_FORMAT
    version: str
    created_at: datetime
    labels: list[str]
    lineages: dict[str, Lineage]
    non_living: list[str]
    preprocessing: Preprocessing
    """Makes the input of each member that has no preprocessing of its own, and measures diameters."""
    members: list[ExternalMember | Architecture] = Field(min_length=1)
    mean: MeanType
    calibration: Calibration | None
    """The full ensemble's calibration, fitted on all validation images. An import starts without one."""
    cascade: CascadeCalibration | None
    """None with one member."""
    scores: dict[str, float]
    """Measured on the validation images. Empty without a calibration."""
    training: dict[str, Any]
    """Always `origin`. Then the recipe, class sizes and passes of a training, or the source of an import."""
    checksums: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each tensor file, by file name. Empty in models of release 0.1.0."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if len(self.members) > 1 and not (self.calibration and self.cascade):
            raise ValueError("several members need a calibration and a cascade")
        if len(self.members) == 1 and (self.cascade or self.members[0].views != "whole"):
            raise ValueError("a single member has no cascade, and only the view whole")
        return self

    @cached_property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(self.lineages, frozenset(self.non_living))

    @property
    def input_px(self) -> int:
        """The resolution that decoding must preserve."""
        return compute_input_px(self.members)

    @property
    def largest_member_px(self) -> int:
        return max(member.size_px for member in self.members)

    @property
    def has_novelty(self) -> bool:
        return self.calibration is not None and self.calibration.has_novelty

    def has_local_paths(self) -> bool:
        return remove_local_paths(self.training) != self.training

    def is_at_chance_level(self) -> bool:
        """Return False also if there were too few validation images for the permutation test."""
        return self.scores.get("chance_p_value", 0) > CHANCE_SIGNIFICANCE_LEVEL


def compute_input_px(members: Sequence[Architecture]) -> int:
    """Return the `input_px` of `decode_image`. Other runtimes resize the image from its full size."""
    return max(MAX_SIDE_PX if member.is_imported else member.size_px for member in members)


def parse_manifest(content: bytes, location: object) -> Manifest:
    """Validate `content`. Errors name `location`, and a newer format raises a plain `UserError`."""
    try:
        document = json.loads(content)
        check_format_version(location, document["format"], MODEL_FORMAT)
        return Manifest.model_validate(document)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedManifestError(f"{location} is missing or damaged") from error


def remove_local_paths(training: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `Manifest.training` with no data paths, and only the file names of initial weights."""
    stripped_training = _shorten_weight_paths(training)
    if "origin" in stripped_training:
        stripped_training["origin"] |= {"data": [], "validation": None}
    return stripped_training


def _shorten_weight_paths(json_value: Any, key: str = "") -> Any:
    """Copy `json_value`, reducing each path under the key `pretrained` to its file name."""
    if isinstance(json_value, dict):
        return {name: _shorten_weight_paths(item, name) for name, item in json_value.items()}
    if isinstance(json_value, list):
        return [_shorten_weight_paths(item) for item in json_value]
    if key == "pretrained" and isinstance(json_value, str):
        # PureWindowsPath splits at both kinds of separator.
        return PureWindowsPath(json_value).name
    return json_value
