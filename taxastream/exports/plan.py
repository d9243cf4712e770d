"""What an export will contain, withhold and still needs. It is known before anything is written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from taxastream.core.logging import logger
from taxastream.errors import UserError

_MAX_LISTED_NAMES = 200
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class ExportPlan:
    out: Path
    contents: dict[str, int]
    """The number of rows of each kind."""
    published: dict[str, str]
    """The name under which each label appears."""
    left_out: dict[str, str]
    """The reason why each other label does not appear."""
    withheld_frames: int
    """The number of frames that are omitted because they show, or may show, a person."""
    blurred: list[str]
    """The deployments whose location is hidden."""
    notes: list[str]
    missing: list[str]
    """Each entry names something that the standard requires, and how to supply it."""
    template: str
    """A template of the metadata file, if that lacks something."""

    def format_report(self) -> str:
        row_counts = ", ".join(f"{kind} {row_count:,}" for kind, row_count in self.contents.items())
        lines = [f"Export plan for {self.out}", f"Contents: {row_counts}."]
        if self.published:
            lines.append("Published labels:")
            lines += [f"  {label} -> {name}" for label, name in sorted(self.published.items())]
        if self.left_out:
            lines.append("Omitted labels:")
            lines += [f"  {label}: {reason}" for label, reason in sorted(self.left_out.items())]
        lines.append(f"Frames of people withheld: {self.withheld_frames:,}.")
        lines.append(f"Deployments with blurred coordinates: {format_name_list(self.blurred) or 'none'}.")
        lines += self.notes
        # A label could otherwise send escape sequences to the terminal.
        return "\n".join(_CONTROL_CHARACTER.sub(" ", line) for line in lines)

    def log_and_validate(self) -> None:
        """Log the report, and then raise `IncompleteError` if anything is missing."""
        logger.info(self.format_report())
        if self.missing:
            raise IncompleteError(self)


class IncompleteError(UserError):
    """The export lacks something that its standard requires. `plan.missing` lists all of it."""

    def __init__(self, plan: ExportPlan) -> None:
        message = "Nothing was written, because the export lacks:"
        message += "".join(f"\n  - {requirement}" for requirement in plan.missing)
        if plan.template:
            message += f"\n\n{plan.template}"
        super().__init__(message)
        self.plan = plan


def format_name_list(names: Sequence[str]) -> str:
    """Join `names` with commas, abbreviating a very long list."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES:,} more"
    return text


def format_count_notes(counts_by_description: Mapping[str, int]) -> list[str]:
    """Return a note `DESCRIPTION: COUNT.` for each count that is not zero."""
    return [f"{description}: {count:,}." for description, count in counts_by_description.items() if count]


def format_name_notes(names_by_description: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a note `DESCRIPTION: NAMES.` for each list that is not empty."""
    return [
        f"{description}: {format_name_list(names)}."
        for description, names in names_by_description.items()
        if names
    ]


def format_missing_field(field_name: str, owner_names: Sequence[str], remedy: str) -> list[str]:
    """Return an entry of `ExportPlan.missing` if any deployments or samples lack the field."""
    return [f"{field_name} of {format_name_list(owner_names)}: {remedy}"] if owner_names else []
