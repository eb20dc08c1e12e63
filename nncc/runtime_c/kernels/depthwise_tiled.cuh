// SPDX-License-Identifier: MIT-0
// A depthwise layer with its channels last, whose blocks can reduce their results over the pixels.
// As on tensor cores, a warp has eight pixels of a row and four vectors of channels. Beside what
// depthwise.cuh needs, `Op` supplies:
//
//   Warps, Tile            a WarpGrid, down the image and along the channels; a block's pixels
//   width(), channels()    of the output
#pragma once

#include "../tile/statistics.cuh"
#include "depthwise.cuh"

namespace NNCC_NAMESPACE {

template <int Threads, class Op>
NNCC_INLINE void depthwise_tiled(const Op& op, int block) {
  using Warps = typename Op::Warps;
  using Tile = typename Op::Tile;
  using Statistic = ColumnStatistic<Op>;
  constexpr int Strip = Op::Strip, Width = Op::Width, Vectors = 4 * Warps::N;
  static_assert(Threads == Warps::Threads && Tile::Height == Warps::M * Strip, "a strip for each");
  const int vectors = op.channels() / Width, bands = ceil_div(vectors, Vectors);
  const auto at = image_tile<Tile::Height, Tile::Width>(block, bands, op.height(), op.width());
  const int top = at.y + Warps::m() * Strip, x = at.x + own_row(0);
  const int vector = at.band * Vectors + own_vector(Warps::n()), column = x * vectors + vector;
  const auto has_pixel = [&](int i) {
    return exists<Tile::Height>(top + i, op.height()) && exists<Tile::Width>(x, op.width());
  };

  launch_dependents();
  wait_for_previous_kernel();

  StripSums<Op> acc = {};
  if (has_pixel(0) && exists<Vectors>(vector, vectors)) {
    filter_strip(op, at.image, top, column, acc);
    NNCC_UNROLL for (int i = 0; i < Strip; ++i) {
      const auto finish = [&] { return op.finish(at.image, top + i, column, acc.rows[i]); };
      if (has_pixel(i)) Statistic::retain(acc, i, 0, finish);
    }
  }
  Statistic::publish(acc, Warps::m(), Warps::n() * 4 * Width, has_pixel);
  Statistic::template of_image<Threads, Warps::M>(op, at, at.band * Vectors * Width, op.channels());
}

}  // namespace NNCC_NAMESPACE
