"""Measures what a warm `predict` call on one image costs beyond the time of the model's members."""

import argparse
import io
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

import taxastream
from taxastream.inference.backends.openvino_backend import CHUNK_SIZE, OpenVinoBackend
from taxastream.predictor import ImageInput, Predictor
from taxastream.sources.files import find_images

_IMAGE_COUNT = 50


def measure_calls(
    predictor: Predictor, inputs: Sequence[ImageInput], clock: Callable[[], float]
) -> np.ndarray:
    """Return (calls, 2): the seconds of each call inside the members, and in all."""
    run_inference = OpenVinoBackend.run_inference
    member_durations_s = []

    def run_timed_inference(*arguments: Any) -> Any:
        started_at = clock()
        outputs = run_inference(*arguments)
        member_durations_s.append(clock() - started_at)
        return outputs

    durations_s = []
    with patch.object(OpenVinoBackend, "run_inference", run_timed_inference):
        for image in inputs:
            member_durations_s.clear()
            started_at = clock()
            predictor.predict(image)
            durations_s.append((sum(member_durations_s), clock() - started_at))
    return np.array(durations_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of images")
    parser.add_argument("--workspace", type=Path, default=Path("taxastream-data"), help="or a model file")
    parser.add_argument("--model", default="default")
    parser.add_argument("--cpu-time", action="store_true", help="measure processor time, on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    predictor = taxastream.load_model(arguments.workspace, arguments.model)
    all_paths = find_images(arguments.images)
    paths = all_paths[:: max(1, len(all_paths) // _IMAGE_COUNT)][:_IMAGE_COUNT]
    encoded_images = [path.read_bytes() for path in paths]
    arrays = [np.asarray(Image.open(io.BytesIO(data))) for data in encoded_images]
    inputs_by_kind: dict[str, Sequence[ImageInput]] = {
        "path": paths,
        "bytes": encoded_images,
        "PIL image": [Image.fromarray(array) for array in arrays],
        "array": arrays,
        f"{CHUNK_SIZE} copies of the array": [np.stack([array] * CHUNK_SIZE) for array in arrays[:10]],
    }

    print("| Input | Members, ms | Overhead, ms | Largest overhead, ms | Call / members |")
    print("| --- | --- | --- | --- | --- |")
    for kind, inputs in inputs_by_kind.items():
        measure_calls(predictor, inputs[:5], clock)
        member_ms, total_ms = 1000 * measure_calls(predictor, inputs, clock).T
        overhead_ms = total_ms - member_ms
        print(
            f"| {kind} | {np.median(member_ms):.1f} | {np.median(overhead_ms):.1f} | "
            f"{overhead_ms.max():.1f} | {np.median(total_ms / member_ms):.2f} |"
        )


if __name__ == "__main__":
    main()
