// SPDX-License-Identifier: MIT-0
// Computes a GEMM's A on its way to shared memory, when that is a normalisation of whole rows, or
// when later launches need it too. `Op` says whether it `HasPrologue`, and then supplies:
//
//   statistics(matrix, row, group)         what a normalisation needs of the row, or Nothing
//   load_a(matrix, row, k, statistics)     the row's k-th vector, or zeros past K
//   keep(matrix, row, k, a)                stores that vector for the later launches, if any
#pragma once

#include "../kernels/reduce.cuh"
#include "copy.cuh"

namespace NNCC_NAMESPACE {

// The threads that share a row also find its statistics, and hold them for all the steps.
template <class Op>
struct Prologue {
  static constexpr int M = Op::Tile::M, Elements = 16 / sizeof(typename Op::Mma::A);
  static constexpr int Vectors = Op::Tile::K / Elements;
  using By = Partition<Op::Warps::Threads, Vectors, Vectors>;
  using Lines = Strided<M, By::AtOnce, Unrolled>;
  using Group = ThreadGroup<Vectors>;
  static_assert(Group::Warps == 1, "a row's threads meet without shared memory");

  const Op& op;
  const int matrix, first;
  const Lines lines{By::line()};
  decltype(op.statistics(0, 0, Group{})) statistics[Lines::Turns];

  NNCC_INLINE int row(int turn) const { return within<M>(first + lines.nearest(turn), op.M()); }

  NNCC_INLINE Prologue(const Op& op, int matrix, int first) : op(op), matrix(matrix), first(first) {
    NNCC_UNROLL for (int turn = 0; turn < Lines::Turns; ++turn) {
      statistics[turn] = op.statistics(matrix, row(turn), Group{By::piece(), true});
    }
  }

  // All the loads come before the first store, which might overwrite them for all nvcc knows.
  template <class Shared>
  NNCC_INLINE void copy(Shared tile, int step, bool keeps) const {
    const int k = step * Vectors + By::piece();
    Vector<typename Op::Mma::A, Elements> held[Lines::Turns];
    NNCC_ELEMENTS(Lines::Turns) held[e] = op.load_a(matrix, row(e), k, statistics[e]);
    NNCC_ELEMENTS(Lines::Turns) {
      if (lines.has(e)) store(tile(lines.at(e), By::piece() * Elements), held[e]);
    }
    NNCC_ELEMENTS(Lines::Turns) {
      const bool is_own = lines.has(e) && exists<M>(first + lines.at(e), op.M());
      if (keeps && is_own) op.keep(matrix, row(e), k, held[e]);
    }
  }
};

}  // namespace NNCC_NAMESPACE
