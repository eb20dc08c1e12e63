// SPDX-License-Identifier: MIT-0
// Reduces each column of a block's results over its rows, so that a pool or a normalisation need
// not read them again. An `Op` that wants this supplies:
//
//   Statistic              a Reduction: its kind, the block's N columns, and the slots
//   finish(...)            as in epilogue.cuh, but it returns a float term for each column
//   group_rows()           in a GEMM, the neighbouring rows that have one statistic
//   store_partial(group, part, column, partial)    for one block's part of an image, or of a
//                                                  group of rows
//
// The terms take the place of the accumulators. Each warp reduces its own rows into a slot of
// shared memory, and the block then merges the slots in a fixed order.
#pragma once

#include "accumulator.cuh"

namespace NNCC_NAMESPACE {

// Combines term(i) of all the rows of a warp's column for which has(i) holds.
template <int Rows, class Term, class Has, class Combine>
NNCC_INLINE float over_rows(float start, Term term, Has has, Combine combine) {
  float total = has(0) ? term(0) : start;
  NNCC_UNROLL for (int i = 1; i < Rows; ++i) total = has(i) ? combine(total, term(i)) : total;
  NNCC_UNROLL for (int distance = 4; distance < 32; distance *= 2) {
    total = combine(total, __shfl_xor_sync(~0u, total, distance));
  }
  return total;
}

template <int Rows, class Term, class Has>
NNCC_INLINE float sum_over_rows(Term term, Has has) {
  return over_rows<Rows>(0.f, term, has, [](float a, float b) { return a + b; });
}

struct Sums {
  using Partial = Vector<float, 1>;
  static constexpr bool Counts = false, Masks = false;
  template <int Rows, class Term, class Has>
  NNCC_INLINE static Partial of(Term term, Has has, float) {
    return {{sum_over_rows<Rows>(term, has)}};
  }
  NNCC_INLINE static Partial single(float term, bool has) { return {{has ? term : 0.f}}; }
  NNCC_INLINE static Partial merge(Partial a, Partial b) { return {{a[0] + b[0]}}; }
};

struct Maxima {
  using Partial = Vector<float, 1>;
  static constexpr bool Counts = false, Masks = false;
  template <int Rows, class Term, class Has>
  NNCC_INLINE static Partial of(Term term, Has has, float) {
    const auto larger_of = [](float a, float b) { return maximum(a, b); };
    return {{over_rows<Rows>(-infinity(), term, has, larger_of)}};
  }
  NNCC_INLINE static Partial single(float term, bool has) { return {{has ? term : -infinity()}}; }
  NNCC_INLINE static Partial merge(Partial a, Partial b) { return {{maximum(a[0], b[0])}}; }
};

// The sum, the sum of squared deviations from the rows' own mean, and the number of rows. Unlike a
// sum of squares, this keeps the digits of a small variance about a large mean.
struct Moments {
  using Partial = Vector<float, 4>;
  static constexpr bool Counts = true, Masks = false;
  NNCC_INLINE static float inverse(float count) { return approx_reciprocal(fmaxf(count, 1.f)); }

  template <int Rows, class Term, class Has>
  NNCC_INLINE static Partial of(Term term, Has has, float count) {
    const float sum = sum_over_rows<Rows>(term, has), mean = sum * inverse(count);
    const auto square = [&](int i) { return (term(i) - mean) * (term(i) - mean); };
    return {{sum, sum_over_rows<Rows>(square, has), count, 0.f}};
  }
  NNCC_INLINE static Partial single(float term, bool has) {
    return {{has ? term : 0.f, 0.f, has ? 1.f : 0.f, 0.f}};
  }
  NNCC_INLINE static Partial merge(Partial a, Partial b) {
    const float count = a[2] + b[2], gap = a[0] * inverse(a[2]) - b[0] * inverse(b[2]);
    return {{a[0] + b[0], a[1] + b[1] + gap * (a[2] * b[2] * inverse(count)) * gap, count, 0.f}};
  }
};

// For a cropped image. A vector outside begins with a signalling NaN, which no arithmetic gives.
struct MaskedMoments : Moments {
  static constexpr bool Masks = true;
};

// The slots lie in shared memory from the byte `Offset` on. In a GEMM, the rows that a warp reduces
// at once belong to at most so many `Groups`.
template <class Kind_, int N_, int Width_, int Offset_, int Slots_, int Groups_>
struct Reduction {
  using Kind = Kind_;
  static constexpr int N = N_, Width = Width_, Offset = Offset_, Slots = Slots_, Groups = Groups_;
};

template <class Op, class = void> struct StatisticOf { using Type = Nothing; };
template <class Op> struct StatisticOf<Op, decltype(void(Op::Statistic::N))> {
  using Type = typename Op::Statistic;
};

template <class Op, class Statistic = typename StatisticOf<Op>::Type>
struct ColumnStatistic {
  using Tile = typename Op::Tile;
  using Kind = typename Statistic::Kind;
  using Partial = typename Kind::Partial;
  static constexpr int N = Statistic::N, Width = Statistic::Width;
  static constexpr bool Exists = true;

  // Where the slots take the place of the kernel's operands, all its threads first call this.
  NNCC_INLINE static void wait_for_memory() {
    copy_wait<0>();
    __syncthreads();
  }

  // Runs the epilogue of a lane's v-th vector in its i-th row, and keeps the terms that it returns.
  template <class Acc, class Finish>
  NNCC_INLINE static void retain(Acc& acc, int i, int v, Finish finish) {
    const Vector<float, Width> terms = finish();
    NNCC_ELEMENTS(Width) acc(i, v * Width + e) = bitcast<typename Acc::T>(terms[e]);
  }

  // Reduces a warp's terms, which start at the tile's column `n`, into a slot. A lane's i-th row
  // counts if has(i). All the lanes must call it.
  template <class Acc, class Has>
  NNCC_INLINE static void publish(Acc& acc, int slot, int n, Has has) {
    publish_rows<Acc::Rows>(acc, [](int i) { return i; }, slot, n, has);
  }

  // Merges all the slots of a tile of pixels, whose first column is `first_n` of `columns`.
  template <int Threads, int Slots, class At>
  NNCC_INLINE static void of_image(const Op& op, At at, int first_n, int columns) {
    static_assert(Slots == Statistic::Slots, "the planned shared memory has all the slots");
    const int part = at.y / Tile::Height * ceil_div(op.width(), Tile::Width) + at.x / Tile::Width;
    __syncthreads();
    for (int n = threadIdx.x; n < N && exists<N>(first_n + n, columns); n += Threads) {
      op.store_partial(at.image, part, first_n + n, merged(0, Slots - 1, n));
    }
  }

  // The whole reduction for a tile of pixels that lies in shared memory. finish(y, x, vector) gives
  // the terms, and a thread adds up those of one slot.
  template <int Threads, class At, class Finish>
  NNCC_INLINE static void of_pixels(const Op& op, At tile, int columns, Finish finish) {
    constexpr unsigned Slots = Statistic::Slots, Vectors = N / Width;
    for (unsigned item = threadIdx.x; item < Slots * Vectors; item += Threads) {
      auto totals = repeat<Width>(Kind::single(0.f, false));
      NNCC_UNROLL_BY(2)
      for (unsigned n = item / Vectors; n < Tile::Height * Tile::Width; n += Slots) {
        const int y = n / Tile::Width, x = n % Tile::Width;
        const Vector<float, Width> terms = finish(y, x, item % Vectors);
        const bool has = exists<Tile::Height>(tile.y + y, op.height()) &&
                         exists<Tile::Width>(tile.x + x, op.width()) && !is_masked(terms[0]);
        NNCC_ELEMENTS(Width) totals[e] = Kind::merge(totals[e], Kind::single(terms[e], has));
      }
      store(at(0, item * Width), totals);
    }
    of_image<Threads, Slots>(op, tile, tile.band * N, columns);
  }

  // The whole reduction for a GEMM, whose split-K slices may each have some fragments.
  template <class SplitK>
  NNCC_INLINE static void of_rows(const Op& op, typename SplitK::Share& share, int matrix,
                                  int first_m, int first_n) {
    using Warps = typename Op::Warps;
    static_assert(Tile::Blocks == 1, "one block holds all the rows of its tile");
    constexpr int WarpM = Tile::M / Warps::M, Span = Warps::K == 1 ? WarpM : 16;
    constexpr int Spans = SplitK::Share::Rows * 8 / Span;
    wait_for_memory();
    NNCC_UNROLL for (int span = 0; span < Spans; ++span) {
      const auto origin = SplitK::origin(Warps::k(), 2 * span);
      const int m = Warps::m() * WarpM + origin.i * 8, n = Warps::n() * (N / Warps::N) + origin.j * 4;
      const auto row = [&](int i) { return (i / 2 * Spans + span) * 2 + i % 2; };
      if (origin.exists) publish_groups<Span>(op, share, row, first_m, m, n);
    }
    of_groups<Warps::Threads, Span>(op, matrix, first_m, first_n, op.N());
  }

  // A GEMM's tile may hold several groups of rows, or parts of them. A warp's `Span` of rows, from
  // the tile's row `m` on, has a slot for each group that it meets.
  template <int Span, class Acc, class Row>
  NNCC_INLINE static void publish_groups(const Op& op, Acc& acc, Row row, unsigned first_m,
                                         unsigned m, int n) {
    constexpr int Groups = Statistic::Groups;
    const unsigned size = op.group_rows();
    NNCC_UNROLL_BY(Groups <= 4 ? Groups : 1) for (int next = 0; next < Groups; ++next) {
      const unsigned group = (first_m + m) / size + next;
      const int start = next * size - (first_m + m) % size;
      if (start >= Span || group >= op.M() / size) break;
      publish_rows<Span / 8>(acc, row, m / Span + group - first_m / size, n,
                             [&](int i) { return own_row(i) - start < size; });
    }
  }

  // Merges the slots of each such group.
  template <int Threads, int Span>
  NNCC_INLINE static void of_groups(const Op& op, int matrix, unsigned first_m, int first_n,
                                    int columns) {
    const unsigned size = op.group_rows(), first_group = first_m / size;
    const unsigned end = minimum<unsigned>(first_m + Tile::M, op.M());
    const unsigned count = ((end - 1) / size - first_group + 1) * N;
    __syncthreads();
    for (unsigned item = threadIdx.x; item < count; item += Threads) {
      const unsigned own = item / N, n = item % N, group = first_group + own;
      const unsigned top = maximum(group * size, first_m) - first_m;
      const unsigned bottom = minimum((group + 1) * size, end) - 1 - first_m;
      if (!exists<N>(first_n + n, columns)) continue;
      const int part = first_m / Tile::M - group * size / Tile::M;
      op.store_partial(matrix * (op.M() / size) + group, part, first_n + n,
                       merged(top / Span + own, bottom / Span + own, n));
    }
  }

 private:
  template <class T>
  NNCC_INLINE static bool is_masked(T first) { return Kind::Masks && bitcast<int>(first) == 0x7f800001; }

  NNCC_INLINE static Partial* at(int slot, int n) {
    return at_shared<Partial>(Statistic::Offset) + slot * N + n;
  }

  template <int Rows, class Acc, class Row, class Has>
  NNCC_INLINE static void publish_rows(Acc& acc, Row row, int slot, int n, Has has) {
    float count = 0.f;
    NNCC_UNROLL for (int v = 0; v < Acc::Columns / Width; ++v) {
      const auto counts = [&](int i) {
        return has(i) && !is_masked(acc(row(i), v * Width));
      };
      const auto one = [](int) { return 1.f; };
      if (Kind::Counts && (v == 0 || Kind::Masks)) count = sum_over_rows<Rows>(one, counts);
      const int own = lane_id() / 4;  // eight lanes hold each result, and each stores another
      Partial kept = {};
      NNCC_ELEMENTS(Width) {
        const auto term = [&](int i) { return bitcast<float>(acc(row(i), v * Width + e)); };
        const Partial partial = Kind::template of<Rows>(term, counts, count);
        if (e == 0 || e == own) kept = partial;
      }
      static_assert(Width <= 8, "a column has a lane of its own");
      if (own < Width) store(at(slot, n + own_vector(v) * Width + own)->elements, kept);
    }
  }

  NNCC_INLINE static Partial merged(int first, int last, int n) {
    const auto in = [&](int slot) { return load<sizeof(Partial) / 4>(at(slot, n)->elements); };
    Partial total = in(first);
    for (int slot = first + 1; slot <= last; ++slot) total = Kind::merge(total, in(slot));
    return total;
  }
};

template <class Op>
struct ColumnStatistic<Op, Nothing> {
  static constexpr bool Exists = false;
  template <class Acc, class Finish>
  NNCC_INLINE static void retain(Acc&, int, int, Finish finish) { finish(); }
  NNCC_INLINE static void wait_for_memory() {}
  template <class... Any> NNCC_INLINE static void publish(const Any&...) {}
  template <int Span, class... Any> NNCC_INLINE static void publish_groups(const Any&...) {}
  template <int Threads, int Slots, class At>
  NNCC_INLINE static void of_image(const Op&, At, int, int) {}
  template <int Threads, int Span> NNCC_INLINE static void of_groups(const Op&, int, int, int, int) {}
  template <int Threads, class... Any> NNCC_INLINE static void of_pixels(const Any&...) {}
  template <class SplitK, class... Any> NNCC_INLINE static void of_rows(const Any&...) {}
};

}  // namespace NNCC_NAMESPACE
