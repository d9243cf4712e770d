"""Reads a FlowCam run: a list of particles, and the collages from which they are cropped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from taxastream.core.text_files import read_limited_bytes
from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.plausibility import count_missing_numbers, format_warning
from taxastream.domain.records import ImageRecord, ReadFailure, Record, SampleRecord, get_file_name
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import decode_full_size, encode_png
from taxastream.sources.files import find_file_within, format_source, read_file_head
from taxastream.sources.readers.base import AuxiliaryImages, BundleReader
from taxastream.sources.readers.flowcam.particle_lists import Particle, is_particle_list, read_particles

INSTRUMENT = "flowcam"
_TIFF_SUFFIXES = (".tif", ".tiff")
_LIST_SUFFIXES = (".lst", ".csv")
_CALIBRATION_IMAGE_PREFIX = "cal_image_"
_NON_COLLAGE_PREFIXES = (_CALIBRATION_IMAGE_PREFIX, "rawfile_")
_COLLAGE_NAME = re.compile(r"(?P<run>.+)_(?P<number>\d{6})(?P<mask>_bin)?\.tiff?", re.IGNORECASE)
# A context file, a run summary or a mask.
_SIDECAR_NAME = re.compile(r"(?P<run>.+?)(\.ctx|_run_summary\.txt|_\d{6}_bin\.tiff?)", re.IGNORECASE)


class FlowCamReader(BundleReader):
    """The bundle path is that of the particle list, even if that is missing."""

    instrument = INSTRUMENT
    identity_policy = IdentityPolicy(hashed_content="pixels", is_time_editable=True)
    has_object_numbers = True

    def find_bundle_path(self, file: Path) -> Path | None:
        suffix = file.suffix.lower()
        if suffix in _TIFF_SUFFIXES:
            # A collage belongs to its run even without a list, so that it never counts as one organism.
            collage_match = _COLLAGE_NAME.fullmatch(file.name)
            return _get_list_paths(file.parent).get(collage_match["run"].lower()) if collage_match else None
        if not is_particle_list(file):
            return None
        if suffix == ".csv":
            # A CSV export repeats all or part of the run's `.lst`.
            for run_name in _find_csv_run_names(file):
                list_path = _get_list_paths(file.parent).get(run_name)
                if list_path and list_path.suffix.lower() == ".lst" and list_path.is_file():
                    return list_path
        return file

    def list_member_files(self, bundle_path: Path) -> set[Path]:
        directory = bundle_path.parent
        particles_by_run = _read_particles_by_run(bundle_path)
        collage_names = {
            particle.collage_name for particles in particles_by_run.values() for particle in particles
        }
        collage_files = {_find_collage(directory, name) or directory / name for name in collage_names}
        # Masks, calibration images and raw frames lie beside the collages, and show no further particle.
        prefixes = (*(f"{run_name.lower()}_" for run_name in particles_by_run), *_NON_COLLAGE_PREFIXES)
        return collage_files | {
            file
            for file in directory.iterdir()
            if file.suffix.lower() in _TIFF_SUFFIXES and file.name.lower().startswith(prefixes)
        }

    def read_records(self, bundle_path: Path, deployment: str) -> Iterator[Record]:
        for run_name, particles in _read_particles_by_run(bundle_path).items():
            collage_names = {particle.collage_name for particle in particles}
            collage_files = {name: _find_collage(bundle_path.parent, name) for name in collage_names}
            sample = _build_run_sample(bundle_path, deployment, run_name, particles)
            yield sample if all(collage_files.values()) else replace(sample, flag="missing file")
            for collage_name, collage_particles in groupby(particles, lambda particle: particle.collage_name):
                if collage_file := collage_files[collage_name]:
                    yield from _crop_particles(collage_file, collage_particles, sample)

    def get_auxiliary_images(self, sample: SampleRecord) -> AuxiliaryImages | None:
        source = sample.source or ""
        if not source.lower().endswith(_LIST_SUFFIXES):
            return None
        directory = source.removesuffix(get_file_name(source))
        name_prefixes = (f"{sample.sample_id}_", *_NON_COLLAGE_PREFIXES)
        return AuxiliaryImages(tuple(directory + prefix for prefix in name_prefixes), _TIFF_SUFFIXES)


def _read_particles_by_run(list_path: Path) -> dict[str, list[Particle]]:
    """A CSV export has any name and may hold several runs, so the names of its collages identify them."""
    if not list_path.is_file():
        return {list_path.stem: []}
    particles = read_particles(list_path)
    if list_path.suffix.lower() != ".csv":
        return {list_path.stem: particles}
    # An export is in display order. In collage order, each collage is decoded once.
    particles.sort(key=lambda particle: (particle.collage_name, particle.number.zfill(12)))
    particles_by_run = defaultdict(list)
    for particle in particles:
        collage_match = _COLLAGE_NAME.fullmatch(get_file_name(particle.collage_name))
        particles_by_run[collage_match["run"] if collage_match else list_path.stem].append(particle)
    return particles_by_run


def _build_run_sample(
    list_path: Path, deployment: str, run_name: str, particles: list[Particle]
) -> SampleRecord:
    sample = SampleRecord(
        deployment, run_name, instrument=INSTRUMENT, source=format_source(list_path), is_analysis_time=True
    )
    if not list_path.is_file():
        problem = (
            f"the collages have no {list_path.name}, "
            "and no CSV export with Image File, X, Y, Width and Height"
        )
        return replace(sample, flag="missing file", warnings=(format_warning("expected_images", problem),))

    warnings = []
    subset_evidence = _find_subset_evidence(list_path, run_name, particles)
    if subset_evidence:
        warnings.append(format_warning("is_subset", subset_evidence))
    if particles and not particles[0].time:
        problem = f"{list_path.name} has no timestamp, or an ambiguous one"
        warnings.append(format_warning("started_at", problem))
    return replace(
        sample,
        expected_images=len(particles),
        started_at=particles[0].time if particles else None,
        pixel_um=particles[0].pixel_um if particles else None,
        is_subset=bool(subset_evidence),
        warnings=tuple(warnings),
    )


def _find_subset_evidence(list_path: Path, run_name: str, particles: list[Particle]) -> str | None:
    """Return why `particles` are only some of the run's, or None."""
    if list_path.suffix.lower() == ".csv":
        numbers = {int(particle.number) for particle in particles if particle.number.isdecimal()}
        if missing_count := count_missing_numbers(numbers):
            return f"the export lacks at least {missing_count:,} of the run's particle numbers"
    last_listed_name = max(
        (get_file_name(particle.collage_name).lower() for particle in particles), default=""
    )
    for file in sorted(list_path.parent.iterdir()):
        collage_match = _COLLAGE_NAME.fullmatch(file.name)
        is_run_collage = collage_match and not collage_match["mask"] and collage_match["run"] == run_name
        if is_run_collage and file.name.lower() > last_listed_name:
            return f"{list_path.name} ends before the collage {file.name}"
    return None


def _find_collage(directory: Path, collage_name: str) -> Path | None:
    """An export may give the collage's path on the instrument's computer."""
    return find_file_within(directory, collage_name) or find_file_within(
        directory, get_file_name(collage_name)
    )


def _crop_particles(
    collage_file: Path, particles: Iterable[Particle], sample: SampleRecord
) -> Iterator[ImageRecord | ReadFailure]:
    try:
        collage = decode_full_size(read_limited_bytes(collage_file))
    except BadImageError as error:
        raise UserError(f"{collage_file} cannot be read: {error}. Copy it again.") from error
    for particle in particles:
        x, y, width, height = particle.bounds_px
        is_inside = 0 < width <= collage.width - x and 0 < height <= collage.height - y
        diameter_px = None
        if particle.diameter_um and particle.pixel_um:
            diameter_px = particle.diameter_um / particle.pixel_um
        record = ImageRecord(
            deployment=sample.deployment,
            source=f"{sample.sample_id}_{particle.number}",
            data=encode_png(collage.crop((x, y, x + width, y + height))) if is_inside else b"",
            time=particle.time,
            sample_id=sample.sample_id,
            instrument=INSTRUMENT,
            object_number=particle.number,
            diameter_px=diameter_px,
        )
        yield record if is_inside else record.to_failure(f"its box lies outside {particle.collage_name}")


def _find_csv_run_names(csv_file: Path) -> set[str]:
    """Return the lower-case names of the runs whose collages appear near the start of `csv_file`."""
    cells = re.split(r"[,;\t\"\\/\r\n]", read_file_head(csv_file))
    collage_matches = (_COLLAGE_NAME.fullmatch(cell.strip()) for cell in cells if ".tif" in cell.lower())
    return {match["run"].lower() for match in collage_matches if match}


def _get_list_paths(directory: Path) -> dict[str, Path]:
    """Return the particle list's path for each run in `directory`, by the run's lower-case name."""
    try:
        status = directory.stat()
        return _scan_for_list_paths(directory, (status.st_mtime_ns, status.st_size))
    except OSError:
        return {}


@lru_cache(maxsize=64)
def _scan_for_list_paths(directory: Path, directory_version: tuple[int, int]) -> dict[str, Path]:
    """Prefer a run's `.lst`, then its CSV export, and otherwise name the `.lst` that it should have.

    `directory_version` is only a cache key. Without the cache, every TIFF would list its directory.
    """
    files = sorted(directory.iterdir())
    lst_paths = {}
    csv_paths: dict[str, Path] = {}
    has_flowcam_marker = False
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".lst":
            lst_paths[file.stem.lower()] = file
        elif suffix == ".csv" and is_particle_list(file):
            csv_paths |= dict.fromkeys(_find_csv_run_names(file), file)
        elif suffix == ".csv" and "diameter (abd)" in read_file_head(file).lower():
            has_flowcam_marker = True
        if file.name.lower().startswith(_CALIBRATION_IMAGE_PREFIX):
            has_flowcam_marker = True

    # A numbered TIFF counts as a collage only beside a file that a FlowCam wrote.
    missing_paths = {}
    for file in files:
        run_match = _SIDECAR_NAME.fullmatch(file.name)
        if not run_match and has_flowcam_marker and not file.name.lower().startswith(_NON_COLLAGE_PREFIXES):
            run_match = _COLLAGE_NAME.fullmatch(file.name)
        if run_match:
            missing_paths[run_match["run"].lower()] = directory / f"{run_match['run']}.lst"
    return missing_paths | csv_paths | lst_paths
