"""Trains each job of configs/kubernetes in its pods' environments, under a cluster's faults.

Needs root, iproute2 and the release build.
"""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from harness.programs import BINARY, ROOT, wait_until
from pods import (
    Node,
    Pod,
    Template,
    indexed_templates,
    isolate,
    jobset_templates,
    tfjob_templates,
)

ROWS = 2 * 32561
# In sync mode the weights prove that every row counted once, whatever happened on the way.
JOB = [f"--set=train.{key}" for key in ["mode=sync", "batches_per_step=3", "epochs=2"]]
PACE = ["train.step_delay_ms=25", "log.every_secs=0.1", "checkpoint.every_secs=0.3"]
FLAGS = [*JOB, *(f"--set={key}" for key in PACE), "--log_level=debug"]
TRAINING = r"step [1-9].*examples/s"


def load(name: str) -> list[dict[str, Any]]:
    return list(yaml.safe_load_all((ROOT / "configs" / "kubernetes" / name).read_text()))


def model_dir(pod: Pod) -> Path:
    container = pod.template.container
    [path] = [arg.split("=")[1] for arg in container["args"] if arg.startswith("--model_dir=")]
    assert Path(path).is_relative_to(container["volumeMounts"][0]["mountPath"])
    return Path(path)


def start_with_late_names(node: Node, templates: dict[str, Template]) -> dict[str, Pod]:
    pods = {name: node.start(template, FLAGS) for name, template in templates.items()}
    for name, pod in pods.items():
        wait_until(f"{name}'s startup probe", partial(pod.passes, "startupProbe"))
    pods["worker-0"].wait_for("does not resolve")
    pods["worker-0"].wait_for(r"compute threads: 1\b")
    node.publish(*pods.values())
    pods["worker-0"].wait_for(TRAINING)
    assert all(pod.passes("livenessProbe") for pod in pods.values())
    return pods


def recreate(node: Node, pods: dict[str, Pod], name: str) -> None:
    pods[name] = node.start(pods[name].template, FLAGS)
    pods[name].wait_for("listening on")
    node.publish(pods[name])


def finish(pods: dict[str, Pod], weights: str) -> dict[str, Any]:
    for pod in pods.values():
        pod.exits(0)
    summary = json.loads((model_dir(pods["worker-0"]) / "summary.json").read_text())
    assert (summary["status"], summary["rows_trained"]) == ("finished", ROWS), summary
    assert summary["weights_sha256"] == weights, summary
    return summary


def a_lost_ps_returns_on_a_new_address(node: Node, weights: str) -> None:
    pods = start_with_late_names(node, tfjob_templates(*load("tfjob.yaml")))
    folder = model_dir(pods["worker-0"])
    wait_until("a checkpoint", lambda: any(folder.glob("checkpoints/*/manifest.json")))
    node.lose(pods["ps-0"])
    recreate(node, pods, "ps-0")
    assert finish(pods, weights)["recoveries"] >= 1


def workers_come_and_go(node: Node, weights: str) -> None:
    [job] = load("tfjob-elastic.yaml")
    pods = start_with_late_names(node, tfjob_templates(job))
    job["spec"]["tfReplicaSpecs"]["Worker"]["replicas"] += 1
    added = node.start(tfjob_templates(job)["worker-2"], FLAGS)
    node.publish(added)
    added.wait_for("pushing step")
    added.process.terminate()
    added.exits(143)
    assert finish(pods, weights)["recoveries"] == 0


def an_evicted_leader_returns_on_a_new_address(node: Node, weights: str) -> None:
    pods = start_with_late_names(node, indexed_templates(*load("indexed-jobs.yaml")))
    pods["worker-0"].process.terminate()
    pods["worker-0"].exits(143)
    recreate(node, pods, "worker-0")
    finish(pods, weights)


def a_killed_worker_of_a_jobset_is_replaced(node: Node, weights: str) -> None:
    pods = start_with_late_names(node, jobset_templates(*load("jobset.yaml")))
    pods["worker-1"].process.kill()
    pods["worker-1"].process.wait()
    recreate(node, pods, "worker-1")
    assert finish(pods, weights)["recoveries"] == 0


def undisturbed_weights(folder: Path) -> str:
    command = [BINARY, "--config=configs/census.json", f"--model_dir={folder}", *JOB]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return json.loads((folder / "summary.json").read_text())["weights_sha256"]


def main() -> None:
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        node, weights = Node(scratch), undisturbed_weights(scratch / "undisturbed")
        for scenario in [
            a_lost_ps_returns_on_a_new_address,
            workers_come_and_go,
            an_evicted_leader_returns_on_a_new_address,
            a_killed_worker_of_a_jobset_is_replaced,
        ]:
            print(scenario.__name__, flush=True)
            node.new_volume()
            try:
                scenario(node, weights)
            except Exception:
                for log in sorted(scratch.glob("*.log")):
                    lines = [line for line in log.read_text().splitlines() if "step " not in line]
                    print(f"--- {log.name}", *lines[-20:], sep="\n")
                raise
            for log in scratch.glob("*.log"):
                log.unlink()


if __name__ == "__main__":
    main()
