"""Which rows are not independent: those that share a prompt, a conversation or a completion.

A cluster stays on one side of a split, and is drawn as one in every interval.
"""

import re
from collections.abc import Iterable
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from preftune.data.examples import Example, Text, content_of
from preftune.data.transcripts import prompt_turns

Clusters = NDArray[np.int64]
"""For each row, the number of its cluster."""
Keys = NDArray[np.void]

_BANDS, _HASHES_IN_A_BAND = 6, 8
KEYS = np.dtype(
    [
        ("prompt", "<u8"),
        ("completions", "<u8", 2),
        ("texts", "<u8", 2),  # the prompt with each completion
        ("first_exchange", "<u8"),  # of a longer conversation: it is one of the texts of its first row
        ("conversation", "<u8"),  # that and the next turn
        ("near", "<u4", (3, _BANDS)),  # of the prompt and of each completion
    ]
)
"""A row's hashes, with 0 for what it lacks. Run folders store some: see `overlap.py`."""

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_FEWEST_WORDS = 8
_MULTIPLIERS = np.frombuffer(
    b"".join(xxh3_64_intdigest(bytes([n])).to_bytes(8) for n in range(_BANDS * _HASHES_IN_A_BAND)), "<u8"
)[:, None] | np.uint64(1)
_STOCK_TEXT, _STOCK_OPENING = 10, 100
"""What more clusters than this have in common is a template or a stock phrase, and joins none of them."""


def keys_of(example: Example) -> bytes:
    turns = [(role, _words(text)) for role, text in _turns(example.prompt)]
    prompt = [word for _, words in turns for word in words]
    completions = [
        [word for _, text in _turns(completion) for word in _words(text)]
        for completion in example.completions[:2]
    ]
    replied = next((place + 1 for place, (role, _) in enumerate(turns[:-1]) if role == "assistant"), 0)
    openings = [
        [w for _, words in turns[: replied + more] for w in words] if replied else [] for more in (0, 1)
    ]
    asked = [word for role, words in turns if role != "system" for word in words]
    lacking = 2 - len(completions)
    record = (
        _hash(prompt),
        [*map(_hash, completions), *[0] * lacking],
        [*(_hash(prompt + own) for own in completions), *[0] * lacking],
        *map(_hash, openings),
        [*map(_min_hashes, (asked, *completions, *[[]] * lacking))],
    )
    return np.array(record, KEYS).tobytes()


def keys_in(examples: Iterable[Example]) -> Keys:
    records = bytearray()
    for example in examples:
        records += keys_of(example)
    return np.frombuffer(records, KEYS)


def is_an_instruction(keys: Keys) -> bool:
    """A prompt that all rows share says what to do, and makes none of them more alike than the others."""
    return bool((keys["prompt"] == keys["prompt"][:1]).all())


def clusters_of(keys: Keys) -> Clusters:
    prompts = np.zeros(len(keys), np.uint64) if is_an_instruction(keys) else keys["prompt"]
    completions = keys["completions"] * (prompts == 0)[:, None]
    for key in completions[:1].flatten():
        if (completions == key).any(1).all() and np.ptp(completions.sum(1)):
            completions[completions == key] = 0  # as for an instruction
    clusters = _joined(np.arange(len(keys)), np.column_stack([prompts, completions]))
    for shared, most in (
        (keys["conversation"][:, None], _STOCK_OPENING),
        (np.column_stack([keys["first_exchange"], keys["texts"]]) * (prompts != 0)[:, None], _STOCK_TEXT),
        (keys["near"][:, 0] * (prompts != 0)[:, None], _STOCK_TEXT),
        (keys["near"][:, 1:].reshape(len(keys), 2 * _BANDS), _STOCK_TEXT),
    ):
        wider = _joined(clusters, shared, most)
        # Likenesses that chain half of all rows together come from how the data was made.
        if _largest(wider) - _largest(clusters) <= len(keys) / 2:
            clusters = wider
    return clusters


def _joined(clusters: Clusters, keys: NDArray[Any], most: int | None = None) -> Clusters:
    """Join the clusters whose rows have a key in common, unless more than `most` of them have it."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ordered = np.sort(keys, axis=None)
    repeated = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)])
    if not len(repeated):
        return clusters
    rows, columns = np.nonzero(np.isin(keys, repeated))
    # Each key with each cluster that has it, once. In the graph, the keys are numbered after the clusters.
    key, cluster = np.unique([np.searchsorted(repeated, keys[rows, columns]), clusters[rows]], axis=1)
    kept = np.bincount(key)[key] <= (most or len(keys))
    links, size = (cluster[kept], len(keys) + key[kept]), len(keys) + len(repeated)
    graph = coo_array((np.ones(kept.sum(), bool), links), shape=(size, size))
    return connected_components(graph, directed=False)[1][clusters].astype(np.int64)


def _largest(clusters: Clusters) -> int:
    return int(np.bincount(clusters).max(initial=0))


def _turns(text: Text) -> list[tuple[str, str]]:
    if not isinstance(text, str):
        return [(turn["role"], content_of(turn) or str(turn.get("tool_calls") or "")) for turn in text]
    turns = [(turn.role, text[turn.content_start : turn.end]) for turn in prompt_turns(text)]
    return [(role, said) for role, said in turns if said.strip()] or [("user", text)]


def _words(text: str) -> list[str]:
    """Without letter case and punctuation, unless there is nothing else."""
    return _WORD.findall(text.casefold()) or text.split()


def _hash(words: list[str]) -> int:
    return xxh3_64_intdigest(" ".join(words).encode()) if words else 0


def _min_hashes(words: list[str]) -> NDArray[np.uint64]:
    """MinHash (Broder 1997) of pairs of neighbouring words, in bands.

    Two texts have a band in common 97 times in 100 if they share nine tenths of their pairs, and 2 times in
    100 if they share half.
    """
    if len(words) < _FEWEST_WORDS:
        return np.zeros(_BANDS, np.uint64)
    hashes = np.fromiter(map(crc32, map(str.encode, words)), np.uint64, len(words))
    least = (_MULTIPLIERS * (hashes[:-1] << np.uint64(32) | hashes[1:])).min(1)
    return least.reshape(_BANDS, -1).sum(1) >> np.uint64(16) & np.uint64(2**32 - 1)
