"""The reads by which the duplicate check finds stored images."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.domain.image_id import ImageId
from taxastream.storage.delta_tables import count_rows
from taxastream.storage.indexes import ContentHashIndex
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate, build_prefix_predicate
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import PREDICTIONS, Row


class ExposureLookup:
    """Reads `columns` of `predictions` at its loaded version.

    A refresh would hide another writer from a pending commit. Every other table is refreshed: those are
    written first, so they cover that version.
    """

    def __init__(self, repositories: RepositorySet, columns: list[str]) -> None:
        self._repositories = repositories
        self._predictions = repositories.predictions
        self._columns = columns
        # Expiry copies a hash to `image_aliases` before it deletes the row, so `images` is searched first.
        self._content_indexes = [
            (repository, ContentHashIndex(repository.delta))
            for repository in (repositories.images, repositories.aliases)
        ]
        self._seconds_without_unsampled_rows: set[str] = set()
        self._has_expired_images: bool | None = None
        self._samples_version = -1
        self._sample_instruments: dict[str, set[str]] = {}

    def read_by_id(self, image_ids: Collection[str]) -> list[Row]:
        candidate_ids = self._predictions.key_index.find_candidate_keys(image_ids)
        if not candidate_ids:
            return []
        return self._scan_predictions(build_in_predicate("image_id", candidate_ids))

    def read_under_any_deployment(self, image_ids: Collection[str]) -> list[Row]:
        """Return the rows whose ids equal one of `image_ids` apart from the deployment hash."""
        candidate_ids = self._predictions.key_index.find_ids_under_any_deployment(image_ids)
        if not candidate_ids:
            return []
        base_ids = {ImageId(image_id).base_id for image_id in candidate_ids}
        return self._scan_predictions(build_prefix_predicate("image_id", base_ids))

    def read_by_second(self, image_ids: Collection[str]) -> list[Row]:
        """Return the rows whose ids start with the same clock reading as one of `image_ids`."""
        if not image_ids:
            return []
        return self._scan_predictions(build_prefix_predicate("image_id", _get_clock_prefixes(image_ids)))

    def read_unsampled_by_second(self, image_ids: Collection[str]) -> list[Row]:
        """Like `read_by_second`, for rows with no sample.

        A second that had no such row is read again only if `AliasRepository.mark_unsampled` has marked it.
        """
        requested_seconds = _get_clock_prefixes(image_ids)
        marked_seconds = self._repositories.aliases.find_marked_seconds(requested_seconds)
        seconds = (requested_seconds - self._seconds_without_unsampled_rows) | marked_seconds
        if not seconds:
            return []
        rows = self._scan_predictions(f"{build_prefix_predicate('image_id', seconds)} AND sample_id IS NULL")
        occupied_seconds = _get_clock_prefixes([row["image_id"] for row in rows])
        self._seconds_without_unsampled_rows |= seconds - occupied_seconds
        return rows

    def find_by_content(self, content_hashes: Collection[str]) -> dict[str, set[str]]:
        """Return image ids by content hash. An id may have no prediction."""
        if not content_hashes:
            return {}
        ids_by_hash: dict[str, set[str]] = {}
        for repository, content_index in self._content_indexes:
            repository.refresh()
            for content_hash, image_ids in content_index.find_image_ids(content_hashes).items():
                ids_by_hash.setdefault(content_hash, set()).update(image_ids)
        return ids_by_hash

    def has_expired_images(self) -> bool:
        """Return whether `images` had fewer rows than `predictions` at the first call."""
        if self._has_expired_images is None:
            images = self._repositories.images
            images.refresh()
            self._has_expired_images = count_rows(images.delta) < count_rows(self._predictions.delta)
        return self._has_expired_images

    def read_deployment(self, deployment: str, max_rows: int, instruments: Collection[str]) -> pa.Table:
        """Scan for a deployment's rows. Beyond the first `max_rows`, keep only those of `instruments`."""
        predicate = f"{build_equality_predicate('deployment', deployment)} AND instrument IS NOT NULL"
        schema = pa.schema(map(PREDICTIONS.field, self._columns))
        instrument_array = pa.array(list(instruments), pa.string())
        parts = [schema.empty_table()]
        row_count = 0
        for batch in self._predictions.delta.scan(columns=self._columns, predicate=predicate):
            rows = pa.table(pa.record_batch(batch)).cast(schema)
            if row_count > max_rows:
                rows = rows.filter(pc.is_in(rows["instrument"], instrument_array))
            parts.append(rows)
            row_count += len(rows)
        return pa.concat_tables(parts)

    def get_sample_instruments(self, deployment: str) -> set[str]:
        """Return the instruments of the deployment's stored samples."""
        samples = self._repositories.samples
        version = samples.refresh()
        if version != self._samples_version:
            self._sample_instruments = samples.read_instruments_by_deployment()
            self._samples_version = version
        return self._sample_instruments.get(deployment, set())

    def _scan_predictions(self, predicate: str) -> list[Row]:
        return self._predictions.scan_loaded_version(predicate, self._columns).to_pylist()


def _get_clock_prefixes(image_ids: Collection[str]) -> set[str]:
    return {ImageId(image_id).clock_prefix for image_id in image_ids}
