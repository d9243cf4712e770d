"""What only its publisher can say of a dataset. docs/exports.md describes the file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from taxastream.core.toml_files import StrictModel, read_toml
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError


class LicenseDetails(NamedTuple):
    title: str
    url: str


GBIF_LICENSES = {
    "CC0-1.0": LicenseDetails(
        "Public Domain (CC0 1.0)", "http://creativecommons.org/publicdomain/zero/1.0/legalcode"
    ),
    "CC-BY-4.0": LicenseDetails(
        "Creative Commons Attribution (CC-BY) 4.0 License",
        "http://creativecommons.org/licenses/by/4.0/legalcode",
    ),
    "CC-BY-NC-4.0": LicenseDetails(
        "Creative Commons Attribution Non Commercial (CC-BY-NC) 4.0 License",
        "http://creativecommons.org/licenses/by-nc/4.0/legalcode",
    ),
}
"""By SPDX id, the only licenses that GBIF and OBIS accept."""
_DEFAULT_FILE_NAME = "dataset.toml"
_TEMPLATE = f"""title = ""
description = ""      # Darwin Core requires it.
license = ""          # An SPDX id. Darwin Core takes only: {", ".join(GBIF_LICENSES)}
# Camtrap DP requires these two.
sampling_design = ""  # simpleRandom, systematicRandom, clusteredRandom, experimental, targeted, opportunistic
capture_method = ""   # activityDetection or timeLapse

[contact]             # A name, an organization, or both.
name = ""
organization = ""
email = ""
"""


def _convert_blank_to_none(value: object) -> object:
    """Strip a text, and treat an unfilled line of the template as absent."""
    if not isinstance(value, str):
        return value
    return value.strip() or None


def _normalize_license_id(value: object) -> object:
    text = _convert_blank_to_none(value)
    if not isinstance(text, str):
        return text
    license_id = re.sub(r"[\s_]+", "-", text)
    if not re.fullmatch(r"[A-Za-z0-9.-]+", license_id):
        raise ValueError("give its SPDX id, such as CC-BY-4.0")
    return license_id.upper() if license_id.upper() in GBIF_LICENSES else license_id


_BLANK_AS_NONE = BeforeValidator(_convert_blank_to_none)
OptionalText = Annotated[str | None, _BLANK_AS_NONE]
LicenseId = Annotated[str | None, BeforeValidator(_normalize_license_id)]
EmailAddress = Annotated[str, Field(pattern=r"^[^@\s]+@[^@\s]+$")]
SamplingDesign = Literal[
    "simpleRandom", "systematicRandom", "clusteredRandom", "experimental", "targeted", "opportunistic"
]


class Party(StrictModel):
    """A person, an organization, or both. The term is EML's."""

    name: OptionalText = None
    organization: OptionalText = None
    email: Annotated[EmailAddress | None, _BLANK_AS_NONE] = None

    @property
    def display_name(self) -> str | None:
        return self.name or self.organization


class DatasetMetadata(StrictModel):
    title: OptionalText = None
    description: OptionalText = None
    license: LicenseId = None
    media_license: LicenseId = None
    id: OptionalText = None
    citation: OptionalText = None
    identified_by: OptionalText = None
    """The name for human labels that have no author."""
    sampling_design: Annotated[SamplingDesign | None, _BLANK_AS_NONE] = None
    capture_method: Annotated[Literal["activityDetection", "timeLapse"] | None, _BLANK_AS_NONE] = None
    contact: Party = Party()
    creators: tuple[Party, ...] = ()


@dataclass(frozen=True)
class CheckedMetadata:
    dataset: DatasetMetadata
    missing: list[str]
    """Entries for `ExportPlan.missing`."""
    template: str
    """Empty unless something is missing."""


def read_and_check_metadata(
    workspace: Workspace,
    metadata_path: Path | str | None,
    required_keys: Sequence[str],
    *,
    needs_gbif_license: bool = False,
) -> CheckedMetadata:
    """Read `metadata_path`, or else the workspace's file if there is one, and list all that it lacks."""
    path = Path(metadata_path).expanduser() if metadata_path else workspace.root / _DEFAULT_FILE_NAME
    if metadata_path and not path.is_file():
        raise UserError(f"There is no file at {path}. Check --metadata.")
    dataset = read_toml(path, DatasetMetadata, "docs/exports.md") if path.exists() else DatasetMetadata()

    missing_values = [key for key in required_keys if not getattr(dataset, key)]
    if needs_gbif_license and dataset.license and dataset.license not in GBIF_LICENSES:
        missing_values.append(f"a license that GBIF and OBIS accept ({', '.join(GBIF_LICENSES)})")
    if not dataset.contact.display_name:
        missing_values.append("a name or organization under [contact]")
    if not all(creator.display_name for creator in dataset.creators):
        missing_values.append("a name or organization under each [[creators]]")
    return CheckedMetadata(
        dataset,
        missing=[f"{description}: give it in {path}" for description in missing_values],
        template=f"# A template for {path}\n{_TEMPLATE}" if missing_values else "",
    )
