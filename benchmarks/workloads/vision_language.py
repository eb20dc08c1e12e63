"""A vision-language model in the shape of Qwen3-VL 2B: its encoder, a prompt, and one token."""

from dataclasses import dataclass

import numpy as np

from .graph import Graph

MICROSOFT = {"domain": "com.microsoft"}
PATCHES, ENCODER_WIDTH, PROMPT = 1976, 1024, 512
LAYERS = 2  # that are built of the encoder's 24, and of the 28 for a prompt


@dataclass(frozen=True)
class Sizes:
    layers: int = 28
    width: int = 2048
    inner: int = 6144
    heads: int = 16
    shared: int = 8  # heads of keys and values
    head: int = 128
    words: int = 151936
    block: int = 128  # weights that share a scale
    room: int = 1024  # of the cache
    context: int = 256  # the tokens in it while one more is timed


SIZES = Sizes()


def qwen3vl_vision(g: Graph) -> str:
    width = ENCODER_WIDTH

    def dense(x: str, k: int, n: int) -> str:
        return g.Add(g.MatMul(x, g.normal(k, n, scale=k**-0.5)), g.normal(n, scale=0.1))

    def norm(x: str) -> str:
        return g.LayerNormalization(x, *(g.normal(width, scale=0.1, mean=n) for n in (1, 0)))

    x = g.input("input", g.normal(1, PATCHES, width))
    for _ in range(LAYERS):
        normed = norm(x)
        q, k, v = (
            g.Transpose(g.Reshape(dense(normed, width, width), [1, PATCHES, -1, 64]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = g.MatMul(g.Softmax(g.Mul(g.MatMul(q, k), 0.125), axis=-1), v)
        joined = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [1, PATCHES, width])
        x = g.Add(x, dense(joined, width, width))
        wide = g.Gelu(dense(norm(x), width, 4 * width), approximate="tanh")
        x = g.Add(x, dense(wide, 4 * width, width))
    return x


def qwen3vl_prefill(g: Graph) -> str:
    x = g.input("input", g.normal(1, PROMPT, SIZES.width))
    positions = [np.int32([PROMPT - 1]), np.int32(PROMPT), *_rotary_tables(g)]
    for layer in range(LAYERS):
        x = _layer(g, x, layer, ["", ""], positions)
    return x


def qwen3vl_decode(g: Graph) -> str:
    """All of the language model. Its embedding is also its last layer, and is not quantised."""
    example = g.random.integers(SIZES.words, size=(1, SIZES.context + 1))
    tokens = g.input("input", example, [1, "seq"])
    empty, shape = g.normal(1, SIZES.shared, 0, SIZES.head), [1, SIZES.shared, "past", SIZES.head]
    pasts = [
        [g.input(f"past.{layer}.{kind}", empty, shape) for kind in ("key", "value")]
        for layer in range(SIZES.layers)
    ]
    total = g.Add(g.Gather(g.Shape(pasts[0][0]), 2), g.Gather(g.Shape(tokens), 1))
    positions = [g.Cast(g.Sub(total, [1]), to=6), g.Cast(total, to=6), *_rotary_tables(g)]
    words = g.name_of(g.normal(SIZES.words, SIZES.width, scale=0.1))
    x = g.Gather(words, tokens)
    for layer, past in enumerate(pasts):
        x = _layer(g, x, layer, past, positions)
    return g.Gemm(_norm(g, g.Gather(x, -1, axis=1), SIZES.width), words, transB=1)


def _rotary_tables(g: Graph) -> list[str]:
    angles = np.outer(np.arange(SIZES.room), 1e6 ** -np.linspace(0, 1, SIZES.head // 2))
    return [g.name_of(g.floats(turn(angles))) for turn in (np.cos, np.sin)]


def _norm(g: Graph, x: str, size: int) -> str:
    gain = g.normal(size, scale=0.1, mean=1)
    return g.SimplifiedLayerNormalization(x, gain, axis=-1, epsilon=1e-6)


def _layer(g: Graph, x: str, layer: int, past: list[str], positions: list) -> str:
    """With weights of four bits. Its keys and values become outputs."""
    width, inner, head, block = SIZES.width, SIZES.inner, SIZES.head, SIZES.block

    def dense(x: str, k: int, n: int) -> str:
        levels = g.random.integers(256, size=(n, k // block, block // 2), dtype=np.uint8)
        scales = g.normal(n * k // block, scale=0.2 * k**-0.5)
        return g.MatMulNBits(x, levels, scales, K=k, N=n, bits=4, block_size=block, **MICROSOFT)

    def by_head(x: str) -> str:
        return g.Reshape(_norm(g, g.Reshape(x, [1, 0, -1, head]), head), [1, 0, -1])

    normed = _norm(g, x, width)
    q, k, v = (dense(normed, width, n * head) for n in (SIZES.heads, SIZES.shared, SIZES.shared))
    settings = {"num_heads": SIZES.heads, "kv_num_heads": SIZES.shared, "do_rotary": 1}
    mixed, keys, values = g.GroupQueryAttention(
        by_head(q), by_head(k), v, *past, *positions, outputs=3, **settings, **MICROSOFT
    )
    g.output(f"present.{layer}.key", keys)
    g.output(f"present.{layer}.value", values)
    x = g.Add(x, dense(mixed, SIZES.heads * head, width))
    normed = _norm(g, x, width)
    gated = g.Mul(g.silu(dense(normed, width, inner)), dense(normed, width, inner))
    return g.Add(x, dense(gated, inner, width))
