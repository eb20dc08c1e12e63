// SPDX-License-Identifier: MIT-0
// The mma loop: accumulators += A times B, across a warp, for 32 bytes of K.
//
// An operand in shared memory is given as a view: view(line, k) points to the k-th element of a row
// of A or of a column of B. A SharedTile is one, and so is any function, such as one that shifts a
// convolution's input by a tap. In a transposed view, the lines are the K, and not the M or N.
#pragma once

#include "accumulator.cuh"

namespace NNCC_NAMESPACE {

template <class View> struct Transposed { View view; };
template <class View> NNCC_INLINE Transposed<View> transposed(View view) { return {view}; }

// An operand is four matrices of 8 lines by 16 bytes, from the line `first` on. A takes them along
// M first, and B along K. If only eight columns of B exist, it has those twice.
template <bool IsA>
struct Matrices {
  int first, eights;
  NNCC_INLINE unsigned line(unsigned n) const { return first + (IsA ? n : n / 2) % eights * 8; }
  NNCC_INLINE unsigned half_k(unsigned n) const { return IsA ? n / 2 : n % 2; }
};
NNCC_INLINE Matrices<true> rows_of_a(int m16) { return {16 * m16, 2}; }
NNCC_INLINE Matrices<false> columns_of_b(int n16, int eights = 2) { return {16 * n16, eights}; }

// Each eight lanes point to the lines of one matrix.
template <bool Transposes = false>
NNCC_INLINE Words load_words(const void* line) {
  Words words;
  ldmatrix<Transposes>(words.elements, line);
  return words;
}

template <class Mma, class Side, class View>
NNCC_INLINE auto load_operand(Side side, View view) {
  const unsigned n = lane_id() / 8, line = side.line(n) + lane_id() % 8;
  return Mma::convert(load_words(view(line, side.half_k(n) * Mma::K / 2)));
}

// ldmatrix transposes only elements of 16 bits. Those of 32 bits are loaded one at a time.
template <class Mma, class Side, class View>
NNCC_INLINE auto load_operand(Side side, Transposed<View> by) {
  static_assert(Mma::K <= 16, "no instruction transposes bytes");
  const unsigned lane = lane_id(), n = lane / 8;
  Words words;
  if (Mma::K == 16) words = load_words<true>(by.view(side.half_k(n) * 8 + lane % 8, side.line(n)));
  NNCC_ELEMENTS(4 * (Mma::K == 8)) {
    words[e] = __float_as_uint(by.view(side.half_k(e) * 4 + lane % 4, side.line(e))[lane / 4]);
  }
  return Mma::convert(words);
}

// The loop itself. a(m16) and b(n16) give operands from anywhere, registers included.
template <class Mma, int M, int N, class A, class B>
NNCC_INLINE void mma_operands(Accumulator<Mma, M, N>& acc, A a, B b) {
  typename Mma::Operand rows[M / 16], columns[(N + 8) / 16];
  NNCC_UNROLL for (int m = 0; m < M / 16; ++m) {
    rows[m] = a(m);
    NNCC_UNROLL for (int n = 0; n < N / 8; ++n) {
      if (m == 0 && n % 2 == 0) columns[n / 2] = b(n / 2);
      Mma::multiply(acc.fragment(m, n), rows[m], columns[n / 2], n % 2);
    }
  }
}

template <class Mma, int M, int N, class A, class B>
NNCC_INLINE void mma(Accumulator<Mma, M, N>& acc, A a, B b) {
  mma_operands(acc, [&](int m) { return load_operand<Mma>(rows_of_a(m), a); },
               [&](int n) { return load_operand<Mma>(columns_of_b(n, 1 + (16 * n + 8 < N)), b); });
}

// The same for all of K, where A is the accumulators `p` of an earlier product, still in registers.
// A lane has two neighbouring columns of p, where a 32-bit atom wants two that are four apart. The
// order of the terms does not matter, so the lines of B are permuted to match.
template <class Mma, int M, int N, int K, class B>
NNCC_INLINE void mma(Accumulator<Mma, M, N>& acc, Accumulator<Mma, M, K>& p, Transposed<B> b) {
  NNCC_UNROLL for (int first = 0; first < K; first += Mma::K) {
    const auto rows = [&p, first](int m) {
      Words a;
      NNCC_ELEMENTS(4) a[e] = Mma::pack(&p(2 * m + e % 2, (first + e / 2 * Mma::K / 2) / 4));
      return Mma::convert(a);
    };
    const auto lines = transposed([=](unsigned k, unsigned n) {
      return b.view(first + (Mma::K == 8 ? k % 4 * 2 + k / 4 : k), n);
    });
    mma_operands(acc, rows, [&](int n) { return load_operand<Mma>(columns_of_b(n), lines); });
  }
}

// ---- The same three without tensor cores ----

template <class TA, class TB, int M, int N, class A, class B>
NNCC_INLINE void mma(Accumulator<Simt<TA, TB>, M, N>& acc, A a, B b) {
  constexpr int Width = 16 / sizeof(TA);
  NNCC_UNROLL for (int k = 0; k < 2 * Width; k += Width) {
    Vector<TA, Width> rows[M / 8];
    NNCC_UNROLL for (int i = 0; i < M / 8; ++i) rows[i] = load<Width>(a(own_row(i), k));
    NNCC_UNROLL for (int j = 0; j < N / 4; ++j) {
      const auto column = load<Width>(b(own_column(j), k));
      NNCC_UNROLL for (int i = 0; i < M / 8; ++i) Simt<TA, TB>::dot(acc(i, j), rows[i], column);
    }
  }
}

// Adds the outer product of a(i) and the k-th line of a transposed B.
template <class Acc, class A, class B>
NNCC_INLINE void add_outer_product(Acc& acc, A a, Transposed<B> b, int k) {
  using T = typename Acc::T;
  T rows[Acc::Rows];
  NNCC_UNROLL for (int i = 0; i < Acc::Rows; ++i) rows[i] = a(i);
  NNCC_UNROLL for (int j = 0; j < Acc::Columns; j += 2) {
    const auto pair = load<2>(b.view(k, 4 * j) + own_column(0));
    NNCC_ELEMENTS(2 * Acc::Rows) acc(e / 2, j + e % 2) += rows[e / 2] * T(pair[e % 2]);
  }
}

template <class T, int M, int N, class A, class B>
NNCC_INLINE void mma(Accumulator<Simt<T>, M, N>& acc, Transposed<A> a, Transposed<B> b) {
  NNCC_UNROLL_BY(2) for (int k = 0; k < Simt<T>::K; ++k) {
    add_outer_product(acc, [=](int i) { return a.view(k, 8 * i)[own_row(0)]; }, b, k);
  }
}

// The four lanes that share a row of `p` hand their columns round.
template <class T, int M, int N, int K, class B>
NNCC_INLINE void mma(Accumulator<Simt<T>, M, N>& acc, Accumulator<Simt<T>, M, K>& p,
                     Transposed<B> b) {
  NNCC_UNROLL_BY(1) for (int holder = 0; holder < 4; ++holder) {
    NNCC_UNROLL for (int j = 0; j < K / 4; ++j) {
      const auto shuffled = [&, j, holder](int i) { return __shfl_sync(~0u, p(i, j), holder, 4); };
      add_outer_product(acc, shuffled, b, j / 2 * 8 + holder * 2 + j % 2);
    }
  }
}

}  // namespace NNCC_NAMESPACE
