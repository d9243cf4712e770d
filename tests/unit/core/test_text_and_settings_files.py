"""Text files and settings, as Windows and spreadsheet programs save them."""

import pytest

from taxastream.core.text_files import read_text
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError


def test_utf8_with_few_accents_is_not_detected_as_another_encoding(tmp_path):
    text = "object_id\tobject_lon\tsample_id\no1\t\N{MINUS SIGN}7.25\tnet é\no2\t7\t爸诧列骇\n"
    (tmp_path / "table.tsv").write_text(text, encoding="utf-8")
    assert read_text(tmp_path / "table.tsv") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["Étangs \N{EN DASH} 47°30, 5 µm, 3 €\r\n", "a,é", ""])
def test_text_is_read_as_windows_saves_it(tmp_path, text, encoding):
    (tmp_path / "file.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file.txt") == text


def test_settings_take_any_letter_case_and_windows_paths(tmp_path):
    text = "mean = 'Arithmetic'\r\n[kafka]\r\nsecurity = 'ssl'\r\nca_file = 'certs\\new.pem'\r\n"
    (tmp_path / "taxastream.toml").write_bytes(text.encode("utf-16"))
    settings = Workspace.open(tmp_path).settings
    assert (settings.mean, settings.kafka.security) == ("arithmetic", "SSL")
    assert settings.kafka.ca_file == tmp_path / "certs" / "new.pem"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[retrain]\ndata = "lake\\train"', "retrain.data: .*write the path with /"),
        ('[retrain]\ndata = "C:\\Users"', "line 2.*paths with /"),
        ("audit_share = 0,05", "line 1.*decimals with a point"),
    ],
)
def test_invalid_settings_are_refused_with_their_remedy(tmp_path, text, cause):
    (tmp_path / "taxastream.toml").write_text(text)
    with pytest.raises(UserError, match=cause):
        Workspace.open(tmp_path)
