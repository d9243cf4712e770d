"""An image that kills the decoder's process is rejected, and the command stores the other images."""

import os

import pytest
from PIL import Image

from infra.harness.injection import POISON_PATH, POISON_SIZE_PX
from infra.simulated_files import create_noise_image, encode_image
from taxastream.domain.records import ImageRecord
from tests.support.commands import invoke_command, run_command
from tests.support.pipeline import reject_every_input, send_batches
from tests.support.tables import declare_deployment, open_writer, query_rows

DATA_BY_FILE_NAME = {
    "poison.jpg": encode_image(Image.new("RGB", POISON_SIZE_PX)),
    "a.jpg": encode_image(create_noise_image()),
}
EXPECTED_SUMMARY = "1 classified, 1 rejected, 0 already stored.\n"


@pytest.fixture(autouse=True)
def poison_subprocess_decoders(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(POISON_PATH), prepend=os.pathsep)


def test_classify_names_the_poison_image_and_stores_the_others(workspace, tmp_path):
    card_directory = tmp_path / "card"
    card_directory.mkdir()
    for file_name, data in DATA_BY_FILE_NAME.items():
        (card_directory / file_name).write_bytes(data)

    result = run_command(workspace, "classify", card_directory, "--deployment", "lake", "--model", "pond")

    assert result.stdout == EXPECTED_SUMMARY
    assert "poison.jpg is rejected" in result.stderr


def test_retry_leaves_only_the_poison_image_rejected(workspace):
    records = [ImageRecord("lake", file_name, data) for file_name, data in DATA_BY_FILE_NAME.items()]
    send_batches(open_writer(workspace), records, classify=reject_every_input)
    declare_deployment(workspace, "lake", model="pond")

    assert invoke_command(workspace, "retry").stdout == EXPECTED_SUMMARY
    assert query_rows(workspace, "SELECT source FROM open_rejects") == [{"source": "poison.jpg"}]
