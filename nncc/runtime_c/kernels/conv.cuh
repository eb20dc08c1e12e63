// SPDX-License-Identifier: MIT-0
// A direct convolution on tensor cores. A block computes a rectangle of positions, and first copies
// the pixels under all their windows, the rectangle and its halo, to shared memory. `Op` supplies:
//
//   Mma, Warps, Tile       an atom; a WarpGrid; a block's Height x Width positions, each with N
//                          outputs. A warp takes rows of eight positions
//   WindowY, WindowX       each a WindowAxis
//   Vectors, Piece         a pixel's vectors of 16 bytes, and the elements that pixel() gives
//   ThreadsPerPixel        the threads that copy one pixel
//   height(), width(), N   the positions, and the outputs at each
//   pixel(image, y, x, k)                the k-th piece of a pixel of the padded image
//   store_pixel(image, y, x, k, vector)  only if later layers need the pixels that it computes
//   weights(image, strip, step, k)       the Source of a lane's share of 16 columns
//   Recomputes, terms(), term(image, y, x, column, k)    as in recompute.cuh
//   bias, residual, finish               as in epilogue.cuh, at (image, y, x)
//   Chain                  optional, as in chain.cuh
//
// The main loop has no barrier and no index arithmetic: A is a view of the pixels, at a constant
// offset for each tap. B was packed in the order of the fragments, with its columns permuted, and
// goes straight to registers. A strip is the columns of one warp.
#pragma once

#include "../tile/chain.cuh"
#include "../tile/copy.cuh"
#include "../tile/epilogue.cuh"
#include "../tile/mma.cuh"
#include "../tile/split_k.cuh"
#include "../tile/statistics.cuh"
#include "../tile/window.cuh"

namespace NNCC_NAMESPACE {

// A vector that is not contiguous in memory is put together from `Count` pieces that are.
template <int Count> struct Pieces {};
template <class Piece> NNCC_INLINE auto joined(Pieces<1>, Piece piece) { return piece(0); }
template <int Count, class Piece>
NNCC_INLINE auto joined(Pieces<Count>, Piece piece) {
  Vector<decltype(piece(0)), Count> pieces;
  NNCC_ELEMENTS(Count) pieces[e] = piece(e);
  return pieces;
}

// One thread's view of its block's tile.
template <int Threads, class Op>
struct ConvBlock {
  using Mma = typename Op::Mma;
  using Tile = typename Op::Tile;
  using Warps = typename Op::Warps;
  using Y = typename Op::WindowY;
  using X = typename Op::WindowX;
  static constexpr int Width = Op::Width, WarpsX = Tile::Width / 8, WarpN = Tile::N / Warps::N;
  static_assert(Threads == Warps::Threads && WarpN % 16 == 0, "the warps take whole operands");
  using Acc = Accumulator<Mma, Tile::Height * Tile::Width / Warps::M, WarpN>;
  using SplitK = SplitKReduce<Acc, Warps>;
  static constexpr int Bands = ceil_div(Op::N, Tile::N);

  // Shared memory counts vectors. The eight windows that one ldmatrix reads lie an odd number
  // apart, and so in different banks.
  static constexpr int Vectors = Op::Vectors, Pitch = (X::Stride * Vectors) | 1;
  static constexpr int HaloHeight = Span<Y, Tile::Height>, HaloWidth = Span<X, Tile::Width>;
  static constexpr int RowPitch = ceil_div(HaloWidth, X::Stride) * Pitch;
  static constexpr int SharedBytes = larger(HaloHeight * RowPitch * 16, SplitK::Bytes);
  NNCC_INLINE static int offset(unsigned x, unsigned k) {
    return x * Vectors + x / X::Stride * (Pitch - X::Stride * Vectors) + k;
  }
  NNCC_INLINE static Words* pixel_at(unsigned y, unsigned x, unsigned k) {
    return at_shared<Words>(0) + y * RowPitch + offset(x, k);
  }

  // A round of the main loop takes `Chunk` vectors of the channels at every tap. In each row of the
  // window those make a run, which the atom takes in pairs. A step is one pair in one row. All the
  // rows are taken together, unless nvcc would spill registers to interleave their arithmetic.
  static constexpr int Chunk = Vectors % 2 ? Vectors : 2, Rounds = Vectors / Chunk / Warps::K;
  static constexpr int Run = X::Taps * Chunk, Pairs = ceil_div(Run, 2);
  static constexpr int Steps = Rounds * Pairs * Y::Taps, Together = Mma::IsShort ? Y::Taps : 1;
  static_assert(Rounds * Chunk * Warps::K == Vectors, "the slices take equal shares of a pixel");
  using Weights = Words[Together][WarpN / 16];

  const Op& op;
  const int image, first_y, first_x, band;  // a band is the Tile::N outputs of one block
  const int warp_y = Warps::m() / WarpsX * Acc::Rows, warp_x = Warps::m() % WarpsX * 8;
  const int strip = band * Warps::N + Warps::n(), slice = Warps::k();

  // Where a lane's i-th row of accumulators lies in the tile, and its v-th vector in a position.
  // The two halves of a fragment lie far apart, so that the next tap down finds its pixels in the
  // registers of the next fragment.
  NNCC_INLINE int own_y(int i) const { return warp_y + i % 2 * (Acc::Rows / 2) + i / 2; }
  NNCC_INLINE int own_x() const { return warp_x + own_row(0); }
  NNCC_INLINE int vector_at(int v) const { return strip * (WarpN / Width) + own_vector(v); }
  NNCC_INLINE static bool has_vector(int v) { return exists<Tile::N / Width>(v, Op::N / Width); }

  NNCC_INLINE void copy_pixels() const {
    constexpr int Count = 16 / sizeof(typename Mma::A) / Op::Piece, InFlight = 6;
    const int top = first_y * Y::Stride, left = first_x * X::Stride;
    copy<Partition<Threads, Op::ThreadsPerPixel>, HaloHeight * HaloWidth, Vectors, InFlight>(
        [&](unsigned n, int k) { return pixel_at(n / HaloWidth, n % HaloWidth, k); },
        [&](unsigned n, int k) {
          const int y = top + n / HaloWidth, x = left + n % HaloWidth;
          const auto piece = [&](int i) { return op.pixel(image, y, x, k * Count + i); };
          return joined(Pieces<Count>{}, piece);
        });
  }

  // A block stores the pixels up to its neighbours' first. The bands take turns.
  template <class Own = Op>
  NNCC_INLINE auto store_pixels(int) const -> decltype(void(&Own::store_pixel)) {
    const unsigned rows = HaloHeight - Y::Overlap * (first_y + Tile::Height < op.height());
    const unsigned columns = HaloWidth - X::Overlap * (first_x + Tile::Width < op.width());
    const unsigned first = band * Threads + threadIdx.x, end = rows * HaloWidth * Vectors;
    NNCC_UNROLL_BY(2) for (unsigned n = first; n < end; n += Bands * Threads) {
      const unsigned y = n / Vectors / HaloWidth, x = n / Vectors % HaloWidth, k = n % Vectors;
      const auto* const vector = reinterpret_cast<const typename Mma::A*>(pixel_at(y, x, k));
      if (x >= columns) continue;
      op.store_pixel(image, first_y * Y::Stride + y, first_x * X::Stride + x, k,
                     load<16 / sizeof *vector>(vector));
    }
  }
  NNCC_INLINE void store_pixels(long) const {}

  // The table is linear in its step and k, so each load is a constant offset from a lane's first.
  NNCC_INLINE void load_weights(Words (&weights)[WarpN / 16], int step) const {
    const auto at = [](Source source) { return static_cast<const char*>(source.address); };
    const char* const own = at(op.weights(image, strip, slice * Steps, lane_id()));
    NNCC_UNROLL for (int n = 0; n < WarpN / 16; ++n) {
      const auto offset = at(op.weights(0, 0, step, n * 32)) - at(op.weights(0, 0, 0, 0));
      // nvcc cannot tell that they are read-only, once an instruction in asm has had their address.
      weights[n] = bitcast<Words>(__ldg(reinterpret_cast<const uint4*>(own + offset)));
    }
  }

  // The top left warps bring the first of their weights to L2, for all blocks.
  NNCC_INLINE void prefetch_weights() const {
    constexpr unsigned PerStep = WarpN / 4, Lines = smaller(Steps * PerStep, 128);  // cache lines
    if (first_y + warp_y > 0 || first_x + warp_x > 0) return;
    for (unsigned line = lane_id(); line < Lines; line += 32) {
      prefetch(op.weights(image, strip, slice * Steps + line / PerStep, line % PerStep * 8));
    }
  }

  // Each row of pixels is loaded once for all the taps that read it. The weights of a step, once
  // used, make way for those of the next step in their row.
  NNCC_INLINE void multiply_rows(Acc& acc, Weights& weights, const Words* top, int step) const {
    constexpr int Rows = (Acc::Rows / 2 - 1) * Y::Stride + (Together - 1) * Y::Dilation + 1;
    typename Mma::Operand pixels[Rows];
    bool loaded[Rows] = {};
    NNCC_UNROLL for (int tap = 0; tap < Together; ++tap) {
      const auto a = [&, tap](int m) {
        const int y = m * Y::Stride + tap * Y::Dilation;
        if (!loaded[y]) pixels[y] = Mma::convert(load_words(top + y * RowPitch));
        loaded[y] = true;
        return pixels[y];
      };
      mma_operands(acc, a, [&, tap](int n) { return Mma::convert(weights[tap][n]); });
      if (step + Together < Steps) load_weights(weights[tap], step + Together + tap);
    }
  }

  NNCC_INLINE void multiply(Acc& acc, Weights& weights) const {
    // Where the n-th vector of a run lies. An odd run repeats its last, against weights of zero.
    const auto in_run = [](int n) { return offset(n / Chunk * X::Dilation, n % Chunk); };
    // For ldmatrix, each lane points to one position, and to one vector of a pair.
    const int y = own_y(lane_id() / 8 % 2), x = warp_x + lane_id() % 8;
    const Words* const corner = pixel_at(y * Y::Stride, x * X::Stride, slice * Rounds * Chunk);
    NNCC_UNROLL_BY(1) for (int round = 0; round < Rounds; ++round) {
      NNCC_UNROLL_BY(Mma::IsShort ? Pairs : 1) for (int pair = 0; pair < Pairs; ++pair) {
        const int first = in_run(2 * pair), gap = in_run(minimum(2 * pair + 1, Run - 1)) - first;
        const Words* const top = corner + lane_id() / 16 * gap + round * Chunk + first;
        NNCC_UNROLL_BY(1) for (int tap = 0; tap < Y::Taps; tap += Together) {
          const int step = (round * Pairs + pair) * Y::Taps + tap;
          multiply_rows(acc, weights, top + tap * Y::Dilation * RowPitch, step);
        }
      }
    }
  }

  // All but the epilogue. The accumulators are complete in the first slice.
  NNCC_INLINE void convolve(Acc& acc) const {
    // Weights depend on no earlier kernel, so they travel while that kernel still runs.
    launch_dependents();
    prefetch_weights();
    wait_for_previous_kernel();

    Weights weights;
    NNCC_UNROLL for (int tap = 0; tap < Together; ++tap) load_weights(weights[tap], tap);
    copy_pixels();
    copy_commit();
    const auto near = [&](int v) { return within<Tile::N / Width>(vector_at(v), Op::N / Width); };
    const auto bias = [&](int v) { return op.bias(image, near(v)); };
    start_from<Width>(acc, bias, slice == 0);
    copy_wait<0>();
    __syncthreads();

    store_pixels(0);
    multiply(acc, weights);
    SplitK::run(acc);
    const auto term = [&](int i, int v, int e, int k) {
      const int y = clamp_count(first_y + own_y(i), 0, op.height() - 1);
      const int x = clamp_count(first_x + own_x(), 0, op.width() - 1);
      return op.term(image, y, x, near(v) * Width + e, k)[0];
    };
    if (Op::Recomputes && slice == 0) recompute<Width>(acc, bias, true, op.terms(), term);
  }
};

template <int Threads, class Op>
NNCC_INLINE void conv(const Op& op, int number) {
  using Block = ConvBlock<Threads, Op>;
  using Tile = typename Op::Tile;
  using Acc = typename Block::Acc;
  using Warps = typename Op::Warps;
  using Statistic = ColumnStatistic<Op>;
  using Chain = Chained<Threads, Op, ImageRows<Tile::Height, Tile::Width>>;
  static_assert(Block::SharedBytes == Tile::SharedBytes,
                "the planned shared memory is the pixels, or the split-K partial sums");
  const ImageTile at =
      image_tile<Tile::Height, Tile::Width>(number, Block::Bands, op.height(), op.width());
  const Block block{op, at.image, at.y, at.x, at.band};
  Acc acc;
  Chain::prefetch_weights(op, number);
  block.convolve(acc);
  Chain chain(op, {at, op.height(), op.width()});

  const int image = at.image, x = at.x + block.own_x();
  const auto y = [&](int i) { return at.y + block.own_y(i); };
  const auto has_row = [&](int i) { return exists<Tile::Height>(y(i), op.height()); };
  NNCC_UNROLL for (int v = 0; v < Acc::Columns / Op::Width; ++v) {
    const int vector = block.vector_at(v);
    if (block.slice > 0 || x >= op.width() || !Block::has_vector(vector)) break;
    start_epilogue<Acc::Rows, 1, Acc::Rows / 2>([&](int i, int) {
      return has_row(i) ? op.residual(image, y(i), x, vector) : decltype(op.residual(0, 0, 0, 0)){};
    }).run([&, v](int i, int, const auto& residual) {
      if (!has_row(i)) return;
      const int row = block.own_y(i) * Tile::Width + block.own_x();
      const auto finish = [&] {
        return op.finish(image, y(i), x, vector, vector_of<Op::Width>(acc, i, v), residual);
      };
      Statistic::retain(acc, i, v, [&] { return chain.keep(row, vector, finish); });
    });
  }
  chain.finish();
  const auto has_pixel = [&](int i) { return has_row(i) && exists<Tile::Width>(x, op.width()); };
  Statistic::wait_for_memory();
  if (block.slice == 0) Statistic::publish(acc, Warps::m(), Warps::n() * Block::WarpN, has_pixel);
  Statistic::template of_image<Threads, Warps::M>(op, at, at.band * Tile::N, Op::N);
}

}  // namespace NNCC_NAMESPACE
