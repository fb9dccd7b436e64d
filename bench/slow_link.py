"""Two network namespaces joined by a link that delays each packet. Needs root and /dev/net/tun.

The delay is in user space, since many kernels come without netem.
"""

import fcntl
import os
import queue
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from harness.namespaces import namespace
from harness.programs import run

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
MTU = 65_000
ADDRESSES = ("10.0.0.1", "10.0.0.2")


def carry(source: int, target: int, seconds: float) -> None:
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        with suppress(OSError):
            while packet := os.read(source, MTU):
                packets.put((time.monotonic() + seconds, packet))

    def deliver() -> None:
        with suppress(OSError):
            while True:
                due, packet = packets.get()
                time.sleep(max(0.0, due - time.monotonic()))
                os.write(target, packet)

    for loop in (take, deliver):
        threading.Thread(target=loop, daemon=True).start()


@contextmanager
def two_machines(seconds_each_way: float) -> Iterator[dict[str, list[str]]]:
    """For each address, the words that run a command on its machine."""
    machines, ends = {}, []
    with ExitStack() as held:
        for number, address in enumerate(ADDRESSES):
            space = held.enter_context(namespace())
            name = f"gw{space.pid}-{number}"
            # The device goes with its namespace, which also ends the threads that use it.
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(
                ends[-1], TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER)
            )
            run("ip", "link", "set", name, "netns", space.pid)
            space.ip(f"link set {name} up mtu {MTU}", f"address add {address}/24 dev {name}")
            machines[address] = space.enter
        carry(ends[0], ends[1], seconds_each_way)
        carry(ends[1], ends[0], seconds_each_way)
        yield machines
