// SPDX-License-Identifier: MIT-0
// Maps and reductions. A group of threads takes one row: it shares the row's reductions, and then
// the outputs that depend on them. In a plain map, a group is one thread and a row is one vector.
// `Op` supplies:
//
//   Group, rows()              the ThreadGroup that takes a row, and the number of rows
//   op(place..., row, group)   all the work on one row; in a recurrence, `place` is chain and step
//
// Only a group that spans several warps uses shared memory: one partial result for each of them.
#pragma once

#include "../ptx/vector.cuh"

namespace NNCC_NAMESPACE {

// What ThreadGroup::all_reduce reduces with.
struct Add {
  template <class T> NNCC_INLINE T operator()(T a, T b) const { return T(a + b); }
};
struct Multiply {
  template <class T> NNCC_INLINE T operator()(T a, T b) const { return T(a * b); }
};
struct Minimum {
  template <class T> NNCC_INLINE T operator()(T a, T b) const { return minimum(a, b); }
};
struct Maximum {
  template <class T> NNCC_INLINE T operator()(T a, T b) const { return maximum(a, b); }
};

// `Size` threads that take one row. Where neighbours in memory belong to different rows, as the
// channels of a pixel do, the threads of `Interleaved` groups alternate, so that loads coalesce.
template <int Size_, int Interleaved = 1>
struct ThreadGroup {
  static constexpr int Size = Size_, Threads = Size * Interleaved, Warps = (Threads + 31) / 32;
  static_assert((Threads & (Threads - 1)) == 0, "a group halves evenly");
  static_assert(Interleaved <= 32, "each warp holds threads of all the interleaved groups");
  int rank;     // this thread's place in the group
  bool active;  // a group past the last row only keeps the shuffles and barriers whole

  NNCC_INLINE static int row_of(unsigned thread) {
    return thread / Threads * Interleaved + thread % Interleaved;
  }
  NNCC_INLINE static int rank_of(unsigned thread) { return thread % Threads / Interleaved; }
  NNCC_INLINE static int threads_for(int rows) { return ceil_div(rows, Interleaved) * Threads; }

  // Whether this thread stores a result that all of them hold.
  NNCC_INLINE bool leads() const { return active && rank == 0; }

  // Divides body(0) to body(count - 1) among the threads, neighbours to neighbours.
  template <class Body>
  NNCC_INLINE void for_each(int count, Body body) const {
    for (int first = 0; first < count; first += Size) {
      if (active && first + rank < count) body(first + rank);
    }
  }

  // Every thread gets the same totals, combined in a fixed order.
  template <class Combine, class T, int N>
  NNCC_INLINE void all_reduce(Combine each, Vector<T, N>& values) const {
    butterfly<InWarp>(each, values);
    if (Warps > 1) among_warps(each, values);
  }

  template <class Combine, class T>
  NNCC_INLINE void all_reduce(Combine each, T& value) const {
    Vector<T, 1> values = repeat<1>(value);
    all_reduce(each, values);
    value = values[0];
  }

 private:
  static constexpr int InWarp = Size / Warps;  // the threads in one warp

  // Among each `Width` threads. The plus widens what is too narrow to shuffle.
  template <int Width, class Combine, class T, int N>
  NNCC_INLINE static void butterfly(Combine each, Vector<T, N>& values) {
    NNCC_UNROLL for (int distance = Width / 2; distance > 0; distance /= 2) {
      NNCC_ELEMENTS(N) {
        const T other = T(__shfl_xor_sync(~0u, +values[e], distance * Interleaved));
        values[e] = each(values[e], other);
      }
    }
  }

  // Each warp publishes its result, and a few of its threads gather those of all the group's warps.
  template <class Combine, class T, int N>
  NNCC_INLINE void among_warps(Combine each, Vector<T, N>& values) const {
    constexpr int Gatherers = InWarp < Warps ? InWarp : Warps, Pitch = Interleaved * N;
    const int warp = threadIdx.x / 32, first = warp - warp % Warps + rank % Gatherers;
    T* const results = at_shared<T>(0) + threadIdx.x % Interleaved * N;
    if (rank % InWarp == 0) store(results + warp * Pitch, values);
    __syncthreads();
    values = load<N>(results + first * Pitch);
    NNCC_UNROLL for (int next = Gatherers; next < Warps; next += Gatherers) {
      const Vector<T, N> more = load<N>(results + (first + next) * Pitch);
      NNCC_ELEMENTS(N) values[e] = each(values[e], more[e]);
    }
    __syncthreads();  // the next reduction reuses the memory
    butterfly<Gatherers>(each, values);
  }
};

// One block's worth of the op's threads: those from `first` on, short of `end`. They begin in the
// block's `FirstWarp`, and wrap around.
template <int Threads, int FirstWarp = 0, class Op, class... Place>
NNCC_INLINE void run_rows(const Op& op, int first, int end, Place... place) {
  using Group = typename Op::Group;
  static_assert(Threads % Group::Threads == 0, "a block holds whole groups");
  static_assert(FirstWarp == 0 || Group::Warps == 1, "a group of warps stays in its place");
  const int own = FirstWarp ? (threadIdx.x + Threads - 32 * FirstWarp) % Threads : threadIdx.x;
  // An idle thread leaves only with all those that would wait for it.
  const int thread = first + own, row = Group::row_of(thread);
  if ((Group::Size == 1 ? thread : Group::Warps == 1 ? thread & ~31 : first) >= end) return;
  const bool active = Group::Size == 1 || (thread < end && row < op.rows());
  op(place..., active ? row : 0, Group{Group::rank_of(threadIdx.x), active});
}

// A launch of its own, or some blocks of one.
template <int Threads, class Op>
NNCC_INLINE void reduce(const Op& op, int block) {
  launch_dependents();
  wait_for_previous_kernel();
  run_rows<Threads>(op, block * Threads, Op::Group::threads_for(op.rows()));
}

// All the rows, by `Blocks` blocks: one step of a launch that has several.
template <int Threads, int Blocks, int FirstWarp = 0, class Op, class... Place>
NNCC_INLINE void all_rows(const Op& op, int block, Place... place) {
  // Whole warps and groups, divided evenly, so that a short step still uses every block.
  constexpr int Unit = 32 * Op::Group::Warps;
  const int threads = Op::Group::threads_for(op.rows());
  const int each = ceil_div(threads, Blocks * Unit) * Unit;
  const int end = minimum(threads, (block + 1) * each);
  for (int n = 0; n < each; n += Threads) {
    run_rows<Threads, FirstWarp>(op, block * each + n, end, place...);
  }
}

}  // namespace NNCC_NAMESPACE
