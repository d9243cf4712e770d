"""The worker's side of the pipeline: runs decode, classify and serialize with each deployment's model."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import ImageRecord, ReadFailure
from taxastream.errors import BadImageError
from taxastream.inference.backends.loader import BackendLoader
from taxastream.inference.cascade import Cascade
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.model_lookup import ModelLookup
from taxastream.pipeline.rejects import RejectedInput, serialize_rejects
from taxastream.pipeline.stages.classification import classify_batch
from taxastream.pipeline.stages.decoding import VALIDATION_OPTIONS, DecodingOptions, decode_in_batches
from taxastream.pipeline.stages.serialization import serialize_batch
from taxastream.storage.schemas import Row
from taxastream.storage.writer import BatchRows


class BatchClassifier:
    """Follows each model's current version from batch to batch. Several threads may call it at once."""

    def __init__(
        self,
        workspace: Workspace,
        default_model_name: str,
        thread_count: int | None = None,
        *,
        backend_loader: BackendLoader | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._workspace = workspace
        self._default_model_name = default_model_name
        self._thread_count = thread_count
        self._backend_loader = backend_loader
        self._clock = clock
        self._model_lookup = ModelLookup(workspace)
        self._cascades_by_model_name: dict[str, Cascade] = {}
        self._loading_lock = threading.Lock()
        self._progress_times_by_thread: dict[int, float] = {}

    @property
    def stall_duration_s(self) -> float:
        """The longest time since a running batch took its next image, or 0 while a model loads."""
        # Compiling a model may take any time.
        if self._loading_lock.locked():
            return 0
        now = self._clock.monotonic()
        return now - min(self._progress_times_by_thread.copy().values(), default=now)

    def load_cascade(self, model_name: str) -> Cascade | None:
        """Return the current version of `model_name`, ready to predict, or None if it has never had one.

        It is cached until it changes.
        """
        with self._loading_lock:
            model = self._model_lookup.find_current_model(model_name)
            if model is None:
                return None
            cascade = self._cascades_by_model_name.get(model_name)
            if cascade is None or cascade.model != model or cascade.is_precision_check_due():
                cascade = Cascade(
                    model, self._workspace, self._thread_count, backend_loader=self._backend_loader
                )
                self._cascades_by_model_name[model_name] = cascade
            return cascade

    def classify_records(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        """Return a prediction or a reject for each of `inputs`. A fault of ours raises, and rejects none.

        An input whose model name has no model gets an unclassified prediction.
        """
        read_failures = []
        inputs_by_model_name = defaultdict(list)
        for identified in inputs:
            if isinstance(identified.record, ReadFailure):
                read_failures.append(RejectedInput(identified, identified.record.reason))
            else:
                inputs_by_model_name[identified.model_name or self._default_model_name].append(identified)

        parts = [BatchRows(rejects=serialize_rejects(read_failures))]
        self._update_progress_time()
        try:
            for model_name, model_inputs in inputs_by_model_name.items():
                parts += self._decode_classify_and_serialize(model_inputs, model_name)
        finally:
            del self._progress_times_by_thread[threading.get_ident()]
        return BatchRows.concatenate(parts)

    def classify_image(self, data: bytes, model_name: str) -> Row:
        """Return the row of `predictions` for an image that is not to be stored.

        Raises:
            BadImageError: `data` cannot be decoded.
            NoModelError: `model_name` has no current version.
        """
        if self.load_cascade(model_name) is None:
            ModelRegistry(self._workspace).get_current_model(model_name)
        record = ImageRecord("one-off", "upload", data)
        rows = self.classify_records([IdentifiedRecord(ImageId("one-off"), record, model_name=model_name)])
        if rows.rejects:
            raise BadImageError(rows.rejects["reason"][0].as_py())
        return rows.predictions.to_pylist()[0]

    def _decode_classify_and_serialize(
        self, inputs: Sequence[IdentifiedRecord], model_name: str
    ) -> list[BatchRows]:
        cascade = self.load_cascade(model_name)
        options = self._build_decoding_options(cascade) if cascade else VALIDATION_OPTIONS
        return [
            serialize_batch(classify_batch(decoded_batch, cascade))
            for decoded_batch in decode_in_batches(self._iterate_with_progress(inputs), options)
        ]

    def _build_decoding_options(self, cascade: Cascade) -> DecodingOptions:
        preprocessing = cascade.manifest.preprocessing
        serving_settings = self._workspace.settings.serving
        return DecodingOptions(
            preprocessing=preprocessing,
            input_px=cascade.input_px,
            largest_member_px=cascade.manifest.largest_member_px,
            should_store_original=serving_settings.keep_frames_whole or preprocessing.kind == "crop",
            max_batch_pixels=cascade.member_runner.max_chunk_pixels,
        )

    def _iterate_with_progress(self, inputs: Sequence[IdentifiedRecord]) -> Iterator[IdentifiedRecord]:
        for identified in inputs:
            self._update_progress_time()
            yield identified

    def _update_progress_time(self) -> None:
        self._progress_times_by_thread[threading.get_ident()] = self._clock.monotonic()
