"""The taxastream library. It imports neither Ray nor Kafka."""

from typing import TYPE_CHECKING

from taxastream.core.telemetry import disable_telemetry

if TYPE_CHECKING:
    from taxastream.predictor import load_model

    __version__: str

__all__ = ["__version__", "load_model"]

disable_telemetry()


def __getattr__(name: str) -> object:
    """Import the public names on first use, since every command imports this module."""
    if name == "load_model":
        from taxastream.predictor import load_model

        return load_model
    if name == "__version__":
        from importlib.metadata import version

        return version("taxastream")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
