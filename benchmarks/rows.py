"""The rows of the benchmark, and their table. Reading results needs no PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

PEERS = ("PyTorch", "torch.compile", "TensorRT")
# Each network, precision and batch, and whether it is a step of training.
ROWS = [
    ("lenet5", "fp32", 1),
    ("policy", "fp32", 1),
    ("resnet18", "fp16", 1),
    ("resnet50", "fp16", 1),
    ("mobilenet_v2", "fp16", 1),
    ("minilm", "fp16", 1),
    ("vit_b_16", "fp16", 1),
    ("smollm2", "fp16", 1),
    ("resnet18", "int8", 1),
    ("resnet50", "int8", 1),
    ("mobilenet_v2", "int8", 1),
    ("resnet50", "fp32", 1),
    ("vgg16", "fp32", 1),
    ("resnet50", "fp32", 32),
    ("vgg16", "fp32", 32),
    ("resnet50", "fp16", 32),
    ("mobilenet_v2", "fp16", 32),
    ("lenet5", "fp32", 1, True),
    ("resnet18", "fp16", 1, True),
    ("lenet5", "fp32", 8, True),
    ("resnet18", "fp16", 8, True),
]
# The networks in workloads/, which are ONNX graphs, and their precisions.
WORKLOADS = {
    "yolov8n": ("fp16", "int8"),
    "lift_splat": ("fp16",),
    "pillars": ("fp16",),
    "odd_channels": ("fp16",),
    "pyramid_head": ("fp16",),
    "squeeze_excite": ("fp16",),
    "attention_on_a_map": ("fp16",),
    "qwen3vl_vision": ("fp16", "int8"),
    "qwen3vl_prefill": ("fp16", "int8"),
    "qwen3vl_decode": ("fp16",),
}
ROWS += [(name, precision, 1) for name, precisions in WORKLOADS.items() for precision in precisions]

# TensorRT's milliseconds for the whole model on a Jetson Orin Nano Super, and how many times that
# repeats the row. They are from github.com/hokwangchoi/jetson-orin-nano-benchmarks at 91f5b77.
# Its language model ran in TensorRT Edge-LLM, and multiplied in fp16.
PUBLISHED = {
    "yolov8n_fp16_1": (4.43, 1),
    "yolov8n_int8_1": (3.49, 1),
    "qwen3vl_vision_fp16_1": (208.0, 12),
    "qwen3vl_vision_int8_1": (208.0, 12),
    "qwen3vl_prefill_fp16_1": (210.8, 14),
    "qwen3vl_prefill_int8_1": (210.8, 14),
    "qwen3vl_decode_fp16_1": (16.7, 1),
}

Times = dict[str, float]  # microseconds for a run, of nncc and of each peer


@dataclass
class Row:
    network: str
    precision: str
    batch: int
    trains: bool = False
    launches: int = 0
    error: float | None = None
    repeatable: bool | None = None
    single: Times = field(default_factory=dict)  # with one run in a graph
    chained: Times = field(default_factory=dict)  # with `chain` runs in a graph
    failed: bool = False

    @property
    def name(self) -> str:
        return "train_" * self.trains + f"{self.network}_{self.precision}_{self.batch}"

    @property
    def decodes(self) -> bool:
        """Whether a run is one token, against a cache."""
        return self.network in ("smollm2", "qwen3vl_decode")

    @property
    def is_workload(self) -> bool:
        return self.network in WORKLOADS

    @property
    def has_four_bits(self) -> bool:
        """Such weights need operators of onnxruntime's, which TensorRT does not read."""
        return self.network in ("qwen3vl_prefill", "qwen3vl_decode")

    @property
    def chain(self) -> int:
        """Enough runs that the host's call for a replay is short beside them."""
        return 32 if self.batch == 1 and not (self.decodes or self.name in PUBLISHED) else 4

    @property
    def needs(self) -> list[str]:
        """The modules that define and export the network."""
        if self.is_workload:
            return ["torch", "onnxruntime"]
        library = {"lenet5": [], "policy": [], "smollm2": [], "minilm": ["transformers"]}
        return ["torch", "onnxscript", *library.get(self.network, ["torchvision"])]

    def note(self, who: str, single: float, chained: float) -> None:
        """Each keeps its best time, over its variants."""
        for times, time in ((self.single, single), (self.chained, chained)):
            times[who] = min(time, times.get(who, time))

    def lines(self) -> list[list[str]]:
        facts = [
            self.network + ", training" * self.trains + " (FAILED)" * self.failed,
            f"{self.precision}, {self.batch}",
            str(self.launches or "-"),
            "-" if self.error is None else f"{self.error:.1e}",
            {None: "-", True: "yes", False: "NO"}[self.repeatable],
        ]
        chained = [*[""] * len(facts), str(self.chain), *_cells(self.chained)]
        rates = [
            f"{1e6 / self.single[x]:.0f}" if x in self.single else "-" for x in ("nncc", *PEERS)
        ]
        tokens = ["tokens a second", *[""] * len(facts), *rates, ""]
        lines = [[*facts, "1", *_cells(self.single)], *[chained] * bool(self.chained)]
        lines += [tokens] * bool(self.decodes and self.single)
        if self.name in PUBLISHED:
            milliseconds, repeats = PUBLISHED[self.name]
            source = "published for an Orin Nano Super" + f", divided by {repeats}" * (repeats > 1)
            cells = [*[""] * (len(facts) + len(PEERS)), f"{1e3 * milliseconds / repeats:.0f}", ""]
            lines.append([source, *cells])
        return lines


def _cells(times: Times) -> list[str]:
    peer = min((times[name] for name in PEERS if name in times), default=None)
    ratio = f"{peer / times['nncc']:.2f}" if peer else "-"
    return [*(f"{times[name]:.1f}" if name in times else "-" for name in ("nncc", *PEERS)), ratio]


def markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(x)} |" for x in (headings, ["---"] * len(headings), *cells))


def table(rows: Iterable[Row]) -> str:
    facts = ("Network", "Precision, batch", "Launches", "Error", "Same bits", "Runs in a graph")
    return markdown([*facts, "nncc", *PEERS, "Ratio"], (x for row in rows for x in row.lines()))
