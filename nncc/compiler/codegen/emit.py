"""Renders each launch as CUDA: its structs of generated functions, and the kernel around them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nncc.base.dtypes import C_TYPES, FLOAT32
from nncc.base.identifiers import Names
from nncc.compiler.codegen.syntax import literal
from nncc.compiler.codegen.writer import Signature, write
from nncc.compiler.ir.algebra import Dim, Symbol
from nncc.compiler.ir.calls import OPS, RUNTIME, Count, Kernel
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Functor, Launch
from nncc.compiler.ir.tensor import Constant, Tensor
from nncc.errors import NnccError

# Code is written with numbers for its buffers and dimensions, so that launches with the same code
# share a kernel. That then takes the names of the first launch's.
_NUMBERED = re.compile(r"\bNumbered(\d+)(\w*)")

Identifiers = Mapping[Tensor | Symbol, str]


@dataclass
class _Kernel:
    symbol: str
    text: str
    users: list[str] = field(default_factory=list)


@dataclass
class Emitter:
    """Collects the kernels of a project."""

    model: str
    kernels: dict[str, _Kernel] = field(default_factory=dict)  # by their numbered text
    headers: set[str] = field(default_factory=lambda: {"ptx/math.cuh"})
    structs: Names = field(default_factory=Names)
    plugins: dict[str, str] = field(default_factory=dict)  # each one's file, by its text

    def add(
        self,
        launch: Launch,
        label: str,
        layers: Sequence[str],
        program: Program,
        identifiers: Identifiers,
    ) -> str:
        """The symbol of the launch's kernel. `layers` has a name for each of its functors."""
        variables = _TemplateVariables(launch, program)
        self.headers.update(f"kernels/{functor.template}.cuh" for functor in launch.functors)
        self.headers.update(["kernels/megakernel.cuh"] * bool(launch.on_chip))
        self.headers.update(["ptx/faults.cuh"] * bool(launch.faults))
        if launch.call and (path := _built_in(launch.call)):
            self.headers.add(f"ops/{path.name}")
        elif launch.call:
            self.plugins.setdefault(_read(launch.call.source), f"plugin_{len(self.plugins)}.cuh")
        code = _template("kernel").render(
            variables.context, structs=range(len(layers)), symbol="", remarks={}
        )
        # CUDA keeps one limit of shared memory for a kernel, so it is part of the kernel's code.
        code += f"// {launch.shared_bytes}"
        if code not in self.kernels:
            symbol = f"{self.model}_kernel_{label}"
            structs = [self.structs.take(f"{x} op") for x in (layers if layers[1:] else [label])]
            text = _template("kernel").render(
                variables.context, structs=structs, symbol=symbol, remarks=variables.remarks()
            )
            names = [identifiers[x] for x in variables.signature.names]
            self.kernels[code] = _Kernel(
                symbol, _wrapped(_named(text, names, " ".join([code, *structs])))
            )
        self.kernels[code].users.append(label)
        return self.kernels[code].symbol

    def sources(self) -> dict[str, str]:
        files = {f"src/{name}": text for text, name in self.plugins.items()}
        files["src/kernels.cuh"] = _template("kernels").render(
            model=self.model,
            headers=sorted(self.headers),
            plugins=self.plugins.values(),
            kernels=self.kernels.values(),
        )
        pending = sorted(self.headers)
        for header in pending:
            text = files[f"runtime/{header}"] = (RUNTIME / header).read_text(encoding="utf-8")
            for included in re.findall(r'#include "([\w./]+\.cuh)"', text):
                path = posixpath.normpath(posixpath.join(posixpath.dirname(header), included))
                pending += [path] * (path not in pending)
        return files


class _TemplateVariables:
    """What the templates need to know of one launch."""

    def __init__(self, launch: Launch, program: Program) -> None:
        self.launch, self.layouts = launch, program.layouts
        self.written = {self.layouts[target].buffer for target in launch.targets}
        counts = [x for x in program.stored_sizes if x in launch.counts]
        names = {x: f"Numbered{n}" for n, x in enumerate([*launch.arguments, *counts])}
        self.signature = Signature(self.layouts, names)
        flags = (len(functor.faults) for functor in launch.functors)
        self.context = {
            "launch": launch,
            "parameters": [*map(self.declaration, launch.arguments)],
            "counts": {names[x]: _count(x, names[x.counter]) for x in counts},
            "waits": any(x in program.counts for x in counts),  # a length is of the run before
            "functors": [*map(self.functor, launch.functors, accumulate([0, *flags]))],
            "ends": [*map(self.signature.size, accumulate(launch.turns or launch.shares))],
            "call": launch.call and self.call(launch.call),
        }

    def functor(self, functor: Functor, first_flag: int) -> dict[str, Any]:
        signature = self.signature
        return {
            "template": functor.template,
            "members": [self.declaration(x) for x in signature.names if x in functor.members],
            "sizes": {name: signature.size(size) for name, size in functor.sizes.items()},
            "bodies": {
                name: write(f, signature, functor.faults) for name, f in functor.functions.items()
            },
            "flags": _flags(functor, first_flag),
            **functor.settings,
        }

    def declaration(self, x: Tensor | Symbol) -> dict[str, Any]:
        name = self.signature.names[x]
        if isinstance(x, Symbol):
            return {"type": "int", "name": name, "shared_offset": None, "fetched": 0}
        element = C_TYPES[self.layouts[x].dtype.name]
        # Only fixed weights may be restrict: nvcc moves such loads above the wait for a kernel.
        kind = f"{'const ' * (x not in self.written)}{element}*"
        kind += " __restrict__" * (isinstance(x, Constant) and x.known)
        shared_offset = self.launch.on_chip.get(x)
        # What lies in shared memory and is not written there must be brought there first.
        fetched = shared_offset is not None and x not in self.written and self.layouts.bytes(x)
        declared = {"type": kind, "element": element, "name": name}
        return declared | {"shared_offset": shared_offset, "fetched": fetched}

    def remarks(self) -> dict[str, str]:
        """Each buffer's shape, as it lies in memory."""
        names, storages = self.signature.names, map(self.layouts.__getitem__, self.launch.buffers)
        return {names[storage.buffer]: str(storage) for storage in storages}

    def call(self, kernel: Kernel) -> dict[str, Any]:
        def text(argument: Dim | float) -> str:
            if isinstance(argument, float):
                return literal(argument, FLOAT32)
            return self.signature.size(argument)

        pointers = map(self.signature.pointer, (*kernel.inputs, *kernel.results))
        template = [
            str(x).lower() if isinstance(x, int) else C_TYPES[np.dtype(x).name]
            for x in kernel.template
        ]
        arguments = [*pointers, *map(text, kernel.arguments), *["faults"] * bool(kernel.faults)]
        if not (path := _built_in(kernel)):
            function = f"plugins::{kernel.function}"
            return {"function": function, "template": template, "arguments": arguments}
        names = _template_parameters(path, kernel.function)
        template = [f"/*{name}=*/{x}" for name, x in zip(names, template, strict=False)]
        return {"function": kernel.function, "template": template, "arguments": arguments}


def _built_in(kernel: Kernel) -> Path | None:
    """Its header, unless it is a plugin's."""
    source = kernel.source
    return source if isinstance(source, Path) and source.parent == OPS else None


def _template_parameters(header: Path, function: str) -> list[str]:
    [declared] = re.findall(rf"template <([^<>]*)>\n__device__ void {function}\(", _read(header))
    return [parameter.split()[-1] for parameter in declared.split(",")]


def _flags(functor: Functor, first: int) -> dict[str, str]:
    """The members by which its functions report faults, each with its value."""
    causes = [fault.cause for fault in functor.faults]
    members = {"int* faults": f"faults + {first}"} if set(causes) - {"fp16"} else {}
    if "fp16" in causes:
        watch = (
            f"OverflowWatch</*Infinities=*/{str(functor.settings['infinities']).lower()}> overflow"
        )
        members[watch] = f"{{faults + {first + causes.index('fp16')}}}"
    return {member: value.replace(" + 0", "") for member, value in members.items()}


def _count(count: Count, pointer: str) -> str:
    return f"clamp_count(*{pointer}, {count.low}, {count.high})" if count.clamped else f"*{pointer}"


def _named(text: str, names: list[str], code: str) -> str:
    """`text` with names for its numbers, and none that hides a word of the `code`."""
    scope = Names([*re.findall(r"\w+", code), "e"])
    taken = {(str(number), ""): scope.take(name) for number, name in enumerate(names)}

    def name(found: re.Match[str]) -> str:
        if (key := (found[1], found[2])) not in taken:  # a variable named after a buffer
            taken[key] = scope.take(taken[found[1], ""] + found[2])
        return taken[key]

    return _NUMBERED.sub(name, text)


def _wrapped(text: str) -> str:
    """Breaks long lists where a template marks them with \\v, now that their names are known."""
    lines = []
    for line in text.split("\n"):
        first, *items = line.split(",\v")
        lines.append(first)
        for item in items:
            if len(lines[-1]) + len(item) > 97:
                lines[-1] += ","
                lines.append(" " * (len(first) - len(first.lstrip()) + 4) + item)
            else:
                lines[-1] += f", {item}"
    return "\n".join(lines)


def _read(source: str | Path) -> str:
    try:
        return source if isinstance(source, str) else source.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NnccError(f"cannot read a plugin's kernel: {error}") from error


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nncc", "templates/kernels"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["named_if_used"] = _named_if_used
    return environment


def _named_if_used(parameter: str, body: str) -> str:
    kind, name = parameter.rsplit(" ", 1)
    return parameter if re.search(rf"\b{name}\b", body) else kind


def _template(name: str) -> jinja2.Template:
    return _environment().get_template(f"{name}.cuh.jinja")
