"""check_endpoints.py ROLE,ADDRESS,METRICS_URL...: standard clients against a job that is training.

The job has a coordinator, a ps and a worker, and its secret is in GRADWELL_TOKEN.
"""

import hashlib
import importlib
import json
import os
import sys
import time
import urllib.request
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_tools import protoc
from prometheus_client.parser import text_string_to_metric_families

PROTO = Path(__file__).resolve().parents[2] / "proto"
PATIENCE_SECONDS = 30
# What must be above zero in each role.
POSITIVE = {
    "coordinator": {"leader", "step", "loss", "examples_per_second", "member_up"},
    "ps": {"shard_requests_total", "shard_updates_total", "shard_busy_seconds_total"},
    "worker": {"worker_rows_total", "worker_seconds_total"},
}


def check_metrics(role: str, url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        text = direct.open(url, timeout=PATIENCE_SECONDS).read().decode()
        families = list(text_string_to_metric_families(text))
        assert all(f.documentation and f.type in ("counter", "gauge") for f in families), text
        samples = [sample for family in families for sample in family.samples]
        assert len({(s.name, str(s.labels)) for s in samples}) == len(samples), text
        assert samples[0].labels["role"] == role
        if POSITIVE[role] <= {s.name.removeprefix("gradwell_") for s in samples if s.value > 0}:
            return
        assert time.monotonic() < deadline, text
        time.sleep(0.1)


def bearer(secret: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {hashlib.sha256(secret.encode()).hexdigest()}")]


def check_grpc(role: str, address: str, leader: str) -> None:
    messages = importlib.import_module("gradwell_pb2")
    stubs = importlib.import_module("gradwell_pb2_grpc")
    channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING

    status = stubs.MonitorStub(channel).Status
    link = importlib.import_module("ps_pb2_grpc").ParameterServerStub(channel).PushPull
    for metadata in ([], bearer("another secret")):
        calls = (
            status.future(messages.StatusRequest(), metadata=metadata),
            link(iter([]), metadata=metadata),
        )
        assert [call.code() for call in calls] == [grpc.StatusCode.UNAUTHENTICATED] * 2

    proof = bearer(os.environ["GRADWELL_TOKEN"])
    assert link(iter([]), metadata=proof).code() == grpc.StatusCode.UNAUTHENTICATED
    reply = status(messages.StatusRequest(), metadata=proof)
    assert reply.member == f"{role} 0"
    if address == leader:
        assert json.loads(reply.job_json)["step"] > 0
    else:
        assert (reply.job_json, reply.ask) == ("", leader)


def main(members: list[list[str]]) -> None:
    outputs = ["--python_out=.", "--grpc_python_out=."]
    files = [path.name for path in PROTO.glob("*.proto")]
    assert protoc.main(["protoc", f"-I{PROTO}", *outputs, *files]) == 0
    sys.path.insert(0, ".")
    leader = next(address for role, address, _ in members if role == "coordinator")
    for role, address, url in members:
        check_metrics(role, url)
        check_grpc(role, address, leader)


if __name__ == "__main__":
    main([word.split(",") for word in sys.argv[1:]])
