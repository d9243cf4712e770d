"""Finds the memory card of each deployment in a survey's sheet, and reads the cards' records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path, PureWindowsPath

from taxastream.catalog.deployment_sheet import DeploymentSheetRow
from taxastream.core.logging import warn_with_examples
from taxastream.domain.deployment import Deployment
from taxastream.domain.records import DetectionUpdate, Record, SampleRecord
from taxastream.errors import UserError
from taxastream.sources.registry import is_detector_file, read_capture_metadata
from taxastream.sources.scanner import Bundle, InputScanner
from taxastream_taxonomy.lineages import normalize_name


@dataclass(frozen=True)
class Card:
    deployment: Deployment
    directory: Path
    station_deployments: list[Deployment]
    """The successive deployments of one station that share `directory`, including `deployment`."""


class CardReader:
    """Scans all cards at once, so that one detector's file in `root_directory` can cover them all."""

    def __init__(self, cards: Sequence[Card], root_directory: Path, scanner: InputScanner) -> None:
        self._scanner = scanner
        detector_files = sorted(path for path in root_directory.iterdir() if is_detector_file(path))
        card_directories = [card.directory for card in cards]
        self._scan_result = scanner.scan_paths([*card_directories, *detector_files], is_empty_allowed=True)
        self._bundles_by_directory: dict[Path, list[Bundle]] = {path: [] for path in card_directories}
        for bundle in self._scan_result.bundles:
            if bundle.is_detector_file:
                self._warn_of_unmatched_frames(bundle)
                continue
            directory = next(path for path in bundle.path.parents if path in self._bundles_by_directory)
            self._bundles_by_directory[directory].append(bundle)

    def read_records(self, card: Card, sample_size: int | None = None) -> Iterator[Record]:
        """Read all of `card`, or about `sample_size` evenly spaced bundles of it."""
        bundles = self._bundles_by_directory[card.directory]
        if sample_size:
            bundles = bundles[:: max(1, len(bundles) // sample_size)]
        records = self._scanner.read_records(
            replace(self._scan_result, bundles=bundles), card.deployment.name
        )
        if len(card.station_deployments) == 1:
            return records
        return (
            record
            for record in records
            if _choose_deployment_by_time(record, card.station_deployments) is card.deployment
        )

    def _warn_of_unmatched_frames(self, detector_bundle: Bundle) -> None:
        """A frame that is on no card cannot be assigned to a deployment, so it gets no boxes."""
        records = self._scanner.read_bundle(detector_bundle, self._scan_result, "any")
        unmatched_paths = [record.source for record in records if isinstance(record, DetectionUpdate)]
        self._scanner.raise_read_errors()
        warn_with_examples(
            unmatched_paths, f"frames in {detector_bundle.path.name} match no single frame on the cards"
        )


def locate_cards(sheet_rows: Sequence[DeploymentSheetRow], root_directory: Path) -> list[Card]:
    """Return each row's card. Raise `UserError` if one is missing, or if two would share images."""
    if not root_directory.is_dir():
        raise UserError(
            f"There is no directory at {root_directory}. Pass the directory that holds the cards as --cards."
        )
    paths_by_name = {normalize_name(path.name): path for path in root_directory.iterdir()}
    located = [
        (row.deployment, _resolve_card_directory(row, root_directory, paths_by_name)) for row in sheet_rows
    ]
    missing = [(deployment, directory) for deployment, directory in located if not directory.is_dir()]
    if missing:
        deployment, directory = missing[0]
        raise UserError(
            f"{len(missing)} of the deployments have no card directory, such as {deployment.name} at "
            f"{directory}. Name the directory in a column `folder`, pass --cards, or remove the row."
        )

    deployments_by_directory: dict[Path, list[Deployment]] = defaultdict(list)
    for deployment, directory in sorted(located, key=lambda pair: pair[0].start or datetime.min):
        deployments_by_directory[directory].append(deployment)
    cards = [Card(deployment, path, deployments_by_directory[path]) for deployment, path in located]
    for card in cards:
        _check_directory_is_exclusive(card, deployments_by_directory)
    return cards


def measure_time_outside_dates(deployment: Deployment, local_time: datetime) -> timedelta:
    """Return how far `local_time` lies before the deployment's start or after its end, or zero."""
    time_before_start = (deployment.start or local_time) - local_time
    time_after_end = local_time - (deployment.end or local_time)
    return max(time_before_start, time_after_end, timedelta())


def _resolve_card_directory(
    row: DeploymentSheetRow, root_directory: Path, paths_by_name: dict[str, Path]
) -> Path:
    """Accept Windows' separators, and a directory whose name differs only as `normalize_name` allows."""
    name = row.card_directory or row.deployment.name
    if row.card_directory and Path(name).is_absolute():
        directory = Path(name)
    else:
        directory = root_directory.joinpath(*PureWindowsPath(name).parts)
    if not directory.is_dir():
        directory = paths_by_name.get(normalize_name(name), directory)
    return directory.resolve()


def _check_directory_is_exclusive(card: Card, deployments_by_directory: dict[Path, list[Deployment]]) -> None:
    """Raise `UserError` if another deployment would get the images of `card` too."""
    conflicts = [
        other for parent in card.directory.parents for other in deployments_by_directory.get(parent, ())
    ]
    if not _are_successive_at_one_station(card.station_deployments):
        conflicts += [other for other in card.station_deployments if other is not card.deployment]
    if conflicts:
        raise UserError(
            f"{card.deployment.name} and {conflicts[0].name} would both get the images in {card.directory}. "
            "Give each its own directory."
        )


def _are_successive_at_one_station(deployments: Sequence[Deployment]) -> bool:
    """Take `deployments` in the order of their starts. A bare date counts whole, so two may share a day."""
    return all(
        earlier.location
        and earlier.location == later.location
        and earlier.end
        and later.start
        and earlier.end - timedelta(days=1) <= later.start
        for earlier, later in pairwise(deployments)
    )


def _choose_deployment_by_time(record: Record, deployments: Sequence[Deployment]) -> Deployment:
    """Return the deployment whose dates are nearest to the record's time. With no time, return the first."""
    if isinstance(record, SampleRecord):
        time = record.started_at
    else:
        time = record.time or read_capture_metadata(record.file_name, record.data).time
    if time is None:
        return deployments[0]
    return min(
        deployments,
        key=lambda deployment: measure_time_outside_dates(deployment, deployment.convert_to_local(time)),
    )
