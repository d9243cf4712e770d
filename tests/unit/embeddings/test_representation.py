import numpy as np

from taxastream.embeddings.representation import Projection, compute_vectors, join_model_outputs
from taxastream.inference.backends.base import MemberOutputs


def test_class_that_the_sample_lacks_is_told_apart_in_a_short_vector():
    rng = np.random.default_rng(0)

    def create_features(classes):
        logits = 20 * np.eye(2000, dtype=np.float32)[classes]
        members = [MemberOutputs(logits, rng.normal(size=(len(classes), width))) for width in (200, 0)]
        return join_model_outputs(members)

    projection = Projection.from_bytes(Projection.fit_to_features(create_features([0, 1] * 20)).to_bytes())
    vectors = compute_vectors(create_features([7, 7, 8]), projection)

    assert vectors.shape == (3, 256)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
