// SPDX-License-Identifier: MIT-0
// The tensors of a megakernel, which runs several stages in one launch, in shared memory.
#pragma once

#include "../ptx/vector.cuh"

namespace NNCC_NAMESPACE {

// Starts to copy a tensor that the stages only read. `Threads` neighbouring threads call it.
template <int Threads, int Bytes, class T>
NNCC_INLINE void copy_tensor(int offset, const T* tensor) {
  constexpr int Vectors = Bytes / 16 * 16, Words = Bytes / 4 * 4;  // the bytes that those cover
  const int thread = threadIdx.x % Threads;
  const char* const from = reinterpret_cast<const char*>(tensor);
  char* const to = at_shared<char>(offset);
  NNCC_UNROLL for (int first = 0; first < Vectors; first += 16 * Threads) {
    const int at = first + 16 * thread;
    if (at < Vectors) copy_async(to + at, from + at, true);
  }
  const int word = Vectors + 4 * thread, byte = Words + thread;
  if (Vectors < Words && word < Words) copy_async<4>(to + word, from + word, true);
  if (Words < Bytes && byte < Bytes) to[byte] = from[byte];
}

// A tensor that one stage hands to another. Each block reads its own copy in shared
// memory. Writes also go to the arena, unwaited for, where later launches and `verify` find them.
// Blocks that repeat a stage write the same bits there, so their order does not matter.
// It stands in for a pointer in generated code. `Blocks` is the size of the cluster.
template <class T, int Blocks>
struct SharedTensor {
  T* shared;  // this block's copy, which lies at the same offset in every block
  T* arena;
  NNCC_INLINE SharedTensor operator+(int n) const { return {shared + n, arena + n}; }
  NNCC_INLINE T operator[](int offset) const { return shared[offset]; }
};

template <int N, class T, int Blocks>
NNCC_INLINE Vector<T, N> load(SharedTensor<T, Blocks> from, bool inside = true) {
  return load<N>(from.shared, inside);
}

// To every copy. Readers see it after the barrier that ends the stage.
template <class T, int N, int Blocks>
NNCC_INLINE void store(SharedTensor<T, Blocks> to, const Vector<T, N>& vector) {
  NNCC_UNROLL for (int rank = 0; rank < Blocks; ++rank) {
    store(Blocks > 1 ? cluster_peer(to.shared, rank) : to.shared, vector);
  }
  store(to.arena, vector);
}

}  // namespace NNCC_NAMESPACE
