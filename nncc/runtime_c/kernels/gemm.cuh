// SPDX-License-Identifier: MIT-0
// A batch of matrix products, [M][K] times [K][N], tiled through shared memory. A MatMul, a Gemm
// and an implicit-GEMM convolution are each this kernel with an `Op` of their own, which supplies:
//
//   Mma, Warps, Tile       an atom; a WarpGrid; a block's M x N, the K of one step, the pipeline's
//                          Stages, and the Blocks of a cluster that split K
//   LoadA, LoadB           a Loader for each operand
//   BIsWeights             whether B may be read before the previous kernel has finished
//   Prefetches             whether the weights fit in the L2 cache, and so can be brought early
//   HasSpareBlocks         whether the data decides a size, so that the grid may be too large
//   batches(), M(), N()
//   steps(), MostSteps     how many times a block takes Tile::K, and the most that can be
//   load_a(matrix, row, k), load_b(matrix, column, k)     a line's k-th piece, or zeros past K
//   HasPrologue            whether A is computed as in prologue.cuh
//   Recomputes, term(matrix, row, column, k)              as in recompute.cuh
//   bias, residual, finish                                as in epilogue.cuh, at (matrix, row)
//   Chain                  optional, as in chain.cuh
#pragma once

#include "../tile/chain.cuh"
#include "../tile/epilogue.cuh"
#include "../tile/mma.cuh"
#include "../tile/pipeline.cuh"
#include "../tile/prologue.cuh"
#include "../tile/split_k.cuh"
#include "../tile/statistics.cuh"

namespace NNCC_NAMESPACE {

// A thread loads a piece of `Bytes` at a time. What lies next to it in memory is the rest of its
// line if `AlongK`, and else the same piece of the next lines.
template <int Bytes_, bool AlongK_>
struct Loader {
  static constexpr int Bytes = Bytes_, AlongK = AlongK_;
};

// Copies one step of an operand. A line past `count` reaches only accumulators that are not stored,
// so it repeats the last, and loads need no guard that would keep them from overlapping. Its
// asynchronous copy is left out, unless what lies in its place could set off recompute().
template <class Op, class Load, int Permutation, class Shared, class From>
NNCC_INLINE void copy_operand(Shared tile, int first, int count, int step, From from) {
  constexpr int Elements = Load::Bytes / sizeof(typename Shared::T), Lines = Shared::Lines;
  constexpr int Pieces = Op::Tile::K / Elements, Threads = Op::Warps::Threads;
  constexpr int Sharing = Load::AlongK ? Pieces : smaller(Pieces, Threads / (Lines % 32 ? 16 : 32));
  constexpr bool Skips = IsAsync<decltype(from(0, 0))> && !Op::Recomputes;
  using By = Partition<Threads, Sharing, Shared::Vectors, Load::AlongK>;
  // The permutation only moves bits. Taken in two parts, a thread's lines stay a constant apart.
  const auto at = [&](unsigned line) -> int {
    return first + permuted<Permutation>(By::line()) + permuted<Permutation>(line - By::line());
  };
  copy<By, Lines, Pieces, Unrolled, Load::Bytes>(
      [&](int line, int k) { return tile(line, k * Elements); },
      [&](int line, int k) { return from(within<Lines>(at(line), count), step * Pieces + k); },
      [&](int line) { return !Skips || exists<Lines>(at(line), count); });
}

// A block's rows of A, unless a prologue computes them.
template <class Op, bool = Op::HasPrologue>
struct RowsOfA {
  const Op& op;
  const int matrix, first;
  static constexpr bool Async = IsAsync<decltype(op.load_a(0, 0, 0))>;
  template <class Shared>
  NNCC_INLINE void copy(Shared tile, int step, bool) const {
    copy_operand<Op, typename Op::LoadA, 2>(tile, first, op.M(), step,
                                            [&](int m, int k) { return op.load_a(matrix, m, k); });
  }
};
template <class Op>
struct RowsOfA<Op, true> : Prologue<Op> {
  static constexpr bool Async = false;
  using Prologue<Op>::Prologue;
};

// `number` counts the blocks: a cluster's first, then along N, along M and by matrix.
// In a cluster, the kernel must call cluster_sync() after this, as peers may still be reading.
template <int Threads, class Op>
NNCC_INLINE void gemm(const Op& op, int number) {
  using Mma = typename Op::Mma;
  using Tile = typename Op::Tile;
  using Warps = typename Op::Warps;
  constexpr int M = Tile::M, N = Tile::N, K = Tile::K, Width = Op::Width;
  constexpr int WarpM = M / Warps::M, WarpN = N / Warps::N, WarpK = K / Warps::K;
  using Acc = Accumulator<Mma, WarpM, WarpN>;
  using SplitK = SplitKScatter<Mma, WarpM, WarpN, larger(Width, 2), Warps, Tile::Blocks>;
  using Stages = Pipeline<Tile::Stages, SharedTile<typename Mma::A, M, K>,
                          SharedTile<typename Mma::B, N, K>, (Op::MostSteps > Tile::Stages)>;
  using Chain = Chained<Threads, Op, MatrixRows<M>>;
  static_assert(Threads == Warps::Threads && WarpK % Mma::K == 0, "the warps take whole atoms");
  static_assert(larger(Stages::End, SplitK::Bytes) == Tile::SharedBytes,
                "the planned shared memory is the pipeline stages, or the split-K partial sums");

  const unsigned tiles_m = ceil_div(op.M(), M), tiles_n = ceil_div(op.N(), N);
  const unsigned tile = unsigned(number) / Tile::Blocks, rank = unsigned(number) % Tile::Blocks;
  if (Op::HasSpareBlocks && tile >= op.batches() * tiles_m * tiles_n) return;
  const int matrix = op.batches() == 1 ? 0 : tile / tiles_n / tiles_m;
  const int first_m = (tile / tiles_n - matrix * tiles_m) * M, first_n = tile % tiles_n * N;
  const int first_step = rank * op.steps(), slice = rank * Warps::K + Warps::k();
  const int warp_m = Warps::m() * WarpM, warp_n = Warps::n() * WarpN, warp_k = Warps::k() * WarpK;

  // Where a lane's i-th row and v-th vector lie in the output, and the nearest that exist.
  const auto row = [&](int i) -> int { return first_m + warp_m + own_row(i); };
  const auto column = [&](int v) -> int { return first_n + warp_n + own_vector(v) * Width; };
  const auto near_row = [&](int i) { return within<M>(row(i), op.M()); };
  const auto near_vector = [&](int v) { return unsigned(within<N>(column(v), op.N())) / Width; };
  const auto load_b = [&](int n, int k) { return op.load_b(matrix, n, k); };
  const auto copy_b = [&](int step) {
    copy_operand<Op, typename Op::LoadB, Width>(Stages::b(step), first_n, op.N(),
                                                first_step + step, load_b);
  };

  // Weights depend on no earlier kernel, so they travel while that kernel still runs. The first
  // steps go to shared memory, and the top row of tiles brings the rest to L2 for all blocks.
  launch_dependents();
  NNCC_UNROLL for (int step = 0; step < Op::BIsWeights * Stages::Ahead; ++step) copy_b(step);
  constexpr int Piece = Op::LoadB::Bytes / sizeof(typename Mma::B), CacheLine = 4 * Mma::K;
  constexpr int Later = Op::BIsWeights * Op::Prefetches * (Op::MostSteps - Stages::Ahead) * K;
  for (int i = threadIdx.x; Later && first_m == 0 && i < Later / CacheLine * N; i += Threads) {
    const unsigned k = (first_step + Stages::Ahead) * K + unsigned(i) / N * CacheLine;
    prefetch(load_b(within<N>(first_n + unsigned(i) % N, op.N()), k / Piece));
  }
  Chain::prefetch_weights(op, number);
  wait_for_previous_kernel();
  const RowsOfA<Op> rows{op, matrix, first_m};
  const auto copy_a = [&](int step) {  // the blocks that share rows keep their steps in turn
    rows.copy(Stages::a(step), first_step + step, step % tiles_n == tile % tiles_n);
  };
  Stages::start(Stages::Ahead, [&](int step) {
    if (!Op::BIsWeights) copy_b(step);
    copy_a(step);
  });

  // The epilogue sees this slice's share of the results. Its residuals get at most 32 registers.
  constexpr int Vectors = SplitK::Share::Columns / Width;
  constexpr int Batch = 32 / Vectors / ceil_div(sizeof(op.residual(0, 0, 0)), 4);
  auto epilogue = start_epilogue<SplitK::Share::Rows, Vectors, Batch>([&](int i, int v) {
    const auto origin = SplitK::origin(slice, i);
    return op.residual(matrix, near_row(origin.i), near_vector(origin.j / Width + v));
  });

  Acc acc;
  const auto bias = [&](int v) { return op.bias(matrix, near_vector(v)); };
  start_from<Width>(acc, bias, slice == 0);
  // Unrolling would spill registers for a large tile, long arithmetic, or two computed operands.
  constexpr bool Async = RowsOfA<Op>::Async || IsAsync<decltype(load_b(0, 0))>;
  constexpr bool Unrolls = Acc::Fragments <= (Async ? 8 : 4) && Mma::IsShort &&
                           Op::MostSteps <= (Op::HasPrologue ? Tile::Stages : 12);
  const auto copy_both = [&](int step) { copy_b(step), copy_a(step); };
  Stages::template run<Unrolls ? Op::MostSteps : 1>(op.steps(), copy_both, [&](int step) {
    NNCC_UNROLL_BY(Mma::IsShort || Acc::Fragments < 8 ? WarpK / Mma::K : 1)
    for (int k = 0; k < WarpK; k += Mma::K) {
      mma(acc, Stages::a(step).from(warp_m, warp_k + k), Stages::b(step).from(warp_n, warp_k + k));
    }
  });

  const auto term = [&](int i, int v, int e, int n) {  // each slice redoes its own share of K
    const int k = (first_step + n / WarpK) * K + warp_k + n % WarpK;
    return op.term(matrix, near_row(i), near_vector(v) * Width + e, k)[0];
  };
  if (Op::Recomputes) recompute<Width>(acc, bias, slice == 0, op.steps() * WarpK, term);

  auto share = SplitK::run(acc, slice);
  Chain chain(op, {matrix, first_m, op.M()});
  epilogue.run([&](int i, int v, const auto& residual) {
    const auto origin = SplitK::origin(slice, i);
    const int m = row(origin.i), n = column(origin.j / Width + v);
    if (origin.exists && exists<M>(m, op.M()) && exists<N>(n, op.N())) {
      const int vector = unsigned(n) / Width;
      const auto finish = [&] {
        return op.finish(matrix, m, vector, vector_of<Width>(share, i, v), residual);
      };
      const auto kept = [&] { return chain.keep(m - first_m, vector, finish); };
      ColumnStatistic<Op>::retain(share, i, v, kept);
    }
  });
  chain.finish();
  ColumnStatistic<Op>::template of_rows<SplitK>(op, share, matrix, first_m, first_n);
}

}  // namespace NNCC_NAMESPACE
