"""What nncc is measured against. Each peer becomes a function that enqueues one run."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch._inductor.config
from torch import nn
from torch.fx.experimental.optimization import fuse

Run = Callable[[], torch.Tensor]
# A rate of zero costs as much as any, and leaves each step the same loss to be checked by.
SOLVER = {"lr": 0.0, "momentum": 0.9, "weight_decay": 1e-4}


def export(net: nn.Module, x: torch.Tensor, path: Path) -> Path:
    names = {"input_names": ["input"], "output_names": ["output"]}
    torch.onnx.export(net, (x,), path, external_data=False, verbose=False, **names)
    return path


def peers(
    net: nn.Module, x: torch.Tensor, precision: str, folder: Path
) -> Iterator[tuple[str, Callable[[], Run]]]:
    """Each peer's name, and how to prepare it. A peer may come in several variants."""
    _set_up_libraries()
    dtype = torch.float32 if precision == "fp32" else torch.float16  # PyTorch has no int8 on a GPU
    net = _folded(net).to(dtype)
    x = x.to(dtype) if x.is_floating_point() else x
    # Without tensor cores, cuDNN is often faster on planes, so fp32 gets both layouts.
    layouts = [torch.channels_last] * (x.dim() == 4)
    layouts += [torch.preserve_format] * (precision == "fp32" or not layouts)
    for layout in layouts:
        placed = copy.deepcopy(net).cuda().to(memory_format=layout)
        given = x.to("cuda", memory_format=layout)
        yield "PyTorch", partial(_eager, placed, given)
        if x.dim() == 4:
            yield "PyTorch", partial(_fused_cudnn, placed, given)
        yield "torch.compile", partial(frozen, copy.deepcopy(placed), given)
    if find_spec("tensorrt"):
        path = folder / "tensorrt.onnx"
        yield "TensorRT", lambda: tensorrt(export(net, x, path), {"input": x}, dtype)


def training_peers(
    net: nn.Module, x: torch.Tensor, labels: torch.Tensor, precision: str
) -> Iterator[tuple[str, Callable[[], Run]]]:
    """A step of SGD on float masters, with batch norm folded as it is in the exported model."""
    _set_up_libraries()
    for layout in (torch.channels_last, torch.contiguous_format):
        placed = _folded(net).cuda().to(memory_format=layout).requires_grad_()
        batch = x.to("cuda", memory_format=layout), labels.cuda(), precision == "fp16"
        yield "PyTorch", partial(_step, placed, *batch)
        yield "torch.compile", partial(_step, copy.deepcopy(placed), *batch, compiled=True)


def decoding_peers(net: nn.Module, tokens: torch.Tensor) -> Iterator[tuple[str, Callable[[], Run]]]:
    """One token in fp16, with a static cache."""
    _set_up_libraries()
    placed = copy.deepcopy(net).half().cuda()
    yield "PyTorch", partial(placed.stepper, tokens.cuda())

    def compiled() -> Run:
        torch.compiler.reset()
        torch._inductor.config.freezing = True
        return torch.compile(placed.stepper(tokens.cuda()), dynamic=False)

    yield "torch.compile", compiled


def _step(
    net: nn.Module, x: torch.Tensor, labels: torch.Tensor, half: bool, compiled: bool = False
) -> Run:
    solver = torch.optim.SGD(net.parameters(), fused=True, **SOLVER)

    def loss() -> torch.Tensor:
        with torch.autocast(x.device.type, torch.float16, enabled=half, cache_enabled=False):
            return nn.functional.cross_entropy(net(x), labels)

    if compiled:
        torch.compiler.reset()
        torch._inductor.config.freezing = False
        loss = torch.compile(loss, dynamic=False)

    @torch.enable_grad()
    def run() -> torch.Tensor:
        solver.zero_grad()
        (value := loss()).backward()
        solver.step()
        return value.detach()

    return run


def _set_up_libraries() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def _folded(net: nn.Module) -> nn.Module:
    has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in net.modules())
    return fuse(net) if has_norms else copy.deepcopy(net)


def _eager(net: nn.Module, x: torch.Tensor) -> Run:
    return partial(net, x)


def _fused_cudnn(net: nn.Module, x: torch.Tensor) -> Run:
    """cuDNN's kernels for convolution, bias, residual and ReLU in one."""
    return partial(torch.jit.optimize_for_inference(torch.jit.trace(net, x)), x)


def frozen(net: nn.Module, x: torch.Tensor) -> Run:
    """torch.compile with the weights as constants, which lets it fold and repack them.

    Dynamo reads the setting while it traces, so as an option of torch.compile it would come too
    late. It stays set, since the first call is what compiles.
    """
    torch.compiler.reset()  # or it would recompile for dynamic shapes, and at last give up
    torch._inductor.config.freezing = True
    compiled = torch.compile(net, dynamic=False, options={"max_autotune": len(x) == 1})

    @torch.no_grad()  # or nothing is frozen
    def run() -> torch.Tensor:
        return compiled(x)

    return run


def tensorrt(path: Path, inputs: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Run:
    """For TensorRT 10 and later. The network is strongly typed: the file gives the precision."""
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.ERROR)
    trt.init_libnvinfer_plugins(logger, "")  # one of which is a scatter that adds
    builder, runtime = trt.Builder(logger), trt.Runtime(logger)
    graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(graph, logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(parser.get_error(0))
    settings = builder.create_builder_config()
    settings.clear_flag(trt.BuilderFlag.TF32)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(graph, settings))
    context = engine.create_execution_context()
    y = torch.empty(tuple(engine.get_tensor_shape("output")), dtype=dtype, device="cuda")
    tensors = {name: x.cuda() for name, x in inputs.items()} | {"output": y}
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())

    def run(kept_alive: object = (logger, runtime, engine, tensors)) -> torch.Tensor:
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not enqueue")
        return y

    return run
