"""Servers on loopback: real programs, and a stand-in that follows vLLM's protocol with plain transformers."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from safetensors.torch import load_file

VLLM_ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
VLLM_ON_A_CPU |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def python_with(variable):
    return os.environ.get(variable) or pytest.skip(f"needs {variable}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def started(command, variables, url):
    """The process, once `url` answers."""
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 600
            while not answers(url):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield server
        finally:
            server.terminate()


@contextmanager
def running(start, probe):
    """`start` takes a free port, and returns the command and its variables."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with started(*start(port), url + probe):
        yield url


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


class StandIn(ThreadingHTTPServer):
    """Like vLLM, it takes what a request leaves out from the model's own settings, which here mislead."""

    request_queue_size = 256

    def __init__(self, folder, *, development=False, key=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url, self.root = f"http://127.0.0.1:{self.server_port}", str(folder)
        self.development, self.key = development, key
        self.models = {"base": transformers.AutoModelForCausalLM.from_pretrained(folder)}
        self.requests, self.lock, self.random = [], threading.Lock(), torch.Generator().manual_seed(0)
        self.before = lambda route, asked: None
        """May wait, or return a status to answer with."""
        self.raw_log_probs = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def kill(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.kill()

    def handle_error(self, *_):
        """A client that has timed out is gone."""

    def answer(self, route, asked):
        match route:
            case "/v1/models":
                return {"data": [{"id": "base", "root": self.root, "max_model_len": 600}]}
            case "/v1/completions":
                model = self.models[asked["model"]]
                return {"choices": [self._choice(model, asked) for _ in range(asked.get("n", 1))]}
            case "/v1/load_lora_adapter":  # a name that is used again keeps its first weights
                self.models.setdefault(asked["lora_name"], self._adapted(Path(asked["lora_path"])))
            case "/v1/unload_lora_adapter":
                del self.models[asked["lora_name"]]
            case "/collective_rpc" if self.development and asked["method"] == "reload_weights":
                weights = load_file(Path(asked["kwargs"]["weights_path"], "model.safetensors"))
                self.models["base"].load_state_dict(weights, strict=False)
            case "/reset_prefix_cache" if self.development:
                return {"success": True}
            case _:
                raise KeyError(route)
        return {}

    def _adapted(self, folder):
        model, weights = deepcopy(self.models["base"]), load_file(folder / "adapter_model.safetensors")
        config = json.loads((folder / "adapter_config.json").read_text())
        for name, down in weights.items():
            if ".lora_A." in name:
                delta = weights[name.replace("lora_A", "lora_B")] @ down * config["lora_alpha"] / config["r"]
                model.get_parameter(name.removeprefix("base_model.model.").replace("lora_A.", "")).add_(delta)
        return model

    def _choice(self, model, asked):
        prompt, ids, log_probs = asked["prompt"], [], []
        assert {"min_p", "repetition_penalty", "top_p"} <= asked.keys()
        assert not {"seed", "prompt_logprobs"} & asked.keys()  # each has crashed the real one
        cache, new = transformers.DynamicCache(), prompt
        while len(ids) < asked["max_tokens"] and not set(ids[-1:]) & set(asked["stop_token_ids"]):
            raw = model(torch.tensor([new]), past_key_values=cache).logits[:, -1]
            logits = raw / (asked["temperature"] or 1e-6)
            if (top_k := asked.get("top_k", 1)) > 0:
                logits = transformers.TopKLogitsWarper(top_k)(None, logits)
            logits = transformers.TopPLogitsWarper(asked["top_p"])(None, logits)
            new = torch.multinomial(logits[0].softmax(0), 1, generator=self.random).tolist()
            ids += new
            log_probs.append(
                (raw if self.raw_log_probs or not asked["temperature"] else logits)[0]
                .log_softmax(0)[new]
                .item()
            )
        return {"token_ids": ids, "logprobs": {"token_logprobs": log_probs}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, asked = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"),
        )
        server.requests.append((self.path, asked))
        status, content = server.before(self.path, asked), {}
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            status = 401
        try:
            with server.lock, torch.no_grad():
                content = {} if status else server.answer(self.path, asked)
        except (KeyError, RuntimeError) as error:
            status, content = 404 if isinstance(error, KeyError) else 500, {"error": str(error)}
        self.send_response(status or 200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
