"""Reads instrument files as `classify` does, and prepares archives and packages."""

import shutil
import zipfile

from taxastream.sources.archives import DEFAULT_ARCHIVE_LIMITS
from taxastream.sources.base import SourceBatch
from taxastream.sources.scanner import InputScanner
from tests.support.environment import get_sample_path


def read_paths(*paths, archive_limits=DEFAULT_ARCHIVE_LIMITS):
    """Return (samples, inputs) for the deployment `lake`. Raise UserError if a bundle is unreadable."""
    scanner = InputScanner(archive_limits=archive_limits)
    batch = SourceBatch(list(scanner.read_records(scanner.scan_paths(paths), "lake")))
    scanner.raise_read_errors()
    return batch.samples, batch.inputs


def write_zip(archive_path, data_by_member_name):
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member_name, data in data_by_member_name.items():
            archive.writestr(member_name, data)
    return archive_path


def copy_reviewed_package(directory):
    """Copy the Camtrap DP example, as if people had confirmed the machine's labels of its ten frames."""
    example_directory = get_sample_path("formats/camtrap_dp/example_1.0.2")
    shutil.copytree(example_directory, directory, copy_function=shutil.copyfile)
    observations_path = directory / "observations.csv"
    observations_path.write_text(observations_path.read_text().replace(",machine,", ",human,"))
    return directory
