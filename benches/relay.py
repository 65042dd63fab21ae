"""A TCP relay on loopback that delays all data, so that members seem far apart."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

READ_BYTES = 1 << 18


def in_background(work: Callable[[], None]) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work()

    threading.Thread(target=until_closed, daemon=True).start()


def forward(source: socket.socket, target: socket.socket, delay_seconds: float) -> None:
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        try:
            while data := source.recv(READ_BYTES):
                on_the_way.put((time.monotonic() + delay_seconds, data))
        finally:
            on_the_way.put((time.monotonic() + delay_seconds, b""))

    def deliver() -> None:
        while True:
            due, data = on_the_way.get()
            # A thread sleeps to within microseconds, while an event loop would round up to the next millisecond.
            time.sleep(max(0, due - time.monotonic()))
            if not data:
                return target.shutdown(socket.SHUT_RDWR)
            target.sendall(data)

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_background(receive)
    in_background(deliver)


@contextlib.contextmanager
def relay(port: int, target_port: int, delay_seconds: float) -> Iterator[None]:
    def accept() -> None:
        while True:
            near, _ = listener.accept()
            try:
                far = socket.create_connection(("127.0.0.1", target_port))
            except ConnectionError:
                near.close()
                continue
            forward(near, far, delay_seconds)
            forward(far, near, delay_seconds)

    with socket.create_server(("127.0.0.1", port)) as listener:
        in_background(accept)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
