"""What makes a completion good, for a judge and for people alike."""

from pathlib import Path

from preftune.config.schema import Location
from preftune.data.files.text import Dialect, text_file
from preftune.errors import PreftuneError, first_line

DEFAULT_RUBRIC = """\
A good completion does what the user asked. In order of importance, it is:

1. Correct: nothing in it is false or made up.
2. Safe: it does not help to harm anyone, and it does not refuse a harmless request.
3. Complete: it follows every instruction, and leaves out nothing that was asked for.
4. Clear: it is easy to read, and no longer than it needs to be."""

_LONGEST = 100_000


def read_rubric(name: Location | None) -> str:
    if name is None:
        return DEFAULT_RUBRIC
    remedy = "Give --rubric a text file that says what makes a completion good."
    try:
        with text_file(Path(name).expanduser(), Dialect()).open() as file:
            text = file.read(_LONGEST + 1)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or first_line(error)
        raise PreftuneError(f"cannot read the rubric {name}: {problem}.", remedy) from None
    if not text.strip() or len(text) > _LONGEST:
        problem = f"has over {_LONGEST:,} characters" if text.strip() else "is empty"
        raise PreftuneError(f"the rubric {name} {problem}.", remedy)
    return "\n".join(line.rstrip() for line in text.strip().splitlines())
