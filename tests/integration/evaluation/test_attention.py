import numpy as np
import torch

from taxastream.evaluation.attention import compute_attention_rollout
from taxastream.models.manifest import Architecture
from taxastream.models.network import Network

EMBEDDING_WIDTH = 192


def test_the_attention_map_peaks_at_the_patch_that_the_model_attends_to():
    network = Network(Architecture(model="deit_tiny_distilled_patch16_224", size_px=48, blocks=1), 2).eval()
    pixels = np.zeros((2, 48, 48, 3), np.uint8)
    pixels[0, :16, 32:] = 255
    pixels[1, 16:32, :16] = 255
    block = network.backbone.blocks[0]
    with torch.no_grad():
        # Every query is the same, and a key measures the similarity of its patch to a white one.
        white_patch_embedding = block.norm1(network.backbone.patch_embed(torch.ones(1, 3, 48, 48)))[0, 0]
        block.attn.qkv.weight[:EMBEDDING_WIDTH] = 0
        block.attn.qkv.bias[:EMBEDDING_WIDTH] = 1
        block.attn.qkv.weight[EMBEDDING_WIDTH : 2 * EMBEDDING_WIDTH] = white_patch_embedding / 100

    rollout = compute_attention_rollout(network, pixels)

    assert np.argwhere(rollout.maps > 0.9).tolist() == [[0, 0, 2], [1, 1, 0]]
