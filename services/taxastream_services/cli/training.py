"""The commands that train: `train`, `cross-validate` and `demo`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.errors import UserError
from taxastream_services.cli.models import announce_version, fetch_version
from taxastream_services.cli.options import (
    DATA_DESCRIPTION,
    FormatOption,
    ModelNameOption,
    OutputFormat,
    TaxonomyOption,
    WorkspaceOption,
    get_workspace_option,
    open_workspace,
    validate_minutes,
)
from taxastream_services.cli.output import print_rows

if TYPE_CHECKING:
    from taxastream.core.workspace import Workspace
    from taxastream.models.layout import ModelVersion
    from taxastream.training.inputs import TrainingInputs

RecipeOption = Annotated[
    str,
    typer.Option(
        "--recipe",
        metavar="NAME_OR_FILE",
        description="default, quick, frozen-crops, frozen-frames, gpu, edeit, cls, or a TOML file.",
    ),
]


def train_model(
    context: typer.Context,
    data: Annotated[
        Path | None,
        typer.Argument(description=DATA_DESCRIPTION),
    ] = None,
    use_workspace_labels: Annotated[
        bool,
        typer.Option(
            "--from-labels", description="Train on the workspace's images and labels. DATA is then optional."
        ),
    ] = False,
    parent_version: Annotated[
        str | None,
        typer.Option(
            "--init",
            metavar="VERSION",
            description="Start from this trained or imported version, or `current`.",
        ),
    ] = None,
    validation_path: Annotated[
        Path | None,
        typer.Option(
            "--val", metavar="DIR", description="Validation images. Default: a part of DATA is held out."
        ),
    ] = None,
    taxonomy: TaxonomyOption = None,
    recipe_name: RecipeOption = "default",
    minutes: Annotated[
        float | None,
        typer.Option(
            callback=validate_minutes,
            description="The time limit of the whole command. Default: the recipe's.",
        ),
    ] = None,
    related_path: Annotated[
        Path | None,
        typer.Option(
            "--related",
            metavar="DIR",
            description="A larger, related data set, for a recipe that pretrains on one.",
        ),
    ] = None,
    add_students: Annotated[
        bool,
        typer.Option("--distil", description="Add two small members, distilled from the recipe's members."),
    ] = False,
    include_boxes: Annotated[
        bool,
        typer.Option(
            "--boxes", description="Also train on crops of the annotated boxes, for use with a detector."
        ),
    ] = False,
    footer_px: Annotated[
        int | None,
        typer.Option(
            ge=0,
            description="Remove this many rows from the bottom of each image. Default: detect scale bars.",
        ),
    ] = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Train and register an ensemble, and print its version.

    A model's first version that is better than chance becomes current.
    """
    import psutil

    from taxastream.catalog.taxa import has_taxon_attributes, import_taxa
    from taxastream.training.inputs import read_training_inputs
    from taxastream.training.recipe import load_recipe
    from taxastream_jobs.training.session import open_training_session

    if data is None and not use_workspace_labels:
        raise UserError(
            "No images to train on. Give DATA, such as a directory with one subdirectory per class, "
            "or pass --from-labels to use the labels in the workspace."
        )
    if parent_version and add_students:
        raise UserError("--distil adds members, and --init keeps those of its version. Omit one of the two.")
    workspace = open_workspace(context, workspace_path)
    recipe = load_recipe(recipe_name)  # Reports an invalid recipe before any image is read.
    inputs = read_training_inputs(
        [data] if data else [],
        None if use_workspace_labels else taxonomy,
        validation_path,
        related_path,
        include_boxes=include_boxes,
        footer_px=footer_px,
        is_partial=use_workspace_labels,
    )
    if parent_version:
        from taxastream.training.initial_weights import validate_parent

        parent = fetch_version(workspace, parent_version, model_name)
        validate_parent(parent, footer_px)
        inputs = replace(inputs, parent=parent)
    if use_workspace_labels:
        from taxastream.training.recipe_choice import choose_default_recipe
        from taxastream.training.workspace_inputs import DEFAULT_MINUTES, read_workspace_inputs

        if recipe_name == "default":
            recipe = choose_default_recipe(inputs, has_gpu=False)
        # Embedding counts towards the time limit, which the recipe may set.
        time_limit_minutes = minutes or min(recipe.minutes or DEFAULT_MINUTES, DEFAULT_MINUTES)
        inputs = read_workspace_inputs(workspace, model_name, inputs, taxonomy, time_limit_minutes)
    if taxonomy and has_taxon_attributes(taxonomy):
        import_taxa(workspace, taxonomy)
    with open_training_session(recipe_name, minutes, add_students=add_students, inputs=inputs) as session:
        model = session.train_model(workspace, model_name, inputs, started_at=psutil.Process().create_time())
    if use_workspace_labels and not validation_path:
        logger.info("Labelled images are no random sample, so use an audit to measure the accuracy.")
    announce_version(workspace, model)


def cross_validate_recipe(
    context: typer.Context,
    data: Annotated[list[Path], typer.Argument(description="Class directories or CSVs. Several are pooled.")],
    fold_count: Annotated[int, typer.Option("--folds", ge=2, le=100, description="The number of folds.")] = 5,
    taxonomy: TaxonomyOption = None,
    recipe_name: RecipeOption = "default",
    minutes: Annotated[
        float | None,
        typer.Option(
            callback=validate_minutes, description="The time limit of each fold. Default: the recipe's."
        ),
    ] = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Score a recipe by k-fold cross-validation. No model is registered."""
    import pyarrow as pa

    from taxastream.evaluation.cross_validation import cross_validate
    from taxastream.training.inputs import read_training_inputs
    from taxastream_jobs.training.session import open_training_session

    workspace = open_workspace(context, workspace_path)
    inputs = read_training_inputs(data, taxonomy)
    with open_training_session(recipe_name, minutes) as session:

        def train_fold_model(fold_workspace: Workspace, fold_inputs: TrainingInputs) -> ModelVersion:
            return session.train_model(
                fold_workspace, DEFAULT_MODEL_NAME, fold_inputs, started_at=time.time()
            )

        fold_scores = cross_validate(workspace, inputs, fold_count, train_fold_model)
    rows = [
        {
            "fold": fold.fold_name,
            "images": fold.image_count,
            "accuracy": fold.accuracy,
            "macro_f1": fold.macro_f1,
        }
        for fold in fold_scores
    ]
    print_rows(pa.Table.from_pylist(rows), output_format)


def run_demo_command(
    context: typer.Context,
    images_directory: Annotated[
        Path | None,
        typer.Option(
            "--images",
            metavar="DIR",
            description="Use these class directories instead of a simulated instrument.",
        ),
    ] = None,
    taxonomy: TaxonomyOption = None,
    workspace_path: Annotated[
        Path | None,
        typer.Option(
            "--workspace",
            description="A new or empty directory, or an earlier demo's. Default: ./taxastream-demo.",
        ),
    ] = None,
) -> None:
    """Train a small ensemble, stream images through it, and print and plot the counts."""
    from taxastream_services.demo import run_demo

    # The default is never $TAXASTREAM_WORKSPACE, which holds real data.
    demo_root = get_workspace_option(context, workspace_path) or Path("taxastream-demo")
    print_rows(run_demo(demo_root, images_directory, taxonomy), OutputFormat.TABLE)
