"""Short names for models and data, and the folder that a run is given."""

import os
import re
import time
from itertools import count
from pathlib import Path
from typing import Any


def short_name(source: Any, otherwise: str) -> str:
    """The last part of a path or hub id, fit to be a folder's name."""
    source = source[0] if isinstance(source, list) and source and isinstance(source[0], str) else source
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    name = re.sub(r"(\.(jsonl?|[ct]sv|parquet|gz))+$", "", Path(name).name)
    return re.sub(r"[^\w.-]+", "", name).strip(".") or otherwise


def folder_for(pattern: str, model: Any, data: Any) -> Path:
    """Where a run that began in the same second has the folder, {time} is the next free second."""
    names = {"model": short_name(model, "model"), "data": short_name(data, "data")}

    def at(second: int) -> Path:
        fillings = names | {"time": time.strftime("%Y%m%d-%H%M%S", time.localtime(second))}
        return Path(re.sub(r"\{(model|data|time)\}", lambda match: fillings[match[1]], pattern)).expanduser()

    paths = map(at, count(int(time.time())))
    return next(path for path in paths if "{time}" not in pattern or not os.path.lexists(path))
