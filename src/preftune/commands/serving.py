"""`serve`."""

import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from ipaddress import ip_address

from preftune.config.serving import API_KEY, ServeOptions, api_key
from preftune.console import say
from preftune.errors import PreftuneError, require_package

_SECONDS_TO_FINISH = 30


def main(options: ServeOptions) -> None:
    for package in ("fastapi", "uvicorn"):
        require_package(package, "serve")
    with _bound(options) as listener, ExitStack() as stack:
        import uvicorn

        from preftune.evaluation.loaded import LoadedScorer, spec_to_load
        from preftune.web.reward_server import make_app

        spec = spec_to_load(options)
        if spec.role == "policy":
            raise PreftuneError(
                f"{spec.info.name} is a policy, and serve is for reward models and judges.",
                "Serve it with vLLM, or see `preftune export --to ollama`.",
            )
        key, (host, port, *_) = api_key(), listener.getsockname()
        app = make_app(LoadedScorer(spec, options), options, key)
        if not key and not ip_address(host).is_loopback:
            say("warning", f"anyone who can reach {host} can use the model.\nSet {API_KEY} to require a key.")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        if threading.current_thread() is threading.main_thread():  # uvicorn raises it again once it has ended
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        say("serving", f"{spec.info.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bound(options: ServeOptions) -> socket.socket:
    """Before the model is loaded, so that a port that is taken costs nothing."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise PreftuneError(
            f"cannot listen on {options.host}, port {options.port}: {os.strerror(error.errno or 0)}.",
            "Choose another --port or --host.",
        ) from None
