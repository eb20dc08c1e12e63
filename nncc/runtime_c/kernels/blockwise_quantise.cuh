// SPDX-License-Identifier: MIT-0
// Rounds rows of floats to the bytes that blockwise.cuh multiplies. Each block of a row has a scale
// that takes its largest magnitude to 127. `Op` supplies:
//
//   Group, rows()                    the ThreadGroup that takes a row, and the number of rows
//   Vectors, Block                   the vectors of 8 in a row, and the elements that share a scale
//   statistics(row, group)           what a normalisation needs of the whole row, or Nothing
//   values(row, vector, statistics)
//   store_levels(row, vector, levels), store_scale(row, block, scale)
#pragma once

#include "reduce.cuh"

namespace NNCC_NAMESPACE {

// Of the `Lanes` neighbours that hold a block. Compared as integers, a NaN is the largest.
template <int Lanes>
NNCC_INLINE float largest_magnitude(const Vector<float, 8>& values) {
  unsigned peak = 0;
  NNCC_ELEMENTS(8) peak = maximum(peak, __float_as_uint(values[e]) << 1);
  ThreadGroup<Lanes>{0, true}.all_reduce(Maximum{}, peak);
  return __uint_as_float(peak >> 1);
}

template <int Threads, class Op>
NNCC_INLINE void blockwise_quantise(const Op& op, int block) {
  using Group = typename Op::Group;
  constexpr int Lanes = Op::Block / 8, Turns = ceil_div(Op::Vectors, Group::Size);
  constexpr int Batch = ceil_div(Turns, ceil_div(Turns, 4));  // the vectors on their way at once
  constexpr float LeastNormal = 1.17549435e-38f;
  static_assert(Group::Size % Lanes == 0 && Op::Vectors % Lanes == 0, "a group takes whole blocks");
  launch_dependents();
  wait_for_previous_kernel();
  const int own = Group::row_of(block * Threads + threadIdx.x), row = own < op.rows() ? own : 0;
  const Group group{Group::rank_of(threadIdx.x), own < op.rows()};
  const auto statistics = op.statistics(row, group);

  NNCC_UNROLL_BY(1) for (int first = 0; first < Op::Vectors; first += Batch * Group::Size) {
    const auto at = [&](int turn) { return first + turn * Group::Size + group.rank; };
    Vector<float, 8> held[Batch];
    NNCC_UNROLL for (int turn = 0; turn < Batch; ++turn) {
      held[turn] = op.values(row, within<Batch * Group::Size>(at(turn), Op::Vectors), statistics);
    }
    NNCC_UNROLL for (int turn = 0; turn < Batch; ++turn) {
      const float step = largest_magnitude<Lanes>(held[turn]) * (1.f / 127);
      const float scale = __uint_as_float(__float_as_uint(step) & ~3u);  // as blockwise.cuh wants
      const float inverse = approx_reciprocal(fmaxf(scale, LeastNormal));
      NNCC_ELEMENTS(8) held[turn][e] *= inverse;
      if (!group.active || !exists<Batch * Group::Size>(at(turn), Op::Vectors)) continue;
      op.store_levels(row, at(turn), to_bytes<signed char>(held[turn]));
      if (group.rank % Lanes) continue;
      op.store_scale(row, unsigned(at(turn)) / Lanes, repeat<1>(scale));
    }
  }
}

}  // namespace NNCC_NAMESPACE
