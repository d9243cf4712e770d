"""Shows which patches of an image a vision transformer attends to, by attention rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from taxastream.core.plotting import create_figure, encode_png
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import DecodedImage
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import Architecture
from taxastream.models.network import Network, load_network
from taxastream.training.examples import read_image

_OVERLAY_PX = 256
_HEAT_MAP_OPACITY = 0.55


@dataclass(frozen=True)
class AttentionRollout:
    maps: np.ndarray
    """(images, patch rows, patch columns), summing to 1 per image."""
    predicted_classes: np.ndarray
    """(images,)"""


def compute_attention_rollout(network: Network, pixels: np.ndarray) -> AttentionRollout:
    """Trace the class token's attention back to the patches of (images, size, size, 3) `pixels`."""
    block_attentions: list[torch.Tensor] = []

    def record_head_mean(_module: torch.nn.Module, _inputs: object, attention_weights: torch.Tensor) -> None:
        block_attentions.append(attention_weights.mean(dim=1))

    hooks = []
    for block in network.backbone.blocks:
        block.attn.fused_attn = False  # The fused kernel never materializes the attention weights.
        hooks.append(block.attn.attn_drop.register_forward_hook(record_head_mean))
    with torch.inference_mode():
        logits, _ = network(torch.from_numpy(pixels))
    for hook in hooks:
        hook.remove()

    # Start at the class token. In each block, half of the flow takes the residual path.
    token_flow = torch.zeros_like(block_attentions[0][:, :1])
    token_flow[:, :, 0] = 1
    for attention in reversed(block_attentions):
        token_flow = (token_flow + token_flow @ attention) / 2
    patch_flow = token_flow[:, 0, network.backbone.num_prefix_tokens :]
    patch_shares = patch_flow / patch_flow.sum(dim=1, keepdim=True)
    maps = patch_shares.reshape(len(pixels), *network.backbone.patch_embed.grid_size)
    return AttentionRollout(maps.numpy(), logits.argmax(dim=1).numpy())


class AttentionRenderer:
    """Keeps a model's transformers loaded, to render many overlays. It is not thread-safe."""

    def __init__(self, model: ModelVersion) -> None:
        self.input_px = model.manifest.input_px
        self._model = model
        self._transformers = _load_transformer_members(model)

    def render_overlay(self, image: DecodedImage) -> Image.Image:
        """Blend the members' mean attention, as a heat map, over the preprocessed image in grey."""
        if not self._transformers:
            raise _create_no_transformer_error(self._model)
        manifest = self._model.manifest
        # The maps are averaged, so they must cover the same region of the image.
        first_member, _ = self._transformers[0]
        preprocessing = first_member.get_preprocessing(manifest.preprocessing)
        heat_map = np.zeros((_OVERLAY_PX, _OVERLAY_PX))
        for member, network in self._transformers:
            if member.get_preprocessing(manifest.preprocessing) != preprocessing:
                continue
            pixels = np.stack([preprocessing.create_model_input(image, member.size_px)])
            attention_map = compute_attention_rollout(network, pixels).maps[0]
            map_image = Image.fromarray(attention_map / attention_map.max())
            heat_map += np.asarray(map_image.resize((_OVERLAY_PX, _OVERLAY_PX), Image.Resampling.BICUBIC))
        normalized_heat_map = (heat_map - heat_map.min()) / (np.ptp(heat_map) or 1)
        heat_colors = colormaps["inferno"](normalized_heat_map, bytes=True)[..., :3]
        model_input = Image.fromarray(preprocessing.create_model_input(image, _OVERLAY_PX))
        background = model_input.convert("L").resize((_OVERLAY_PX, _OVERLAY_PX))
        return Image.blend(background.convert("RGB"), Image.fromarray(heat_colors), _HEAT_MAP_OPACITY)


def draw_attention_figure(model: ModelVersion, image_paths: Sequence[Path]) -> Figure | None:
    """Draw one column per image: the image, then a row per transformer. Return None if there is none."""
    manifest = model.manifest
    images = [read_image(path, manifest.input_px) for path in image_paths]
    transformers = _load_transformer_members(model)
    if not transformers:
        return None
    row_count = len(transformers) + 1
    figure = create_figure(max(2.2 * len(images), 3.5), 2.4 * row_count)
    grid = figure.subplots(row_count, len(images), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    unit_square = (0, 1, 0, 1)
    for row, (member, network) in enumerate(transformers, start=1):
        preprocessing = member.get_preprocessing(manifest.preprocessing)
        pixels = np.stack([preprocessing.create_model_input(image, member.size_px) for image in images])
        rollout = compute_attention_rollout(network, pixels)
        grid[row, 0].set_ylabel(member.name, fontsize=7)
        for column, axes in enumerate(grid[row]):
            if row == 1:
                grid[0, column].imshow(pixels[column])
            axes.imshow(pixels[column].mean(axis=2), cmap="gray", extent=unit_square)
            axes.imshow(
                rollout.maps[column],
                cmap="inferno",
                alpha=_HEAT_MAP_OPACITY,
                interpolation="bicubic",
                extent=unit_square,
            )
            axes.set_title(manifest.labels[rollout.predicted_classes[column]], fontsize=9)
    return figure


def write_attention_png(model: ModelVersion, image_path: Path, output_path: Path) -> None:
    if output_path.exists() and output_path.samefile(image_path):
        raise UserError(f"{output_path} is the image itself. Pass another file as --out.")
    try:
        figure = draw_attention_figure(model, [image_path])
    except BadImageError as error:
        raise UserError(f"{image_path}: {error}. Give a JPEG, PNG, TIFF or BMP image.") from error
    if figure is None:
        raise _create_no_transformer_error(model)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(encode_png(figure))


def _load_transformer_members(model: ModelVersion) -> list[tuple[Architecture, Network]]:
    transformers = []
    for index, member in enumerate(model.manifest.members):
        if member.is_onnx:
            continue
        network = load_network(member, len(model.manifest.labels), model.get_weights_path(index))
        # The rollout starts at the class token.
        if network.is_transformer and network.backbone.has_class_token:
            transformers.append((member, network))
    return transformers


def _create_no_transformer_error(model: ModelVersion) -> UserError:
    return UserError(
        f"Model version {model.version} has no vision transformer, so it has no attention to draw. "
        "Train one with a DeiT member."
    )
