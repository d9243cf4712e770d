"""One exposure counts once, and equal pixels alone do not prove one exposure."""

import shlex
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from PIL import Image, ImageDraw

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Box, DetectionUpdate, ImageRecord, PersonLabel, SampleRecord
from taxastream.pipeline import duplicate_candidates
from taxastream.pipeline.deployment_rename import rename_deployment
from taxastream.pipeline.identification import identify_record
from taxastream.pipeline.stored_duplicates import find_stored_duplicates, merge_duplicates
from taxastream.review.label_import import import_labels
from tests.support.commands import invoke_command
from tests.support.pipeline import (
    RacedWriter,
    build_hyperfire_maker_note,
    classify_as_fox,
    encode_frame_with_maker_note,
    send_batches,
)
from tests.support.tables import open_writer, read_column

PERSON_BOX = Box("person", 0.9, 0, 0, 0.5, 0.5)
SPC_NAME_TEMPLATE = "SPCP2-{}-001001-000-100-200-48-48.png"
IFCB_BIN = "D20240502T100000_IFCB900"


@pytest.fixture
def writer(tmp_path):
    return open_writer(tmp_path)


def create_frame(seed, hour, source=None, **record_fields):
    """Return a camera's frame of noise. With `hour` None, it has no EXIF time."""
    exif = create_exif(None if hour is None else f"2024:05:01 {hour:02}:00:00")
    data = encode_image(create_noise_image(seed), exif=exif)
    return ImageRecord("ridge", source or f"/card/IMG{seed}.JPG", data, **record_fields)


def create_black_frame(hour, source):
    """Return a night frame that shows only the camera's info strip."""
    image = Image.new("RGB", (160, 120))
    ImageDraw.Draw(image).text((2, 108), "TRAILCAM", "white")
    return ImageRecord("ridge", source, encode_image(image, exif=create_exif(f"2024:05:01 {hour:02}:00:00")))


def create_crop(seed, source, size=(48, 48), **record_fields):
    return ImageRecord("ridge", source, encode_image(create_noise_image(seed, size), "PNG"), **record_fields)


def create_ecotaxa_object(seed, object_id, size=(48, 48), **record_fields):
    table_fields = {"instrument": "ecotaxa", "object_number": object_id, "sample_id": "net"}
    return create_crop(seed, object_id, size, **table_fields, **record_fields)


def compute_image_id(record):
    return identify_record(record).image_id


def create_duplicate_pairs():
    """Return, by cause, two records of one exposure. No two pairs share content."""
    flowcam_fields = {"instrument": "flowcam", "object_number": "7", "sample_id": "run"}
    particle = create_crop(7, "run_7", time=datetime(2024, 5, 1, 9, 0, 0, 250), **flowcam_fields)
    media_frame = create_frame(8, 10)
    table_frame = create_frame(9, 11)
    return {
        "rewritten time": (create_frame(1, 10), create_frame(1, 22, "/renamed/ridge__1.JPG")),
        "stripped time": (create_frame(2, 10), create_frame(2, None, "/stripped/a.jpg")),
        "renamed crop": (create_crop(3, SPC_NAME_TEMPLATE.format(1714630200)), create_crop(3, "copepod.png")),
        "loose file": (create_ecotaxa_object(4, "o4", (6, 6)), create_crop(4, "/scan/alone.png", (6, 6))),
        "exported from a bin": (
            create_crop(5, f"{IFCB_BIN}_00003", sample_id=IFCB_BIN),
            create_crop(55, f"/png/{IFCB_BIN}_00003.png"),
        ),
        "rounded time": (particle, replace(particle, time=datetime(2024, 5, 1, 9))),
        "id in the name": (
            media_frame,
            create_frame(88, None, f"/media/{compute_image_id(media_frame)}.jpg"),
        ),
        "id in the table": (
            table_frame,
            create_ecotaxa_object(99, "o9", original_id=compute_image_id(table_frame).base_id),
        ),
    }


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("arrival", ["one batch", "overlapping batches", "two runs", "two writers"])
def test_exposure_counts_once_and_gets_the_labels_and_boxes_of_its_duplicate(writer, arrival, is_reversed):
    pairs = [pair[::-1] if is_reversed else pair for pair in create_duplicate_pairs().values()]
    first_batch = [first for first, _ in pairs]
    second_batch = [
        replace(second, labels=(PersonLabel("deer"),), boxes=(PERSON_BOX,)) for _, second in pairs
    ]

    if arrival == "one batch":
        send_batches(writer, first_batch + second_batch)
    elif arrival == "overlapping batches":
        send_batches(writer, first_batch, second_batch, is_overlapping=True)
    elif arrival == "two runs":
        send_batches(writer, first_batch)
        send_batches(writer, second_batch)
    else:
        raced_writer = RacedWriter(writer.repositories.location, lambda: send_batches(writer, first_batch))
        send_batches(raced_writer, second_batch)

    image_ids = read_column(writer, "image_id")
    assert len(image_ids) == len(pairs)
    if arrival != "one batch":
        assert image_ids == sorted(compute_image_id(record) for record in first_batch)
    assert set(image_ids) <= set(read_column(writer, "image_id", "labels"))
    person_screenings = writer.repositories.screenings.read_rows("result = 'person'")
    assert set(image_ids) <= set(person_screenings["image_id"].to_pylist())
    assert None not in read_column(writer, "boxes_id")
    assert send_batches(writer, first_batch + second_batch).already_stored_count == 2 * len(pairs)


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_equal_pixels_alone_do_not_prove_one_exposure(writer, is_one_batch):
    pairs = [
        (create_black_frame(1, "/a/IMG1.JPG"), create_black_frame(2, "/b/IMG1.JPG")),
        (create_crop(1, SPC_NAME_TEMPLATE.format(1714630200), (8, 8)), create_crop(1, "speck.png", (8, 8))),
        [create_crop(2, SPC_NAME_TEMPLATE.format(1714630300 + second)) for second in (0, 1)],
        (create_ecotaxa_object(3, "o1"), create_ecotaxa_object(3, "o2")),
        [create_crop(4, "a.png", time=datetime(2024, 5, 1, hour, tzinfo=UTC)) for hour in (1, 2)],
        [create_crop(5, "a.png", object_number=number) for number in "12"],
        [create_frame(6, hour, object_number=str(hour)) for hour in (1, 2)],
    ]
    first_batch, second_batch = zip(*pairs, strict=True)

    if is_one_batch:
        send_batches(writer, first_batch + second_batch)
    else:
        send_batches(writer, first_batch, second_batch)

    assert len(read_column(writer, "image_id")) == 2 * len(pairs)


def test_only_one_of_several_equal_objects_adopts_a_loose_file(writer):
    send_batches(writer, [create_crop(1, "a.png")])
    batches = [[create_crop(1, "a.png", object_number=number)] for number in "123"]
    send_batches(writer, *batches, *batches, is_overlapping=True)
    assert len(read_column(writer, "image_id")) == 3


def test_flowcam_messages_with_one_source_and_different_numbers_stay_distinct(writer):
    crops = [
        create_crop(1, "crop.png", (6, 6), instrument="flowcam", object_number=number) for number in "12"
    ]
    send_batches(writer, crops)
    assert len(read_column(writer, "image_id")) == 2


def test_flowcam_list_removes_its_collages_but_not_a_similarly_named_image(writer):
    send_batches(writer, [create_crop(0, "/data/run_000001.TIF"), create_crop(1, "/data/run_notes.jpg")])
    send_batches(writer, [SampleRecord("ridge", "run", instrument="flowcam", source="/data/run.lst")])
    assert read_column(writer, "source") == ["/data/run_notes.jpg"]


def test_rewritten_time_is_adopted_only_by_the_suggested_command(writer, tmp_path, caplog):
    def create_shifted_card(shift_h):
        black_frame = create_black_frame(1 + shift_h, "/card/IMG0.JPG")
        return [black_frame, create_frame(1, 2 + shift_h), create_frame(2, 3 + shift_h)]

    send_batches(writer, create_shifted_card(0))
    assert send_batches(writer, create_shifted_card(12)).already_stored_count == 3
    assert [time.hour for time in read_column(writer, "captured_at")] == [1, 2, 3]

    suggested_arguments = shlex.split(caplog.text[caplog.text.index("deployments fix-clock") :])
    assert suggested_arguments[:3] == ["deployments", "fix-clock", "ridge"]
    invoke_command(tmp_path, *suggested_arguments)
    assert [time.hour for time in read_column(writer, "captured_at")] == [13, 14, 15]

    caplog.clear()
    send_batches(writer, create_shifted_card(12))
    assert "fix-clock" not in caplog.text


def test_static_time_lapse_keeps_each_frame_and_counts_once_when_retimed(writer):
    for shift_h in (0, 12):
        send_batches(
            writer, [create_frame(1, hour + shift_h, f"/card/IMG_{hour:04}.JPG") for hour in range(4)]
        )
        assert len(read_column(writer, "image_id")) == 4


def test_repeated_snapshot_does_not_merge_later_black_frames(writer):
    snapshot_batches = [[create_frame(1, hour, "snapshot.jpg")] for hour in (1, 2)]
    black_batches = [[create_black_frame(hour, "snapshot.jpg")] for hour in (20, 21)]
    send_batches(writer, *snapshot_batches, *black_batches)
    assert len(read_column(writer, "image_id")) == 3


def test_frame_stored_without_a_time_gains_it_and_keeps_its_id(writer):
    send_batches(
        writer, [ImageRecord("ridge", "/card/IMG6.JPG", encode_frame_with_maker_note(b"unreadable"))]
    )
    [untimed_id] = read_column(writer, "image_id")
    maker_notes = {f"/card/IMG{hour}.JPG": build_hyperfire_maker_note(hour) for hour in (5, 6)}
    card = [
        ImageRecord("ridge", path, encode_frame_with_maker_note(note)) for path, note in maker_notes.items()
    ]

    send_batches(writer, card, card)

    earlier_row, later_row = writer.repositories.predictions.read_rows().sort_by("captured_at").to_pylist()
    assert (earlier_row["captured_at"].hour, later_row["captured_at"].hour) == (5, 6)
    assert earlier_row["image_id"] != untimed_id
    assert later_row["image_id"] == untimed_id


@pytest.mark.parametrize("is_hash_preserved", [False, True])
def test_duplicate_of_an_expired_image_is_recognised(writer, is_hash_preserved, monkeypatch):
    pairs = create_duplicate_pairs()
    causes = ["rewritten time", "stripped time", "renamed crop", "loose file"]
    originals, duplicates = zip(*(pairs[cause] for cause in causes), strict=True)
    send_batches(writer, originals)
    images_table = writer.repositories.images.delta
    if is_hash_preserved:
        writer.repositories.aliases.preserve_content_hashes(images_table, "width IS NULL")
        # Without the exhaustive search, only the preserved hashes can find the renamed files.
        monkeypatch.setattr(duplicate_candidates, "MAX_EXHAUSTIVE_ROWS", 0)
    images_table.delete()

    assert send_batches(writer, duplicates).already_stored_count == len(causes)


@pytest.mark.parametrize("failing_repository", ["aliases", "labels", "predictions"])
def test_batch_replayed_after_a_crash_stores_each_exposure_once(writer, tmp_path, failing_repository):
    loose_file = create_crop(1, "alone.png")
    send_batches(writer, [loose_file])
    batch = [
        create_ecotaxa_object(1, "o1", labels=(PersonLabel("Calanus"),)),
        create_ecotaxa_object(1, "o2"),
        create_frame(2, 1),
        create_frame(2, 5),
    ]

    def raise_disk_full(*_):
        raise OSError("disk full")

    getattr(writer.repositories, failing_repository).append_table = raise_disk_full
    with pytest.raises(OSError, match="disk full"):
        send_batches(writer, batch)
    restarted_writer = open_writer(tmp_path)
    send_batches(restarted_writer, batch)

    assert read_column(restarted_writer, "source") == ["/card/IMG2.JPG", "o1", "o2"]
    assert read_column(restarted_writer, "image_id", "labels") == [compute_image_id(loose_file)]


def test_export_that_is_read_back_changes_no_sample(writer):
    original = create_crop(1, f"{IFCB_BIN}_00001", sample_id=IFCB_BIN)
    original_id = compute_image_id(original)
    send_batches(writer, [SampleRecord("ridge", IFCB_BIN, 1, volume_ml=4, instrument="ifcb"), original])

    exported = create_ecotaxa_object(1, original.source, original_id=original_id)
    send_batches(writer, [SampleRecord("ridge", "net", 1, original_id=original_id), exported])
    renamed = create_crop(1, "renamed.png")
    send_batches(writer, [SampleRecord("ridge", IFCB_BIN, 7, original_id=original_id), renamed])

    assert read_column(writer, "expected_images", "samples") == [1]
    assert read_column(writer, "sample_id") == [IFCB_BIN]


def test_reject_is_removed_when_its_input_proves_to_be_a_duplicate(writer):
    def reject_all_inputs(inputs):
        return classify_as_fox(
            [replace(identified, record=identified.record.to_failure("no model")) for identified in inputs]
        )

    send_batches(writer, [create_frame(1, 22)], classify=reject_all_inputs)
    send_batches(writer, [create_frame(1, 10)], [create_frame(1, 22)])
    assert read_column(writer, "reason", "rejects") == []


def test_image_under_two_deployments_in_one_batch_is_marked_as_a_copy(writer):
    frame = create_frame(1, 10)
    send_batches(writer, [frame, replace(frame, deployment="valley"), create_frame(2, 10)])
    assert read_column(writer, "is_copy") == [False, False, True]


def test_labels_and_boxes_reach_an_image_by_the_path_of_its_duplicate(writer, tmp_path):
    send_batches(writer, [create_frame(1, 10)], [create_frame(1, 22, "/renamed/ridge__1.JPG")])
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text(
        "Station,FileName,DateTimeOriginal,Species\nridge,ridge__1.JPG,2024-05-01 22:00:00,deer\n"
    )

    send_batches(writer, [DetectionUpdate("ridge", "ridge__1.JPG", boxes=(PERSON_BOX,))])
    import_labels(Workspace.open(tmp_path), labels_path)

    image_ids = read_column(writer, "image_id")
    assert read_column(writer, "image_id", "labels") == image_ids
    assert set(read_column(writer, "image_id", "screenings")) == set(image_ids)
    assert read_column(writer, "image_id", "rejects") == []


def test_duplicates_stored_without_the_check_are_found_and_merged(writer, tmp_path):
    pairs_by_cause = create_duplicate_pairs()
    del pairs_by_cause["id in the table"]
    particle, _ = pairs_by_cause.pop("rounded time")
    pairs = [*pairs_by_cause.values(), (particle, create_ecotaxa_object(77, particle.source))]
    original_batch, duplicate_batch = zip(*pairs, strict=True)
    black_frames = [create_black_frame(hour, f"IMG{hour}.JPG") for hour in (1, 2)]
    for records in (original_batch, duplicate_batch, black_frames):
        writer.commit_batch(classify_as_fox([identify_record(record) for record in records]), {})
    workspace = Workspace.open(tmp_path)

    duplicates = find_stored_duplicates(workspace)
    assert {(row["duplicate_of"], row["image_id"]) for row in duplicates.to_pylist()} == {
        (compute_image_id(original), compute_image_id(duplicate)) for original, duplicate in pairs
    }

    merge_duplicates(workspace, duplicates)
    send_batches(writer, duplicate_batch)
    assert len(read_column(writer, "image_id")) == len(pairs) + len(black_frames)


def test_joining_deployments_merges_frames_with_rewritten_times(writer, tmp_path):
    send_batches(writer, [create_frame(1, 1), replace(create_frame(1, 13), deployment="mistyped")])
    assert rename_deployment(Workspace.open(tmp_path), "mistyped", "ridge") == 1
    assert len(read_column(writer, "image_id")) == 1
