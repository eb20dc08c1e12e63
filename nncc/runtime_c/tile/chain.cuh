// SPDX-License-Identifier: MIT-0
// Back-to-back GEMMs. A block that has all the channels of its rows keeps its results in shared
// memory, as the A of the 1x1 or dense layer that follows. That layer may read a Concat, whose
// other channels are then copied from memory, or computed by a 1x1 layer `Beside` the kernel's own.
// An `Op` that wants this has a finish() that returns its vector, and supplies:
//
//   Chain                      a ChainTile
//   Next, Beside               each a ChainedLayer with its Mma, though Beside may be Nothing
//   weights(layer, strip, step, k)       the Source of a lane's share of 16 columns, as in conv.cuh
//   bias, residual, finish     as in epilogue.cuh, after a layer. Beside's finish() returns its vector
//   input(Beside, place, k)    the k-th vector of a row of its A
//   before(place, k), after(place, k)    the same for Next, on either side of what the block computes
//   store_result(place, vector, result)  stores what finish() returned, if others read it too
//   NextStatistic              Nothing, or a Reduction of Next's results, as in statistics.cuh
#pragma once

#include "copy.cuh"
#include "epilogue.cuh"
#include "mma.cuh"
#include "statistics.cuh"
#include "window.cuh"

namespace NNCC_NAMESPACE {

// The A of the next layer has `M` rows, from the byte `Offset` on. In vectors of 16 bytes, a row
// has `Before` and `After` from memory. The kernel's own results start at the element `Own`.
template <int M_, int Offset_, int Before_, int After_, int Own_, int SharedBytes_>
struct ChainTile {
  static constexpr int M = M_, Offset = Offset_, Before = Before_, After = After_, Own = Own_;
  static constexpr int SharedBytes = SharedBytes_;
};

// A warp takes WarpM x WarpN outputs at a time, and loads weights so many steps `Ahead`. The
// results of a layer beside the kernel's own start at the element `First` of the next layer's A.
template <int K_, int N_, int WarpM_, int WarpN_, int Ahead_, int Width_, int First_>
struct ChainedLayer {
  static constexpr int K = K_, N = N_, WarpM = WarpM_, WarpN = WarpN_, Ahead = Ahead_;
  static constexpr int Width = Width_, First = First_;
};

// Where a block's rows lie in the output. at() calls a function with the nearest place that exists.
template <int M>
struct MatrixRows {
  int matrix, first, count;
  NNCC_INLINE bool has(int row) const { return exists<M>(first + row, count); }
  template <class Function>
  NNCC_INLINE auto at(int row, Function function) const {
    return function(matrix, within<M>(first + row, count));
  }
  template <class Statistic, class Op, class Acc>
  NNCC_INLINE void publish(const Op& op, Acc& acc, int top, int n) const {
    Statistic::template publish_groups<8 * Acc::Rows>(op, acc, [](int i) { return i; }, first, top, n);
  }
  template <class Statistic, int Threads, int Span, class Op>
  NNCC_INLINE void merge(const Op& op, int columns) const {
    Statistic::template of_groups<Threads, Span>(op, matrix, first, 0, columns);
  }
};

template <int Height, int Width>
struct ImageRows {
  ImageTile tile;
  int height, width;
  NNCC_INLINE bool has(unsigned row) const {
    return exists<16>(row, Height * Width) && exists<Height>(tile.y + row / Width, height) &&
           exists<Width>(tile.x + row % Width, width);
  }
  template <class Function>
  NNCC_INLINE auto at(int row, Function function) const {
    const unsigned n = within<16>(row, Height * Width);
    return function(tile.image, within<Height>(tile.y + n / Width, height),
                    within<Width>(tile.x + n % Width, width));
  }
  template <class Statistic, class Op, class Acc>
  NNCC_INLINE void publish(const Op&, Acc& acc, int top, int n) const {
    Statistic::publish(acc, top / (8 * Acc::Rows), n, [&](int i) { return has(top + own_row(i)); });
  }
  template <class Statistic, int Threads, int Span, class Op>
  NNCC_INLINE void merge(const Op& op, int columns) const {
    Statistic::template of_image<Threads, Height * Width / Span>(op, tile, 0, columns);
  }
};

// One layer's product. The warps take its shares in turn, and B goes straight to their registers.
template <int Threads, class Op, class Layer, class Reduced = Nothing>
struct ChainedProduct {
  using Statistic = ColumnStatistic<Op, Reduced>;
  using Mma = typename Layer::Mma;
  using A = SharedTile<typename Mma::A, Op::Chain::M, Layer::K>;
  static constexpr int WarpM = Layer::WarpM, WarpN = Layer::WarpN, Width = Layer::Width;
  static constexpr int Ahead = Layer::Ahead, Steps = Layer::K / Mma::K, Warps = Threads / 32;
  static constexpr int Strips = ceil_div(Layer::N, WarpN), Shares = A::Lines / WarpM * Strips;
  static constexpr int Vectors = WarpN / 4 / Width, Bytes = A::Bytes;
  static constexpr bool KeepsWeights = Ahead == Steps && Warps % Strips == 0;
  static_assert(A::Lines % WarpM == 0 && WarpN % 16 == 0 && Layer::K % Mma::K == 0,
                "the warps take whole operands");

  const Op& op;
  Words weights[Ahead][WarpN / 16];
  decltype(op.bias(Layer{}, 0)) biases[Vectors];

  NNCC_INLINE static int vector_at(unsigned share, int v) {
    return share % Strips * (WarpN / Width) + own_vector(v);
  }
  NNCC_INLINE static int near(int vector) { return within<WarpN / Width>(vector, Layer::N / Width); }

  NNCC_INLINE static void prefetch_weights(const Op& op) {
    constexpr unsigned PerStep = WarpN / 4;  // cache lines
    for (unsigned n = threadIdx.x; n < Strips * Steps * PerStep; n += Threads) {
      prefetch(op.weights(Layer{}, n / PerStep / Steps, n / PerStep % Steps, n % PerStep * 8));
    }
  }

  NNCC_INLINE void load_weights(Words (&to)[WarpN / 16], unsigned share, int step) const {
    const void* const own = op.weights(Layer{}, share % Strips, 0, lane_id()).address;
    NNCC_ELEMENTS(WarpN / 16) {
      to[e] = bitcast<Words>(__ldg(static_cast<const uint4*>(own) + step * 2 * WarpN + e * 32));
    }
  }

  NNCC_INLINE void start(unsigned share = within<Warps>(threadIdx.x / 32, Shares)) {
    NNCC_UNROLL for (int step = 0; step < Ahead; ++step) load_weights(weights[step], share, step);
    NNCC_ELEMENTS(Vectors) biases[e] = op.bias(Layer{}, near(vector_at(share, e)));
  }

  // Hands finish(row, vector, result) a function that runs the epilogue, wherever there is an output.
  template <class Rows, class Finish>
  NNCC_INLINE void run(A a, const Rows& rows, Finish finish) {
    NNCC_UNROLL_BY(1) for (unsigned share = threadIdx.x / 32; share < Shares; share += Warps) {
      const int top = share / Strips * WarpM;
      const auto residual = [&](int i, int v) {
        const int vector = near(vector_at(share, v));
        return rows.at(top + own_row(i), [&](auto... at) { return op.residual(Layer{}, at..., vector); });
      };
      constexpr int Batch = larger(32 / Vectors / ceil_div(sizeof(residual(0, 0)), 4), 1);
      auto epilogue = start_epilogue<WarpM / 8, Vectors, Batch>(residual);
      Accumulator<Mma, WarpM, WarpN> acc;
      start_from<Width>(acc, [&](int v) { return biases[v]; });
      NNCC_UNROLL_BY(1) for (int first = 0; first < Steps; first += Ahead) {
        NNCC_UNROLL for (int n = 0; n < Ahead; ++n) {
          if (!exists<Ahead>(first + n, Steps)) break;
          const A step = a.from(top, (first + n) * Mma::K);
          mma_operands(acc, [&](int m) { return load_operand<Mma>(rows_of_a(m), step); },
                       [&, n](int n16) { return weights[n][n16]; });
          if (first + n + Ahead < Steps) load_weights(weights[n], share, first + n + Ahead);
        }
      }
      if (Shares > Warps && !KeepsWeights && share + Warps < Shares) start(share + Warps);
      epilogue.run([&](int i, int v, const auto& held) {
        const int row = top + own_row(i), vector = vector_at(share, v);
        if (!rows.has(row) || !exists<WarpN / Width>(vector, Layer::N / Width)) return;
        const auto result = [&] {
          return rows.at(row, [&](auto... at) {
            return op.finish(Layer{}, at..., vector, vector_of<Width>(acc, i, v), held);
          });
        };
        Statistic::retain(acc, i, v, [&] { return finish(row, vector, result); });
      });
      rows.template publish<Statistic>(op, acc, top, share % Strips * WarpN);
      if (Shares <= Warps) break;
    }
    rows.template merge<Statistic, Threads, WarpM>(op, Layer::N);
  }
};

// Starts to copy so many vectors of each row that exists. The other rows reach no output.
template <int Threads, int Vectors>
struct RowCopy {
  template <class Shared, class Rows, class From>
  NNCC_INLINE static void start(Shared tile, const Rows& rows, From from) {
    copy<Partition<Threads, smaller(Vectors, 32), Vectors>, Shared::Lines, Vectors, /*InFlight=*/6>(
        [&](int row, int k) { return tile(row, k * (16 / sizeof(typename Shared::T))); },
        [&](int row, int k) { return rows.at(row, [&](auto... at) { return from(at..., k); }); },
        [&](int row) { return rows.has(row); });
  }
};
template <int Threads>
struct RowCopy<Threads, 0> {
  template <class... Any> NNCC_INLINE static void start(const Any&...) {}
};

// The layer beside the kernel's own. Its A lies in shared memory from the byte `Offset` on.
template <int Threads, class Op, int Offset, class Layer = typename Op::Beside>
struct LayerBeside : ChainedProduct<Threads, Op, Layer> {
  using Product = ChainedProduct<Threads, Op, Layer>;
  using A = typename Product::A;
  NNCC_INLINE static A a() { return {at_shared<typename A::T>(Offset)}; }

  template <class Rows>
  NNCC_INLINE LayerBeside(const Op& op, const Rows& rows) : Product{op, {}, {}} {
    RowCopy<Threads, A::Vectors>::start(a(), rows, [&](auto... at) { return op.input(Layer{}, at...); });
    this->start();
  }

  // Stores its results at to(row, column), and calls meanwhile() before the block waits for them.
  template <class Rows, class To, class Meanwhile>
  NNCC_INLINE void finish(const Rows& rows, To to, Meanwhile meanwhile) {
    this->run(a(), rows, [&](int row, int vector, auto result) {
      store(to(row, Layer::First + vector * Layer::Width), result());
    });
    meanwhile();
    __syncthreads();
  }
};
template <int Threads, class Op, int Offset>
struct LayerBeside<Threads, Op, Offset, Nothing> {
  static constexpr int Bytes = 0;
  template <class Rows> NNCC_INLINE LayerBeside(const Op&, const Rows&) {}
  NNCC_INLINE static void prefetch_weights(const Op&) {}
  template <class... Any> NNCC_INLINE void finish(const Any&...) {}
};

// A kernel makes one when its main loop is over, passes each result through keep(), and then calls
// finish(). This is for an `Op` with no Chain.
template <int Threads, class Op, class Rows, class = void>
struct Chained {
  NNCC_INLINE static void prefetch_weights(const Op&, int) {}
  NNCC_INLINE Chained(const Op&, Rows) {}
  template <class Finish>
  NNCC_INLINE auto keep(int, int, Finish finish) const { return finish(); }
  NNCC_INLINE void finish() {}
};

template <int Threads, class Op, class Rows>
struct Chained<Threads, Op, Rows, decltype(void(Op::Chain::M))> {
  using Tile = typename Op::Chain;
  using Next = ChainedProduct<Threads, Op, typename Op::Next, typename Op::NextStatistic>;
  using A = typename Next::A;
  using Beside = LayerBeside<Threads, Op, Tile::Offset + A::Bytes>;
  static_assert(Tile::Offset + A::Bytes + Beside::Bytes == Tile::SharedBytes,
                "the planned shared memory is the A of each chained layer");
  NNCC_INLINE static A a() { return {at_shared<typename A::T>(Tile::Offset)}; }

  const Op& op;
  const Rows rows;
  Next next;
  Beside beside;

  // The first block brings the weights to L2, for all blocks.
  NNCC_INLINE static void prefetch_weights(const Op& op, int block) {
    if (block == 0) Beside::prefetch_weights(op), Next::prefetch_weights(op);
  }

  NNCC_INLINE static Rows when_free(Rows rows) {
    if (Tile::Offset < Op::Tile::SharedBytes) __syncthreads();  // A overwrites the kernel's operands
    return rows;
  }

  // What comes from memory travels during the kernel's own epilogue.
  NNCC_INLINE Chained(const Op& op_, Rows rows_)
      : op(op_), rows(when_free(rows_)), next{op, {}, {}}, beside(op, rows) {
    constexpr int Last = Op::Next::K - Tile::After * (16 / sizeof(typename A::T));
    RowCopy<Threads, Tile::Before>::start(a(), rows, [&](auto... at) { return op.before(at...); });
    RowCopy<Threads, Tile::After>::start(a().from(0, Last), rows,
                                         [&](auto... at) { return op.after(at...); });
    copy_commit();
    if (Beside::Bytes == 0) next.start();
  }

  template <class Finish>
  NNCC_INLINE void keep(int row, int vector, Finish finish) const {
    const auto result = finish();
    store(a()(row, Tile::Own + vector * Op::Width), result);
    rows.at(row, [&](auto... at) { op.store_result(at..., vector, result); });
  }

  NNCC_INLINE void finish() {
    copy_wait<0>();
    __syncthreads();
    beside.finish(rows, a(), [&] { next.start(); });
    next.run(a(), rows, [](int, int, auto result) { return result(); });
  }
};

}  // namespace NNCC_NAMESPACE
