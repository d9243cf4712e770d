"""Shortens the start and the exit of commands that run no model."""

import atexit
import gc
import sys
from collections.abc import Generator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder


class _PandasImportBlocker(MetaPathFinder):
    def find_spec(self, module_name: str, *_: object) -> None:
        if module_name == "pandas":
            raise ModuleNotFoundError("This command does not use pandas.", name=module_name)


@contextmanager
def skip_pandas_and_final_collection() -> Generator[None]:
    """Make `import pandas` fail, and skip the garbage collection at exit.

    Ray installs pandas. PyArrow and DuckDB then import it only to test their arguments' types, which
    docs/performance.md shows to be a large part of a short query. Neither has a setting against it.

    Commands that run a model must not use this: Ray Train needs pandas, and torch the collection at exit.
    """
    atexit.register(gc.freeze)
    with _block_pandas_import():
        yield


def shorten_command_that_may_run_model() -> None:
    """Keep PyArrow from importing pandas, and skip the collection at exit unless torch was loaded."""
    import pyarrow as pa

    # PyArrow tries the import on its first conversion, and remembers a failure.
    with _block_pandas_import():
        pa.array([])
    atexit.register(_freeze_objects_unless_torch_is_loaded)


def _freeze_objects_unless_torch_is_loaded() -> None:
    if "torch" not in sys.modules:
        gc.freeze()


@contextmanager
def _block_pandas_import() -> Generator[None]:
    blocker = _PandasImportBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)
