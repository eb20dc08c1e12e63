// SPDX-License-Identifier: MIT-0
// Max pools of growing windows at stride 1 over one small map, as in SPP and SPPF. A block keeps
// some channels of the whole map in shared memory. Each pool widens the result of the one before
// it, first along the rows and then down the columns. `Op` supplies:
//
//   Pooled, Width                  the type that it compares, and the channels in one vector
//   Channels, Vectors              the vectors of a pixel: all of them, and those of a block
//   MostPixels, pixels(), width()
//   input(image, pixel, vector)
//   for_each_pool(pool)            calls pool(Reach<Y, X>{}, finish) for each, the narrowest first
//   finish(image, pixel, vector, largest)     computes and stores one vector
#pragma once

#include "../tile/copy.cuh"

namespace NNCC_NAMESPACE {

// By how many pixels a window is longer than the one before it, on each side.
template <int Y_, int X_> struct Reach { static constexpr int Y = Y_, X = X_; };

template <int Width>
NNCC_INLINE auto maximum_each(Vector<float, Width> a, const Vector<float, Width>& b) {
  NNCC_ELEMENTS(Width) a[e] = maximum(a[e], b[e]);
  return a;
}

// The largest of the vectors that lie up to `Count` steps away. `exists(n)` is false past an edge.
template <int Count, int Width, class T, class Exists>
NNCC_INLINE Vector<T, Width> largest_around(const T* centre, int step, Exists exists) {
  auto largest = load<Width>(centre);
  NNCC_UNROLL for (int n = -Count; n <= Count; ++n) {
    if (n != 0) largest = maximum_each(largest, load<Width>(centre + (exists(n) ? n * step : 0)));
  }
  return largest;
}

template <int Threads, class Op>
NNCC_INLINE void pool_chain(const Op& op, int block) {
  using T = typename Op::Pooled;
  constexpr int Width = Op::Width, Vectors = Op::Vectors, Pitch = Vectors * Width, InFlight = 4;
  static_assert(Threads % Vectors == 0 && Op::Channels % Vectors == 0, "every thread has a vector");
  static_assert(2 * Op::MostPixels * Pitch * sizeof(T) == Op::SharedBytes,
                "the planned shared memory is the map, and its maxima along the rows");
  constexpr unsigned Bands = Op::Channels / Vectors;
  const int image = unsigned(block) / Bands, first = unsigned(block) % Bands * Vectors;
  const int own = threadIdx.x % Vectors, pixels = op.pixels(), width = op.width();
  T* const map = at_shared<T>(0);
  T* const rows = map + Op::MostPixels * Pitch;
  const auto for_each_pixel = [&](auto body) {
    for (int pixel = threadIdx.x / Vectors; pixel < pixels; pixel += Threads / Vectors) {
      body(pixel, pixel * Pitch + own * Width);
    }
  };

  launch_dependents();
  wait_for_previous_kernel();
  if (pixels == 0) return;

  copy<Partition<Threads, Vectors>, Op::MostPixels, Vectors, InFlight, Width * sizeof(T)>(
      [&](int pixel, int k) { return map + pixel * Pitch + k * Width; },
      [&](int pixel, int k) { return op.input(image, minimum(pixel, pixels - 1), first + k); });
  op.for_each_pool([&](auto reach, auto finish) {
    constexpr int Y = decltype(reach)::Y, X = decltype(reach)::X;
    __syncthreads();
    for_each_pixel([&](int pixel, int at) {
      const int x = unsigned(pixel) % unsigned(width);
      const auto in_row = [&](int n) { return unsigned(x + n) < unsigned(width); };
      store(rows + at, largest_around<X, Width>(map + at, Pitch, in_row));
    });
    __syncthreads();
    for_each_pixel([&](int pixel, int at) {
      const auto in_map = [&](int n) { return unsigned(pixel + n * width) < unsigned(pixels); };
      const auto largest = largest_around<Y, Width>(rows + at, width * Pitch, in_map);
      store(map + at, largest);
      finish(image, pixel, first + own, largest);
    });
  });
}

}  // namespace NNCC_NAMESPACE
