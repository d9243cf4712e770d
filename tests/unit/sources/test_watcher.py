"""When a watched directory's files are delivered, across stalls, failures and restarts."""

import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from infra.simulated_files import create_noise_image, encode_image, write_detector_file, write_ifcb_bin
from taxastream.core.settings import Settings
from taxastream.errors import UserError
from taxastream.sources.journal import open_journal
from taxastream.sources.watcher import STALL_TIMEOUT_FACTOR, DirectoryWatcher
from tests.support.clock import FakeClock

SETTLE_S = 1e-4
JPEG = encode_image(create_noise_image())
BMP = encode_image(create_noise_image(size=(90, 90)), "BMP")


class WatcherDriver:
    """Steps a `DirectoryWatcher` with a fake clock."""

    def __init__(self, directory, journal, confirmed_batch):
        self.journal = journal
        self._clock = FakeClock()
        watcher = DirectoryWatcher(
            [directory],
            "lake",
            Settings(watch_settle_s=SETTLE_S),
            journal,
            threading.Event(),
            confirmed_batch=confirmed_batch,
            clock=self._clock,
        )
        self._batches = watcher.read_batches()

    def poll_records(self):
        """Return the records of three polls, which is enough to see a change settle."""
        records = []
        for _ in range(3):
            self._clock.advance(1.1 * SETTLE_S)
            records += next(self._batches).records
        return records

    def poll_data_or_reasons(self):
        return [getattr(record, "reason", record.data) for record in self.poll_records()]

    def advance_past_stall_timeout(self):
        self._clock.advance(STALL_TIMEOUT_FACTOR * SETTLE_S)


@contextmanager
def open_watcher(directory, confirmed_batch=None):
    with open_journal(directory.parent / "cache", [directory], "lake", "destination") as journal:
        yield WatcherDriver(directory, journal, confirmed_batch)


def raise_permission_error(path):
    raise PermissionError(13, "Denied")


@pytest.fixture
def watched_directory(tmp_path):
    directory = tmp_path / "camera"
    directory.mkdir()
    return directory


@pytest.mark.parametrize(
    ("partial_data", "complete_data"),
    [
        (JPEG[:900], JPEG),
        (b"", JPEG),
        (JPEG[:900].ljust(len(JPEG), b"\0"), JPEG),
        (BMP[:900].ljust(len(BMP), b"\0"), BMP),
    ],
    ids=["half", "empty", "zero-filled", "preallocated"],
)
def test_file_with_stalled_writer_is_delivered_once_when_complete(
    watched_directory, partial_data, complete_data
):
    with open_watcher(watched_directory) as watcher:
        (watched_directory / "a.jpg").write_bytes(partial_data)
        assert watcher.poll_data_or_reasons() == []
        (watched_directory / "a.jpg").write_bytes(complete_data)
        assert watcher.poll_data_or_reasons() == [complete_data]
        assert watcher.poll_data_or_reasons() == []


def test_truncated_file_is_delivered_after_stall_timeout(watched_directory):
    (watched_directory / "a.jpg").write_bytes(JPEG[:900])
    with open_watcher(watched_directory) as watcher:
        assert watcher.poll_data_or_reasons() == []
        watcher.advance_past_stall_timeout()
        assert watcher.poll_data_or_reasons() == [JPEG[:900]]
        assert watcher.poll_data_or_reasons() == []


def test_unreadable_file_is_reported_once_and_retried_until_readable(watched_directory, monkeypatch):
    (watched_directory / "a.jpg").write_bytes(JPEG)
    with open_watcher(watched_directory) as watcher:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", raise_permission_error)
            assert watcher.poll_data_or_reasons() == []
            watcher.advance_past_stall_timeout()
            assert watcher.poll_data_or_reasons() == ["the file cannot be read: Denied"]
        assert watcher.poll_data_or_reasons() == [JPEG]


def test_restart_delivers_only_unconfirmed_batches(watched_directory):
    images = [encode_image(create_noise_image(seed)) for seed in range(2)]
    with open_watcher(watched_directory) as watcher:
        for index, image in enumerate(images):
            (watched_directory / f"{index}.jpg").write_bytes(image)
            assert watcher.poll_data_or_reasons() == [image]
        watcher.journal.confirm_batch(1)
    with open_watcher(watched_directory) as watcher:
        assert watcher.poll_data_or_reasons() == images[1:]
    # As after the tables were restored from an older backup.
    with open_watcher(watched_directory, confirmed_batch=0) as watcher:
        assert watcher.poll_data_or_reasons() == images


def test_reconnected_share_is_not_read_again(watched_directory):
    (watched_directory / "a.jpg").write_bytes(JPEG)
    with open_watcher(watched_directory) as watcher:
        assert watcher.poll_data_or_reasons() == [JPEG]
        moved_directory = watched_directory.rename(watched_directory.with_name("disconnected"))
        assert watcher.poll_data_or_reasons() == []
        moved_directory.rename(watched_directory)
        assert watcher.poll_data_or_reasons() == []


def test_second_watcher_of_same_directory_is_rejected(watched_directory):
    with (
        open_watcher(watched_directory),
        pytest.raises(UserError, match="already watches"),
        open_watcher(watched_directory),
    ):
        pass


def test_unlistable_directory_is_reported_once(watched_directory, monkeypatch):
    with open_watcher(watched_directory) as watcher, monkeypatch.context() as patch:
        patch.setattr("os.scandir", raise_permission_error)
        expected_reason = f"A watched directory cannot be listed: {watched_directory}: Denied"
        assert watcher.poll_data_or_reasons() == [expected_reason]


def test_bin_is_delivered_when_complete_and_new_detector_file_redelivers_frames(watched_directory):
    roi_file = write_ifcb_bin(watched_directory).with_suffix(".roi")
    pixels = roi_file.read_bytes()
    roi_file.write_bytes(pixels[:50])
    (watched_directory / "a.jpg").write_bytes(JPEG)
    with open_watcher(watched_directory) as watcher:
        assert [(record.data, record.boxes) for record in watcher.poll_records()] == [(JPEG, None)]

        roi_file.write_bytes(pixels)
        sample, *images = watcher.poll_records()
        assert (sample.flag, sample.expected_images, len(images)) == (None, 3, 3)
        assert watcher.poll_records() == []

        write_detector_file(watched_directory / "md.json", {"a.jpg": []})
        assert [(record.data, record.boxes) for record in watcher.poll_records()] == [(JPEG, ())]
        assert watcher.poll_records() == []
