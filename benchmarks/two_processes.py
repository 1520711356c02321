"""Start a job of two single-threaded processes: ``python two_processes.py [--namespaces] SCRIPT [ARGUMENT ...]``.

They talk over loopback or, with ``--namespaces``, from a network namespace each. That takes Linux, iproute2 and root.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


@contextmanager
def namespaces() -> Iterator[list[str]]:
    """Two new network namespaces, joined to each other alone by a pair of virtual Ethernet devices."""
    names = [f"covary-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{host}/24", "dev", "wire")
            for link in "lo", "wire":
                ip("-n", name, "link", "set", link, "up")
        yield names


def leave(*_: object) -> None:
    """Exit by way of the cleanup, which a second signal must not cut short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def launch(command: list[str], apart: bool) -> int:
    """Run a Python script with its arguments as a job of two processes, and return its exit status."""
    signal.signal(signal.SIGTERM, leave)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        prefixes = [["ip", "netns", "exec", name] for name in stack.enter_context(namespaces())] if apart else [[], []]
        job |= {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "wire"} if apart else {}
        workers = []
        for rank, prefix in enumerate(prefixes):
            workers.append(
                subprocess.Popen([*prefix, sys.executable, *command], env=os.environ | job | {"RANK": str(rank)})
            )
            stack.callback(workers[-1].kill)
            # A core each, as two machines would have. Linux may move a process to the core of the one that wakes it.
            if hasattr(os, "sched_getaffinity") and len(cores := sorted(os.sched_getaffinity(0))) > 1:
                os.sched_setaffinity(workers[-1].pid, {cores[rank]})
        return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    apart = sys.argv[1:2] == ["--namespaces"]
    command = sys.argv[1 + apart :]
    sys.exit(launch(command, apart) if command else __doc__)
