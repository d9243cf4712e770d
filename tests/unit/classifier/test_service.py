"""The driver of `serve`. Stubs replace Ray, so no cluster is started."""

import shutil
import signal
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream_services.classifier import service
from taxastream_services.classifier.plan import ServicePlan
from tests.support.signals import restore_signal_handlers_and_environment


def send_sigint(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("is_started", [False, True], ids=["while-starting", "while-draining"])
def test_interrupt_deletes_the_application_from_a_shared_cluster(is_started, workspace, monkeypatch):
    application_names = set()

    def run_application(_application, name, **_):
        application_names.add(name)
        if not is_started:
            send_sigint()
        return SimpleNamespace(drain_pipelines=SimpleNamespace(remote=send_sigint))

    serve = SimpleNamespace(start=lambda **_: None, run=run_application, delete=application_names.remove)
    app_module = SimpleNamespace(build_application=lambda _: None)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=serve))
    monkeypatch.setitem(sys.modules, "ray.exceptions", SimpleNamespace(RayError=RuntimeError))
    monkeypatch.setitem(sys.modules, "taxastream_services.classifier.app", app_module)
    monkeypatch.setenv("RAY_ADDRESS", "shared")
    monkeypatch.setattr(service, "open_ray_session", nullcontext)
    # The first Ctrl-C arrives once the service is running, and the second while it drains.
    monkeypatch.setattr(service, "run_retraining_scheduler", lambda _: nullcontext(send_sigint()))
    (workspace / SETTINGS_FILE).write_text('serving.console = ""')

    with restore_signal_handlers_and_environment():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            service.run_service(ServicePlan(Workspace.open(workspace), "default"))

    assert application_names == set()


def test_workspace_copy_has_another_application_name(tmp_path):
    original_name = service.compute_application_name(Workspace.open(tmp_path / "original"))
    shutil.copytree(tmp_path / "original", tmp_path / "copy")

    assert service.compute_application_name(Workspace.open(tmp_path / "copy")) != original_name
    assert service.compute_application_name(Workspace.open(tmp_path / "original")) == original_name
