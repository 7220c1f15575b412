"""The policy's completions for a trainer: from its own processes, or from a server that is kept current."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from preftune.data.lazy import mapped
from preftune.data.trees import Item
from preftune.distributed import Distributed
from preftune.generation.background import start_call
from preftune.generation.episodes import Conversation
from preftune.generation.generator import Generator, Sample
from preftune.generation.server_sampler import ServerSampler
from preftune.training.engines.base import Engine


class _Ahead(NamedTuple):
    """A rollout that was begun before its step."""

    key: tuple[int, list[int]]
    samples: Future[list[Sample]]


class Rollouts:
    """Each call is told the `updates` so far, by which it knows whether the server's weights are current."""

    def __init__(self, generator: Generator, conversation: Conversation, engine: Engine) -> None:
        self._engine, self._distributed = engine, engine.scorer.compute.distributed
        self.server = generator.sampler if isinstance(generator.sampler, ServerSampler) else None
        # The main process alone talks to a server.
        self.generator = conversation.generator(
            generator, Distributed() if self.server else self._distributed
        )
        self._synced_at: int | None = None
        self._ahead: _Ahead | None = None

    def sample(
        self, prompts: Sequence[Item], updates: int, generate: Callable[[Sequence[Item]], list[Sample]]
    ) -> list[Sample]:
        """`generate` is a method of the `generator`."""
        self._make_current(prompts, updates)
        return self._distributed.on_main(partial(generate, prompts)) if self.server else generate(prompts)

    def of_step(
        self, prompts: list[Item], rows: list[int], step: int, each: int, updates: int
    ) -> tuple[list[Sample], bool]:
        """With whether they are stale, since `start` began them."""
        if self._ahead and self._ahead.key == (step, rows):
            samples, self._ahead = self._ahead.samples, None
            return self._distributed.on_main(samples.result), True
        return self.sample(
            prompts, updates, partial(self.generator.generate, rows=rows, step=step, num_samples=each)
        ), False

    def start(self, prompts: list[Item], rows: list[int], step: int, each: int, updates: int) -> None:
        """Have the server begin a later step's, from the weights as they are now."""
        self._make_current(prompts, updates)
        generate = partial(self.generator.generate, prompts, rows, step, each)
        self._ahead = _Ahead((step, rows), start_call(generate if self._distributed.is_main else list))

    def _make_current(self, prompts: Sequence[Item], updates: int) -> None:
        self._engine.gather_weights()
        if self.server and self._synced_at != updates:
            wait([self._ahead.samples] if self._ahead else [])
            self.server.sync(mapped(attrgetter("tree"), prompts))
            self._synced_at = updates
