"""Checks configs/kubernetes against the types that Kubernetes and Kubeflow publish, and the image."""

import itertools
import re
import sys
from pathlib import Path
from typing import Any

import yaml
from kubeflow.training import models as kubeflow
from kubeflow_trainer_api.models import JobsetV1alpha2JobSet
from kubernetes.client import models as kubernetes

ROOT = Path(__file__).resolve().parents[2]
MANIFESTS = ROOT / "configs" / "kubernetes"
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


def require_kept(value: Any, kept: Any, where: str) -> None:
    """JobSet's reader refuses wrong types, but drops unknown fields in silence."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in kept:
                raise ValueError(f"{where}.{key} is no field")
            require_kept(item, kept[key], f"{where}.{key}")
    elif isinstance(value, list):
        for at, item in enumerate(value):
            require_kept(item, kept[at], f"{where}[{at}]")


def check_image() -> None:
    """There is no container engine here, so this only reads the last stage."""
    stage = (ROOT / "Dockerfile").read_text().split("\nFROM ")[-1]
    assert re.search(r"apt-get install .*ca-certificates", stage), "https needs authorities"
    [user] = re.findall(r"^USER (\d+):", stage, re.MULTILINE)
    assert re.search(rf"useradd --uid {user} .*--create-home", stage), "caches need a home"


def check(text: str, name: str) -> None:
    for document in yaml.safe_load_all(text):
        kind = document["apiVersion"], document["kind"]
        if kind == ("jobset.x-k8s.io/v1alpha2", "JobSet"):
            require_kept(document, JobsetV1alpha2JobSet.from_dict(document).to_dict(), name)
        else:
            build(document, KINDS[kind], name)


def main() -> None:
    for path in sorted(MANIFESTS.glob("*.yaml")):
        check(path.read_text(), path.name)
        print(f"{path.name} is valid")
    mistakes = [("livenessProbe", "livenesProbe"), ("replicas: 1", "replicas: '1'")]
    for name, (old, new) in itertools.product(["tfjob.yaml", "jobset.yaml"], mistakes):
        try:
            check((MANIFESTS / name).read_text().replace(old, new), "spoilt")
        except ValueError:
            continue
        sys.exit(f"the check missed {new} in {name}")
    check_image()


if __name__ == "__main__":
    main()
