"""Tuning files. Release 0.1.0 wrote format 1, and 0.2.0 format 2.

An entry may leave fields out, so each field is converted where it is present.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

FORMAT_VERSION = 3

Data = dict[str, Any]

_METHODS = {"direct": "gemm", "halo": "conv", "matvec": "gemv"}
_ATOMS = {"F16": "MmaF16", "Tf32": "MmaTf32", "SplitTf32": "MmaSplitTf32"}
_BYTES = {"char": 1, "F16": 2, "half": 2, "short": 2, "double": 8, "long": 8}

# The new names of a key's fields. Each family's key is known by a field that only it has.
_GEMM = {"rows": "m", "columns": "n", "depth": "k_vectors", "sliding": "is_3x3"}
_GEMM |= {"row_axes": "m_axes", "depth_axes": "k_axes"}
_KEYS = {
    "heads": {"depth": "key_width", "width": "value_width"},
    "pixels": {"depth": "expand_k", "columns": "project_n"},
}
_CONFIGURATIONS = dict.fromkeys(("team", "members"), "group_size")
_CONFIGURATIONS |= dict.fromkeys(("split", "parts"), "split_k")
_CONFIGURATIONS |= {"abreast": "interleaved", "turned": "transposed", "slices": "n_blocks"}


def migrate_tuning(found: Any) -> Any:
    """The file's JSON in today's format. What is no older tuning file is returned as it is."""
    match found:
        case {"format_version": 1, "choices": dict(choices)}:
            entries = list(_from_format_1(choices))
        case {"format_version": 2, "choices": list(choices)} if all(map(_is_entry, choices)):
            entries = [(entry["question"], entry["answer"]) for entry in choices]
        case _:
            return found
    new = [{"key": _key(key), "configuration": _configuration(key, x)} for key, x in entries]
    return {**found, "format_version": FORMAT_VERSION, "choices": new}


def _is_entry(entry: object) -> bool:
    match entry:
        case {"question": dict(), "answer": dict()}:
            return True
    return False


def _key(old: Data) -> Data:
    new = _renamed(old, next((names for field, names in _KEYS.items() if field in old), _GEMM))
    new.pop("size", None)  # attention's atom says as much
    if isinstance(old.get("window"), str):
        new["window"] = [int(n) for n in re.findall(r"\d{1,9}", old["window"])]
    return new


def _configuration(key: Data, old: Data) -> Data:
    """One that makes no sense stays as it is, so that no candidate has it, as before."""
    new = _renamed(old, _CONFIGURATIONS)
    new.pop("patch", None)  # a GEMM no longer holds a patch, and takes the same tile without one
    with suppress(KeyError, TypeError, ValueError):
        if "method" in old:
            new["method"] = _METHODS.get(old["method"], old["method"])
        elif "warp_height" in old:  # a direct convolution
            down, across, along_n, along_k = old["warps"]
            new["m"] = 8 * int(new.pop("warp_height")) * down * across
            new["n"] = int(new.pop("warp_columns")) * along_n
            new |= {"warps": [down * across, along_n, along_k], "width": 8 * across}
        elif "layers" in old:  # attention
            new["warps"] = [new.pop("down"), 1, new.pop("layers")]
            new["m"] = 16 * int(old["down"])
            new |= {"k": int(new.pop("keys")) * old["layers"]} if "keys" in old else {}
        elif "threads" in old:  # a separable layer
            new["m"] = int(new.pop("height")) * old["width"]
            new["warps"] = [new.pop("threads") // 32, 1, 1]
        elif "kernel" not in key and "math" in key | old:  # a GEMM; its K was in 16-byte vectors
            new = _renamed(new, {"rows": "m", "columns": "n"})
            words = re.findall(r"\w+", str(old.get("math") or key["math"]))
            size = next((_BYTES[word] for word in words if word in _BYTES), 4)
            new |= {"k": int(new.pop("depth")) * 16 // size} if "depth" in old else {}
        return new
    return old


def _renamed(old: Data, names: Mapping[str, str]) -> Data:
    new = {names.get(name, name): x for name, x in old.items() if name != "math"}
    return new | ({"mma": _atom(str(old["math"]))} if "math" in old else {})


def _atom(math: str) -> str:
    if found := re.fullmatch(r"TensorCores<[^,]+, (.+)>", math):
        return _ATOMS.get(found[1], f"Mma{found[1]}")
    return re.sub(r"^Plain<(.+?)(, \1)?>$", r"Simt<\1>", math)


_QUESTION_1 = r"(tile|method) (?:for|of) (\d+)x(\d+)x(\d+)x(\d+) (.+)"
_TILE_1 = r"(\d+)x(\d+)x(\d+)B, (\d+)x(\d+)x(\d+) warps, ring of \d+(?:, split (\d+))?"
_TILE_1 += r"(?:, patch)?, (.+)"


def _from_format_1(choices: Mapping[str, object]) -> Iterator[tuple[Data, Data]]:
    """The entries of format 2. Format 1 held keys and tiles as they were displayed."""
    for text, given in choices.items():
        if not (asked := re.fullmatch(_QUESTION_1, text)):
            continue
        about, *sizes, math = asked.groups()
        if "SplitTf32" in math:  # a method's key named the arithmetic of the likeliest tile
            math = "Plain<float>"
        sized = dict(zip(("batch", "rows", "columns", "depth"), map(int, sizes), strict=True))
        key = {"about": about, **sized, "math": math}
        if about == "method":
            yield key, {"method": given}
        elif tile := re.fullmatch(_TILE_1, str(given)):
            rows, columns, depth, *warps, split = map(int, tile.groups("1")[:7])
            shape = {"rows": rows, "columns": columns, "depth": depth // 16, "warps": warps}
            yield key, shape | {"split": split, "math": tile[8]}
