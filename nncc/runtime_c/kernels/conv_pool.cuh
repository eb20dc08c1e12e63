// SPDX-License-Identifier: MIT-0
// A direct convolution and the max pool after it. The convolution's tile goes to shared memory, and
// the block stores the pool's windows that lie within it. Where those overlap, so do the tiles.
// `Op` supplies what conv.cuh asks for, with a finish() that returns its vector, and:
//
//   Pooled                         the type of that vector's elements
//   PoolY, PoolX                   the pool's window, as a WindowAxis each way
//   PoolTop, PoolLeft              its padding
//   pool_height(), pool_width()
//   finish_pool(image, y, x, vector, largest)   computes and stores Width columns
#pragma once

#include "conv.cuh"

namespace NNCC_NAMESPACE {

template <int Threads, class Op>
NNCC_INLINE void conv_pool(const Op& op, int number) {
  using Block = ConvBlock<Threads, Op>;
  using Tile = typename Op::Tile;
  using T = typename Op::Pooled;
  using Y = typename Op::PoolY;
  using X = typename Op::PoolX;
  constexpr unsigned Down = (Tile::Height - Y::Overlap) / Y::Stride;  // of the pool's outputs
  constexpr unsigned Across = (Tile::Width - X::Overlap) / X::Stride;
  constexpr unsigned Width = Op::Width, Vectors = Tile::N / Width;
  // Each phase of the stride has its own part of a row, so that neighbouring windows read
  // neighbouring pixels. The padding puts neighbouring writers in different banks.
  constexpr int Phase = ceil_div(Tile::Width, X::Stride) * Tile::N + 32, Row = X::Stride * Phase;
  static_assert(larger(Block::SharedBytes, Tile::Height * Row * sizeof(T)) == Tile::SharedBytes,
                "the planned shared memory is that of the convolution, or its tile of results");
  const auto tile = [](int y, unsigned x, int k) {
    return at_shared<T>(0) + y * Row + x % X::Stride * Phase + x / X::Stride * Tile::N + k * Width;
  };

  const auto at = image_tile<Down, Across>(number, Block::Bands, op.pool_height(), op.pool_width());
  const int top = at.y * Y::Stride - Op::PoolTop, left = at.x * X::Stride - Op::PoolLeft;
  const int first_vector = at.band * Vectors;
  const Block block{op, at.image, top, left, at.band};
  typename Block::Acc acc;
  using Chain = Chained<Threads, Op, ImageRows<Down, Across>>;
  Chain::prefetch_weights(op, number);
  block.convolve(acc);
  Chain chain(op, {at, op.pool_height(), op.pool_width()});

  __syncthreads();  // the tile overwrites the pixels, or the partial sums
  NNCC_UNROLL for (int v = 0; v < Block::Acc::Columns / int(Width) && block.slice == 0; ++v) {
    const int x = left + block.own_x(), vector = block.vector_at(v);
    NNCC_UNROLL for (int i = 0; i < Block::Acc::Rows; ++i) {
      const int y = top + block.own_y(i);
      auto result = repeat<Width>(T(-infinity()));
      if (x >= 0 && x < op.width() && Block::has_vector(vector) && y >= 0 && y < op.height()) {
        result = op.finish(at.image, y, x, vector, vector_of<Width>(acc, i, v),
                           op.residual(at.image, y, x, vector));
      }
      store(tile(block.own_y(i), block.own_x(), vector - first_vector), result);
    }
  }
  __syncthreads();

  NNCC_UNROLL_BY(1) for (unsigned i = threadIdx.x; i < Down * Across * Vectors; i += Threads) {
    const int y = i / Vectors / Across, x = i / Vectors % Across, k = i % Vectors;
    const auto tap = [&](int n) {
      const int down = n / X::Taps * Y::Dilation, across = n % X::Taps * X::Dilation;
      return load<Width>(tile(y * Y::Stride + down, across, k) + x * Tile::N);
    };
    auto largest = tap(0);
    NNCC_UNROLL for (int n = 1; n < Y::Taps * X::Taps; ++n) largest = maximum_each(largest, tap(n));
    if (at.y + y < op.pool_height() && at.x + x < op.pool_width() &&
        Block::has_vector(first_vector + k)) {
      chain.keep(i / Vectors, k, [&] {
        return op.finish_pool(at.image, at.y + y, at.x + x, first_vector + k, largest);
      });
    }
  }
  chain.finish();
}

}  // namespace NNCC_NAMESPACE
