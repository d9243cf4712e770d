"""Measures what each member, and each set of TTA views, contributes to a model's held-out log loss."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.inference.cascade import Cascade
from taxastream.inference.combination import average_with_calibration, compute_member_probabilities
from taxastream.inference.members import MemberRunner, stack_member_logits
from taxastream.media.tta import ViewSet
from taxastream.models.metrics import compute_log_loss, compute_top_k_accuracy
from taxastream.models.registry import ModelRegistry
from taxastream.training.calibration import fit_calibration
from taxastream.training.examples import Example, encode_labels, read_image
from taxastream.training.inputs import read_examples
from taxastream_taxonomy.rollup import AncestorSelector


def compute_member_logits(
    cascade: Cascade, examples: Sequence[Example], view_set: ViewSet | None = None
) -> np.ndarray:
    """Return (members, images, classes), with `view_set` in place of each member's own if it is given."""
    manifest = cascade.manifest
    members = [member.model_copy(update={"views": view_set or member.views}) for member in manifest.members]
    runner = MemberRunner(members, cascade.member_runner.backends, manifest.preprocessing)
    _, tta_outputs = runner.run_first_tier_and_tta(
        read_image(example.path, runner.input_px) for example in examples
    )
    return stack_member_logits(tta_outputs)


def compute_cross_calibrated_probabilities(
    cascade: Cascade, member_logits: np.ndarray, true_classes: np.ndarray
) -> np.ndarray:
    """Return (images, classes), each half of the images with temperatures and weights fitted on the other."""
    manifest = cascade.manifest
    ancestor_selector = AncestorSelector(manifest.taxonomy, manifest.labels)
    probabilities = np.empty(member_logits.shape[1:])
    is_odd = np.arange(len(true_classes)) % 2 == 1
    for is_fitted in (is_odd, ~is_odd):
        calibration = fit_calibration(
            member_logits[:, is_fitted],
            np.zeros(is_fitted.sum()),
            true_classes[is_fitted],
            ancestor_selector,
            should_fit_weights=manifest.training["recipe"]["weighted"],
        )
        member_probabilities = compute_member_probabilities(
            member_logits[:, ~is_fitted], calibration.member_temperatures
        )
        probabilities[~is_fitted] = average_with_calibration(member_probabilities, calibration, cascade.mean)
    return probabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="labelled images that the model was not trained on")
    parser.add_argument("--workspace", type=Path, default=Path("taxastream-data"))
    arguments = parser.parse_args()
    workspace = Workspace.open(arguments.workspace)
    examples = read_examples(arguments.data)
    cascade = Cascade(ModelRegistry(workspace).get_current_model(DEFAULT_MODEL_NAME), workspace)
    true_classes, _ = encode_labels(examples, cascade.manifest.labels)

    served_logits = compute_member_logits(cascade, examples)
    logits_by_variant = {"all members, with their own views": served_logits}
    for index, member in enumerate(cascade.manifest.members):
        logits_by_variant[f"without {member.name}"] = np.delete(served_logits, index, axis=0)
    for view_set in ("whole", "four-turns"):
        logits_by_variant[f"views: {view_set}"] = compute_member_logits(cascade, examples, view_set)

    print("| Ensemble | Log loss | Accuracy |\n| --- | --- | --- |")
    for variant_name, member_logits in logits_by_variant.items():
        probabilities = compute_cross_calibrated_probabilities(cascade, member_logits, true_classes)
        log_loss = compute_log_loss(true_classes, probabilities)
        accuracy = compute_top_k_accuracy(true_classes, probabilities, 1)
        print(f"| {variant_name} | {log_loss:.4f} | {accuracy:.4f} |")


if __name__ == "__main__":
    main()
