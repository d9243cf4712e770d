"""Joins a Camtrap DP package's observations to its media, giving annotated frames."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from taxastream.domain.image_id import ImageId
from taxastream.domain.label_kinds import EMPTY_LABEL, HUMAN_LABEL, VEHICLE_LABEL, infer_label_kind
from taxastream.domain.records import Box, PersonLabel, Screening, assume_utc, create_clamped_box
from taxastream.parsing.cells import clean_name
from taxastream.sources.files import find_file_within
from taxastream.sources.readers.camtrap_dp.tables import CamtrapRow, find_table_paths, read_table_rows

_LABELS_BY_OBSERVATION_TYPE = {
    "blank": EMPTY_LABEL,
    "human": HUMAN_LABEL,
    "vehicle": VEHICLE_LABEL,
    "unknown": "unknown",
    "animal": "Animalia",
}
_BOX_COLUMNS = ("bboxX", "bboxY", "bboxWidth", "bboxHeight")


@dataclass(frozen=True, slots=True)
class AnnotatedFrame:
    deployment: str
    file: Path | None
    """None for a URL, which is never fetched, and for a missing file."""
    time: datetime | None
    event_id: str
    annotations: list[tuple[PersonLabel, Box | None]]
    """Each observation by a person, with its box."""
    file_name: str = ""
    """The name that the camera gave it, if the package records that."""
    labels: tuple[PersonLabel, ...] = ()
    """`annotations` merged into one label per taxon."""
    screenings: tuple[Screening, ...] = ()
    original_id: str | None = None
    """Its `mediaID`, if that is a taxastream image id."""


@dataclass(frozen=True, slots=True)
class _Observation:
    event_id: str
    label: PersonLabel | None
    """None for a machine's observation, and for one that is unclassified."""
    box: Box | None
    screening: Screening | None


@dataclass(slots=True)
class _FrameObservations:
    frame_level: list[_Observation] = field(default_factory=list)
    event_level: list[_Observation] = field(default_factory=list)

    def select_person_observations(self) -> list[_Observation]:
        """Return people's observations of the frame itself, or else those of its event."""
        frame_observations = [observation for observation in self.frame_level if observation.label]
        return frame_observations or [observation for observation in self.event_level if observation.label]

    def merge_labels_by_taxon(self) -> tuple[PersonLabel, ...]:
        """Return one label per taxon, with the group size as `individual_count`.

        A group is split into rows by sex, life stage or box, so their counts add up. All labels get the
        latest time, or the last one entered would supersede the others.
        """
        labels = [observation.label for observation in self.select_person_observations() if observation.label]
        latest_time = max(
            (assume_utc(label.labelled_at) for label in labels if label.labelled_at), default=None
        )
        group_sizes = _sum_individuals_by_taxon(self.frame_level) | _sum_individuals_by_taxon(
            self.event_level
        )
        labels_by_taxon = {
            label.label: replace(
                label, labelled_at=latest_time, individual_count=group_sizes.get(label.label)
            )
            for label in labels
        }
        return tuple(labels_by_taxon.values())

    def select_strongest_screenings(self) -> tuple[Screening, ...]:
        """Return the highest-scoring screening of each result, from people and machines, at either level."""
        observations = (*self.frame_level, *self.event_level)
        screenings = [observation.screening for observation in observations if observation.screening]
        screenings.sort(key=lambda screening: screening.score or 1)
        return tuple({screening.result: screening for screening in screenings}.values())


class _MediaTimeline:
    """Finds the media of a deployment between two times, which may or may not have a UTC offset."""

    def __init__(self, media_rows: list[CamtrapRow], media_times: list[datetime | None]) -> None:
        entries = [
            (row["deploymentID"], time, index)
            for index, (row, time) in enumerate(zip(media_rows, media_times, strict=True))
            if time
        ]
        self._time_zones: dict[str, tzinfo] = {
            deployment: time.tzinfo for deployment, time, _ in entries if time.tzinfo
        }
        self._entries = sorted(
            (deployment, self._add_time_zone(deployment, time), index) for deployment, time, index in entries
        )
        self._media_count = len(media_rows)

    def find_event_media_indexes(self, observation_row: CamtrapRow) -> list[int]:
        deployment = observation_row["deploymentID"]
        start_time = observation_row.parse_time("eventStart")
        end_time = observation_row.parse_time("eventEnd")
        if not (start_time and end_time):
            return []
        start_key = (deployment, self._add_time_zone(deployment, start_time))
        end_key = (deployment, self._add_time_zone(deployment, end_time), self._media_count)
        entries = self._entries[bisect_left(self._entries, start_key) : bisect_right(self._entries, end_key)]
        return [index for _, _, index in entries]

    def _add_time_zone(self, deployment: str, time: datetime) -> datetime:
        return time.replace(tzinfo=time.tzinfo or self._time_zones.get(deployment, UTC))


def read_frames(descriptor_path: Path) -> list[AnnotatedFrame]:
    """Return a package's images and clips. One without observations of its own takes those of its event."""
    table_paths = find_table_paths(descriptor_path)
    media_rows = [
        row
        for row in read_table_rows(table_paths.media)
        if not row["fileMediatype"].lower().startswith("audio")
    ]
    media_times = [row.parse_time("timestamp") for row in media_rows]
    observation_rows = read_table_rows(table_paths.observations) if table_paths.observations else []
    media_observations = _join_observations(media_rows, media_times, observation_rows)
    return [
        _build_frame(row, time, observations, descriptor_path.parent)
        for row, time, observations in zip(media_rows, media_times, media_observations, strict=True)
    ]


def _build_frame(
    media_row: CamtrapRow, time: datetime | None, observations: _FrameObservations, package_directory: Path
) -> AnnotatedFrame:
    person_observations = observations.select_person_observations()
    screenings = observations.select_strongest_screenings()
    if media_row.parse_boolean("filePublic") is False:
        screenings += (Screening("restricted", "package"),)
    return AnnotatedFrame(
        deployment=media_row["deploymentID"],
        file=find_file_within(package_directory, media_row["filePath"]),
        time=time,
        event_id=person_observations[0].event_id if person_observations else "",
        annotations=[
            (observation.label, observation.box) for observation in person_observations if observation.label
        ],
        file_name=media_row["fileName"] or media_row["filePath"].rpartition("/")[2],
        labels=observations.merge_labels_by_taxon(),
        screenings=screenings,
        original_id=ImageId.parse(media_row["mediaID"]),
    )


def _join_observations(
    media_rows: list[CamtrapRow], media_times: list[datetime | None], observation_rows: list[CamtrapRow]
) -> list[_FrameObservations]:
    """Return the observations of each of `media_rows`, matched by media id, sequence id or event time."""
    frames = [_FrameObservations() for _ in media_rows]
    frames_by_media_id = defaultdict(list)
    frames_by_sequence_id = defaultdict(list)
    for row, frame in zip(media_rows, frames, strict=True):
        frames_by_media_id[row["mediaID"]].append(frame)
        frames_by_sequence_id[row["sequenceID"]].append(frame)
    timeline = _MediaTimeline(media_rows, media_times)

    for row in observation_rows:
        if row["mediaID"] and row["observationLevel"].lower() != "event":
            # A taxastream export writes this comment for a frame that has only its event's label.
            is_inferred = row["observationComments"].startswith("Inferred from")
            observation = _parse_observation(row, row["eventID"], is_inferred=is_inferred)
            for frame in frames_by_media_id[row["mediaID"]]:
                frame.frame_level.append(observation)
            continue
        if row["sequenceID"]:
            event_id = row["sequenceID"]
            event_frames = frames_by_sequence_id[event_id]
        else:
            event_id = row["eventID"] or row["eventStart"]
            event_frames = [frames[index] for index in timeline.find_event_media_indexes(row)]
        observation = _parse_observation(row, event_id, is_inferred=len(event_frames) > 1)
        for frame in event_frames:
            frame.event_level.append(observation)
    return frames


def _parse_observation(row: CamtrapRow, event_id: str, *, is_inferred: bool) -> _Observation:
    observation_type = row["observationType"].lower()
    screening = _parse_screening(row, observation_type)
    method = row["classificationMethod"].lower()
    has_probability = row["classificationProbability"] or row["classificationConfidence"]
    is_by_machine = method == "machine" or (not method and has_probability)
    if is_by_machine or observation_type not in _LABELS_BY_OBSERVATION_TYPE:
        return _Observation(event_id, None, None, screening)

    is_animal = observation_type == "animal"
    if is_animal and row["scientificName"]:
        taxon_name = clean_name(row["scientificName"])
    else:
        taxon_name = _LABELS_BY_OBSERVATION_TYPE[observation_type]
    count = row.parse_number("count")
    label = PersonLabel(
        taxon_name,
        author=row["classifiedBy"] or None,
        labelled_at=row.parse_time("classificationTimestamp"),
        # A hierarchy of one name marks the label as a scientific name.
        hierarchy=taxon_name if is_animal else None,
        individual_count=round(count) if count and 1 <= count < 2**31 else None,
        is_inferred=is_inferred,
    )
    bounds = [value for value in map(row.parse_number, _BOX_COLUMNS) if value is not None]
    box = create_clamped_box("animal", 1, *bounds) if len(bounds) == len(_BOX_COLUMNS) else None
    return _Observation(event_id, label, box, screening)


def _parse_screening(row: CamtrapRow, observation_type: str) -> Screening | None:
    """Return the evidence of a person or a vehicle in an observation, if there is any."""
    probability = row.parse_number("classificationProbability")
    score = probability if probability is not None and 0 <= probability <= 1 else None
    # People set up and calibrate a camera, and are often in those frames.
    is_camera_setup = row["cameraSetupType"] or row.parse_boolean("cameraSetup")
    has_human_name = row["scientificName"] and infer_label_kind(row["scientificName"]) == "human"
    if observation_type == "human" or is_camera_setup or has_human_name:
        return Screening("person", "package", score)
    return Screening("vehicle", "package", score) if observation_type == "vehicle" else None


def _sum_individuals_by_taxon(observations: list[_Observation]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for observation in observations:
        label = observation.label
        if label and label.individual_count:
            counts[label.label] += label.individual_count
    return counts
