"""The sampler that runs in this process. Nothing of the model's own generation settings applies."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from preftune.console import say
from preftune.data.trees import Tree, common_length
from preftune.generation.decoding import Caching, Decoding, beam_search
from preftune.generation.generator import Generated, Request, SamplerOutputs, SamplingParams, Seed
from preftune.generation.merged_lora import merged_lora
from preftune.generation.shared_decoding import CACHED_ATTENTION, SharedDecoding
from preftune.models.budget import MICRO_BATCHES_IN_THE_CACHE
from preftune.models.devices import Compute
from preftune.models.fast.kernels import faster_layers
from preftune.models.loading.spec import ModelSpec
from preftune.models.patches import attending_with
from preftune.models.precision import weights_cast_once
from preftune.models.probe import disagreement, probe_trees, tolerance_for
from preftune.models.scoring.scorer import Scorer
from preftune.tensors import to_device

_MOST_ROWS = 512
_PROBE_TOKENS = 6
_TOKENS_BETWEEN_WAITS = 8


@dataclass(frozen=True)
class LocalSampler:
    """A completion depends on its seed alone, up to rounding, and not on what else is in the batch."""

    model: Any
    compute: Compute
    end_ids: list[int]
    caching: Caching = "in pieces"
    """Without a cache a batch has one prompt, so that there is no padding either, and no layer is changed."""
    value_head: nn.Module | None = None
    watch: Callable[[list[int]], None] | None = None
    """For streaming: gets the first completion's tokens so far, after each."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        """Each process generates its share, in batches that fit its memory, and all get all completions."""
        distributed, search = (
            self.compute.distributed,
            self._beam_search if params.num_beams > 1 else self._sample,
        )
        shares = distributed.partition(
            [len(r.seeds) * (r.prompt.max_seq_len + r.max_new_tokens) for r in requests]
        )
        own = [requests[index] for index in shares[distributed.rank]]

        def attempt() -> list[list[Generated]]:
            steps = max(request.max_new_tokens for request in own)
            with weights_cast_once(self.model, self.compute), merged_lora(self.model, self.compute, steps):
                return search(own, params)

        generated = self.compute.retry_on_oom(attempt, least=1) if own else []
        completions = dict(zip(chain(*shares), chain(*distributed.gather(generated)), strict=True))
        return [completions[index] for index in range(len(requests))]

    def _sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        slots = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        completions: list[list[Generated]] = [[] for _ in requests]
        cached, rows = self.caching != "none", [requests[index] for index, _ in slots]
        with self._patched():
            for batch, at_once in _batches(rows, self.compute, shared=self.caching == "shared"):
                for _, group in groupby((slots[i] for i in batch), key=lambda slot: cached or slot[0]):
                    indices, seeds = zip(*group, strict=True)
                    own = [requests[index] for index in indices]
                    generated = self._sample_batch(own, seeds, params, min(at_once, len(own)))
                    for index, completion in zip(indices, generated, strict=True):
                        completions[index].append(completion)
        return completions

    @contextmanager
    def _patched(self) -> Iterator[None]:
        layers = nullcontext() if self.caching == "none" else faster_layers(self.model)
        attention = (
            attending_with(self.model, CACHED_ATTENTION) if self.caching == "shared" else nullcontext()
        )
        with torch.no_grad(), layers, attention:
            yield

    def _begin(self, prompts: list[Tree], max_new_tokens: int, at_once: int) -> Decoding | SharedDecoding:
        if self.caching == "shared":
            return SharedDecoding(self.model, prompts, self.compute, max_new_tokens, at_once, self.value_head)
        return Decoding(self.model, prompts, self.compute, self.caching, self.value_head)

    def _sample_batch(
        self, requests: list[Request], seeds: Sequence[Seed], params: SamplingParams, at_once: int
    ) -> list[Generated]:
        device, budgets = self.compute.device, np.array([request.max_new_tokens for request in requests])
        uniforms = np.stack([1 - np.random.default_rng(seed).random(budgets.max()) for seed in seeds])
        draws, ends = to_device(uniforms, device, torch.float32), to_device(self.end_ids, device)
        ids = torch.full(uniforms.shape, -1, device=device)
        log_probs, values = torch.zeros(2, *ids.shape, device=device)
        between_looks = 1 if device.type == "cpu" or self.watch else _TOKENS_BETWEEN_WAITS

        decoding = self._begin([request.prompt for request in requests], int(budgets.max()), at_once)
        # The rows that are running and their tokens so far, on the host and on the device.
        begun, live = at_once, np.stack([np.arange(at_once), np.zeros(at_once, np.int64)])
        row, place = to_device(live.copy(), device)
        ended = torch.zeros(len(ids), dtype=torch.bool, device=device)
        for step in count(1):
            tokens, drawn = _draw(decoding.logits, draws[row, place], params)
            ids[row, place] = tokens.masked_fill(ended[row], -1)
            log_probs[row, place], values[row, place] = drawn, decoding.values
            ended[row] |= (tokens[:, None] == ends).any(1)
            place, live[1] = place + 1, live[1] + 1
            if self.watch:
                self.watch([token for token in ids[0].tolist() if token >= 0])
            # A row that has ended may run on for a while, but not past its budget, where its positions end.
            within_budget = live[1] < budgets[live[0]]
            if step % between_looks and within_budget.all():
                decoding.append(tokens)
                continue
            going = np.flatnonzero(~ended.cpu().numpy()[live[0]] & within_budget)
            if not len(going) and begun == len(ids):
                break
            if len(going) < len(tokens):
                decoding.keep(going)
            if len(going):
                decoding.append(tokens[to_device(going, device)])
            new = np.arange(begun, begun := begun + decoding.refill())
            live = np.c_[live[:, going], [new, np.zeros_like(new)]]
            row, place = to_device(live.copy(), device)
        rows = zip((ids >= 0).sum(1).tolist(), ids.tolist(), log_probs.tolist(), values.tolist(), strict=True)
        return [
            Generated(tokens[:n], SamplerOutputs(own[:n], expected[:n])) for n, tokens, own, expected in rows
        ]

    def two_tokens_on(self, prompts: list[Tree]) -> Tensor:
        """The next log-probabilities, once each prompt has been given its last token twice more."""
        with self._patched():
            decoding = self._begin(prompts, 2, len(prompts))
            tokens = to_device([int(prompt.prefix[-1]) for prompt in prompts], self.compute.device)
            for _ in range(2):
                decoding.keep(np.arange(len(prompts)))
                decoding.append(tokens)
        return decoding.logits.log_softmax(-1).nan_to_num(neginf=0)

    def _beam_search(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        """As many completions as a request has seeds, the best first."""
        beams: dict[int, list[Generated]] = {}
        for max_new_tokens in dict.fromkeys(request.max_new_tokens for request in requests):
            indices = [
                index for index, request in enumerate(requests) if request.max_new_tokens == max_new_tokens
            ]
            for batch, _ in _batches([requests[index] for index in indices], self.compute, params.num_beams):
                prompts = [requests[indices[i]].prompt for i in batch]
                found = beam_search(self.model, prompts, max_new_tokens, params, self.end_ids, self.compute)
                beams.update(zip((indices[i] for i in batch), found, strict=True))
        return [beams[index][: len(request.seeds)] for index, request in enumerate(requests)]


@torch.no_grad()
def make_local_sampler(scorer: Scorer, spec: ModelSpec) -> LocalSampler:
    """With a key-value cache where a probe agrees: some models mishandle a cache or left padding."""
    model, compute, trees = scorer.model, scorer.compute, probe_trees(spec)
    sampler = LocalSampler(model, compute, spec.end_ids, "none", scorer.value_head)
    lead = trees[0].branches[0][: trees[0].branches[0].completion_start]
    prompts = [Tree(tree.prefix, (lead,)) for tree in trees]
    expected = torch.cat([sampler.two_tokens_on([prompt]) for prompt in prompts])
    narrow = replace(compute, max_batch_tokens=_PROBE_TOKENS)
    packs = scorer.path == "fast" and spec.info.family == "decoder"
    ways: list[Caching] = ["shared", "in pieces", "whole"] if packs else ["in pieces", "whole"]
    for caching in ways:
        with weights_cast_once(model, compute):
            attempt = partial(replace(sampler, compute=narrow, caching=caching).two_tokens_on, prompts)
            obstacle = disagreement(attempt, expected, tolerance_for(model, compute))
        if obstacle is None:
            return replace(sampler, caching=caching)
    say("note", f"generating slowly, a prompt at a time and without a key-value cache: {obstacle}")
    return sampler


def _draw(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities, from a number in (0, 1] for each row."""
    if params.temperature == 0:
        best, tokens = logits.max(-1)
        return tokens, best * 0  # NaN stays NaN
    order = None
    if params.top_k or params.top_p < 1:
        logits, order = logits.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
    weights = (logits if params.temperature == 1 else logits / params.temperature).softmax(-1)
    cumulative = weights.cumsum(-1)
    total = cumulative[:, -1:]
    if params.top_p < 1:
        total = cumulative.gather(1, _first_to_reach(cumulative, params.top_p * total))
    picked = _first_to_reach(cumulative, uniforms[:, None] * total)
    log_probs = (weights.gather(1, picked) / total).log()
    return (picked if order is None else order.gather(1, picked))[:, 0], log_probs[:, 0]


def _first_to_reach(cumulative: Tensor, levels: Tensor) -> Tensor:
    return torch.searchsorted(cumulative, levels).clamp(max=cumulative.shape[1] - 1)


def _batches(
    requests: Sequence[Request], compute: Compute, rows_each: int = 1, *, shared: bool = False
) -> Iterator[tuple[list[int], int]]:
    """Indices, with prompts of similar length together, and how many of them fit at once.

    A `shared` cache has room for more rows, and goes on to those that wait while they fill half of a slot.
    """
    order = sorted(range(len(requests)), key=lambda index: -requests[index].prompt.max_seq_len)
    max_new_tokens = max(request.max_new_tokens for request in requests)
    first = requests[0].prompt.prefix
    common = min(common_length(first, request.prompt.prefix) for request in requests) if shared else 0
    samples = math.gcd(*(len(request.seeds) for request in requests)) if shared else 1
    capacity = MICRO_BATCHES_IN_THE_CACHE * compute.max_batch_tokens
    room = capacity - min(common, capacity // 2)  # as in a micro-batch
    most_rows = min(compute.max_batch_tokens, _MOST_ROWS)
    while order:
        rest = requests[order[0]].prompt.max_seq_len - common
        # Rows share the rest of their prompt in groups of one size, so a batch must hold whole groups.
        alike = math.gcd(samples, len(order))
        largest = min(alike, most_rows, (room - rest) // max_new_tokens)
        in_a_group = next((rows for rows in range(largest, 0, -1) if alike % rows == 0), 1)
        groups = min(room // (rest + in_a_group * max_new_tokens), most_rows // in_a_group)
        size = at_once = min(len(order), max(1, in_a_group * groups // rows_each))
        shortest = common + (rest - in_a_group * max_new_tokens) / 2
        while shared and size < len(order) and requests[order[size]].prompt.max_seq_len >= shortest:
            size += in_a_group
        yield order[:size], at_once
        del order[:size]
