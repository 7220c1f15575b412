"""Hand the policy's weights to a vLLM server, through files that both can read."""

import shutil
import tempfile
import weakref
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from peft import get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from transformers import GenerationConfig

from preftune.errors import ServerFailed
from preftune.generation.vllm_client import VllmClient
from preftune.models.devices import Compute
from preftune.models.loading.info import quiet_libraries
from preftune.models.patches import generation_settings
from preftune.models.precision import weights_cast_once
from preftune.outputs import write_folder, writing

_KEPT = 2
"""vLLM may still read an adapter's files after it was unloaded."""


class ServerWeights:
    """`name` is the model to ask the server for."""

    def __init__(self, client: VllmClient, beside: Any) -> None:
        self._client, self._numbers, self.name = client, count(1), client.base_name
        parent = Path(beside or tempfile.gettempdir()).expanduser().absolute()
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="preftune-", dir=parent))
            if beside:  # the server may run as another user
                self._folder.chmod(0o755)
        self._adapters: list[str] = []
        self.close = weakref.finalize(self, _clear, client, self._adapters, self._folder)

    def send(self, model: Any, compute: Compute) -> None:
        """Each has a new name, or the server's prefix cache would go on with the one before."""
        number, adapter = next(self._numbers), _active_adapter(model)
        folder = self._folder / str(number)
        shutil.rmtree(self._folder / str(number - (_KEPT + 1 if adapter else 1)), ignore_errors=True)
        if not adapter:
            self._require_reloading("the policy's weights")
        write = partial(_write_adapter, model, adapter) if adapter else partial(_write_whole, model, compute)
        write_folder(folder, write, rescue=False)
        for path in (folder, *folder.iterdir()):  # the folder above says who may read them
            path.chmod(0o755 if path.is_dir() else 0o644)
        if not adapter:
            self._client.reload_weights(str(folder))
            return
        self.name = f"{self._folder.name}-{number}"
        self._client.load_adapter(self.name, folder)
        self._adapters.append(self.name)
        while len(self._adapters) > 1:
            self._client.unload_adapter(self._adapters.pop(0))

    def was_started_with(self, name: str) -> bool:
        served = Path(self._client.loaded_from)
        return name in (str(served), str(served.resolve()))

    def point_at(self, name: str) -> None:
        """Have the server run the whole model in these files."""
        # One that can reload may have been given others since it started.
        if not self.was_started_with(name) or self._client.can_reload():
            self._require_reloading(name)
            self._client.reload_weights(name)

    def _require_reloading(self, wanted: str) -> None:
        client = self._client
        if not client.can_reload():
            raise ServerFailed(
                f"{client.url} serves {client.loaded_from}, and cannot be given {wanted}.",
                client.how_to_start,
            )


def _write_adapter(model: Any, name: str, folder: Path) -> None:
    model.peft_config[name].save_pretrained(folder)
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    named = {f"base_model.model.{key}": own.contiguous() for key, own in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")


def _write_whole(model: Any, compute: Compute, folder: Path) -> None:
    settings = generation_settings(model, GenerationConfig())  # some cannot be saved as they are
    with quiet_libraries(), settings, weights_cast_once(model, compute):
        model.save_pretrained(folder)


def _active_adapter(model: Any) -> str | None:
    return next((own.active_adapters[0] for own in model.modules() if isinstance(own, BaseTunerLayer)), None)


def _clear(client: VllmClient, adapters: list[str], folder: Path) -> None:
    for name in adapters:
        client.unload_adapter(name)
    shutil.rmtree(folder, ignore_errors=True)
