// SPDX-License-Identifier: MIT-0
// A GEMM of bytes against weights of 4 or 8 bits, where both have a scale for each block of K. The
// weights stay packed until they reach registers. A block's exact int32 sums are scaled into float
// accumulators. `Op` supplies:
//
//   Mma, Warps, Tile          as for gemm.cuh, with no split-K. Tile::K is whole blocks.
//   Format, Block             FourBitWeights or EightBitWeights, and the terms that share a scale
//   HasZeros                  whether the weights have zero points, once they are signed
//   M(), N(), Steps           the last is how many times a thread block takes Tile::K
//   load_a(row, k), words(column, k)                     a line's k-th 16 bytes
//   row_scale(row, block), scale(column, block), zero(column, block)
//   bias, residual, finish                               as in epilogue.cuh, at a row
#pragma once

#include "../tile/epilogue.cuh"
#include "../tile/mma.cuh"
#include "../tile/pipeline.cuh"

namespace NNCC_NAMESPACE {

// A format gives the operands of one mma: 16 rows of A, and a column's two words of signed bytes.
template <bool IsUnsigned>
struct EightBitWeights {
  static constexpr int Bits = 8, RowUnit = 16;
  template <class Mma, class View>
  NNCC_INLINE static Words rows(View a, int m16) { return load_operand<Mma>(rows_of_a(m16), a); }
  NNCC_INLINE static unsigned column(const Words& loaded, int first, int half) {
    return loaded[first + half] ^ (IsUnsigned ? 0x80808080u : 0u);
  }
};

// A lane gets eight neighbouring levels, and one mask makes 16 * (level - 8) of every other one.
// The order of the terms does not matter, so its bytes of A are sorted into even and odd to match.
struct FourBitWeights {
  static constexpr int Bits = 4, RowUnit = 32;
  template <class Mma, class View>
  NNCC_INLINE static Words rows(View a, int m16) {
    Words words;
    NNCC_UNROLL for (int i = 0; i < 2; ++i) {
      const auto bytes = load<8>(a(own_row(2 * m16 + i), lane_id() % 4 * 8));
      const auto eight = bitcast<Vector<unsigned, 2>>(bytes);
      words[i] = __byte_perm(eight[0], eight[1], 0x6420);
      words[2 + i] = __byte_perm(eight[0], eight[1], 0x7531);
    }
    return words;
  }
  NNCC_INLINE static unsigned column(const Words& loaded, int first, int half) {
    return mask_and_flip(half ? loaded[first] : loaded[first] << 4, 0xf0f0f0f0u, 0x80808080u);
  }
};

// A sum that starts from these bits is, as a float, 1.5 * 2^23 plus the sum. So it needs no
// conversion. That holds up to 2^22, which 128 products of bytes cannot reach. The last two bits
// of a row's scale are zero, so its product with Raised is exact, and a sum of zero gives zero.
constexpr int RaisedBits = 0x4b400000;
constexpr float Raised = 12582912.f;

// Adds one block of K to a warp's accumulators. The scales and zero points are those of its lines.
template <class Op, class Float, int M, int N, class A, class B>
NNCC_INLINE void add_block(Accumulator<Float, M, N>& acc, A a, B b, const float* row_scales,
                           const float* scales, const float* zeros) {
  using Mma = typename Op::Mma;
  using Format = typename Op::Format;
  constexpr int Chunks = Op::Block / Mma::K;  // of one mma each
  constexpr int PerChunk = Format::Bits / 4, PerColumn = Chunks * PerChunk;  // pieces of 16 bytes
  static_assert(Op::Block <= 128 && N / 8 * PerColumn % 4 == 0, "ldmatrix takes four pieces");
  Words rows[M / 16][Chunks];
  NNCC_ELEMENTS(M / 16 * Chunks) {
    const int m = e / Chunks, chunk = e % Chunks;
    rows[m][chunk] = Format::template rows<Mma>(a.from(0, chunk * Mma::K), m);
  }
  float factors[M / 8], totals[M / 8] = {};
  NNCC_ELEMENTS(M / 8) factors[e] = row_scales[own_row(e)];
  NNCC_UNROLL for (int m = 0; m < Op::HasZeros * M / 16; ++m) {
    Vector<int, 4> sums = {};
    NNCC_ELEMENTS(Chunks) Mma::multiply(sums, rows[m][e], repeat<4>(0x01010101u), 0);
    NNCC_ELEMENTS(2) totals[2 * m + e] = sums[2 * e] * factors[2 * m + e];
  }

  Words loaded = {};  // four pieces of 16 bytes, each of eight columns
  NNCC_UNROLL for (int n = 0; n < N / 8; ++n) {
    Vector<int, 4> sums[M / 16];
    NNCC_ELEMENTS(M / 16) sums[e] = repeat<4>(RaisedBits);
    NNCC_UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
      const unsigned piece = n * PerColumn + chunk * PerChunk, own = lane_id() / 8;
      const auto first = b.from(piece / PerColumn * 8, piece % PerColumn * 16);
      const auto line = first(own / PerColumn * 8 + lane_id() % 8, own % PerColumn * 16);
      if (piece % 4 == 0) loaded = load_words(line);
      Words column = {};
      NNCC_ELEMENTS(2) column[e] = Format::column(loaded, piece % 4, e);
      NNCC_ELEMENTS(M / 16) Mma::multiply(sums[e], rows[e][chunk], column, 0);
    }
    const auto scale = load<2>(scales + own_column(2 * n));
    const auto zero = load<2>(zeros + own_column(2 * n), Op::HasZeros);
    NNCC_UNROLL for (int i = 0; i < M / 8; ++i) {
      NNCC_ELEMENTS(2) {
        const float raised = bitcast<float>(sums[i / 2][i % 2 * 2 + e]);
        float sum = fmaf(raised, factors[i], -Raised * factors[i]);
        if (Op::HasZeros) sum = fmaf(-zero[e], totals[i], sum);
        acc(i, 2 * n + e) = fmaf(sum, scale[e], acc(i, 2 * n + e));
      }
    }
  }
}

// One step's floats for `Lines` x `Blocks`, on their way from global to shared memory. There are
// two places for them from the byte `Offset` on, so that one is filled while the other is read.
// In global memory, a line's blocks lie side by side if `AlongK`, and else the lines do.
template <int Threads, int Lines, int Blocks, bool AlongK, int Offset>
struct BlockScales {
  static constexpr int Count = Lines * Blocks, Turns = ceil_div(Count, Threads);
  static constexpr int End = Offset + 2 * Count * sizeof(float);
  float held[larger(Turns, 1)];

  NNCC_INLINE static float* at(unsigned step, int block) {
    return at_shared<float>(Offset) + step % 2 * Count + block * Lines;
  }
  NNCC_INLINE static int line(unsigned n) { return AlongK ? n / larger(Blocks, 1) : n % Lines; }
  NNCC_INLINE static int block(unsigned n) { return AlongK ? n % larger(Blocks, 1) : n / Lines; }
  template <class From>
  NNCC_INLINE void fetch(int step, From from) {
    NNCC_ELEMENTS(Turns) {
      const unsigned n = within<Threads>(e * Threads + threadIdx.x, Count);
      held[e] = from(line(n), step * Blocks + block(n))[0];
    }
  }
  NNCC_INLINE void publish(int step) const {
    NNCC_ELEMENTS(Turns) {
      const unsigned n = e * Threads + threadIdx.x;
      if (exists<Threads>(n, Count)) at(step, block(n))[line(n)] = held[e];
    }
  }
};

// `number` counts the thread blocks: along M first, so that neighbours share their weights.
template <int Threads, class Op>
NNCC_INLINE void blockwise(const Op& op, int number) {
  using Tile = typename Op::Tile;
  using Warps = typename Op::Warps;
  using Format = typename Op::Format;
  constexpr int M = Tile::M, N = Tile::N, K = Tile::K, Width = Op::Width, Steps = Op::Steps;
  constexpr int WarpM = M / Warps::M, WarpN = N / Warps::N, Blocks = K / Op::Block;
  using Acc = Accumulator<Atom<float>, WarpM, WarpN>;
  using A = SharedTile<signed char, M, K, Format::RowUnit>;
  using B = SharedTile<unsigned char, N, K * Format::Bits / 8>;
  using Stages = Pipeline<Tile::Stages, A, B, (Steps > Tile::Stages)>;
  using RowScales = BlockScales<Threads, M, Blocks, false, Stages::End>;
  using Scales = BlockScales<Threads, N, Blocks, true, RowScales::End>;
  using Zeros = BlockScales<Threads, N, Blocks * Op::HasZeros, true, Scales::End>;
  static_assert(Threads == Warps::Threads && Warps::K == 1, "the warps divide M and N");
  static_assert(Zeros::End == Tile::SharedBytes,
                "the planned shared memory is the stages and scales");

  const unsigned tiles_m = larger(ceil_div(op.M(), M), 1);
  const int first_m = unsigned(number) % tiles_m * M, first_n = unsigned(number) / tiles_m * N;
  if (first_m >= op.M() || first_n >= op.N()) return;  // the data may decide a size
  const int warp_m = Warps::m() * WarpM, warp_n = Warps::n() * WarpN;
  // The last line stands in for those past it, so that loads need no guard.
  const auto line_a = [&](int line) { return within<M>(first_m + line, op.M()); };
  const auto line_b = [&](int line) { return within<N>(first_n + permuted<Width>(line), op.N()); };
  const auto copy_both = [&](int step) {
    const auto a = [&](int line, int k) { return op.load_a(line_a(line), step * A::Vectors + k); };
    const auto b = [&](unsigned line, int k) {
      // Permuted in two parts, a thread's lines stay a constant apart, and share their registers.
      const unsigned own = Partition<Threads, B::Vectors, B::Vectors>::line();
      const int column = first_n + permuted<Width>(own) + permuted<Width>(line - own);
      return op.words(within<N>(column, op.N()), step * B::Vectors + k);
    };
    copy<Threads, Unrolled>(Stages::b(step), b), copy<Threads, Unrolled>(Stages::a(step), a);
  };
  RowScales row_scales;
  Scales scales;
  Zeros zeros;
  const auto fetch_scales = [&](int step) {
    row_scales.fetch(step, [&](int line, int block) { return op.row_scale(line_a(line), block); });
    scales.fetch(step, [&](int line, int block) { return op.scale(line_b(line), block); });
    zeros.fetch(step, [&](int line, int block) { return op.zero(line_b(line), block); });
  };
  const auto publish_scales = [&](int step) {
    row_scales.publish(step), scales.publish(step), zeros.publish(step);
  };

  launch_dependents();
  wait_for_previous_kernel();
  Stages::start(Steps, copy_both);
  fetch_scales(0);
  const auto column = [&](int v) -> int { return first_n + warp_n + own_vector(v) * Width; };
  const auto near_vector = [&](int v) { return unsigned(within<N>(column(v), op.N())) / Width; };
  Acc acc;
  start_from<Width>(acc, [&](int v) { return op.bias(near_vector(v)); });
  publish_scales(0);

  Stages::run(Steps, copy_both, [&](int step) {
    fetch_scales(minimum(step + 1, Steps - 1));
    NNCC_UNROLL_BY(Acc::Fragments > 16 ? 1 : Blocks)  // or a large tile would spill registers
    for (int block = 0; block < Blocks; ++block) {
      add_block<Op>(acc, Stages::a(step).from(warp_m, block * Op::Block),
                    Stages::b(step).from(warp_n, block * Op::Block * Format::Bits / 8),
                    RowScales::at(step, block) + warp_m, Scales::at(step, block) + warp_n,
                    Zeros::at(step, block) + warp_n);
    }
    publish_scales(step + 1);
  });

  // The residuals get at most 32 registers.
  constexpr int Vectors = Acc::Columns / Width;
  constexpr int Batch = larger(32 / Vectors / ceil_div(sizeof(op.residual(0, 0)), 4), 1);
  auto epilogue = start_epilogue<Acc::Rows, Vectors, Batch>([&](int i, int v) {
    return op.residual(line_a(warp_m + own_row(i)), near_vector(v));
  });
  epilogue.run([&](int i, int v, const auto& residual) {
    const int m = first_m + warp_m + own_row(i), n = column(v);
    if (exists<M>(m, op.M()) && exists<N>(n, op.N())) {
      op.finish(m, unsigned(n) / Width, vector_of<Width>(acc, i, v), residual);
    }
  });
}

}  // namespace NNCC_NAMESPACE
