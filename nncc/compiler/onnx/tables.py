"""Lowers a table of sines, cosines or running sums once, however often the model computes it.

loader/repeats.py merges nodes that are written alike. But each step of an unrolled loop, and each
camera, takes its positions from the Shape of another tensor, and only lowering shows those equal.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from nncc.base.dtypes import is_float
from nncc.compiler.ir import algebra, context
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.tensor import Constant, Table, Tensor

_SHARED = "Sin", "Cos", "CumSum"
_SMALL = 256  # elements of a constant that is compared by its value
_OUTER_PRODUCT = 8  # the largest K of a MatMul that is no layer
# The reference rounds each layer by its name, so no layer may stand in for another.
_UNIQUE = re.compile(
    "Conv|Gemm|Einsum|Attention|LSTM|GRU|RNN|[qQ]uantize|Random|Bernoulli|Multinomial|Dropout"
    "|^(If|Loop|Scan|SequenceMap)$"
)


@dataclass
class Tables:
    """Value numbering: tensors have the same number if they come from equal nodes and inputs."""

    kept: Sequence[str]  # patterns of the nodes and tensors that must stay their own
    numbers: dict[Tensor, int] = field(default_factory=dict)
    by_key: dict[Hashable, int] = field(default_factory=dict)
    firsts: dict[int, Tensor] = field(default_factory=dict)

    def lowered(self, node: Node, inputs: Sequence[Any], lower: Callable[[], Any]) -> Any:
        """The result of `lower`, or else that of an equal node before it."""
        if not self._is_comparable(node, inputs):
            return lower()
        attributes = frozenset((name, _hashable(x)) for name, x in node.attributes.items())
        state, given = context.current.get(), tuple(map(self._identity, inputs))
        key = node.operator, node.version, attributes, given, state.margins, state.runs
        number = self.by_key.setdefault(key, len(self.by_key))
        if number in self.firsts:
            return self.firsts[number]
        result = lower()
        if isinstance(result, Tensor) and not any(result is x for x in inputs):
            self.numbers.setdefault(result, number)
            if node.operator in _SHARED:
                self.firsts[number] = result
        return result

    def _is_comparable(self, node: Node, inputs: Sequence[Any]) -> bool:
        if node.domain or len(node.outputs) != 1 or _UNIQUE.search(node.operator):
            return False
        if not all(x is None or isinstance(x, Tensor) for x in inputs):
            return False
        if node.operator == "MatMul" and not any(map(_is_shallow, inputs[:1])):
            return False
        if any(isinstance(x, np.ndarray) and x.size > _SMALL for x in node.attributes.values()):
            return False
        names = node.name, *node.outputs
        return not any(x == y or fnmatchcase(x, y) for x in names for y in self.kept)

    def _identity(self, x: Tensor | None) -> Hashable:
        """Floats are not compared by value, since retraining may change them."""
        if isinstance(x, Table):
            return x.shape, x.values
        sizes = isinstance(x, Constant) and x.is_plain and x.capacity <= _SMALL
        if x is not None and sizes and not is_float(x.dtype):
            return _hashable(x.array)
        return x if x is None else self.numbers.get(x, x)


def _is_shallow(x: Tensor | None) -> bool:
    return x is not None and x.rank > 0 and algebra.high(x.shape[-1]) <= _OUTER_PRODUCT


def _hashable(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    return tuple(map(_hashable, x)) if isinstance(x, tuple | list) else repr(x)
