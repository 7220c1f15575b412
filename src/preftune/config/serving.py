"""Options of what keeps a model loaded: `preftune.load`, `serve` and `chat`."""

import os
from dataclasses import dataclass
from typing import Annotated

from preftune.config.common import CriterionOptions, LanguageOptions, ModelOptions, ProcessorOptions
from preftune.config.inference import UseOptions
from preftune.config.reading import RecipeOptions
from preftune.config.schema import About, ModelSource

API_KEY = "PREFTUNE_API_KEY"
"""The variable that holds the key, for the server and for its clients."""
START = "start"


def api_key() -> str:
    return os.environ.get(API_KEY, "").strip()


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RecipeOptions, CriterionOptions, LanguageOptions, ProcessorOptions, ModelOptions):
    """Model"""

    model: Annotated[
        ModelSource,
        About(
            "a hub id, or a model, adapter, run or checkpoint folder",
            aliases=("model_name_or_path",),
            positional=True,
        ),
    ]
    reward_label: Annotated[str | None, About("for a classifier, the label whose logit is the score")] = None

    def for_the_spec(self) -> UseOptions:
        names = LoadOptions.__dataclass_fields__
        return UseOptions(data=(), **{name: getattr(self, name) for name in names})


@dataclass(frozen=True, kw_only=True)
class ServeOptions(LoadOptions):
    """Server"""

    host: Annotated[str, About("the address to listen on; 0.0.0.0 opens it to the network")] = "127.0.0.1"
    port: Annotated[int, About("the port; 0 for any free one", at_least=0, at_most=65535)] = 8000
    max_request_bytes: Annotated[int, About("a larger request gets status 413", at_least=1)] = 2**22
    max_completions: Annotated[int, About("in one request; with more it gets status 413", at_least=1)] = 256
    max_queue: Annotated[int, About("requests that may wait; one more gets status 429", at_least=1)] = 256


@dataclass(frozen=True, kw_only=True)
class ChatOptions(LoadOptions):
    """Chat"""

    prompt: Annotated[str | None, About("ask this one question, and end")] = None
    system_prompt: Annotated[str | None, About("a system turn to begin the conversation with")] = None
    baseline: Annotated[
        ModelSource | None,
        About("a second policy to show beside it; alone, the start of the model's run", alone=START),
    ] = None
    max_new_tokens: Annotated[
        int | None, About("a completion's budget (default: 512, or half of --max_length)", at_least=1)
    ] = None
    temperature: Annotated[float, About("divides the logits; 0 is greedy", at_least=0)] = 0.7
    top_p: Annotated[
        float, About("sample among the likeliest tokens that have this much probability", above=0, at_most=1)
    ] = 1.0
    seed: Annotated[int, About("for the samples", at_least=0, below=2**32)] = 42
