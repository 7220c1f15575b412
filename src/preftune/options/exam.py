"""Options for measuring what a policy writes against reference answers. `eval` and training share them."""

from dataclasses import dataclass
from typing import Annotated

from preftune.options.schema import About


@dataclass(frozen=True, kw_only=True)
class ExamOptions:
    """Writing, beside the reference answers"""

    predict_with_generate: Annotated[
        bool | None,
        About(
            "have the policy answer every prompt, for chrF and the copy rate (default: in eval, on "
            "demonstrations and for encoder-decoders)",
            aliases=("generate_during_eval",),
        ),
    ] = None
    max_new_tokens: Annotated[
        int | None,
        About(
            "a reply's budget (default: half as much again as the longest reference)",
            aliases=("generation_max_length",),
            at_least=1,
        ),
    ] = None
    num_beams: Annotated[
        int, About("above 1, beam search instead of greedy", aliases=("generation_num_beams",), at_least=1)
    ] = 1
