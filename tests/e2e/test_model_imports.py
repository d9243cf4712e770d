"""Checks, in a fresh interpreter, which libraries the code that runs a model needs."""

import re
import subprocess
import sys

from tests.support.environment import REPOSITORY_ROOT

PRINT_MODULES_AFTER_LOADING_A_MODEL = """
import pathlib, sys
from taxastream.core.workspace import Workspace
from taxastream.inference.cascade import Cascade
from taxastream.models.registry import ModelRegistry
workspace = Workspace.open(pathlib.Path(sys.argv[1]))
Cascade(ModelRegistry(workspace).get_current_model("default"), workspace)
print(*sys.modules)
"""
# A module that is None in sys.modules cannot be imported.
RUN_DEVICE_BENCHMARK_WITH_ONLY_TORCH_AND_TIMM = """
import runpy, sys
sys.modules.update(dict.fromkeys(
    "pydantic scipy pyarrow deltalake duckdb openvino nncf ray kafka psutil charset_normalizer".split()
))
runpy.run_module("benchmarks.device", run_name="__main__")
"""


def run_python_script(script, *arguments):
    """Run `script` in a subprocess, assert that it succeeds, and return its standard output."""
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_loading_a_compiled_model_imports_neither_torch_nor_the_training_libraries(trained_template):
    module_names = run_python_script(PRINT_MODULES_AFTER_LOADING_A_MODEL, trained_template).split()

    assert not {"torch", "timm", "nncf", "ray", "matplotlib", "scipy.optimize"} & set(module_names)


def test_the_device_benchmark_needs_only_torch_and_timm():
    options = ["--model", "test_vit", "--size-px", "32", "--batch", "2", "--seconds", "0.1", "--no-compile"]

    output = run_python_script(RUN_DEVICE_BENCHMARK_WITH_ONLY_TORCH_AND_TIMM, *options)

    assert re.findall(r"(\w+): \d+ images a second", output) == ["inference", "training"]
