"""Chat requests to the judge's server. The openai client retries them, as the server's Retry-After asks."""

import os
import threading
from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import openai

from preftune.config.judging import KEY_VARIABLE, URL_VARIABLE, ApiJudgeOptions
from preftune.errors import JudgeFailed, first_line
from preftune.rewards.api.answers import Reply, ReplyCache, key_of

Request = dict[str, Any]

CACHED = "What it has answered is cached, so the same command goes on from there."
_OPENAI = "https://api.openai.com/v1"
_DEFAULTS = {"temperature": 0, "max_tokens": 1024}
_MAY_BE_UNSUPPORTED = {"max_tokens": "max_completion_tokens", "temperature": None, "response_format": None}
"""With what to send instead. Reasoning models refuse the first two, and older servers the last."""
_RETRIES = 6
_SECONDS_TO_CONNECT = 5
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_OF_ONE_REQUEST = (400, 413, 422)


class ChatClient:
    def __init__(self, model: str, options: ApiJudgeOptions, most_calls: int | None) -> None:
        self._url = (options.judge_base_url or os.environ.get(URL_VARIABLE) or _OPENAI).strip().rstrip("/")
        self._model, self._options, self._most_calls = model, options, most_calls
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        host, self.address = _host_and_address(self._url)
        if not (self._key.isascii() and self._key.isprintable()):
            raise JudgeFailed(f"{KEY_VARIABLE} has a character that no key has.", "Copy the key again.")
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",  # local servers need none
            max_retries=_RETRIES,
            timeout=openai.Timeout(options.judge_timeout, connect=_SECONDS_TO_CONNECT),
            http_client=openai.DefaultHttpxClient(trust_env=host not in _LOOPBACK),  # no proxy for these
        )
        self._cache, self._lock, self._reached = ReplyCache(), threading.Lock(), False
        self._being_asked: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self.unsupported: set[str] = set()
        self.usage = Counter(calls=0, cached=0, prompt_tokens=0, completion_tokens=0)

    def reply(self, request: Request) -> Reply:
        key = self._key_of(request)
        with self._lock:
            alone = self._being_asked.setdefault(key, threading.Lock())
        with alone:
            if reply := self._cache.get(key):
                self._count(cached=1)
                return reply
            self._spend_a_call()
            return self._send(request, key)

    def has_replied_to(self, request: Request) -> bool:
        return self._cache.get(self._key_of(request)) is not None

    def try_out(self) -> None:
        """One short call, which shows a wrong address, key or model name."""
        reply = self._send({"messages": [{"role": "user", "content": "Reply with OK."}]}, None)
        if reply.problem in ("refused", "unanswered", "unreadable"):
            raise JudgeFailed(
                f"{self.address} gives no reply to a greeting: {reply.text}.",
                "Check --judge, --judge_base_url and --judge_kwargs.",
            )

    def _key_of(self, request: Request) -> str:
        return key_of(self._url, self._model, self._options.judge_kwargs or {}, _DEFAULTS, request)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self.usage.update(amounts)

    def _spend_a_call(self) -> None:
        with self._lock:
            if self.usage["calls"] == self._most_calls:
                raise JudgeFailed(
                    f"the judge has used up --judge_max_calls {self._options.judge_max_calls}.",
                    f"Raise it. {CACHED}",
                )
            self.usage["calls"] += 1

    def _reach(self) -> None:
        """Once, without retries: they would spend half a minute on an address that is wrong."""
        with self._lock:
            if self._reached:
                return
            if self._url == _OPENAI and not self._key:
                raise JudgeFailed(
                    f"{KEY_VARIABLE} is not set.", "Set it, or name a server of your own in --judge_base_url."
                )
            hasty = self._client.with_options(max_retries=0, timeout=_SECONDS_TO_CONNECT)
            try:
                with suppress(openai.APIStatusError):  # not every server lists its models
                    hasty.models.with_raw_response.list()
            except openai.APIConnectionError as error:
                raise JudgeFailed(
                    f"no server answers at {self.address}: {self._gist(error.__cause__ or error)}.",
                    f"Start it, or correct --judge_base_url or {URL_VARIABLE}.",
                ) from None
            self._reached = True

    def _send(self, request: Request, key: str | None) -> Reply:
        """Only what the model wrote is cached. An error may pass, and cost nothing."""
        self._reach()
        body = self._body(request)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._model, messages=body.pop("messages"), extra_body=body
            )
        except (openai.APITimeoutError, openai.InternalServerError) as error:
            return Reply(self._gist(error), "unanswered")
        except openai.APIConnectionError as error:
            problem = f"{self.address} has stopped answering: {self._gist(error.__cause__ or error)}."
            raise JudgeFailed(problem, f"Check the server. {CACHED}") from None
        except openai.APIStatusError as error:
            if error.status_code not in _OF_ONE_REQUEST:
                raise self._refusal(error) from None
            ours = body.keys() - (self._options.judge_kwargs or {}).keys()
            if named := [name for name in _MAY_BE_UNSUPPORTED if name in ours and _rejects(error, name)]:
                self.unsupported |= {named[0]}
                return self._send(request, key)
            return Reply(self._gist(error), "refused")
        try:
            reply = self._read(response.http_response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            return Reply(self._without_the_key(response.http_response.text)[:200], "unreadable")
        if key:
            self._cache.put(key, reply)
        return reply

    def _body(self, request: Request) -> Request:
        body, given = _DEFAULTS | request, self._options.judge_kwargs or {}
        for name in [*self.unsupported]:
            if (value := body.pop(name, None)) and (instead := _MAY_BE_UNSUPPORTED[name]):
                body[instead] = value
        if given.keys() & {"max_tokens", "max_completion_tokens"}:
            body |= {"max_tokens": None, "max_completion_tokens": None}
        return {name: value for name, value in (body | given).items() if value is not None}

    def _read(self, completion: dict[str, Any]) -> Reply:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        self._count(**{name: int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")})
        message, reason = choice["message"], choice.get("finish_reason")
        if message.get("refusal") or reason == "content_filter":
            return Reply(str(message.get("refusal") or reason), "refused")
        return Reply(str(message.get("content") or ""), "truncated" if reason == "length" else None)

    def _refusal(self, error: openai.APIStatusError) -> JudgeFailed:
        of_the_key = f"Check {KEY_VARIABLE}." if self._key else f"Set {KEY_VARIABLE}."
        remedy = {
            401: of_the_key,
            403: of_the_key,
            404: "Check the model's name in --judge, and that the address ends in /v1.",
            429: f"Lower --judge_concurrency, or check your quota. {CACHED}",
        }.get(error.status_code, "Check --judge and --judge_base_url.")
        return JudgeFailed(f"{self.address} refuses to run {self._model}: {self._gist(error)}.", remedy)

    def _gist(self, error: BaseException) -> str:
        if not isinstance(error, openai.APIStatusError):
            return self._without_the_key(first_line(error))
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        words = " ".join(self._without_the_key(str(said or "")).split())
        return f"status {error.status_code}, {words[:300]}".rstrip(". ,")

    def _without_the_key(self, text: str) -> str:
        """Some servers quote a key that they refuse."""
        return text.replace(self._key, "[the key]") if self._key else text


def _rejects(error: openai.APIStatusError, field: str) -> bool:
    """A prompt that is too long may name max_tokens too."""
    said = str(error.body).lower()
    return field in said and any(
        word in said for word in ("support", "unavailable", "unknown", "must be one")
    )


def _host_and_address(url: str) -> tuple[str, str]:
    """The address is without any password or query, and so fit to print."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise JudgeFailed(
        f"the judge's address in --judge_base_url or {URL_VARIABLE} is not a URL.",
        "Write it as http://HOST:PORT/v1.",
    )
