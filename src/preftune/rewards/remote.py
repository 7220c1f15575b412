"""A reward from `preftune serve`, named by its URL."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import httpx

from preftune.config.serving import API_KEY, api_key
from preftune.console import say
from preftune.data.cells import column_value
from preftune.data.examples import Example
from preftune.data.layouts.columns import Columns
from preftune.errors import PreftuneError, RewardFailed, first_line
from preftune.generation.generator import Sample, groups_of
from preftune.rewards.combined import RewardContext, RewardSource, Values
from preftune.rewards.prompts import AsTrained

_REQUESTS_AT_A_TIME = 16
_PAUSES = (0.5, 2, 8)
_SECONDS_TO_CONNECT, _SECONDS_TO_LOAD, _SECONDS_TO_SCORE = 5, 120, 600
_WORTH_RETRYING = (429, 502, 503, 504)


def is_a_url(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://"))


class RemoteReward(RewardSource):
    def __init__(self, url: str, columns: Columns, prompt_tokens: list[int] | None) -> None:
        """`columns` is how the policy's prompts are made."""
        self._url, key, self._truncated = url.rstrip("/").removesuffix("/score"), api_key(), 0
        if "@" in url.split("/")[2]:
            raise PreftuneError(
                "--reward_model has a password in it, which a run would save.", f"Set {API_KEY}."
            )
        try:
            self._client = httpx.Client(
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(_SECONDS_TO_SCORE, connect=_SECONDS_TO_CONNECT),
                trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # no proxy for these
            )
            waiting = httpx.Timeout(_SECONDS_TO_LOAD, connect=_SECONDS_TO_CONNECT)
            about = self._client.get(f"{self._url}/health", timeout=waiting).raise_for_status().json()
            self.name, self.fingerprint = about["model"], about["fingerprint"]
            self._is_a_judge, self._most = about["role"] == "judge", about["max_completions"]
            self._languages, self._joins_strings = about["language_columns"], about["joins_strings"]
            trained = about["columns"] and Columns(**about["columns"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
            raise PreftuneError(
                f"no preftune server answers at {self._url}: {first_line(error)}.",
                "Start one with `preftune serve`, or correct --reward_model.",
            ) from None
        self._as_trained = AsTrained(self.name, trained, columns, prompt_tokens)

    @property
    def noted(self) -> dict[str, int]:
        return {"prompt_cut": self._truncated} if self._truncated else {}

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        if self._is_a_judge and not 2 <= completions_each <= self._most:
            raise PreftuneError(
                f"{self._url} serves a judge, which compares 2 to {self._most} completions, "
                f"and each prompt has {completions_each}.",
                "Sample another number of them, or name the judge's folder in --judge.",
            )
        self._ask(examples[0], ["a", "b"][: self._most])  # so that a wrong key fails before any training

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        if self._is_a_judge and context.opponents:
            matches = [[*two] for two in zip(samples, context.opponents, strict=True)]
            return lambda: [scores[0] for scores in self._score(matches)]
        return partial(self._by_prompt, samples)

    def _by_prompt(self, samples: Sequence[Sample]) -> Values:
        parts = [
            group[start : start + self._most]
            for group in groups_of(samples)
            for start in range(0, len(group), self._most)
        ]
        found = self._score([[samples[place] for place in part] for part in parts])
        scores = dict(zip(chain(*parts), chain(*found), strict=True))
        return [scores[place] for place in range(len(samples))]

    def _score(self, groups: list[list[Sample]]) -> list[list[float]]:
        def ask(group: list[Sample]) -> dict[str, Any]:
            return self._ask(
                group[0].example, [s.joinable if self._joins_strings else s.plain for s in group]
            )

        with ThreadPoolExecutor(_REQUESTS_AT_A_TIME) as pool:
            replies = list(pool.map(ask, groups))
        truncated = [
            group[0].example.row.where for group, own in zip(groups, replies, strict=True) if own["truncated"]
        ]
        if truncated and not self._truncated:
            say("warning", f"{self._url} truncates texts that are over its limit (first: {truncated[0]})")
        self._truncated += len(truncated)
        return [reply["scores"] for reply in replies]

    def _ask(self, example: Example, completions: list[str]) -> dict[str, Any]:
        row = {name: column_value(example.row, name) for name in self._languages}
        row |= {"prompt": self._as_trained(example).prompt, "tools": example.tools}
        content = {"prompt": row, "completions": completions, "as_given": True}
        for pause in (*_PAUSES, 0):
            try:
                response = self._client.post(f"{self._url}/score", json=content)
                if response.is_success:
                    return response.json()
                problem = f"status {response.status_code}, {response.text[:300]}"
                if response.status_code not in _WORTH_RETRYING:
                    break
            except httpx.TransportError as error:
                problem = first_line(error)
            time.sleep(pause)
        raise RewardFailed(
            f"{self._url} did not score {example.row.where}: {problem}.",
            f"Check that the server runs, and that {API_KEY} is the same on both sides.",
        )
