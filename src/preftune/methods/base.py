"""What a method is. It knows nothing of padding, devices, adapters or model families."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from preftune.config.importing import name_of
from preftune.config.training import (
    EvalSampleOptions,
    LossOptions,
    MethodChoice,
    ReferenceOptions,
    TrainOptions,
)
from preftune.data.examples import Example, Labelled, Pair, name_rows
from preftune.data.lazy import mapped
from preftune.data.row_log import RowLog
from preftune.errors import NotFinite, PreftuneError
from preftune.kinds import Ranking, Role
from preftune.tensors import to_device, torch

if TYPE_CHECKING:
    from preftune.data.fields import ColumnReader
    from preftune.data.processors.base import Processor
    from preftune.data.trees import Item


@dataclass(frozen=True)
class Batch:
    """What a loss gets: one micro-batch, as the model scored it.

    Tensors are [rows, completions], and of a pair the chosen completion is first. Those of tokens are
    [rows, completions, tokens], with zeros after each completion.

    Example:
        def dpo_loss(batch):
            chosen, rejected = (batch.logps - batch.ref_logps).unbind(1)
            return -F.logsigmoid(0.1 * (chosen - rejected))
    """

    examples: Sequence[Example]
    scores: torch.Tensor
    """Rewards, or summed log-probabilities."""
    lengths: torch.Tensor
    """The tokens of each completion, with its end token."""
    ref_scores: torch.Tensor | None = None
    auxiliary: torch.Tensor | None = None
    """The scores of `Item.auxiliary` less the reference's, for all rows of the update and not only these."""
    # For a loss of the user's own:
    token_scores: torch.Tensor | None = None
    token_ref_scores: torch.Tensor | None = None
    of_a_reward_model: bool = False
    columns: ColumnReader | None = None

    @classmethod
    def of(cls, items: Sequence[Item], scores: torch.Tensor, ref_scores: torch.Tensor | None) -> Self:
        """Columns beyond the trees' own branches belong to the auxiliary trees."""
        count = len(items[0].tree.branches)
        ref_scores = None if ref_scores is None else to_device(ref_scores, scores.device)
        auxiliary = None
        if scores.shape[1] > count:
            auxiliary = scores[:, count:] if ref_scores is None else scores[:, count:] - ref_scores[:, count:]
        return cls(
            [item.example for item in items]
            if isinstance(items, list)
            else mapped(attrgetter("example"), items),
            scores[:, :count],
            to_device([item.tree.completion_lengths for item in items], scores.device),
            None if ref_scores is None else ref_scores[:, :count],
            auxiliary,
        )

    @property
    def logps(self) -> torch.Tensor:
        """Each completion's summed log-probability under the policy."""
        return self._of_a_policy("logps", self.scores)

    @property
    def ref_logps(self) -> torch.Tensor:
        """The same under the reference, without a gradient."""
        return self._of_a_policy("ref_logps", self.ref_scores)

    @property
    def token_logps(self) -> torch.Tensor:
        """Each token's log-probability under the policy."""
        return self._of_a_policy("token_logps", self.token_scores)

    @property
    def token_ref_logps(self) -> torch.Tensor:
        """The same under the reference, without a gradient."""
        return self._of_a_policy("token_ref_logps", self.token_ref_scores)

    @property
    def mask(self) -> torch.Tensor:
        """True for the real tokens."""
        longest = self._of_a_policy("mask", self.token_scores).shape[2]
        return torch.arange(longest, device=self.lengths.device) < self.lengths[:, :, None]

    @property
    def rewards(self) -> torch.Tensor:
        """A reward model's score of each completion."""
        if not self.of_a_reward_model:
            raise AttributeError("only a reward model has batch.rewards; a policy has batch.logps")
        return self.scores

    @property
    def labels(self) -> torch.Tensor:
        """[rows]: for completions labelled good or bad, True for the good ones."""
        if not isinstance(self.examples[0], Labelled):
            raise AttributeError("only completions labelled good or bad have batch.labels")
        return self.tensor([isinstance(own, Labelled) and own.good for own in self.examples]).bool()

    def column(self, name: str) -> Any:
        """A column of the data: a tensor [rows] if it holds numbers, and else a list."""
        assert self.columns
        values, numeric = self.columns.read(name, self.examples)
        return self.tensor(values) if numeric else values

    def tensor(self, values: Sequence[float]) -> torch.Tensor:
        """A number for each row, on the device of the scores."""
        return to_device(values, self.scores.device, self.scores.dtype)

    def ranking_scores(self, ranking: Ranking) -> torch.Tensor:
        """The number by which each completion is ranked."""
        values = self.scores
        if ranking == "verdict":  # the mean probability over both orders
            assert self.auxiliary is not None
            return (values.exp() + self.auxiliary.exp()) / 2
        if ranking.endswith("implicit_reward"):
            assert self.ref_scores is not None
            values = values - self.ref_scores
        return values / self.lengths if ranking.startswith("mean_") else values

    def _of_a_policy(self, name: str, values: torch.Tensor | None) -> torch.Tensor:
        if self.of_a_reward_model:
            raise AttributeError(f"a reward model has no batch.{name}, but batch.rewards")
        if values is None:
            raise AttributeError(f"there is no batch.{name}, since --ref_model is none")
        return values


class Losses(NamedTuple):
    loss: torch.Tensor
    """One per row or, online, per token. They are summed, and divided by the whole update's `num_items`."""
    metrics: dict[str, torch.Tensor]
    """Logged as means. NaN marks a row that a metric does not apply to."""

    def metric(self, name: str) -> torch.Tensor:
        return self.metrics[name] if name in self.metrics else torch.full_like(self.loss, torch.nan)


@dataclass
class MetricSums:
    """The loss and the metrics as sums, so that their means do not depend on how the rows were divided."""

    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, parts: Sequence[Losses], num_items: int) -> Self:
        names = list(dict.fromkeys(name for part in parts for name in part.metrics))
        columns = [torch.stack([part.loss, *map(part.metric, names)]).detach() for part in parts]
        loss, *metrics = torch.cat(columns, dim=1).cpu().double()
        sums, counts = {"loss": float(loss.sum())}, {"loss": num_items}
        for name, values in zip(names, metrics, strict=True):
            sums[name], counts[name] = float(values.nansum()), int((~values.isnan()).sum())
        return cls(Counter(sums), Counter(counts))

    @classmethod
    def of_means(cls, metrics: dict[str, float]) -> Self:
        return cls(Counter(metrics), Counter(metrics.keys()))

    @classmethod
    def of_values(cls, name: str, values: torch.Tensor) -> Self:
        return cls(Counter({name: float(values.sum())}), Counter({name: len(values)}))

    def add(self, other: Self) -> None:
        self.sums.update(other.sums)
        self.counts.update(other.counts)

    def means(self) -> dict[str, float]:
        """Without the metrics that applied to no row."""
        return {name: total / self.counts[name] for name, total in self.sums.items() if self.counts[name]}


class ImplicitRewards(NamedTuple):
    """What the report needs to warn that better and worse completions both get less likely."""

    metrics: tuple[str, str]
    """The metrics that hold beta times their log-ratios to the reference."""
    per_token: bool
    remedy: str


@dataclass(frozen=True, kw_only=True)
class BaseMethod(TrainOptions):
    name: ClassVar[str]
    title: ClassVar[str] = ""
    command: ClassVar[str]
    role: ClassVar[Role]
    kinds: ClassVar[tuple[type[Example], ...]]
    """The kinds of data that it can learn from, its own first."""
    full_learning_rate: ClassVar[float]
    """For training all weights of a small model."""
    imitates: ClassVar[bool] = False
    """Whether its loss holds the model to given completions, which makes a high learning rate safer."""
    loss_options: ClassVar[tuple[str, ...]] = ()
    """The options that only its own loss reads, which a loss function would leave without effect."""

    def __init_subclass__(cls) -> None:
        cls.command = "train" if issubclass(cls, MethodChoice) else getattr(cls, "name", "")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_name and isinstance(self, MethodChoice):
            raise PreftuneError("--method and --loss_function both give a loss.", "Keep one of the two.")
        for name in self.loss_options if self.loss_name else ():
            if getattr(self, name) != getattr(type(self), name):
                raise PreftuneError(
                    f"--{name} belongs to the loss that --loss_function replaces.",
                    "Set it in your function instead.",
                )

    @property
    def loss_name(self) -> str | None:
        """Of the function that replaces its loss."""
        function = self.loss_function if isinstance(self, LossOptions) else None
        return None if function is None else name_of(function)

    @property
    def has_custom_loss(self) -> bool:
        return bool(self.loss_name) or isinstance(self, MethodChoice)

    @property
    def reads_columns(self) -> bool:
        return self.has_custom_loss or super().reads_columns

    @property
    def takes_steps(self) -> bool:
        """Whether an optimizer trains it, and so a learning rate and a batch size apply."""
        return True

    @property
    def ranking(self) -> Ranking:
        return "likelihood"

    @property
    def reward_scale(self) -> float | None:
        """Times a policy's log-ratio to the reference, the reward that its loss reads as log-odds."""
        return None

    @property
    def needs_reference(self) -> bool:
        return self.ranking.endswith("implicit_reward")

    @classmethod
    def implicit_rewards(cls, options: Mapping[str, Any]) -> ImplicitRewards | None:
        """Of a run with these options, if it logs any."""
        return None

    def select(self, example: Example, row_log: RowLog) -> Example | None:
        """What the model must score for this example, or None once it is logged as dropped."""
        if isinstance(example, Pair) and example.margin:
            row_log.note(example.row, "margin_unused")
        return example

    def selection_key(self) -> str | None:
        """For the cache of tokens, whose key covers the package's code. A `select` that reads options must
        add them here. One from outside the package may read anything, so its tokens are not cached.
        """
        return self.select.__qualname__ if self.select.__module__.startswith("preftune.") else None

    def prepare_dataset(self, items: Sequence[Item], processor: Processor) -> Sequence[Item]:
        """The rows to train on, from the tokenised examples."""
        return items

    def with_data_defaults(self, items: Sequence[Item]) -> Self:
        """With the options filled in that depend on the training rows."""
        return self

    def maybe_swap_order(self, item: Item, swap: bool) -> Item:
        """For a method whose model sees both completions, and must not learn their order."""
        return item

    def num_items(self, items: Sequence[Item]) -> int:
        """What the summed loss of these rows is divided by, as transformers' `num_items_in_batch`."""
        return len(items)

    def loss(self, batch: Batch) -> Any:
        """A loss per row, or that and a dict of metrics. The built-in methods return `Losses`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Method(LossOptions, ReferenceOptions, EvalSampleOptions, BaseMethod):
    """A training method of your own: its annotated attributes are options, and `loss` is its loss.

    Example:
        class Hinge(preftune.Method):
            margin: float = 1.0

            def loss(self, batch):
                chosen, rejected = (batch.logps - batch.ref_logps).unbind(1)
                return (self.margin - chosen + rejected).relu()

        preftune.train(Hinge, model="distilbert/distilgpt2", data="pairs.jsonl", margin=2)
    """

    role: ClassVar[Role] = "policy"
    data_kind: ClassVar[Literal["pairs", "unpaired", "demonstrations"]] = "pairs"
    """What the data is converted to, if the class does not set `kinds`."""
    full_learning_rate: ClassVar[float] = 5e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        spared = self.ref_model == "none" and self.has_custom_loss
        if self.ref_model is not None and not self.needs_reference and not spared:
            raise PreftuneError("this loss has no reference.", "Remove --ref_model.")

    @property
    def ranking(self) -> Ranking:
        if self.role == "reward":
            return "reward"
        return "likelihood" if self.ref_model == "none" else "implicit_reward"

    @property
    def needs_reference(self) -> bool:
        may_read_it = self.has_custom_loss and self.role == "policy" and self.ref_model != "none"
        return may_read_it or super().needs_reference


def rows_not_finite(items: Sequence[Item], rows: list[int], parts: list[Losses]) -> list[int]:
    losses = torch.cat([part.loss for part in parts]) if parts else torch.empty(0)
    sizes = [1 if len(losses) == len(rows) else items[row].tree.completion_lengths[0] for row in rows]
    return [row for row, own in zip(rows, losses.split(sizes), strict=True) if not own.isfinite().all()]


def not_finite(what: str, method: BaseMethod, items: Sequence[Item]) -> NotFinite:
    remedy = "Lower --learning_rate, try --dtype float32, or check those rows."
    if method.has_custom_loss:
        what += f" from {method.loss_name or f'{method.name}.loss'}"
        remedy = "Look for a log, root or division of 0, as in the padding; or lower --learning_rate."
    return NotFinite(f"the {what} is not finite for {name_rows(items)}.", remedy)
