"""The `models` commands, which import, export, calibrate and combine versions, and choose the current one."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream_services.cli.options import (
    DataArgument,
    FormatOption,
    ModelNameOption,
    OptionalModelNameOption,
    OutputFormat,
    TaxonomyOption,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows
from taxastream_services.cli.startup import shorten_command_that_may_run_model

if TYPE_CHECKING:
    from taxastream.core.workspace import Workspace
    from taxastream.models.layout import ModelVersion

app = typer.Typer(
    description="Import, export, calibrate and combine models, and choose the current version.",
    no_args_is_help=True,
)

_CURRENT_VERSION = "current"
_CALIBRATION_DATA_OPTION = typer.Option(
    "--calibrate", metavar="DATA", description="Labelled images that no member was trained on."
)
VersionArgument = Annotated[
    str, typer.Argument(description=f"A version, or `{_CURRENT_VERSION}` for the current one of --model.")
]


class ExportFormat(StrEnum):
    TAXASTREAM = "taxastream"
    ONNX = "onnx"


@app.command("list")
def list_versions(
    context: typer.Context,
    model_name: OptionalModelNameOption = None,
    output_format: FormatOption = OutputFormat.TABLE,
    workspace_path: WorkspaceOption = None,
) -> None:
    """List the versions with their validation scores."""
    import pyarrow as pa

    from taxastream.models.registry import ModelRegistry

    shorten_command_that_may_run_model()
    registry = ModelRegistry(open_workspace(context, workspace_path))
    models = [model for model in registry.list_models() if model_name in (None, model.model_name)]
    listed_names = {model.model_name for model in models}
    current_versions = {registry.get_current_version(name) for name in listed_names}
    columns = {
        "line": [model.model_name for model in models],
        "version": [model.version for model in models],
        "current": [model.version in current_versions for model in models],
        "classes": [len(model.manifest.labels) for model in models],
        "accuracy": [model.manifest.scores.get("accuracy") for model in models],
        "macro_f1": [model.manifest.scores.get("macro_f1") for model in models],
        "members": [", ".join(member.name for member in model.manifest.members) for model in models],
        "source": [model.manifest.training.get("source") for model in models],
        "license": [model.manifest.training.get("license") for model in models],
    }
    print_rows(pa.table(columns), output_format)


@app.command("promote")
def promote_version(context: typer.Context, version: str, workspace_path: WorkspaceOption = None) -> None:
    """Make VERSION the current version of its model. A running service uses it from its next batch."""
    from taxastream.models.registry import ModelRegistry
    from taxastream.pipeline.backlog import process_backlog_after_promotion

    workspace = open_workspace(context, workspace_path)
    registry = ModelRegistry(workspace)
    model = registry.find_model(version)
    registry.promote_model(model)
    logger.info(f"Model {model.model_name!r} now uses version {model.version}.")
    process_backlog_after_promotion(workspace, model.model_name)


@app.command("rollback")
def roll_back_version(
    context: typer.Context,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Make the previously current version current again. Stored predictions do not change."""
    from taxastream.models.registry import ModelRegistry

    model = ModelRegistry(open_workspace(context, workspace_path)).roll_back_model(model_name)
    logger.info(f"Model {model_name!r} now uses version {model.version}.")


@app.command("import")
def import_version(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            description="A SPARROW bundle, an ONNX file, a timm checkpoint, a timm or Hugging Face name or "
            "directory, or a file of `models export`."
        ),
    ],
    labels_path: Annotated[
        Path | None,
        typer.Option(
            "--labels", metavar="FILE", description="The labels in output order, as text, CSV or JSON."
        ),
    ] = None,
    preprocessing_path: Annotated[
        Path | None,
        typer.Option(
            "--preprocessing",
            metavar="FILE",
            description='A TOML file with keys such as method = "resize", input_size = 224 and '
            'normalization = "imagenet". See docs/models.md.',
        ),
    ] = None,
    output_kind: Annotated[
        Literal["logits", "probabilities", "sigmoid_logits", "sigmoid_probabilities"] | None,
        typer.Option("--outputs", description="What the model outputs. Default: what its last layer shows."),
    ] = None,
    architecture: Annotated[
        str | None,
        typer.Option(metavar="NAME", description="timm's name of the model, if a checkpoint lacks it."),
    ] = None,
    taxonomy: TaxonomyOption = None,
    image_kind: Annotated[
        Literal["crop", "frame"] | None,
        typer.Option(
            "--kind",
            description="crop: one object per image, whose diameter is measured. frame: whole scenes, which "
            "may show people. Default: that of --calibrate, or else frame.",
        ),
    ] = None,
    calibration_path: Annotated[Path | None, _CALIBRATION_DATA_OPTION] = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Register another tool's classifier or a colleague's export, and print its version.

    A model's first version becomes current, and classifies the stored images that have no label yet.
    """
    from taxastream.exchange.importing import ImportOptions, import_model
    from taxastream.training.inputs import read_examples

    workspace = open_workspace(context, workspace_path)
    options = ImportOptions(
        labels_path=labels_path,
        preprocessing_path=preprocessing_path,
        output_kind=output_kind,
        architecture=architecture,
        taxonomy_path=taxonomy,
        image_kind=image_kind,
        calibration_examples=read_examples(calibration_path) if calibration_path else (),
    )
    model = import_model(workspace, source, options, model_name)
    manifest = model.manifest
    logger.info(
        f"Imported {len(manifest.labels):,} classes, from {manifest.labels[0]!r} to {manifest.labels[-1]!r}, "
        f"for {manifest.preprocessing.kind}s. Licence: {manifest.training.get('license') or 'not stated'}."
    )
    announce_version(workspace, model)


@app.command("export")
def export_version(
    context: typer.Context,
    version: VersionArgument,
    output_path: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", description="A file such as lake.taxastream. For ONNX, a directory or a .zip."
        ),
    ],
    export_format: Annotated[
        ExportFormat,
        typer.Option(
            "--format",
            case_sensitive=False,
            description="taxastream: one file to serve and fine-tune. onnx: a bundle for sparrow-engine.",
        ),
    ] = ExportFormat.TAXASTREAM,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Write a version for others to use, with no image, path or image hash in it."""
    from taxastream.exchange.archive import build_archive_signature, write_archive
    from taxastream.exports.destination import ExportDestination

    workspace = open_workspace(context, workspace_path)
    model = fetch_version(workspace, version, model_name)
    if export_format == ExportFormat.TAXASTREAM:
        destination = ExportDestination(output_path, build_archive_signature())
        with destination.stage_output() as draft_path:
            write_archive(model, draft_path)
    else:
        from taxastream.exchange.onnx_bundle.bundle import build_bundle_files

        destination = ExportDestination(output_path)
        # SPARROW finds a model by the name of its directory, and its own zips each hold one directory.
        is_zip = destination.path.suffix.lower() == ".zip"
        bundle_id = destination.path.stem if is_zip else destination.path.name
        with destination.open_package() as package:
            for file_name, content in build_bundle_files(workspace, model, bundle_id).items():
                package.write_file(f"{bundle_id}/{file_name}" if is_zip else file_name, content)
    logger.info(f"Wrote version {model.version} to {destination.path}.")


@app.command("calibrate")
def calibrate_version(
    context: typer.Context,
    version: VersionArgument,
    data: DataArgument,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Calibrate and score a copy of VERSION on labelled images, and print the new version."""
    from taxastream.training.inputs import read_examples
    from taxastream.training.recalibration import calibrate_model

    workspace = open_workspace(context, workspace_path)
    model = fetch_version(workspace, version, model_name)
    announce_version(workspace, calibrate_model(workspace, model, read_examples(data)))


@app.command("combine")
def combine_versions(
    context: typer.Context,
    versions: Annotated[list[str], typer.Argument(description="Two or more. The first gives the labels.")],
    calibration_path: Annotated[Path, _CALIBRATION_DATA_OPTION],
    model_name: OptionalModelNameOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Make one calibrated ensemble of the members of several versions, and print its version.

    Without --model, it is a version of the same model as the first one.
    """
    from taxastream.training.inputs import read_examples
    from taxastream.training.recalibration import combine_models

    workspace = open_workspace(context, workspace_path)
    models = [fetch_version(workspace, version, model_name or DEFAULT_MODEL_NAME) for version in versions]
    examples = read_examples(calibration_path)
    ensemble = combine_models(workspace, models, examples, model_name=model_name or models[0].model_name)
    announce_version(workspace, ensemble)


def fetch_version(workspace: Workspace, version: str, model_name: str) -> ModelVersion:
    from taxastream.models.registry import ModelRegistry

    registry = ModelRegistry(workspace)
    return registry.fetch_selected_model(model_name, None if version == _CURRENT_VERSION else version)


def announce_version(workspace: Workspace, model: ModelVersion) -> None:
    """Print a new version and log its scores. If it became current, classify the stored backlog."""
    from taxastream.models.registry import ModelRegistry
    from taxastream.pipeline.backlog import process_backlog_after_promotion

    scores = model.manifest.scores
    if scores:
        logger.info(
            f"Accuracy {scores['accuracy']:.3f} and macro-F1 {scores['macro_f1']:.3f} on "
            f"{scores['images']:,.0f} validation images."
        )
    else:
        logger.info(
            "Its confidences are not calibrated. With labelled images, run: "
            f"taxastream models calibrate {model.version} DATA"
        )
    promote_command = f"taxastream models promote {model.version}"
    is_current = ModelRegistry(workspace).get_current_version(model.model_name) == model.version
    if model.manifest.is_at_chance_level() and not is_current:
        logger.warning(
            f"{model.version} is no better than chance, which scores {scores['chance_accuracy']:.3f} on "
            "these images, so it does not become current. Check the labels, or train for longer. "
            f"To use it anyway, run: {promote_command}"
        )
    elif not is_current:
        logger.info(
            f"Model {model.model_name!r} keeps its current version. To switch, run: {promote_command}"
        )
    print(model.version, flush=True)
    if is_current:
        process_backlog_after_promotion(workspace, model.model_name)
