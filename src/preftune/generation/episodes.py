"""Completions of several turns, in which tools or an environment answer the policy.

An episode is one run of tokens that only grows. The policy's are scored and stay as they were sampled; what
is put between them is not scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from preftune.config.rollouts import EpisodeOptions
from preftune.console import say
from preftune.data.examples import E, Example, Message, content_of
from preftune.data.messages import with_system_prompt
from preftune.data.transcripts import to_messages
from preftune.data.trees import Item, Tokens, Tree
from preftune.distributed import Distributed
from preftune.errors import BadRow, UserCodeFailed
from preftune.generation.environments import Environment
from preftune.generation.generator import (
    Episode,
    Generated,
    Generator,
    Request,
    Sample,
    SamplerOutputs,
    Seed,
    after_thinking,
)
from preftune.generation.tools import Tools
from preftune.generation.turns import TurnFormat
from preftune.models.loading.spec import ModelSpec

_NOTHING = Tokens.of([], scored=False)


@dataclass(frozen=True)
class Conversation:
    """What surrounds the policy. By default nothing does: it gets each prompt as it is, and has one turn."""

    system_prompt: str | None = None
    tools: Tools | None = None
    environment: Environment | None = None
    max_turns: int = 1

    @classmethod
    def of(cls, options: object) -> Self:
        if not isinstance(options, EpisodeOptions):
            return cls()
        entries: Any = options.tools
        return cls(
            options.system_prompt,
            Tools(entries, options.tool_timeout) if entries else None,
            Environment(options.environment, options.tool_timeout) if options.environment else None,
            options.max_turns,
        )

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    def forms(self, of_the_data: set[type]) -> set[type]:
        return {list} if self.system_prompt or self.has_episodes else of_the_data

    def pose(self, example: E) -> E:
        """The prompt as the policy is to get it."""
        if example.prompt[:1] != [{"role": "system", "content": self.system_prompt}]:
            example = with_system_prompt(example, self.system_prompt)
        if self.has_episodes and isinstance(example.prompt, str):
            example = replace(example, prompt=to_messages(example.prompt, "")[0])
        if self.environment:
            self.environment.arguments(example, 0)
        if not self.tools:
            return example
        if example.tools and _names(example.tools) != _names(self.tools.schemas):
            raise BadRow("the row has other tools than --tools.", "Remove its own")
        return replace(example, tools=self.tools.schemas)

    def format_for(self, spec: ModelSpec) -> TurnFormat | None:
        return TurnFormat(spec, self.tools.schemas if self.tools else None) if self.has_episodes else None

    def generator(self, plain: Generator, distributed: Distributed) -> Generator:
        turns = self.format_for(plain.spec)
        return (
            EpisodeGenerator(**vars(plain), conversation=self, turns=turns, distributed=distributed)
            if turns
            else plain
        )


class _Reply(NamedTuple):
    """To one turn of the policy's."""

    turns: list[Message]
    done: bool
    reward: float = 0.0
    tool_errors: int = 0


@dataclass
class _Running:
    prompt: Item
    budget: int
    seed: Seed
    instance: Any = None
    """Of the environment, in the main process."""
    tokens: Tokens = field(default_factory=lambda: _NOTHING)
    outputs: SamplerOutputs = field(default_factory=lambda: SamplerOutputs([], []))
    turns: list[Message] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    finished: bool = False
    reward: float = 0.0
    tool_errors: int = 0

    def request(self, turn: int) -> Request:
        tree = Tree(np.concatenate([self.prompt.tree.prefix, self.tokens.ids]), (_NOTHING,))
        return Request(tree, self.budget - len(self.tokens), [(*self.seed, turn) if turn else self.seed])

    def add(self, generated: Generated, turn: Message) -> None:
        self.tokens += Tokens.of(generated.ids, scored=True)
        self.turns.append(turn)
        self.lengths.append(len(generated.ids))
        for whole, own in zip(self.outputs, generated.sampler_outputs or (), strict=True):
            whole += own


@dataclass(frozen=True)
class EpisodeGenerator(Generator):
    """A budget is for the whole episode. The user's code runs in the main process."""

    conversation: Conversation
    turns: TurnFormat
    distributed: Distributed
    _warned: set[str] = field(default_factory=set)

    def _complete(self, prompts: Sequence[Item], requests: Sequence[Request]) -> list[Sample]:
        episodes = going = [
            _Running(prompt, request.max_new_tokens, seed)
            for prompt, request in zip(prompts, requests, strict=True)
            for seed in request.seeds
        ]
        self._reset(episodes)
        for turn in range(self.conversation.max_turns):
            if not going:
                break
            asked = [episode.request(turn) for episode in going]
            for episode, request, (own,) in zip(
                going, asked, self.sampler.generate(asked, self.params), strict=True
            ):
                episode.add(own, self.turns.read(own.ids, request.prompt.prefix, turn))
            going = [episode for episode in going if episode.tokens.ids[-1] in self.spec.end_ids]
            going = self._answer(going, is_last=turn + 1 == self.conversation.max_turns)
        return [*map(self._sample_of, episodes)]

    def _reset(self, episodes: list[_Running]) -> None:
        if not (environment := self.conversation.environment):
            return

        def texts() -> list[str]:
            # Without the sample's number, so that a group's episodes begin alike.
            seeds = [int(np.random.SeedSequence(own.seed[:-1]).generate_state(1)[0]) for own in episodes]
            instances, added = environment.reset([own.prompt.example for own in episodes], seeds)
            for episode, instance in zip(episodes, instances, strict=True):
                episode.instance = instance
            return added

        for episode, text in zip(episodes, self.distributed.on_main(texts), strict=True):
            if text:
                episode.prompt = self._with_text(episode.prompt.example, text)

    def _with_text(self, example: Example, text: str) -> Item:
        turns, notes = _turns_of(example), set[str]()
        said = content_of(turns.pop()) if turns and turns[-1]["role"] == "user" else ""
        turns.append({"role": "user", "content": f"{said}\n\n{text}" if said else text})
        try:
            item = self.spec.processor.encode_one(replace(example, prompt=turns), notes, self.budgets[-1])
        except BadRow as error:
            raise UserCodeFailed(
                f"{example.row.where}, after reset: {error.problem}", f"{error.remedy}."
            ) from None
        if "prompt_cut" in notes - self._warned:
            self._warned.add("prompt_cut")
            say("warning", f"with what reset adds, {example.row.where} is truncated; see --max_length")
        return item

    def _answer(self, episodes: list[_Running], *, is_last: bool) -> list[_Running]:
        """Returns those in which the policy has another turn."""
        going = []
        replies = self.distributed.on_main(lambda: self._replies(episodes, is_last=is_last))
        for episode, reply in zip(episodes, replies, strict=True):
            history = [*_turns_of(episode.prompt.example), *episode.turns]
            episode.turns += reply.turns
            episode.finished = reply.done
            episode.reward += reply.reward
            episode.tool_errors += reply.tool_errors
            if reply.done or is_last:
                continue
            try:
                between = self.turns.after_its_turn(
                    history, reply.turns, episode.budget - len(episode.tokens)
                )
            except BadRow:  # the template refuses what the policy did, such as two calls in one turn
                between, episode.tool_errors = None, episode.tool_errors + 1
            if between is not None:
                episode.tokens += Tokens.of(between, scored=False)
                going.append(episode)
        return going

    def _replies(self, episodes: list[_Running], *, is_last: bool) -> list[_Reply]:
        """Tool calls go to the tools, unless no turn is left to read the results. All else is said."""
        tools, environment = self.conversation.tools, self.conversation.environment
        calls = [episode.turns[-1].get("tool_calls", []) for episode in episodes]
        results = iter(tools.run([call for own in calls for call in own]) if tools and not is_last else ())
        replies = []
        for own in calls:
            answered = list(islice(results, len(own)))
            failed = sum(result.failed for result in answered)
            replies.append(_Reply([result.turn for result in answered], done=not own, tool_errors=failed))
        if environment:
            places = [place for place, own in enumerate(calls) if not own]
            speaking = [episodes[place] for place in places]
            steps = environment.step(
                [own.instance for own in speaking],
                [after_thinking(content_of(own.turns[-1])) for own in speaking],
                [own.prompt.example for own in speaking],
            )
            for place, (observation, reward, done) in zip(places, steps, strict=True):
                turns = [] if done else [{"role": "user", "content": observation}]
                replies[place] = _Reply(turns, done, reward)
        return replies

    def _sample_of(self, own: _Running) -> Sample:
        item = own.prompt._replace(tree=Tree(own.prompt.tree.prefix, (own.tokens,)))
        reward = own.reward if self.conversation.environment else None
        sample = Sample.of_item(item, self.spec.processor, own.outputs)
        said = content_of(next(turn for turn in reversed(own.turns) if turn["role"] == "assistant"))
        plain = self.spec.processor.vocabulary.without_control_tokens(said)
        return sample.in_episode(
            Episode(own.turns, own.finished, reward, own.tool_errors, own.lengths, plain)
        )


def _turns_of(example: Example) -> list[Message]:
    assert not isinstance(example.prompt, str)
    return list(example.prompt)


def _names(schemas: list[dict[str, Any]]) -> set[Any]:
    return {schema.get("function", schema).get("name") for schema in schemas}
