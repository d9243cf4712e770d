"""Classifies stored images again into the table `backfill`, and on request adopts those results."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from taxastream.analytics.caveats import list_caveats
from taxastream.analytics.figures import compute_counts
from taxastream.analytics.selection import Selection
from taxastream.analytics.session_factory import open_analysis_session
from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.runner import ClassifyFunction
from taxastream.pipeline.stored_images import ImageChunk, classify_stored_images
from taxastream.sources.base import MAX_BATCH_BYTES
from taxastream.storage.predicates import quote_literal
from taxastream.storage.query import Connection, open_connection, open_scratch_database
from taxastream.storage.repositories.predictions import DetectionRepository, PredictionRepository
from taxastream.storage.repositories.retraining import BackfillRepository
from taxastream.storage.schemas import BACKFILL, Row

ChunkClassifier = Callable[[Iterable[ImageChunk]], Iterable[pa.Table]]
"""Applies `reclassify_chunk` to each chunk, in any process."""

_ROWS_PER_ADOPTION_BATCH = 100_000
_COMMIT_INTERVAL_S = 10
_IMAGES_PER_FETCH = 16
# The images that another version of the model classified, and that have no result of this version yet.
_CREATE_PENDING_IMAGES = """
    CREATE TEMP TABLE pending_images AS
    SELECT image_id, boxes_id, boxes
    FROM (SELECT image_id, boxes_id FROM predictions
          WHERE list_contains($other_versions, model_version) AND route != 'detector'
          EXCEPT SELECT image_id, boxes_id FROM backfill WHERE model_version = $version)
    LEFT JOIN (SELECT image_id, boxes_id,
                      list({'detection_id': detection_id, 'score': score,
                            'x': x, 'y': y, 'width': width, 'height': height}) AS boxes
               FROM detections GROUP BY ALL) USING (image_id, boxes_id)"""
# Cropped from a reduced copy, a smaller box is under about 100 px, and would get a worse label than it has.
_HAS_ENOUGH_RESOLUTION = """
    (NOT reduced OR coalesce(list_min([greatest(box.width, box.height) FOR box IN boxes]) >= 0.15, true))"""


def backfill_images(workspace: Workspace, model: ModelVersion, classify_chunks: ChunkClassifier) -> int:
    """Store a result of `model` for each image that lacks one, and return the number of images."""
    results = BackfillRepository(workspace.tables)
    image_count = 0
    for rows in _concatenate_per_interval(classify_chunks(_read_pending_chunks(workspace, model))):
        image_count += results.append_table(rows)["detection_id"].null_count
        logger.info(f"Classified {image_count:,} images again.")
    return image_count


def reclassify_chunk(classify: ClassifyFunction, chunk: ImageChunk) -> pa.Table:
    """Return rows of `backfill`: one for each image, and one for each of its boxes."""
    batch_rows = classify_stored_images(classify, chunk)
    scored_rows = batch_rows.predictions.to_pylist() + batch_rows.detections.to_pylist()
    rows = [_build_result_row(row) for row in scored_rows]
    return pa.Table.from_pylist(rows, BACKFILL)


def has_backfill_results(workspace: Workspace, model: ModelVersion) -> bool:
    with open_connection(workspace, ["backfill"]) as connection:
        query = "SELECT 1 FROM backfill WHERE model_version = $1 LIMIT 1"
        return bool(connection.execute(query, [model.version]).fetchall())


def compare_counts(workspace: Workspace, model: ModelVersion, selection: Selection) -> pa.Table:
    """Return each count and abundance as it is, and as it would be if the model's results were adopted."""
    current_counts = _compute_sparse_counts(workspace, selection)
    new_counts = _compute_sparse_counts(workspace, replace(selection, backfill=model.version))
    with open_scratch_database(workspace) as connection:
        connection.register("current_counts", current_counts)
        connection.register("new_counts", new_counts)
        return connection.sql(
            f"""SELECT {selection.per}, depth_min_m, depth_max_m, period, taxon, rank,
                       sum(count * (1 - is_new))::BIGINT AS count,
                       sum(count * is_new)::BIGINT AS new_count,
                       sum(count * (2 * is_new - 1))::BIGINT AS change,
                       sum(abundance * (1 - is_new)) AS abundance,
                       sum(abundance * is_new) AS new_abundance,
                       any_value(unit) AS unit
                FROM (SELECT *, 0 AS is_new FROM current_counts UNION ALL SELECT *, 1 FROM new_counts)
                GROUP BY ALL ORDER BY ALL"""
        ).to_arrow_table()


def adopt_results(workspace: Workspace, model: ModelVersion) -> int:
    """Move the model's results from `backfill` into `predictions` and `detections`.

    Return the number of images. After a crash, call it again.
    """
    if ModelRegistry(workspace).get_current_version(model.model_name) != model.version:
        raise UserError(
            f"{model.version} is no longer current, so nothing was adopted. Run `taxastream backfill` again."
        )
    detections = DetectionRepository(workspace.tables)
    predictions = PredictionRepository(workspace.tables)
    results = BackfillRepository(workspace.tables)

    # Boxes first, since an image whose prediction has been replaced counts as done.
    for box_results in _read_sorted_results(workspace, model, is_for_boxes=True):
        detections.replace_scores(box_results, model.version)
    adopted_count = 0
    progress_timer = IntervalTimer()
    for image_results in _read_sorted_results(workspace, model, is_for_boxes=False):
        adopted_count += predictions.replace_scores(image_results, model.version)
        if progress_timer.is_due():
            logger.info(f"Adopted the results of {adopted_count:,} images so far.")

    # No model ran on a frame without animals, but its old version would mark the period as mixed.
    predictions.replace_version_of_empty_frames(_list_other_versions(workspace, model), model.version)
    # A result that was not adopted reaches no `past_` table, and may be the only evidence of a person.
    results.remove_results(model.version, retained_keys=_find_outdated_result_ids(workspace, model))
    return adopted_count


def _read_pending_chunks(workspace: Workspace, model: ModelVersion) -> Iterator[ImageChunk]:
    """Yield the stored images that `model` has yet to classify, in chunks of one batch's size."""
    with open_connection(workspace, ["predictions", "images", "detections", "backfill"]) as connection:
        parameters = {"other_versions": _list_other_versions(workspace, model), "version": model.version}
        connection.execute(_CREATE_PENDING_IMAGES, parameters)
        [(pending_count, usable_count)] = connection.sql(
            f"""SELECT count(*), count(images.image_id) FILTER ({_HAS_ENOUGH_RESOLUTION})
                FROM pending_images LEFT JOIN images USING (image_id)"""
        ).fetchall()
        if usable_count < pending_count:
            logger.warning(
                f"{pending_count - usable_count:,} images keep their earlier labels: they have expired, "
                "or have a box that is too small in their reduced copy."
            )
        if usable_count:
            logger.info(f"Classifying {usable_count:,} images again.")
            yield from _stream_image_chunks(connection, workspace.settings.serving.batch_images)


def _stream_image_chunks(connection: Connection, images_per_chunk: int) -> Iterator[ImageChunk]:
    """Yield the usable rows of `pending_images` with their bytes. A chunk also ends at `MAX_BATCH_BYTES`."""
    # The join must hash the ids and stream the images. The other way round, all bytes would be in memory.
    connection.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
    query = connection.sql(
        f"""SELECT bytes, pending_images.* FROM images JOIN pending_images USING (image_id)
            WHERE {_HAS_ENOUGH_RESOLUTION}"""
    )
    chunk: ImageChunk = []
    chunk_bytes = 0
    for batch in query.to_arrow_reader(_IMAGES_PER_FETCH):
        chunk += batch.to_pylist()
        chunk_bytes += batch.nbytes
        if len(chunk) >= images_per_chunk or chunk_bytes >= MAX_BATCH_BYTES:
            yield chunk
            chunk = []
            chunk_bytes = 0
    if chunk:
        yield chunk


def _concatenate_per_interval(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield one table per commit interval. With a file per chunk, each commit is slower than the last."""
    commit_timer = IntervalTimer(_COMMIT_INTERVAL_S)
    buffered_tables = []
    for table in tables:
        buffered_tables.append(table)
        if commit_timer.is_due():
            yield pa.concat_tables(buffered_tables)
            buffered_tables = []
    if buffered_tables:
        yield pa.concat_tables(buffered_tables)


def _build_result_row(scored_row: Row) -> Row:
    """Return a row of `backfill`, whose key is equal for the same image, box and model version."""
    image_id = scored_row["image_id"]
    identity = repr(
        [image_id, scored_row["boxes_id"], scored_row.get("detection_id"), scored_row["model_version"]]
    )
    digest = hashlib.sha256(identity.encode()).hexdigest()
    backfill_id = f"{ImageId(image_id).clock_prefix}-{digest[:32]}"
    return scored_row | {"backfill_id": backfill_id}


def _compute_sparse_counts(workspace: Workspace, selection: Selection) -> pa.Table:
    """Return the counts with no rows for absent taxa, and log their caveats."""
    with open_analysis_session(workspace, selection, should_pool_stations=True) as session:
        for caveat in list_caveats(session):
            logger.warning(caveat)
        return compute_counts(session, is_sparse=True)


def _read_sorted_results(
    workspace: Workspace, model: ModelVersion, *, is_for_boxes: bool
) -> Iterator[pa.Table]:
    """Yield batches of the model's results for boxes or for whole images, sorted by that table's key."""
    key_column = "detection_id" if is_for_boxes else "image_id"
    detection_id_test = "detection_id IS NOT NULL" if is_for_boxes else "detection_id IS NULL"
    with open_connection(workspace, ["backfill"]) as connection:
        results = connection.sql(
            f"""FROM backfill
                WHERE model_version = {quote_literal(model.version)} AND {detection_id_test}
                ORDER BY {key_column}"""
        )
        for batch in results.to_arrow_reader(_ROWS_PER_ADOPTION_BATCH):
            yield pa.table(batch)


def _find_outdated_result_ids(workspace: Workspace, model: ModelVersion) -> list[str]:
    """Return the `backfill_id` of each result whose frame has received other boxes since."""
    with open_connection(workspace, ["backfill", "predictions"]) as connection:
        rows = connection.execute(
            """SELECT backfill_id FROM backfill JOIN predictions USING (image_id)
               WHERE backfill.model_version = $1
                   AND backfill.boxes_id IS DISTINCT FROM predictions.boxes_id""",
            [model.version],
        ).fetchall()
    return [backfill_id for (backfill_id,) in rows]


def _list_other_versions(workspace: Workspace, model: ModelVersion) -> list[str]:
    """Return the other versions of the same model name."""
    versions = ModelRegistry(workspace).list_versions(model.model_name)
    return [version for version in versions if version != model.version]
