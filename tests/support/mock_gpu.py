"""Runs benchmarks/compare.py on the cpu back end, with a made-up clock in place of a GPU's."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

RUN_US, REPLAY_US = 2, 8  # the device's time for a run, and the host's for a replay
clock, recording = 0, []


class Graph(list):
    def replay(self):
        global clock
        clock += max(REPLAY_US, RUN_US * len(self))
        run, output = self[-1]
        if output.view(-1)[0].isnan():
            output.copy_(run())


class Event:
    def __init__(self, enable_timing): ...
    def synchronize(self): ...

    def record(self):
        self.time = clock

    def elapsed_time(self, end):
        return (end.time - self.time) / 1000


@contextmanager
def graph(target, stream):
    recording.clear()
    yield
    target.extend(recording)


def recorded(run):
    def call():
        recording.append((run, output := run()))
        return output

    return call


def on_host(device):
    return None if device == "cuda" else device


def shared_library(project, arch):
    sources = ["src/model.cu", "src/weights.c", *project.glob("runtime/cpu/*.cpp")]
    flags = ["-shared", "-fPIC", "-pthread", "-DNNCC_CPU", "-Iruntime/cpu", "-x", "c++"]
    subprocess.run(["c++", *flags, *sources, "-o", "cpu.so"], cwd=project, check=True)
    return project / "cpu.so"


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
    import compare
    import decoder
    from workloads import vision_language

    decoder.SIZES = decoder.Sizes(2, 4, 2, 16, 96, 100, room=12, context=5)
    vision_language.SIZES = vision_language.Sizes(2, 64, 96, 4, 2, 16, 100, 32, room=12, context=5)
    vision_language.PROMPT = 10

    capture, empty, to = compare.capture, torch.empty, torch.Tensor.to
    compare.capture = lambda run, runs=1: capture(recorded(run), runs)
    compare.gpu_capability, compare.shared_library = lambda: 90, shared_library
    compare.REPEATS, compare.ROUND_US = 2, 100
    compare.build = mock.patch.object(torch.cuda, "is_available", bool)(compare.build)  # to export
    torch.empty = lambda *x, device=None, **rest: empty(*x, device=on_host(device), **rest)
    torch.Tensor.cuda = lambda x, device=None: x
    torch.Tensor.to = lambda x, *given, **rest: to(x, *(a for a in given if a != "cuda"), **rest)
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        Event=Event,
        Stream=object,
        graph=graph,
        stream=nullcontext,
        current_stream=lambda: SimpleNamespace(cuda_stream=0),
        synchronize=lambda: None,
        is_available=lambda: True,
        get_device_name=lambda: "a mock",
    )
    sys.exit(compare.main())
