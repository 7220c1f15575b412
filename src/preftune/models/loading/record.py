"""`preftune.json`: how a saved model was trained, and how its inputs are made."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from preftune.data.layouts.columns import Columns
from preftune.data.processors.base import ProcessorConfig
from preftune.errors import PreftuneError, first_line
from preftune.kinds import Quantization, Ranking
from preftune.run_format import (
    COLUMNS,
    FORMAT_VERSION,
    PROCESSOR_CONFIG,
    RECORD,
    RECORD_FILE,
    from_stored,
    require_known_format,
    to_stored,
)

_ONLY_IF_SET = ("loss_function", "base_fingerprint", "reference_fingerprint", "criterion_column")


@dataclass(frozen=True)
class Record:
    method: str
    processor_config: ProcessorConfig
    ranking: Ranking
    reference: str | None = None
    """The model that the method compared with, if any."""
    reference_revision: str | None = None
    reference_base: str | None = None
    """If the reference is an adapter, the base that it was put on."""
    columns: Columns = field(default_factory=Columns)
    beta: float | None = None
    """What turns a log-ratio to the reference into a reward, where the method has such a factor."""
    quantization: Quantization | None = None
    """Of the base that an adapter was trained on."""
    scorers: list[str] = field(default_factory=list)
    """The rewards and judges that it was trained against, in this run or in one that it continues."""
    loss_function: str | None = None
    """The name of the function that replaced the method's loss."""
    base_fingerprint: str | None = None
    """Of the weights that its adapter was trained on, to notice if they are replaced."""
    reference_fingerprint: str | None = None
    criterion_column: str | None = None
    """For a reward model with a head for each of its values."""

    def write(self, folder: Path) -> None:
        parts = {
            "processor_config": to_stored(PROCESSOR_CONFIG, vars(self.processor_config)),
            "columns": to_stored(COLUMNS, vars(self.columns)),
        }
        own = {name: value for name, value in vars(self).items() if value or name not in _ONLY_IF_SET}
        fields = {"format_version": FORMAT_VERSION, **to_stored(RECORD, own | parts)}
        (folder / RECORD_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            require_known_format(fields.pop("format_version"), path)
            fields = from_stored(RECORD, fields)
            fields["processor_config"] = ProcessorConfig(
                **from_stored(PROCESSOR_CONFIG, fields["processor_config"])
            )
            fields["columns"] = Columns(**from_stored(COLUMNS, fields.get("columns", {})))
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PreftuneError(
                f"{path} is damaged: {first_line(error)}.",
                "Restore it, or delete it and give --max_length and --chat_template as in config.yaml.",
            ) from None


def saved_columns(model: Any, revision: str | None) -> Columns | None:
    """Looked up before the data is read, without waiting for torch. A wrong name is reported later."""
    name = model if isinstance(model, str) else str(getattr(model, "name_or_path", ""))
    path = Path(name, RECORD_FILE).expanduser()
    if isinstance(model, str) and not path.parent.exists():
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(name, RECORD_FILE, revision=revision))
        except Exception:  # the hub's clients share no base class for their errors
            return None
    return Record.read(path).columns if name and path.is_file() else None
