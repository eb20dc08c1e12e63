// SPDX-License-Identifier: MIT-0
// softmax(Q K^T) V with an online softmax, so that the scores never leave their registers. A warp
// takes 16 or 32 queries and walks the keys, rescaling its sums whenever the peak rises. With 32,
// each fragment of keys and values that it loads serves twice. `Op` supplies:
//
//   Mma, Warps, Tile       an atom; a WarpGrid, whose split-K slices each take their own keys; a
//                          block's Queries, the Keys of one step, the pipeline's Stages, and the
//                          Blocks that split a head's keys
//   KeySize, ValueSize     the elements of a query or a key, and of a value, padded with zeros
//   ScoreWidth, Width      the keys in one vector of scores, and the columns in one of the epilogue
//   rows(), keys(), columns()        a head's queries and keys, and a value's real elements
//   query(head, row, k), key(head, key, k), value(head, key, k)      the k-th 16 bytes
//   score(head, row, vector, acc)    scales and masks ScoreWidth products
//   finish(head, row, vector, acc)   computes and stores Width columns
//   keep(head, row, state)           with several Blocks; with one, what attention_exact.cuh needs
//
// Several blocks take a head's steps in turn, so that a KV cache of any length is divided evenly.
// Each is then a head of its own to `finish`, which gets sums that are not normalised, and to
// `keep`, which gets their peak and their total weight. attention_join.cuh goes on from there.
#pragma once

#include "../tile/mma.cuh"
#include "../tile/pipeline.cuh"
#include "../tile/split_k.cuh"
#include "../tile/window.cuh"
#include "attention_exact.cuh"

namespace NNCC_NAMESPACE {

// The softmax of the keys so far. Each row is spread over four lanes.
template <class Acc>
struct OnlineSoftmax {
  static constexpr int Rows = Acc::Rows, States = Rows / 2;
  Acc acc = {};                                           // the sums of weights times values
  Vector<float, Rows> peaks = repeat<Rows>(-infinity());  // weights are relative to these scores
  float totals[Rows] = {};                                // of this lane's weights

  // Makes the past of a row relative to a new peak.
  NNCC_INLINE void raise(int i, float peak) {
    const float scale = softmax_weight(peaks[i], peak);
    peaks[i] = peak;
    totals[i] *= scale;
    NNCC_UNROLL for (int j = 0; j < Acc::Columns; ++j) acc(i, j) *= scale;
  }

  // Turns a row's scores into weights.
  template <class Scores>
  NNCC_INLINE void weigh(Scores& scores, int i) {
    float peak = peaks[i];
    NNCC_UNROLL for (int j = 0; j < Scores::Columns; ++j) peak = fmaxf(peak, scores(i, j));
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
    raise(i, peak);
    NNCC_UNROLL for (int j = 0; j < Scores::Columns; ++j) {
      totals[i] += scores(i, j) = softmax_weight(scores(i, j), peak);
    }
  }

  // The first split-K slice takes in the others. The peaks and totals of two rows are a fragment.
  template <class Shared, class Warps>
  NNCC_INLINE void reduce() {
    Shared::publish([&](int n) -> Vector<float, 4> {
      if (n >= States) return acc.fragments[n - States];
      return {{peaks[2 * n], peaks[2 * n + 1], totals[2 * n], totals[2 * n + 1]}};
    });
    NNCC_UNROLL for (int slice = 1; slice < Warps::K && Warps::k() == 0; ++slice) {
      float scales[Rows];
      NNCC_UNROLL for (int i = 0; i < Rows; ++i) {
        const auto theirs = Shared::read(slice, i / 2);
        raise(i, fmaxf(peaks[i], theirs[i % 2]));
        scales[i] = softmax_weight(theirs[i % 2], peaks[i]);
        totals[i] += theirs[2 + i % 2] * scales[i];
      }
      NNCC_UNROLL for (int n = 0; n < Acc::Fragments; ++n) {
        const auto sums = Shared::read(slice, States + n);
        NNCC_ELEMENTS(4) acc.fragments[n][e] += sums[e] * scales[n / (Acc::Columns / 2) * 2 + e / 2];
      }
    }
  }
};

// `number` counts the blocks: those that split the keys, then down a head's queries, then by head.
template <int Threads, class Op>
NNCC_INLINE void attention(const Op& op, int number) {
  using Mma = typename Op::Mma;
  using Tile = typename Op::Tile;
  using Warps = typename Op::Warps;
  constexpr int Keys = Tile::Keys, WarpKeys = Keys / Warps::K, Blocks = Tile::Blocks, InFlight = 8;
  constexpr int KeySize = Op::KeySize, ScoreWidth = Op::ScoreWidth, Width = Op::Width;
  constexpr int WarpRows = Tile::Queries / Warps::M;
  using Acc = Accumulator<Mma, WarpRows, Op::ValueSize>;
  using SplitK = Partials<float, Acc::Fragments + OnlineSoftmax<Acc>::States, Warps, 1>;
  using Queries = SharedTile<typename Mma::A, Tile::Queries, KeySize>;
  using Values = SharedTile<typename Mma::B, Keys, Op::ValueSize>;
  using Stages = Pipeline<Tile::Stages, SharedTile<typename Mma::B, Keys, KeySize>, Values,
                          (Tile::Stages > 1), Queries::Bytes>;
  static_assert(larger(Stages::End, SplitK::Bytes) == Tile::SharedBytes,
                "the planned shared memory is the queries and stages, or the split-K partial sums");
  static_assert(Threads == Warps::Threads && Warps::N == 1, "a warp has whole rows");
  static_assert((WarpKeys | KeySize | Op::ValueSize) % 16 == 0, "heads are padded to operands");
  static_assert(ScoreWidth <= 2 && Width <= 2, "a lane holds only two neighbours");

  GridIndex index{unsigned(number)};
  const int block = index.next(Blocks), first_row = index.next_tile(op.rows(), Tile::Queries);
  const int head = index.rest, steps = ceil_div(ceil_div(op.keys(), Keys) - block, Blocks);
  const int warp_row = Warps::m() * WarpRows, warp_key = Warps::k() * WarpKeys;
  // The last query or key stands in for those past it, so that loads need no guard.
  const auto near_row = [&](int row) { return within<Tile::Queries>(first_row + row, op.rows()); };
  const auto first_key = [&](int step) { return (step * Blocks + block) * Keys; };
  const auto load = [&](int step) {
    const auto at = [&](int line) { return within<Keys>(first_key(step) + line, op.keys()); };
    const auto key = [&](int line, int k) { return op.key(head, at(line), k); };
    const auto value = [&](int line, int k) { return op.value(head, at(line), k); };
    copy<Threads, InFlight>(Stages::a(step), key), copy<Threads, InFlight>(Stages::b(step), value);
  };

  launch_dependents();
  wait_for_previous_kernel();
  const Queries queries{at_shared<typename Mma::A>(0)};
  const auto query = [&](int row, int k) { return op.query(head, near_row(row), k); };
  Stages::start(steps, [&](int step) { copy<Threads, InFlight>(queries, query), load(step); });

  OnlineSoftmax<Acc> softmax;
  Acc& acc = softmax.acc;
  Stages::run(steps, load, [&](int step) {
    Accumulator<Mma, WarpRows, WarpKeys> scores = {};
    NNCC_UNROLL_BY(Mma::IsShort ? KeySize / Mma::K : 1) for (int k = 0; k < KeySize; k += Mma::K) {
      mma(scores, queries.from(warp_row, k), Stages::a(step).from(warp_key, k));
    }
    const auto key = [&](int j) -> int { return first_key(step) + warp_key + own_column(j); };
    NNCC_UNROLL for (int n = 0; n < Acc::Rows * WarpKeys / 4 / ScoreWidth; ++n) {
      const int i = n % Acc::Rows, v = n / Acc::Rows, row = near_row(warp_row + own_row(i));
      const int vector = unsigned(within<Keys>(key(v * ScoreWidth), op.keys())) / ScoreWidth;
      const auto masked = op.score(head, row, vector, vector_of<ScoreWidth>(scores, i, v));
      NNCC_ELEMENTS(ScoreWidth) scores(i, v * ScoreWidth + e) = masked[e];
    }
    if (!exists<Keys>(first_key(step) + Keys - 1, op.keys())) {  // only the last step is not full
      NNCC_UNROLL for (int j = 0; j < WarpKeys / 4; ++j) {
        NNCC_ELEMENTS(Acc::Rows) scores(e, j) = key(j) < op.keys() ? scores(e, j) : -infinity();
      }
    }
    NNCC_UNROLL for (int i = 0; i < Acc::Rows; ++i) softmax.weigh(scores, i);
    mma(acc, scores, transposed(Stages::b(step).from(warp_key, 0)));
  });
  if (Warps::K > 1) softmax.template reduce<SplitK, Warps>();
  if (Warps::k() > 0) return;

  NNCC_UNROLL for (int i = 0; i < Acc::Rows; ++i) {
    softmax.totals[i] += __shfl_xor_sync(~0u, softmax.totals[i], 1);
    softmax.totals[i] += __shfl_xor_sync(~0u, softmax.totals[i], 2);
    // Rounded, so that each has the same bits in all of its uses.
    const float scale = inverse_of_total(op, softmax.totals[i]);
    NNCC_ELEMENTS(Acc::Columns * (Blocks == 1)) acc(i, e) = __fmul_rn(acc(i, e), scale);
  }
  const auto exact = [&](int i, int j, float) {
    const int column = minimum<int>(own_column(j), op.columns() - 1);
    return attend_exactly(op, head, near_row(warp_row + own_row(i)), column);
  };
  if (Blocks == 1) recompute<1>(acc, exact);

  NNCC_UNROLL for (int i = 0; i < Acc::Rows; ++i) {
    const int row = first_row + warp_row + own_row(i), own = head * Blocks + block;
    if (!exists<Tile::Queries>(row, op.rows())) break;
    if (own_column(0) == 0) op.keep(own, row, {{softmax.peaks[i], softmax.totals[i]}});
    NNCC_UNROLL for (int v = 0; v < Acc::Columns / Width; ++v) {
      const int column = own_column(v * Width);
      if (column < op.columns()) op.finish(own, row, column / Width, vector_of<Width>(acc, i, v));
    }
  }
}

}  // namespace NNCC_NAMESPACE
