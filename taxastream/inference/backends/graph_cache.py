"""The cache of converted OpenVINO graphs.

A graph is three files with one stem: `.xml` for the topology, `.bin` for the weights, and a `.json` record of
its precision and checksums.
"""

import json
import zlib
from pathlib import Path
from xml.etree import ElementTree

import openvino

from taxastream.core.atomic_io import sync_file, write_atomically
from taxastream.inference.backends.openvino_backend import OpenVinoBackend, compute_processor_key
from taxastream.models.layout import ModelVersion

_GRAPH_SUFFIXES = (".xml", ".bin")


def get_compiled_directory(model: ModelVersion, cache_directory: Path) -> Path:
    """Return the directory for the graphs of `model` on this processor and OpenVINO release."""
    return cache_directory / "compiled" / model.version / compute_processor_key()


def get_graph_path(compiled_directory: Path, member_index: int, *, is_precision_checked: bool = True) -> Path:
    """Return the XML file's path. An unchecked graph has its own, so that a checked one can supersede it."""
    prefix = "" if is_precision_checked else "unchecked-"
    return compiled_directory / f"{prefix}member-{member_index}.xml"


def is_graph_cached(graph_path: Path) -> bool:
    """Return False also for a truncated or corrupt graph, so that it is converted again."""
    try:
        record = json.loads(graph_path.with_suffix(".json").read_bytes())
        if "precision" not in record:
            return False
        if "checksums" in record:
            return record["checksums"] == _compute_graph_checksums(graph_path)
        # Release 0.1.0 recorded no checksums, but the XML gives each constant's range in the weights file.
        constants = ElementTree.parse(graph_path).iterfind(".//data[@offset][@size]")
        end_offsets = [
            int(constant.attrib["offset"]) + int(constant.attrib["size"]) for constant in constants
        ]
        return graph_path.with_suffix(".bin").stat().st_size >= max(end_offsets)
    except FileNotFoundError, ValueError, TypeError, ElementTree.ParseError:
        return False


def save_graph(
    graph_path: Path, graph: openvino.Model, precision: str, label_agreements: dict[str, float]
) -> None:
    # Unlink, because another process may have the old files mapped. This also drops the old graph's blobs.
    for stale_path in graph_path.parent.glob(f"{graph_path.stem}.*"):
        stale_path.unlink()
    openvino.save_model(graph, graph_path, compress_to_fp16=False)
    for suffix in _GRAPH_SUFFIXES:
        sync_file(graph_path.with_suffix(suffix))
    record = {
        "precision": precision,
        "labels_kept": label_agreements,
        "checksums": _compute_graph_checksums(graph_path),
    }
    # The record is written last: a graph without one is converted again.
    write_atomically(graph_path.with_suffix(".json"), json.dumps(record))


def load_cached_backend(
    graph_path: Path, thread_count: int, *, is_interactive: bool = False
) -> OpenVinoBackend:
    record = json.loads(graph_path.with_suffix(".json").read_text())
    return OpenVinoBackend(graph_path, record["precision"], thread_count, is_interactive=is_interactive)


def _compute_graph_checksums(graph_path: Path) -> list[int]:
    return [zlib.crc32(graph_path.with_suffix(suffix).read_bytes()) for suffix in _GRAPH_SUFFIXES]
