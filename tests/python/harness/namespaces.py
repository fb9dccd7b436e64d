"""Network namespaces, which have no link to the machine's network and vanish with the program."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from harness.programs import Failure, run

INSIDE = "GRADWELL_IN_NAMESPACE"


def require(*tools: str) -> None:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    for tool in tools:
        if not shutil.which(tool):
            raise Failure(f"{tool} is missing; install util-linux, iproute2 and nftables")


def enter_own_network() -> None:
    """Starts this program again, with loopback as its only interface."""
    if os.environ.get(INSIDE) != str(os.getpid()):
        require("unshare", "ip")
        os.environ[INSIDE] = str(os.getpid())
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", *as_root, "--net", sys.executable, *sys.orig_argv[1:]])
    run("ip", "link", "set", "lo", "up")


class Namespace:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        # The words that run a command inside.
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]

    def ip(self, *commands: str) -> None:
        run(*self.enter, "ip", "-batch", "-", input="\n".join(commands))


@contextmanager
def namespace() -> Iterator[Namespace]:
    """A further one, with loopback up. It lives until its holder's input closes."""
    require("unshare", "nsenter", "ip")
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise Failure("cannot make a network namespace; that needs root")
        made = Namespace(holder.pid)
        made.ip("link set lo up")
        yield made
