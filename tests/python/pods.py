"""Stands in for a Kubernetes node: runs a manifest's containers in network namespaces.

Each pod gets an address, a host name, its manifest's environment, user and CPU limit. Names come from
a private /etc/hosts, and appear only when the test publishes them. The volume belongs to root and
gets no fsGroup, as a ReadWriteMany volume does by default.
"""

import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from harness.programs import BINARY, PATIENCE_SECS, ROOT, wait_until

SUBNET = "10.78.0"
SERVING = b"\x08\x01"
VOLUME = Path("/mnt/models")
# What the Dockerfile gives a container, in a place that its user can read.
IMAGE = Path("/run/image")
[IMAGE_USER] = re.findall(r"^USER (\d+):", (ROOT / "Dockerfile").read_text(), re.MULTILINE)

# The files in which a container finds its CPU limit, in both versions of cgroups.
ENTER_POD = """
hostname "$1"
mount -t tmpfs none /sys/fs/cgroup
for group in $(cut -d: -f3- /proc/self/cgroup); do
  mkdir -p "/sys/fs/cgroup/cpu$group" "/sys/fs/cgroup$group"
  echo "$2" >"/sys/fs/cgroup/cpu$group/cpu.cfs_quota_us"
  echo 100000 >"/sys/fs/cgroup/cpu$group/cpu.cfs_period_us"
  echo "$2 100000" >"/sys/fs/cgroup$group/cpu.max"
  echo cpu >"/sys/fs/cgroup$group/cgroup.controllers"
done
shift 2
exec "$@"
"""


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def isolate() -> None:
    """Runs this program again in namespaces of its own, whose processes all end with it."""
    if sys.argv[1:] != ["--isolated"] or os.getpid() != 1:
        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
        os.execvp("unshare", [*unshare, sys.executable, "-B", sys.argv[0], "--isolated"])


@dataclass
class Template:
    """One pod, as its controller would create it."""

    hostname: str
    dns_name: str
    spec: dict[str, Any]
    env: dict[str, str]
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def container(self) -> dict[str, Any]:
        return self.spec["containers"][0]

    def as_user_of(self, container: dict[str, Any]) -> list[str]:
        """The start of a command that runs with this container's user and capabilities."""
        context = self.spec["securityContext"] | container["securityContext"]
        user = int(context.get("runAsUser", IMAGE_USER))
        assert user != 0 or not context["runAsNonRoot"], "the kubelet would refuse it"
        assert context["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in context["capabilities"].get("add", []))
        identity = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return ["setpriv", *identity, f"--bounding-set=-all{added}"]


@dataclass
class Pod:
    template: Template
    number: int
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def address(self) -> str:
        return f"{SUBNET}.{self.number}"

    def log(self) -> str:
        return self.log_file.read_text()

    def wait_for(self, pattern: str) -> None:
        wait_until(f"{self.log_file.name} to say {pattern}", lambda: re.search(pattern, self.log()))

    def exits(self, code: int) -> None:
        actual = self.process.wait(PATIENCE_SECS)
        assert actual == code, f"{self.log_file.name} exited with {actual}, not {code}"

    def passes(self, probe: str) -> bool:
        """As the kubelet asks: by address, in the clear, and without the secret."""
        target = f"{self.address}:{self.template.container[probe]['grpc']['port']}"
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", 5) == SERVING
            except grpc.RpcError:
                return False


class Node:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.secrets = {("gradwell", "token"): secrets.token_hex(32)}
        self.names: dict[str, str] = {}
        self.numbers = itertools.count(2)
        for folder in ["/run", "/mnt"]:
            run(f"mount -t tmpfs -o mode=755 none {folder}")
        for folder in ["configs", "data"]:
            shutil.copytree(ROOT / folder, IMAGE / folder)
        shutil.copy(BINARY, IMAGE / "gradwell")
        run(f"chmod -R a+rX {IMAGE}")
        for name, text in [("hosts", ""), ("nsswitch.conf", "hosts: files\n")]:
            (scratch / name).write_text(text)
            run(f"mount --bind {scratch / name} /etc/{name}")
        run("ip link add pods type bridge")
        run(f"ip address add {SUBNET}.1/24 dev pods")
        run("ip link set pods up")

    def new_volume(self) -> None:
        shutil.rmtree(VOLUME, ignore_errors=True)
        VOLUME.mkdir(0o755)

    def start(self, template: Template, flags: list[str]) -> Pod:
        number = next(self.numbers)
        space = f"pod{number}"
        run(f"ip netns add {space}")
        run(f"ip link add {space} type veth peer name eth0 netns {space}")
        run(f"ip link set {space} master pods up")
        run(f"ip -n {space} address add {SUBNET}.{number}/24 dev eth0")
        for device in ["lo", "eth0"]:
            run(f"ip -n {space} link set {device} up")

        for first in template.spec.get("initContainers", []):
            assert first["volumeMounts"] == template.container["volumeMounts"]
            subprocess.run([*template.as_user_of(first), *first["command"]], check=True)

        container = template.container
        env = {"PATH": os.environ["PATH"], "HOSTNAME": template.hostname, **template.env}
        for variable in container["env"]:
            if source := variable["valueFrom"].get("secretKeyRef"):
                env[variable["name"]] = self.secrets[source["name"], source["key"]]
            else:
                path = variable["valueFrom"]["fieldRef"]["fieldPath"]
                [label] = re.findall(r"^metadata\.labels\['(.+)'\]$", path)
                env[variable["name"]] = template.labels[label]
        args = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], arg) for arg in container["args"]]
        quota = int(container["resources"]["limits"]["cpu"]) * 100_000
        enter = ["ip", "netns", "exec", space, "unshare", "--uts", "sh", "-ec", ENTER_POD, "sh"]
        program = [*template.as_user_of(container), IMAGE / "gradwell"]
        command = [*enter, template.hostname, str(quota), *program, *args, *flags]
        log_file = self.scratch / f"{template.hostname}.{number}.log"
        with log_file.open("wb") as log:
            process = subprocess.Popen(command, cwd=IMAGE, env=env, stdout=log, stderr=log)
        return Pod(template, number, process, log_file)

    def publish(self, *pods: Pod) -> None:
        self.names.update({pod.template.dns_name: pod.address for pod in pods})
        lines = [f"{address} {name}\n" for name, address in self.names.items()]
        (self.scratch / "hosts").write_text("".join(lines))

    def lose(self, pod: Pod) -> None:
        """As when a machine dies: nobody is told, and the name keeps its stale address."""
        run(f"ip link delete pod{pod.number}")
        pod.process.kill()
        pod.process.wait()


def tfjob_templates(job: dict[str, Any]) -> dict[str, Template]:
    name, replicas = job["metadata"]["name"], job["spec"]["tfReplicaSpecs"]
    cluster, pods = {}, {}
    for kind, replica in replicas.items():
        role = kind.lower()
        pod = replica["template"]["spec"]
        [container] = [c for c in pod["containers"] if c["name"] == "tensorflow"]
        [port] = [p["containerPort"] for p in container["ports"] if p["name"] == "tfjob-port"]
        indexes = range(replica["replicas"])
        cluster[role] = [f"{name}-{role}-{index}.default.svc:{port}" for index in indexes]
        pods[role] = pod
    templates = {}
    for role, addresses in cluster.items():
        for index, own in enumerate(addresses):
            config: dict[str, Any] = {"task": {"type": role, "index": index}}
            if not job["spec"].get("enableDynamicWorker"):
                config |= {"cluster": cluster, "environment": "cloud"}
            elif role == "ps":
                config["cluster"] = {"worker": {}, "ps": [own]}
            else:
                config["cluster"] = {"worker": {str(index): own}, "ps": cluster["ps"]}
            env = {"TF_CONFIG": json.dumps(config)}
            template = Template(f"{name}-{role}-{index}", own.split(":")[0], pods[role], env)
            templates[f"{role}-{index}"] = template
    return templates


def indexed_templates(service: dict[str, Any], *jobs: dict[str, Any]) -> dict[str, Template]:
    templates = {}
    for job in jobs:
        pod, name = job["spec"]["template"], job["metadata"]["name"]
        # Without these the pods would get no names.
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert service["metadata"]["name"] == pod["spec"]["subdomain"]
        assert job["spec"]["parallelism"] == job["spec"]["completions"]
        for index in range(job["spec"]["completions"]):
            hostname, env = f"{name}-{index}", {"JOB_COMPLETION_INDEX": str(index)}
            dns_name = f"{hostname}.{pod['spec']['subdomain']}"
            template = Template(hostname, dns_name, pod["spec"], env)
            templates[hostname.split("-", 1)[1]] = template
    return templates


def jobset_templates(jobset: dict[str, Any]) -> dict[str, Template]:
    name, templates = jobset["metadata"]["name"], {}
    assert jobset["spec"]["network"]["enableDNSHostnames"]
    for replicated in jobset["spec"]["replicatedJobs"]:
        role, job = replicated["name"], replicated["template"]["spec"]
        assert replicated["replicas"] == 1 and job["parallelism"] == job["completions"]
        labels = {"jobset.sigs.k8s.io/replicatedjob-name": role}
        for index in range(job["completions"]):
            hostname, env = f"{name}-{role}-0-{index}", {"JOB_COMPLETION_INDEX": str(index)}
            template = Template(hostname, f"{hostname}.{name}", job["template"]["spec"], env, labels)
            templates[f"{role}-{index}"] = template
    return templates
