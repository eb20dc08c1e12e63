// SPDX-License-Identifier: MIT-0
// A batch of matrix products, tiled through shared memory. Every Conv, Gemm and MatMul is this
// kernel with its own loaders and epilogue:
//
//   left(g, m, k), right(g, n, k)   the k-th 16 bytes of row m or column n of product g
//   bias(g, n), residual(g, m, n)   what the epilogue adds, fetched while the product runs
//   finish(g, m, n, sum, residual)  the epilogue, for the n-th vector of `Width` columns
#pragma once

#include "warp_product.cuh"

namespace NNCC_NAMESPACE {

// A block computes Rows x Columns outputs, and takes Depth vectors of 16 bytes at each step.
// Its warps divide all three, and the `Split` blocks of a cluster divide the steps.
template <int Rows_, int Columns_, int Depth_, class W, int Stages_, int Split_>
struct Tile : W {
  static constexpr int Rows = Rows_, Columns = Columns_, Depth = Depth_;
  static constexpr int Stages = Stages_, Split = Split_;
  static_assert(Rows % (16 * W::WarpsDown) == 0 && Columns % (16 * W::WarpsAcross) == 0 &&
                    Depth % (2 * W::WarpsDeep) == 0, "a warp takes whole fragments");
  static_assert(W::Threads % Depth == 0 && W::Threads % Columns == 0, "a thread keeps its column");
};

template <int Down, int Across, int Deep>
struct Warps {
  static constexpr int WarpsDown = Down, WarpsAcross = Across, WarpsDeep = Deep;
  static constexpr int Threads = 32 * Down * Across * Deep;
};

// A 3x3 convolution may fetch its input once, and not once for each tap. Then left(g, m, k) is the
// m-th pixel of the padded images, and a block holds the run of `Pixels` that its windows span.
template <int Height, int Width, int Vectors_, int Pixels_>
struct Patch {
  static constexpr int Vectors = Vectors_, Pixels = Pixels_, Pitch = Vectors + 1;
  NNCC_INLINE static int corner(unsigned m) {
    return m + m / Width * 2 + m / (Height * Width) * 2 * (Width + 2);
  }
  NNCC_INLINE static int last(int rows) { return corner(rows - 1) + 2 * (Width + 2) + 2; }
  // Where the k-th vector of a window lies. Past its end, the weights are zero.
  NNCC_INLINE static int offset(unsigned k) {
    const unsigned tap = minimum(k / Vectors, 8u);
    return (tap / 3 * (Width + 2) + tap % 3) * Pitch + k % Vectors;
  }
};

// Otherwise the rows arrive step by step, like the columns.
using Streamed = Patch<1, 1, 2, 0>;

// The bias or residual of an epilogue that has none.
struct Nothing {
  NNCC_INLINE int operator[](int) const { return 0; }
};

NNCC_INLINE void prefetch(Source source) { prefetch_l2(source.address); }
template <class T, int N> NNCC_INLINE void prefetch(const Vector<T, N>&) {}

// Fetches the 16 bytes `part(line)` of every line of a tile that fall to this thread.
template <class T, int Lines, class Part>
NNCC_INLINE void fetch_lines(unsigned char* tile, Part part) {
  constexpr int AtOnce = T::Threads / T::Depth, Pitch = 16 * (T::Depth + 1);
  const int thread = threadIdx.x;
  NNCC_UNROLL for (int first = 0; first < Lines; first += AtOnce) {
    const int line = first + thread / T::Depth;
    if (Lines % AtOnce == 0 || line < Lines) {
      fetch(tile + line * Pitch + thread % T::Depth * 16, part(line));
    }
  }
}

// The last of `count` stands in for what lies past it, so that loads need no guard.
template <int Multiple>
NNCC_INLINE int within(int position, int count) {
  return count % Multiple == 0 ? position : minimum(position, count - 1);
}

template <int Threads, class Op>
NNCC_INLINE void contraction(const Op& op, int block) {
  using T = typename Op::Tiling;
  static_assert(Threads == T::Threads, "the block is the tile's warps");
  using Element = typename Op::Math::Element;
  using Sum = typename Op::Math::Sum;
  constexpr int Width = Op::Width, Chunk = 16 / sizeof(Element);
  constexpr int Pitch = (T::Depth + 1) * Chunk, SumPitch = T::Columns + 8;  // no bank conflicts
  using Input = typename Op::Input;
  constexpr int LeftLines = Input::Pixels ? 0 : T::Rows;
  constexpr int StageBytes = (LeftLines + T::Columns) * Pitch * sizeof(Element);
  constexpr int Ahead = Op::MostSteps <= T::Stages ? Op::MostSteps : T::Stages - 1;
  constexpr int Down = T::Rows / T::WarpsDown / 16, Across = T::Columns / T::WarpsAcross / 8;
  constexpr int Deep = T::Depth / T::WarpsDeep / 2;

  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int warp_row = warp % T::WarpsDown * Down * 16;
  const int warp_column = warp / T::WarpsDown % T::WarpsAcross * Across * 8;
  const int warp_layer = warp / (T::WarpsDown * T::WarpsAcross);
  const unsigned tiles_down = (op.rows() + T::Rows - 1) / T::Rows;
  const unsigned tiles_across = (op.columns() + T::Columns - 1) / T::Columns;
  const unsigned tile = unsigned(block) / T::Split;
  const int part = unsigned(block) % T::Split;
  if (Op::Counted && tile >= op.batches() * tiles_down * tiles_across) return;
  const int g = tile / tiles_across / tiles_down;
  const int top = tile / tiles_across % tiles_down * T::Rows;
  const int first_column = tile % tiles_across * T::Columns;
  const int first_k = part * op.steps() * T::Depth;

  const auto stage = [&](int step) { return shared_memory() + step % T::Stages * StageBytes; };
  const auto k_at = [&](int step) { return first_k + step * T::Depth + thread % T::Depth; };
  const auto column_at = [&](int line) {
    return within<T::Columns>(first_column + line, op.columns());
  };
  const auto fetch_left = [&](int step) {
    fetch_lines<T, LeftLines>(stage(step), [&](int line) {
      return op.left(g, within<T::Rows>(top + line, op.rows()), k_at(step));
    });
  };
  const auto fetch_right = [&](int step) {
    fetch_lines<T, T::Columns>(stage(step) + LeftLines * Pitch * sizeof(Element),
                               [&](int line) { return op.right(g, column_at(line), k_at(step)); });
  };

  // Weights depend on no earlier kernel, so they travel while that kernel still runs.
  release_next_kernel();
  if (Op::RightIsWeights) {
    NNCC_UNROLL for (int step = 0; step < Ahead; ++step) fetch_right(step);
    constexpr int Later = (Op::MostSteps - Ahead) * T::Depth / 8;  // lines of 128 bytes
    for (int i = thread; top == 0 && i < T::Columns * Later; i += T::Threads) {
      prefetch(op.right(g, column_at(i % T::Columns),
                        first_k + Ahead * T::Depth + i / T::Columns * 8));
    }
  }
  // In the epilogue, each block of a cluster takes a band of rows, and a thread keeps one column.
  constexpr int PerRow = T::Columns / Width, Band = T::Rows / T::Split;
  constexpr int AtOnce = T::Threads / PerRow, Rounds = (Band + AtOnce - 1) / AtOnce;
  const int column = thread % PerRow * Width, n = column_at(column) / Width;
  const auto row_at = [&](int round) { return part * Band + round * AtOnce + thread / PerRow; };
  const auto writes = [&](int round) {
    return row_at(round) < (part + 1) * Band && top + row_at(round) < op.rows() &&
           first_column + column < op.columns();
  };
  const auto bias = op.bias(g, n);
  wait_for_previous_kernel();

  Element* const patch = reinterpret_cast<Element*>(shared_memory() + T::Stages * StageBytes);
  for (int i = thread; i < Input::Pixels * Input::Vectors; i += Threads) {
    const int pixel = unsigned(i) / Input::Vectors, k = unsigned(i) % Input::Vectors;
    const int m = minimum(Input::corner(top) + pixel, Input::last(op.rows()));
    fetch(patch + (pixel * Input::Pitch + k) * Chunk, op.left(g, m, part * Input::Vectors + k));
  }
  NNCC_UNROLL for (int step = 0; step < Ahead; ++step) {
    if (!Op::RightIsWeights) fetch_right(step);
    fetch_left(step);
    copy_commit();
  }
  constexpr int Early = Rounds <= 4 ? Rounds : 0;  // more would take too many registers
  decltype(op.residual(0, 0, 0)) residuals[Early + 1] = {};
  NNCC_UNROLL for (int round = 0; round < Early; ++round) {
    if (writes(round)) residuals[round] = op.residual(g, top + row_at(round), n);
  }

  Sum sums[Down][Across][4] = {};
  // Unrolling a large tile, or long arithmetic, would spill registers.
  NNCC_UNROLL_BY(Down * Across <= 8 && Op::Math::Short && Op::MostSteps <= 12 ? Op::MostSteps : 1)
  for (int step = 0; step < op.steps(); ++step) {
    copy_wait<Ahead - 1>();
    __syncthreads();
    if (step + Ahead < op.steps()) {
      fetch_right(step + Ahead);
      fetch_left(step + Ahead);
    }
    copy_commit();
    const Element* const tiles = reinterpret_cast<const Element*>(stage(step));
    NNCC_UNROLL_BY(Op::Math::Short || Down * Across < 8 ? Deep : 1)
    for (int slice = 0; slice < Deep; ++slice) {
      const int k = (warp_layer * Deep + slice) * 2;
      const auto rows = [&](int row) -> const Element* {
        if (!Input::Pixels) return tiles + (warp_row + row) * Pitch + k * Chunk;
        const int m = within<T::Rows>(top + warp_row + row, op.rows());
        const int pixel = Input::corner(m) - Input::corner(top);
        return patch + (pixel * Input::Pitch + Input::offset(step * T::Depth + k)) * Chunk;
      };
      const Element* const columns = tiles + (LeftLines + warp_column) * Pitch + k * Chunk;
      Op::Math::template multiply<Pitch>(sums, rows, columns, lane);
    }
  }

  // Partial sums meet in shared memory and are added in a fixed order: the same bits every run.
  copy_wait<0>();
  __syncthreads();
  Sum* const partial = reinterpret_cast<Sum*>(shared_memory());
  Sum* const mine = partial + (warp_layer * T::Rows + warp_row + lane / 4) * SumPitch +
                    warp_column + lane % 4 * 2;
  NNCC_UNROLL for (int i = 0; i < 2 * Down; ++i) {
    NNCC_UNROLL for (int j = 0; j < Across; ++j) {
      const Sum* const pair = sums[i / 2][j] + i % 2 * 2;
      store(mine + i * 8 * SumPitch + j * 8, Vector<Sum, 2>{{pair[0], pair[1]}});
    }
  }
  T::Split > 1 ? cluster_sync() : __syncthreads();

  NNCC_UNROLL_BY(Rounds < 4 ? Rounds : 4) for (int round = 0; round < Rounds; ++round) {
    if (!writes(round)) continue;
    const int row = row_at(round);
    const auto residual = Early ? residuals[round] : op.residual(g, top + row, n);
    Vector<Sum, Width> total;
    NNCC_LANES(Width) total[lane] = bias[lane];
    NNCC_UNROLL for (int layer = 0; layer < T::Split * T::WarpsDeep; ++layer) {
      const Sum* const from = T::Split > 1 ? cluster_peer(partial, layer / T::WarpsDeep) : partial;
      const int line = layer % T::WarpsDeep * T::Rows + row;
      const auto term = load<Width>(from + line * SumPitch + column);
      NNCC_LANES(Width) total[lane] += term[lane];
    }
    op.finish(g, top + row, n, total, residual);
  }
  if (T::Split > 1) cluster_sync();  // a block's memory must outlive its peers' reads
}

}  // namespace NNCC_NAMESPACE
