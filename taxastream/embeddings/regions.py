"""Lists the stored images of a model name, and decodes the regions that get a vector each."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import batched
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import DecodedImage, decode_box_crops, decode_image
from taxastream.models.registry import ModelRegistry
from taxastream.storage.delta_tables import open_table, table_exists, translate_damage_errors
from taxastream.storage.predicates import build_in_predicate, build_prefix_range_predicate
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repositories.images import ImageRepository, read_stored_images
from taxastream.storage.schemas import PREDICTIONS, Row
from taxastream.storage.table_directory import TableDirectory

_LISTED_COLUMNS = ["image_id", "deployment", "model_version", "route", "boxes_id", "arrived_at"]
_IDS_PER_SCAN = 5000


@dataclass(frozen=True, slots=True)
class ImageRegions:
    """What is embedded of one image: all of it, or one crop per animal box."""

    image_id: str
    boxes_id: str | None
    regions: list[DecodedImage]
    boxes: list[Row]
    """The row of `detections` behind each region. Empty for a whole image."""


class PredictionSnapshot:
    """One version of `predictions`, whose rows get the further column `model_name`.

    It is the name of the model that classified the image, or else of the one that its deployment waits for.
    """

    def __init__(self, workspace: Workspace) -> None:
        table = open_table(workspace.tables, "predictions")
        if table is None:
            raise UserError(
                f"There are no images in {workspace.root}. "
                "Check --workspace, or store some with `taxastream classify`."
            )
        self.workspace = workspace
        self._table = table
        self._directory = TableDirectory(workspace.tables, "predictions")

    @cached_property
    def declared_model_names(self) -> dict[str, str]:
        """The model name of each deployment that declares one."""
        deployments = read_declared_deployments(self.workspace)
        return {name: deployment.model for name, deployment in deployments.items() if deployment.model}

    @cached_property
    def _model_names_by_version(self) -> dict[str, str]:
        return {model.version: model.model_name for model in ModelRegistry(self.workspace).list_models()}

    def list_possible_model_names(self) -> set[str]:
        return {
            DEFAULT_MODEL_NAME,
            *self._model_names_by_version.values(),
            *self.declared_model_names.values(),
        }

    def list_data_files(self) -> list[str]:
        """Return the paths of the active files, newest first."""
        actions = pa.table(self._table.get_add_actions()).select(["path", "modification_time"]).to_pylist()
        actions.sort(key=lambda action: (action["modification_time"], action["path"]), reverse=True)
        return [unquote(action["path"]) for action in actions]

    def read_by_ids(self, image_ids: Collection[str], extra_columns: Collection[str] = ()) -> pa.Table:
        """Return the rows of those of `image_ids` that are stored, in no particular order."""
        schema = pa.schema(map(PREDICTIONS.field, [*_LISTED_COLUMNS, *extra_columns]))
        parts = [schema.empty_table()]
        with translate_damage_errors(self.workspace.tables, ["predictions"]):
            for id_batch in batched(sorted(set(image_ids)), _IDS_PER_SCAN, strict=False):
                scan = self._table.scan(schema.names, predicate=build_in_predicate("image_id", id_batch))
                parts.append(pa.table(scan).cast(schema))
        return self._add_model_names(pa.concat_tables(parts))

    def read_embeddable_images(
        self, path: str, model_name: str | None, deployments: Collection[str] = ()
    ) -> pa.Table:
        """Return the rows of one data file that have regions. None selects every model name."""
        with (
            translate_damage_errors(self.workspace.tables, ["predictions"]),
            self._directory.open_parquet_file(path) as file,
        ):
            rows = file.read(_LISTED_COLUMNS).cast(pa.schema(map(PREDICTIONS.field, _LISTED_COLUMNS)))
        return select_images(self._add_model_names(select_images_with_regions(rows)), model_name, deployments)

    def sample_images(
        self,
        model_name: str,
        max_count: int,
        seed: int = 0,
        deployments: Collection[str] = (),
        excluded_ids: Collection[str] = (),
    ) -> pa.Table:
        """Return the unexpired embeddable images with the lowest hashes of `seed` and id, in that order."""
        from taxastream.storage.query import open_scratch_database

        sample = self.read_by_ids([])
        is_excluded = pc.field("image_id").isin(pa.array(list(excluded_ids), pa.string()))
        with open_scratch_database(self.workspace) as connection:
            for path in self.list_data_files():
                rows = self.drop_expired_images(self.read_embeddable_images(path, model_name, deployments))
                connection.register("candidates", pa.concat_tables([sample, rows.filter(~is_excluded)]))
                query = "FROM candidates ORDER BY md5(image_id || $1) LIMIT $2"
                relation = connection.sql(query, params=[f" {seed}", max_count])
                sample = relation.to_arrow_table().cast(rows.schema)
        return sample

    def has_images(self, model_name: str, min_count: int) -> bool:
        """Return whether `sample_images` could return `min_count` images."""
        image_count = 0
        for path in self.list_data_files():
            image_count += len(self.drop_expired_images(self.read_embeddable_images(path, model_name)))
            if image_count >= min_count:
                return True
        return False

    def drop_expired_images(self, rows: pa.Table) -> pa.Table:
        if not rows or self._expiry_cutoff is None:
            return rows
        may_have_expired = pc.less(rows["arrived_at"], self._expiry_cutoff).fill_null(True)
        old_ids = rows["image_id"].filter(may_have_expired).to_pylist()
        retained_ids = pa.array(list(self._images.find_stored_keys(old_ids)), pa.string())
        return rows.filter(pc.or_(pc.invert(may_have_expired), pc.is_in(rows["image_id"], retained_ids)))

    @cached_property
    def _expiry_cutoff(self) -> datetime | None:
        from taxastream.storage.expiry import read_applied_cutoff_us

        cutoff_us = read_applied_cutoff_us(TableDirectory(self.workspace.tables, "images"))
        return datetime.fromtimestamp(cutoff_us / 1e6, UTC) if cutoff_us else None

    @cached_property
    def _images(self) -> ImageRepository:
        return ImageRepository(self.workspace.tables, should_create=False)

    def _add_model_names(self, rows: pa.Table) -> pa.Table:
        model_names = _map_values(rows["model_version"], self._model_names_by_version)
        if model_names.null_count:
            model_names = pc.coalesce(model_names, _map_values(rows["deployment"], self.declared_model_names))
        return rows.append_column("model_name", model_names.fill_null(DEFAULT_MODEL_NAME))


def select_images(rows: pa.Table, model_name: str | None, deployments: Collection[str]) -> pa.Table:
    """Filter `rows` by `model_name` and by `deployments`, where these are given."""
    if model_name:
        rows = rows.filter(pc.equal(rows["model_name"], model_name))
    if deployments:
        rows = rows.filter(pc.is_in(rows["deployment"], pa.array(list(deployments), pa.string())))
    return rows


def select_images_with_regions(rows: pa.Table) -> pa.Table:
    """Drop the frames in which a detector found no animal."""
    return rows.filter(pc.not_equal(rows["route"], "detector").fill_null(True))


def list_model_names(workspace: Workspace, deployments: Collection[str] = ()) -> list[str]:
    """Return the sorted model names that have unexpired embeddable images, in `deployments` if given."""
    if not table_exists(workspace.tables, "predictions"):
        return []
    snapshot = PredictionSnapshot(workspace)
    unseen_names = snapshot.list_possible_model_names()
    model_names: set[str] = set()
    for path in snapshot.list_data_files():
        rows = snapshot.read_embeddable_images(path, None, deployments)
        rows = rows.filter(pc.is_in(rows["model_name"], pa.array(unseen_names, pa.string())))
        model_names.update(snapshot.drop_expired_images(rows)["model_name"].unique().to_pylist())
        unseen_names -= model_names
        if not unseen_names:
            break
    return sorted(model_names)


def resolve_model_name(workspace: Workspace, deployments: Collection[str] = ()) -> str:
    """Return the only model name that has images in `deployments`. Of several, only the default is chosen."""
    model_names = list_model_names(workspace, deployments) or [DEFAULT_MODEL_NAME]
    if len(model_names) == 1:
        return model_names[0]
    description = f"{workspace.root} has images of the model names {', '.join(model_names)}"
    if DEFAULT_MODEL_NAME not in model_names:
        raise UserError(f"{description}. Pass one as --model.")
    logger.info(f"{description}. Using {DEFAULT_MODEL_NAME}; pass --model for another.")
    return DEFAULT_MODEL_NAME


def create_unknown_image_error(workspace: Workspace, image_id: str) -> UserError:
    return UserError(
        f"No image with the id {image_id!r} in {workspace.root}. "
        'List the ids with `taxastream sql "select image_id, source from predictions"`.'
    )


def create_no_images_error(
    workspace: Workspace, model_name: str, deployments: Collection[str] = ()
) -> UserError:
    scope = f" in the deployment {', '.join(map(repr, deployments))}" if deployments else ""
    if other_names := [name for name in list_model_names(workspace, deployments) if name != model_name]:
        remedy = f"The images belong to {', '.join(map(repr, other_names))}. Pass that as --model."
    elif deployments:
        remedy = "`taxastream status` lists the deployments."
    else:
        remedy = "Store some with `taxastream classify`."
    return UserError(
        f"{workspace.root} has no stored images for the model name {model_name!r}{scope}, apart from expired "
        f"ones and frames with no animal. {remedy}"
    )


def decode_regions(workspace: Workspace, images: pa.Table, input_px: int) -> Iterator[ImageRegions]:
    """Yield the regions of `images` lazily, in no particular order. Skip expired and undecodable images.

    Args:
        images: `image_id` and `boxes_id`. Where the latter is null, the region is the whole image.
    """
    boxes_ids = dict(zip(images["image_id"].to_pylist(), images["boxes_id"].to_pylist(), strict=True))
    boxes_by_image = read_boxes(workspace, {key: value for key, value in boxes_ids.items() if value})
    failures = []
    for image_row in read_stored_images(workspace, boxes_ids):
        image_id = image_row["image_id"]
        boxes = boxes_by_image.get(image_id, [])
        if boxes_ids[image_id] and not boxes:
            # Another writer has replaced the boxes since `images` was read.
            continue
        try:
            regions = _decode_stored_image(image_row, boxes, input_px)
        except BadImageError as error:
            failures.append(f"{image_id}: {error}")
        else:
            yield ImageRegions(image_id, boxes_ids[image_id], regions, boxes)
    warn_with_examples(failures, "stored images cannot be decoded, and get no embedding")


def _decode_stored_image(image_row: Row, boxes: list[Row], input_px: int) -> list[DecodedImage]:
    if boxes:
        bounds = [(box["x"], box["y"], box["width"], box["height"]) for box in boxes]
        return decode_box_crops(image_row["bytes"], bounds, input_px)
    decoded = decode_image(image_row["bytes"], input_px)
    if image_row["reduced"]:
        # The size cue needs the original's size.
        return [DecodedImage(decoded.image, (image_row["width"], image_row["height"]))]
    return [decoded]


def read_boxes(workspace: Workspace, boxes_ids: dict[str, str]) -> dict[str, list[Row]]:
    """Return, by image id, the rows of `detections` that have the image's entry in `boxes_ids`."""
    table = open_table(workspace.tables, "detections") if boxes_ids else None
    if table is None:
        return {}
    columns = ["detection_id", "image_id", "boxes_id", "score", "x", "y", "width", "height"]
    boxes_by_image: dict[str, list[Row]] = {}
    for id_batch in batched(sorted(boxes_ids), _IDS_PER_SCAN, strict=False):
        key_range = build_prefix_range_predicate("detection_id", id_batch[0], id_batch[-1])
        predicate = f"{key_range} AND {build_in_predicate('image_id', id_batch)}"
        for box in pa.table(table.scan(columns, predicate=predicate)).to_pylist():
            if box["boxes_id"] == boxes_ids[box["image_id"]]:
                boxes_by_image.setdefault(box["image_id"], []).append(box)
    return boxes_by_image


def _map_values(column: pa.ChunkedArray, mapping: dict[str, str]) -> pa.ChunkedArray:
    """Return each value's entry in `mapping`, or null."""
    key_indexes = pc.index_in(column, pa.array(list(mapping), pa.string()))
    return pc.take(pa.array(list(mapping.values()), pa.string()), key_indexes)
