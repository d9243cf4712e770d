"""Random geometric and photometric changes to a batch, on the device that holds it.

This module must load on a host that has only Python 3.12, torch and timm.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

if TYPE_CHECKING:
    from taxastream.media.preprocessing import Preprocessing
    from taxastream.training.recipe import Augmentation

DRAWS_PER_IMAGE = 9
# Resampling blurs a little and serving does not resample, so this share is only mirrored and turned by 90°.
_UNWARPED_SHARE = 0.2
_MAX_UPRIGHT_TILT_RAD = math.radians(5)
_BLUR_RADIUS_PX = 3


def augment_batch(
    pixels: torch.Tensor, draws: torch.Tensor, limits: "Augmentation", preprocessing: "Preprocessing"
) -> torch.Tensor:
    """Change each image by its own draws, so that the result does not depend on how a batch is divided.

    Args:
        pixels: (images, size, size, 3) uint8.
        draws: (images, DRAWS_PER_IMAGE), uniform in -1..1.

    Returns:
        (images, size, size, 3) float in 0..255.
    """
    rotation, mirror, zoom, shear, shift_x, shift_y, brightness, blur, warp = draws.unbind(dim=1)
    warp_mask = (warp.abs() > _UNWARPED_SHARE).float()
    if preprocessing.is_upright:
        angle_rad = rotation * _MAX_UPRIGHT_TILT_RAD * warp_mask
    else:
        right_angle_rotation = (rotation * 2).round() / 2
        angle_rad = torch.lerp(right_angle_rotation, rotation, warp_mask) * math.pi
    scale = 1 + zoom * limits.zoom * warp_mask
    cos = angle_rad.cos() * scale
    sin = angle_rad.sin() * scale
    shear_factor = shear * limits.shear * warp_mask
    mirror_sign = torch.where(mirror < 0, -1.0, 1.0)
    max_shift = 2 * limits.shift * warp_mask  # The grid spans -1..1.
    top_row = [cos * mirror_sign, cos * shear_factor - sin, shift_x * max_shift]
    bottom_row = [sin * mirror_sign, sin * shear_factor + cos, shift_y * max_shift]
    affine_matrices = torch.stack([*top_row, *bottom_row], dim=1).view(-1, 2, 3)

    images = pixels.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(affine_matrices, list(images.shape), align_corners=False)
    padding_mode = "border" if preprocessing.kind == "crop" else "reflection"
    images = functional.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)
    if limits.blur_px:
        images = _apply_gaussian_blur(images, blur.abs() * limits.blur_px)
    gains = 1 + brightness * limits.brightness
    images = (images * gains.view(-1, 1, 1, 1)).clamp_(0, 255)
    return images.permute(0, 2, 3, 1).contiguous()


def _apply_gaussian_blur(images: torch.Tensor, sigmas_px: torch.Tensor) -> torch.Tensor:
    """Blur (images, 3, height, width), each image by its entry of `sigmas_px`."""
    offsets_px = torch.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1, device=images.device)
    log_kernels = -((offsets_px / sigmas_px.clamp(min=1e-3)[:, None]) ** 2) / 2
    kernels = log_kernels.softmax(dim=1).repeat_interleave(3, dim=0)
    # Every channel of every image is one group of a separable convolution.
    planes = functional.pad(images, [_BLUR_RADIUS_PX] * 4, mode="replicate").flatten(0, 1)[None]
    planes = functional.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = functional.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.reshape(images.shape)
