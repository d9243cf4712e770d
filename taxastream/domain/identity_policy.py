"""The rules by which two inputs count as one exposure. Each reader declares its own policy."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class IdentityPolicy:
    """`hashed_content` and `is_record_time_in_id` determine image ids, so they are part of the stored format.

    The other fields decide when two different ids are one exposure. With their defaults, an image's time and
    object number are authoritative: equal content under another time or number is another exposure.
    """

    hashed_content: Literal["encoded", "pixels"] = "encoded"
    """`pixels` is for images that a reader encodes itself, whose bytes depend on the encoder."""
    is_record_time_in_id: bool = True
    """False where the time comes from a table, in which it is typed and often corrected."""
    is_time_editable: bool = False
    """Photo tools can rewrite the time, so distinctive content under another time is the same exposure."""
    has_loose_files: bool = False
    """Each object is a file that can also arrive without its table, so equal content suffices for a match."""
    unique_name_pattern: re.Pattern[str] | None = None
    """Matches the start of a file name that identifies one exposure, even if an export changed the pixels."""
