"""What a name on the command line may also be in a Python call."""

from typing import TYPE_CHECKING, Any, TypeAlias

from preftune.options.schema import Live

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from os import PathLike

    from torch import nn
    from transformers import PreTrainedTokenizerBase

    Location: TypeAlias = str | PathLike[str]
    Locations: TypeAlias = Location | Sequence[Location]
    Names: TypeAlias = str | Sequence[str]
    Settings: TypeAlias = Location | dict[str, Any]
    ModelSource: TypeAlias = Location | nn.Module
    TokenizerSource: TypeAlias = Location | PreTrainedTokenizerBase
    DataSource: TypeAlias = Location | Sequence[Location] | Iterable[Mapping[str, Any]] | Mapping[str, Any]
else:
    Location = str
    Locations = list[str] | Live
    Names = list[str]
    ModelSource = Settings = TokenizerSource = DataSource = str | Live
