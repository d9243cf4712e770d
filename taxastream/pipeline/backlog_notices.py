"""Tells the user which images are unclassified, and which command classifies them."""

import shlex
from collections import defaultdict

from taxastream.core.names import DEFAULT_MODEL_NAME, format_model_option
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import count_unclassified_images
from taxastream.storage.repositories.deployments import read_declared_deployments

_MAX_LISTED_DEPLOYMENTS = 3


def describe_backlog(workspace: Workspace) -> list[str]:
    """Return one notice for each model name whose deployments have unclassified images."""
    image_counts = count_unclassified_images(workspace)
    if not image_counts:
        return []
    deployments = read_declared_deployments(workspace)
    deployments_by_model = defaultdict(list)
    for name in image_counts:
        deployments_by_model[deployments[name].model or DEFAULT_MODEL_NAME].append(name)

    notices = []
    for model_name, names in deployments_by_model.items():
        listed_names = ", ".join(names[:_MAX_LISTED_DEPLOYMENTS])
        if len(names) > _MAX_LISTED_DEPLOYMENTS:
            listed_names += f" and {len(names) - _MAX_LISTED_DEPLOYMENTS:,} more deployments"
        subject = f"{sum(image_counts[name] for name in names):,} images of {listed_names} are unclassified."
        if ModelRegistry(workspace).get_current_version(model_name):
            notices.append(
                f"{subject} To classify them, run: {_format_backfill_command(workspace, model_name)}"
            )
        else:
            deployment_name = names[0] if len(names) == 1 else "NAME"
            notices.append(f"{subject} {describe_missing_model(workspace, model_name, deployment_name)}")
    return notices


def describe_missing_model(workspace: Workspace, model_name: str, deployment_name: str = "NAME") -> str:
    """Return how to get a current version of `model_name`, or to use another model for the deployment."""
    registry = ModelRegistry(workspace)
    model_option = format_model_option(model_name)
    if versions := registry.list_versions(model_name):
        notice = (
            f"The model {model_name!r} has no current version. Train a better one, or run "
            f"`taxastream models promote {versions[-1]}`."
        )
    else:
        notice = (
            f"There is no model named {model_name!r} yet. Label some images in `taxastream console` and run "
            f"`taxastream train --from-labels{model_option}`, or run `taxastream models import "
            f"SOURCE{model_option}`."
        )
    other_names = [name for name in registry.list_model_names() if registry.get_current_version(name)]
    if other_names:
        other_name = other_names[0] if len(other_names) == 1 else "MODEL"
        notice += (
            f" To use {' or '.join(map(repr, other_names))} instead, run `taxastream deployments set "
            f"{shlex.quote(deployment_name)} model={other_name}` and "
            f"`taxastream backfill --model {other_name}`."
        )
    return notice


def _format_backfill_command(workspace: Workspace, model_name: str) -> str:
    workspace_option = f" --workspace {shlex.quote(str(workspace.root))}"
    return f"taxastream backfill{format_model_option(model_name)}{workspace_option}"
