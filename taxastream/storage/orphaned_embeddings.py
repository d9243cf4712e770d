"""Deletes the vectors of images that have expired or were merged, of replaced boxes and of lost embedders."""

from contextlib import suppress
from datetime import UTC, datetime

from deltalake.exceptions import CommitFailedError

from taxastream.core.workspace import Workspace
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.embeddings import EmbeddingRepository

_SELECT_ORPHANED_KEYS = """
    SELECT embedding_id FROM embeddings
    ANTI JOIN (SELECT image_id, boxes_id FROM predictions SEMI JOIN images USING (image_id)) AS stored
    ON embeddings.image_id = stored.image_id AND embeddings.boxes_id IS NOT DISTINCT FROM stored.boxes_id
    UNION SELECT embedding_id FROM embeddings ANTI JOIN embedders USING (embedder_id)"""


def remove_orphaned_embeddings(workspace: Workspace) -> int:
    """Return how many rows were deleted from `embeddings`, which must exist."""
    # A vector that is stored later may belong to an image that is newer than the connection's snapshot.
    started_at = datetime.now(UTC)
    with open_connection(workspace, ["predictions", "images", "embedders", "embeddings"]) as connection:
        keys = connection.sql(_SELECT_ORPHANED_KEYS).to_arrow_table()
    if not keys:
        return 0
    # After a conflict with a compaction, the next run deletes them.
    with suppress(CommitFailedError):
        return EmbeddingRepository(workspace.tables, should_create=False).remove_old_keys(keys, started_at)
    return 0
