"""One optimizer step.

This module must load on a host that has only Python 3.12, torch and timm.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from taxastream.core.hardware import can_compile_for_cuda

# Teachers and students are compared at this temperature, which raises the weight of the runner-up classes.
DISTILLATION_TEMPERATURE = 3.0
_MAX_GRADIENT_NORM = 1.0


class TrainingStep:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        augment: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        *,
        use_bf16: bool,
        should_compile: bool,
    ) -> None:
        """`augment` takes a batch of pixels and its random draws. `should_compile` applies only on CUDA."""
        self._parameters = list(model.parameters())
        self._device = self._parameters[0].device
        self._optimizer = optimizer
        self._augment = augment
        self._use_bf16 = use_bf16
        self._forward: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] = model
        if self._device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if should_compile and can_compile_for_cuda():
                self._forward = torch.compile(model, dynamic=False)

    def train_on_batch(
        self,
        pixels: np.ndarray,
        draws: np.ndarray,
        targets: np.ndarray,
        soft_targets: np.ndarray | None = None,
    ) -> torch.Tensor:
        """Update the weights once, and return the loss without waiting for the device.

        Args:
            pixels: (images, size, size, 3) uint8, augmented on the device according to `draws`.
            targets: (images, classes), from the labels.
            soft_targets: (images, classes), from teachers. A row of zeros adds no loss.
        """
        augmented_pixels = self._augment(self._upload_array(pixels), self._upload_array(draws))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            logits = self._forward(augmented_pixels)[0].float()
        loss = functional.cross_entropy(logits, self._upload_array(targets))
        if soft_targets is not None:
            softened_logits = logits / DISTILLATION_TEMPERATURE
            distillation_loss = functional.cross_entropy(softened_logits, self._upload_array(soft_targets))
            loss = loss + DISTILLATION_TEMPERATURE**2 * distillation_loss
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _upload_array(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type != "cuda":
            return tensor
        # Only a copy from pinned memory leaves the host free to queue the next step.
        return tensor.pin_memory().to(self._device, non_blocking=True)
