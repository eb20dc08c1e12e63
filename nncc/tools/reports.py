"""Results as files."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any


def write_json(path: Path, data: Any) -> None:
    path.write_text(json.dumps(_finite(data), indent=2) + "\n")


def remember(directory: Path, name: str, data: Any) -> None:
    """Leave the latest results in the project's build folder for `nncc inspect`, if it can be."""
    with suppress(OSError):
        (directory / "build").mkdir(exist_ok=True)
        write_json(directory / "build" / f"{name}.json", data)


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
