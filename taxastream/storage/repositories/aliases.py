"""The append-only table `image_aliases`, which maps other ids of an exposure to its stored image.

It holds four kinds of row:

- An alias: an input whose id is `alias_id` is the image `image_id`.
- A claim: `alias_id` is a stored image's id with `_CLAIM_SUFFIX`, and `image_id` is the one input that may
  give that image a time or an object number.
- An unsampled second: `alias_id` is the clock prefix of `image_id`, with `_UNSAMPLED_SUFFIX`. A uniquely
  named image of that second was stored without its sample.
- An expired image: `alias_id` is `image_id` with `_EXPIRED_SUFFIX`, and the row preserves its `content_hash`.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa
from deltalake import DeltaTable

from taxastream.domain.image_id import ImageId
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.schemas import Row

_CLAIM_SUFFIX = "-claim"
_UNSAMPLED_SUFFIX = "-unsampled"
_EXPIRED_SUFFIX = "-expired"
# An alias's target gets an alias of its own when it is merged away. Crashed writers can leave a cycle.
_MAX_CHAIN_LENGTH = 8
_ROWS_PER_COMMIT = 200_000


class Alias(NamedTuple):
    alias_id: str
    image_id: str
    content_hash: str | None = None
    source: str | None = None
    """The duplicate's path, by which label files and detector files may name the image."""


class AliasRepository(KeyedDeltaTable):
    table_name = "image_aliases"

    @property
    def created_at(self) -> datetime:
        """When this table was created. Table format 2 added it, so older workspaces were migrated then."""
        return datetime.fromtimestamp(self.delta.metadata().created_time / 1000, UTC)

    def store_aliases(self, aliases: Iterable[Alias]) -> None:
        """Store the aliases whose `alias_id` is new."""
        self.append_rows([alias._asdict() for alias in aliases])

    def list_sources(self) -> list[dict[str, str]]:
        """Return `image_id` and `source` of each duplicate that had a path."""
        return self.read_rows("source IS NOT NULL", ["image_id", "source"]).to_pylist()

    def get_chains(self, alias_ids: Collection[str]) -> dict[str, list[str]]:
        """Return the successive targets of each of `alias_ids` that has any. A target may not be stored."""
        target_ids = self._read_target_ids(alias_ids)
        chains = {alias_id: [target_id] for alias_id, target_id in target_ids.items()}
        for _ in range(_MAX_CHAIN_LENGTH):
            target_ids = self._read_target_ids(set(target_ids.values()))
            for chain in chains.values():
                if chain[-1] in target_ids:
                    chain.append(target_ids[chain[-1]])
        return chains

    def get_claimants(self, image_ids: Collection[str]) -> dict[str, str]:
        """Return the id of the input that has claimed each of `image_ids`, for those that are claimed."""
        claims = self._read_target_ids([image_id + _CLAIM_SUFFIX for image_id in image_ids])
        return {key.removesuffix(_CLAIM_SUFFIX): claimant_id for key, claimant_id in claims.items()}

    def claim_images(self, claimant_ids: Mapping[str, str]) -> bool:
        """Claim each stored image for an input's id. Return False if another input claimed one first."""
        self.store_aliases(
            Alias(image_id + _CLAIM_SUFFIX, claimant_id) for image_id, claimant_id in claimant_ids.items()
        )
        return self.get_claimants(claimant_ids) == claimant_ids

    def mark_unsampled(self, image_ids: Iterable[str]) -> None:
        """Record that the capture second of each image holds an image with no sample."""
        self.store_aliases(
            Alias(ImageId(image_id).clock_prefix + _UNSAMPLED_SUFFIX, image_id) for image_id in image_ids
        )

    def find_marked_seconds(self, clock_prefixes: Collection[str]) -> set[str]:
        """Return those of `clock_prefixes` that `mark_unsampled` has recorded."""
        marks = self._read_target_ids([prefix + _UNSAMPLED_SUFFIX for prefix in clock_prefixes])
        return {key.removesuffix(_UNSAMPLED_SUFFIX) for key in marks}

    def preserve_content_hashes(self, images: DeltaTable, predicate: str) -> None:
        """Copy the content hashes of the `images` rows that match `predicate`, before those rows expire."""
        pending_rows: list[Row] = []
        for batch in images.scan(columns=["image_id", "content_hash"], predicate=predicate):
            for row in pa.record_batch(batch).to_pylist():
                pending_rows.append(row | {"alias_id": row["image_id"] + _EXPIRED_SUFFIX})
            if len(pending_rows) >= _ROWS_PER_COMMIT:
                self.append_rows(pending_rows)
                pending_rows = []
        self.append_rows(pending_rows)

    def _read_target_ids(self, alias_ids: Collection[str]) -> dict[str, str]:
        """Return the `image_id` of each of `alias_ids` that is stored."""
        if not alias_ids:
            return {}
        self.refresh()
        rows = self.read_by_keys(self.key_index.find_candidate_keys(alias_ids), ["alias_id", "image_id"])
        return {row["alias_id"]: row["image_id"] for row in rows.to_pylist()}
