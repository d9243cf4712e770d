"""Shifts the wall clock of the product's processes by the number of seconds in a file."""

import datetime
import os
import runpy
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_POLL_INTERVAL_S = 0.2


def follow_clock_offset(offset_path: Path) -> None:
    """Keep adding the seconds in `offset_path` to `time.time`, and to `datetime.now` in product modules.

    Native code, such as Delta's and Ray's core, and processes that run no product code keep the real time.
    """
    get_real_time = time.time
    offset_s = 0.0

    def get_shifted_time() -> float:
        return get_real_time() + offset_s

    class DatetimeProxy(type):
        def __call__(cls, *arguments: object, **options: object) -> datetime.datetime:
            return datetime.datetime(*arguments, **options)

        def __getattr__(cls, name: str) -> object:
            return getattr(datetime.datetime, name)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, datetime.datetime)

    class ShiftedDatetime(metaclass=DatetimeProxy):
        @staticmethod
        def now(tz: datetime.tzinfo | None = None) -> datetime.datetime:
            return datetime.datetime.fromtimestamp(get_shifted_time(), tz)

    while True:
        time.sleep(_POLL_INTERVAL_S)
        with suppress(OSError, ValueError):
            offset_s = float(offset_path.read_text())
        if not offset_s:
            continue
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("taxastream"):
                time.time = get_shifted_time
                if vars(module).get("datetime") is datetime.datetime:
                    module.datetime = ShiftedDatetime


_poison_directory = Path(__file__).parents[1] / "poison_site"
if str(_poison_directory) in sys.path:
    # Python imports only the first `sitecustomize` on its path.
    runpy.run_path(str(_poison_directory / "sitecustomize.py"))
_offset_path = Path(os.environ["TAXASTREAM_FAULTS_CLOCK_FILE"])
threading.Thread(target=follow_clock_offset, args=(_offset_path,), daemon=True).start()
