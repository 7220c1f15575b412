"""Take a port, and serve an app on it until Ctrl-C or SIGTERM."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import Any

from preftune.errors import PreftuneError, require_package

_SECONDS_TO_FINISH = 30


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """Before anything is loaded, so that a port that is taken costs nothing."""
    for package in ("fastapi", "uvicorn"):
        require_package(package, purpose)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise PreftuneError(
            f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.",
            "Choose another --port or --host.",
        ) from None


def is_local(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, name: str | None = None) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://{name or (f'[{address}]' if ':' in address else address)}:{port}"


def serve(app: Any, listener: socket.socket, announce: Callable[[], object]) -> None:
    """`announce` is called once a signal would end it in good order."""
    import uvicorn

    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():  # uvicorn raises it again once it has ended
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        announce()
        uvicorn.Server(config).run([listener])
