"""A timm model behind the one interface that training and the backends use.

This module must load on a host that has only Python 3.12, torch and timm.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import timm
import torch
from torch import nn

from taxastream.core.atomic_io import write_atomically
from taxastream.errors import UserError

if TYPE_CHECKING:
    from taxastream.models.manifest import Architecture

_VARIANCE_EPSILON = 1e-6


class Network(nn.Module):
    """A classifier that normalizes its own input, and returns embeddings beside its logits."""

    mean: torch.Tensor
    std: torch.Tensor
    # With the `pooling` "blocks", these (features,) buffers standardize the block statistics.
    feature_mean: torch.Tensor
    feature_std: torch.Tensor
    feature_scale: torch.Tensor

    def __init__(
        self, architecture: "Architecture", class_count: int, *, pretrained: bool | Path = False
    ) -> None:
        """Build the model. `pretrained` is True for timm's published weights, or a file that holds them."""
        super().__init__()
        timm_name = architecture.model
        try:
            timm_config = timm.get_pretrained_cfg(timm_name, allow_unregistered=False)
        except RuntimeError as error:
            raise UserError(
                f"timm has no model named {timm_name!r}. Choose one from `timm.list_pretrained()`."
            ) from error
        self.backbone = timm.create_model(
            timm_name,
            pretrained=bool(pretrained),
            pretrained_cfg_overlay={"file": str(pretrained)} if isinstance(pretrained, Path) else None,
            num_classes=class_count,
            img_size=architecture.size_px if timm_config.fixed_input_size else None,
        )
        self.has_block_pooling = architecture.pooling == "blocks"
        if self.has_block_pooling:
            self._set_up_block_pooling(architecture, class_count)
        elif architecture.blocks:
            if not self.is_transformer:
                raise UserError(
                    f"{timm_name} is not a vision transformer. Remove its `blocks` from the recipe."
                )
            self.backbone.blocks = self.backbone.blocks[: architecture.blocks]
        self.register_buffer("mean", torch.tensor(timm_config.mean).view(-1, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(timm_config.std).view(-1, 1, 1) * 255)

    @property
    def is_transformer(self) -> bool:
        return isinstance(self.backbone, timm.models.VisionTransformer)

    @property
    def head(self) -> nn.Linear:
        """The classifier of a network that has a single one."""
        return self.backbone.get_classifier()

    @property
    def head_parameter_names(self) -> set[str]:
        classifier = self.backbone.get_classifier()
        # A distilled DeiT has two heads.
        heads = classifier if isinstance(classifier, tuple) else (classifier,)
        head_parameter_ids = {id(parameter) for head in heads for parameter in head.parameters()}
        return {name for name, parameter in self.named_parameters() if id(parameter) in head_parameter_ids}

    def reset_head(self, class_count: int) -> None:
        """Replace the classifier with a randomly initialized one for `class_count` classes."""
        if self.has_block_pooling:
            self.backbone.classifier = nn.Linear(len(self.feature_mean), class_count)
        else:
            self.backbone.reset_classifier(class_count)

    def set_normalization(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """Replace timm's per-channel values, on a scale of 0 to 1. They are saved with the weights."""
        for buffer, values in ((self.mean, mean), (self.std, std)):
            if values is not None:
                buffer.copy_(torch.tensor(values).view(-1, 1, 1) * 255)

    def save_weights(self, weights_path: Path, excluded_names: Collection[str] = ()) -> None:
        tensors = {
            name: tensor.cpu().contiguous()
            for name, tensor in self.state_dict().items()
            if name not in excluded_names
        }
        write_atomically(weights_path, safetensors.torch.save(tensors))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Map (images, height, width, 3) in 0..255 to (images, classes) logits and (images, features).

        A distilled DeiT's logits are the mean of its two heads, so gradients reach both.
        """
        normalized_pixels = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.has_block_pooling:
            statistics = torch.cat(self._compute_block_statistics(normalized_pixels), dim=1)
            embeddings = (statistics - self.feature_mean) / self.feature_std * self.feature_scale
            return self.head(embeddings), embeddings
        features = self.backbone.forward_features(normalized_pixels)
        return self.backbone.forward_head(features), self.backbone.forward_head(features, pre_logits=True)

    def _set_up_block_pooling(self, architecture: "Architecture", class_count: int) -> None:
        """Drop the layers after the last kept block, and put a linear head on the blocks' statistics."""
        if not isinstance(self.backbone, timm.models.EfficientNet | timm.models.MobileNetV3):
            raise UserError(
                f"{architecture.model} is not an EfficientNet or a MobileNet. "
                "Remove its `pooling` from the recipe."
            )
        self.backbone.blocks = self.backbone.blocks[: architecture.blocks]
        for layer_name in ("conv_head", "norm_head", "bn2"):
            setattr(self.backbone, layer_name, nn.Identity())
        # In training mode, the probe would change the running statistics of batch normalization.
        self.backbone.eval()
        with torch.no_grad():
            probe = torch.zeros(1, 3, architecture.size_px, architecture.size_px)
            group_widths = [group.shape[1] for group in self._compute_block_statistics(probe)]
        self.backbone.train()
        # Each group has the same total variance, however many channels its block has.
        feature_scale = torch.cat([torch.full((width,), width**-0.5) for width in group_widths])
        self.register_buffer("feature_scale", feature_scale, persistent=False)
        self.register_buffer("feature_mean", torch.zeros_like(feature_scale))
        self.register_buffer("feature_std", torch.ones_like(feature_scale))
        self.reset_head(class_count)

    def _compute_block_statistics(self, normalized_pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return (images, channels) groups: the spatial mean, then the standard deviation, of each block."""
        activations = self.backbone.bn1(self.backbone.conv_stem(normalized_pixels))
        groups = []
        for block in self.backbone.blocks:
            activations = block(activations)
            means = activations.float().mean(dim=(2, 3), keepdim=True)
            variances = (activations - means).square().mean(dim=(2, 3))
            groups += [means.flatten(1), (variances + _VARIANCE_EPSILON).sqrt()]
        return groups


def load_network(architecture: "Architecture", class_count: int, weights_path: Path) -> Network:
    """Return the network with the weights of a safetensors file, in evaluation mode."""
    network = Network(architecture, class_count)
    network.load_state_dict(safetensors.torch.load_file(weights_path))
    return network.eval()


def load_with_new_head(
    architecture: "Architecture", weights_path: Path, rows_by_class: Sequence[Sequence[int]]
) -> Network:
    """Load a safetensors file into a network in which each class has the mean of the listed head rows."""
    tensors = safetensors.torch.load_file(weights_path)
    network = Network(architecture, len(rows_by_class))
    for name in network.head_parameter_names:
        tensors[name] = torch.stack([tensors[name][list(rows)].mean(dim=0) for rows in rows_by_class])
    network.load_state_dict(tensors)
    return network.eval()
