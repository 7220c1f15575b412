"""The work that a long job has done so far, in a file beside its output, so that it can go on from there."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64

from preftune.config.common import ModelOptions
from preftune.config.importing import name_of
from preftune.config.judging import API_JUDGE_OPTIONS
from preftune.config.reading import ReadOptions
from preftune.config.rollouts import EpisodeOptions, ServerOptions
from preftune.console import count, quote, say
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.outputs import as_line, locked, open_lines, writing

_FREE_TO_CHANGE = {
    *(field.name for part in (ModelOptions, ReadOptions, ServerOptions) for field in fields(part)),
    *("reward_model", "reward_function", "reward_timeout", "judge", "split", "prompt", "system_prompt"),
    *("output", "resume", "min_gap", "keep_columns", "column_prefix", "keep_all"),
    *("tools", "environment", "max_turns", "tool_timeout", "dry_run", *API_JUDGE_OPTIONS),
}
"""The models and the data are known by their contents instead."""


class Journal:
    """A line that says which job it is, and then a line for each piece of work."""

    def __init__(self, path: Path | None = None, done: int = 0, file: IO[str] | None = None) -> None:
        self._path, self.done, self._file = path, done, file

    def earlier(self) -> Iterator[dict[str, Any]]:
        if self._path:
            with self._path.open("rb") as file:
                yield from map(json.loads, islice(file, 1, 1 + self.done))

    def add(self, entry: dict[str, Any]) -> dict[str, Any]:
        if self._path and self._file:
            with writing(self._path):
                self._file.write(as_line(entry))
        return entry


def job_of(
    options: Any, model: Any, items: Iterable[tuple[int, Item]], rewards: Any = None
) -> dict[str, Any]:
    """What must be the same for a job to be continued."""
    from preftune.models.loading.weights import fingerprint

    data = xxh3_64()
    for number, item in items:
        data.update(repr([number, item.example.prompt, item.example.row.values]).encode(errors="replace"))
        data.update(item.tree.prefix.tobytes())
        for branch in item.tree.branches if item.example.completions else ():
            data.update(branch.ids.tobytes())
    names = [field.name for field in fields(options) if field.name not in _FREE_TO_CHANGE]
    given = {f"--{name}": getattr(options, name) for name in names}
    if isinstance(options, EpisodeOptions) and options.has_episodes:  # the tools are among the tokens
        given["--max_turns"] = options.max_turns
        given["--environment"] = options.environment and name_of(options.environment)
    return given | {
        "the model": fingerprint(model),
        "the rewards": rewards,
        "the data": data.hexdigest(),
    }


@contextmanager
def journal_of(
    output: Path | None, describe: Callable[[], dict[str, Any]], *, resume: bool
) -> Iterator[Journal]:
    """The file is removed once the block has ended well. Without an output, there is none."""
    if output is None:
        yield Journal()
        return
    path = output.with_name(f"{output.name}.unfinished")
    job = json.loads(json.dumps(describe()))
    with writing(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(path, "Wait for it, or choose another --output."))
        earlier, done = _whole_lines(path) if resume else ({}, 0)
        # An option that an earlier release lacked is the same as one that is not set.
        name = next((name for name in job | earlier if earlier.get(name) != job.get(name)), None)
        if done and name:
            change = f"{name} was {quote(earlier.get(name))} and is now {quote(job.get(name))}"
            raise PreftuneError(
                f"{path} is from another job: {change if name.startswith('--') else f'{name} changed'}.",
                "Run that job again as it was, or pass --resume False to discard its work.",
            )
        if done:
            say("resuming", f"{count(done, 'row')} done before, in {path}")
        with open_lines(path, "a" if done else "w", buffering=1) as file:
            if not done:
                file.write(as_line(job))
            yield Journal(path, done, file)
        path.unlink()


def _whole_lines(path: Path) -> tuple[dict[str, Any], int]:
    """The first, and how many follow. The rest is truncated: a job may be killed in mid-line."""
    first, lines = dict[str, Any](), 0
    with path.open("a+b") as file:
        file.seek(size := 0)
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                break
            if not text.endswith(b"\n") or not isinstance(line, dict):
                break
            first, lines = first or line, lines + 1
            size += len(text)
        file.truncate(size)
    return first, max(0, lines - 1)
