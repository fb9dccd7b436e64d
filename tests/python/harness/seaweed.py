"""A real S3 server, SeaweedFS, for a program that has called `enter_own_network`."""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from harness.programs import Failure, wait_until

# The namespace has no other user of any port.
PORT = 8333
# SeaweedFS names Unix sockets in /tmp after its other ports, so two servers need different ones.
INNER_PORT = 10_000 + os.getpid() % 2000 * 4
BUCKET = "s3://bucket"


class Server:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key, self.secret = secrets.token_hex(8), secrets.token_hex(16)
        self.environment = {
            "PATH": os.environ["PATH"],
            "XDG_STATE_HOME": str(folder / "state"),
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
        }
        folder.mkdir()

    def start(self) -> None:
        weed = os.environ.get("GRADWELL_WEED") or shutil.which("weed")
        if not weed:
            raise Failure("SeaweedFS is needed: put weed on the PATH, or name it in GRADWELL_WEED")
        flags = (
            f"server -dir=. -ip=127.0.0.1 -s3 -s3.port={PORT} -s3.port.iceberg=0 -volume.max=64"
            " -master.telemetry=false -master.volumeSizeLimitMB=1024 -master.electionTimeout=200ms"
            " -master.heartbeatInterval=50ms -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
            f" -master.port={INNER_PORT} -volume.port={INNER_PORT + 1} -filer.port={INNER_PORT + 2}"
            f" -s3.port.grpc={INNER_PORT + 3}"
        )
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [weed, *flags.split()],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def request(self, url: str, *flags: str) -> bytes | None:
        """The answer, or None if the request failed."""
        command = ["curl", "--silent", "--fail", "--max-time", "60", *flags]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{self.key}:{self.secret}"]
        command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        command.append(f"http://127.0.0.1:{PORT}/" + quote(url.removeprefix("s3://")))
        done = subprocess.run(command, env=self.environment, capture_output=True, check=False)
        return done.stdout if done.returncode == 0 else None

    def upload(self, file: Path, url: str) -> None:
        wait_until(f"the upload of {url}", lambda: self.request(url, "-T", str(file)) is not None)

    def read(self, url: str) -> bytes:
        content = self.request(url)
        if content is None:
            raise Failure(f"{url} cannot be read")
        return content


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    """A running server with an empty BUCKET."""
    server = Server(folder)
    server.start()
    try:
        wait_until("SeaweedFS", lambda: server.request(BUCKET, "-X", "PUT") is not None)
        yield server
    finally:
        server.kill()
