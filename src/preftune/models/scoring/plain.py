"""The plain path: the model's own forward on right-padded rows. It serves any architecture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from preftune.data.trees import Ids, Tokens, Tree
from preftune.models.fast.families import logit_changes
from preftune.models.fast.head import token_log_probs
from preftune.models.fast.packing import Indices
from preftune.models.parts import body_of
from preftune.models.patches import head_inputs
from preftune.models.routing import without_router_logits
from preftune.models.scoring.scorer import Scorer
from preftune.tensors import to_device


class PlainScorer(Scorer):
    path = "plain"

    def log_probs(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor | None]:
        with head_inputs(self.model, self.value_head is not None) as states:
            logits, paths = self._next_token_logits(trees)
        places, targets = self._scored_places(paths)
        log_probs = token_log_probs(logits[places].float(), targets, self.temperature)
        return log_probs, states[0][places] if states else None

    def label_logits(self, trees: Sequence[Tree]) -> Tensor:
        """A tree's branches differ only in their last token, so one of them is run for all."""
        logits, paths = self._next_token_logits([Tree(tree.prefix, tree.branches[:1]) for tree in trees])
        places = [
            (row, len(paths[row]) - 2, branch.ids[-1])
            for row, tree in enumerate(trees)
            for branch in tree.branches
        ]
        return logits[self.tensor(np.array(places)).unbind(1)]

    def rewards(self, trees: Sequence[Tree]) -> Tensor:
        rows = [path.ids for tree in trees for path in tree.paths()]
        if self._pad_id is None:  # the model could not tell where a padded row ends
            return torch.cat([self._reward_in(self._logits([row])) for row in rows])
        return self._reward_in(self._logits(rows))

    def token_places(self, trees: Sequence[Tree]) -> list[Indices]:
        if self.role == "judge":
            lengths = [len(tree.paths()[0]) for tree in trees]
        else:
            lengths = [len(path) for tree in trees for path in tree.paths()]
        unread = self.role != "reward"  # a last token predicts nothing
        places = [row * max(lengths) + np.arange(length - unread) for row, length in enumerate(lengths)]
        if self.role == "judge":
            return [own for own, tree in zip(places, trees, strict=True) for _ in tree.branches]
        return places

    def cost(self, tree: Tree, depth: int, overlap: int = 0) -> int:
        return depth * (1 if self.role == "judge" else len(tree.branches))

    @property
    def _pad_id(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "pad_token_id", None)

    def _scored_places(self, paths: list[Tokens]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The rows and columns that predict the scored tokens, and those tokens."""
        rows = np.concatenate([np.full(path.scored.sum(), row) for row, path in enumerate(paths)])
        columns = np.concatenate([np.flatnonzero(path.scored) - 1 for path in paths])
        targets = np.concatenate([path.ids[path.scored] for path in paths])
        return (self.tensor(rows), self.tensor(columns)), self.tensor(targets)

    def _next_token_logits(self, trees: Sequence[Tree]) -> tuple[Tensor, list[Tokens]]:
        """With the sequences that they belong to."""
        if not self.model.config.is_encoder_decoder:
            paths = [path for tree in trees for path in tree.paths()]
            return self._logits([path.ids for path in paths]), paths
        paths = [branch for tree in trees for branch in tree.branches]
        owners = self.tensor([row for row, tree in enumerate(trees) for _ in tree.branches])
        sources, mask = self._padded([tree.prefix for tree in trees])
        encoded = self.model.get_encoder()(input_ids=sources, attention_mask=mask).last_hidden_state
        output = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded[owners]),
            attention_mask=mask[owners],
            decoder_input_ids=self._padded([path.ids[:-1] for path in paths])[0],
            use_cache=False,
        )
        return output.logits, paths

    def _logits(self, rows: list[Ids]) -> Tensor:
        return self.model(**self._inputs(rows)).logits

    def _inputs(self, rows: list[Ids]) -> dict[str, Any]:
        ids, mask = self._padded(rows)
        options = {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}
        return {
            "input_ids": ids,
            "attention_mask": mask,
            **options,
            **without_router_logits(self.model.config),
        }

    def _padded(self, rows: list[Ids]) -> tuple[Tensor, Tensor]:
        return padded(rows, self.compute.device, fill=(self._pad_id or 0) if self.role == "reward" else 0)


class ChunkedHeadScorer(PlainScorer):
    """For a decoder whose rows cannot be packed: its own layers on padded rows, and the fast path's head."""

    path = "padded"

    def log_probs(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        paths, model = [path for tree in trees for path in tree.paths()], self.model
        places, targets = self._scored_places(paths)
        states = body_of(model)(**self._inputs([path.ids for path in paths]))[0][places]
        head = self._head_with(**logit_changes(model.config))
        return head.log_probs(states, targets, self.temperature), states


def padded(
    rows: Sequence[Ids], device: torch.device, *, left: bool = False, fill: int = 0
) -> tuple[Tensor, Tensor]:
    """Rows of unequal length as one rectangle: the ids, and the mask of the real ones."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return to_device(ids, device), to_device(mask, device, torch.long)
