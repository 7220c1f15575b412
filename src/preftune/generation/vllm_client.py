"""The routes of a stock vLLM server that rollouts need. Every request ends within a bounded time."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from preftune.config.rollouts import VLLM_API_KEY
from preftune.errors import ServerFailed, first_line
from preftune.generation.generator import Generated, SamplerOutputs, SamplingParams

REQUESTS_AT_A_TIME = 256
_PAUSES = (0.5, 2, 8)
_SECONDS_TO_CONNECT = 5
_WORTH_RETRYING = (429, 502, 503, 504)
_NO_PENALTIES = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""Whatever is not sent comes from the model's generation_config.json."""


class VllmClient:
    def __init__(self, url: str, timeout: float, how_to_start: str) -> None:
        """`how_to_start` is the remedy for a server that is gone, or was started otherwise."""
        self.url, self.how_to_start = url.rstrip("/").removesuffix("/v1"), how_to_start
        key, self._timeout = os.environ.get(VLLM_API_KEY, "").strip(), timeout
        with self._reading("/v1/models"):
            self._http = httpx.Client(
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(timeout, connect=_SECONDS_TO_CONNECT),
                limits=httpx.Limits(max_connections=REQUESTS_AT_A_TIME),
                trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for these
            )
            models = self._http.get(f"{self.url}/v1/models", timeout=_SECONDS_TO_CONNECT)
            base = self._checked(models, "/v1/models").json()["data"][0]
            self.base_name: str = base["id"]
            self.loaded_from: str = base["root"]
            self.max_model_len: int = base["max_model_len"]

    def close(self) -> None:
        """A rollout that is still going on fails at its next request."""
        self._http.close()

    def complete(
        self,
        model: str,
        prompt: list[int],
        n: int,
        max_tokens: int,
        params: SamplingParams,
        end_ids: list[int],
    ) -> list[Generated]:
        """Without seeds, which slow a server down, and have crashed one."""
        asked = {"model": model, "prompt": prompt, "n": n, "max_tokens": max_tokens, "logprobs": 0}
        asked |= {"temperature": params.temperature, "top_p": params.top_p, "top_k": params.top_k or -1}
        asked |= {"stop_token_ids": end_ids, "ignore_eos": True, "return_token_ids": True, **_NO_PENALTIES}
        completions = []
        with self._reading("/v1/completions"):
            for choice in self._post("/v1/completions", asked).json()["choices"]:
                ids, log_probs = choice["token_ids"], [*map(float, choice["logprobs"]["token_logprobs"])]
                if not 0 < len(ids) == len(log_probs) <= max_tokens:
                    raise ValueError(f"{len(ids)} tokens with {len(log_probs)} log-probabilities")
                if len(ids) < max_tokens and ids[-1] not in end_ids:
                    raise ValueError(f"it stopped after {len(ids)} of {max_tokens} tokens, without an end")
                completions.append(Generated(ids, SamplerOutputs(log_probs, [0.0] * len(ids))))
            if len(completions) != n:
                raise ValueError(f"{len(completions)} completions, where {n} were asked for")
        return completions

    def load_adapter(self, name: str, folder: Path) -> None:
        self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        """A server that is gone has no adapter either."""
        with suppress(httpx.HTTPError):
            self._http.post(
                f"{self.url}/v1/unload_lora_adapter", json={"lora_name": name}, timeout=_SECONDS_TO_CONNECT
            )

    def can_reload(self) -> bool:
        """Only in development mode does it have the routes."""
        return self._post("/reset_prefix_cache", {}, may_be_missing=True).is_success

    def reload_weights(self, source: str) -> None:
        self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": source}})
        with self._reading("/reset_prefix_cache"):
            reply = self._post("/reset_prefix_cache", {})
            if reply.content and not reply.json()["success"]:
                raise ServerFailed(
                    f"{self.url} is busy, and keeps what the old weights computed.",
                    "Let nothing else use it.",
                )

    def _post(self, route: str, content: dict[str, Any], *, may_be_missing: bool = False) -> httpx.Response:
        with self._reading(route):
            for pause in (*_PAUSES, None):
                try:
                    response = self._http.post(self.url + route, json=content)
                    if pause is None or response.status_code not in _WORTH_RETRYING:
                        break
                except httpx.ReadTimeout:
                    raise ServerFailed(
                        f"{self.url} took over {self._timeout:g} s for {route}.",
                        "See its log, or raise --vllm_server_timeout.",
                    ) from None
                except httpx.TransportError:
                    if pause is None:
                        raise
                time.sleep(pause)
        return response if may_be_missing and response.status_code == 404 else self._checked(response, route)

    def _checked(self, response: httpx.Response, route: str) -> httpx.Response:
        if response.is_success:
            return response
        said = " ".join(response.text.split())[:400]
        remedy = f"Set {VLLM_API_KEY} to its key." if response.status_code == 401 else self.how_to_start
        if route in ("/v1/load_lora_adapter", "/collective_rpc") and response.status_code != 404:
            remedy = f"It must be able to read --vllm_sync_dir, under the same path. {remedy}"
        raise ServerFailed(f"{self.url} refused {route}, with status {response.status_code}: {said}", remedy)

    @contextmanager
    def _reading(self, route: str) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerFailed(
                f"no server answers at {self.url}: {first_line(error)}.", self.how_to_start
            ) from None
        except (ValueError, LookupError, TypeError) as error:
            raise ServerFailed(
                f"{self.url} does not answer {route} as vLLM does: {first_line(error)}.", self.how_to_start
            ) from None
