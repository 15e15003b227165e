"""Forwards a loopback port in a sandbox to a Unix socket, since agent programs accept a URL but not a socket path."""

import contextlib
import socket
import threading

_MAX_CONNECTIONS = 64


def start(path: str) -> socket.socket:
    """Listen in this thread's network namespace and forward to `path`, until the returned socket is shut down."""
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_accept_connections, args=(listener, path), daemon=True).start()
    return listener


def _accept_connections(listener: socket.socket, path: str) -> None:
    semaphore = threading.Semaphore(_MAX_CONNECTIONS)
    with contextlib.suppress(OSError), listener:
        while semaphore.acquire():
            threading.Thread(target=_forward_connection, args=(listener.accept()[0], path, semaphore)).start()


def _forward_connection(client: socket.socket, path: str, semaphore: threading.Semaphore) -> None:
    with contextlib.suppress(OSError), client, socket.socket(socket.AF_UNIX) as host:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        host.connect(path)
        request_thread = threading.Thread(target=_copy_stream, args=(client, host))
        request_thread.start()
        _copy_stream(host, client)
        request_thread.join()
    semaphore.release()


def _copy_stream(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
