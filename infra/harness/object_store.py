"""Runs SeaweedFS as an S3 store on loopback."""

import json
import secrets
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pyarrow.fs import S3FileSystem

from infra.harness.processes import LoggedProcess, kill_process_tree, wait_until
from infra.local_kafka import LOOPBACK, find_free_port

BUCKET = "lake"
_ACCESS_KEY = "harness"
_REGION = "us-east-1"


@dataclass(frozen=True)
class ObjectStore:
    port: int
    secret_key: str = field(repr=False)

    def get_environment(self, port: int | None = None) -> dict[str, str]:
        """Return the variables that point a client at this store, or at a proxy on `port`."""
        return {
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": _REGION,
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port or self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def upload_directory(self, directory: Path, key_prefix: str) -> None:
        filesystem = self.open_filesystem()
        for path in filter(Path.is_file, directory.rglob("*")):
            key = f"{BUCKET}/{key_prefix}/{path.relative_to(directory).as_posix()}"
            with filesystem.open_output_stream(key, compression=None) as stream:
                stream.write(path.read_bytes())

    def open_filesystem(self) -> S3FileSystem:
        return S3FileSystem(
            access_key=_ACCESS_KEY,
            secret_key=self.secret_key,
            region=_REGION,
            endpoint_override=f"http://{LOOPBACK}:{self.port}",
            allow_bucket_creation=True,
        )


@contextmanager
def run_object_store(data_directory: Path) -> Generator[ObjectStore]:
    """Yield the store once `BUCKET` exists, and kill the server after the block."""
    store = ObjectStore(find_free_port(), secrets.token_hex(16))
    data_directory.mkdir(parents=True, exist_ok=True)
    config_path = data_directory / "s3.json"
    credentials = [{"accessKey": _ACCESS_KEY, "secretKey": store.secret_key}]
    identity = {
        "name": _ACCESS_KEY,
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    config_path.write_text(json.dumps({"identities": [identity]}))
    options = {
        "dir": data_directory,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 50,
        "s3": "true",
        "s3.config": config_path,
        "s3.port": store.port,
        "s3.port.grpc": find_free_port(),
        "s3.port.iceberg": 0,
    }
    for component in ("master", "volume", "filer"):
        options[f"{component}.port"] = find_free_port()
        options[f"{component}.port.grpc"] = find_free_port()
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    server = LoggedProcess(command, data_directory / "weed.log", cwd=data_directory)

    def try_create_bucket() -> bool:
        with suppress(OSError):
            store.open_filesystem().create_dir(BUCKET)
            return True
        return False

    try:
        wait_until(try_create_bucket, server)
        yield store
    finally:
        kill_process_tree(server)
