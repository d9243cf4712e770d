"""A simulated plankton camera for the demo and the tests. Its organisms are line drawings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

TAXONOMY_CSV = """label,kingdom,phylum,class,order,family,genus,living
asterionella,Chromista,Heterokontophyta,Bacillariophyceae,Fragilariales,Fragilariaceae,Asterionella,true
fragilaria,Chromista,Heterokontophyta,Bacillariophyceae,Fragilariales,Fragilariaceae,Fragilaria,true
daphnia,Animalia,Arthropoda,Branchiopoda,Anomopoda,Daphniidae,Daphnia,true
cyclops,Animalia,Arthropoda,Copepoda,Cyclopoida,Cyclopidae,Cyclops,true
dirt,,,,,,,false
"""
_CANVAS_PX = 128
_SEASON_START = datetime(2024, 4, 1, tzinfo=UTC)
_BLOOM_WIDTH_DAYS = 5

type _Colour = tuple[int, int, int]


def _draw_star_colony(canvas: ImageDraw.ImageDraw, colour: _Colour, rng: np.random.Generator) -> None:
    for angle in np.linspace(0, 2 * math.pi, rng.integers(6, 10), endpoint=False):
        canvas.line([64, 64, 64 + 50 * math.cos(angle), 64 + 50 * math.sin(angle)], colour, 4)


def _draw_ribbon_colony(canvas: ImageDraw.ImageDraw, colour: _Colour, rng: np.random.Generator) -> None:
    half_height = rng.uniform(10, 20)
    for x in range(14, 114, 7):
        canvas.line([x, 64 - half_height, x, 64 + half_height], colour, 4)


def _draw_water_flea(canvas: ImageDraw.ImageDraw, colour: _Colour, rng: np.random.Generator) -> None:
    half_height = rng.uniform(18, 28)
    body_colour = tuple(level // 2 for level in colour)
    canvas.ellipse([36, 64 - half_height, 100, 64 + half_height], body_colour, colour, 3)
    canvas.ellipse([18, 50, 46, 76], colour)
    canvas.ellipse([25, 57, 33, 65], "black")
    canvas.line([100, 64, 120, 58], colour, 2)


def _draw_copepod(canvas: ImageDraw.ImageDraw, colour: _Colour, rng: np.random.Generator) -> None:
    canvas.ellipse([24, 52, 78, 76], colour)
    antenna_tip_x = rng.uniform(30, 55)
    for side in (-1, 1):
        canvas.line([28, 64, antenna_tip_x, 64 + 40 * side], colour, 3)
        canvas.line([76, 64, 100, 64, 116, 64 + 8 * side], colour, 4)


def _draw_dirt(canvas: ImageDraw.ImageDraw, colour: _Colour, rng: np.random.Generator) -> None:
    for x, y in rng.normal(64, 13, (9, 2)):
        canvas.regular_polygon((x, y, rng.uniform(4, 13)), 5, fill=colour)


@dataclass(frozen=True)
class _SimulatedClass:
    draw_shape: Callable[[ImageDraw.ImageDraw, _Colour, np.random.Generator], None]
    typical_length_px: int
    bloom_peak_day: int | None = None

    def compute_relative_abundance(self, day: int) -> float:
        if self.bloom_peak_day is None:
            return 0.5
        return 0.5 + 4 * math.exp(-(((day - self.bloom_peak_day) / _BLOOM_WIDTH_DAYS) ** 2))


_CLASSES = {
    "asterionella": _SimulatedClass(_draw_star_colony, 70, bloom_peak_day=8),
    "fragilaria": _SimulatedClass(_draw_ribbon_colony, 80, bloom_peak_day=17),
    "daphnia": _SimulatedClass(_draw_water_flea, 130, bloom_peak_day=31),
    "cyclops": _SimulatedClass(_draw_copepod, 110),
    "dirt": _SimulatedClass(_draw_dirt, 55),
}
LABELS = tuple(_CLASSES)


def draw_organism(label: str, rng: np.random.Generator) -> Image.Image:
    """Draw one of `LABELS` on black, with random colour, rotation, blur, size and sensor noise."""
    simulated_class = _CLASSES[label]
    image = Image.new("RGB", (_CANVAS_PX, _CANVAS_PX))
    red, green, blue = map(int, rng.integers(130, 240) + rng.integers(-15, 15, 3))
    simulated_class.draw_shape(ImageDraw.Draw(image), (red, green, blue), rng)
    image = image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 2)))
    length_px = simulated_class.typical_length_px * rng.uniform(0.7, 1.3)
    width, height = map(int, length_px * rng.uniform(0.9, 1.1, 2))
    pixels = np.asarray(image.resize((width, height))) + rng.normal(0, 2, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_class_directories(directory: Path, images_per_class: int, seed: int = 0) -> None:
    """Write one subdirectory of images per label, dated in the 90 days before the season."""
    rng = np.random.default_rng(seed)
    for label in LABELS:
        for _ in range(images_per_class):
            capture_time = _SEASON_START - timedelta(days=rng.uniform(1, 90))
            _write_organism_image(directory / label, label, capture_time, rng)


def write_season(directory: Path, day_count: int, images_per_day: float, seed: int = 1) -> dict[Path, str]:
    """Write one subdirectory of images per day, with successive blooms. Return each file's true label."""
    rng = np.random.default_rng(seed)
    true_labels = {}
    for day in range(day_count):
        for label, simulated_class in _CLASSES.items():
            mean_count = images_per_day / len(_CLASSES) * simulated_class.compute_relative_abundance(day)
            for _ in range(rng.poisson(mean_count)):
                capture_time = _SEASON_START + timedelta(days=day + rng.random())
                path = _write_organism_image(directory / f"{capture_time:%Y-%m-%d}", label, capture_time, rng)
                true_labels[path] = label
    return true_labels


def _write_organism_image(
    directory: Path, label: str, capture_time: datetime, rng: np.random.Generator
) -> Path:
    image = draw_organism(label, rng)
    directory.mkdir(parents=True, exist_ok=True)
    time_us = int(capture_time.timestamp() * 1e6)
    frame_number = rng.integers(10**6)
    # The name follows a real camera's format, so that the capture time is read from it.
    path = directory / f"SPC-SIMULATED-{time_us}-{frame_number:06}-000-0-0-{image.width}-{image.height}.jpeg"
    image.save(path, quality=90)
    return path
