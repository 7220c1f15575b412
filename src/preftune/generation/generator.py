"""Prompts in, completions out: the `Sampler` interface, and the generator that seeds it and decodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from os.path import commonprefix
from statistics import fmean
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from preftune.console import quote
from preftune.data.examples import Example, Message, Text, as_completion, content_of, name_rows
from preftune.data.processors.base import Processor
from preftune.data.processors.vocabulary import Vocabulary
from preftune.data.trees import Ids, Item, Tokens, Tree
from preftune.errors import NotFinite
from preftune.models.loading.spec import ModelSpec
from preftune.models.scoring.scorer import Scorer
from preftune.progress import progress

T = TypeVar("T")
Seed = tuple[int, ...]

_CONTEXT = 8
"""Tokens of the prompt that are decoded with a completion, since SentencePiece drops a text's first space."""

COMPLETIONS_AT_A_TIME = 128
_BUDGET, _SAMPLE = 2, 3  # keep these random numbers apart from the plan's


class Completion(str):
    """The text, with any tags but without the end and pad tokens. It remembers the tokens that made it."""

    prompt: Text
    ids: list[int]
    """All of them, the end token too."""
    finished: bool
    """Whether it ended by itself, before its budget ran out."""
    turns: list[Message] | None = None
    """With tools or an environment, all that followed the prompt. The text is then the policy's last turn."""
    reward: float | None = None
    """An environment's."""
    origin: "tuple[int, Sample] | None" = None
    """For the step API: the updates before it, and what `ids` alone do not say."""


class Episode(NamedTuple):
    turns: list[Message]
    """The policy's, with the tools' results and the environment's replies."""
    finished: bool
    reward: float | None
    tool_errors: int
    lengths: list[int]
    """The tokens in each of the policy's turns."""
    plain: str
    """The policy's last turn, without any special token."""


class SamplerOutputs(NamedTuple):
    """For each token of a completion, as the sampler saw it."""

    log_probs: list[float]
    """Under the distribution that it was drawn from."""
    values: list[float]
    """Zeros, unless the sampler has a value head."""

    @property
    def log_prob(self) -> float:
        return sum(self.log_probs)


@dataclass(frozen=True)
class SamplingParams:
    """A temperature of 0 is greedy, a `top_k` of 0 keeps all tokens, and beams replace sampling."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0


class Request(NamedTuple):
    prompt: Tree
    max_new_tokens: int
    seeds: Sequence[Seed]
    """One for each completion that is wanted."""


class Generated(NamedTuple):
    ids: list[int]
    """Up to and including the end token, unless the budget ran out first."""
    sampler_outputs: SamplerOutputs | None = None


class Sampler(Protocol):
    """Token ids in and out: in this process, or on a server."""

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]: ...


SamplerFactory = Callable[[Scorer, ModelSpec], Sampler]


@dataclass(frozen=True)
class Sample:
    """A prompt with one completion, as tokens and as text."""

    item: Item
    """The prompt, with the completion as its one branch."""
    completion: Completion
    content_ids: list[int]
    plain: str
    """The text without any special token, for another model to read."""
    continues: bool
    """Whether the completion goes on from the prompt's last character, rather than answering it."""
    sampler_outputs: SamplerOutputs | None = None
    episode: Episode | None = None
    in_thought: bool = False
    """Whether the prompt has opened a <think> that the completion's text goes on in."""

    @classmethod
    def of(
        cls,
        prompt: Item,
        processor: Processor,
        ids: Sequence[int],
        sampler_outputs: SamplerOutputs | None = None,
    ) -> Self:
        tree = Tree(prompt.tree.prefix, (prompt.tree.branches[0] + Tokens.of(ids, scored=True),))
        return cls.of_item(prompt._replace(tree=tree), processor, sampler_outputs)

    @classmethod
    def of_item(cls, item: Item, processor: Processor, sampler_outputs: SamplerOutputs | None = None) -> Self:
        vocabulary, (branch,) = processor.vocabulary, item.tree.branches
        ids = branch.ids[branch.scored].tolist()
        content = [token for token in ids if vocabulary.is_content(token)]
        continues = processor.continues(item.example.prompt)
        context = item.tree.prefix[-_CONTEXT:].tolist() if continues else []

        def text(*, tags: bool) -> str:
            before, whole = (vocabulary.decode(part, tags=tags) for part in (context, context + content))
            return whole[len(commonprefix([before, whole])) :]

        completion = Completion(text(tags=True))
        completion.prompt, completion.ids, completion.finished = (
            item.example.prompt,
            ids,
            ids[-1] in vocabulary.end_ids,
        )
        in_thought = opens_a_thought(item.tree.prefix, vocabulary)
        return cls(
            item, completion, content, text(tags=False), continues, sampler_outputs, in_thought=in_thought
        )

    def in_episode(self, episode: Episode | None) -> Self:
        """Its text becomes the policy's last turn, which is the answer."""
        if episode is None:
            return self
        said = content_of(next(turn for turn in reversed(episode.turns) if turn["role"] == "assistant"))
        completion = Completion(said)
        completion.prompt, completion.ids = self.completion.prompt, self.completion.ids
        completion.turns, completion.finished, completion.reward = episode[:3]
        return replace(self, completion=completion, plain=episode.plain, episode=episode, in_thought=False)

    @property
    def turn_ids(self) -> list[list[int]]:
        """The policy's tokens, a turn at a time."""
        ids = iter(self.completion.ids)
        return [list(islice(ids, length)) for length in self.episode.lengths] if self.episode else [list(ids)]

    @property
    def repetition(self) -> float:
        """Within each turn, since one tool call looks much like another."""
        return fmean(map(repetition, self.turn_ids))

    @property
    def as_its_prompt(self) -> Text:
        """In the prompt's form: a string, or turns."""
        return self.episode.turns if self.episode else as_completion(self.example.prompt, self.completion)

    @property
    def example(self) -> Example:
        return self.item.example

    @property
    def joinable(self) -> str:
        """A completion that was a turn or a target of its own has no space to part it from the prompt."""
        prompt, text = self.example.prompt, self.plain
        glued = not self.continues and isinstance(prompt, str) and prompt[-1:].strip() and text[:1].strip()
        return f" {text}" if glued else text

    @property
    def where(self) -> str:
        return f"{self.example.row.where} (completion {quote(self.completion)})"

    def as_dict(self) -> dict[str, Any]:
        return {
            "prompt": self.example.prompt,
            "completion": str(self.completion),
            "finished": self.completion.finished,
            **({"turns": self.episode.turns} if self.episode else {}),
        }


@dataclass(frozen=True)
class Generator:
    sampler: Sampler
    spec: ModelSpec
    params: SamplingParams
    seed: int
    budgets: range
    """The values that `max_new_tokens` may have. One is drawn for each prompt."""

    def generate(
        self,
        prompts: Sequence[Item],
        rows: Sequence[int],
        step: int,
        num_samples: int,
        budgets: Sequence[int] | None = None,
    ) -> list[Sample]:
        """Each prompt's completions in turn. They depend on the seed, the step and the row."""
        budgets = budgets or [self._budget(step, row) for row in rows]
        requests = [
            Request(
                prompt.tree,
                max_new_tokens,
                [(self.seed, step, _SAMPLE, row, sample) for sample in range(num_samples)],
            )
            for prompt, row, max_new_tokens in zip(prompts, rows, budgets, strict=True)
        ]
        samples = self._complete(prompts, requests)
        if broken := [
            s.item for s in samples if s.sampler_outputs and math.isnan(s.sampler_outputs.log_prob)
        ]:
            raise NotFinite(
                f"the model's probabilities are not finite for {name_rows(broken)}.",
                "Try --dtype float32. If the model was being trained, lower --learning_rate.",
            )
        return samples

    def stream(
        self, prompts: Sequence[Item], rows: Sequence[int], num_samples: int, label: str
    ) -> Iterator[Sample]:
        """As `generate` outside training, a part at a time."""
        with progress(label, len(prompts)) as advance:
            for part, numbers in zip(
                in_parts(prompts, num_samples), in_parts(rows, num_samples), strict=True
            ):
                samples = self.generate(list(part), numbers, 0, num_samples)
                advance(len(part), "")
                yield from samples

    def generate_all(
        self, prompts: Sequence[Item], rows: Sequence[int], num_samples: int, label: str
    ) -> list[Sample]:
        return list(self.stream(prompts, rows, num_samples, label))

    def _complete(self, prompts: Sequence[Item], requests: Sequence[Request]) -> list[Sample]:
        return [
            Sample.of(prompt, self.spec.processor, *generated)
            for prompt, completions in zip(prompts, self.sampler.generate(requests, self.params), strict=True)
            for generated in completions
        ]

    def _budget(self, step: int, row: int) -> int:
        return self.budgets[
            np.random.default_rng((self.seed, step, _BUDGET, row)).integers(len(self.budgets))
        ]


def opens_a_thought(prompt: Ids, vocabulary: Vocabulary) -> bool:
    """As the templates of some reasoning models do."""
    return vocabulary.decode(prompt[-_CONTEXT:].tolist(), tags=True).rstrip().endswith("<think>")


def after_thinking(text: str) -> str:
    """Nothing, if the thinking never ends."""
    said = text.rpartition("</think>")[2]
    return "" if "<think>" in said else said.strip()


def up_to_the_end(ids: list[int], end_ids: list[int]) -> list[int]:
    """With the first end token, if there is one."""
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in end_ids), None)]


def groups_of(samples: Sequence[Sample]) -> list[list[int]]:
    """The indices of the completions to each row."""
    groups = defaultdict(list)
    for place, sample in enumerate(samples):
        groups[sample.example.row].append(place)
    return list(groups.values())


def in_parts(prompts: Sequence[T], num_samples: int) -> Iterator[Sequence[T]]:
    """Large enough to fill a batch with their completions, and small enough to show progress."""
    size = max(1, COMPLETIONS_AT_A_TIME // num_samples)
    return (prompts[start : start + size] for start in range(0, len(prompts), size))


def text_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "length": fmean(len(sample.completion.ids) for sample in samples),
        "characters": fmean(len(sample.plain.strip()) for sample in samples),
        "repetition": fmean(sample.repetition for sample in samples),
        "cut_share": fmean(not sample.completion.finished for sample in samples),
    } | _episode_metrics([sample.episode for sample in samples if sample.episode])


def _episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    counts = {
        "turns": [len(own.lengths) for own in episodes],
        "tool_calls": [sum(turn["role"] == "tool" for turn in own.turns) for own in episodes],
        "tool_errors": [own.tool_errors for own in episodes],
    }
    return {name: fmean(numbers) for name, numbers in counts.items() if numbers}


def repetition(ids: Sequence[int]) -> float:
    """The share of pairs of neighbouring tokens that came earlier in the same completion."""
    pairs = list(pairwise(ids))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
