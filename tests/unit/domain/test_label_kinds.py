"""The kind of a label that no taxa sheet describes."""

import pytest

from taxastream.domain.label_kinds import infer_label_kind


@pytest.mark.parametrize(
    ("expected_kind", "label_list"),
    [
        ("non-living", "detritus, daphnia_skins, fiber<detritus, badfocus<artefact, Empty, Vehicle, bubbles"),
        ("human", "Human, person, Homo sapiens, human_dog_walker"),
        ("unidentified", "unknown_plankton, other<living, t001"),
        ("organism", "bubble snail, Castor fiber, sand cat, huntsman, egg<other, Blankaartia"),
    ],
)
def test_label_kind_is_inferred_from_common_words(expected_kind, label_list):
    labels = label_list.split(", ")

    assert {label: infer_label_kind(label) for label in labels} == dict.fromkeys(labels, expected_kind)
