"""Graceful shutdown of long-running commands."""

import signal
import threading


def install_stop_signal_handlers() -> threading.Event:
    """Return an event that SIGINT, SIGTERM or SIGHUP sets.

    A SIGINT or SIGTERM that arrives when the event is already set raises KeyboardInterrupt.
    """
    stop_event = threading.Event()

    def handle_stop_signal(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    signal.signal(signal.SIGINT, handle_stop_signal)
    signal.signal(signal.SIGTERM, handle_stop_signal)
    # A closed terminal sends SIGHUP. Under `nohup` it is ignored, and Windows has no such signal.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: stop_event.set())
    return stop_event
