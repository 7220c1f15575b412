"""Write replies in batches. Nothing of the model's own generation settings applies."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from preftune.data.replies.samples import Drawn
from preftune.data.trees import Tree
from preftune.models.devices import Compute
from preftune.models.fast.kernels import faster_layers
from preftune.models.writing.decoding import Caching, Decoding

PASSES_IN_THE_CACHE = 16
"""The key-value cache may hold this many times --max_batch_tokens."""
_MOST_ROWS = 512


class Request(NamedTuple):
    prompt: Tree
    budget: int
    keys: Sequence[tuple[int, ...]]
    """For each reply that is wanted, the seed of its randomness."""


class Written(NamedTuple):
    ids: list[int]
    """Up to and including the end token, unless the budget ran out first."""
    drawn: Drawn | None = None


class Sampler(Protocol):
    def write(self, requests: Sequence[Request]) -> list[list[Written]]: ...


@dataclass(frozen=True)
class Distribution:
    """A temperature of 0 is greedy, and a `top_k` of 0 keeps all tokens."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probabilities, from a number in (0, 1] for each row."""
        if self.temperature == 0:
            best, tokens = logits.max(-1)
            return tokens, best * 0  # NaN stays NaN
        order = None
        if self.top_k or self.top_p < 1:
            logits, order = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        weights = (logits if self.temperature == 1 else logits / self.temperature).softmax(-1)
        cumulative = weights.cumsum(-1)
        total = cumulative[:, -1:]
        if self.top_p < 1:
            total = cumulative.gather(1, _first_to_reach(cumulative, self.top_p * total))
        picked = _first_to_reach(cumulative, uniforms[:, None] * total)
        log_probs = (weights.gather(1, picked) / total).log()
        return (picked if order is None else order.gather(1, picked))[:, 0], log_probs[:, 0]


def _first_to_reach(cumulative: Tensor, levels: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, levels).clamp(max=cumulative.shape[1] - 1)


class _Slot(NamedTuple):
    request: int
    key: tuple[int, ...]


@dataclass(frozen=True)
class LocalSampler:
    """A reply depends on its key alone, up to rounding, and not on what else is in the batch."""

    model: Any
    compute: Compute
    end_ids: list[int]
    distribution: Distribution
    caching: Caching = "in pieces"
    """Without a cache a batch has one prompt, so that there is no padding either, and no layer is changed."""
    value_head: nn.Module | None = None

    def write(self, requests: Sequence[Request]) -> list[list[Written]]:
        with torch.no_grad(), nullcontext() if self.caching == "none" else faster_layers(self.model):
            return self._write(requests)

    def _write(self, requests: Sequence[Request]) -> list[list[Written]]:
        slots = [_Slot(index, key) for index, request in enumerate(requests) for key in request.keys]
        replies: list[list[Written]] = [[] for _ in requests]
        for batch in batches([requests[slot.request] for slot in slots], self.compute):
            together = groupby(
                (slots[index] for index in batch), key=lambda slot: self.caching != "none" or slot.request
            )
            for chosen in (list(group) for _, group in together):
                written = self._batch(
                    [requests[slot.request] for slot in chosen], [slot.key for slot in chosen]
                )
                for slot, reply in zip(chosen, written, strict=True):
                    replies[slot.request].append(reply)
        return replies

    def _batch(self, requests: list[Request], keys: list[tuple[int, ...]]) -> list[Written]:
        device, longest = self.compute.device, max(request.budget for request in requests)
        uniforms = np.stack([1 - np.random.default_rng(key).random(longest) for key in keys])
        draws = torch.as_tensor(uniforms, dtype=torch.float32).to(device)
        budgets = torch.tensor([request.budget for request in requests], device=device)
        ends = torch.tensor(self.end_ids, device=device)
        ids = torch.full((len(requests), longest), -1, device=device)
        log_probs, values = torch.zeros(2, *ids.shape, device=device)

        distinct = {_identity(request.prompt): request.prompt for request in requests}
        places = {identity: place for place, identity in enumerate(distinct)}
        decoding = Decoding(self.model, list(distinct.values()), self.compute, self.caching, self.value_head)
        decoding.select(budgets.new_tensor([places[_identity(request.prompt)] for request in requests]))
        live = torch.arange(len(requests), device=device)
        for step in range(longest):
            tokens, drawn = self.distribution.draw(decoding.logits, draws[live, step])
            ids[live, step] = tokens
            log_probs[live, step], values[live, step] = drawn, decoding.values
            going = (~torch.isin(tokens, ends) & (budgets[live] > step + 1)).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(live):
                decoding.select(going)
                live, tokens = live[going], tokens[going]
            decoding.append(tokens)
        rows = zip((ids >= 0).sum(1).tolist(), ids.tolist(), log_probs.tolist(), values.tolist(), strict=True)
        return [Written(tokens[:n], Drawn(own[:n], expected[:n])) for n, tokens, own, expected in rows]


def _identity(prompt: Tree) -> tuple[bytes, bytes]:
    return prompt.prefix.tobytes(), prompt.branches[0].ids.tobytes()


def batches(requests: Sequence[Request], compute: Compute, rows_each: int = 1) -> Iterator[list[int]]:
    """Indices, with prompts of similar length together."""
    order = sorted(range(len(requests)), key=lambda index: -requests[index].prompt.depth)
    budget = max(request.budget for request in requests)
    while order:
        fitting = PASSES_IN_THE_CACHE * compute.max_batch_tokens // (requests[order[0]].prompt.depth + budget)
        size = max(1, min(fitting, compute.max_batch_tokens, _MOST_ROWS) // rows_each)
        yield order[:size]
        del order[:size]
