from dataclasses import replace

import numpy as np
import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.inference.backends.loader import LoadedBackends
from taxastream.inference.cascade import Cascade, Route, Tier
from taxastream.media.decoding import decode_image
from taxastream.models.registry import ModelRegistry
from taxastream.training.examples import read_image
from tests.support.models import load_fake_backends

NOISE_IMAGE_COUNT = 4


class CountingBackend:
    def __init__(self, backend):
        self.precision = backend.precision
        self.input_count = 0
        self._backend = backend

    def run_inference(self, pixels):
        self.input_count += len(pixels)
        return self._backend.run_inference(pixels)


def load_counting_backends(request):
    return LoadedBackends([CountingBackend(backend) for backend in load_fake_backends(request).backends])


def load_cascade(workspace_root, settings_toml=""):
    """Load the synthetic model, whose members have 2, 1 and 1 views."""
    (workspace_root / "taxastream.toml").write_text(settings_toml)
    workspace = Workspace.open(workspace_root)
    model = ModelRegistry(workspace).get_current_model("default")
    return Cascade(model, workspace, backend_loader=load_counting_backends)


def list_backend_input_counts(cascade):
    return [backend.input_count for backend in cascade.member_runner.backends]


@pytest.fixture(scope="module")
def images(simulated_lake):
    """Simulated organisms, followed by `NOISE_IMAGE_COUNT` images of noise."""
    organisms = [read_image(path, 64) for path in sorted(simulated_lake.glob("val/*/*"))[::2]]
    noise = [
        decode_image(encode_image(create_noise_image(seed, (90, 90)))) for seed in range(NOISE_IMAGE_COUNT)
    ]
    return organisms + noise


def test_only_escalated_and_spot_checked_images_reach_the_remaining_member_and_view(workspace, images):
    cascade = load_cascade(workspace, "audit_share = 0.25")

    result = cascade.predict(images)

    reached_last_tier = result.routes != Route.EARLY_EXIT
    last_tier_count = reached_last_tier.sum()
    assert set(result.routes) == {Route.EARLY_EXIT, Route.ESCALATED, Route.SPOT_CHECK}
    assert list_backend_input_counts(cascade) == [len(images) + last_tier_count, len(images), last_tier_count]
    assert [len(votes) for votes in result.served.member_classes] == (2 + reached_last_tier).tolist()
    assert set(result.routes[-NOISE_IMAGE_COUNT:]) == {Route.ESCALATED}


def test_disabling_the_cascade_runs_every_member_and_keeps_the_first_tier_agreement(workspace, images):
    cascaded = load_cascade(workspace).predict(images)
    exhaustive = load_cascade(workspace).predict_exhaustively(images)
    uncascaded = load_cascade(workspace, "cascade = false").predict(images)

    assert set(uncascaded.routes) == {Route.ALL_MEMBERS}
    assert {len(votes) for votes in uncascaded.served.member_classes} == {3}
    np.testing.assert_allclose(uncascaded.first_tier.agreement, cascaded.first_tier.agreement)
    np.testing.assert_allclose(uncascaded.served.probabilities, exhaustive.full_ensemble.probabilities)
    np.testing.assert_allclose(
        cascaded.served.probabilities, exhaustive.cascade_result.served.probabilities, atol=1e-6
    )
    np.testing.assert_array_equal(cascaded.served.classes, uncascaded.served.classes)


def test_an_image_that_exits_at_a_middle_tier_does_not_reach_the_last(workspace, images):
    cascade = load_cascade(workspace, "audit_share = 0")
    first_tier, last_tier = cascade.tiers
    closed_gate = first_tier.exit_gate.model_copy(update={"max_novelty": -1})
    middle_tier = Tier(member_count=2, ensemble=first_tier.ensemble, exit_gate=first_tier.exit_gate)
    cascade.tiers = [replace(first_tier, exit_gate=closed_gate), middle_tier, last_tier]

    result = cascade.predict(images)

    escalated_count = np.count_nonzero(result.routes == Route.ESCALATED)
    assert NOISE_IMAGE_COUNT <= escalated_count < len(images) / 2
    assert list_backend_input_counts(cascade) == [
        2 * len(images) + escalated_count,
        len(images),
        escalated_count,
    ]


def test_the_mean_setting_overrides_the_manifest(workspace, images):
    geometric = load_cascade(workspace).predict_exhaustively(images)
    arithmetic = load_cascade(workspace, 'mean = "arithmetic"').predict_exhaustively(images)

    expected_classes = arithmetic.member_probabilities.mean(axis=0).argmax(axis=1)
    np.testing.assert_array_equal(arithmetic.full_ensemble.classes, expected_classes)
    assert not np.allclose(arithmetic.full_ensemble.probabilities, geometric.full_ensemble.probabilities)


@pytest.mark.parametrize(
    ("file_pattern", "content"), [("2*/manifest.json", '{"format": 3}'), ("current", "a\nformat 3\n")]
)
def test_a_manifest_or_pointer_from_a_later_release_is_refused(workspace, file_pattern, content):
    next(workspace.glob(f"models/default/{file_pattern}")).write_text(content)

    with pytest.raises(UserError, match=r"format 3.*Upgrade"):
        load_cascade(workspace)


def test_a_damaged_tensor_file_is_reported_with_its_directory(workspace):
    next(workspace.glob("models/default/*/known-classes.safetensors")).write_bytes(b"damaged")

    with pytest.raises(UserError, match=r"models/default/.* is missing or damaged"):
        load_cascade(workspace)
