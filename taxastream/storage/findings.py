"""The results of verification and repair, which `taxastream verify` prints as rows."""

from dataclasses import dataclass
from enum import StrEnum


class FindingStatus(StrEnum):
    OK = "ok"
    NOTICE = "notice"
    """Nothing is damaged, but the user should know."""
    DAMAGED = "damaged"
    REPAIRED = "repaired"
    LOST = "lost"
    """A repair made the table usable, but could not recover all of its rows."""


@dataclass(frozen=True)
class Finding:
    subject: str
    """A path within the storage, such as `tables/images` or `models/MODEL_NAME/VERSION`."""
    status: FindingStatus
    detail: str

    @property
    def is_failure(self) -> bool:
        return self.status in (FindingStatus.DAMAGED, FindingStatus.LOST)

    @property
    def is_about_table(self) -> bool:
        return self.subject.startswith("tables/")


def create_table_finding(table_name: str, status: FindingStatus, detail: str) -> Finding:
    return Finding(f"tables/{table_name}", status, detail)
