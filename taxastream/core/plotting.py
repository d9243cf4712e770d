"""Creates Matplotlib figures without a display."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure

# Labels are user-supplied text: a dollar sign must not start math mode, and a missing glyph is harmless.
matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
warnings.filterwarnings("ignore", "Glyph .* missing from")


def create_figure(width_in: float, height_in: float) -> Figure:
    return Figure(figsize=(width_in, height_in), dpi=110, layout="constrained")


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
