"""A tokenizer seen from the outside: its control tokens, and where in a text each token lies."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from preftune.console import quote
from preftune.data.cells import column_value
from preftune.data.examples import Row
from preftune.data.row_log import RowLog
from preftune.data.trees import Ids
from preftune.errors import BadRow, PreftuneError

BREAK = "\ufdd0\ufdd1"
"""Put inside a quoted control token to stop it being matched. Unicode reserves these for internal use."""
_ALL = "all"


class Encoding(NamedTuple):
    ids: Ids
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def touching(self, spans: Iterable[tuple[int, int]]) -> NDArray[np.bool_]:
        """The tokens that have any character within the spans."""
        inside = np.zeros(len(self.ids), dtype=bool)
        for start, end in spans:
            if end > start:
                inside |= (self.ends > start) & (self.starts < end)
        return inside


def control_tokens(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder
    return {token.content: index for index, token in sorted(added.items()) if token.special}


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


class Vocabulary:
    """`end_ids` end a completion, the usual one first. The model has embeddings for the ids below `size`."""

    def __init__(self, tokenizer: Any, end_ids: list[int], size: int) -> None:
        self.tokenizer, self.end_ids, self.size = tokenizer, end_ids, size
        self.opening, self.closing = frame(tokenizer)
        self.unknown_id = None if tokenizer.unk_token_id in end_ids else tokenizer.unk_token_id
        self._pad_id, self._tokens = tokenizer.pad_token_id, len(tokenizer)
        self._control = any_of(token for token in control_tokens(tokenizer) if len(token) > 1)
        self._split = (_Backend if hasattr(tokenizer, "backend_tokenizer") else _Pieces)(tokenizer)

    @property
    def start_id(self) -> int:
        """For where there is nothing else to condition on."""
        return self.end_ids[0] if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def is_content(self, token: int) -> bool:
        return token not in self.end_ids and token != self._pad_id

    def decode(self, ids: list[int], *, tags: bool) -> str:
        """Some models have more outputs than their tokenizers have tokens. Those have no text."""
        known = [token for token in ids if token < self._tokens]
        return self.tokenizer.decode(known, skip_special_tokens=not tags, clean_up_tokenization_spaces=False)

    def without_control_tokens(self, text: str) -> str:
        return self._control.sub("", text)

    def defuse(self, value: Any) -> Any:
        """A copy of a string or of nested messages in which no control token will be recognised."""
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, list | tuple):
            return [self.defuse(item) for item in value]
        if isinstance(value, dict):
            return {key: self.defuse(item) for key, item in value.items()}
        return value

    def encode(self, text: str) -> Encoding:
        encoding = self._split(text)
        if (highest := int(encoding.ids.max(initial=0))) >= self.size:
            token = quote(self.tokenizer.convert_ids_to_tokens(highest))
            raise BadRow(
                f"the model has no embedding for the token {token}.", "Use the model's own tokenizer"
            )
        return encoding


class _Backend:
    def __init__(self, tokenizer: Any) -> None:
        # A copy without the padding, truncation and framing that the original may be set to apply.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = None
        self._backend.add_tokens([AddedToken(BREAK, normalized=False)])
        self._break_id = self._backend.token_to_id(BREAK)
        added = self._backend.get_added_tokens_decoder()
        self._greedy_ids = [index for index, token in added.items() if token.special and token.rstrip]

    def __call__(self, text: str) -> Encoding:
        encoded = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoded.ids, dtype=np.int32)
        offsets = np.array(encoded.offsets, dtype=np.int64).reshape(-1, 2)
        # Some control tokens swallow the white space after them, which may be the completion's.
        for index in np.flatnonzero(np.isin(ids, self._greedy_ids)):
            start, end = offsets[index]
            offsets[index, 1] = start + len(text[start:end].rstrip())
        real = ids != self._break_id
        return Encoding(ids[real], offsets[real, 0], offsets[real, 1])


class _Pieces:
    """For M2M100, whose tokenizer is SentencePiece itself. Tokens are placed by looking for their text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> Encoding:
        pieces = [piece for part in text.split(BREAK) for piece in self._tokenizer.tokenize(part)]
        spans, end = [], 0
        for piece in pieces:
            letters = piece.removeprefix("▁")
            found = text.find(letters, end, end + len(letters) + 8)  # normalising may have changed it
            start = min(end if found < 0 else found, len(text) - 1)
            spans.append((start, end := min(start + len(letters), len(text))))
        starts, ends = np.array(spans, dtype=np.int64).reshape(-1, 2).T
        ids = np.array(self._tokenizer.convert_tokens_to_ids(pieces), dtype=np.int32)
        return Encoding(ids, starts, np.maximum(ends, starts + 1))


class SpellingCheck:
    """Counts characters as well as tokens, since one unknown token can swallow a whole sentence."""

    def __init__(self, unknown_id: int | None) -> None:
        self._unknown_id = unknown_id
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, row: Row, text: str, encoding: Encoding) -> None:
        if self._unknown_id is None:
            return
        unknown = encoding.ids == self._unknown_id
        language = column_value(row, "lang") or column_value(row, "language")
        for group in (_ALL, str(language)) if language else (_ALL,):
            self._counts[group].update(
                tokens=len(unknown),
                unknown=int(unknown.sum()),
                characters=len("".join(text.split())),
                lost=int((encoding.ends - encoding.starts)[unknown].sum()),
            )

    def conclude(self, row_log: RowLog) -> None:
        affected = {group: counts for group, counts in self._counts.items() if counts["unknown"]}
        row_log.unknown_tokens = {
            group: counts["unknown"] / counts["tokens"] for group, counts in affected.items()
        }
        lost = {group: min(1, counts["lost"] / counts["characters"]) for group, counts in affected.items()}
        mostly_lost = ", ".join(f"{group} {share:.0%}" for group, share in lost.items() if share > 0.5)
        problem = f"the model's vocabulary cannot spell {row_log.source}. Text lost: {mostly_lost}."
        remedy = "Use a model whose tokenizer covers the language."
        if lost.get(_ALL, 0) > 0.5:
            raise PreftuneError(problem, remedy)
        if mostly_lost:
            row_log.remark("warning", f"{problem}\n{remedy}")
