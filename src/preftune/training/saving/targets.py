"""What the programs that an export goes to have in common: running them, and asking them a few prompts."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from preftune.errors import PreftuneError

CHECK_TOKENS = 64
_SECONDS_FOR_A_REPLY = 300
_LINES_OF_AN_ERROR = 4


class Reply(NamedTuple):
    text: str
    finished: bool


def run_program(arguments: Sequence[str | Path], remedy: str, folder: Path | None = None) -> None:
    done = subprocess.run(
        arguments, cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-_LINES_OF_AN_ERROR:]
        names = " ".join(Path(word).name for word in arguments[:2])
        raise PreftuneError("\n".join([f"`{names}` failed:", *said]), remedy)


def ask(url: str, content: dict[str, Any] | None = None) -> Any:
    """Raises OSError. These servers are the user's own, so no proxy comes between."""
    try:
        method = "GET" if content is None else "POST"
        response = httpx.request(method, url, json=content, timeout=_SECONDS_FOR_A_REPLY, trust_env=False)
        if response.is_error:
            raise OSError(response.text)
        return response.json()
    except (httpx.HTTPError, ValueError) as error:
        raise OSError(str(error)) from error


def agreement(prompts: Sequence[str], ours: Sequence[Reply], theirs: Sequence[Reply]) -> dict[str, Any]:
    """White space at the ends does not count, since servers trim it."""
    differing = [
        {
            "prompt": prompt,
            "ours": one.text,
            "theirs": other.text,
            "ours_ended": one.finished,
            "theirs_ended": other.finished,
        }
        for prompt, one, other in zip(prompts, ours, theirs, strict=True)
        if (one.text.strip(), one.finished) != (other.text.strip(), other.finished)
    ]
    return {"prompts": len(prompts), "same": len(prompts) - len(differing), "differing": differing}
