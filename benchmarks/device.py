"""Times one member's inference and training step beside plain torch. It needs only torch and timm.

From a checkout, with taxastream not installed: python -m benchmarks.device
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from taxastream.core.hardware import has_native_bf16
from taxastream.inference.backends.torch_backend import TorchBackend
from taxastream.models.network import Network
from taxastream.training.augmentation import DRAWS_PER_IMAGE, augment_batch
from taxastream.training.step import TrainingStep

_CLASS_COUNT = 35
_BATCHES_PER_INFERENCE_CALL = 8
_WARM_UP_CALL_COUNT = 3
# These stand in for the pydantic models, which cannot be imported on a bare host.
_AUGMENTATION = SimpleNamespace(zoom=0.1, shift=0.03, shear=0.0, brightness=0.15, blur_px=0.0)
_PREPROCESSING = SimpleNamespace(kind="crop", is_upright=False)


def measure_images_per_second(
    process_images: Callable[[], object], image_count: int, duration_s: float
) -> float:
    """Call `process_images`, which handles `image_count` images, repeatedly for `duration_s`."""
    for _ in range(_WARM_UP_CALL_COUNT):
        process_images()
    _wait_for_cuda()
    started_at = time.perf_counter()
    call_count = 0
    while time.perf_counter() - started_at < duration_s:
        process_images()
        call_count += 1
    _wait_for_cuda()
    return call_count * image_count / (time.perf_counter() - started_at)


def _wait_for_cuda() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="deit_base_patch16_224")
    parser.add_argument("--size-px", type=int, default=224)
    parser.add_argument("--batch", dest="batch_size", type=int, default=128)
    parser.add_argument("--seconds", dest="duration_s", type=float, default=10)
    parser.add_argument("--no-compile", dest="should_compile", action="store_false")
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    batch_size = arguments.batch_size
    device = "cuda" if torch.cuda.is_available() else "cpu"
    precision_options = {"use_bf16": has_native_bf16(device), "should_compile": arguments.should_compile}
    architecture = SimpleNamespace(
        model=arguments.model, size_px=arguments.size_px, blocks=None, pooling="last"
    )
    rng = np.random.default_rng(0)
    pixels_shape = (batch_size * _BATCHES_PER_INFERENCE_CALL, arguments.size_px, arguments.size_px, 3)
    pixels = rng.integers(0, 256, pixels_shape, np.uint8)
    draws = rng.uniform(-1, 1, (batch_size, DRAWS_PER_IMAGE)).astype(np.float32)
    targets = np.eye(_CLASS_COUNT, dtype=np.float32)[rng.integers(_CLASS_COUNT, size=batch_size)]

    baseline_network = Network(architecture, _CLASS_COUNT).to(device)
    baseline_optimizer = torch.optim.AdamW(baseline_network.parameters(), 1e-5)

    @torch.no_grad()
    def run_baseline_inference() -> None:
        for batch in torch.from_numpy(pixels).split(batch_size):
            baseline_network.eval()(batch.to(device))[0].cpu()

    def run_baseline_training_step() -> None:
        logits, _ = baseline_network.train()(torch.from_numpy(pixels[:batch_size]).to(device))
        functional.cross_entropy(logits, torch.from_numpy(targets).to(device)).backward()
        baseline_optimizer.step()
        baseline_optimizer.zero_grad()

    backend = TorchBackend(Network(architecture, _CLASS_COUNT), device, **precision_options)
    trained_network = Network(architecture, _CLASS_COUNT).to(device, memory_format=torch.channels_last)
    training_step = TrainingStep(
        trained_network,
        torch.optim.AdamW(trained_network.parameters(), 1e-5, fused=True),
        partial(augment_batch, limits=_AUGMENTATION, preprocessing=_PREPROCESSING),
        **precision_options,
    )
    run_inference = partial(backend.run_inference, pixels)
    run_training_step = partial(training_step.train_on_batch, pixels[:batch_size], draws, targets)

    device_name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{arguments.model} at {arguments.size_px} px on {device_name}")
    for name, run_baseline, run_product, image_count in (
        ("inference", run_baseline_inference, run_inference, len(pixels)),
        ("training", run_baseline_training_step, run_training_step, batch_size),
    ):
        baseline_rate = measure_images_per_second(run_baseline, image_count, arguments.duration_s)
        product_rate = measure_images_per_second(run_product, image_count, arguments.duration_s)
        print(
            f"{name}: {product_rate:.0f} images a second, "
            f"{product_rate / baseline_rate:.2f} times eager FP32 torch at {baseline_rate:.0f}"
        )


if __name__ == "__main__":
    main()
