"""Replays ZooLake in capture order through the drift detector, unmodified and with simulated faults."""

import argparse
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageFilter

from taxastream.alerts.drift.detector import DRIFT_KINDS, DriftDetector
from taxastream.alerts.drift.features import ImageObservation, measure_image
from taxastream.alerts.episodes import AlertFiring, AlertKind
from taxastream.alerts.rules.abundance import AbundanceRules
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.state import DailyReading, DeploymentHistory, TaxonAmount
from taxastream.core.alert_settings import HISTORY_DAYS, AlertSettings
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.domain.records import ImageRecord
from taxastream.media.hashing import compute_content_hash
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from taxastream.sources.readers.spc import parse_file_name

_DEPLOYMENT_NAME = "replay"
_RUN_IMAGE_COUNT = 500
_RUN_FRAME_COUNT = 200
_MIN_IMAGES_TO_RESAMPLE = 15
_BLOOM_TAXA = ("asterionella", "daphnia", "dinobryon", "maybe_cyano", "nauplius", "rotifers", "unknown")
_ALL_CLEAR = "all-clear"

type Fault = Callable[[Image.Image, tuple[int, int]], Image.Image | None]
"""Takes a crop and its top left corner in the field. Returns None if it does not affect that crop."""
type RunDelays = dict[str, list[int]]
"""By alert kind or `_ALL_CLEAR`, the number of images after which each such event came."""


def blur_image(sigma_px: float, image: Image.Image, corner_px: tuple[int, int]) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(sigma_px))


def dim_image(gain: float, image: Image.Image, corner_px: tuple[int, int]) -> Image.Image:
    return image.point(lambda level: round(level * gain))


def smear_image(
    centre_px: tuple[int, int], radius_px: int, image: Image.Image, corner_px: tuple[int, int]
) -> Image.Image | None:
    """Blur and halve the part of a crop that lies behind a round film with a soft edge."""
    rows, columns = np.ogrid[: image.height, : image.width]
    distances_px = np.hypot(columns + corner_px[0] - centre_px[0], rows + corner_px[1] - centre_px[1])
    opacity = ((radius_px + 100 - distances_px) / 200).clip(0, 1)
    if not opacity.any():
        return None
    covered_image = dim_image(0.5, blur_image(2, image, corner_px), corner_px)
    return Image.composite(covered_image, image, Image.fromarray((255 * opacity).astype(np.uint8)))


_FAULTS: dict[str, Fault] = {
    "blur 1.5 px": partial(blur_image, 1.5),
    "dimmed to 60%": partial(dim_image, 0.6),
    "smear, central": partial(smear_image, (1700, 1200), 600),
    "smear, off centre": partial(smear_image, (2700, 1800), 600),
    "smear, small": partial(smear_image, (1300, 900), 300),
    "blur 0.8 px": partial(blur_image, 0.8),
    "dimmed to 80%": partial(dim_image, 0.8),
}
_CAMERA_FAULTS: dict[str, Fault] = {
    "blur 1.5 px": partial(blur_image, 1.5),
    "dimmed to 25%": partial(dim_image, 0.25),
}


def read_image_with_fault(path: Path, fault: Fault | None) -> bytes | None:
    """Return the file's JPEG with `fault` applied, or None if there is a fault and it misses this image."""
    if fault is None:
        return path.read_bytes()
    x_px, y_px = map(int, path.stem.split("-")[-4:-2]) if parse_file_name(path.name) else (0, 0)
    with Image.open(path) as original:
        image = fault(original.convert("RGB"), (x_px, y_px))
        if image is None:
            return None
        jpeg = io.BytesIO()
        # With the file's own tables, so that a different compression cannot reveal the fault.
        image.save(jpeg, "JPEG", qtables=original.quantization)
    return jpeg.getvalue()


class VariantCache:
    """Classifies each variant of an image set once, and stores the result in the workspace's cache."""

    def __init__(self, workspace: Workspace, set_name: str, paths: Iterable[Path]) -> None:
        self._classifier = BatchClassifier(workspace, DEFAULT_MODEL_NAME)
        model_version = ModelRegistry(workspace).get_current_version(DEFAULT_MODEL_NAME)
        self._directory = workspace.cache / "drift" / str(model_version) / set_name
        self._directory.mkdir(parents=True, exist_ok=True)
        capture_times = {}
        for path in paths:
            metadata = parse_file_name(path.name)
            if metadata and metadata.time:
                capture_times[path] = metadata.time
        self._paths = sorted(capture_times, key=lambda path: (capture_times[path], path.name))

    def measure_variant(self, variant_name: str, fault: Fault | None) -> dict[str, ImageObservation]:
        """Return, by source, the images that `fault` affects. With no fault, return all."""
        records = (
            ImageRecord(_DEPLOYMENT_NAME, f"{path.parent.name}/{path.name}", jpeg)
            for path in self._paths
            if (jpeg := read_image_with_fault(path, fault))
        )
        return self._classify_and_measure(variant_name, records)

    def measure_stuck_dirt(self) -> list[ImageObservation]:
        """Return a real piece of dirt, cropped repeatedly as it moves by a few pixels and flickers."""
        path = next(path for path in self._paths if path.parent.name == "dirt")
        rng = np.random.default_rng(0)
        name_parts = path.stem.split("-")

        def create_repeated_crop(object_number: int) -> ImageRecord:
            x_px, y_px = (np.array([900, 1500]) + rng.normal(0, 4, 2)).astype(int)
            jpeg = read_image_with_fault(path, partial(dim_image, rng.uniform(0.9, 1.1))) or b""
            stem = "-".join([*name_parts[:-5], str(object_number), str(x_px), str(y_px), *name_parts[-2:]])
            return ImageRecord(_DEPLOYMENT_NAME, f"{stem}.jpeg", jpeg)

        return list(self._classify_and_measure("stuck", map(create_repeated_crop, range(40))).values())

    def _classify_and_measure(
        self, variant_name: str, records: Iterable[ImageRecord]
    ) -> dict[str, ImageObservation]:
        """Return observations by source. `records` is consumed only if the variant is not cached."""
        cache_path = self._directory / f"{variant_name}.parquet"
        if not cache_path.exists():
            batch = self._classifier.classify_records(list(map(identify_record, records)))
            pq.write_table(batch.predictions.append_column("bytes", batch.images["bytes"]), cache_path)
        observations = {}
        for row in pq.read_table(cache_path).to_pylist():
            if observation := measure_image(
                row | {"captured_at": row["clock_time"]}, row["bytes"], is_camera=False
            ):
                observations[row["source"]] = observation
        return observations


def mix_into_stream(
    stream: Sequence[ImageObservation],
    added_images: Sequence[ImageObservation],
    added_share: float,
    seed: int,
) -> list[ImageObservation]:
    """Insert draws from `added_images`, with replacement, so that they are `added_share` of the result."""
    rng = np.random.default_rng(seed)
    mixed_stream = []
    for observation in stream:
        mixed_stream.append(observation)
        while rng.random() < added_share:
            mixed_stream.append(
                added_images[rng.integers(len(added_images))]._replace(time_s=observation.time_s)
            )
    return mixed_stream


def randomize_positions(
    observations: Sequence[ImageObservation], position_sources: Sequence[ImageObservation], seed: int
) -> list[ImageObservation]:
    """Move each observation near a random one of `position_sources`, as a bloom's distinct organisms are."""
    rng = np.random.default_rng(seed)
    source_positions = [
        (source.centre_x_px, source.centre_y_px) for source in position_sources if source.centre_x_px
    ]
    positions = rng.choice(source_positions, len(observations))
    positions += rng.normal(0, 100, positions.shape)
    return [
        observation._replace(centre_x_px=x_px, centre_y_px=y_px)
        for observation, (x_px, y_px) in zip(observations, positions, strict=True)
    ]


def measure_alarm_delays(initial_detector: DriftDetector, stream: Iterable[ImageObservation]) -> RunDelays:
    """Feed `stream` to a copy of the detector. Record each alarm, and each end of an image drift."""
    detector = initial_detector.model_copy(deep=True)
    delays: RunDelays = {event: [] for event in (*DRIFT_KINDS, _ALL_CLEAR)}
    for image_count, observation in enumerate(stream, 1):
        previous_kinds = {kind for kind in DRIFT_KINDS if detector.get_strongest_alarm(kind)}
        detector.add_observations([observation])
        current_kinds = {kind for kind in DRIFT_KINDS if detector.get_strongest_alarm(kind)}
        for kind in current_kinds - previous_kinds:
            delays[kind].append(image_count)
        if AlertKind.IMAGE_DRIFT in previous_kinds - current_kinds:
            delays[_ALL_CLEAR].append(image_count)
    return delays


def find_bloom_onsets(stream: Iterable[ImageObservation]) -> dict[tuple[str, date], int]:
    """Return, by label and day, the number of images after which the bloom rule first fires."""
    label_counts_by_day: dict[date, Counter[str]] = defaultdict(Counter)
    onsets: dict[tuple[str, date], int] = {}
    for image_count, observation in enumerate(stream, 1):
        now = datetime.fromtimestamp(observation.time_s, UTC)
        label_counts_by_day[now.date()][observation.label] += 1
        if label_counts_by_day[now.date()][observation.label] % 5 == 0:
            history = build_label_history(label_counts_by_day, observation.label, now)
            rules = AbundanceRules(
                RuleInputs(Deployment(name=_DEPLOYMENT_NAME), history, AlertSettings(), now)
            )
            result = rules.evaluate_bloom(observation.label, None)
            if isinstance(result, AlertFiring):
                onsets.setdefault((observation.label, result.observed_at.date()), image_count)
    return onsets


def build_label_history(
    label_counts_by_day: Mapping[date, Counter[str]], label: str, now: datetime
) -> DeploymentHistory:
    readings = [
        DailyReading(
            day=day,
            layer="",
            effort=None,
            model_versions=None,
            total_count=label_counts.total(),
            taxon_amounts={label: TaxonAmount(label_counts[label], None)},
        )
        for day, label_counts in label_counts_by_day.items()
        if (now.date() - day).days < HISTORY_DAYS
    ]
    return DeploymentHistory(last_captured_at=now, readings=readings)


def print_delay_summary(scenario_name: str, runs: Sequence[RunDelays]) -> None:
    summaries = []
    for event in runs[0]:
        first_delays = [run[event][0] for run in runs if run[event]]
        summary = f"{event} in {len(first_delays)} of {len(runs)}"
        if first_delays:
            summary += f" after {np.median(first_delays):.0f} ({min(first_delays)} to {max(first_delays)})"
        summaries.append(summary)
    print(f"  {scenario_name:26}", "; ".join(summaries), flush=True)


def replay_plankton_scenarios(variants: VariantCache) -> None:
    """Print the delays of each fault and bloom, started at six points of the unmodified stream."""
    unmodified_images = variants.measure_variant("untouched", None)
    stream = list(unmodified_images.values())
    false_alarms = measure_alarm_delays(DriftDetector(), stream)
    alarm_counts = ", ".join(f"{event} {len(delays)}" for event, delays in false_alarms.items())
    bloom_day_count = len(find_bloom_onsets(stream))
    print(f"  unmodified, {len(stream):,} images: {alarm_counts}, days of bloom {bloom_day_count}")

    start_indexes = np.linspace(300, len(stream) - _RUN_IMAGE_COUNT, 6).astype(int).tolist()
    detector = DriftDetector()
    detectors_by_start = {}
    for previous_start, start in pairwise([0, *start_indexes]):
        detector.add_observations(stream[previous_start:start])
        detectors_by_start[start] = detector.model_copy(deep=True)

    def measure_run_delays(start: int, later_images: Sequence[ImageObservation]) -> RunDelays:
        return measure_alarm_delays(detectors_by_start[start], later_images[:_RUN_IMAGE_COUNT])

    for fault_name, fault in _FAULTS.items():
        faulty_stream = list((unmodified_images | variants.measure_variant(fault_name, fault)).values())
        print_delay_summary(
            fault_name, [measure_run_delays(start, faulty_stream[start:]) for start in start_indexes]
        )

    dirt_images = variants.measure_stuck_dirt()
    runs = [
        measure_run_delays(start, mix_into_stream(stream[start:], dirt_images, 0.1, seed=start))
        for start in start_indexes
    ]
    print_delay_summary("stuck dirt, 10% of images", runs)

    for taxon in _BLOOM_TAXA:
        taxon_images = [
            image for source, image in unmodified_images.items() if source.startswith(f"{taxon}/")
        ]
        if len(taxon_images) < _MIN_IMAGES_TO_RESAMPLE:
            continue
        runs = []
        for start in start_indexes:
            bloom_images = randomize_positions(taxon_images * 500, stream, seed=start)
            later_images = mix_into_stream(stream[start:], bloom_images, 0.8, seed=start)[:_RUN_IMAGE_COUNT]
            onsets = find_bloom_onsets(stream[:start] + later_images)
            bloom_delays = [
                onset - start for (label, _), onset in onsets.items() if label == taxon and onset > start
            ]
            runs.append(measure_run_delays(start, later_images) | {AlertKind.BLOOM: bloom_delays})
        print_delay_summary(f"bloom of {taxon}", runs)


def measure_hourly_frames(paths: Sequence[Path], fault: Fault | None) -> list[ImageObservation]:
    """Measure camera frames that have no times, as if they were taken an hour apart."""
    observations = []
    for hour, path in enumerate(paths):
        prediction = {
            "image_id": path.name,
            "captured_at": datetime.fromtimestamp(3600 * hour, UTC),
            "model_version": "",
            "label": "",
            "quorum_agreement": None,
            "novelty": None,
            "source": None,
        }
        if observation := measure_image(
            prediction, read_image_with_fault(path, fault) or b"", is_camera=True
        ):
            observations.append(observation)
    return observations


def replay_camera_scenarios(frame_directory: Path) -> None:
    paths = sorted(frame_directory.glob("*/*.jpg"), key=lambda path: path.name)
    stream = measure_hourly_frames(paths, None)
    false_alarm_count = len(
        measure_alarm_delays(DriftDetector(is_camera=True), stream)[AlertKind.IMAGE_DRIFT]
    )
    night_count = sum(observation.group == "night" for observation in stream)
    print("camera")
    print(f"  unmodified, {len(stream)} frames, {night_count} by night: image drift {false_alarm_count}")

    for fault_name, fault in _CAMERA_FAULTS.items():
        faulty_stream = measure_hourly_frames(paths, fault)
        runs = []
        for start in range(100, len(stream) - _RUN_FRAME_COUNT, 100):
            detector = DriftDetector(is_camera=True)
            detector.add_observations(stream[:start])
            runs.append(measure_alarm_delays(detector, faulty_stream[start : start + _RUN_FRAME_COUNT]))
        print_delay_summary(fault_name, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoolake", type=Path, help="the directory with train/ and val/")
    parser.add_argument("--workspace", type=Path, required=True, help="has a model trained on train/")
    parser.add_argument("--sets", nargs="*", default=["val", "held-out days"])
    parser.add_argument("--camera", type=Path, help="class directories of one site's frames")
    arguments = parser.parse_args()

    workspace = Workspace.open(arguments.workspace)
    model = ModelRegistry(workspace).get_current_model(DEFAULT_MODEL_NAME)
    held_out_hashes = model.content_hashes["validation"]
    training_paths = arguments.zoolake.glob("train/*/*")
    paths_by_set = {
        "val": arguments.zoolake.glob("val/*/*"),
        "held-out days": (
            path for path in training_paths if compute_content_hash(path.read_bytes()) in held_out_hashes
        ),
    }
    for set_name in arguments.sets:
        print(set_name)
        replay_plankton_scenarios(VariantCache(workspace, set_name, paths_by_set[set_name]))
    if arguments.camera:
        replay_camera_scenarios(arguments.camera)


if __name__ == "__main__":
    main()
