"""The one interface through which a model scores token trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from preftune.data.examples import name_rows
from preftune.data.trees import Ids, Item, Tree
from preftune.errors import NotFinite
from preftune.kinds import Output, Role
from preftune.models.devices import Compute
from preftune.models.fast.head import Head
from preftune.models.fast.packing import Indices
from preftune.models.precision import uncast_adapter_inputs
from preftune.models.routing import experts_per_token, load_balancing_loss, router_logits
from preftune.models.scoring.micro_batches import MicroBatch, run_in_micro_batches
from preftune.progress import progress
from preftune.tensors import to_device

T = TypeVar("T")
Advance = Callable[[int, str], None]

_ITEMS_AT_A_TIME = 8192
_ROWS_TRIED_ALONE = 64
_HOST = torch.device("cpu")


class Scores(NamedTuple):
    totals: Tensor
    """For each branch, in order: a reward, or the summed log-probability of a completion or a verdict."""
    per_token: Tensor
    """What was summed, as [branches, tokens] with zeros after each completion."""
    values: Tensor | None = None
    """Likewise, what a value head expects before each token."""
    router_loss: Tensor | None = None
    """For each branch, the load-balancing loss of a mixture of experts."""

    def sum_of_outputs(self) -> Tensor:
        """A number whose gradient reaches every weight that took part, by every way that a loss's can.

        Under ZeRO 3, a process whose backward pass goes through other modules leaves the rest waiting.
        """
        others = (own.sum() for own in (self.values, self.router_loss) if own is not None)
        return sum(others, self.totals.sum())


class RowScores(NamedTuple):
    """Of many rows, on the CPU."""

    totals: Tensor
    """[rows, completions]: the branches of each row's tree, and then those of its auxiliary tree."""
    tokens: Sequence[Tensor] | None = None
    """If asked for: each row's per-token log-probabilities, one completion after the other."""

    def take(self, rows: Sequence[int]) -> "RowScores":
        tokens = None if self.tokens is None else [self.tokens[row] for row in rows]
        return RowScores(self.totals[list(rows)], tokens)


class Scorer(nn.Module):
    """Token trees in, float32 numbers per completion out. One call is one forward pass of the model.

    It works only within `patched()`, which must span the backward pass too. Outside, the model is as it came.
    """

    path: ClassVar[str]

    def __init__(self, model: Any, role: Role, compute: Compute) -> None:
        super().__init__()
        self.model: Any = model
        self.role, self.compute = role, compute
        self.output: Output | slice = 0
        """A slice keeps several, which are then not one reward."""
        self.temperature = 1.0
        self.value_head: nn.Linear | None = None
        self.sharded = False
        """Its weights are spread over the processes, so all must run equally many micro-batches."""
        self.shards_gradients = False
        """DeepSpeed holds them. So the same goes for training, and a failed micro-batch cannot be undone."""
        self.owns_gradients = False
        """There are no DDP or FSDP hooks, so embedding gradients may be sparse, or be added in place."""
        self.balances_experts = False
        """A pass with gradients also gives the routers' loss."""

    def forward(self, trees: Sequence[Tree]) -> Scores:
        if not (self.balances_experts and torch.is_grad_enabled()):
            return self._scores(trees)
        with router_logits(self.model) as logits:
            scores = self._scores(trees)
        top_k = experts_per_token(self.model.config)
        return scores._replace(router_loss=load_balancing_loss(logits, self.token_places(trees), top_k))

    def _scores(self, trees: Sequence[Tree]) -> Scores:
        if self.role == "policy":
            return self._of_completions(trees)
        with self.compute.autocast():
            scores = (self.label_logits if self.role == "judge" else self.rewards)(trees).float()
        if self.role == "judge":  # the two labels share all the probability
            scores = scores.view(-1, 2).log_softmax(1).flatten()
        return Scores(scores.clone(), scores[:, None].clone())  # FSDP warns of views

    def _of_completions(self, trees: Sequence[Tree]) -> Scores:
        with self.compute.autocast():
            log_probs, states = self.log_probs(trees)
        counts = np.array([count for tree in trees for count in tree.completion_lengths])
        # Padding to a rectangle, unlike index_add, sums in the same order every time on a GPU.
        filled = np.arange(counts.max()) < counts[:, None]
        places = self.tensor(np.array(filled.nonzero())).unbind()

        def by_completion(flat: Tensor) -> Tensor:
            return flat.new_zeros(filled.shape).index_put(places, flat)

        per_token, values = by_completion(log_probs.float()), None
        if self.value_head is not None:
            assert states is not None
            values = by_completion(self.value_head(states.float())[:, 0])
        return Scores(per_token.sum(1), per_token, values)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @contextmanager
    def patched(self) -> Iterator[None]:
        with uncast_adapter_inputs(self.model, self.compute):
            yield

    def log_probs(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor | None]:
        """Of each scored token and, at least for a value head, the hidden state that predicts it."""
        raise NotImplementedError

    def label_logits(self, trees: Sequence[Tree]) -> Tensor:
        """For branches that score one token each. Only the difference within each two of them counts."""
        raise NotImplementedError

    def rewards(self, trees: Sequence[Tree]) -> Tensor:
        raise NotImplementedError

    def _reward_in(self, logits: Tensor) -> Tensor:
        if isinstance(self.output, tuple):
            return (logits.float() * to_device(self.output, logits.device, torch.float32)).sum(1)
        return logits[:, self.output]

    def token_places(self, trees: Sequence[Tree]) -> list[Indices]:
        """For each branch, where the tokens that are read for it lie in the model's flattened input."""
        raise NotImplementedError

    def overlap(self, tree: Tree, other: Tree) -> int:
        """The tokens of `tree` that need not be read again where `other` is in the same micro-batch."""
        same_source = self.model.config.is_encoder_decoder and np.array_equal(tree.prefix, other.prefix)
        return len(tree.prefix) if same_source else 0

    def shared_tokens(self, trees: Sequence[Tree]) -> int:
        """Of their `num_tokens`, those that a decoder's prefix tree spares."""
        return 0

    def cost(self, tree: Tree, depth: int, overlap: int = 0) -> int:
        """The tokens that `tree` adds to a micro-batch whose longest path has `depth` of them."""
        raise NotImplementedError

    @property
    def can_hold(self) -> bool:
        return False

    def holding(self, ids: Ids) -> AbstractContextManager[None]:
        """Read these tokens once for all calls within, whose trees begin with them and score none of them."""
        raise NotImplementedError

    def tensor(self, values: Any) -> Tensor:
        return to_device(values, self.compute.device, torch.long)

    def _head_with(self, **extras: Any) -> Head:
        layer = self.model.get_output_embeddings()
        return Head(layer, self.compute.dtype, owns_gradients=self.owns_gradients, **extras)


def retry_on_oom(attempt: Callable[[], T], trees: Sequence[Tree], scorer: Scorer) -> T:
    """DeepSpeed would keep the gradients of the failed attempt."""
    least = max(scorer.cost(tree, tree.max_seq_len) for tree in trees)
    return scorer.compute.retry_on_oom(attempt, least, may_retry=not scorer.shards_gradients)


@torch.no_grad()
def _scored(
    scorer: Scorer,
    trees: Sequence[Tree],
    keep: Callable[[Scores], list[Tensor]],
    advance: Advance | None = None,
) -> list[tuple[list[int], list[Tensor]]]:
    """The rows of each micro-batch of every process, with what is kept of their scores."""
    distributed, kept = scorer.compute.distributed, list[tuple[list[int], list[Tensor]]]()

    def the_rest() -> None:
        left = sorted(set(range(len(trees))).difference(*(rows for rows, _ in kept)))

        def score(micro_batch: MicroBatch) -> None:
            scores, places = scorer(micro_batch.trees), micro_batch.indices
            if places:
                kept.append(([left[place] for place in places], keep(scores)))
            if places and advance:
                advance(distributed.world_size * len(places), "")

        run_in_micro_batches([trees[row] for row in left], scorer, score)

    retry_on_oom(the_rest, trees, scorer)
    if distributed.world_size == 1:
        return kept
    on_the_host = [(rows, [part.cpu() for part in parts]) for rows, parts in kept]
    return [part for own in distributed.gather(on_the_host) for part in own]


def score_trees(
    scorer: Scorer, trees: Sequence[Tree], advance: Advance | None = None, *, device: torch.device = _HOST
) -> Tensor:
    """[trees, branches], in the order given."""
    micro_batches = _scored(scorer, trees, lambda scores: [scores.totals], advance)
    totals = to_device(torch.cat([own for _, (own,) in micro_batches]), device).view(len(trees), -1)
    return totals.index_select(
        0, to_device(np.argsort([row for rows, _ in micro_batches for row in rows]), device)
    )


def score_tokens(scorer: Scorer, trees: Sequence[Tree]) -> Scores:
    """For trees of one branch: on the CPU, in the order given."""
    per_token = torch.zeros(len(trees), max(tree.completion_lengths[0] for tree in trees))
    values = None if scorer.value_head is None else torch.zeros_like(per_token)
    for rows, parts in _scored(scorer, trees, lambda scores: [t for t in scores[1:] if t is not None]):
        for whole, own in zip((per_token, values), parts, strict=False):
            assert whole is not None
            whole[rows, : own.shape[1]] = own.cpu()
    return Scores(per_token.sum(1), per_token, values)


def score_all(scorer: Scorer, items: Sequence[Item], label: str, *, per_token: bool = False) -> RowScores:
    """A part at a time, since the items may be on disk."""
    totals, tokens, each = [], [], len(items[0].trees)
    with progress(label, each * len(items)) as advance:
        for start in range(0, len(items), _ITEMS_AT_A_TIME):
            trees = [tree for item in items[start : start + _ITEMS_AT_A_TIME] for tree in item.trees]
            sums, own = (
                _with_tokens(scorer, trees, advance)
                if per_token
                else (score_trees(scorer, trees, advance), [])
            )
            totals.append(sums.view(len(trees) // each, -1))
            tokens += own[::each]
    require_finite(scores := torch.cat(totals), items, scorer=scorer)
    return RowScores(scores, tokens if per_token else None)


def score_by_head(scorer: Scorer, items: Sequence[Item], heads: Sequence[int], label: str) -> Tensor:
    """For a reward model with several outputs: each item's rewards by its own."""
    output, scorer.output = scorer.output, slice(None)
    try:
        totals = score_all(scorer, items, label).totals
    finally:
        scorer.output = output
    return totals.view(len(items), len(items[0].tree.branches), -1)[range(len(items)), :, heads]


def _with_tokens(scorer: Scorer, trees: Sequence[Tree], advance: Advance) -> tuple[Tensor, list[Tensor]]:
    totals, tokens = torch.empty(len(trees), len(trees[0].branches)), [torch.empty(0)] * len(trees)
    for rows, (sums, padded) in _scored(scorer, trees, lambda scores: [t.cpu() for t in scores[:2]], advance):
        totals[rows] = sums.view(len(rows), -1)
        for row, own in zip(rows, padded.unflatten(0, (len(rows), -1)), strict=True):
            tokens[row] = own[
                torch.arange(own.shape[1]) < torch.tensor(trees[row].completion_lengths)[:, None]
            ]
    return totals, tokens


def require_finite(
    scores: Tensor, items: Sequence[Item], whose: str = "the model's", scorer: Scorer | None = None
) -> None:
    if broken := [items[row] for row in (~scores.isfinite().all(1)).nonzero().flatten().tolist()]:
        raise NotFinite(
            f"{whose} score is not finite for {name_rows(at_fault(broken, scorer) if scorer else broken)}.",
            "Try --dtype float32. If the model was being trained, lower --learning_rate.",
        )


def at_fault(broken: Sequence[Item], scorer: Scorer) -> Sequence[Item]:
    """A NaN also reaches the rows that share a beginning with its own, so score each of them alone."""
    tried = broken[:_ROWS_TRIED_ALONE]
    alone = [item for item in tried if not score_trees(scorer, item.trees).isfinite().all()]
    return alone if 0 < len(alone) < len(tried) else broken
