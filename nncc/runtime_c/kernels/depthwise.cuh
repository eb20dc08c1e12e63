// SPDX-License-Identifier: MIT-0
// A depthwise layer alone, with plain multiply-adds. A thread computes a strip of outputs, one
// below another, and so loads each weight and each row that their windows share only once.
//
// The output is [planes][height][columns] vectors. With its channels last, a plane is an image and
// a column is some channels of a pixel; with its channels first, a plane is a channel.
// `Op` supplies:
//
//   WindowY, TapsX             a WindowAxis, and the window's width
//   Acc                        float or int
//   Strip, Width               a thread's outputs, and the channels in one vector
//   planes(), height(), columns()
//   weight(plane, column, tap_y, tap_x)
//   input(plane, y, column, tap_x)      in row y of the padded image; just one channel, where
//                                       a vector is several filters of it
//   finish(plane, y, column, acc)       adds the bias, and computes and stores one vector
#pragma once

#include "../tile/window.cuh"

namespace NNCC_NAMESPACE {

template <class Op>
struct StripSums {
  using T = typename Op::Acc;
  static constexpr int Rows = Op::Strip, Columns = Op::Width;
  Vector<T, Columns> rows[Rows];
  NNCC_INLINE T& operator()(int i, int j) { return rows[i][j]; }
};

template <class Op>
NNCC_INLINE void filter_strip(const Op& op, int plane, int top, int column, StripSums<Op>& acc) {
  using Y = typename Op::WindowY;
  using Acc = typename Op::Acc;
  constexpr int Strip = Op::Strip, Width = Op::Width;
  NNCC_UNROLL_BY(Op::TapsX <= 5 ? Op::TapsX : 1)
  for (int tap_x = 0; tap_x < Op::TapsX; ++tap_x) {
    decltype(op.weight(0, 0, 0, 0)) weights[Y::Taps];
    NNCC_UNROLL for (int tap_y = 0; tap_y < Y::Taps; ++tap_y) {
      weights[tap_y] = op.weight(plane, column, tap_y, tap_x);
    }
    NNCC_UNROLL for (int y = 0; y < Span<Y, Strip>; ++y) {
      const auto pixel = op.input(plane, top * Y::Stride + y, column, tap_x);
      constexpr int Channels = sizeof pixel / sizeof pixel[0];
      NNCC_UNROLL for (int tap_y = 0; tap_y < Y::Taps; ++tap_y) {
        const int i = Y::reader(y, tap_y, Strip);
        if (i < 0) continue;
        NNCC_ELEMENTS(Width) acc(i, e) += Acc(pixel[e % Channels]) * Acc(weights[tap_y][e]);
      }
    }
  }
}

template <int Threads, class Op>
NNCC_INLINE void depthwise(const Op& op, int block) {
  constexpr int Strip = Op::Strip;
  const auto at = image_tile<Strip, 1>(block * Threads + threadIdx.x, 1, op.height(), op.columns());
  const int plane = at.image, top = at.y, column = at.x;

  launch_dependents();
  wait_for_previous_kernel();
  if (plane >= op.planes()) return;

  StripSums<Op> acc = {};
  filter_strip(op, plane, top, column, acc);
  NNCC_UNROLL for (int i = 0; i < Strip; ++i) {
    if (exists<Strip>(top + i, op.height())) op.finish(plane, top + i, column, acc.rows[i]);
  }
}

}  // namespace NNCC_NAMESPACE
