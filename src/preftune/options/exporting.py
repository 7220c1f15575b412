"""Options of `export`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from preftune.options.hub import HubOptions
from preftune.options.inference import InferenceOptions
from preftune.options.schema import About
from preftune.options.types import DataSource, Location, ModelSource


@dataclass(frozen=True, kw_only=True)
class ExportOptions(HubOptions, InferenceOptions):
    """Export"""

    model: Annotated[
        ModelSource, About("a run, checkpoint or adapter", aliases=("model_name_or_path",), positional=True)
    ]
    data: Annotated[
        DataSource | None,
        About("rows on which to measure how far the scores move (default: a few built in)", several=True),
    ] = None  # type: ignore[assignment]
    output_dir: Annotated[Location, About("a new folder; {model} is filled in", aliases=("output",))] = (
        "{model}-merged"
    )
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        About("of the saved weights; auto is float32, which rounds nothing away", aliases=("torch_dtype",)),
    ] = "auto"
    merge_into: Annotated[
        Literal["dequantized", "original"] | None,
        About(
            "after QLoRA: the base as training saw it, or as it was before quantising (default: dequantized)"
        ),
    ] = None
    max_eval_rows: Annotated[int, About("of --data, a random sample of this size", at_least=1)] = 64
    json: Annotated[bool, About("print one JSON object")] = False
