"""Verdicts on two completions, scores for one, and rankings of several, with an account of the failures."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import NamedTuple, TypeVar

from preftune.config.judging import API_PREFIX, ApiJudgeOptions
from preftune.console import count, quote, say
from preftune.data.examples import Example, Text
from preftune.data.labelling.rubric import read_rubric
from preftune.data.transcripts import readable_turns
from preftune.errors import JudgeFailed, require_package
from preftune.kinds import Metrics
from preftune.progress import progress
from preftune.rewards.api.answers import Problem, Reply, key_of
from preftune.rewards.api.questions import Answer, Question

T = TypeVar("T")
R = TypeVar("R")

_WORTH = {"A": 1.0, "tie": 0.5, "B": 0.0}
_FEWEST_FOR_A_SHARE = 50
_MOST_FAILURES_IN_A_ROW = 25
_CHARACTERS_PER_TOKEN, _USUAL_REPLY = 4, 80
_REMEDIES: dict[Problem, str] = {
    "unreadable": "Use a judge that can write JSON",
    "refused": "Mend what it names",
    "truncated": """Give it room, as in --judge_kwargs '{"max_tokens": 4096}'""",
    "unanswered": "Check the server, or raise --judge_timeout",
}


class Verdict(NamedTuple):
    """On two completions."""

    orders: tuple[float, float] | None
    """The first one's result when it was shown as A, and as B: 1, ½ or 0. None if there is no verdict."""
    reason: str = ""
    problem: Problem | None = None

    @property
    def result(self) -> float | None:
        """A tie, unless both orders agree."""
        return self.orders and (self.orders[0] if self.orders[0] == self.orders[1] else 0.5)


class Score(NamedTuple):
    value: int | None
    reason: str = ""
    problem: Problem | None = None


@dataclass
class Ranking:
    tiers: list[list[int]]
    """The places of the completions, the best first. One on which the judge failed is in none."""
    verdicts: dict[tuple[int, int], Verdict] = field(default_factory=dict)

    def share_beaten(self, place: int) -> float | None:
        """Of the others, a tie counting half."""
        ranks = {own: rank for rank, tier in enumerate(self.tiers) for own in tier}
        if place not in ranks or (len(ranks) == 1 and self.verdicts):
            return None
        rank = ranks.pop(place)
        results = [1.0 if rank < other else 0.5 if rank == other else 0.0 for other in ranks.values()]
        return sum(results) / len(results) if results else 0.5


class ApiJudge:
    def __init__(self, name: str, options: ApiJudgeOptions, processes: int = 1) -> None:
        """Several `processes` share the cap on calls."""
        require_package("openai", "a judge behind an API")
        from preftune.rewards.api.client import ChatClient

        self.name, self._options, self._rubric = name, options, read_rubric(options.rubric)
        self.fingerprint = key_of(name, self._rubric, options.judge_kwargs or {})[:16]
        self.scorer = f"{name}@{self.fingerprint}"
        most = None if options.judge_max_calls is None else options.judge_max_calls // processes
        self.client = ChatClient(name.removeprefix(API_PREFIX), options, most)
        self._lock, self._stopped = threading.Lock(), False
        self._asked = self._in_a_row = 0
        self._failures: Counter[Problem] = Counter()
        self._first_failures: dict[Problem, str] = {}
        self._said: set[str] = set()
        self._first_picked: Counter[float] = Counter()
        say("judge", f"{name.removeprefix(API_PREFIX)} at {self.client.address}")

    def score(self, example: Example, completion: Text) -> Score:
        (answer,), problem = self._answers(example, [[completion]])
        return Score(*answer) if answer else Score(None, problem=problem)

    def compare(self, example: Example, first: Text, second: Text) -> Verdict:
        if _are_the_same(first, second):
            return Verdict((0.5, 0.5), "The two are the same.")
        (one, other), problem = self._answers(example, [[first, second], [second, first]])
        if not (one and other):
            return Verdict(None, problem=problem)
        with self._lock:
            self._first_picked.update([_WORTH[one.value], _WORTH[other.value]])
        return Verdict((_WORTH[one.value], 1 - _WORTH[other.value]), one.reason)

    def rank(self, example: Example, completions: Sequence[Text]) -> Ranking:
        """By binary insertion: 5 comparisons at most for four completions, and 17 for eight."""
        ranking = Ranking([[0]])
        tiers = ranking.tiers
        for place, completion in list(enumerate(completions))[1:]:
            twins = (
                tier for tier in tiers if any(_are_the_same(completions[own], completion) for own in tier)
            )
            if tier := next(twins, None):
                tier.append(place)
                continue
            low, high = 0, len(tiers)
            while low < high:
                rival = tiers[middle := (low + high) // 2][0]
                ranking.verdicts[rival, place] = verdict = self.compare(
                    example, completions[rival], completion
                )
                if verdict.result in (0.5, None):
                    tiers[middle] += [place] if verdict.result else []
                    break
                low, high = (middle + 1, high) if verdict.result else (low, middle)
            else:
                tiers.insert(low, [place])
            if sum(map(len, tiers)) == 1 and len(ranking.verdicts) == 2:  # twice, so the first is at fault
                tiers[0] = [place]
        return ranking

    def map(self, ask: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In order, with --judge_concurrency at a time. `ask` calls the methods above."""
        self._stopped, errors = False, []

        def attempt(item: T) -> R | None:
            try:
                return None if self._stopped else ask(item)
            except Exception as error:
                self._stopped = True
                errors.append(error)
                return None

        # Its threads are daemons, so Ctrl-C need not wait for a server that hangs.
        pool = ThreadPool(min(self._options.judge_concurrency, len(items)) or 1)
        try:
            with progress("judging", len(items)) as advance:
                for result in pool.imap(attempt, items):
                    self._say_what_is_new()
                    if result is not None and not errors:  # else it waits for calls that are paid for
                        yield result
                        advance(1, "")
        finally:
            self._stopped = True
            pool.terminate()
        if errors:
            raise errors[0]

    def conclude(self) -> Metrics:
        """At the end of a job. It has failed if there is no verdict at all."""
        if self._asked and self._failures.total() == self._asked:
            raise self._too_many()
        usage = self.client.usage
        tokens = f"{usage['prompt_tokens']:,} tokens in and {usage['completion_tokens']:,} out"
        say("judge", f"{count(usage['calls'], 'call')} with {tokens}; {usage['cached']:,} from the cache")
        if self._failures:
            say("warning", f"{self._failures_in_words()}. They are left out.")
        return {"name": self.name, **usage, "questions": self._asked, "failures": self.failures}

    @property
    def failures(self) -> dict[str, int]:
        return {str(problem): number for problem, number in self._failures.items()}

    @property
    def share_a(self) -> float | None:
        """How often it has named the first completion, a tie counting half. A fair judge has ½."""
        picked = self._first_picked
        return sum(worth * number for worth, number in picked.items()) / picked.total() if picked else None

    def forecast(self, groups: Iterable[tuple[Example, Sequence[Text]]], times: float = 1) -> Metrics:
        """For judging each group so many `times`, if every answer can be read at once."""
        total = Counter[str]()
        for example, completions in groups:
            if len(completions) == 2 and _are_the_same(*completions):
                continue
            if len(completions) > 2:  # which two will meet is not known, so the longest stand in
                rounds = sum(place.bit_length() for place in range(1, len(completions)))
                asked, each = [sorted(completions, key=lambda own: len(str(own)))[-2:]], 2 * rounds
            else:
                asked, each = [[*completions], [*completions][::-1]][: len(completions)], 1
            for shown in asked:
                request = Question(self._rubric, example, shown).requests()[0]
                if each == 1 and self.client.has_replied_to(request):
                    total["cached"] += 1
                else:
                    characters = sum(len(message["content"]) for message in request["messages"])
                    total.update(calls=each, prompt_tokens=each * characters // _CHARACTERS_PER_TOKEN)
        total["completion_tokens"] = _USUAL_REPLY * total["calls"]
        names = ("calls", "cached", "prompt_tokens", "completion_tokens")
        return {"name": self.name} | {name: round(times * total[name]) for name in names}

    def _answers(
        self, example: Example, orders: list[list[Text]]
    ) -> tuple[Sequence[Answer | None], Problem | None]:
        """After a failure, the other order is not paid for."""
        answers = []
        for completions in orders:
            answer = self._answer(Question(self._rubric, example, completions))
            if isinstance(answer, Reply):
                self._count(answer, example)
                return [None] * len(orders), answer.problem
            answers.append(answer)
        self._count(None, example)
        return answers, None

    def _answer(self, question: Question) -> Answer | Reply:
        for request in question.requests():
            reply = self.client.reply(request)
            if reply.problem not in (None, "unreadable"):
                return reply
            if not reply.problem and (answer := question.answer_in(reply.text)):
                return answer
        return Reply(reply.text, "unreadable")

    def _count(self, failure: Reply | None, example: Example) -> None:
        with self._lock:
            self._asked += 1
            self._in_a_row = self._in_a_row + 1 if failure else 0
            if failure and failure.problem:
                self._failures[failure.problem] += 1
                first = f"{example.row.where}: {quote(failure.text, 200)}"
                self._first_failures.setdefault(failure.problem, first)
                share = self._options.judge_max_failures
                is_down = failure.problem == "unanswered" and self._in_a_row >= _MOST_FAILURES_IN_A_ROW
                if is_down or self._failures.total() > share * max(self._asked, _FEWEST_FOR_A_SHARE):
                    raise self._too_many()

    def _too_many(self) -> JudgeFailed:
        ((problem, _),) = self._failures.most_common(1)
        return JudgeFailed(
            f"{self._failures_in_words()} (first: {self._first_failures[problem]}).",
            f"{_REMEDIES[problem]}, or raise --judge_max_failures. What it has answered is cached.",
        )

    def _failures_in_words(self) -> str:
        kinds = ", ".join(f"{number:,} {problem}" for problem, number in self._failures.most_common())
        share = f"{self._failures.total():,} of {count(self._asked, 'question')}"
        return f"the judge gave no verdict on {share}: {kinds}"

    def _say_what_is_new(self) -> None:
        """From the caller's thread, which knows whether to be quiet."""
        with self._lock:
            news = {
                f"the judge's server does not take {name}, so requests go without it": "note"
                for name in [*self.client.unsupported]
            } | {
                f"a question gets no verdict: {problem} (first: {first})": "warning"
                for problem, first in self._first_failures.items()
            }
        for text in (text for text in news if text not in self._said):
            self._said.add(text)
            say(news[text], text)


def _are_the_same(first: Text, second: Text) -> bool:
    return readable_turns(first, "assistant") == readable_turns(second, "assistant")
