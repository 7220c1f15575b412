"""Options for uploading a model. Training and `export` share them."""

from dataclasses import dataclass
from typing import Annotated

from preftune.console import say
from preftune.options.schema import About


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """Hub"""

    push_to_hub: Annotated[
        bool, About("upload the model and its card; never data, samples or the report")
    ] = False
    hub_model_id: Annotated[
        str | None, About("the repository (default: the folder's name, under your account)")
    ] = None
    hub_private_repo: Annotated[bool, About("false lets it be public")] = True

    def check_hub(self) -> None:
        if self.hub_model_id and not self.push_to_hub:
            say("note", "--hub_model_id has no effect without --push_to_hub")
