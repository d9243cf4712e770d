"""Writes `0.1.0.tar.xz` and `0.1.0.json.xz`, from simulated images.

It runs only in a checkout of commit 8d2477d, into which this directory has been copied as
`tests/released`, and so it uses that commit's internal names:

    python -m tests.released.write_fixture OUTPUT_DIRECTORY

Paths are stored relative to the archive's root, so the fixture holds none of the machine that wrote it.
"""

import json
import lzma
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import chdir, closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from kafka import KafkaConsumer
from safetensors.torch import load_file, save_file
from taxastream.alerts.check import check_alerts
from taxastream.ensemble.registry import Registry
from taxastream.instruments import simulated
from taxastream.instruments.bundles import Sorter
from taxastream.instruments.capture import Box, Capture, PersonLabel, Sample
from taxastream.instruments.journal import open_journal
from taxastream.pipeline.pump import Tally, pump
from taxastream.pipeline.watch import Watcher
from taxastream.retraining.run import retrain
from taxastream.tables.ledger import Ledger
from taxastream.training.run import train
from taxastream.workspace import Workspace
from tests.instruments import write_detections, write_ecotaxa
from tests.released import calls

from infra.local_kafka import free_port, local_kafka
from taxastream.pipeline.classifier import Classifier
from taxastream.pipeline.local import classify_records
from taxastream.retraining import backfill
from taxastream.survey import Survey
from taxastream.training.inputs import read_inputs
from taxastream.training.recipe import Member, Recipe, Stage
from taxastream_services.kafka.sender import Sender
from taxastream_services.kafka.source import KafkaSource
from taxastream_services.kafka.topic import Topic
from tests.support import encoded, exif, fit_here

ALERTS_CHECKED_AT = datetime(2024, 4, 15, tzinfo=UTC)
INPUT_FILES = {
    "taxastream-data/taxastream.toml": "watch_settle_s = 0.05\n"
    '[alerts]\nwatch = ["cyclops"]\nfresh_h = 200\n',
    "taxastream-data/dataset.toml": 'title = "Simulated"\ndescription = "Simulated images"\n'
    'license = "CC0-1.0"\nsampling_design = "targeted"\ncapture_method = "activityDetection"\n'
    '[contact]\norganization = "taxastream"\n',
    "inputs/taxonomy.csv": simulated.TAXONOMY_CSV,
    "inputs/sheet.csv": "deployment,latitude,longitude,utc_offset,start,end,"
    "ml_per_frame,frames_per_s,pixel_um\n"
    "lake,47.3,8.7,+01:00,2024-04-01,2024-04-20,0.5,0.001,10\n"
    "pier,44.5,-20.5,-01:00,,,,,0.3\n"
    "bay,44.6,-20.4,-01:00,,,,,\n"
    "rigde,46.8,9.8,+01:00,2024-05-01,2024-05-10,,,\n",
    "inputs/later-sheet.csv": "deployment,latitude,longitude,utc_offset,start,end\n"
    "valley,46.7,9.7,+01:00,2024-05-01,2024-05-10\n",
    "inputs/taxa.csv": "label,cells_per_image,scientific_name,scientific_name_id\n"
    "asterionella,7,Asterionella formosa,urn:lsid:marinespecies.org:taxname:148954\n",
    "inputs/taxa-corrected.csv": "label,cells_per_image\nasterionella,8\nfragilaria,20\n",
    "inputs/later-taxa.csv": "label,biovolume_um3\nasterionella,3200\ndaphnia,1000000\n",
}


def write_inputs():
    """Return the true label of each image of the lake, by its relative path."""
    for name, content in INPUT_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    random = np.random.default_rng(0)

    def draw_next(index):
        return simulated.draw(simulated.LABELS[index % len(simulated.LABELS)], random)

    simulated.write_class_folders(Path("inputs/train"), per_class=30)
    simulated.write_season(Path("inputs/later"), days=3, per_day=5, seed=7)
    Path("inputs/bins").mkdir()
    for day in (1, 2):
        write_bin(Path(f"inputs/bins/D2024050{day}T100000_IFCB001"), [draw_next(index) for index in range(5)])
    volume = {
        "sample_tot_vol": 2,
        "acq_sub_part": 4,
        "acq_id": "d1",
        "process_pixel": 10.6,
        "object_area": 900,
    }
    write_ecotaxa(Path("inputs/scan"), [{}] * 5, **volume)
    for index in range(5):
        draw_next(index).save(f"inputs/scan/o{index}.jpg")
    for card, frame_count in (("ridge", 8), ("valley", 2)):
        Path(f"inputs/cards/{card}").mkdir(parents=True)
        for index in range(frame_count):
            frame = simulated.draw(("daphnia", "cyclops")[index % 2], random).resize((128, 96))
            tags = exif(f"2024:05:0{1 + index} {3 * index:02}:10:00")
            frame.save(f"inputs/cards/{card}/IMG{index}.JPG", exif=tags)
    boxes = {"IMG0.JPG": [(1, 0.9)], "IMG1.JPG": [(1, 0.9), (1, 0.8)], "IMG2.JPG": [(2, 0.9)], "IMG3.JPG": []}
    write_detections(Path("inputs/detections.json"), boxes)
    write_detections(Path("inputs/detections-again.json"), {"IMG0.JPG": [(1, 0.95), (1, 0.6)]})
    Path("inputs/truncated.jpg").write_bytes(encoded(draw_next(0))[:700])
    truth = simulated.write_season(Path("inputs/watched"), days=14, per_day=5)
    for file in truth:
        os.utime(file, (1_700_000_000, 1_700_000_000))
    return {str(file): label for file, label in truth.items()}


def write_bin(path, images):
    lines, pixels = [], b""
    for number, image in enumerate(images, 1):
        share = number / len(images)
        geometry = [5, 5, image.width, image.height, len(pixels)]
        lines.append([number, 1200 * share, *[0] * 11, *geometry, 0, 0, 0, 0, 1200 * share, 240 * share])
        pixels += image.convert("L").tobytes()
    path.with_suffix(".adc").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    path.with_suffix(".hdr").write_text("syringeSize: 5\nrunTime: 1200\ninhibitTime: 240\n")
    path.with_suffix(".roi").write_bytes(pixels)


def fit_and_round(jobs, directory, deadline):
    """Round the weights to 8 significant bits, which halves the archive."""
    members = fit_here(jobs, directory, deadline)
    for member in members:
        weights = load_file(member.weights)
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                weights[name] = tensor.bfloat16().float()
        save_file(weights, member.weights)
    return members


def make_relative(record):
    return replace(record, source=record.source.removeprefix(f"{Path.cwd()}/"))


def classify(workspace, path, deployment):
    sorter = Sorter()
    records = sorter.records(sorter.find([Path(path)]), deployment)
    classify_records(workspace, map(make_relative, records), "default")


def store_watched_files(workspace):
    ledger, directories = Ledger(workspace.tables), [Path("inputs/watched")]
    with open_journal(workspace.cache, directories, "lake", ledger.id) as journal:
        batches = Watcher(directories, "lake", workspace.settings, journal, threading.Event()).batches()
        batch = next(batch for batch in batches if batch.records)
        batch = replace(batch, records=list(map(make_relative, batch.records)))
        pump([batch], Classifier(workspace, "default"), ledger, Tally())
    [journal_file] = workspace.cache.glob("watched/*.sqlite")
    with closing(sqlite3.connect(journal_file, autocommit=True)) as database:
        prefix_length = len(os.fsencode(Path.cwd())) + 1
        database.execute("UPDATE files SET path = substr(path, ?)", [prefix_length + 1])
        database.execute("VACUUM")
    journal_file.rename("watch-journal.sqlite")


def store_kafka_messages(workspace, broker_directory):
    """Store a first set of messages, and record it together with a second set that stays unread."""
    random = np.random.default_rng(3)

    def make_records(sample_id, day):
        started_at = datetime(2024, 5, day, 9, tzinfo=UTC)
        records = [Sample("pier", sample_id, 2, started_at, source=sample_id, volume_ml=5.0)]
        for number, label in enumerate(("daphnia", "asterionella")):
            data = encoded(simulated.draw(label, random))
            records.append(
                Capture(
                    "pier",
                    f"{sample_id}/{number}.jpg",
                    data,
                    started_at,
                    sample_id,
                    object_number=str(number),
                )
            )
        frame = encoded(simulated.draw("cyclops", random))
        box, label = Box("animal", 0.9, 0, 0, 1, 1), PersonLabel("cyclops", "reviewer-1", started_at)
        return [
            *records,
            Capture("ridge", f"{sample_id}.jpg", frame, started_at, boxes=(box,), labels=(label,)),
        ]

    with local_kafka(broker_directory, free_port()) as (address, _):
        topic, ledger = Topic.at(address, workspace.settings.kafka), Ledger(workspace.tables)
        classifier, tally, stop = Classifier(workspace, "default"), Tally(), threading.Event()

        def read_batches():
            for batch in KafkaSource(topic, ledger, workspace.settings.serving).batches(stop):
                yield batch
                if tally.classified == 3:
                    stop.set()

        with closing(Sender(topic)) as sender:
            sender.send(make_records("cast-1", 3))
            pump(read_batches(), classifier, ledger, tally)
            sender.send(make_records("cast-2", 4))
        consumer = KafkaConsumer(topic.name, bootstrap_servers=address, auto_offset_reset="earliest")
        messages = [next(consumer) for _ in range(8)]
        consumer.close()
        markers = [f"kafka:{topic.ensure()}:{partition}" for partition in range(4)]
    recorded = [
        {"key": message.key.hex(), "meta": message.headers[0][1].decode(), "value": message.value.hex()}
        for message in messages
    ]
    Path("kafka-messages.json").write_text(json.dumps(recorded))
    return {marker: ledger.next_offset(marker) for marker in markers}


def import_labels(name, labels):
    Path(name).write_text("image_id,label\n" + "".join(f"{key},{label}\n" for key, label in labels.items()))
    return f"labels import {name} --by reviewer-1"


def write_workspace(broker_directory):
    """Return the values that the recorded commands and the test refer to."""

    def run(command):
        return calls.run_command(Path.cwd(), command, {})

    def get_image_id(source):
        return Survey(workspace).sql(f"SELECT image_id FROM predictions WHERE source LIKE '%{source}'")[0][0]

    truth = write_inputs()
    workspace = Workspace.open(Path(calls.WORKSPACE))
    members = [
        Member(model="test_efficientnet.r160_in1k", size_px=48, pretrained=False, learning_rate=6e-3),
        Member(model="test_vit.r160_in1k", size_px=48, blocks=1, pretrained=False, learning_rate=2e-3),
    ]
    inputs = read_inputs([Path("inputs/train")], Path("inputs/taxonomy.csv"))
    train(
        workspace, "default", inputs, Recipe(stages=[Stage(epochs=40)], members=members), None, fit_and_round
    )

    run("deployments import inputs/sheet.csv")
    store_watched_files(workspace)
    classify(workspace, "inputs/bins", "pier")
    classify(workspace, "inputs/scan", "bay")
    classify(workspace, "inputs/truncated.jpg", "lake")
    for path in ("inputs/cards/ridge", "inputs/detections.json", "inputs/detections-again.json"):
        classify(workspace, path, "rigde")
    run("taxa import inputs/taxa.csv")
    time.sleep(1)
    as_of = datetime.now(UTC).isoformat()
    time.sleep(1)

    run("deployments rename rigde ridge")
    run("deployments fix-clock ridge --shown '2024-05-01 12:00' --true '2024-05-01 12:30'")
    run("samples set D20240502T100000_IFCB001 volume_ml=2")
    run("taxa import inputs/taxa-corrected.csv")
    offsets = store_kafka_messages(workspace, broker_directory)
    run("audit draw --images 24 --seed 0 --deployment lake --by all")
    answers = {row["image_id"]: truth[row["source"]] for row in run("audit waiting")[:20]}
    run(import_labels("inputs/audit.csv", answers))
    run(import_labels("inputs/labels.csv", {get_image_id("IMG4.JPG"): "cyclops", get_image_id("o0"): "dirt"}))
    run(import_labels("inputs/relabelled.csv", {get_image_id("IMG4.JPG"): "daphnia"}))
    import_labels("inputs/later-labels.csv", {get_image_id("IMG5.JPG"): "daphnia"})

    def train_challenger(inputs, recipe):
        return train(workspace, "default", inputs, recipe, None, fit_and_round)

    challenger = retrain(workspace, "default", "by hand", train_challenger)["challenger"]
    run(f"models promote {challenger}")
    classifier, model = Classifier(workspace, "default"), Registry(workspace).current("default")
    backfill.backfill(
        workspace, model, lambda chunks: (backfill.classify_again(classifier, c) for c in chunks)
    )
    check_alerts(workspace, ALERTS_CHECKED_AT)

    # A manifest names the training data, and a table's first commit its location.
    for file in workspace.root.rglob("*.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd().as_uri()}/", "").replace(f"{Path.cwd()}/", ""))
    for directory in ("cache", "runs"):
        shutil.rmtree(workspace.root / directory)
    return {
        "as_of": as_of,
        "challenger": challenger,
        "offsets": offsets,
        "alerts_checked_at": ALERTS_CHECKED_AT.isoformat(),
    }


def record_outputs(root, variables):
    return {
        "variables": variables,
        "options": calls.list_options(),
        "queries": {command: calls.run_command(root, command, variables) for command in calls.QUERIES},
        "exports": {command: calls.run_export(root, command) for command in calls.EXPORTS},
        "python": calls.run_python_calls(root, variables),
        "updates": [calls.run_command(root, command, variables) for command in calls.UPDATES],
    }


def main(output_directory):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "fixture"
        root.mkdir()
        with chdir(root):
            variables = write_workspace(Path(scratch) / "kafka")
        with tarfile.open(output_directory / "0.1.0.tar.xz", "w:xz") as archive:
            archive.add(root, ".")
        recorded = json.dumps(record_outputs(root, variables), indent=1)
        (output_directory / "0.1.0.json.xz").write_bytes(lzma.compress(recorded.encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
