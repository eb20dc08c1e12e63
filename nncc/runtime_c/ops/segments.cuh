// SPDX-License-Identifier: MIT-0
// What a scatter needs to know: which updates land in each slot.
//
// A stable radix sort orders the updates by slot, five bits at a time from the lowest. Each pass
// is count_digits and then place_digits. find_segments then finds each slot's run of updates.
// A key is a slot, or -1 for an update that is dropped. Each thread counts in counters of its own,
// so nothing needs atomics, and keys that are all equal take no longer than any others.
#pragma once

#include "../ptx/vector.cuh"
#include "scan.cuh"
#include "sort.cuh"

namespace NNCC_NAMESPACE {

// Four neighbouring threads look after each digit.
constexpr int RadixDigits = 32, RadixThreads = 4 * RadixDigits;

NNCC_INLINE int radix_digit(int key, int shift) { return unsigned(key + 1) >> shift & 31; }

NNCC_INLINE int sum_of_four_lanes(int value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// Each block takes an equal share of the tiles. Calls body(first key, number of keys) for each.
template <int Tile, class Body>
NNCC_INLINE void for_each_own_tile(int count, int blocks, Body body) {
  const int tiles = ceil_div(count, Tile), each = ceil_div(tiles, blocks), first = blockIdx.x * each;
  for (int tile = first; tile < min(first + each, tiles); ++tile) {
    body(tile * Tile, min(Tile, count - tile * Tile));
  }
}

// How often each block's keys have each digit.
//
//   keys [count]  ->  counts [blocks][32]
template <int Tile>
__device__ void count_digits(const int* keys, int* counts, int count, int blocks, int shift) {
  constexpr int Each = Tile / RadixThreads;
  __shared__ int counters[RadixDigits][RadixThreads];
  const int thread = threadIdx.x;
  if (int(blockIdx.x) >= blocks) return;
  NNCC_UNROLL for (int digit = 0; digit < RadixDigits; ++digit) counters[digit][thread] = 0;
  for_each_own_tile<Tile>(count, blocks, [&](int first, int size) {
    int own[Each];
    NNCC_ELEMENTS(Each) own[e] = keys[first + min(e * RadixThreads + thread, size - 1)];
    NNCC_ELEMENTS(Each) counters[radix_digit(own[e], shift)][thread] += e * RadixThreads + thread < size;
  });
  __syncthreads();
  int sum = 0;  // each lane starts in another bank
  NNCC_ELEMENTS(32) sum += counters[thread / 4][thread % 4 * 32 + (thread + e) % 32];
  sum = sum_of_four_lanes(sum);
  if (thread % 4 == 0) counts[blockIdx.x * RadixDigits + thread / 4] = sum;
}

// One tile in shared memory. The padding of `keys` and `counters` avoids bank conflicts.
template <int Tile>
struct RadixTile {
  static constexpr int Each = Tile / RadixThreads, Pitch = 40;
  static_assert(Tile % RadixThreads == 0 && Tile < 65536, "ranks in a tile take 16 bits");
  alignas(16) unsigned short counters[RadixThreads * Pitch];  // by digit, and then by thread
  unsigned short order[Tile];                                 // the place of the key of each rank
  int keys[Tile + Tile / 32], origins[Tile];

  NNCC_INLINE int& key(int place) { return keys[place + place / 32]; }
  NNCC_INLINE unsigned short& counter(int digit) {
    return counters[(4 * digit + threadIdx.x / 32) * Pitch + threadIdx.x % 32];
  }

  // Fills `order`. A thread counts a run of keys, so a scan of the counters gives stable ranks.
  // The first thread of each digit gets the rank at which that digit begins, and its count.
  NNCC_INLINE void rank(int shift, int& start, int& count) {
    const int thread = threadIdx.x;
    unsigned short* const scanned = counters + thread * Pitch;
    store(scanned, repeat<32>((unsigned short)0));
    __syncthreads();
    int digits[Each], earlier[Each];
    NNCC_ELEMENTS(Each) digits[e] = radix_digit(key(thread * Each + e), shift);
    NNCC_ELEMENTS(Each) earlier[e] = counter(digits[e])++;
    __syncthreads();
    Vector<unsigned short, 32> counts = load<32>(scanned);
    int sum = 0;
    NNCC_ELEMENTS(32) sum += counts[e];
    start = scan_block<false, RadixThreads>(sum).running - sum;
    count = sum_of_four_lanes(sum);
    int running = start;
    NNCC_ELEMENTS(32) running += counts[e], counts[e] = running - counts[e];
    store(scanned, counts);
    __syncthreads();
    NNCC_ELEMENTS(Each) earlier[e] += counter(digits[e]);
    NNCC_ELEMENTS(Each) order[earlier[e]] = thread * Each + e;
  }
};

// Orders the keys by one digit, and keeps the order of those that share it. A tile is ordered in
// shared memory first, so that the stores coalesce. In the `First` pass, a key's origin is its place.
//
//   keys, origins [count], counts [blocks][32]  ->  placed_keys, placed_origins [count]
template <int Tile, bool First>
__device__ void place_digits(const int* keys, const int* origins, const int* counts,
                             int* placed_keys, int* placed_origins, int count, int blocks,
                             int shift) {
  constexpr int Each = Tile / RadixThreads, Padding = -2;  // whose digits are the greatest
  __shared__ RadixTile<Tile> tile;
  __shared__ int offsets[RadixDigits];  // from a rank in the tile to a place in the result
  const int thread = threadIdx.x, block = blockIdx.x;
  if (block >= blocks) return;

  // Before this block's keys of a digit come all smaller digits, and the earlier blocks' keys.
  int all = 0, earlier = 0;
  for (int first = thread % 4; first < blocks; first += 4 * 8) {  // eight loads at once
    NNCC_ELEMENTS(8) {
      const int other = first + 4 * e;
      const int found = other < blocks ? counts[other * RadixDigits + thread / 4] : 0;
      all += found, earlier += other < block ? found : 0;
    }
  }
  int next = scan_block<false, RadixThreads>(all).running - all + sum_of_four_lanes(earlier);

  for_each_own_tile<Tile>(count, blocks, [&](int first, int size) {
    int own_keys[Each], own_origins[Each];
    NNCC_ELEMENTS(Each) {
      const int at = first + min(e * RadixThreads + thread, size - 1);
      own_keys[e] = keys[at], own_origins[e] = First ? at : origins[at];
    }
    NNCC_ELEMENTS(Each) {
      const int place = e * RadixThreads + thread;
      tile.key(place) = place < size ? own_keys[e] : Padding;
      tile.origins[place] = own_origins[e];
    }
    int start, found;
    tile.rank(shift, start, found);
    if (thread % 4 == 0) offsets[thread / 4] = next - start;
    next += found;
    __syncthreads();
    int targets[Each];
    NNCC_ELEMENTS(Each) {
      const int rank = e * RadixThreads + thread, place = tile.order[rank];
      own_keys[e] = tile.key(place), own_origins[e] = tile.origins[place];
      targets[e] = clamp_index(offsets[radix_digit(own_keys[e], shift)] + rank, count - 1);
    }
    __syncthreads();  // the next tile reuses the memory
    NNCC_ELEMENTS(Each) {
      if (e * RadixThreads + thread >= size) continue;
      placed_keys[targets[e]] = own_keys[e], placed_origins[targets[e]] = own_origins[e];
    }
  });
}

// For each slot, where its updates begin among the sorted ones. Or if `Last`, the origin of its
// last update, which is -1 if it has none. A thread takes `Each` slots, of which `slots` is a multiple.
//
//   sorted, origins [count]  ->  found [slots]
template <bool Last, int Each>
__device__ void find_segments(const int* sorted, const int* origins, int* found, int slots,
                              int count) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= slots / Each) return;
  const int first = thread * Each;
  int start = count_leading(count, [&](int i) { return sorted[i] < first; });
  Vector<int, Each> result;
  NNCC_ELEMENTS(Each) {
    // Most segments are short, so the search for an end doubles its steps from the start.
    const auto within = [&](int i) { return sorted[i] <= first + e; };
    int end = start, step = 1;
    for (; step <= count - end && within(end + step - 1); step *= 2) end += step;
    end += count_leading(min(step - 1, count - end), [&](int i) { return within(end + i); });
    result[e] = !Last ? start : end > start ? origins[end - 1] : -1;
    start = end;
  }
  store(found + first, result);
}

}  // namespace NNCC_NAMESPACE
