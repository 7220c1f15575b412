"""`preftune.load`."""

from typing import Any

from preftune.commands.calls import called_from_python
from preftune.config.resolve import resolve
from preftune.config.schema import Location, Setting
from preftune.config.serving import LoadOptions
from preftune.console import console_settings
from preftune.errors import PreftuneError


def load(path: Location, **options: Any) -> Any:
    """Load a model once, to use it many times and from any thread. It gets its inputs as it did in training.

    A reward model or a judge has `.score(prompt, completions)`, which gives a list of floats. A policy has
    `.generate(prompt)`. The options are those for a model and its tokens, such as `dtype` or `max_length`.

    Example:
        scores = preftune.load("runs/reward").score("The kettle is", [" hot.", " a bird."])
    """
    with called_from_python(), console_settings(quiet=True):
        resolved = resolve(
            LoadOptions, [Setting("model", path), *(Setting(*item) for item in options.items())]
        )
        if not isinstance(resolved.model, str):
            raise PreftuneError("load takes a folder or a hub id, and not a model.", "Pass run.output_dir.")

        from preftune.evaluation.loaded import load_model

        return load_model(resolved)
