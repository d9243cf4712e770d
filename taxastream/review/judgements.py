"""The read model of the `labels` table: the judgement that holds for an image.

An image has two independent histories: direct labels, which a person gave to that image, and labels that
were inferred from its event. The latest direct judgement holds. The latest inferred one holds only if there
is no direct one, or it was withdrawn. The SQL view `current_labels` follows the same rule.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa

from taxastream.storage.query import Connection
from taxastream.storage.schemas import Row

_VERSIONED_COLUMNS = ("label", "labelled_by", "individual_count", "draw")


@dataclass(frozen=True, slots=True)
class Judgement:
    """The rows of `labels` that were stored together for one image. An unlabelled image has none."""

    rows: tuple[Row, ...] = ()

    @property
    def labels(self) -> list[str]:
        return sorted(row["label"] for row in self.rows)

    @property
    def authors(self) -> list[str]:
        return sorted({row["labelled_by"] for row in self.rows if row["labelled_by"]})

    @property
    def individual_counts(self) -> dict[str, int | None]:
        """The number of individuals by label."""
        return {row["label"]: row["individual_count"] for row in self.rows}

    @property
    def is_inferred(self) -> bool:
        return any(row["is_inferred"] for row in self.rows)

    @property
    def is_audit_answer(self) -> bool:
        return any(row["draw"] for row in self.rows)

    @property
    def version_token(self) -> str:
        """The token for a compare-and-set, which is "" for an unlabelled image.

        It depends on the content alone, so an undo also restores the token, and undos can be chained.
        """
        if not self.rows:
            return ""
        contents = sorted(json.dumps([row[column] for column in _VERSIONED_COLUMNS]) for row in self.rows)
        return hashlib.sha256(json.dumps([contents, self.is_inferred]).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class LabelHistory:
    """All rows of `labels` for one image."""

    rows: Sequence[Row] = ()

    @property
    def label_ids(self) -> set[str]:
        return {row["label_id"] for row in self.rows}

    def get_current_judgement(self) -> Judgement:
        direct_judgement = self.get_latest_judgement(is_inferred=False)
        return direct_judgement if direct_judgement.rows else self.get_latest_judgement(is_inferred=True)

    def get_latest_judgement(self, *, is_inferred: bool) -> Judgement:
        """Return the last judgement of the direct or the inferred history. A withdrawal gives no rows."""
        rows = self._filter_rows(is_inferred=is_inferred)
        latest_key = max(map(_get_chronological_key, rows), default=None)
        latest_rows = [row for row in rows if _get_chronological_key(row) == latest_key]
        return Judgement(tuple(row for row in latest_rows if row["label"]))

    def get_latest_label_time(self, *, is_inferred: bool) -> datetime | None:
        return max(map(_get_label_time, self._filter_rows(is_inferred=is_inferred)), default=None)

    def _filter_rows(self, *, is_inferred: bool) -> list[Row]:
        return [row for row in self.rows if bool(row["is_inferred"]) == is_inferred]


def _get_label_time(label_row: Row) -> datetime:
    return label_row["labelled_at"] or label_row["stored_at"]


def _get_chronological_key(label_row: Row) -> tuple[datetime, datetime]:
    return _get_label_time(label_row), label_row["stored_at"]


def read_rows_of_images(connection: Connection, table_name: str, image_ids: Collection[str]) -> list[Row]:
    connection.register("requested_images", pa.table({"image_id": pa.array(list(image_ids), pa.string())}))
    rows = connection.sql(f"FROM {table_name} SEMI JOIN requested_images USING (image_id)")
    return rows.to_arrow_table().to_pylist()


def read_label_histories(connection: Connection, image_ids: Collection[str]) -> dict[str, LabelHistory]:
    """Return a history for each of `image_ids`. `connection` must have the table `labels`."""
    rows_by_image = defaultdict(list)
    for row in read_rows_of_images(connection, "labels", image_ids):
        rows_by_image[row["image_id"]].append(row)
    return {image_id: LabelHistory(rows_by_image[image_id]) for image_id in image_ids}


def read_judgements(connection: Connection, image_ids: Collection[str]) -> dict[str, Judgement]:
    """Return the current judgement of each of `image_ids`. `connection` must have the table `labels`."""
    histories = read_label_histories(connection, image_ids)
    return {image_id: history.get_current_judgement() for image_id, history in histories.items()}
