"""A label's kind and scientific name, as inferred from its text."""

import pytest

from taxastream.domain.label_kinds import infer_label_kind, is_vehicle_label
from taxastream.domain.person_terms import is_camera_handling_label
from taxastream.domain.scientific_names import parse_label

CAMERA_HANDLING_LABELS = [
    "Setup",
    "set-up",
    "pickup",
    "Setup/Pickup",
    "setup_pickup",
    "calibration",
    "camera check",
]


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        (
            "human",
            "ranger; Park Rangers; tourist; child; hunter with dog; man carrying rifle; DogWalker; kids",
        ),
        ("human", "Mensch; Persona; JÄGER; piéton; niño; człowiek; Человек; 人; 사람; Human-Camera Trapper"),
        ("human", "non-human primate and person; human2; dog+human; sapiens; Homo sapiens Linnaeus, 1758"),
        ("organism", "hunter spider; man o' war; Portuguese man-of-war; non-human primate; NonHuman_primate"),
        ("human", "H. sapiens; field assistant; anti-poaching patrol; Touristen; Waldarbeiter"),
        ("organism", "guard dog; shepherd dogs; deer kid"),
        ("organism", "human botfly; plains wanderer; goat kid; worker bee; soldier fly; Homola; mandrill"),
        (
            "organism",
            "dog; horse; deer; carp; caracal; red-throated diver; Cladonia persona; old man's beard",
        ),
        ("non-living", "pickup truck; ATV; motorbike; Fahrzeug; véhicule; calibration beads; leer"),
        ("unidentified", "NO_ID; unknown species"),
    ],
)
def test_people_are_distinguished_from_animals_with_similar_names(kind, labels):
    kinds = {label: infer_label_kind(label) for label in labels.split("; ")}
    assert kinds == dict.fromkeys(kinds, kind)


def test_handling_the_camera_counts_as_a_person():
    assert {infer_label_kind(label) for label in CAMERA_HANDLING_LABELS} == {"human"}
    assert (
        list(filter(is_camera_handling_label, [*CAMERA_HANDLING_LABELS, "hiker", "pickup truck"]))
        == CAMERA_HANDLING_LABELS
    )
    assert list(filter(is_vehicle_label, ["pickup truck", "pickup", "oscar", "Car"])) == [
        "pickup truck",
        "Car",
    ]


@pytest.mark.parametrize(
    ("label", "expected_name"),
    [
        ("Ceratium<Ceratiaceae", "Ceratium"),
        ("Ceratium sp.", "Ceratium"),
        ("ceratium_spp", "ceratium"),
        ("Ceratium Schrank, 1793", "Ceratium"),
        ("Vulpes vulpes (Linnaeus, 1758)", "Vulpes vulpes"),
        ("Ceratium hirundinella (O.F.Müller) Dujardin", "Ceratium hirundinella"),
        ("Lemna minor L.", "Lemna minor"),
    ],
)
def test_qualifiers_are_not_part_of_a_name(label, expected_name):
    assert parse_label(label).name == expected_name


@pytest.mark.parametrize(
    "label",
    [
        "nauplii<Copepoda",
        "Nauplii<Copepoda",
        "part<Crustacea",
        "Chaetoceros sp. 2",
        "Calanus finmarchicus CV",
        "Red deer Male",
        "Daphnia cf. pulex",
        "Cervus elaphus Juv.",
    ],
)
def test_stages_parts_and_morphotypes_keep_their_whole_label(label):
    assert parse_label(label).name == label
