"""Checks the deployment files with their validators, and starts nothing. See docs/containers.md."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import kubernetes_validate
import yaml

_INFRA_DIRECTORY = Path(__file__).resolve().parent
_KUBERNETES_VERSION = "1.34"
_VALIDATOR_COMMANDS = [
    ["hadolint", "Dockerfile"],
    ["docker-compose", "--file", "compose.yaml", "config", "--quiet"],
    ["docker-compose", "--file", "compose.yaml", "--file", "compose.gpu.yaml", "config", "--quiet"],
    # A full check would look for the token file, which exists only in the container.
    ["promtool", "check", "config", "--syntax-only", "prometheus/prometheus.yaml"],
    ["promtool", "check", "rules", "--lint-fatal", "prometheus/alerts.yaml"],
    ["promtool", "test", "rules", "prometheus/alerts_test.yaml"],
]

CrdSchemas = dict[tuple[str, str], dict[str, Any]]
"""JSON schemas by (apiVersion, kind)."""


def run_validator(command: list[str]) -> list[str]:
    """Return the problems that `command` reports, or an empty list if it succeeds."""
    if not shutil.which(command[0]):
        return [f"{command[0]} is not on PATH."]
    environment = os.environ | {"TAXASTREAM_TOKEN": "unused"}
    result = subprocess.run(command, cwd=_INFRA_DIRECTORY, env=environment, capture_output=True, text=True)
    if result.returncode:
        return [f"Exit status {result.returncode}.\n{result.stdout}{result.stderr}"]
    return []


def read_crd_schemas(crd_directory: Path) -> CrdSchemas:
    schemas = {}
    for crd_path in crd_directory.glob("ray.io_*.yaml"):
        spec = yaml.safe_load(crd_path.read_text())["spec"]
        kind = spec["names"]["kind"]
        for version in spec["versions"]:
            api_version = f"{spec['group']}/{version['name']}"
            schemas[api_version, kind] = forbid_unknown_fields(version["schema"]["openAPIV3Schema"])
    return schemas


def forbid_unknown_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `schema` that rejects misspelled field names, as kubectl does."""
    strict_schema = dict(schema)
    if "properties" in schema:
        properties = schema["properties"]
        strict_schema["properties"] = {name: forbid_unknown_fields(properties[name]) for name in properties}
        allows_unknown_fields = schema.get("x-kubernetes-preserve-unknown-fields", False)
        strict_schema.setdefault("additionalProperties", allows_unknown_fields)
    if "items" in schema:
        strict_schema["items"] = forbid_unknown_fields(schema["items"])
    return strict_schema


def find_manifest_problems(manifest_path: Path, crd_schemas: CrdSchemas) -> Iterator[str]:
    try:
        documents = list(yaml.safe_load_all(manifest_path.read_text()))
    except yaml.YAMLError as error:
        yield str(error)
        return
    for document in documents:
        api_version = document["apiVersion"]
        kind = document["kind"]
        if schema := crd_schemas.get((api_version, kind)):
            for error in jsonschema.Draft4Validator(schema).iter_errors(document):
                yield f"{kind} {error.json_path}: {error.message}"
        elif api_version.startswith("ray.io/"):
            yield f"The CRD directory has no {kind} of {api_version}."
        else:
            try:
                kubernetes_validate.validate(document, _KUBERNETES_VERSION, strict=True)
            except (kubernetes_validate.ValidationError, kubernetes_validate.SchemaNotFoundError) as error:
                yield f"{kind}: {error.message}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crd_directory", type=Path, help="ray-operator/config/crd/bases of KubeRay 1.8")
    crd_schemas = read_crd_schemas(parser.parse_args().crd_directory)
    problems_by_check = {" ".join(command): run_validator(command) for command in _VALIDATOR_COMMANDS}
    for manifest_path in sorted(_INFRA_DIRECTORY.glob("kuberay/*.yaml")):
        check_name = f"kuberay/{manifest_path.name}"
        problems_by_check[check_name] = list(find_manifest_problems(manifest_path, crd_schemas))
    for check_name, problems in problems_by_check.items():
        status = "FAILED" if problems else "ok"
        print(f"{status:7}{check_name}", *problems, sep="\n")
    sys.exit(any(problems_by_check.values()))


if __name__ == "__main__":
    main()
