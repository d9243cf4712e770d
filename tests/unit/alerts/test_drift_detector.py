import numpy as np
import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.alerts.drift.detector import DRIFT_KINDS, DriftDetector
from taxastream.alerts.drift.features import ImageObservation
from taxastream.alerts.episodes import AlertKind
from tests.support.alerts import measure_unscored_image

# The mean sharpness and contrast of each label. Any other label is faint.
MEAN_QUALITY = {"a": (-0.6, 5.3), "b": (-0.8, 5.1), "c": (-0.9, 5.2), "d": (-0.7, 5.0), "faint": (-1.3, 4.4)}
USUAL_LABELS = ("a", "b", "c", "d") * 5 + ("faint",)
NO_DRIFT = set()
IMAGE_DRIFT = {AlertKind.IMAGE_DRIFT}
COMMUNITY_DRIFT = {AlertKind.COMMUNITY_DRIFT}


def generate_observations(image_count, labels=USUAL_LABELS, seed=0, **fixed_fields):
    """Yield a crop a minute, with a label drawn from `labels` and a random position."""
    rng = np.random.default_rng(seed)
    for index, label in enumerate(rng.choice(labels, image_count).tolist()):
        sharpness, contrast = rng.normal(MEAN_QUALITY.get(label, MEAN_QUALITY["faint"]), 0.12).tolist()
        agreement, novelty, x_px, y_px = rng.uniform((0.8, 0, 0, 0), (1, 1, 3700, 2500)).tolist()
        observation = ImageObservation(
            str(index), 60.0 * index, "v1", label, label, sharpness, contrast, agreement, novelty, x_px, y_px
        )
        yield observation._replace(**fixed_fields)


def reduce_contrast(observation, log_loss=0.6):
    return observation._replace(contrast=observation.contrast - log_loss)


def apply_corner_smear(observation):
    is_in_corner = observation.centre_x_px < 1200 and observation.centre_y_px < 1000
    return reduce_contrast(observation) if is_in_corner else observation


def pin_label_a_to_one_position(observation):
    return observation._replace(centre_x_px=9, centre_y_px=9) if observation.label == "a" else observation


SCENARIOS = {
    "no change": (generate_observations(500), NO_DRIFT),
    "bloom of a faint taxon": (generate_observations(400, USUAL_LABELS + ("faint",) * 200), NO_DRIFT),
    "bloom of a faint new taxon": (generate_observations(400, USUAL_LABELS + ("new",) * 200), NO_DRIFT),
    "promoted model": (generate_observations(600, model_version="v2", agreement=0.5, novelty=0.95), NO_DRIFT),
    "unlearned organisms": (generate_observations(300, agreement=0.5, novelty=0.95), COMMUNITY_DRIFT),
    "dimming that lowers agreement": (
        map(reduce_contrast, generate_observations(300, agreement=0.5)),
        IMAGE_DRIFT,
    ),
    "dimming under a promoted model": (
        map(reduce_contrast, generate_observations(200, model_version="v2")),
        IMAGE_DRIFT,
    ),
    "slow fouling": (
        map(reduce_contrast, generate_observations(1200), np.arange(1200) / 4000, strict=True),
        IMAGE_DRIFT,
    ),
    "smear": (map(apply_corner_smear, generate_observations(400)), IMAGE_DRIFT),
    "stuck object": (map(pin_label_a_to_one_position, generate_observations(99)), IMAGE_DRIFT),
    "briefly resting animal": (
        [*generate_observations(30, centre_x_px=9, centre_y_px=9, time_s=0), *generate_observations(300)],
        NO_DRIFT,
    ),
}


@pytest.fixture(scope="module")
def warmed_up_detector():
    detector = DriftDetector()
    detector.add_observations(generate_observations(400, seed=9))
    return detector


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_image_drift_is_distinguished_from_community_drift(warmed_up_detector, scenario):
    observations, expected_kinds = SCENARIOS[scenario]
    detector = warmed_up_detector.model_copy(deep=True)

    raised_kinds = set()
    for observation in observations:
        detector.add_observations([observation])
        raised_kinds |= {kind for kind in DRIFT_KINDS if detector.get_strongest_alarm(kind)}

    assert raised_kinds == expected_kinds


def test_a_single_member_shows_community_drift_by_its_novelty_alone():
    detector = DriftDetector()
    detector.add_observations(generate_observations(400, agreement=None))
    assert detector.get_strongest_alarm(AlertKind.COMMUNITY_DRIFT) is None

    detector.add_observations(generate_observations(300, seed=1, agreement=None, novelty=0.95))

    alarm_text = str(detector.get_strongest_alarm(AlertKind.COMMUNITY_DRIFT))
    assert "have a high novelty" in alarm_text
    assert "members' agreement" not in alarm_text


def test_new_labels_do_not_clear_an_alarm():
    detector = DriftDetector()
    detector.add_observations(generate_observations(400))
    detector.add_observations(map(reduce_contrast, generate_observations(200, seed=1)))

    detector.add_observations(
        generate_observations(300, ["new", "newer", "newest"], sharpness=-0.8, contrast=5.1)
    )

    assert detector.get_strongest_alarm(AlertKind.IMAGE_DRIFT)


def test_crop_has_the_position_in_its_file_name():
    jpeg = encode_image(create_noise_image())
    source = "day/SPC-EAWAG-0P5X-1563246011209788-10151381167967-000019-099-1214-70-80-88.jpeg"

    crop = measure_unscored_image(jpeg, source=source)

    assert (crop.centre_x_px, crop.centre_y_px) == (1254, 114)
    assert measure_unscored_image(jpeg, source="2024-05-01-12-00.jpg").centre_x_px is None


def test_grey_or_dark_frame_is_in_the_night_group():
    colour_frame = create_noise_image()
    frames = [colour_frame, colour_frame.convert("L"), colour_frame.point(lambda level: level // 5)]

    groups = [measure_unscored_image(encode_image(frame), is_camera=True).group for frame in frames]

    assert groups == ["day", "night", "night"]
