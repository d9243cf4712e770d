"""Compares an exported ONNX bundle in sparrow-engine with `predict`: labels and CPU time."""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import taxastream
from taxastream.sources.files import find_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("bundle", type=Path, help="The directory of `models export --format onnx`.")
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=500, help="The size of the random sample.")
    arguments = parser.parse_args()

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import sparrow_engine

    all_paths = sorted(find_images(arguments.images))
    paths = [all_paths[index] for index in np.random.default_rng(0).permutation(len(all_paths))]
    # sparrow-engine sorts its inputs.
    paths = sorted(paths[: arguments.count], key=str)
    predictor = taxastream.load_model(arguments.workspace)
    sparrow_engine.init("cpu", str(arguments.bundle.parent))
    sparrow_engine.classify(paths[0], arguments.bundle.name)

    started_at = time.process_time()
    served_probabilities = predictor.predict_probabilities(paths)
    served_duration_s = time.process_time() - started_at
    results = sparrow_engine.classify([str(path) for path in paths], arguments.bundle.name, top_k=1)
    bundle_duration_s = time.process_time() - started_at - served_duration_s

    bundle_classes = np.array([result.classifications[0].label_id for result in results])
    bundle_confidences = np.array([result.classifications[0].confidence for result in results])
    equal_count = np.sum(bundle_classes == served_probabilities.argmax(axis=1))
    differences = np.abs(bundle_confidences - served_probabilities.max(axis=1))
    print(f"equal labels: {equal_count} of {len(paths)} ({equal_count / len(paths):.1%})")
    print(f"difference in confidence: median {np.median(differences):.1e}, largest {differences.max():.1e}")
    print(
        f"CPU time per image: bundle {bundle_duration_s / len(paths) * 1000:.0f} ms, "
        f"{bundle_duration_s / served_duration_s:.1f} times that of predict"
    )


if __name__ == "__main__":
    main()
