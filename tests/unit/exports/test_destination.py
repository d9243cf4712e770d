import pytest

from taxastream.errors import UserError
from taxastream.exports.destination import ExportDestination


def write_package(path, content=b"first"):
    """Write a package of one file, and return whether it replaced an earlier one."""
    destination = ExportDestination(path)
    with destination.open_package() as package:
        package.write_file("table.csv", content)
    return destination.has_earlier_export


@pytest.mark.parametrize("name", ["package", "package.ZIP"])
def test_earlier_package_is_replaced_and_no_draft_remains(tmp_path, name):
    assert not write_package(tmp_path / name)
    assert write_package(tmp_path / name, b"second")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_empty_directory_is_used(tmp_path):
    (tmp_path / "package").mkdir()

    assert not write_package(tmp_path / "package")
    assert (tmp_path / "package" / "table.csv").read_bytes() == b"first"


def test_directory_with_an_edited_file_is_refused(tmp_path):
    write_package(tmp_path / "package")
    (tmp_path / "package" / "table.csv").write_bytes(b"edited by its user")

    with pytest.raises(UserError, match="Give another name"):
        ExportDestination(tmp_path / "package")


def test_file_that_appears_during_the_export_is_not_replaced(tmp_path):
    destination = ExportDestination(tmp_path / "md.json", b"signature")

    def write_while_user_saves_file():
        with destination.stage_output() as draft_path:
            draft_path.write_bytes(b"signature and content")
            destination.path.write_text("mine")

    with pytest.raises(UserError, match="Give another name"):
        write_while_user_saves_file()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
