"""The image id, which does not change with the path, the route, a photo tagger or a clock correction.

    20240501T120000-ef399c06ae4eac4116b10b93-6f021f02
    |-------------| clock prefix: the instrument's clock reading, or zeros if there is none
    |--------------------------------------| base id: adds a digest of the time, object number and content
                                             |------| deployment hash

The time comes first so that a search for a batch's ids reads a narrow range of a table. Ids are a stored
format: any change here makes every stored image count again.
"""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

CLOCK_PREFIX_LENGTH = 15
BASE_ID_LENGTH = 40
_HOUR_PREFIX_LENGTH = 11
_DEPLOYMENT_HASH_LENGTH = 8
_ID_PATTERN = re.compile(r"\d{8}T\d{6}-[0-9a-f]{24}(-[0-9a-f]{8})?", re.ASCII)

SQL_MACROS = f"""
    CREATE OR REPLACE TEMP MACRO get_clock_prefix(image_id) AS left(image_id, {CLOCK_PREFIX_LENGTH});
    CREATE OR REPLACE TEMP MACRO get_base_id(image_id) AS left(image_id, {BASE_ID_LENGTH});
    CREATE OR REPLACE TEMP MACRO get_deployment_hash(image_id) AS right(image_id, {_DEPLOYMENT_HASH_LENGTH});
"""
"""The DuckDB equivalents of `ImageId`'s properties."""


class ImageId(str):
    """A `str` subclass, so that Arrow, DuckDB and sets take it with no conversion."""

    __slots__ = ()

    @classmethod
    def compute(
        cls, deployment: str, capture_time: datetime | None, object_number: str | None, content_hash: str
    ) -> ImageId:
        """Compute an image's id. The zone of `capture_time` is ignored, since a tagger may add one later."""
        clock_reading = _format_clock_reading(capture_time)
        digest = hashlib.sha256(json.dumps([clock_reading, object_number, content_hash]).encode())
        clock_prefix = clock_reading[:19].replace("-", "").replace(":", "")
        base_id = f"{clock_prefix}-{digest.hexdigest()}"[:BASE_ID_LENGTH]
        return cls(f"{base_id}-{hash_deployment(deployment)}")

    @classmethod
    def parse(cls, text: str) -> ImageId | None:
        """Return `text` as an id if it is one, with or without its deployment hash."""
        return cls(text) if _ID_PATTERN.fullmatch(text) else None

    @property
    def clock_prefix(self) -> str:
        return self[:CLOCK_PREFIX_LENGTH]

    @property
    def hour_prefix(self) -> str:
        return self[:_HOUR_PREFIX_LENGTH]

    @property
    def base_id(self) -> str:
        """The part that is equal under every deployment."""
        return self[:BASE_ID_LENGTH]

    @property
    def deployment_hash(self) -> str:
        """Empty for an id in an export that withholds the deployment."""
        return self[BASE_ID_LENGTH + 1 :]

    @property
    def has_capture_time(self) -> bool:
        return not self.startswith("0000")

    def with_deployment(self, deployment: str) -> ImageId:
        """Return the id that the same image has under `deployment`."""
        return ImageId(f"{self.base_id}-{hash_deployment(deployment)}")

    def build_content_hash_matcher(
        self, capture_time: datetime | None, object_number: str | None
    ) -> Callable[[str], bool]:
        """Return a test of whether a content hash, with these arguments, computes to this id.

        It takes about a microsecond, since the JSON around the hash is encoded only once.
        """
        digest_input = json.dumps([_format_clock_reading(capture_time), object_number, ""])
        input_prefix = digest_input.removesuffix('"]').encode()
        expected_digest = self[CLOCK_PREFIX_LENGTH + 1 : BASE_ID_LENGTH]

        def is_matching_hash(content_hash: str) -> bool:
            digest = hashlib.sha256(input_prefix + content_hash.encode() + b'"]')
            return digest.hexdigest().startswith(expected_digest)

        return is_matching_hash


@lru_cache(1024)
def hash_deployment(deployment: str) -> str:
    """Return the suffix of the ids that are computed under the name `deployment`."""
    return hashlib.sha256(deployment.encode()).hexdigest()[:_DEPLOYMENT_HASH_LENGTH]


def _format_clock_reading(capture_time: datetime | None) -> str:
    if capture_time is None:
        return "0000-00-00T00:00:00"
    return capture_time.replace(tzinfo=None).isoformat(timespec="microseconds")
