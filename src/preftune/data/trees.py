"""Token trees: what a model is asked to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from preftune.data.examples import Example

Ids = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Tokens:
    """Token ids, and which of them belong to the completion. Masks go by position, never by id."""

    ids: Ids
    scored: NDArray[np.bool_]

    @classmethod
    def of(cls, ids: Sequence[int] | Ids, *, scored: bool) -> Self:
        return cls(np.asarray(ids, dtype=np.int32), np.full(len(ids), scored))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "Tokens":
        return Tokens(self.ids[span], self.scored[span])

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(np.concatenate([self.ids, other.ids]), np.concatenate([self.scored, other.scored]))

    @property
    def completion_start(self) -> int:
        return int(self.scored.argmax()) if self.scored.any() else len(self)


@dataclass(frozen=True, slots=True)
class Tree:
    """A prefix that is not scored, and branches that each see the prefix but not one another."""

    prefix: Ids
    branches: tuple[Tokens, ...]

    @classmethod
    def of(cls, paths: Sequence[Tokens]) -> Self:
        """Factor out what whole sequences share before their completions begin."""
        shared = min(shared_length(paths), *(path.completion_start for path in paths))
        return cls(paths[0].ids[:shared], tuple(path[shared:] for path in paths))

    @classmethod
    def joined(cls, trees: Sequence["Tree"]) -> Self:
        """One tree with all the branches of trees that have the same prefix."""
        return cls(trees[0].prefix, tuple(branch for tree in trees for branch in tree.branches))

    def paths(self) -> list[Tokens]:
        """Each branch as a whole sequence."""
        return [Tokens.of(self.prefix, scored=False) + branch for branch in self.branches]

    def overlap(self, other: "Tree") -> int:
        """The most tokens with which a path of each begins alike."""
        common = common_length(self.prefix, other.prefix)
        if common < min(len(self.prefix), len(other.prefix)):
            return common
        ours, theirs = self.paths(), other.paths()
        return max(common_length(own.ids, path.ids) for own in ours for path in theirs)

    @property
    def num_tokens(self) -> int:
        """Tokens, with the prefix counted once."""
        return len(self.prefix) + sum(map(len, self.branches))

    @property
    def max_seq_len(self) -> int:
        """Tokens on the longest path."""
        return len(self.prefix) + max(map(len, self.branches))

    @property
    def completion_lengths(self) -> list[int]:
        return [int(branch.scored.sum()) for branch in self.branches]


class Item(NamedTuple):
    """A tokenised example: one row of a data set."""

    example: Example
    tree: Tree
    auxiliary: Tree | None = None
    """Scored too, but without gradients: a judge's other order, or KTO's mismatched completion."""

    @property
    def trees(self) -> tuple[Tree, ...]:
        return (self.tree,) if self.auxiliary is None else (self.tree, self.auxiliary)


def shared_length(paths: Sequence[Tokens]) -> int:
    return min(common_length(paths[0].ids, path.ids) for path in paths)


def common_length(ids: NDArray[np.integer], other: NDArray[np.integer]) -> int:
    same = ids[: len(other)] == other[: len(ids)]
    return len(same) if same.all() else int(same.argmin())


def sharing_order(trees: Sequence[Tree]) -> list[int]:
    """Trees that begin alike come together, and the longer first, so that it holds what follows."""
    keys = [(tree.prefix.tobytes(), tree.branches[0].ids.tobytes()) for tree in trees]
    return sorted(range(len(trees)), key=keys.__getitem__, reverse=True)


def shared_tokens(trees: Sequence[Tree]) -> int:
    """How many of their `num_tokens` a decoder is spared by reading every common beginning once."""
    paths = sorted((path.ids for tree in trees for path in tree.paths()), key=np.ndarray.tobytes)
    distinct = sum(map(len, paths)) - sum(common_length(*both) for both in pairwise(paths))
    return sum(tree.num_tokens for tree in trees) - distinct
