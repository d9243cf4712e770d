"""Every use of Ray's private API. Check this module first when upgrading Ray.

Each Ray worker imports it as it starts, so the imports are inside the functions.
"""

from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

LOOPBACK_SETUP_HOOK = f"{__name__}.bind_replicas_to_loopback"


def bind_replicas_to_loopback() -> None:
    """Make the Serve replicas of this worker process listen on loopback only.

    Every replica opens a gRPC port on all addresses, and Ray has no setting for that.
    """
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def add_loopback_port(grpc_server: Any, address: str) -> int:
        return add_port(grpc_server, address.replace("[::]:", "127.0.0.1:"))

    tls_utils.add_port_to_grpc_server = add_loopback_port


@contextmanager
def block_ray_sigterm_handler() -> Generator[None]:
    """Keep `ray.init` from installing its SIGTERM handler, which kills the raylet and orphans its agents."""
    from ray._private import utils

    with _disable_functions(utils, "set_sigterm_handler"):
        yield


@contextmanager
def skip_unused_daemons() -> Generator[None]:
    """Keep the nodes started in the block from launching two processes that a private cluster never uses.

    They are the autoscaler's monitor and the log monitor, which forwards output to drivers. Each takes about
    90 MB and most of a second of CPU time, and `ray.init` has no option for them. The dashboard process is
    unused too, but without it the dashboard agent logs an error every second.
    """
    from ray._private.node import Node

    with _disable_functions(Node, "start_monitor", "start_log_monitor"):
        yield


@contextmanager
def _disable_functions(owner: object, *function_names: str) -> Generator[None]:
    """Replace functions of the module or class `owner` with no-ops. Raises if Ray has renamed one."""
    with ExitStack() as stack:
        for function_name in function_names:
            stack.callback(setattr, owner, function_name, getattr(owner, function_name))
            setattr(owner, function_name, lambda *_, **__: None)
        yield


def create_lean_trainer(
    train_function: Callable[[dict[str, Any]], None], *, is_cluster_shared: bool, **trainer_options: Any
) -> Any:
    """Return a `DataParallelTrainer` without its unused helper processes, which take seconds to start."""
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    # Members read their images themselves.
    unused_callback_types: tuple[type, ...] = (DatasetsCallback,)
    if not is_cluster_shared:
        # A private cluster ends with the job, so no placement group is left to clean up.
        unused_callback_types += (PlacementGroupCleanerCallback,)

    class LeanTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, unused_callback_types)]

    return LeanTrainer(train_function, **trainer_options)
