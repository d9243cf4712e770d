"""Describes a foreign model's input: the keys of `--preprocessing FILE` and of a SPARROW manifest."""

from typing import Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, ValidationError, model_validator

from taxastream.core.toml_files import StrictModel
from taxastream.errors import UserError, format_validation_error
from taxastream.media.input_transform import InputTransform, Interpolation
from taxastream.models.manifest import OnnxGraph

type ChannelValues = tuple[float, float, float]
Runtime = Literal["torchvision", "transformers", "sparrow"]

DOCS_PAGE = "docs/models.md"
_NORMALIZATIONS: dict[str, tuple[ChannelValues, ChannelValues]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0, 0, 0), (1, 1, 1)),
    "none": ((0, 0, 0), (1 / 255, 1 / 255, 1 / 255)),
}
# A larger mean, on the scale of 0 to 1, was copied from code that works on levels of 0 to 255.
_MAX_MEAN = 1


class InputSpec(StrictModel):
    """Every key is optional, so that a user's file can amend what a checkpoint or a graph states."""

    method: Literal["resize", "resize_crop", "letterbox"] | None = None
    input_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The side of a square, or the width and height."""
    resize_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """For `resize_crop`: the shorter side, or the width and height, before the centre crop."""
    pre_crop_square: bool = False
    interpolation: Interpolation = "bilinear"
    pad_value: float | None = None
    """For `letterbox`: the value of the padding after normalization."""
    normalization: Literal["imagenet", "unit", "none"] | None = None
    mean: float | ChannelValues | None = None
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    channel_order: Literal["rgb", "bgr", "grey"] = "rgb"
    layout: Literal["nchw", "nhwc"] = "nchw"

    @model_validator(mode="after")
    def _check_normalization(self) -> Self:
        if (self.mean is None) != (self.std is None) or (self.normalization and self.std):
            raise ValueError("give either normalization, or both mean and std")
        if self.mean is not None and max(map(abs, _repeat_per_channel(self.mean))) > _MAX_MEAN:
            raise ValueError("mean and std are on a scale of 0 to 1, so divide both by 255")
        return self

    def apply_overrides(self, overrides: InputSpec | None) -> InputSpec:
        """Return a copy with the keys that `overrides` sets, and without those that they supersede."""
        if overrides is None:
            return self
        given_fields: dict[str, Any] = overrides.model_dump(exclude_unset=True)
        superseded_fields: dict[str, Any] = {}
        if overrides.normalization or overrides.std:
            superseded_fields |= {"normalization": None, "mean": None, "std": None}
        if overrides.method not in (None, self.method):
            superseded_fields["resize_size"] = None
        return self.model_copy(update=superseded_fields | given_fields)

    def list_missing_keys(self) -> list[str]:
        is_missing_by_key = {
            "method": not self.method,
            "input_size": not self.input_size,
            "resize_size": self.method == "resize_crop" and not self.resize_size,
            "pad_value": self.method == "letterbox" and self.pad_value is None,
            "normalization (or mean and std)": not (self.normalization or self.std),
        }
        return [key for key, is_missing in is_missing_by_key.items() if is_missing]

    def get_mean_and_std(self) -> tuple[ChannelValues, ChannelValues]:
        if self.mean is None or self.std is None:
            return _NORMALIZATIONS[self.normalization or "unit"]
        return _repeat_per_channel(self.mean), _repeat_per_channel(self.std)

    def create_transform(self, source_name: str, runtime: Runtime = "torchvision") -> InputTransform:
        """Return the geometry, or raise `UserError` if a key is missing or contradicts another."""
        if missing_keys := self.list_missing_keys():
            raise UserError(
                f"{source_name} does not say how its images are prepared. Pass --preprocessing FILE, "
                f"a TOML file with: {', '.join(missing_keys)}. See {DOCS_PAGE}."
            )
        if self.resize_size and self.method != "resize_crop":
            raise UserError(
                f'The preprocessing of {source_name} has resize_size. Set method = "resize_crop".'
            )
        width_px, height_px = expand_size(self.input_size or 1)
        fields: dict[str, Any] = {
            "width_px": width_px,
            "height_px": height_px,
            "method": self.method,
            "interpolation": self.interpolation,
            "runtime": runtime,
            "should_crop_square": self.pre_crop_square,
            "shorter_side_px" if isinstance(self.resize_size, int) else "resize_px": self.resize_size,
        }
        if self.method == "letterbox":
            fields["pad_color"] = [
                round(((self.pad_value or 0) * std + mean) * 255, 3)
                for mean, std in zip(*self.get_mean_and_std(), strict=True)
            ]
        try:
            return InputTransform.model_validate(fields)
        except ValidationError as error:
            raise UserError(
                f"The preprocessing of {source_name} is invalid: {format_validation_error(error)}. "
                f"See {DOCS_PAGE}."
            ) from error

    def create_graph_description(self, **output_fields: Any) -> OnnxGraph:
        mean, std = self.get_mean_and_std()
        return OnnxGraph(layout=self.layout, channels=self.channel_order, mean=mean, std=std, **output_fields)

    def format_keys(self) -> str:
        """Return the keys that have an effect, on one line."""
        fields = self.model_dump(exclude_defaults=True) | {"interpolation": self.interpolation}
        return ", ".join(f"{key} {_format_value(value)}" for key, value in fields.items())


def expand_size(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _repeat_per_channel(values: float | ChannelValues) -> ChannelValues:
    return values if isinstance(values, tuple) else (values, values, values)


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
