import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from openvino import opset13

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.settings import Settings
from taxastream.core.workspace import Workspace
from taxastream.inference.backends import conversion, loader
from taxastream.inference.backends.torch_backend import TorchBackend
from taxastream.inference.cascade import Cascade, CascadeResult, Route
from taxastream.inference.members import stack_member_logits
from taxastream.media.decoding import decode_image
from taxastream.models.manifest import Architecture
from taxastream.models.network import Network, load_network
from taxastream.models.registry import ModelRegistry
from taxastream.models.training_records import TrainingRecords
from taxastream.training.examples import read_image
from taxastream_taxonomy.rollup import UNKNOWN_TAXON
from tests.support.models import load_fake_backends


class PrecisionSensitiveNetwork(torch.nn.Module):
    """Predicts class 0 in FP32, and `bf16_class` under autocast."""

    def __init__(self, bf16_class):
        super().__init__()
        self._bf16_class = bf16_class

    def forward(self, pixels):
        logits = torch.zeros(len(pixels), 2)
        logits[:, self._bf16_class if torch.is_autocast_enabled("cpu") else 0] = 1
        return logits, logits


def load_cascade(workspace_root, model_name="default", backend_loader=None, **settings):
    workspace = Workspace(workspace_root, Settings(**settings))
    return Cascade(
        ModelRegistry(workspace).get_current_model(model_name), workspace, backend_loader=backend_loader
    )


def compute_tta_logits(cascade, images):
    """Return (members, images, classes), each member averaged over its views."""
    _, tta_outputs = cascade.member_runner.run_first_tier_and_tta(images)
    return stack_member_logits(tta_outputs)


@pytest.fixture(scope="module")
def images(simulated_lake):
    return [read_image(path, 64) for path in sorted(simulated_lake.glob("val/*/*"))]


@pytest.fixture(scope="module")
def noise_images():
    return [decode_image(encode_image(create_noise_image(seed, (90, 90)))) for seed in range(10)]


def test_compiled_members_agree_with_torch(trained_template, images):
    compiled_logits = compute_tta_logits(load_cascade(trained_template), images)
    torch_logits = compute_tta_logits(
        load_cascade(trained_template, backend_loader=loader.load_eager_backends), images
    )

    assert np.mean(compiled_logits.argmax(axis=2) == torch_logits.argmax(axis=2)) > 0.95
    assert np.abs(compiled_logits - torch_logits).mean() < 0.15


def test_the_synthetic_graphs_agree_with_the_fake_backend(workspace, images):
    openvino_logits = compute_tta_logits(load_cascade(workspace), images)
    fake_logits = compute_tta_logits(load_cascade(workspace, backend_loader=load_fake_backends), images)

    np.testing.assert_allclose(openvino_logits, fake_logits, atol=1e-3)


def test_loading_from_an_intact_or_a_damaged_blob_gives_the_same_logits(trained_workspace, images):
    for blob_path in trained_workspace.glob("cache/**/*.blob"):
        blob_path.unlink()
    expected_logits = compute_tta_logits(load_cascade(trained_workspace, "pond"), images[:8])
    blob_paths = list(trained_workspace.glob("cache/**/*.blob"))
    assert len(blob_paths) == 2

    intact_logits = compute_tta_logits(load_cascade(trained_workspace, "pond"), images[:8])
    blob_paths[0].write_bytes(blob_paths[0].read_bytes()[:1000])
    damaged_logits = compute_tta_logits(load_cascade(trained_workspace, "pond"), images[:8])

    np.testing.assert_array_equal(intact_logits, expected_logits)
    np.testing.assert_array_equal(damaged_logits, expected_logits)


def test_a_prediction_does_not_depend_on_the_rest_of_the_batch(trained_template, images, noise_images):
    cascade = load_cascade(trained_template, audit_share=0.25)
    # About thirty validation images fit a very strict gate, so widen it to what a thousand would fit.
    first_tier = cascade.tiers[0]
    cascade.tiers[0] = replace(
        first_tier, exit_gate=first_tier.exit_gate.model_copy(update={"max_uncertainty": 0.2})
    )
    batch = images[::4] + noise_images[:2]

    expected = cascade.predict(batch)
    one_by_one = CascadeResult.concatenate([cascade.predict([image]) for image in batch])
    cascade.member_runner.max_chunk_pixels = 40_000
    in_small_chunks = cascade.predict(batch)

    assert {Route.EARLY_EXIT, Route.ESCALATED} <= set(expected.routes)
    for result in (one_by_one, in_small_chunks):
        assert result.routes.tolist() == expected.routes.tolist()
        assert result.served.taxa.tolist() == expected.served.taxa.tolist()
        for field_name in ("probabilities", "agreement", "novelty"):
            np.testing.assert_allclose(
                getattr(result.served, field_name), getattr(expected.served, field_name), atol=1e-6
            )


def test_an_out_of_distribution_image_gets_the_unknown_taxon(trained_template, images, noise_images):
    # About thirty validation images cannot support the default rate of 1%, so known images would roll up too.
    cascade = load_cascade(trained_template, taxon_error_rate=0.2)

    assert cascade.predict(noise_images).served.taxa.tolist() == [UNKNOWN_TAXON] * 10
    assert np.mean([taxon is UNKNOWN_TAXON for taxon in cascade.predict(images).served.taxa]) < 0.2


def test_bf16_autocast_changes_the_logits_only_slightly(trained_template, images):
    model = ModelRegistry(Workspace.open(trained_template)).get_current_model("default")
    member = model.manifest.members[0]
    network = load_network(member, 5, model.get_weights_path(0))
    pixels = np.stack(
        [model.manifest.preprocessing.create_model_input(image, member.size_px) for image in images[::4]]
    )

    fp32_logits = TorchBackend(network, "cpu", use_bf16=False).run_inference(pixels).logits
    bf16_logits = TorchBackend(network, "cpu", use_bf16=True).run_inference(pixels).logits

    assert 0 < np.abs(fp32_logits - bf16_logits).max() < 0.2


@pytest.mark.parametrize(("bf16_class", "expected_precision"), [(0, "bf16"), (1, "fp32")])
def test_torch_uses_bf16_only_if_it_keeps_the_labels(monkeypatch, bf16_class, expected_precision):
    monkeypatch.setattr(loader, "has_native_bf16", lambda _: True)
    network = PrecisionSensitiveNetwork(bf16_class)
    check_pixels = np.zeros((8, 32, 32, 3), np.uint8)

    assert loader.select_torch_backend(network, check_pixels, "cpu").precision == expected_precision
    assert loader.select_torch_backend(network, None, "cpu").precision == "fp32"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("should_compile", [False, True])
def test_the_captured_cuda_graph_agrees_with_the_cpu(should_compile):
    network = Network(Architecture(model="deit_tiny_patch16_224", size_px=64, blocks=2), 5)
    pixels = np.random.default_rng(0).integers(0, 256, (300, 64, 64, 3), np.uint8)
    expected_logits = TorchBackend(network, "cpu", use_bf16=False).run_inference(pixels).logits

    backend = TorchBackend(network, "cuda", use_bf16=True, should_compile=should_compile)

    np.testing.assert_allclose(backend.run_inference(pixels).logits, expected_logits, atol=0.05)
    np.testing.assert_array_equal(
        backend.run_inference(pixels[200:201]).logits, backend.run_inference(pixels).logits[200:201]
    )


@pytest.mark.parametrize(("int8_logit_factor", "expected_precision"), [(1, "int8"), (-1, "fp32")])
def test_a_model_from_another_machine_runs_in_int8_only_if_it_keeps_its_labels(
    trained_workspace, monkeypatch, int8_logit_factor, expected_precision
):
    def scale_graph_logits(fp32_graph, *_, **__):
        scaled_graph = fp32_graph.clone()
        logits_port = scaled_graph.get_results()[0].input(0)
        scaled_logits = opset13.multiply(logits_port.get_source_output(), np.float32(int8_logit_factor))
        logits_port.replace_source_output(scaled_logits.output(0))
        return scaled_graph

    monkeypatch.setattr(conversion, "quantize_graph", scale_graph_logits)
    monkeypatch.setattr(conversion, "has_native_bf16", lambda _: False)
    shutil.rmtree(trained_workspace / "cache")
    workspace = Workspace.open(trained_workspace)
    check_images = [encode_image(create_noise_image(seed, (20, 20))) for seed in range(100)]
    version = ModelRegistry(workspace).get_current_version("pond")
    TrainingRecords(workspace).save_check_images(version, check_images)

    backends = load_cascade(trained_workspace, "pond").member_runner.backends

    assert [backend.precision for backend in backends] == [expected_precision] * 2


@pytest.mark.parametrize(("image_count", "is_checked"), [(99, False), (100, True)])
def test_a_few_check_images_cannot_justify_a_lower_precision(workspace, image_count, is_checked):
    opened_workspace = Workspace.open(workspace)
    model = ModelRegistry(opened_workspace).get_current_model("default")
    check_images = [encode_image(create_noise_image(0, (20, 20)))] * image_count
    TrainingRecords(opened_workspace).save_check_images(model.version, check_images)

    request = loader.BackendRequest(
        opened_workspace, model, model.manifest.members, 5, model.manifest.preprocessing, thread_count=1
    )

    assert (request.build_check_pixels(0) is not None) == is_checked
