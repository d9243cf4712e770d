import numpy as np
import pyarrow as pa
import pytest

from taxastream.core.workspace import Workspace
from taxastream.embeddings.index import VectorIndex, get_index_directory
from taxastream.embeddings.representation import normalize_rows
from taxastream.storage.repositories.embeddings import EmbeddingRepository

# Ids of several lengths, of which some are prefixes of others, in segments of different key widths.
IMAGE_IDS = [str(number) for number in range(120)]
MATRIX = normalize_rows(np.random.default_rng(0).normal(size=(len(IMAGE_IDS), 24)))


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace.open(tmp_path / "wörk #1")
    repository = EmbeddingRepository(workspace.tables)
    rows = [{"image_id": image_id, "detection_id": None} for image_id in IMAGE_IDS]
    for selection in (slice(10), slice(10, 100), slice(100, None)):
        repository.append_vectors("first", rows[selection], MATRIX[selection])
    repository.append_vectors("second", rows, -MATRIX[:, :8])
    return workspace


def search_ids(index, row, **options):
    return [neighbor.image_id for neighbor in index.search_neighbors(MATRIX[[row]], 7, **options)]


def search_exactly(row, candidate_ids=IMAGE_IDS):
    stored_matrix = MATRIX.astype(np.float16)
    return sorted(candidate_ids, key=lambda image_id: -stored_matrix[int(image_id)] @ MATRIX[row])[:7]


def test_search_equals_brute_force_under_random_filters(workspace):
    index = VectorIndex(workspace, "first")
    rng = np.random.default_rng(1)

    for row in range(0, len(IMAGE_IDS), 4):
        excluded_ids = {*rng.choice(IMAGE_IDS, 30).tolist(), "1000"}
        allowed_ids = set(rng.choice(IMAGE_IDS, row + 1).tolist())
        found_ids = search_ids(index, row, excluded_ids=excluded_ids, allowed_ids=allowed_ids)
        assert found_ids == search_exactly(row, allowed_ids - excluded_ids)


def test_only_the_exact_image_and_boxes_are_stored(workspace):
    images = pa.table({"image_id": ["1", "119", "1190", "1", ""], "boxes_id": [None, None, None, "b", None]})

    assert VectorIndex(workspace, "first").compute_stored_mask(images).tolist() == [1, 1, 0, 0, 0]
    assert VectorIndex(workspace, "third").compute_stored_mask(images).tolist() == [0] * 5


def test_index_follows_a_compaction_that_mixes_embedders(workspace):
    VectorIndex(workspace, "first")
    EmbeddingRepository(workspace.tables).delta.optimize.compact()

    index = VectorIndex(workspace, "first")

    assert (index.vector_count, search_ids(index, 3)) == (len(IMAGE_IDS), search_exactly(3))
    assert len(list(get_index_directory(workspace, "first").iterdir())) == 2


@pytest.mark.parametrize("suffix", [".npy", ".faiss"])
def test_truncated_segment_is_built_again_and_intact_ones_are_kept(workspace, suffix):
    VectorIndex(workspace, "first")
    directory = get_index_directory(workspace, "first")
    damaged_path = max(directory.glob(f"*{suffix}"), key=lambda path: path.stat().st_size)
    inodes = {path: path.stat().st_ino for path in directory.iterdir() if path.stem != damaged_path.stem}
    content = damaged_path.read_bytes()
    damaged_path.write_bytes(content[: len(content) // 2])

    assert search_ids(VectorIndex(workspace, "first"), 50) == search_exactly(50)
    assert damaged_path.read_bytes() == content
    assert {path: path.stat().st_ino for path in inodes} == inodes


def test_search_needs_no_writable_cache(workspace):
    workspace.cache.write_text("A file in place of the directory.")

    assert search_ids(VectorIndex(workspace, "first"), 50) == search_exactly(50)
