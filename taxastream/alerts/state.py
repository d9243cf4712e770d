"""The state that one check saves for the next, as JSON files in the workspace's `alerts/` directory.

The file names and the JSON keys are a stored format. A key that differs from its field's name is an alias.
"""

import hashlib
import json
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from taxastream.core.alert_settings import AbundanceLimit
from taxastream.core.atomic_io import write_atomically
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import check_format_version
from taxastream_taxonomy.lineages import normalize_name

_STATE_FORMAT = 1


def get_state_directory(workspace: Workspace) -> Path:
    return workspace.root / "alerts"


def build_limit_key(limit: AbundanceLimit) -> str:
    """Return the key in `DailyReading.limit_amounts`. Limits that differ only in their level share it."""
    return f"{limit.measure} {normalize_name(limit.taxon)}"


class _AliasedModel(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class PersistentState(_AliasedModel):
    """A model that is stored in one file per workspace, or in one per deployment."""

    FILE_STEM: ClassVar[str]

    format: int = _STATE_FORMAT

    @classmethod
    def get_file_path(cls, workspace: Workspace, deployment_name: str = "") -> Path:
        file_stem = cls.FILE_STEM
        if deployment_name:
            name_hash = hashlib.sha256(deployment_name.encode()).hexdigest()[:16]
            file_stem += f"-{name_hash}"
        return get_state_directory(workspace) / f"{file_stem}.json"

    @classmethod
    def load_state(cls, workspace: Workspace, deployment_name: str = "") -> Self:
        """Return the stored state, or the initial state if its file is missing or damaged.

        Raises:
            UserError: A later release wrote the file.
        """
        path = cls.get_file_path(workspace, deployment_name)
        try:
            content = path.read_bytes()
            # Before validation, or a later release's file would count as damaged and be overwritten.
            check_format_version(path, json.loads(content)["format"], _STATE_FORMAT)
            return cls.model_validate_json(content)
        except FileNotFoundError:
            return cls()
        except ValueError, KeyError, TypeError:
            logger.warning(f"{path} is damaged, and will be rebuilt from the tables.")
            return cls()

    def save_state(self, workspace: Workspace, deployment_name: str = "") -> None:
        write_atomically(self.get_file_path(workspace, deployment_name), self.model_dump_json())


class CheckProgress(PersistentState):
    """What the last check read, and when the next one is due."""

    FILE_STEM = "progress"

    input_versions: Annotated[dict[str, str], Field(alias="versions")] = {}
    """The version of each table, and the alert settings as JSON under `settings`."""
    stored_until: datetime | None = None
    """The write timestamp up to which rows have been read."""
    checked_at: datetime | None = None
    due_at: datetime | None = None
    """When the rules must be evaluated again even if no input has changed."""
    deployment_names: Annotated[list[str], Field(alias="deployments")] = []
    """The deployments that have a `DeploymentHistory`."""
    skipped_row_counts: dict[str, int] = {}
    """By table, the rows whose write timestamp the next check does not select. See `changes`."""
    clock_step_back_s: float = 0
    """The sum of the backward steps of the system clock between checks."""
    matched_taxa: list[str] = []
    """The taxa of limits and watches that cover a label of some recent image or of its model."""


class TaxonAmount(NamedTuple):
    sighting_count: int
    """Images, or a camera trap's independent events."""
    abundance: float | None
    """None without a known effort or conversion factor."""


class SightingSummary(NamedTuple):
    image_count: int
    last_seen_at: datetime


class DailyReading(_AliasedModel):
    """One local day at one depth layer, as `counts` reports it."""

    day: date
    layer: str
    effort: float | None
    model_versions: Annotated[str | None, Field(alias="models")]
    total_count: Annotated[int, Field(alias="total")]
    taxon_amounts: Annotated[dict[str, TaxonAmount], Field(alias="taxa")] = {}
    """Taxa that were not seen may be omitted, so read it through `DeploymentHistory.get_amount`."""
    taxon_set_key: str = ""
    """The entry of `DeploymentHistory.taxon_sets` with the taxa that could have been seen."""
    limit_amounts: Annotated[dict[str, TaxonAmount], Field(alias="limited")] = {}
    """By `build_limit_key`."""
    labels_without_factor: dict[str, list[str]] = {}
    """By `build_limit_key`, the labels that the abundance omits for lack of a conversion factor."""
    units: dict[str, str | None] = {}
    """By measure."""
    is_incomplete: bool = False
    """Some of its inputs are unread or were filtered out."""
    is_out_of_domain: bool = False
    """Some of its images count as unidentified, since they are outside the model's domain."""
    has_unclassified: bool = False

    @property
    def is_lower_bound(self) -> bool:
        return self.is_incomplete or self.is_out_of_domain or self.has_unclassified


class DeploymentHistory(PersistentState):
    """A summary of one deployment's last `HISTORY_DAYS`, which is all that the rules read."""

    FILE_STEM = "history"

    is_camera: bool = False
    has_continuous_effort: Annotated[bool, Field(alias="is_timed")] = False
    """Its effort grows with time, and not sample by sample."""
    last_captured_at: datetime | None = None
    hourly_capture_times: Annotated[list[datetime], Field(alias="busy_hours")] = []
    """The last capture of each hour that has one, in ascending order."""
    readings: list[DailyReading] = []
    sightings: dict[str, dict[date, SightingSummary]] = {}
    """By watched taxon and local day."""
    untimed_sightings: dict[str, SightingSummary] = {}
    """By watched taxon, the fresh images with no usable capture time, dated by their arrival."""
    last_untimed_at: datetime | None = None
    """The last arrival of any image with no usable capture time."""
    last_untimed_unclassified_at: datetime | None = None
    """The same for those that are still unclassified."""
    is_incomplete: bool = False
    """It has unread inputs of unknown time, so none of its days has an effort."""
    out_of_domain_models: set[str] = set()
    """The model versions whose domain its imagery as a whole lies outside."""
    last_out_of_domain_at: datetime | None = None
    """The last capture, or else arrival, of an image that counts as unidentified for that reason."""
    limit_taxa: set[str] = set()
    """The taxa of limits that cover a label of the deployment's recent models."""
    taxon_sets: dict[str, set[str]] = {}
    """Shared by the readings, since a zero for each of a large model's classes and each day fills memory."""

    def get_amount(self, reading: DailyReading, taxon: str) -> TaxonAmount | None:
        """Return None if `taxon` could not have been seen that day, as under a model without that class."""
        if taxon in reading.taxon_amounts:
            return reading.taxon_amounts[taxon]
        if taxon in self.taxon_sets.get(reading.taxon_set_key, ()):
            return TaxonAmount(0, 0.0 if reading.effort else None)
        return None

    def has_images_since(self, start: datetime) -> bool:
        """Return whether an image was captured, or arrived without a capture time, at or after `start`."""
        return any(time and time >= start for time in (self.last_captured_at, self.last_untimed_at))

    def register_taxon_set(self, taxa: set[str]) -> str:
        """Add `taxa` to `taxon_sets` unless it is there, and return its key."""
        key = hashlib.sha256(json.dumps(sorted(taxa)).encode()).hexdigest()[:16]
        self.taxon_sets.setdefault(key, taxa)
        return key

    def remove_unused_taxon_sets(self) -> None:
        used_keys = {reading.taxon_set_key for reading in self.readings}
        self.taxon_sets = {key: taxa for key, taxa in self.taxon_sets.items() if key in used_keys}
