"""The commands that examine a model: `evaluate` and `explain`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream_services.cli.options import (
    DataArgument,
    ModelNameOption,
    OutputFormat,
    VersionOption,
    WorkspaceOption,
    open_workspace,
)
from taxastream_services.cli.output import print_rows

if TYPE_CHECKING:
    from taxastream.evaluation.summary import JsonObject

_SCORE_COLUMNS = ("name", "precision", "accuracy", "macro_f1", "log_loss")


def evaluate_model(
    context: typer.Context,
    data: DataArgument,
    should_print_json: Annotated[
        bool, typer.Option("--json", description="Print every score as one JSON object.")
    ] = False,
    report_path: Annotated[
        Path | None,
        typer.Option(
            "--report",
            metavar="FILE",
            description="The HTML report to write. Default: under reports/ in the workspace.",
        ),
    ] = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    version: VersionOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Score a model, as it is served, on labelled images, and write an HTML report."""
    from taxastream.evaluation.results import evaluate_examples
    from taxastream.evaluation.summary import summarize_evaluation
    from taxastream.inference.cascade import Cascade
    from taxastream.models.registry import ModelRegistry
    from taxastream.storage.repositories.taxon_changes import read_taxon_names
    from taxastream.training.inputs import read_examples

    workspace = open_workspace(context, workspace_path)
    examples = read_examples(data)
    model = ModelRegistry(workspace).fetch_selected_model(model_name, version)
    rename_label = read_taxon_names(workspace).get_current_name
    evaluation = evaluate_examples(Cascade(model, workspace), examples, rename_label)
    summary = summarize_evaluation(evaluation)

    # Imported last, so that invalid arguments are reported without waiting for torch.
    from taxastream.evaluation.report import write_report

    report_path = report_path or workspace.root / "reports" / f"{model.version}-{data.resolve().stem}.html"
    write_report(report_path, evaluation, summary)
    logger.info(f"Wrote the report {report_path}")
    if should_print_json:
        print(json.dumps({**summary, "report": str(report_path)}, indent=1, allow_nan=False))
    else:
        _print_score_table(summary)


def explain_image(
    context: typer.Context,
    image: Annotated[Path, typer.Argument(description="An image file.")],
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", description="The PNG to write. Default: under reports/ in the workspace."
        ),
    ] = None,
    model_name: ModelNameOption = DEFAULT_MODEL_NAME,
    version: VersionOption = None,
    workspace_path: WorkspaceOption = None,
) -> None:
    """Draw each transformer member's attention map for an image, and print the PNG's path."""
    from taxastream.models.registry import ModelRegistry

    workspace = open_workspace(context, workspace_path)
    model = ModelRegistry(workspace).fetch_selected_model(model_name, version)

    # Imported last, so that invalid arguments are reported without waiting for torch.
    from taxastream.evaluation.attention import write_attention_png

    output_path = output_path or workspace.root / "reports" / f"attention-{image.stem}.png"
    write_attention_png(model, image, output_path)
    print(output_path)


def _print_score_table(summary: JsonObject) -> None:
    """Print one row per member, and one for the ensemble as it is served."""
    import pyarrow as pa

    ensemble_scores = {**summary, "name": f"ensemble ({summary['mean']} mean)", "precision": None}
    # A single member is the model.
    score_rows = [*summary["members"], ensemble_scores] if len(summary["members"]) > 1 else summary["members"]
    rows = [
        {column: scores[column] for column in _SCORE_COLUMNS} | {"images": summary["images"]}
        for scores in score_rows
    ]
    print_rows(pa.Table.from_pylist(rows), OutputFormat.TABLE)
