"""Extends the labels of a record table's row, which names an event's first frame, to its other frames."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from taxastream.analytics.events import BURST_GAP_S
from taxastream.domain.records import PersonLabel, get_file_name
from taxastream.review.image_matching import StoredImage
from taxastream.review.label_readers.record import LabelRecord
from taxastream.storage.query import Connection
from taxastream_taxonomy.lineages import normalize_name

# The longest interval that is commonly used for independence. It matters only where frames are missing.
_MAX_EVENT_GAP = timedelta(minutes=60)


class _Frame(NamedTuple):
    """The fields are in the sort order of a deployment's frames."""

    captured_at: datetime
    source: str
    image_id: str

    @property
    def directory(self) -> str:
        return self.source.replace("\\", "/").rpartition("/")[0]


class _EventRecord(NamedTuple):
    record: LabelRecord
    deployment: str
    first_frame: _Frame


def infer_event_labels(
    connection: Connection, matches: Sequence[tuple[LabelRecord, StoredImage]]
) -> dict[str, list[PersonLabel]]:
    """Return inferred labels by image id, for the frames that no record names."""
    labelled_matches = [(record, image) for record, image in matches if record.labels]
    events = [
        _EventRecord(record, image.deployment, _Frame(image.captured_at, image.source, image.image_id))
        for record, image in labelled_matches
        if record.event_image_count != 1 and image.captured_at
    ]
    if not events:
        return {}
    frames_by_deployment = _read_sorted_frames(connection, {event.deployment for event in events})
    direct_labels: dict[str, set[str]] = defaultdict(set)
    for record, image in labelled_matches:
        direct_labels[image.image_id].update(label.label for label in record.labels)
    # By image id, the first frame of the event that the frame is assigned to.
    first_frame_ids = {image_id: image_id for image_id in direct_labels}

    inferred_labels: dict[str, list[PersonLabel]] = defaultdict(list)
    # Later events go first, so that an event that another species interrupts skips that species' frames.
    events.sort(key=lambda event: event.first_frame, reverse=True)
    for record, deployment, first_frame in events:
        frames = frames_by_deployment[deployment]
        event_labels = {label.label for label in record.labels}
        remaining_count = (record.event_image_count or len(frames)) - 1
        for frame in _iterate_following_frames(frames, first_frame, record):
            is_next_event = not event_labels.isdisjoint(direct_labels.get(frame.image_id, ()))
            if is_next_event or not remaining_count:
                break
            first_frame_ids.setdefault(frame.image_id, first_frame.image_id)
            if first_frame_ids[frame.image_id] == first_frame.image_id:
                inferred_labels[frame.image_id] += [
                    replace(label, is_inferred=True) for label in record.labels
                ]
                remaining_count -= 1
    return inferred_labels


def _read_sorted_frames(connection: Connection, deployments: Collection[str]) -> dict[str, list[_Frame]]:
    rows = connection.sql(
        """SELECT deployment, captured_at, source, image_id FROM predictions
           WHERE list_contains($1, deployment) AND captured_at NOT NULL""",
        params=[sorted(deployments)],
    ).to_arrow_table()
    frames_by_deployment = defaultdict(list)
    for deployment, *frame_fields in zip(*rows.to_pydict().values(), strict=True):
        frames_by_deployment[deployment].append(_Frame(*frame_fields))
    return {deployment: sorted(frames) for deployment, frames in frames_by_deployment.items()}


def _iterate_following_frames(
    sorted_frames: list[_Frame], first_frame: _Frame, record: LabelRecord
) -> Iterator[_Frame]:
    """Yield the frames after `first_frame`, up to the first gap that ends its event or burst."""
    max_gap = _MAX_EVENT_GAP if record.event_image_count else timedelta(seconds=BURST_GAP_S)
    directory = first_frame.directory
    # A record table's species can come from the name of the frame's directory.
    is_species_directory = normalize_name(get_file_name(directory)) == normalize_name(record.labels[0].label)
    previous_time = first_frame.captured_at
    for index in range(bisect_right(sorted_frames, first_frame), len(sorted_frames)):
        frame = sorted_frames[index]
        if frame.captured_at - previous_time > max_gap:
            return
        if not is_species_directory or frame.directory == directory:
            previous_time = frame.captured_at
            yield frame
