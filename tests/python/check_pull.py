"""check_pull.py GRADWELL ADDRESS...: a client generated from proto/ pulls weights from a running job.

The job has no worker just now, so its weights are those of the last checkpoint in `model`.
"""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
from grpc_tools import protoc

PROTO = Path(__file__).resolve().parents[2] / "proto"
PATIENCE_SECONDS = 30

gradwell, *addresses = sys.argv[1:]
outputs = ["--python_out=.", "--grpc_python_out=."]
assert protoc.main(["protoc", f"-I{PROTO}", *outputs, "gradwell.proto"]) == 0
sys.path.insert(0, ".")
messages = importlib.import_module("gradwell_pb2")
stubs = importlib.import_module("gradwell_pb2_grpc")


def pull(address, name, ids=(), secret=os.environ["GRADWELL_TOKEN"]):
    proof = [("authorization", f"Bearer {hashlib.sha256(secret.encode()).hexdigest()}")]
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        request = messages.PullRequest(name=name, ids=ids)
        replies = list(stubs.VariablesStub(channel).Pull(request, metadata=proof))
    values = np.frombuffer(b"".join(reply.values for reply in replies), "<f4")
    return values.reshape(replies[0].shape), min(reply.global_step for reply in replies)


def inspect(*flags):
    command = [gradwell, "inspect", "--model_dir", "model", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def refusal(*args, **keys):
    try:
        pull(*args, **keys)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    raise AssertionError(f"{args} was served")


saved = inspect()
assert {tensor["kind"] for tensor in saved["tensors"]} == {"dense", "table"}
for tensor in saved["tensors"]:
    name, stored = tensor["name"], inspect("--tensor", tensor["name"])
    expected = np.array(stored["values"], "f4").reshape(tensor["shape"])
    ids = stored.get("ids", [])
    if ids:
        # In any order, and with repeats.
        order = np.random.default_rng(1).integers(len(ids), size=3 * len(ids))
        ids, expected = [ids[at] for at in order], expected[order]
    for address in addresses:
        values, step = pull(address, name, ids)
        assert np.array_equal(values, expected), (name, address)
        assert step <= saved["global_step"]

deadline = time.monotonic() + PATIENCE_SECONDS
while pull(addresses[0], "wide/bias")[1] != saved["global_step"]:
    assert time.monotonic() < deadline

first = addresses[0]
unseen = pull(first, "rows", [-7, -7, 10**15])[0]
assert np.array_equal(unseen[0], unseen[1]) and not np.array_equal(unseen[0], unseen[2])
assert refusal(first, "rows", [1], secret="another").startswith("UNAUTHENTICATED")
assert refusal(first, "wide/kernal") == 'NOT_FOUND: the model has no wide/kernal; did you mean "wide/kernel"?'
assert refusal(first, "rows").startswith("INVALID_ARGUMENT: rows is a table")
assert refusal(first, "wide/bias", [1]).startswith("INVALID_ARGUMENT: wide/bias is a dense variable")
assert "at most 65536" in refusal(first, "rows", range(65537))
assert "at most 16384" in refusal(first, "rows", range(16385))
