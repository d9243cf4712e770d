"""Lets a command survive an image that crashes its process, at no cost while no image does."""

import os
import signal
import sys
import threading

from taxastream.core.logging import logger

# The signals with which a decoder's bug or the out-of-memory killer ends a process.
_CRASH_SIGNAL_NAMES = {"SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP", "SIGKILL"}
# These start threads that a forked child would lack.
_FORK_UNSAFE_MODULES = ("deltalake", "torch", "ray")
_SIGNAL_EXIT_CODE_OFFSET = 128


def supervise_command() -> bool:
    """Fork, and let the child run the rest of the command. Call this before any heavy import.

    The parent exits with the child's status, unless the child has crashed.

    Returns:
        True in the parent after a crash: the caller must repeat the work with an isolated classifier. False
        in the child, and where forking is unsafe.
    """
    if not _is_fork_safe():
        return False
    sys.stdout.flush()
    sys.stderr.flush()
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(write_descriptor)
        # Ctrl-C reaches both processes. The child acts only on the parent's relay, so it is interrupted once.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Thread(target=_exit_with_parent, args=(read_descriptor,), daemon=True).start()
        return False

    os.close(read_descriptor)
    exit_code = _wait_for_child_exit_code(child_pid)
    os.close(write_descriptor)
    if exit_code >= 0:
        sys.exit(exit_code)
    fatal_signal = signal.Signals(-exit_code)
    if fatal_signal.name not in _CRASH_SIGNAL_NAMES:
        sys.exit(_SIGNAL_EXIT_CODE_OFFSET + fatal_signal)
    logger.warning(
        f"The process was killed by {fatal_signal.name}. Resuming with the decoder in a separate process, "
        "to find the image that causes it."
    )
    return True


def _is_fork_safe() -> bool:
    has_unsafe_module = any(name in sys.modules for name in _FORK_UNSAFE_MODULES)
    return hasattr(os, "fork") and threading.active_count() == 1 and not has_unsafe_module


def _wait_for_child_exit_code(child_pid: int) -> int:
    """Relay Ctrl-C to the child as SIGUSR1 until it ends. A negative result is the signal that killed it."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: os.kill(child_pid, signal.SIGUSR1))
    _, wait_status = os.waitpid(child_pid, 0)
    signal.signal(signal.SIGINT, previous_handler)
    return os.waitstatus_to_exitcode(wait_status)


def _exit_with_parent(read_descriptor: int) -> None:
    # The read returns when the parent's end of the pipe closes, however the parent ends.
    os.read(read_descriptor, 1)
    os._exit(1)
