"""Survives a poison input: an image that kills the process that classifies it, as through a decoder's bug.

`PoisonInputIsolator` bisects a batch to find and reject that image. It needs a classifier in another process,
which is a Ray replica or the child process of `open_isolated_classifier`.
"""

import io
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from PIL import Image

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ImageRecord
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import open_image
from taxastream.pipeline.identification import IdentifiedRecord, identify_record
from taxastream.pipeline.rejects import RejectedInput, serialize_rejects
from taxastream.pipeline.runner import ClassifyFunction
from taxastream.storage.writer import BatchRows

PROBE_SOURCE = "probe"
_MIN_PROBE_SIDE_PX = 64
_CRASHES_BEFORE_REJECT = 3

_child_classify: ClassifyFunction
"""Set only in the child process."""


class ClassifierDiedError(Exception):
    """The classifier's process died during a batch. The next call gets a new process."""


class PoisonInputIsolator:
    """Wraps a `ClassifyFunction` that raises `ClassifierDiedError`. Several threads may call it at once."""

    def __init__(self, classify: ClassifyFunction) -> None:
        self._classify = classify
        self._bisection_lock = threading.Lock()

    def classify_records(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        # No batch starts during a bisection, since a crash also fails the other batches in that process.
        with self._bisection_lock:
            pass
        with suppress(ClassifierDiedError, MemoryError):
            return self._classify(inputs)
        with self._bisection_lock:
            return self._classify_by_bisection(inputs)

    def _classify_by_bisection(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        if len(inputs) == 1:
            return self._classify_or_reject(inputs[0])
        with suppress(ClassifierDiedError, MemoryError):
            return self._classify(inputs)
        middle = len(inputs) // 2
        halves = (inputs[:middle], inputs[middle:])
        return BatchRows.concatenate([self._classify_by_bisection(half) for half in halves])

    def _classify_or_reject(self, suspect: IdentifiedRecord) -> BatchRows:
        for _ in range(_CRASHES_BEFORE_REJECT):
            # If a blank image of that size crashes too, or memory runs out, the fault is ours, and it raises.
            self._classify([_create_probe_input(suspect)])
            with suppress(ClassifierDiedError):
                return self._classify([suspect])
        reason = (
            f"it killed the classifier {_CRASHES_BEFORE_REJECT} times, while another image did not; "
            "after an upgrade or with more memory, run `taxastream retry`"
        )
        logger.warning(f"{suspect.record.source} is rejected: {reason}.")
        return BatchRows(rejects=serialize_rejects([RejectedInput(suspect, reason)]))


def _create_probe_input(suspect: IdentifiedRecord) -> IdentifiedRecord:
    """Return a uniform grey image that needs the same model and as much memory as `suspect`."""
    size = (_MIN_PROBE_SIDE_PX, _MIN_PROBE_SIDE_PX)
    image_format = "JPEG"
    with suppress(BadImageError):
        header = open_image(suspect.record.data)
        size = (max(header.width, _MIN_PROBE_SIDE_PX), max(header.height, _MIN_PROBE_SIDE_PX))
        # Only a JPEG is decoded at a reduced size.
        image_format = "JPEG" if header.format == "JPEG" else "PNG"
    buffer = io.BytesIO()
    Image.new("L", size, "grey").save(buffer, image_format)
    probe = identify_record(ImageRecord(suspect.record.deployment, PROBE_SOURCE, buffer.getvalue()))
    return replace(probe, model_name=suspect.model_name)


@contextmanager
def open_isolated_classifier(workspace: Workspace, default_model_name: str) -> Generator[ClassifyFunction]:
    """Yield a classifier, for one thread, that runs in a child process and rejects poison inputs."""
    with closing(_ChildProcessClassifier(workspace, default_model_name)) as child:
        try:
            yield PoisonInputIsolator(child.classify_records).classify_records
        except ClassifierDiedError as error:
            raise UserError(
                "The classifier's process dies even on a blank image. Check the free memory."
            ) from error


class _ChildProcessClassifier:
    """One thread uses it at a time. The child starts on the first call, and again after it has died."""

    def __init__(self, workspace: Workspace, default_model_name: str) -> None:
        self._child_arguments = (workspace, default_model_name)
        self._executor: ProcessPoolExecutor | None = None

    def classify_records(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        if self._executor is None:
            # A fork would copy the locks of Delta's threads.
            spawn_context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(1, spawn_context, _initialize_child, self._child_arguments)
        try:
            return self._executor.submit(_classify_in_child, inputs).result()
        except BrokenProcessPool as error:
            self.close()
            raise ClassifierDiedError from error

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def _initialize_child(workspace: Workspace, default_model_name: str) -> None:
    # Imported here, so that the parent loads no inference code.
    from taxastream.pipeline.classifier import BatchClassifier

    global _child_classify
    # Ctrl-C reaches both processes, and the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _child_classify = BatchClassifier(workspace, default_model_name).classify_records


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _classify_in_child(inputs: Sequence[IdentifiedRecord]) -> BatchRows:
    return _child_classify(inputs)
