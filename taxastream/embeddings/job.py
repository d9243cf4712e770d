"""The resumable job that embeds every stored image."""

import time
from dataclasses import dataclass

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import Embedder, remove_superseded_vectors, resolve_embedder
from taxastream.embeddings.extractor import ProgressCallback, ProgressReporter
from taxastream.embeddings.index import VectorIndex, delete_index, get_index_directory
from taxastream.embeddings.regions import PredictionSnapshot, list_model_names
from taxastream.embeddings.store import MissingImageFinder, embed_and_store, mark_background_job_active
from taxastream.errors import UserError

_FULL_CHECK_INTERVAL_S = 24 * 3600
# A data file that compaction replaces stays readable for 24 hours.
_MAX_SNAPSHOT_AGE_S = 6 * 3600


@dataclass(frozen=True)
class EmbeddingResult:
    """The fields are the output columns of `taxastream embed`."""

    model: str
    embedder_id: str
    vectors: int
    """How many the embedder has now."""
    superseded_vectors_removed: int


def update_all_embeddings(
    workspace: Workspace,
    model_name: str | None = None,
    *,
    should_rebuild_index: bool = False,
    is_background: bool = False,
) -> list[EmbeddingResult]:
    """Embed the images that lack vectors, newest first, of `model_name` or of every model name.

    Args:
        is_background: Use one thread, and check images that were checked before only once a day.

    Raises:
        UserError: After all other model names are done, if one cannot be embedded.
    """
    results = []
    failure_messages = []
    for name in [model_name] if model_name else list_model_names(workspace):
        try:
            results.append(_update_embeddings(workspace, name, should_rebuild_index, is_background))
        except UserError as error:
            failure_messages.append(str(error))
    if failure_messages:
        raise UserError("\n".join(dict.fromkeys(failure_messages)))
    return results


def _update_embeddings(
    workspace: Workspace, model_name: str, should_rebuild_index: bool, is_background: bool
) -> EmbeddingResult:
    def mark_active(*_: int) -> None:
        if is_background:
            mark_background_job_active(workspace)

    mark_active()
    thread_count = 1 if is_background else None
    embedder = resolve_embedder(workspace, model_name, thread_count=thread_count, on_progress=mark_active)
    if should_rebuild_index:
        delete_index(workspace, embedder.embedder_id)
    is_full_check = _try_start_daily_check(embedder) or not is_background
    removed_count = remove_superseded_vectors(embedder) if is_full_check else 0
    while not _embed_snapshot(embedder, mark_active, is_full_check=is_full_check):
        is_full_check = False
        if not embedder.is_current():
            logger.info(f"The model {model_name!r} has changed. Run `taxastream embed` again.")
            break
    vector_count = VectorIndex(workspace, embedder.embedder_id).vector_count
    return EmbeddingResult(model_name, embedder.embedder_id, vector_count, removed_count)


def _embed_snapshot(embedder: Embedder, on_progress: ProgressCallback, *, is_full_check: bool) -> bool:
    """Embed the missing images of the current snapshot. Return False if it became outdated first."""
    workspace = embedder.workspace
    deadline = time.monotonic() + _MAX_SNAPSHOT_AGE_S
    index = VectorIndex(workspace, embedder.embedder_id)
    finder = MissingImageFinder(embedder, PredictionSnapshot(workspace), index)
    if is_full_check:
        finder.forget_complete_files()
    missing_count = sum(len(rows) for _, rows in finder.iterate_missing_images())
    if not missing_count:
        return True
    logger.info(f"Embedding {missing_count:,} images with {embedder.model_version or 'the backbone'}.")
    progress = ProgressReporter(missing_count, on_progress)
    for images, finished_paths in finder.iterate_chunks(embedder.on_demand_limit):
        if time.monotonic() > deadline or not embedder.is_current():
            return False
        # A query, or another run of this job, may have embedded some meanwhile.
        embed_and_store(embedder, images.filter(~index.compute_stored_mask(images)), progress)
        index = VectorIndex(workspace, embedder.embedder_id)
        finder.mark_complete(finished_paths, index)
    return True


def _try_start_daily_check(embedder: Embedder) -> bool:
    """Return whether the last full check is a day old, and if so record this one."""
    marker_path = get_index_directory(embedder.workspace, embedder.embedder_id) / "full-check"
    if marker_path.exists() and abs(time.time() - marker_path.stat().st_mtime) < _FULL_CHECK_INTERVAL_S:
        return False
    marker_path.parent.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    return True
