"""Isolates tests of code that changes the process's signal handlers and environment."""

import os
import signal
from contextlib import contextmanager
from unittest import mock


@contextmanager
def restore_signal_handlers_and_environment():
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
