"""The prompt that a reward model gets: the one that its own columns, template and prefixes make of a row."""

from dataclasses import dataclass

from preftune.data.examples import Example
from preftune.data.layouts.columns import Columns
from preftune.errors import BadRow, RewardFailed


@dataclass(frozen=True)
class AsTrained:
    name: str
    own: Columns | None
    """None for a model that was trained elsewhere."""
    policy: Columns
    prompt_tokens: list[int] | None

    def __call__(self, example: Example) -> Example:
        if self.own is None or self.own == self.policy:
            return example
        try:
            return self.own.remade(example, self.policy.opened_by(self.prompt_tokens))
        except BadRow as error:
            raise RewardFailed(
                f"{example.row.where}: {error.problem} {self.name} was trained so: {self.own}.",
                "Give the data the columns that it was trained on.",
            ) from None
