"""Assigns each stored image that people have labelled to training or to a test set."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from taxastream.catalog.direct_labels import read_direct_labels
from taxastream.catalog.label_resolver import LabelResolver
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import CAMERA
from taxastream.models.layout import ModelVersion
from taxastream.storage.query import open_connection
from taxastream.training.examples import Example
from taxastream.training.stored_examples import write_stored_examples

_HELD_OUT_ONE_IN = 5


class Split(Enum):
    TRAIN = auto()
    AUDIT = auto()
    """Drawn for an audit, and so a random test image."""
    HELD_OUT = auto()
    """A test image that a person selected for review."""


@dataclass(frozen=True)
class LabelledImage:
    example: Example
    split: Split
    content_hashes: set[str]
    """Of the original, and of the stored copy, which may be reduced."""


def read_labelled_images(
    workspace: Workspace, champion: ModelVersion, resolver: LabelResolver
) -> list[LabelledImage]:
    """Write the labelled images of the champion's model name to temporary files, in a reproducible order."""
    direct_labels = read_direct_labels(workspace, resolver, champion.version)
    if not direct_labels:
        return []
    stored_examples = write_stored_examples(
        workspace, champion.model_name, direct_labels, champion.manifest.largest_member_px
    )
    with open_connection(workspace, ["audits"]) as connection:
        audited_ids = {image_id for (image_id,) in connection.sql("SELECT image_id FROM audits").fetchall()}
    audited_hours = {_get_deployment_hour_key(ImageId(image_id)) for image_id in audited_ids}
    labelled_images = []
    for stored in stored_examples:
        if stored.image_id in audited_ids:
            split = Split.AUDIT
        else:
            split = _assign_unaudited_split(stored.image_id, stored.instrument, audited_hours)
        labelled_images.append(LabelledImage(stored.example, split, stored.content_hashes))
    return labelled_images


def _assign_unaudited_split(
    image_id: ImageId, instrument: str | None, audited_hours: Collection[str]
) -> Split:
    """Hold out a fixed fifth, by a hash of the id.

    A camera's frames of one hour look alike, so they share a split, and none is trained on if one is audited.
    """
    if instrument == CAMERA and image_id.has_capture_time:
        group_key = _get_deployment_hour_key(image_id)
        if group_key in audited_hours:
            return Split.HELD_OUT
    else:
        group_key = image_id.base_id
    is_held_out = zlib.crc32(group_key.encode()) % _HELD_OUT_ONE_IN == 0
    return Split.HELD_OUT if is_held_out else Split.TRAIN


def _get_deployment_hour_key(image_id: ImageId) -> str:
    """Return a key that the images of one deployment and clock hour share."""
    return f"{image_id.hour_prefix}-{image_id.deployment_hash}"
