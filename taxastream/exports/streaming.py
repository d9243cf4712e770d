"""Streams a session's rows and the stored images into a package, in bounded memory."""

import posixpath
from typing import BinaryIO

import pyarrow as pa

from taxastream.analytics.session import AnalysisSession
from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.exports.destination import PackageWriter
from taxastream.media.containers import strip_metadata
from taxastream.parsing.csv_files import write_csv
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.images import read_stored_images

BATCH_ROW_COUNT = 20_000
_COPIED_IMAGES_SCHEMA = pa.schema([("image_id", pa.string()), ("file_path", pa.string())])


def read_column_types(session: AnalysisSession, relation_name: str) -> dict[str, str]:
    """Build a relation, and return the DuckDB type of each of its columns, in order."""
    session.require(relation_name)
    relation = session.connection.sql(f"FROM {relation_name}")
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def write_relation_as_csv(
    session: AnalysisSession,
    relation_name: str,
    file: BinaryIO,
    *,
    select_list: str = "*",
    delimiter: str = ",",
    has_header: bool = True,
) -> None:
    session.require(relation_name)
    rows = session.connection.sql(f"SELECT {select_list} FROM {relation_name}").to_arrow_reader(
        BATCH_ROW_COUNT
    )
    write_csv(rows, file, delimiter, has_header=has_header)


def read_available_images(session: AnalysisSession, image_id_query: str) -> pa.Table:
    """Return `image_id` and `reduced` for the selected images that have not expired.

    It has a connection of its own, since an analysis session does not open the table `images`.
    """
    requested_ids = session.fetch_table(image_id_query)
    with open_connection(session.workspace, ["images"]) as connection:
        connection.register("requested_ids", requested_ids)
        query = (
            "SELECT image_id, reduced IS TRUE AS reduced FROM images SEMI JOIN requested_ids USING (image_id)"
        )
        return connection.sql(query).to_arrow_table()


def copy_images(
    session: AnalysisSession, file_stem_query: str, package: PackageWriter, directory: str = ""
) -> None:
    """Copy stored images into `directory` of `package`, and fill the relation `copied_images`.

    The copies have no metadata, which may say where they were taken.

    Args:
        file_stem_query: SQL for two columns: an image's id, and its file's relative path without the suffix.
    """
    requested_images = session.fetch_table(f"{file_stem_query} ORDER BY 1")
    progress_timer = IntervalTimer()
    copied_count = 0
    copied_batches = []
    for batch in requested_images.to_batches(BATCH_ROW_COUNT):
        image_ids, file_stems = (column.to_pylist() for column in batch.columns)
        file_stems_by_id = dict(zip(image_ids, file_stems, strict=True))
        copied_rows = []
        for row in read_stored_images(session.workspace, image_ids):
            content, suffix = strip_metadata(row["bytes"])
            file_path = posixpath.join(directory, f"{file_stems_by_id[row['image_id']]}.{suffix}")
            package.write_file(file_path, content)
            copied_rows.append({"image_id": row["image_id"], "file_path": file_path})
            copied_count += 1
            if progress_timer.is_due():
                logger.info(f"Copied {copied_count:,} of {len(requested_images):,} images.")
        copied_batches.append(pa.RecordBatch.from_pylist(copied_rows, _COPIED_IMAGES_SCHEMA))
    session.load_rows("copied_images", pa.Table.from_batches(copied_batches, _COPIED_IMAGES_SCHEMA))

    if expired_count := len(requested_images) - copied_count:
        logger.warning(
            f"Images listed without a file, because their stored copy has expired: {expired_count:,}."
        )
