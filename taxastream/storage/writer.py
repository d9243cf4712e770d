"""Commits a batch so that each input is stored once, through crashes and with concurrent writers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.core.workspace import StorageLocation
from taxastream.domain.clock_correction import apply_clock_corrections
from taxastream.storage.delta_tables import get_table_id
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import (
    DETECTIONS,
    IMAGES,
    LABELS,
    PREDICTIONS,
    REJECTS,
    SCREENINGS,
    replace_column,
)


@dataclass(frozen=True)
class BatchRows:
    """The rows of one batch, by table."""

    predictions: pa.Table = field(default_factory=PREDICTIONS.empty_table)
    images: pa.Table = field(default_factory=IMAGES.empty_table)
    rejects: pa.Table = field(default_factory=REJECTS.empty_table)
    detections: pa.Table = field(default_factory=DETECTIONS.empty_table)
    labels: pa.Table = field(default_factory=LABELS.empty_table)
    screenings: pa.Table = field(default_factory=SCREENINGS.empty_table)

    @classmethod
    def concatenate(cls, parts: Sequence[BatchRows]) -> Self:
        table_names = [table_field.name for table_field in fields(cls)]
        return cls(*(pa.concat_tables([getattr(part, name) for part in parts]) for name in table_names))


class BatchWriter:
    """The only code that adds predictions and stores source offsets. An instance is not thread-safe."""

    def __init__(
        self, location: StorageLocation, *, should_create: bool = True, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.repositories = RepositorySet(location, should_create=should_create, clock=clock)
        self._predictions = self.repositories.predictions
        self._clock = clock
        self._deployments_warned_of_copies: set[str] = set()

    @property
    def table_id(self) -> str:
        """The random id of `predictions`, which identifies this set of tables on any machine."""
        return get_table_id(self._predictions.delta)

    def get_next_offset(self, marker: str) -> int | None:
        """Return the first offset of a partition that may not be stored yet, or None for a new one."""
        return self._predictions.read_marker(marker)

    def commit_batch(
        self,
        rows: BatchRows,
        next_offsets: Mapping[str, int],
        validate_predictions: Callable[[pa.Table], None] | None = None,
    ) -> pa.Table:
        """Store a batch, and return the predictions that were new or replaced another.

        A crash before step 3 leaves the offsets unchanged, so the source sends the batch again, and each
        step skips what it has stored. A writer that lost its partition may move an offset back, which only
        makes the next reader skip ids that are already stored.

        Args:
            next_offsets: By marker, the first offset after this batch.
            validate_predictions: Gets the new predictions inside the transaction, and may raise to abort
                it. It must not refresh `predictions`.
        """
        # 1. Append to the other tables, so that no prediction is ever stored without its rows there.
        self._append_dependent_rows(rows)

        # 2. Replace the stored predictions of frames that have new boxes. The rows are reversed, so that of
        #    several for one frame, the last with boxes comes first and is kept.
        boxed_rows = rows.predictions.filter(pc.field("boxes_id").is_valid())[::-1]
        unboxed_rows = rows.predictions.filter(pc.field("boxes_id").is_null())
        replacement_rows = self._replace_reboxed_predictions(boxed_rows, rows.images)

        # 3. Append the new predictions, even if there are none, in one commit with the offsets.
        def validate_and_complete(new_rows: pa.Table) -> pa.Table:
            if validate_predictions:
                validate_predictions(new_rows)
            return self._set_copy_flag_and_timestamps(new_rows)

        candidate_rows = pa.concat_tables([boxed_rows, unboxed_rows])
        added_rows = self._predictions.append_table(candidate_rows, next_offsets, validate_and_complete)

        self._warn_about_copies(added_rows)
        return pa.concat_tables([added_rows, replacement_rows])

    def _append_dependent_rows(self, rows: BatchRows) -> None:
        """Append the batch's rows to every table but `predictions`."""
        repositories = self.repositories
        for repository, table_rows in (
            (repositories.images, rows.images),
            (repositories.rejects, rows.rejects),
            (repositories.screenings, rows.screenings),
            (repositories.labels, rows.labels),
        ):
            if table_rows:
                repository.append_table(table_rows)
        if rows.detections:
            repositories.detections.store_detections(rows.detections)

    def _replace_reboxed_predictions(self, boxed_rows: pa.Table, image_rows: pa.Table) -> pa.Table:
        """Replace each stored prediction that has another `boxes_id`, and return the rows that did so.

        Of several of `boxed_rows` for one frame, the first applies. A frame that thereby leaves the backlog
        gets its reduced copy from `image_rows`.
        """
        if not boxed_rows:
            return boxed_rows
        new_rows = {row["image_id"]: row for row in reversed(boxed_rows.to_pylist())}
        stored_boxes_ids = self._predictions.read_boxes_ids(self._predictions.find_stored_keys(new_rows))
        replacements = {
            image_id: new_rows[image_id]
            for image_id, stored_boxes_id in stored_boxes_ids.items()
            if stored_boxes_id != new_rows[image_id]["boxes_id"]
        }
        if replacements:
            # Boxes first: after a crash between the two, the stored `boxes_id` still causes another attempt.
            new_boxes_ids = {image_id: row["boxes_id"] for image_id, row in replacements.items()}
            self.repositories.detections.remove_outdated_boxes(new_boxes_ids)
            backlog_ids = self._predictions.replace_classifications(replacements)
            if backlog_ids:
                was_in_backlog = pc.field("image_id").isin(list(backlog_ids))
                self.repositories.images.replace_originals(image_rows.filter(was_in_backlog))
        return pa.Table.from_pylist(list(replacements.values()), boxed_rows.schema)

    def _set_copy_flag_and_timestamps(self, new_rows: pa.Table) -> pa.Table:
        """Set `is_copy`, `arrived_at` and `captured_at`, which depend on the state at the commit."""
        new_rows = self._predictions.flag_copies(new_rows)
        new_rows = replace_column(new_rows, "arrived_at", self._clock.now())
        deployments = self.repositories.deployments.load_deployments()
        return apply_clock_corrections(new_rows, "captured_at", deployments)

    def _warn_about_copies(self, added_rows: pa.Table) -> None:
        """Warn, once per deployment, of images that are also stored under another deployment."""
        copies = added_rows.select(["image_id", "deployment", "source"]).filter(added_rows["is_copy"])
        for row in copies.to_pylist():
            if row["deployment"] in self._deployments_warned_of_copies:
                continue
            self._deployments_warned_of_copies.add(row["deployment"])
            other_name = self._predictions.find_other_deployments([row["image_id"]]).get(row["image_id"])
            logger.warning(
                f"Images of {row['deployment']!r}, such as {row['source']}, are already stored under "
                f"{other_name!r}, and would be counted in both. List them with "
                "`taxastream deployments copies`, and merge two deployments with `deployments rename`."
            )
