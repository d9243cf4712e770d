import tomllib

import yaml

from taxastream.core.settings import Settings
from tests.support.environment import REPOSITORY_ROOT


def read_compose_file(file_name):
    return yaml.safe_load((REPOSITORY_ROOT / "infra" / file_name).read_text())


def test_compose_publishes_console_and_monitor_on_loopback_with_a_token():
    compose = read_compose_file("compose.yaml")
    serving = Settings.model_validate(tomllib.loads(compose["configs"]["settings"]["content"])).serving
    service = compose["services"]["serve"]

    assert (serving.console, serving.monitor) == ("0.0.0.0:8765", "0.0.0.0:9464")
    assert service["ports"] == ["127.0.0.1:8765:8765", "127.0.0.1:9464:9464"]
    assert service["environment"]["TAXASTREAM_TOKEN"].startswith("${TAXASTREAM_TOKEN:?")


def test_gpu_override_reserves_all_gpus_for_the_service():
    service = read_compose_file("compose.gpu.yaml")["services"]["serve"]

    assert service["deploy"]["resources"]["reservations"]["devices"] == [
        {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
    ]
