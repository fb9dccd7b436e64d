"""Ties this process group to the worker's life, then loads the other modules from standard input."""

import sys

# `python -c` puts the working directory first, where a user's file could hide one of Python's.
if sys.path[:1] == [""]:
    del sys.path[0]

import json
import os
import signal
import types

PACKAGE = "gradwell_child"


def fork_guard() -> None:
    """Standard input ends with the worker, even after SIGKILL. A thread could not act on that
    while the user's code holds the interpreter's lock."""
    if os.fork() == 0:
        os.closerange(1, max(map(int, sys.argv[1:])) + 1)
        try:
            os.read(0, 1)
        finally:
            os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def load(sources: list[list[str]]) -> None:
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    for name, source in sources:
        module = sys.modules[f"{PACKAGE}.{name}"] = types.ModuleType(f"{PACKAGE}.{name}")
        module.__package__ = PACKAGE
        exec(compile(source, f"<gradwell {name}>", "exec"), module.__dict__)  # noqa: S102


def main() -> None:
    sources = json.loads(sys.stdin.buffer.readline())
    fork_guard()
    memory, *sockets = map(int, sys.argv[1:])
    del sys.argv[1:]
    for descriptor in (memory, *sockets):
        os.set_inheritable(descriptor, False)
    load(sources[:1])
    channels = [sys.modules[f"{PACKAGE}.channel"].Channel(socket) for socket in sockets]
    try:
        load(sources[1:])
    except ImportError as error:
        cure = "install PyTorch there, or name another interpreter with --python"
        channels[0].refuse(f"{sys.executable} cannot import PyTorch ({error}); {cure}")
    sys.modules[f"{PACKAGE}.server"].Server(memory, channels).run()


if __name__ == "__main__":
    main()
