"""Reads an IFCB bin from its three files: the header `.hdr`, the triggers `.adc` and the pixels `.roi`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from taxastream.domain.records import ImageRecord, Record, SampleFlag, SampleRecord
from taxastream.media.decoding import encode_png
from taxastream.sources.files import format_source
from taxastream.sources.readers.base import BundleReader
from taxastream.sources.readers.ifcb.adc import (
    Target,
    group_overlapping_targets,
    read_adc_table,
    read_object_pixels,
)
from taxastream.sources.readers.ifcb.header import (
    BinHeader,
    add_gps_position,
    add_volume_and_flag,
    is_run_finished,
    read_bin_header,
)
from taxastream.sources.readers.ifcb.names import BIN_NAME, IMAGE_NAME, INSTRUMENT, parse_bin_time

_BIN_SUFFIXES = (".hdr", ".adc", ".roi")
_FLAGS_BY_DIRECTORY_NAME: dict[str, SampleFlag] = {"beads": "beads", "skip": "skipped"}
_HOME_ROOT_NAMES = ("home", "users")
# Old bins end with a spare byte. This is less than any image.
_MAX_TRAILING_BYTES = 255
_MIN_DECLARED_TARGET_SHARE = 0.98


class IfcbReader(BundleReader):
    """The bundle path is that of the `.adc` file, even if that is missing."""

    instrument = INSTRUMENT
    identity_policy = None

    def find_bundle_path(self, file: Path) -> Path | None:
        if file.suffix.lower() in _BIN_SUFFIXES and BIN_NAME.match(file.name):
            return file.with_suffix(".adc")
        return None

    def list_member_files(self, bundle_path: Path) -> set[Path]:
        return {file for suffix in _BIN_SUFFIXES for file in _list_suffix_variants(bundle_path, suffix)}

    def find_exported_images(self, bundle_paths: Sequence[Path], files: Sequence[Path]) -> set[Path]:
        # An export may change the grey levels, so the duplicate check would miss these images.
        bin_names = {
            path.stem.upper()
            for path in bundle_paths
            if BIN_NAME.match(path.name) and _find_bin_file(path, ".roi")
        }
        if not bin_names:
            return set()
        matches = ((file, IMAGE_NAME.match(file.name)) for file in files)
        return {file for file, match in matches if match and match["bin"].upper() in bin_names}

    def read_records(self, bundle_path: Path, deployment: str) -> Iterator[Record]:
        """An incomplete bin yields only its sample, because its images may still change."""
        name_match = BIN_NAME.match(bundle_path.name)
        assert name_match
        header_file, adc_file, roi_file = (_find_bin_file(bundle_path, suffix) for suffix in _BIN_SUFFIXES)
        header = read_bin_header(header_file) if header_file else BinHeader()
        adc_table = read_adc_table(adc_file, is_old_style=bool(name_match["old_style_time"]))
        sample = SampleRecord(
            deployment,
            sample_id=name_match[0].upper(),
            started_at=parse_bin_time(name_match),
            instrument=INSTRUMENT,
            source=format_source(bundle_path),
        )
        sample = add_volume_and_flag(sample, header, adc_table)
        sample = add_gps_position(sample, header)
        if not (header_file and adc_file and roi_file):
            yield replace(sample, flag="missing file")
            return

        targets = adc_table.list_targets()
        is_complete = (
            not adc_table.is_truncated
            and _is_roi_size_consistent(roi_file, targets)
            and len(targets) >= _MIN_DECLARED_TARGET_SHARE * header.declared_target_count
            and is_run_finished(header, adc_table)
        )
        if not is_complete:
            yield replace(sample, flag="incomplete")
            return

        if adc_table.is_old_style:
            target_groups = list(group_overlapping_targets(targets))
        else:
            target_groups = [[target] for target in targets]
        flag = _get_directory_flag(bundle_path) or sample.flag
        yield replace(sample, expected_images=len(target_groups), flag=flag)
        with roi_file.open("rb") as roi_stream:
            for target_group in target_groups:
                data = encode_png(Image.fromarray(read_object_pixels(roi_stream, target_group)))
                source = f"{sample.sample_id}_{target_group[0].number:05}"
                yield ImageRecord(deployment, source, data, sample_id=sample.sample_id)


def _list_suffix_variants(path: Path, suffix: str) -> tuple[Path, Path]:
    """Return `path` with `suffix` in lower case and in upper case."""
    return path.with_suffix(suffix), path.with_suffix(suffix.upper())


def _find_bin_file(bundle_path: Path, suffix: str) -> Path | None:
    return next(filter(Path.is_file, _list_suffix_variants(bundle_path, suffix)), None)


def _is_roi_size_consistent(roi_file: Path, targets: list[Target]) -> bool:
    expected_bytes = max((target.offset_bytes + target.size_bytes for target in targets), default=0)
    return 0 <= roi_file.stat().st_size - expected_bytes <= _MAX_TRAILING_BYTES


def _get_directory_flag(bundle_path: Path) -> SampleFlag | None:
    """By the IFCB tools' convention, nothing below a directory named `skip` or `beads` is a sample."""
    for directory in bundle_path.parents:
        flag = _FLAGS_BY_DIRECTORY_NAME.get(directory.name.lower())
        is_home_directory = directory.parent.name.lower() in _HOME_ROOT_NAMES
        if flag and not is_home_directory:
            return flag
    return None
