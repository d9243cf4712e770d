import pytest

from taxastream.training.inputs import read_examples
from taxastream.training.pixel_cache import choose_preprocessing
from tests.support.environment import get_sample_path


@pytest.mark.parametrize(
    ("data_set", "expected_kind", "is_upright_expected"),
    [
        ("zoolake/train", "crop", False),
        ("rsmas/train", "frame", False),
        ("camtrap-mlwic", "frame", True),
        ("camtrap-stations", "frame", True),
    ],
)
def test_preprocessing_is_inferred_from_the_images(data_set, expected_kind, is_upright_expected):
    preprocessing = choose_preprocessing(read_examples(get_sample_path(f"data/{data_set}")))
    assert preprocessing.kind == expected_kind
    assert preprocessing.is_upright == is_upright_expected
