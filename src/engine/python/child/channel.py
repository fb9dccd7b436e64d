"""Requests and replies: two lengths, a JSON header, and a payload of bytes."""

from __future__ import annotations

import json
import os
import socket
import struct
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

Json = dict[str, Any]
Reply = tuple[Json, list[Any]]

LENGTHS = struct.Struct("<QQ")
MAX_MESSAGE_CHARS = 2000
MAX_TRACEBACK_LINES = 200
CURES = {
    ("out of memory", "can't allocate memory", "memoryerror"): (
        'lower train.batch_size, and keep the total with train.local_steps and train.window "accumulate"'
    ),
    ("deterministic implementation",): "to allow it and give up the same bits, set model.deterministic to false",
}


class Mistake(Exception):
    """Its message says all, and is for the user."""


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Names the user's function in whatever it raises."""
    try:
        yield
    except Mistake:
        raise
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        line = f" at {os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}" if frames else ""
        message = f"{place} raised {type(error).__name__}{line}: {error}"[:MAX_MESSAGE_CHARS]
        for signs, cure in CURES.items():
            if any(sign in message.lower() for sign in signs):
                message += f"; {cure}"
        if isinstance(error, ModuleNotFoundError):
            message += "; install it, or name another interpreter with --python"
        raise Mistake(message) from error


def is_ours(file: str) -> bool:
    return file.startswith("<gradwell") or file.endswith("/contextlib.py")


def is_users(file: str) -> bool:
    return not (file.startswith(("<", os.path.dirname(os.__file__))) or "-packages/" in file)


def traceback_of(error: BaseException) -> list[str]:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if not is_ours(frame.filename)]
    return "".join(described.format()).splitlines()[-MAX_TRACEBACK_LINES:]


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)

    def serve(self, handle: Callable[[Json, bytearray], Reply]) -> NoReturn:
        """Ends the process when the worker hangs up."""
        try:
            while True:
                header_size, payload_size = LENGTHS.unpack(self.read(LENGTHS.size))
                request, payload = json.loads(self.read(header_size)), self.read(payload_size)
                try:
                    with blaming("Python"):
                        header, pieces = handle(request, payload)
                    self.send({"Ok": header}, pieces)
                except Mistake as mistake:
                    lines = traceback_of(mistake.__cause__) if mistake.__cause__ else []
                    self.send({"Err": {"message": str(mistake), "traceback": lines}}, [])
        finally:
            os._exit(1)

    def refuse(self, message: str) -> NoReturn:
        def handle(request: Json, payload: bytearray) -> Reply:
            raise Mistake(message)

        self.serve(handle)

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self.socket.recv_into(rest)
            if count == 0:
                raise EOFError
            rest = rest[count:]
        return data

    def send(self, header: Json, pieces: list[Any]) -> None:
        text = json.dumps(header, ensure_ascii=False).encode(errors="replace")
        self.socket.sendall(LENGTHS.pack(len(text), sum(map(len, pieces))) + text)
        for piece in pieces:
            self.socket.sendall(piece)
