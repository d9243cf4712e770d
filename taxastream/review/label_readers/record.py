"""One row of a label file, in the form that every label reader yields."""

from dataclasses import dataclass
from datetime import datetime

from taxastream.domain.records import PersonLabel, Screening


@dataclass(frozen=True, slots=True)
class LabelRecord:
    file_position: str
    """The file and line, for messages."""
    paths: tuple[str, ...]
    """Alternative names of the image, the most specific first: paths, a file name, an object or image id."""
    labels: tuple[PersonLabel, ...] = ()
    """Empty for a machine's row, which can only carry `screenings`."""
    screenings: tuple[Screening, ...] = ()
    image_id: str | None = None
    """From a file that taxastream exported."""
    deployment: str | None = None
    """A deployment of this workspace."""
    station: str | None = None
    """Another program's name for the camera, which may be a deployment or a location here, or neither."""
    sample_id: str | None = None
    capture_times: tuple[datetime, ...] = ()
    """Local if without a zone. There are two if the date can be day/month or month/day."""
    is_from_camera_tool: bool = False
    """The file name repeats across cards, so a directory, the station or the time must confirm it."""
    event_image_count: int | None = 1
    """The number of frames that the labels cover, from this one on. None stands for its burst."""
