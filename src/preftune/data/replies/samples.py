"""What a model wrote, as tokens and as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from preftune.console import quote
from preftune.data.examples import Example, Text
from preftune.data.feeders.base import Feeder
from preftune.data.trees import Item, Tokens, Tree

_CONTEXT = 8
"""Tokens of the prompt that are decoded with a reply, since SentencePiece drops a text's first space."""


class Reply(str):
    """The text, with any tags but without the end and pad tokens. It remembers the tokens that made it."""

    prompt: Text
    ids: list[int]
    """All of them, the end token too."""
    finished: bool
    """Whether it ended by itself, before its budget ran out."""


class Drawn(NamedTuple):
    """For each token of a reply, as the sampler saw it."""

    log_probs: list[float]
    """Under the distribution that it was drawn from."""
    values: list[float]
    """Zeros, unless the sampler has a value head."""

    @property
    def log_prob(self) -> float:
        return sum(self.log_probs)


@dataclass(frozen=True)
class Sample:
    item: Item
    """The prompt, with the reply as its one branch."""
    reply: Reply
    content_ids: list[int]
    plain: str
    """The text without any special token, for another model to read."""
    continues: bool
    """Whether the reply goes on from the prompt's last character, rather than answering it."""
    drawn: Drawn | None = None

    @classmethod
    def of(cls, prompt: Item, feeder: Feeder, ids: Sequence[int], drawn: Drawn | None = None) -> Self:
        tree = Tree(prompt.tree.prefix, (prompt.tree.branches[0] + Tokens.of(ids, scored=True),))
        return cls.of_item(prompt._replace(tree=tree), feeder, drawn)

    @classmethod
    def of_item(cls, item: Item, feeder: Feeder, drawn: Drawn | None = None) -> Self:
        vocabulary, (branch,) = feeder.vocabulary, item.tree.branches
        ids = branch.ids[branch.scored].tolist()
        content = [token for token in ids if vocabulary.is_content(token)]
        continues = feeder.continues(item.example.prompt)
        context = item.tree.prefix[-_CONTEXT:].tolist() if continues else []

        def text(*, tags: bool) -> str:
            before, whole = (vocabulary.decode(part, tags=tags) for part in (context, context + content))
            return whole[len(commonprefix([before, whole])) :]

        reply = Reply(text(tags=True))
        reply.prompt, reply.ids, reply.finished = item.example.prompt, ids, ids[-1] in vocabulary.end_ids
        return cls(item, reply, content, text(tags=False), continues, drawn)

    @property
    def example(self) -> Example:
        return self.item.example

    @property
    def where(self) -> str:
        return f"{self.example.row.where} (reply {quote(self.reply)})"

    def as_dict(self) -> dict[str, Any]:
        return {"prompt": self.example.prompt, "completion": str(self.reply), "finished": self.reply.finished}


def up_to_the_end(ids: list[int], end_ids: list[int]) -> list[int]:
    """With the first end token, if there is one."""
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in end_ids), None)]


def groups_of(samples: Sequence[Sample]) -> list[list[int]]:
    """The places of the replies to each row."""
    groups = defaultdict(list)
    for place, sample in enumerate(samples):
        groups[sample.example.row].append(place)
    return list(groups.values())
