// SPDX-License-Identifier: MIT-0
// A stack of layers in one launch. A block computes a tile of the last layer's pixels, and of each
// earlier tensor the patch on which those depend. Patches stay in shared memory, and neighbouring
// blocks each compute the pixels that their patches have in common. `Op` supplies:
//
//   Mma, Tile                an atom of 16 bits; the Height and Width of the last layer's tile, and
//                            the `Slices` blocks that divide the channels of the last layers
//   height(), width(), channels()        of the last layer's output
//   Steps                    a Sequence of structs, each derived from one of the kinds below
//
// Every step covers Height x Width pixels. Its functions take the step as their first argument,
// and count `y` and `x` from where the first block's pixels begin. From one tile to the next, those
// move by ScaleY and ScaleX for each pixel of the last layer.
#pragma once

#include "../tile/copy.cuh"
#include "../tile/statistics.cuh"
#include "../tile/window.cuh"
#include "stack_layer.cuh"

namespace NNCC_NAMESPACE {

// Fills `To` with input(step, image, y, x, piece), which gives `Piece` channels. A thread that
// computes them takes `Together` vectors of a pixel.
struct InputStep {};
// Writes `From` to global memory: finish(step, image, y, x, slice, piece, values), for `Pieces` a
// pixel. The last step also gives the terms of the Op's Statistic, if it has one.
struct StoreStep { static constexpr bool LoadsEarly = true; };
// The largest of `From` under WindowY x WindowX goes to `To`, or zero unless inside(step, y, x).
struct MaxPoolStep { static constexpr bool LoadsEarly = true; };

template <class... Steps> struct Sequence {};

// Where the last of the patches ends that these steps write.
template <class Step, class = void> constexpr int PatchEnd = 0;
template <class Step>
constexpr int PatchEnd<Step, decltype(void(Step::To::Top))> = Step::To::Whole::End;
template <class Steps> constexpr int PatchesEnd = 0;
template <class Step, class... Rest>
constexpr int PatchesEnd<Sequence<Step, Rest...>> =
    larger(PatchEnd<Step>, PatchesEnd<Sequence<Rest...>>);

// One thread's view of its block's tile.
template <int Threads, class Op>
struct StackBlock {
  using T = typename Op::Mma::A;
  using Channels = Vector<T, 8>;

  const Op& op;
  const ImageTile at;

  // Calls body(y, x, n) for `Count` places in each of the step's pixels.
  template <class Step, unsigned Count, class Body>
  NNCC_INLINE static void for_each_place(Body body) {
    constexpr unsigned Row = Step::Width * Count, All = Step::Height * Row;
    NNCC_UNROLL_BY(All <= 4 * Threads ? 4 : 2)
    for (unsigned first = 0; first < All; first += Threads) {
      const unsigned n = first + threadIdx.x;
      if (exists<Threads>(n, All)) body(n / Row, n % Row / Count, n % Count);
    }
  }

  // What lies ready in memory is copied. A thread keeps to one piece of one column.
  template <class Step, class Input>
  NNCC_INLINE static void fill(Input input, Source) {
    using To = typename Step::To;
    constexpr unsigned Pieces = To::Vectors * 8 / Step::Piece, Row = Step::Width * Pieces;
    copy<Partition<Threads, smaller(Row, Threads)>, Step::Height, Row, Unrolled, 2 * Step::Piece>(
        [](int y, unsigned n) { return To::element(y, n / Pieces, n % Pieces * Step::Piece); },
        [&](int y, unsigned n) { return input(y, n / Pieces, n % Pieces); });
    copy_commit();
  }

  // What is computed or converted is first gathered to 16 bytes. If a thread takes a whole pixel,
  // the compiler knows each channel, and so its formula.
  template <class Step, class Input, int Piece>
  NNCC_INLINE static void fill(Input input, Vector<T, Piece>) {
    using To = typename Step::To;
    constexpr unsigned Together = Step::Together, Shares = To::Vectors / Together;
    constexpr unsigned Row = Step::Width * Shares;
    const auto vector = [](unsigned n, int own) { return n % Shares * Together + own; };
    copy<Partition<Threads, 1>, Step::Height * Row, Together, /*InFlight=*/larger(4, 2 * Together)>(
        [&](unsigned n, int own) {
          return To::element(n / Row, n % Row / Shares, 8 * vector(n, own));
        },
        [&](unsigned n, int own) {
          Vector<Vector<T, Piece>, 8 / Piece> pieces;
          NNCC_ELEMENTS(8 / Piece) {
            pieces[e] = input(n / Row, n % Row / Shares, vector(n, own) * 8 / Piece + e);
          }
          return bitcast<Channels>(pieces);
        });
  }

  // A step leaves out what no block has within the image. Windows find zeros there.
  template <class Step>
  NNCC_INLINE static void clear_border() {
    using To = typename Step::To;
    using Whole = typename To::Whole;
    constexpr unsigned Sides = Whole::Width - Step::Width, Vectors = To::Vectors;
    constexpr int InRows = (Whole::Height - Step::Height) * Whole::Width;
    constexpr int All = (InRows + Step::Height * Sides) * Vectors;
    NNCC_UNROLL_BY(2) for (int first = 0; first < All; first += Threads) {
      const unsigned n = first + threadIdx.x;
      if (!exists<Threads>(n, All)) break;
      const bool is_row = int(n / Vectors) < InRows;
      const unsigned pixel = n / Vectors - (is_row ? 0 : InRows);
      int y = is_row ? pixel / Whole::Width : To::Top + pixel / larger(Sides, 1);
      int x = is_row ? pixel % Whole::Width : pixel % larger(Sides, 1);
      if (is_row && y >= To::Top) y += Step::Height;
      if (!is_row && x >= To::Left) x += Step::Width;
      store(Whole::at(y, x)[n % Vectors].elements, Words{});
    }
  }

  template <class Step>
  NNCC_INLINE void run(InputStep, Nothing) const {
    const auto input = [&](int y, int x, int piece) {
      return op.input(Step{}, at.image, at.y * Step::ScaleY + y, at.x * Step::ScaleX + x, piece);
    };
    wait_for_previous_kernel();
    fill<Step>(input, decltype(input(0, 0, 0)){});
    clear_border<Step>();
    copy_wait<0>();
  }

  template <class Step>
  NNCC_INLINE auto writer() const {
    return [this](int y, int x, int piece) {
      const auto values = load<Step::Piece>(Step::From::element(y, x, piece * Step::Piece));
      const int top = at.y * Step::ScaleY, left = at.x * Step::ScaleX;
      return op.finish(Step{}, at.image, top + y, left + x, at.band, piece, values);
    };
  }
  template <class Step>
  NNCC_INLINE void run(StoreStep, Nothing) const {
    for_each_place<Step, Step::Pieces>(writer<Step>());
  }

  template <class Step>
  NNCC_INLINE void run(MaxPoolStep, Nothing) const {
    using From = Windows<Step>;
    for_each_place<Step, Step::To::Vectors>([&](int y, int x, int vector) {
      const Words* const corner = From::corner(y, x) + vector;
      const auto tap = [&](int n) {
        return bitcast<Channels>(load<4>(corner[From::tap(n)].elements));
      };
      Channels largest = tap(0);
      NNCC_UNROLL for (int n = 1; n < From::Taps; ++n) largest = maximum_each(largest, tap(n));
      const bool inside = op.inside(Step{}, at.y * Step::ScaleY + y, at.x * Step::ScaleX + x)[0];
      store(Step::To::element(y, x, 8 * vector), inside ? largest : Channels{});
    });
    clear_border<Step>();
  }

  template <class Step, class Weights>
  NNCC_INLINE void run(LayerStep, const Weights& weights) const {
    clear_border<Step>();
    StackLayer<Threads, Op, Step>{op, at}.run(weights);
  }

  template <class Step> NNCC_INLINE Nothing weights_of(const void*) const { return {}; }
  template <class Step> NNCC_INLINE auto weights_of(const LayerStep*) const {
    return StackLayer<Threads, Op, Step>{op, at}.first_weights();
  }

  NNCC_INLINE static void barrier_after(const void*) { __syncthreads(); }
  NNCC_INLINE static void barrier_after(const StoreStep*) {}

  // The next step's weights travel during this step, if there are registers for both.
  template <class Step, class Next, class... Rest, class Weights>
  NNCC_INLINE void run_all(Sequence<Step, Next, Rest...>, const Weights& weights) const {
    constexpr const Next* next = nullptr;
    decltype(weights_of<Next>(next)) coming{};
    if (Next::LoadsEarly) coming = weights_of<Next>(next);
    run<Step>(Step{}, weights);
    if (!Next::LoadsEarly) coming = weights_of<Next>(next);
    barrier_after(static_cast<const Step*>(nullptr));
    run_all(Sequence<Next, Rest...>{}, coming);
  }
  template <class Step>
  NNCC_INLINE void run_all(Sequence<Step>, Nothing) const {
    using Statistic = ColumnStatistic<Op>;
    if (!Statistic::Exists) run<Step>(Step{}, Nothing{});
    Statistic::template of_pixels<Threads>(op, at, op.channels(), writer<Step>());
  }
};

template <int Threads, class Op>
NNCC_INLINE void stack(const Op& op, int number) {
  using Tile = typename Op::Tile;
  const ImageTile at =
      image_tile<Tile::Height, Tile::Width>(number, Tile::Slices, op.height(), op.width());
  static_assert(PatchesEnd<typename Op::Steps> == Tile::SharedBytes,
                "the planned shared memory has every patch");
  launch_dependents();
  StackBlock<Threads, Op>{op, at}.run_all(typename Op::Steps{}, Nothing{});
}

}  // namespace NNCC_NAMESPACE
