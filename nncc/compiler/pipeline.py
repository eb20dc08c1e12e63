"""The whole compiler, on one screen."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nncc.base.options import Options
from nncc.compiler.arithmetic import arithmetic_of, raised_layers
from nncc.compiler.ir.program import Program
from nncc.compiler.kernels.common.target import require_fit, target_for
from nncc.compiler.kernels.common.tuning import Tuning, read_tuning
from nncc.compiler.link import Compiled, link
from nncc.compiler.onnx.graph import Model
from nncc.compiler.onnx.lower import lower
from nncc.compiler.onnx.registry import load_plugins
from nncc.compiler.passes.blockwise import round_activations
from nncc.compiler.passes.compose import compose_layers
from nncc.compiler.passes.expectations import fuse_expectations
from nncc.compiler.passes.faults import find_faults
from nncc.compiler.passes.fuse import fuse
from nncc.compiler.passes.integers import multiply_integers
from nncc.compiler.passes.layout import choose_layouts
from nncc.compiler.passes.masks import clamp_masks
from nncc.compiler.passes.memory import plan_memory
from nncc.compiler.passes.order import order_updates
from nncc.compiler.passes.padding import pad_channels
from nncc.compiler.passes.pieces import cut_into_pieces
from nncc.compiler.passes.precision import choose_precision
from nncc.compiler.passes.roll import roll_stages
from nncc.compiler.passes.rows import drop_unread_rows
from nncc.compiler.passes.share import share_weights
from nncc.compiler.passes.transposed import transpose_attention
from nncc.compiler.schedule.arguments import bind_arguments
from nncc.compiler.schedule.deferred import place_deferred
from nncc.compiler.schedule.epilogues import fuse_epilogues
from nncc.compiler.schedule.horizontal import fuse_horizontally
from nncc.compiler.schedule.prologues import fuse_prologues
from nncc.compiler.schedule.selection import select_kernels
from nncc.compiler.training import Trainer, repack
from nncc.plan import Plan

Watcher = Callable[[str, Program], None]  # sees the program after each pass, with that pass's name


def passes(options: Options, tuning: Tuning) -> dict[str, Callable[[Program], Program]]:
    target = target_for(options)
    return {
        "fuse": fuse,
        "expectations": fuse_expectations,
        "pieces": cut_into_pieces,
        "rows": drop_unread_rows,
        "roll": roll_stages,
        "share": share_weights,
        "compose": compose_layers,
        "integers": multiply_integers,
        "transposed": transpose_attention,
        "order": order_updates,
        "precision": partial(choose_precision, options=options),
        "blockwise": partial(round_activations, options=options, target=target),
        "layout": choose_layouts,
        "padding": pad_channels,
        "select": partial(select_kernels, target=target, tuning=tuning),
        "horizontal": partial(fuse_horizontally, target=target),
        "deferred": place_deferred,
        "epilogues": fuse_epilogues,
        "prologues": partial(fuse_prologues, target=target),
        "masks": clamp_masks,
        "faults": find_faults,
        "arguments": bind_arguments,
        "memory": plan_memory,
    }


def compile_model(
    model: Model, options: Options, tuning: Tuning | None = None, watch: Watcher | None = None
) -> Compiled:
    program = _lowered(model, options)
    run = run_passes(program, options, tuning, watch)
    if program.objective:
        trainer = Trainer(program, program.objective, options)
        compiled = _with_training(model, run, trainer, options, tuning, watch)
    else:
        compiled = link([run], options)
    require_fit(compiled.plan, options)
    plan = replace(compiled.plan, arithmetic=arithmetic_of(run), raised=raised_layers(run, options))
    return replace(compiled, plan=plan)


def _with_training(
    model: Model,
    run: Program,
    trainer: Trainer,
    options: Options,
    tuning: Tuning | None,
    watch: Watcher | None,
) -> Compiled:
    backward = run_passes(trainer.backward(), options, tuning, watch)
    packing = run_passes(
        repack([run, backward]), replace(options, keep_fp32=(), raised=()), tuning, watch
    )
    linked = link([run, backward, packing], options, trainer.buffers)
    return replace(
        linked, plan=replace(linked.plan, training=trainer.described(model, linked.plan))
    )


def run_passes(
    program: Program, options: Options, tuning: Tuning | None = None, watch: Watcher | None = None
) -> Program:
    """Takes one entry point from its tensors to its launches. `link` joins any number of them."""
    watch = watch or (lambda name, program: None)
    watch("lower", program)
    for name, run_pass in passes(options, tuning or read_tuning(options.tuning)).items():
        watch(name, program := run_pass(program))
    return program


def survey(model: Model, options: Options) -> tuple[Plan, set[str]]:
    """A plan with only the ports, and the nodes whose products can do with less than float32."""
    program = _lowered(model, options)
    reduced = choose_precision(fuse(program), options).precisions
    return link([program], options).plan, {str(node) for stage in reduced for node in stage.nodes}


def _lowered(model: Model, options: Options) -> Program:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))  # a fused expression can be deep
    return lower(model, load_plugins(options.plugins))
