// SPDX-License-Identifier: MIT-0
// A stable merge sort that keeps only the best of each row.
//
// A run is the best `keep` elements of a stretch of a row, in order, each with its origin: its
// place in the row. sort_tiles makes the first runs, and merge_runs is launched until one is left.
#pragma once

#include "../ptx/math.cuh"

namespace NNCC_NAMESPACE {

// The order of keys, in which NaN is the greatest.
template <bool Descending, class T>
NNCC_INLINE bool precedes(T first, T second) {
  const T low = Descending ? second : first, high = Descending ? first : second;
  return low < high || (low == low && high != high);
}

// How many of 0..count-1 pass a test that, once failed, fails for all the rest.
template <class Test>
NNCC_INLINE int count_leading(int count, Test passes) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (passes(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Each block of Tile / 2 threads sorts one tile of a row into a run, and writes its first `keep`.
//
//   x [rows][length]  ->  sorted, origins [rows][runs][keep]
template <class T, class Place, bool Descending, int Tile>
__device__ void sort_tiles(const T* x, T* sorted, Place* origins, int rows, int length, int runs,
                           int keep) {
  static_assert(Tile >= 2 && (Tile & (Tile - 1)) == 0, "the network halves a tile evenly");
  __shared__ Computed<T> keys[Tile];
  __shared__ int places[Tile];  // in the tile, before sorting: they decide between equal keys
  const int block = blockIdx.x, thread = threadIdx.x;
  if (block >= rows * runs) return;
  const int start = block % runs * Tile, size = min(Tile, length - start);
  const T* tile = x + block / runs * length + start;
  for (int i = thread; i < Tile; i += Tile / 2) {
    keys[i] = i < size ? Computed<T>(tile[i]) : Computed<T>();
    places[i] = i;
  }
  __syncthreads();

  // A bitonic network that always moves the better key down, so the padding never moves.
  for (int width = 1; width < size; width *= 2) {
    for (int gap = width; gap > 0; gap /= 2) {
      const int low = 2 * thread - (thread & (gap - 1));
      const int high = low ^ (gap == width ? 2 * gap - 1 : gap);  // a merge starts by mirroring
      const Computed<T> first = keys[low], second = keys[high];
      const int here = places[low], there = places[high];
      const bool swap = there < here ? !precedes<Descending>(first, second)
                                     : precedes<Descending>(second, first);
      if (swap && high < size) {
        keys[low] = second, keys[high] = first;
        places[low] = there, places[high] = here;
      }
      __syncthreads();
    }
  }
  for (int i = thread; i < min(keep, size); i += Tile / 2) {
    sorted[block * keep + i] = T(keys[i]);
    origins[block * keep + i] = start + places[i];
  }
}

// Merges every Ways runs, each the best `keep` of `span` elements. A thread finds where its own
// element goes by searching the other runs. Between equal keys, the earlier run wins.
//
//   keys, places [rows][runs][keep]  ->  merged, origins [rows][ceil(runs / Ways)][merged_keep]
template <class T, class Place, bool Descending, int Ways>
__device__ void merge_runs(const T* keys, const Place* places, T* merged, Place* origins, int rows,
                           int length, int span, int runs, int keep, int merged_keep) {
  const int element = blockIdx.x * blockDim.x + threadIdx.x;
  if (element >= rows * runs * keep) return;
  const int row = element / keep / runs, run = element / keep % runs, group = run / Ways;
  int rank = element % keep;
  if (rank >= length - run * span) return;  // the last run may be short
  const Computed<T> key = keys[element];
  for (int other = group * Ways; other < min(runs, (group + 1) * Ways); ++other) {
    if (other == run) continue;
    const T* rivals = keys + (row * runs + other) * keep;
    rank += count_leading(min(keep, length - other * span), [&](int i) {
      const Computed<T> rival = rivals[i];
      return other < run ? !precedes<Descending>(key, rival) : precedes<Descending>(rival, key);
    });
    if (rank >= merged_keep) return;
  }
  const int target = (row * ((runs + Ways - 1) / Ways) + group) * merged_keep + rank;
  merged[target] = keys[element];
  origins[target] = places[element];
}

}  // namespace NNCC_NAMESPACE
