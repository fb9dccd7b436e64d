"""Data and model_dir on a real S3 server, and web identity against a mock."""

import json
import ssl
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from harness import seaweed
from harness.namespaces import enter_own_network
from harness.nodes import free_addresses
from harness.programs import (
    BINARY,
    PATIENCE_SECS,
    ROOT,
    checked_binary,
    clean_up_on_sigterm,
    wait_until,
)
from harness.seaweed import BUCKET

ROWS, EPOCHS = 500, 4
started = []
CENSUS = f"--config {ROOT}/configs/census.json --set train.mode=sync --set train.max_steps=30"


class Run:
    """One gradwell command. A variable given as "" counts as not set."""

    def __init__(self, words, **variables):
        self.output = Path(tempfile.mkdtemp(dir=folder))
        environment = server.environment | {"TMPDIR": str(folder)} | variables
        with open(self.output / "out", "w") as out, open(self.output / "log", "w") as log:
            self.process = subprocess.Popen(
                [binary, *words.split()], cwd=folder, env=environment, stdout=out, stderr=log
            )
        started.append(self.process)

    def log(self):
        return (self.output / "log").read_text()

    def wait_for(self, what, has_happened):
        wait_until(what, lambda: has_happened() or self.process.poll() is not None)
        assert has_happened(), f"no sign of {what}:\n{self.log()}"

    def exits(self, code, words=""):
        assert self.process.wait(PATIENCE_SECS) == code and words in self.log(), self.log()
        return (self.output / "out").read_text()


def summary(model_dir):
    return json.loads(server.read(f"{model_dir}/summary.json"))


def every_row_counts_once_across_a_restart_of_the_server():
    rows = folder / "rows.csv"
    rows.write_text("id,target\n" + "".join(f"{row},1000000\n" for row in range(ROWS)))
    server.upload(rows, f"{BUCKET}/rows/day=1/rows.csv")
    model, data = f"{BUCKET}/runs/count", f"{BUCKET}/rows/*/*.csv"
    job = (
        f"--config {ROOT}/configs/count_rows.json --model_dir {model} --set data.train={data}"
        f" --set train.epochs={EPOCHS} --set train.step_delay_ms=2 --set checkpoint.every_steps=400"
    )
    # Without either cache, the workers need the server for every task.
    run = Run(f"launch --ps 1 --workers 2 {job}", GRADWELL_CACHE_MB="0", GRADWELL_S3_CACHE_MB="0")
    run.wait_for("a checkpoint", lambda: "saved checkpoint" in run.log())
    server.kill()
    run.wait_for("a wait", lambda: "for the server of s3://bucket" in run.log())
    server.start()
    run.exits(0)
    visits = Run(f"predict --model_dir {model} {data}").exits(0).split()[1:]
    assert [float(count) for count in visits] == [EPOCHS] * ROWS
    assert summary(model)["rows_trained"] == ROWS * EPOCHS


def every_command_takes_a_remote_model_dir():
    model = f"{BUCKET}/runs/census"
    Run(f"{CENSUS} --model_dir local --set train.batches_per_step=2").exits(0)
    Run(f"launch --ps 1 --workers 2 --evaluator {CENSUS} --model_dir {model}/").exits(0)
    local = json.loads((folder / "local/summary.json").read_text())
    assert summary(model)["weights_sha256"] == local["weights_sha256"]
    for command in "eval", "inspect --tensor deep/output/bias":
        remote = Run(f"{command} --model_dir {model}").exits(0)
        assert remote == Run(f"{command} --model_dir local").exits(0)
    for name, place in ("a", model), ("b", "local"):
        Run(f"export --model_dir {place} --format onnx --output {name}.onnx").exits(0)
    assert (folder / "a.onnx").read_bytes() == (folder / "b.onnx").read_bytes()
    assert "has finished" in Run(f"check {CENSUS} --model_dir {model}").exits(0)
    listing = server.read(BUCKET).decode()
    for name in "scores/", "report.html", "events.out.tfevents":
        assert f"runs/census/{name}" in listing, listing
    assert "runs/census/leaders/000001.lock" not in listing

    Run(
        f"{CENSUS} --model_dir {model}-2 --set warm_start.from={model} --set train.max_steps=0"
    ).exits(0)
    assert summary(f"{model}-2")["eval"] == local["eval"]

    curves = server.read(f"{model}/metrics.jsonl")
    Run(f"{CENSUS} --model_dir {model} --set train.max_steps=40").exits(0, "resuming from")
    longer = server.read(f"{model}/metrics.jsonl")
    assert longer.startswith(curves) and len(longer) > len(curves) > 0


def a_model_dir_is_refused_while_its_leader_lives():
    job = f"{CENSUS} --model_dir {BUCKET}/runs/held"
    first = Run(f"{job} --set train.step_delay_ms=60000")
    first.wait_for("a claim", lambda: "initialising the weights" in first.log())
    Run(job).exits(2, "in use by another job")
    first.process.kill()
    Run(job).exits(0)


def mistakes_are_named():
    job = f"{CENSUS} --model_dir {BUCKET}/runs/never"
    Run(job, AWS_SECRET_ACCESS_KEY="wrong").exits(2, "SignatureDoesNotMatch")
    Run(job, AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="").exits(2, "no credentials for S3")
    unsigned = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SKIP_SIGNATURE": "true"}
    Run(job, **unsigned).exits(2, "AccessDenied")
    Run("eval --model_dir s3://nowhere/run").exits(2, "the bucket does not exist")
    nobody = f"http://{free_addresses(1)[0]}"
    Run(job, AWS_ENDPOINT_URL=nobody, GRADWELL_S3_RETRY_SECS="1").exits(138, "stayed away for 1 s")


def web_identity_is_exchanged_for_keys():
    exchanges, signatures = [], []

    class Mock(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def do_POST(self):
            form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            exchanges.append(parse_qs(urlsplit(self.path).query) | parse_qs(form))
            self.answer(
                200,
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
                "<AccessKeyId>LENT</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
                "<SessionToken>session</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
                "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
            )

        def do_GET(self):
            signatures.append((self.headers["Authorization"], self.headers["X-Amz-Security-Token"]))
            self.answer(404, "<Error><Code>NoSuchKey</Code></Error>")

        def log_message(self, *_):
            pass

    certs = folder / "certs"
    subprocess.run(
        [ROOT / "scripts/make-certs", certs, "127.0.0.1"], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certs / "tls.crt", certs / "tls.key")
    mock = ThreadingHTTPServer(("127.0.0.1", 0), Mock)
    mock.socket = tls.wrap_socket(mock.socket, server_side=True)
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    (folder / "token").write_text("a.pods.token")
    endpoint, role = f"https://127.0.0.1:{mock.server_port}", "arn:aws:iam::1:role/trainer"
    Run(
        f"eval --model_dir {BUCKET}/run",
        AWS_ACCESS_KEY_ID="",
        AWS_SECRET_ACCESS_KEY="",
        AWS_WEB_IDENTITY_TOKEN_FILE="token",
        AWS_ROLE_ARN=role,
        AWS_ENDPOINT_URL=endpoint,
        AWS_ENDPOINT_URL_STS=endpoint,
        SSL_CERT_FILE=str(certs / "ca.crt"),
    ).exits(2, "has no job.json")
    [exchange] = exchanges
    assert (exchange["WebIdentityToken"], exchange["RoleArn"]) == (["a.pods.token"], [role])
    assert signatures
    assert all("Credential=LENT/" in line and token == "session" for line, token in signatures)


def every_kind_of_data_reads_as_it_does_from_a_disk():
    copy = folder / "kinds"
    copy.mkdir()
    for script, word in ("make_formats.py", "300"), ("check_images.py", "write"):
        subprocess.run([sys.executable, ROOT / "tests/python" / script, word], cwd=copy, check=True)
    (copy / "parts/_SUCCESS").write_text("{}")
    for path in copy.rglob("*"):
        if path.is_file() and "scans" not in path.parts:
            server.upload(path, f"{BUCKET}/{path.relative_to(folder)}")
    for number, (name, label) in enumerate(
        [
            ("parts", "--label day --number id"),
            ("rows.tfrecord.gz", "--label id --category target"),
            ("photos", ""),
            ("photos.csv", "--label kind"),
        ]
    ):
        job = Run(f"init {BUCKET}/kinds/{name} {label}").exits(0)
        assert job == Run(f"init kinds/{name} {label}").exits(0).replace(str(folder), BUCKET)
        (folder / "remote.json").write_text(job)
        (folder / "local.json").write_text(job.replace(BUCKET, "/nowhere"))
        results = set()
        places = ["remote.json", f"local.json --data_root {BUCKET}", "local.json --data_root ."]
        for place, flags in enumerate(places):
            model = f"--model_dir kind-{number}-{place}"
            Run(f"--config {flags} {model} --set train.max_steps=5", GRADWELL_CACHE_MB="0").exits(0)
            data = f"{BUCKET}/kinds/{name}" if place < 2 else f"kinds/{name}"
            predictions = Run(f"predict {model} {data}").exits(0).replace(f"{BUCKET}/", "")
            results.add((predictions, Run(f"eval {model} {data}").exits(0)))
        assert len(results) == 1, name
    Run(f"init {BUCKET}/kinds/none --label x").exits(2, "does not exist")
    Run(f"init {BUCKET}/kinds/*.none --label x").exits(2, "no file matches")


def passes(check):
    check()
    print("ok:", check.__name__.replace("_", " "), flush=True)


enter_own_network()
clean_up_on_sigterm()
binary = checked_binary(BINARY)
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    with seaweed.serving(folder / "server") as server:
        try:
            side_by_side = [
                every_command_takes_a_remote_model_dir,
                a_model_dir_is_refused_while_its_leader_lives,
                mistakes_are_named,
                every_kind_of_data_reads_as_it_does_from_a_disk,
                web_identity_is_exchanged_for_keys,
            ]
            with ThreadPoolExecutor() as pool:
                list(pool.map(passes, side_by_side))
            passes(every_row_counts_once_across_a_restart_of_the_server)
        finally:
            for process in started:
                process.kill()
