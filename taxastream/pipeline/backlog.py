"""Classifies the backlog: the images that were stored while their model name had no model.

Each row gets the values that it would have got on arrival, from the original that `images` holds. A commit
changes only rows that are still in the backlog. So any number of workers may run beside live writers, and
after a crash the next run continues.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched, takewhile

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.backlog_notices import describe_backlog
from taxastream.pipeline.runner import ClassifyFunction
from taxastream.pipeline.stored_images import ImageChunk, classify_stored_images
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repositories.images import split_by_pixel_count
from taxastream.storage.repositories.predictions import BACKLOG_PREDICATE
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import Row
from taxastream.storage.writer import BatchRows

_PROMOTION_TIMEOUT_S = 120
# Few enough that a live batch does not wait long behind them.
_IMAGES_PER_CHUNK = 64
_IDS_PER_FETCH = 10_000
_MIN_COMMIT_INTERVAL_S = 10
# A commit rewrites whole data files, so in a large table commits must be rare.
_COMMIT_INTERVAL_FACTOR = 20
_MAX_COMMIT_ROW_COUNT = 20_000
_MAX_COMMIT_BYTES = 128 * 2**20
# In the order of storage, each data file of `images` is read and rewritten about once.
_CREATE_BACKLOG_IMAGES = f"""
    CREATE TEMP TABLE backlog_images AS
    SELECT image_id, width, height
    FROM (SELECT image_id FROM predictions WHERE {BACKLOG_PREDICATE} AND list_contains($1, deployment))
    LEFT JOIN images USING (image_id)
    ORDER BY stored_at, image_id"""


class BacklogWorker:
    """One thread uses it at a time. It does not try again an image on which it has failed."""

    def __init__(
        self,
        workspace: Workspace,
        classify: ClassifyFunction | None = None,
        *,
        max_in_flight: int = 2,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Classify with `classify`, or else in this process.

        Args:
            max_in_flight: How many chunks `classify` may work on at once.
        """
        self._workspace = workspace
        self._classify = classify
        self._max_in_flight = max_in_flight
        self._clock = clock
        self._failed_ids: set[str] = set()
        self.classified_count = 0
        """The unclassified images that have got a label so far. Other threads may read it."""

    def classify_backlog(
        self,
        model_name: str | None = None,
        *,
        default_model_names: Mapping[str, str] | None = None,
        should_continue: Callable[[], bool] = lambda: True,
    ) -> None:
        """Classify the backlog of `model_name`, or of every model name that has a current version.

        Args:
            default_model_names: By deployment, the model to use instead of `default` if it names none.
            should_continue: Called before each chunk, and may block. After False, the results so far are
                committed.
        """
        registry = ModelRegistry(self._workspace)
        for name, deployments in self._group_deployments_by_model(default_model_names or {}).items():
            version = registry.get_current_version(name) if model_name in (None, name) else None
            if version and should_continue():
                self._classify_deployments(name, version, deployments, should_continue)

    def _group_deployments_by_model(self, default_model_names: Mapping[str, str]) -> dict[str, list[str]]:
        """Return the deployments that have a backlog, by model name."""
        if not table_exists(self._workspace.tables, "predictions"):
            return {}
        with open_connection(self._workspace, ["predictions"]) as connection:
            query = f"SELECT DISTINCT deployment FROM predictions WHERE {BACKLOG_PREDICATE} ORDER BY 1"
            rows = connection.sql(query).fetchall()
        deployments = read_declared_deployments(self._workspace)
        deployments_by_model = defaultdict(list)
        for (name,) in rows:
            model_name = deployments[name].model or default_model_names.get(name, DEFAULT_MODEL_NAME)
            deployments_by_model[model_name].append(name)
        return deployments_by_model

    def _classify_deployments(
        self, model_name: str, version: str, deployments: Sequence[str], should_continue: Callable[[], bool]
    ) -> None:
        if self._classify is None:
            # A service's intake imports this module, and needs no inference library.
            from taxastream.pipeline.classifier import BatchClassifier

            self._classify = BatchClassifier(self._workspace, DEFAULT_MODEL_NAME).classify_records
        classify_chunk = partial(classify_stored_images, self._classify, model_name=model_name)
        repositories = RepositorySet(self._workspace.tables, should_create=False)
        with (
            closing(self._read_chunks(repositories, deployments, version)) as all_chunks,
            ThreadPoolExecutor(self._max_in_flight) as executor,
        ):
            chunks = takewhile(lambda _: should_continue(), all_chunks)
            self._commit_results(
                repositories, executor.map(classify_chunk, chunks, buffersize=self._max_in_flight)
            )

    def _read_chunks(
        self, repositories: RepositorySet, deployments: Sequence[str], version: str
    ) -> Generator[ImageChunk]:
        """Yield the backlog of `deployments`, without the images that another worker has done meanwhile."""
        with open_connection(self._workspace, ["predictions", "images"]) as connection:
            connection.execute(_CREATE_BACKLOG_IMAGES, [deployments])
            for batch in connection.sql("FROM backlog_images").to_arrow_reader(_IDS_PER_FETCH):
                for page_ids in split_by_pixel_count(pa.table(batch)):
                    image_ids = set(page_ids) - self._failed_ids
                    images = self._read_images(repositories, image_ids, version) if image_ids else []
                    yield from map(list, batched(images, _IMAGES_PER_CHUNK, strict=False))

    def _read_images(
        self, repositories: RepositorySet, image_ids: Collection[str], version: str
    ) -> ImageChunk:
        """Return those of `image_ids` that are in the backlog and have their bytes, and handle the others."""
        columns = ["image_id", "route", "boxes_id", "other_boxes"]
        predictions = repositories.predictions.read_backlog_rows(image_ids, columns).to_pylist()
        animal_boxes = _read_animal_boxes(repositories, predictions)
        stored_rows = repositories.images.read_images([row["image_id"] for row in predictions])
        data_by_id = {row["image_id"]: row["bytes"] for row in stored_rows}

        images = []
        expired_ids: list[str] = []
        lost_ids: list[str] = []
        for row in predictions:
            image_id = row["image_id"]
            boxes = animal_boxes[image_id, row["boxes_id"]]
            if image_id not in data_by_id:
                (lost_ids if row["route"] == UNCLASSIFIED else expired_ids).append(image_id)
            elif row["boxes_id"] is None:
                images.append(row | {"bytes": data_by_id[image_id], "boxes": None})
            # An unclassified frame with no animal box is receiving other boxes from a writer.
            elif boxes or row["route"] != UNCLASSIFIED:
                images.append(row | {"bytes": data_by_id[image_id], "boxes": boxes + row["other_boxes"]})
        if expired_ids:
            repositories.predictions.fill_version_of_empty_frames(expired_ids, version)
        self._failed_ids.update(lost_ids)
        warn_with_examples(lost_ids, "unclassified images have no stored bytes; run `taxastream verify`")
        return images

    def _commit_results(self, repositories: RepositorySet, results: Iterable[BatchRows]) -> None:
        """Commit `results` in groups, each as large as time and memory allow."""
        buffered_results: list[BatchRows] = []
        row_count = 0
        byte_count = 0
        due_at = self._clock.monotonic() + _MIN_COMMIT_INTERVAL_S
        for rows in results:
            self._record_failures(rows.rejects)
            copies = rows.images.filter(rows.images["reduced"])
            buffered_results.append(
                BatchRows(predictions=rows.predictions, detections=rows.detections, images=copies)
            )
            row_count += len(rows.predictions) + len(rows.detections)
            byte_count += copies.nbytes
            now = self._clock.monotonic()
            if now < due_at and row_count < _MAX_COMMIT_ROW_COUNT and byte_count < _MAX_COMMIT_BYTES:
                continue
            self.classified_count += _commit_rows(repositories, BatchRows.concatenate(buffered_results))
            logger.info(f"So far: {self.classified_count:,} classified that were stored with no model.")
            buffered_results = []
            row_count = 0
            byte_count = 0
            committed_at = self._clock.monotonic()
            due_at = committed_at + max(
                _MIN_COMMIT_INTERVAL_S, _COMMIT_INTERVAL_FACTOR * (committed_at - now)
            )
        if buffered_results:
            self.classified_count += _commit_rows(repositories, BatchRows.concatenate(buffered_results))

    def _record_failures(self, rejects: pa.Table) -> None:
        """Such an image keeps its row, since a reject could not rebuild the record that gave it its id."""
        failures = rejects.select(["image_id", "reason"]).to_pylist()
        self._failed_ids.update(row["image_id"] for row in failures)
        warn_with_examples(
            [f"{row['image_id']}: {row['reason']}" for row in failures], "stored images stay unclassified"
        )


def classify_backlog(workspace: Workspace, model_name: str, timeout_s: float = float("inf")) -> int:
    """Classify the backlog of `model_name` in this process, for about `timeout_s` at most.

    Return the number of images that got a label. That is 0 if `model_name` has no current version.
    """
    deadline = SYSTEM_CLOCK.monotonic() + timeout_s
    worker = BacklogWorker(workspace)
    worker.classify_backlog(model_name, should_continue=lambda: SYSTEM_CLOCK.monotonic() < deadline)
    if worker.classified_count:
        logger.info(f"Classified {worker.classified_count:,} images that were stored with no model.")
    return worker.classified_count


def process_backlog_after_promotion(
    workspace: Workspace, model_name: str, timeout_s: float = _PROMOTION_TIMEOUT_S
) -> None:
    """Classify the backlog of `model_name` for about `timeout_s`, and log how to classify what remains."""
    try:
        classify_backlog(workspace, model_name, timeout_s)
        for notice in describe_backlog(workspace):
            logger.info(notice)
    except UserError as error:
        # The promotion has succeeded, and must not be reported as a failure.
        logger.warning(f"Cannot classify the images that were stored with no model. {error}")


def _read_animal_boxes(
    repositories: RepositorySet, predictions: Sequence[Row]
) -> dict[tuple[str, str | None], list[Row]]:
    """Return the boxes by image id and `boxes_id`, in the detector's order. A missing key gives none."""
    boxes_by_frame = defaultdict(list)
    frame_ids = [row["image_id"] for row in predictions if row["boxes_id"]]
    boxes = repositories.detections.read_boxes(frame_ids).to_pylist() if frame_ids else []
    # A `detection_id` ends with the box's index.
    for box in sorted(boxes, key=lambda box: int(box["detection_id"].rpartition("-")[2])):
        boxes_by_frame[box["image_id"], box["boxes_id"]].append(box)
    return boxes_by_frame


def _commit_rows(repositories: RepositorySet, rows: BatchRows) -> int:
    """Store the results of the images that are still in the backlog, and return how many got a label."""
    if not rows.predictions:
        return 0
    image_ids = rows.predictions["image_id"].to_pylist()
    pending_rows = repositories.predictions.read_backlog_rows(image_ids, ["image_id", "boxes_id"])
    pending_frames = set(zip(*pending_rows.to_pydict().values(), strict=True))
    pending_ids = [
        image_id
        for image_id, boxes_id in zip(image_ids, rows.predictions["boxes_id"].to_pylist(), strict=True)
        if (image_id, boxes_id) in pending_frames
    ]
    if not pending_ids:
        return 0
    is_pending = pc.field("image_id").isin(pending_ids)
    predictions = rows.predictions.filter(is_pending)

    # 1. Boxes first, since an image whose prediction has a model version counts as done.
    repositories.detections.overwrite_scores(rows.detections.filter(is_pending))
    # 2. Predictions.
    repositories.predictions.fill_backlog_scores(predictions)
    # 3. The originals last: until step 2 they are needed. A crash before this step only costs their space.
    repositories.images.replace_originals(rows.images.filter(is_pending))
    return len(predictions.filter(pc.field("members_run") > 0))
