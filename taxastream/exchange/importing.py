"""Recognizes the format of a source, and registers its model atomically."""

import zipfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from PIL import Image

from taxastream.catalog.taxa import has_taxon_attributes, import_taxa
from taxastream.catalog.taxonomy_files import read_taxonomy_for_labels
from taxastream.core.logging import logger
from taxastream.core.settings import Settings
from taxastream.core.toml_files import read_toml
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_last_line
from taxastream.exchange.archive import copy_exported_model, is_exported_file
from taxastream.exchange.foreign_model import ForeignModel, OutputKind, SourceOverrides, TimmWeights
from taxastream.exchange.input_spec import DOCS_PAGE, InputSpec
from taxastream.exchange.label_files import parse_labels, read_label_file
from taxastream.inference.backends.base import OnnxMemberError
from taxastream.inference.cascade import Cascade
from taxastream.inference.imported_models import ModelDescription, register_onnx_model, register_timm_model
from taxastream.media.decoding import DecodedImage
from taxastream.models.layout import MANIFEST_FILE_NAME, ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.sources.archives import ArchiveExtractor
from taxastream.sources.files import is_system_name
from taxastream.training.examples import Example
from taxastream_taxonomy.lineages import Taxonomy

ImageKind = Literal["crop", "frame"]

_DESCRIPTOR_FILE_NAMES = (MANIFEST_FILE_NAME, "manifest.toml", "config.json")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pth.tar", ".pt", ".bin", ".ckpt")
_ARCHIVE_SUFFIXES = (".zip", ".taxastream")
_FILE_SUFFIXES = (*_CHECKPOINT_SUFFIXES, *_ARCHIVE_SUFFIXES, ".onnx", *_DESCRIPTOR_FILE_NAMES)
_SOURCES_TEXT = (
    "Give a SPARROW bundle, an .onnx file, a timm checkpoint, a timm or transformers directory with "
    f"config.json, or a file of `taxastream models export`. See {DOCS_PAGE}."
)


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    labels_path: Path | None = None
    preprocessing_path: Path | None = None
    output_kind: OutputKind | None = None
    architecture: str | None = None
    taxonomy_path: Path | None = None
    image_kind: ImageKind | None = None
    """By default that of `calibration_examples`, or else frames, which are screened for people."""
    calibration_examples: Sequence[Example] = ()


def import_model(workspace: Workspace, source: str, options: ImportOptions, model_name: str) -> ModelVersion:
    """Register the model at the path or hub name `source`, as one version or not at all."""
    overrides = _read_overrides(options)
    with _locate_source(source) as path, _create_staging_workspace(workspace) as staging_workspace:
        if path and path.name == MANIFEST_FILE_NAME:
            return _import_export(workspace, staging_workspace, path.parent, source, options, model_name)
        foreign_model = _read_foreign_model(path, source, overrides)
        # A calibration that fails must not leave the uncalibrated version current.
        target_workspace = staging_workspace if options.calibration_examples else workspace
        model = _register_foreign_model(target_workspace, foreign_model, options, model_name)
        if options.calibration_examples:
            model = _calibrate_staged_model(workspace, model, options, model_name)
    if options.taxonomy_path and has_taxon_attributes(options.taxonomy_path):
        import_taxa(workspace, options.taxonomy_path)
    return model


def _read_overrides(options: ImportOptions) -> SourceOverrides:
    preprocessing_path = options.preprocessing_path
    return SourceOverrides(
        labels=read_label_file(options.labels_path) if options.labels_path else None,
        input_spec=read_toml(preprocessing_path, InputSpec, DOCS_PAGE) if preprocessing_path else None,
        output_kind=options.output_kind,
        architecture=options.architecture,
    )


@contextmanager
def _create_staging_workspace(workspace: Workspace) -> Generator[Workspace]:
    """Yield a temporary local workspace, from which a version can be renamed into `workspace`."""
    runs_directory = workspace.root / "runs"
    runs_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".import-", dir=runs_directory) as directory_name:
        yield Workspace(Path(directory_name), Settings())


@contextmanager
def _locate_source(source: str) -> Generator[Path | None]:
    """Yield the local file that determines the format, extracted if necessary. For a hub name, yield None."""
    path = Path(source).expanduser()
    if not path.exists():
        # A mistyped path is not sent to the hub as a name.
        is_in_directory = "/" in source and path.parent.is_dir()
        if is_in_directory or source.lower().endswith(_FILE_SUFFIXES) or source.startswith((".", "/", "~")):
            raise UserError(f"{source} does not exist. Check the path. For a hub name, write hf-hub:NAME.")
        yield None
        return
    with ExitStack() as exit_stack:
        if path.is_file() and _is_archive(path):
            path = exit_stack.enter_context(ArchiveExtractor(path).extract_temporarily(path))
        yield _find_descriptor(path, source) if path.is_dir() else path


def _is_archive(path: Path) -> bool:
    # A torch checkpoint is a zip too.
    if path.name.lower().endswith(_CHECKPOINT_SUFFIXES):
        return is_exported_file(path)
    return path.suffix.lower() in _ARCHIVE_SUFFIXES or zipfile.is_zipfile(path)


def _find_descriptor(directory: Path, source: str) -> Path:
    """Return the manifest or configuration in `directory`, or in its only subdirectory that has one."""
    for pattern_prefix in ("", "*/"):
        descriptors_by_directory: dict[Path, Path] = {}
        for file_name in _DESCRIPTOR_FILE_NAMES:
            for path in sorted(directory.glob(pattern_prefix + file_name)):
                if path.parent == directory or not is_system_name(path.parent.name):
                    descriptors_by_directory.setdefault(path.parent, path)
        if len(descriptors_by_directory) > 1:
            names = ", ".join(path.name for path in descriptors_by_directory)
            raise UserError(f"{source} holds several models: {names}. Pass the directory of one of them.")
        if descriptors_by_directory:
            return next(iter(descriptors_by_directory.values()))
    raise UserError(f"{source} has no {', '.join(_DESCRIPTOR_FILE_NAMES)}. {_SOURCES_TEXT}")


def _read_foreign_model(path: Path | None, source: str, overrides: SourceOverrides) -> ForeignModel:
    """Each reader is imported only when it is needed, since some load torch or transformers."""
    if path is None:
        from taxastream.exchange.hub import read_hub_model

        return read_hub_model(source, overrides)
    if path.name == "manifest.toml":
        from taxastream.exchange.sparrow_bundle import read_sparrow_bundle

        return read_sparrow_bundle(path.parent, source, overrides)
    if path.name == "config.json":
        from taxastream.exchange.hub import read_hub_directory

        source_path = Path(source).expanduser().resolve()
        name = source_path.parent.name if source_path.name == path.name else source_path.name
        return replace(read_hub_directory(path.parent, source, overrides), name=name)
    if path.suffix.lower() == ".onnx":
        from taxastream.exchange.onnx_file import read_onnx_file

        return read_onnx_file(path, overrides)
    if path.name.lower().endswith(_CHECKPOINT_SUFFIXES):
        from taxastream.exchange.timm_checkpoint import read_timm_checkpoint

        return read_timm_checkpoint(path, overrides)
    raise UserError(f"{source} has no known model format. {_SOURCES_TEXT}")


def _register_foreign_model(
    workspace: Workspace, foreign_model: ForeignModel, options: ImportOptions, model_name: str
) -> ModelVersion:
    input_spec = foreign_model.input_spec
    label_set = parse_labels(foreign_model.labels)
    taxonomy = Taxonomy(label_set.lineages)
    if options.taxonomy_path:
        given_taxonomy = read_taxonomy_for_labels(options.taxonomy_path, label_set.names)
        taxonomy = replace(given_taxonomy, lineages={**label_set.lineages, **given_taxonomy.lineages})
    description = ModelDescription(
        labels=label_set.names,
        transform=input_spec.create_transform(foreign_model.name, foreign_model.runtime),
        source=foreign_model.name,
        kind=_select_image_kind(options),
        taxonomy=taxonomy,
        license=foreign_model.license,
    )
    logger.info(f"Preprocessing of {foreign_model.name}: {input_spec.format_keys()}.")
    weights = foreign_model.weights
    if isinstance(weights, TimmWeights):
        mean, std = input_spec.get_mean_and_std()
        return register_timm_model(
            workspace, model_name, weights.architecture, weights.state_dict, description, mean=mean, std=std
        )

    from taxastream.exchange.onnx_graphs import add_embedding_output, remove_metadata

    logger.info(f"Outputs of {foreign_model.name}: {weights.output_kind}.")
    graph_description = input_spec.create_graph_description(
        output_kind=weights.output_kind,
        output_name=weights.output_name,
        embedding_name=add_embedding_output(weights.graph, weights.output_name),
    )
    remove_metadata(weights.graph)
    graph_content = weights.graph.SerializeToString()
    return register_onnx_model(workspace, model_name, graph_content, graph_description, description)


def _select_image_kind(options: ImportOptions) -> ImageKind:
    if options.image_kind or not options.calibration_examples:
        return options.image_kind or "frame"
    from taxastream.training.pixel_cache import choose_preprocessing

    return choose_preprocessing(options.calibration_examples).kind


def _calibrate_staged_model(
    workspace: Workspace, staged_model: ModelVersion, options: ImportOptions, model_name: str
) -> ModelVersion:
    from taxastream.training.recalibration import calibrate_model

    return calibrate_model(workspace, staged_model, options.calibration_examples, model_name=model_name)


def _import_export(
    workspace: Workspace,
    staging_workspace: Workspace,
    directory: Path,
    source: str,
    options: ImportOptions,
    model_name: str,
) -> ModelVersion:
    """Register our own export under its own version, so that its predictions compare across workspaces."""
    if replace(options, calibration_examples=()) != ImportOptions():
        raise UserError(
            f"{source} is a taxastream model, whose labels, taxonomy and preprocessing are fixed. Pass only "
            "--model and --calibrate. To change its taxa, use `taxastream taxa`."
        )
    staged_model = copy_exported_model(
        directory, staging_workspace.root / model_name, source_path=Path(source)
    )
    if options.calibration_examples:
        return _calibrate_staged_model(workspace, staged_model, options, model_name)
    registry = ModelRegistry(workspace)
    for model in registry.list_models():
        if model.version != staged_model.version:
            continue
        if model.model_name != model_name or model.manifest.created_at != staged_model.manifest.created_at:
            raise UserError(
                f"{workspace.root} already has a version {model.version}, of the model {model.model_name!r}. "
                f"Use that one with --model {model.model_name}, or import {source} into another workspace."
            )
        logger.info(f"Version {model.version} is already imported.")
        return model
    _check_model_runs(workspace, staged_model, source)
    return registry.register_model(staged_model, model_name)


def _check_model_runs(workspace: Workspace, model: ModelVersion, source: str) -> None:
    """Classify one blank image, so that a model that this installation cannot serve never becomes current."""
    side_px = model.manifest.largest_member_px
    image = Image.new("RGB", (side_px, side_px))
    try:
        Cascade(model, workspace).predict_exhaustively([DecodedImage(image, image.size)])
    except (RuntimeError, ValueError, LookupError, OnnxMemberError) as error:
        raise UserError(
            f"The model in {source} does not run here: {get_last_line(error)[:300]} "
            "Upgrade taxastream and timm to the releases that exported it."
        ) from error
