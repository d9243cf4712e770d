import pytest
from PIL import Image

from tests.support.foreign_models import LABELS, list_real_images


@pytest.fixture(scope="session")
def real_images(tmp_path_factory):
    """Real crops and frames in several shapes. They are PNG, since JPEG decoders differ by a level."""
    directory = tmp_path_factory.mktemp("real")
    source_paths = list_real_images("data/zoolake/val", 4) + list_real_images("data/camtrap-mlwic", 4)
    for index, source_path in enumerate(source_paths):
        image = Image.open(source_path).convert("RGB")
        width, height = image.size
        bounds = (0, 0, width - 5 * index, height) if index % 2 else (0, 0, width, height - 7 * index)
        image.crop(bounds).save(directory / f"{index}.png")
    return sorted(directory.iterdir())


@pytest.fixture
def empty_workspace(tmp_path):
    return tmp_path / "new space #2"


@pytest.fixture
def labels_path(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_text("\n".join(LABELS))
    return path
