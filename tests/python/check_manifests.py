"""Checks configs/kubernetes against the types that Kubernetes and Kubeflow publish."""

import re
import sys
from pathlib import Path
from typing import Any

import yaml
from kubeflow.training import models as kubeflow
from kubernetes.client import models as kubernetes

MANIFESTS = Path(__file__).resolve().parents[2] / "configs" / "kubernetes"
KINDS = {
    ("v1", "PersistentVolumeClaim"): "V1PersistentVolumeClaim",
    ("v1", "Service"): "V1Service",
    ("batch/v1", "Job"): "V1Job",
    ("kubeflow.org/v1", "TFJob"): "KubeflowOrgV1TFJob",
}
SCALARS = {"str": str, "int": int, "bool": bool}


def build(value: Any, kind: str, where: str) -> Any:
    """Unlike the clients' own reader, this refuses unknown fields and converts nothing."""
    if kind == "object":
        return value
    if kind in SCALARS:
        if type(value) is not SCALARS[kind]:
            raise ValueError(f"{where} is {value!r}, not a {kind}")
        return value
    if items := re.fullmatch(r"list\[(.+)\]", kind):
        if not isinstance(value, list):
            raise ValueError(f"{where} is {value!r}, not a list")
        return [build(item, items[1], f"{where}[{at}]") for at, item in enumerate(value)]
    if items := re.fullmatch(r"dict\(str, (.+)\)", kind):
        return {key: build(item, items[1], f"{where}.{key}") for key, item in value.items()}
    model = getattr(kubernetes, kind, None) or getattr(kubeflow, kind)
    attributes = {key: attribute for attribute, key in model.attribute_map.items()}
    fields = {}
    for key, item in value.items():
        if key not in attributes:
            raise ValueError(f"{where}.{key} is no field of {kind}")
        attribute = attributes[key]
        fields[attribute] = build(item, model.openapi_types[attribute], f"{where}.{key}")
    # The constructor refuses a missing required field.
    return model(**fields)


def check(text: str, name: str) -> None:
    for document in yaml.safe_load_all(text):
        build(document, KINDS[document["apiVersion"], document["kind"]], name)


def main() -> None:
    for path in sorted(MANIFESTS.glob("*.yaml")):
        check(path.read_text(), path.name)
        print(f"{path.name} is valid")
    good = (MANIFESTS / "tfjob.yaml").read_text()
    for old, new in [("livenessProbe", "livenesProbe"), ("replicas: 1", "replicas: '1'")]:
        try:
            check(good.replace(old, new), "spoilt")
        except ValueError:
            continue
        sys.exit(f"the check missed {new}")


if __name__ == "__main__":
    main()
