"""The generated token is kept only in a file that no other account can read."""

import stat

import pytest

from taxastream_services.tokens import TOKEN_FILE_NAME, load_or_create_token


@pytest.mark.parametrize(
    "damage_file",
    [lambda path: path.chmod(0o644), lambda path: path.write_text("")],
    ids=["readable by others", "empty"],
)
def test_exposed_or_damaged_token_file_is_replaced_by_a_private_one(tmp_path, damage_file):
    path = tmp_path / TOKEN_FILE_NAME
    first_token = load_or_create_token(tmp_path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    damage_file(path)

    second_token = load_or_create_token(tmp_path)

    assert second_token not in (first_token, "")
    assert path.read_text().strip() == second_token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_token_file_of_another_account_is_neither_trusted_nor_replaced(tmp_path, monkeypatch, caplog):
    other_token = load_or_create_token(tmp_path)
    monkeypatch.setattr("os.geteuid", lambda: tmp_path.stat().st_uid + 1)

    assert load_or_create_token(tmp_path) != other_token
    assert (tmp_path / TOKEN_FILE_NAME).read_text().strip() == other_token
    assert "belongs to another account" in caplog.text
