"""Starts a private Ray cluster, or joins a shared one.

Ray reads some of its settings when it is imported, so import it only inside `open_ray_session`.
"""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil

from taxastream.core.hardware import count_cpu_cores
from taxastream.errors import UserError
from taxastream_jobs import ray_compat

WORKER_ENVIRONMENT = {
    # Without these, glibc returns every large tensor to the system and page-faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}
_SESSION_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # The watcher costs one process per member, and members resume from their checkpoints anyway.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Otherwise a stray Ray call after the session would start another cluster, without the safeguards.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
_PRIVATE_CLUSTER_ENVIRONMENT = {
    # Ray reads these two when it is imported. The first keeps it on loopback, despite its name.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # By default, workers have a lower priority than every other program, and starve on a busy machine.
    "RAY_worker_niceness": "0",
    # At the default of 0.1 s, Serve's controller is the busiest process of an idle service.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    # Prestarted workers lack the job's runtime environment, so no task or actor could use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_OBJECT_STORE_BYTES = 768 * 2**20
_DRIVER_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def get_shared_cluster_address() -> str | None:
    """Return the cluster address in RAY_ADDRESS, or None if a private cluster is to be started."""
    address = os.environ.get("RAY_ADDRESS")
    # To Ray, "local" means "start a cluster", which must not happen without the safeguards.
    return None if address in ("", "local") else address


@contextmanager
def open_ray_session() -> Generator[None]:
    """Connect to the cluster that RAY_ADDRESS names, or start a private one that ends with the block."""
    os.environ.update(_SESSION_ENVIRONMENT)
    address = get_shared_cluster_address()
    with _join_shared_cluster(address) if address else _run_private_cluster():
        # Ray's own handler prints a stack trace. A scheduler's SIGTERM should act like Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Ray prints its warnings to standard output, which is reserved for results.
        with redirect_stdout(sys.stderr):
            yield


class LazyRaySession(ExitStack):
    """Opens a Ray session only if `start` is called, and closes it on exit."""

    _is_started = False

    def start(self) -> None:
        if not self._is_started:
            self.enter_context(open_ray_session())
            self._is_started = True


@contextmanager
def use_private_ray_environment() -> Generator[None]:
    """Make Ray processes started in the block listen on loopback, require a token, and call no other host.

    Only HOME is restored afterwards. The other environment variables stay set.
    """
    real_home = Path.home()
    os.environ.update(_PRIVATE_CLUSTER_ENVIRONMENT)
    # Ray warns at four times this many workers, which the default always reaches on two cores.
    os.environ["RAY_worker_maximum_startup_concurrency"] = str(max(16, count_cpu_cores()))  # noqa: SIM112
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _pin_home_relative_paths(real_home)
    with tempfile.TemporaryDirectory(prefix="taxastream-ray-home-") as private_home:
        # Ray queries the metadata services of three clouds unless this file is in its home directory.
        (Path(private_home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = private_home
        try:
            yield
        finally:
            os.environ["HOME"] = str(real_home)


def _pin_home_relative_paths(home_directory: Path) -> None:
    """Set the variables that let other libraries find their files in `home_directory` once HOME changes."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", home_directory / ".cache"))
    os.environ.setdefault("HF_HOME", str(cache_directory / "huggingface"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("AWS_CONFIG_FILE", str(home_directory / ".aws" / "config"))
    os.environ.setdefault("AWS_SHARED_CREDENTIALS_FILE", str(home_directory / ".aws" / "credentials"))


@contextmanager
def _run_private_cluster() -> Generator[None]:
    with use_private_ray_environment():
        import ray

        runtime_environment = {
            "env_vars": WORKER_ENVIRONMENT,
            "worker_process_setup_hook": ray_compat.LOOPBACK_SETUP_HOOK,
        }
        earlier_children = set(psutil.Process().children())
        daemons: set[psutil.Process] = set()
        try:
            # An interrupted `ray.init` loses track of the daemons that it has started.
            with (
                _defer_interrupts(),
                ray_compat.block_ray_sigterm_handler(),
                ray_compat.skip_unused_daemons(),
            ):
                try:
                    ray.init(
                        "local",
                        runtime_env=runtime_environment,
                        num_cpus=count_cpu_cores(),
                        include_dashboard=False,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        **_DRIVER_OPTIONS,
                    )
                finally:
                    daemons = set(psutil.Process().children()) - earlier_children
            yield
        finally:
            _shut_down_ray(daemons)


@contextmanager
def _join_shared_cluster(address: str) -> Generator[None]:
    import ray

    try:
        try:
            ray.init(address, runtime_env={"env_vars": WORKER_ENVIRONMENT}, **_DRIVER_OPTIONS)
        except (ConnectionError, ValueError) as error:
            raise UserError(
                f"Cannot join the Ray cluster at {address}: {error} "
                "Check RAY_ADDRESS, or unset it to run on this machine."
            ) from error
        yield
    finally:
        _shut_down_ray(daemons=())


def _shut_down_ray(daemons: Iterable[psutil.Process]) -> None:
    """Disconnect, stop the `daemons` that `ray.init` has started, and kill their descendants."""
    import ray

    with _defer_interrupts():
        descendants = []
        for daemon in daemons:
            with suppress(psutil.NoSuchProcess):
                descendants += daemon.children(recursive=True)
        ray.shutdown()
        # An agent that is still starting does not notice its parent's exit, and would never end.
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


@contextmanager
def _defer_interrupts() -> Generator[None]:
    """Raise KeyboardInterrupt at the end of the block if SIGINT or SIGTERM arrived during it."""
    received_signals = []
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda number, _frame: received_signals.append(number))
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            # None stands for a handler that native code installed, which Python cannot restore.
            signal.signal(signal_number, handler or signal.SIG_DFL)
        # This also replaces the error of a daemon that the terminal's Ctrl-C has killed.
        if received_signals:
            raise KeyboardInterrupt
