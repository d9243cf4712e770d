"""The documented commands and Python calls of 0.1.0, run on the workspace that it wrote.

This module uses only public names, so the release and every later version run the same code.
"""

import csv
import io
import json
import shlex
from contextlib import chdir
from datetime import UTC, datetime
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from taxastream.exports import export_camtrap_dp, export_dwca
from taxastream.survey import Selection, Survey
from taxastream_services.cli.main import app

WORKSPACE = "taxastream-data"
TABLES = [
    *("predictions", "rejects", "detections", "samples", "labels", "audits", "deployments", "taxa"),
    *("alerts", "backfill", "decisions", "current_labels", "open_rejects"),
    *("past_predictions", "past_detections", "past_samples", "past_deployments", "past_taxa"),
]
QUERIES = [
    *(f'sql "FROM {table} ORDER BY ALL"' for table in TABLES),
    'sql "SELECT * REPLACE (md5(bytes) AS bytes) FROM images ORDER BY image_id"',
    'sql "SELECT deployment, model_version, count(*) FROM predictions GROUP BY ALL ORDER BY ALL" '
    "--as-of {as_of}",
    "status",
    "models list",
    "deployments list",
    "deployments copies",
    "samples list",
    "taxa list",
    "alerts list",
    "audit waiting",
    "audit needed --deployment lake --by all",
    "counts --by all",
    "counts --by week --rank order --sparse",
    "counts --by sample --deployment pier --measure cells",
    "counts --by all --per location --since 2024-05-02 --until 2024-05-04 --event-gap-min 5",
    "counts --by all --sparse --as-of {as_of}",
    "diversity --by all --rank genus",
    "dissimilarity --by week --deployment lake",
    "activity --deployment ridge",
    "sizes",
    "detection-history daphnia --deployment ridge --occasion-days 3",
]
EXPORTS = {
    "export dwca out-dwca": "out-dwca",
    "export camtrap-dp out-camtrap": "out-camtrap",
    "export ecotaxa out-ecotaxa --deployment pier --deployment bay": "out-ecotaxa",
    "export megadetector out-megadetector/timelapse.json": "out-megadetector",
}
# Run in this order on one copy. Those that print no rows are checked by the queries that follow them.
UPDATES = [
    "deployments set lake depth_m=2",
    "deployments import inputs/later-sheet.csv",
    "deployments outage ridge 2024-05-08 2024-05-08",
    "deployments fix-clock ridge --shown '2024-05-01 12:00' --true '2024-05-01 13:00'",
    "deployments rename bay harbour",
    "samples set D20240501T100000_IFCB001 volume_ml=3",
    "samples exclude D20240502T100000_IFCB001 --reason test",
    "labels import inputs/later-labels.csv --by reviewer-2",
    "taxa import inputs/later-taxa.csv",
    "retry",
    "maintain",
    "counts --by all --sparse --measure biovolume",
    'sql "SELECT * EXCLUDE (stored_at) FROM predictions ORDER BY ALL"',
    "classify inputs/later --deployment lake",
    "classify inputs/bins --deployment pier",
    "load inputs/later-sheet.csv --cards inputs/cards",
    'sql "SELECT image_id, deployment, captured_at, sample_id, model_version FROM predictions ORDER BY ALL"',
    "audit draw --images 5 --seed 1 --deployment harbour",
    "alerts accept lake",
    "models rollback",
    "models promote {challenger}",
    "models list",
]
_COMMANDS_WITH_ROWS = (
    *("sql", "status", "counts", "diversity", "dissimilarity", "activity", "sizes", "detection-history"),
    *("models list", "deployments list", "deployments copies", "samples list", "taxa list", "alerts list"),
    *("audit waiting", "audit needed"),
)


def run_command(root, command, variables):
    """Return the rows that `command` prints, or None for a command that prints a message."""
    prints_rows = command.startswith(_COMMANDS_WITH_ROWS)
    arguments = ["--workspace", WORKSPACE, *shlex.split(command.format(**variables))]
    if prints_rows:
        arguments += ["--format", "json"]
    with chdir(root):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if prints_rows else None


def run_export(root, command):
    """Return the content of each table and JSON file that `command` writes, and the names of the others."""
    output_directory = root / EXPORTS[command]
    if "megadetector" in command:
        output_directory.mkdir()
    run_command(root, command, {})
    contents = {}
    for file in sorted(filter(Path.is_file, output_directory.rglob("[!.]*"))):
        name = file.relative_to(output_directory).as_posix()
        if file.suffix in (".csv", ".tsv"):
            delimiter = "," if file.suffix == ".csv" else "\t"
            contents[name] = list(csv.DictReader(io.StringIO(file.read_text()), delimiter=delimiter))
        elif file.name == "timelapse.json":
            contents[name] = json.loads(file.read_text())["images"]
        else:
            contents[name] = []
    return contents


def run_python_calls(root, variables):
    workspace = str(root / WORKSPACE)
    survey = Survey(workspace)
    lake = Selection(by="all", deployments=["lake"])
    as_of = datetime.fromisoformat(variables["as_of"]).astimezone(UTC)
    tables = {
        "counts": survey.counts(Selection(by="month", rank="order")),
        "diversity": survey.diversity(Selection(by="month", rank="genus")),
        "dissimilarity": survey.dissimilarity(Selection(by="week", deployments=["lake"]), all_pairs=True),
        "activity": survey.activity(Selection(deployments=["ridge"])),
        "sizes": survey.sizes(lake),
        "detection_history": survey.detection_history("cyclops", Selection(deployments=["ridge"]), 5),
        "audits_needed": survey.audits_needed(0.5, lake),
        "sql": survey.sql("SELECT label, count(*) FROM predictions GROUP BY 1 ORDER BY 1", as_of),
    }
    results = {name: json.loads(json.dumps(table.to_pylist(), default=str)) for name, table in tables.items()}
    plans = {
        "export_dwca": export_dwca(
            workspace, root / "lake.zip", Selection(deployments=["lake"], rank="genus")
        ),
        "export_camtrap_dp": export_camtrap_dp(workspace, root / "cameras.zip"),
    }
    for name, plan in plans.items():
        results[name] = [
            {
                "published": plan.published,
                "left_out": sorted(plan.left_out),
                "withheld_frames": plan.withheld_frames,
                "blurred": plan.blurred,
            }
        ]
    return results


def list_options(command=None, prefix=""):
    """Return the options of every command, also of those that need Ray, a broker or a browser to run."""
    command = command or get_command(app)
    options = {prefix: sorted(name for parameter in command.params for name in parameter.opts if "-" in name)}
    for name, subcommand in getattr(command, "commands", {}).items():
        options |= list_options(subcommand, f"{prefix} {name}".strip())
    return options
