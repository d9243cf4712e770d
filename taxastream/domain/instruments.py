"""What storage and queries must know about the values of the `instrument` column.

This is the part of the reader registry that layers below `sources` need. It imports no reader.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True, kw_only=True)
class InstrumentTraits:
    is_plankton_camera: bool = False
    """It images continuously, so its images belong to no sample."""
    max_volume_ml: float | None = None
    """The most water that it can measure in one sample."""
    earliest_time: datetime | None = None
    """None for an instrument that scans preserved samples, which can be decades older than it is."""
    analysis_time_suffix: str | None = None
    """A sample whose `source` has this suffix is timed by its analysis. Table format 1 did not mark that."""


INSTRUMENT_TRAITS: Mapping[str, InstrumentTraits] = {
    "ecotaxa": InstrumentTraits(),
    "flowcam": InstrumentTraits(analysis_time_suffix=".lst"),
    # The standard syringe holds 5 ml. The reader applies the exact capacity where a header states it.
    "ifcb": InstrumentTraits(max_volume_ml=11.0, earliest_time=datetime(2001, 1, 1, tzinfo=UTC)),
    "spc": InstrumentTraits(is_plankton_camera=True),
}
PLANKTON_INSTRUMENTS = ("ecotaxa", "flowcam", "ifcb", "spc")
"""A message's `instrument` is free text, so any other value may name a camera trap."""
