"""Renames a deployment, or joins it to another, while feeds go on writing. Run it again after a crash."""

from collections.abc import Sequence

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.domain.image_id import ImageId
from taxastream.errors import UserError
from taxastream.pipeline.deployment_edits import get_existing_deployment
from taxastream.pipeline.stored_duplicates import merge_joined_duplicates
from taxastream.storage.repository_set import RepositorySet

_IDS_PER_COMMIT = 20_000


def rename_deployment(workspace: Workspace, old_name: str, new_name: str) -> int:
    """Move everything of `old_name` to `new_name`, which may exist. Image ids do not change.

    Feeds that still send `old_name` are redirected only until it is declared again, because a mistyped name
    is often another camera's.

    Returns:
        The number of images that both deployments had, and that are now stored once.
    """
    repositories = RepositorySet(workspace.tables)
    source = get_existing_deployment(repositories, old_name)
    if old_name == new_name:
        raise UserError(f"The deployment is already named {new_name!r}. Give another name.")
    target = repositories.deployments.load_deployments()[new_name]
    joined = _join_declarations(source, target)
    target_id_names = [name for name in (new_name, *target.former_names) if name != old_name]

    # 1. Record the former name, and move what is stored.
    repositories.deployments.store_deployments([joined])
    merged_count = _merge_shared_images(repositories, old_name, new_name, target_id_names)
    repositories.move_deployment_rows(old_name, joined)

    # 2. Free the old name, unless it describes field work of its own.
    source_field_work = (source.start, source.end, source.latitude)
    if source.start and source_field_work != (joined.start, joined.end, joined.latitude):
        logger.warning(f"{old_name} stays declared, with no images. Load its card, or set excluded=true.")
    else:
        repositories.deployments.remove_keys([old_name])

    # 3. After the fence, a running feed commits under the new name. Move what it committed before.
    repositories.deployments.fence_writers()
    repositories.predictions.fence_writers()
    merged_count += _merge_shared_images(repositories, old_name, new_name, target_id_names)
    repositories.move_deployment_rows(old_name, joined)

    # 4. Merge the frames that both had under different times.
    return merged_count + merge_joined_duplicates(workspace, new_name)


def _join_declarations(source: Deployment, target: Deployment) -> Deployment:
    """Return `target` with `source` as a former name, and with its fields where `target` sets none."""
    # A target with dates of its own is separate field work, with its own outages and clock.
    fields = {} if target.start else source.model_dump()
    fields |= target.model_dump(exclude_defaults=True)
    fields["former_names"] = tuple(dict.fromkeys([*target.former_names, *source.former_names, source.name]))
    fields["excluded"] = target.excluded
    try:
        return Deployment.model_validate(fields)
    except ValueError as error:
        raise UserError(
            f"The dates of {source.name!r} and {target.name!r} conflict. "
            "Correct them with `taxastream deployments set` first."
        ) from error


def _merge_shared_images(
    repositories: RepositorySet, old_name: str, new_name: str, target_id_names: Sequence[str]
) -> int:
    """Merge each image of `old_name` into its copy in `new_name`, and return how many had one.

    Args:
        target_id_names: The deployment names under which the ids of `new_name` may have been computed.
    """
    predictions = repositories.predictions
    merged_count = 0
    for batch in predictions.read_by_deployment(old_name, ["image_id"]).to_batches(_IDS_PER_COMMIT):
        old_ids = batch["image_id"].to_pylist()
        old_ids_by_copy_id: dict[str, str] = {
            ImageId(old_id).with_deployment(name): old_id for old_id in old_ids for name in target_id_names
        }
        stored_copy_ids = predictions.find_stored_keys(old_ids_by_copy_id.keys() - set(old_ids))
        replacement_ids = {
            old_ids_by_copy_id[row["image_id"]]: row["image_id"]
            for row in predictions.read_by_keys(stored_copy_ids, ["image_id", "deployment"]).to_pylist()
            if row["deployment"] == new_name
        }
        repositories.merge_images(replacement_ids)
        merged_count += len(replacement_ids)
    return merged_count
