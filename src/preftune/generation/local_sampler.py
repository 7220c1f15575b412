"""The sampler that runs in this process. Nothing of the model's own generation settings applies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from preftune.console import say
from preftune.data.trees import Tree
from preftune.generation.decoding import Caching, Decoding, beam_search
from preftune.generation.generator import Generated, Request, SamplerOutputs, SamplingParams, Seed
from preftune.models.budget import MICRO_BATCHES_IN_THE_CACHE
from preftune.models.devices import Compute
from preftune.models.fast.kernels import faster_layers
from preftune.models.loading.spec import ModelSpec
from preftune.models.precision import weights_cast_once
from preftune.models.probe import disagreement, probe_trees, tolerance_for
from preftune.models.scoring.scorer import Scorer

_MOST_ROWS = 512
_PROBE_TOKENS = 6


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
            with weights_cast_once(self.model, self.compute):
                return search(own, params)

        generated = self.compute.retry_on_oom(attempt, least=1) if own else []
        completions = dict(zip(chain(*shares), chain(*distributed.gather(generated)), strict=True))
        return [completions[index] for index in range(len(requests))]

    def _sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        slots = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        completions: list[list[Generated]] = [[] for _ in requests]
        cached = self.caching != "none"
        with torch.no_grad(), faster_layers(self.model) if cached else nullcontext():
            for batch in _batches([requests[index] for index, _ in slots], self.compute):
                for _, group in groupby((slots[i] for i in batch), key=lambda slot: cached or slot[0]):
                    indices, seeds = zip(*group, strict=True)
                    generated = self._sample_batch([requests[index] for index in indices], seeds, params)
                    for index, completion in zip(indices, generated, strict=True):
                        completions[index].append(completion)
        return completions

    def _sample_batch(
        self, requests: list[Request], seeds: Sequence[Seed], params: SamplingParams
    ) -> list[Generated]:
        device, longest = self.compute.device, max(request.max_new_tokens for request in requests)
        uniforms = np.stack([1 - np.random.default_rng(seed).random(longest) for seed in seeds])
        draws = torch.as_tensor(uniforms, dtype=torch.float32).to(device)
        budgets = torch.tensor([request.max_new_tokens for request in requests], device=device)
        ends = torch.tensor(self.end_ids, device=device)
        ids = torch.full((len(requests), longest), -1, device=device)
        log_probs, values = torch.zeros(2, *ids.shape, device=device)

        distinct = {_identity(request.prompt): request.prompt for request in requests}
        places = {identity: place for place, identity in enumerate(distinct)}
        decoding = Decoding(self.model, list(distinct.values()), self.compute, self.caching, self.value_head)
        decoding.select(budgets.new_tensor([places[_identity(request.prompt)] for request in requests]))
        live = torch.arange(len(requests), device=device)
        for step in range(longest):
            tokens, drawn = _draw(decoding.logits, draws[live, step], params)
            ids[live, step] = tokens
            log_probs[live, step], values[live, step] = drawn, decoding.values
            if self.watch:
                self.watch(ids[0, : step + 1].tolist())
            going = (~torch.isin(tokens, ends) & (budgets[live] > step + 1)).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(live):
                decoding.select(going)
                live, tokens = live[going], tokens[going]
            decoding.append(tokens)
        rows = zip((ids >= 0).sum(1).tolist(), ids.tolist(), log_probs.tolist(), values.tolist(), strict=True)
        return [
            Generated(tokens[:n], SamplerOutputs(own[:n], expected[:n])) for n, tokens, own, expected in rows
        ]

    def _beam_search(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        """As many completions as a request has seeds, the best first."""
        beams: dict[int, list[Generated]] = {}
        for max_new_tokens in dict.fromkeys(request.max_new_tokens for request in requests):
            indices = [
                index for index, request in enumerate(requests) if request.max_new_tokens == max_new_tokens
            ]
            for batch in _batches([requests[index] for index in indices], self.compute, params.num_beams):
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
    expected = torch.cat([_two_tokens_on(model, [prompt], compute, "none") for prompt in prompts])
    narrow = replace(compute, max_batch_tokens=_PROBE_TOKENS)
    for caching in ("in pieces", "whole"):
        with weights_cast_once(model, compute), faster_layers(model):
            attempt = partial(_two_tokens_on, model, prompts, narrow, caching)
            obstacle = disagreement(attempt, expected, tolerance_for(model, compute))
        if obstacle is None:
            return replace(sampler, caching=caching)
    say("note", f"generating slowly, a prompt at a time and without a key-value cache: {obstacle}")
    return sampler


def _two_tokens_on(model: Any, prompts: list[Tree], compute: Compute, caching: Caching) -> Tensor:
    """The next token's log-probabilities, once each prompt has been given its last token twice more."""
    decoding = Decoding(model, prompts, compute, caching)
    tokens = torch.tensor([int(prompt.prefix[-1]) for prompt in prompts], device=compute.device)
    for _ in range(2):
        decoding.select(torch.arange(len(prompts), device=compute.device))
        decoding.append(tokens)
    return decoding.logits.log_softmax(-1).nan_to_num(neginf=0)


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


def _identity(prompt: Tree) -> tuple[bytes, bytes]:
    return prompt.prefix.tobytes(), prompt.branches[0].ids.tobytes()


def _batches(requests: Sequence[Request], compute: Compute, rows_each: int = 1) -> Iterator[list[int]]:
    """Indices, with prompts of similar length together."""
    order = sorted(range(len(requests)), key=lambda index: -requests[index].prompt.max_seq_len)
    max_new_tokens = max(request.max_new_tokens for request in requests)
    while order:
        fitting = (
            MICRO_BATCHES_IN_THE_CACHE
            * compute.max_batch_tokens
            // (requests[order[0]].prompt.max_seq_len + max_new_tokens)
        )
        size = max(1, min(fitting, compute.max_batch_tokens, _MOST_ROWS) // rows_each)
        yield order[:size]
        del order[:size]
