"""Disables third-party telemetry. The package runs this before any of those libraries is imported."""

import os
import sys


def disable_telemetry() -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", NNCF_CI="1", RAY_USAGE_STATS_ENABLED="0")
    # Importing OpenVINO sends an event, and its only opt-out is a file in the user's home directory.
    # OpenVINO and NNCF both fall back to a no-op stub when this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
