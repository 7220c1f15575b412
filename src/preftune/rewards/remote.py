"""A reward from `preftune serve`, named by its URL."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx

from preftune.config.serving import API_KEY
from preftune.console import say
from preftune.data.examples import Example
from preftune.data.layouts.columns import Columns
from preftune.errors import PreftuneError, RewardFailed, first_line
from preftune.generation.generator import Sample, groups_of
from preftune.rewards.combined import RewardContext, RewardSource, Values

_REQUESTS_AT_A_TIME = 16
_PAUSES = (0.5, 2, 8)
_SECONDS_TO_CONNECT, _SECONDS_TO_SCORE = 5, 600
_WORTH_RETRYING = (429, 502, 503, 504)


def is_a_url(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://"))


class RemoteReward(RewardSource):
    def __init__(self, url: str, columns: Columns) -> None:
        """`columns` is how the policy's prompts are made."""
        key, self._url, self._columns = (
            os.environ.get(API_KEY),
            url.rstrip("/").removesuffix("/score"),
            columns,
        )
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_SECONDS_TO_SCORE, connect=_SECONDS_TO_CONNECT),
        )
        try:
            about = (
                self._client.get(f"{self._url}/health", timeout=_SECONDS_TO_CONNECT).raise_for_status().json()
            )
            self.name, self.fingerprint = about["model"], about["fingerprint"]
            self._is_a_judge, self._most = about["role"] == "judge", about["max_completions"]
            self._own, self._joins_strings = Columns(**about["columns"]), about["joins_strings"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
            raise PreftuneError(
                f"no preftune server answers at {self._url}: {first_line(error)}.",
                "Start one with `preftune serve`, or correct --reward_model.",
            ) from None
        self._truncated = 0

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
        return partial(self._score, samples)

    def _score(self, samples: Sequence[Sample]) -> Values:
        parts = [
            group[start : start + self._most]
            for group in groups_of(samples)
            for start in range(0, len(group), self._most)
        ]

        def ask(part: list[int]) -> dict[str, Any]:
            return self._ask(samples[part[0]].example, [self._text(samples[place]) for place in part])

        scores: dict[int, float] = {}
        with ThreadPoolExecutor(_REQUESTS_AT_A_TIME) as pool:
            for part, reply in zip(parts, pool.map(ask, parts), strict=True):
                scores.update(zip(part, reply["scores"], strict=True))
                if reply["truncated"] and not self._truncated:
                    where = samples[part[0]].example.row.where
                    say("warning", f"{self._url} truncates texts that are over its limit (first: {where})")
                self._truncated += reply["truncated"]
        return [scores[place] for place in range(len(samples))]

    def _text(self, sample: Sample) -> str:
        return sample.joinable if self._joins_strings else sample.plain

    def _ask(self, example: Example, completions: list[str]) -> dict[str, Any]:
        # As for a local model, the prompt is made as the reward's own training made it.
        prompt = (
            self._own.remade(example) if self._own.makes_prompt and self._own != self._columns else example
        ).prompt
        content = {"prompt": prompt, "completions": completions, "as_given": True}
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
