// SPDX-License-Identifier: MIT-0
// One dense, grouped or depthwise layer of a stack, from a patch in shared memory to another.
//
// A warp keeps to `WarpN` output channels, its part, and holds their weights in registers. It
// computes 16 strips at a time, each a pixel wide and `Strip` high, so that a row of pixels that is
// loaded once serves all the windows that it lies under. The step supplies:
//
//   From, To, Residual       each a View. The last may be NoResidual
//   WindowY, WindowX         each a WindowAxis
//   Strip, WarpN             a warp's task
//   Inputs, Outputs          the channels in each of the convolution's groups
//   MixesGroups              whether B has zeros for the inputs of other groups
//   Read                     the vectors of a pixel in which WarpN outputs have their inputs
//   LoadsEarly               whether there are registers for its weights during the step before
//   Holes                    a bit for each element in a row of the window that has no weight
//
// and `Op`, for that step:
//
//   weights(step, slice, part, n, lane)  a lane's n-th four words of B
//   bias(step, slice, pair)              of two channels
//   keep(step, image, y, x, slice, pair, acc, residual)  their epilogue, rounded to 16 bits
//   inside(step, y, x)                   false where a later window must find zeros
#pragma once

#include "../tile/mma.cuh"
#include "../tile/window.cuh"

namespace NNCC_NAMESPACE {

struct LayerStep {};

// Pixels of `Vectors` times 16 bytes, from the byte `Offset` of shared memory on. Pitches count
// such vectors, and are padded so that eight neighbouring windows start in different banks. For
// windows at stride 2, a row has its even columns first, and the odd ones from `OddColumns` on.
template <class T_, int Offset, int Height_, int Width_, int Vectors_, int RowPitch_,
          int OddColumns>
struct Patch {
  using T = T_;
  static constexpr int Height = Height_, Width = Width_, Vectors = Vectors_, RowPitch = RowPitch_;
  static constexpr int End = Offset + 16 * Height * RowPitch;
  static constexpr unsigned Phases = OddColumns ? 2 : 1, Pitch = Vectors | 1;
  NNCC_INLINE static unsigned column(unsigned x) {
    return x % Phases * OddColumns + x / Phases * Pitch;
  }
  NNCC_INLINE static Words* at(unsigned y, unsigned x) {
    return at_shared<Words>(Offset) + y * RowPitch + column(x);
  }
};

// A patch from one of its pixels on.
template <class Whole_, int Top_, int Left_>
struct View {
  using Whole = Whole_;
  static constexpr int Top = Top_, Left = Left_, Vectors = Whole::Vectors;
  NNCC_INLINE static auto* element(unsigned y, unsigned x, unsigned channel) {
    return reinterpret_cast<typename Whole::T*>(Whole::at(Top + y, Left + x)) + channel;
  }
  // Zeros past its last vector.
  NNCC_INLINE static auto pair(unsigned y, unsigned x, unsigned n, bool is_sure) {
    return load<2>(element(y, x, 2 * n), is_sure || n < 4u * Vectors);
  }
};

struct NoResidual {
  static constexpr int Vectors = 0;
  NNCC_INLINE static Nothing pair(unsigned, unsigned, unsigned, bool) { return {}; }
};

// Where a step's windows lie in its input. A tap is so many vectors from its window's corner.
template <class Step>
struct Windows {
  using From = typename Step::From;
  using Whole = typename From::Whole;
  using Y = typename Step::WindowY;
  using X = typename Step::WindowX;
  static constexpr int Taps = Y::Taps * X::Taps;
  static_assert(X::Stride % Whole::Phases == 0, "all windows start in the same phase");

  NNCC_INLINE static const Words* corner(unsigned y, unsigned x) {
    return Whole::at(From::Top + y * Y::Stride, 0) + x * (X::Stride / Whole::Phases * Whole::Pitch);
  }
  NNCC_INLINE static int column(int tap) { return Whole::column(From::Left + tap * X::Dilation); }
  NNCC_INLINE static int tap(int n) {
    return n / X::Taps * Y::Dilation * Whole::RowPitch + column(n % X::Taps);
  }
};

template <int Threads, class Op, class Step>
struct StackLayer {
  using Mma = typename Op::Mma;
  using From = Windows<Step>;
  using To = typename Step::To;
  using Y = typename Step::WindowY;
  using X = typename Step::WindowX;
  static constexpr int Strip = Step::Strip, N8 = Step::WarpN / 8, Parts = ceil_div(To::Vectors, N8);
  static constexpr int Strips = ceil_div(Step::Height, Strip) * Step::Width;
  static constexpr int Across = smaller(Parts, Threads / 32), Down = Threads / 32 / Across;
  using Acc = Accumulator<Mma, 16 * Strip, Step::WarpN>;
  static_assert(Strip <= Step::Height, "a strip lies within the step's pixels");
  static constexpr bool IsDepthwise = Step::Inputs * Step::Outputs == 1;

  // Under one row of a window, a warp reads `Row` vectors, of which `Terms` go into each n8 tile.
  // A tap of a depthwise layer is a product with a diagonal matrix.
  static constexpr int Read = Step::Read, Row = X::Taps * Read;
  static constexpr int Terms = IsDepthwise ? X::Taps : Row;
  static constexpr int Loads = ceil_div(N8 * Y::Taps * Terms, 4);
  NNCC_INLINE static bool feeds(int vector, int n8) { return !IsDepthwise || vector % N8 == n8; }

  struct Weights {
    Words b[Loads];
    Vector<float, 2> bias[N8];
  };

  const Op& op;
  const ImageTile at;

  NNCC_INLINE static unsigned first_part() { return threadIdx.x / 32 % Across; }
  NNCC_INLINE static unsigned first_strip() { return threadIdx.x / 32 / Across * 16; }
  NNCC_INLINE static bool is_idle() { return int(first_strip()) >= smaller(16 * Down, Strips); }
  NNCC_INLINE static unsigned first_input(unsigned output) {
    return output / Step::Outputs * Step::Inputs;
  }
  NNCC_INLINE static unsigned first_vector(unsigned part) {
    return Read == Step::From::Vectors ? 0 : first_input(part * Step::WarpN) / 8;
  }
  NNCC_INLINE static int pair_of(int part, int n8) { return int(own_vector(part * N8)) + 4 * n8; }

  // Of a diagonal matrix, only the four words that are not zero are stored.
  NNCC_INLINE Weights weights_of(int part) const {
    const int lane = IsDepthwise ? lane_id() % 4 : lane_id();
    Weights own;
    NNCC_ELEMENTS(Loads) own.b[e] = bitcast<Words>(op.weights(Step{}, at.band, part, e, lane));
    NNCC_ELEMENTS(N8) own.bias[e] = op.bias(Step{}, at.band, pair_of(part, e));
    return own;
  }
  NNCC_INLINE Weights first_weights() const {
    return is_idle() ? Weights{} : weights_of(first_part());
  }

  // The top of the n-th strip. The last row of strips moves up to fit, and repeats some pixels.
  struct Pixel { unsigned y, x, repeated; };
  NNCC_INLINE static Pixel strip(unsigned n) {
    const unsigned within_step = within<16>(n, Strips), y = within_step / Step::Width * Strip;
    const unsigned top = Step::Height % Strip ? minimum<unsigned>(y, Step::Height - Strip) : y;
    return {top, within_step % Step::Width, y - top};
  }

  // Two vectors of the input, as an operand. An element with no weight must not bring a NaN.
  NNCC_INLINE static Words operand(const Words* line, int first, int second) {
    const auto place = [](int n) { return From::column(n / Read) + n % Read; };
    const int onward = int(lane_id() / 16) * (place(second) - place(first));
    Words a = load_words(line + place(first) + onward);
    NNCC_ELEMENTS(4) {
      const int vector = e < 2 ? first : second;
      const unsigned holes = vector < 8 ? Step::Holes >> 8 * vector % 64 & 255 : 0;
      const unsigned own = holes >> lane_id() % 4 * 2;
      if (holes) a[e] &= (own & 1 ? 0 : 0xffff) | (own & 2 ? 0 : 0xffff0000);
    }
    return a;
  }

  NNCC_INLINE static void multiply(Acc& acc, const Words* corner, const Weights& weights) {
    NNCC_UNROLL for (int first = 0; first < Row; first += 2) {
      const int second = minimum(first + 1, Row - 1);
      NNCC_UNROLL for (int y = 0; y < Span<Y, Strip>; ++y) {
        bool is_read = false;
        NNCC_ELEMENTS(Y::Taps) is_read |= Y::reader(y, e, Strip) >= 0;
        if (!is_read) continue;
        const Words a = operand(corner + y * From::Whole::RowPitch, first, second);
        NNCC_UNROLL for (int n = 0; n < Y::Taps * N8; ++n) {
          const int tap = n / N8, n8 = n % N8, row = Y::reader(y, tap, Strip);
          if (row < 0) continue;
          const auto b = [&](int vector) {
            const int word = (n8 * Y::Taps + tap) * Terms + vector / (Row / Terms);
            return weights.b[word / 4][word % 4];
          };
          auto& c = acc.fragment(row, n8);
          const bool low = feeds(first, n8), high = second > first && feeds(second, n8);
          if (low && high) Mma::multiply(c, a, Words{{b(first), b(second)}}, 0);
          else if (low) Mma::multiply_half_k(c, a[0], a[1], b(first));
          else if (high) Mma::multiply_half_k(c, a[2], a[3], b(second));
        }
      }
    }
  }

  // The zeros of B carry a NaN to all its eight columns, of which a lane has two.
  NNCC_INLINE void confine(Acc& acc, unsigned first, int part) const {
    const auto term = [&](int i, int n8, int e, unsigned n) {
      const Pixel p = strip(first + own_row(i % 2));
      const unsigned tap = n / Step::Inputs, column = own_column(2 * n8 + e);
      const unsigned start = first_vector(part), own_tap = n8 * From::Taps + tap;
      const unsigned input = first_input(part * Step::WarpN + column) + n % Step::Inputs;
      const unsigned k = minimum(input - 8 * start, 8u * Read - 1);  // a padded output has none
      const unsigned word = IsDepthwise ? own_tap : own_tap * Read + k / 8;
      const int lane = (IsDepthwise ? 0 : column % 8 * 4) + k % 8 / 2;
      const auto weights = op.weights(Step{}, at.band, part, word / 4, lane);
      const Words* const under = From::corner(p.y + i / 2, p.x) + From::tap(tap) + start;
      return float(reinterpret_cast<const typename Mma::A*>(under)[k]) *
             float(element_of(weights, word % 4 * 2 + k % 2));
    };
    const auto bias = [&](int n8) { return op.bias(Step{}, at.band, pair_of(part, n8)); };
    recompute<2, 2>(acc, bias, true, From::Taps * Step::Inputs, term);
  }

  // A lane's results in the n-th strip, of the first or second eight. It loads all, and then
  // stores all, since the compiler cannot move a load above a store.
  NNCC_INLINE void keep(Acc& acc, int eight, unsigned n, int part) const {
    using Residual = typename Step::Residual;
    const Pixel p = strip(n);
    const int top = at.y * Step::ScaleY + p.y, x = at.x * Step::ScaleX + p.x;
    Vector<unsigned, 1> results[Strip * N8];
    NNCC_ELEMENTS(Strip * N8) {
      const int row = e / N8, pair = pair_of(part, e % N8);
      const auto residual = Residual::pair(p.y + row, p.x, pair, Parts * N8 <= Residual::Vectors);
      const auto sums = vector_of<2>(acc, 2 * row + eight, e % N8);
      const auto rounded = op.keep(Step{}, at.image, top + row, x, at.band, pair, sums, residual);
      results[e][0] = op.inside(Step{}, top + row, x)[0] ? bitcast<unsigned>(rounded) : 0;
    }
    NNCC_ELEMENTS(Strip * N8) {
      const int row = e / N8, n8 = e % N8;
      const bool is_new = row >= Strip - Step::Height % Strip || row >= int(p.repeated);
      const bool has_channels = n8 < To::Vectors - (Parts - 1) * N8 || part < Parts - 1;
      auto* const place = To::element(p.y + row, p.x, 2 * pair_of(part, n8));
      if (exists<16>(n, Strips) && is_new && has_channels) {
        store(reinterpret_cast<unsigned*>(place), results[e]);
      }
    }
  }

  NNCC_INLINE void run_part(int part, Weights weights) const {
    const unsigned column = lane_id() / 4;
    const unsigned diagonal = column / 2 == lane_id() % 4 ? 0xffffu << column % 2 * 16 : 0;
    NNCC_ELEMENTS(IsDepthwise * 4 * Loads) weights.b[e / 4][e % 4] &= diagonal;
    NNCC_UNROLL_BY(1) for (int done = 0; done < Strips; done += 16 * Down) {
      const unsigned first = done + first_strip();
      if (done && first >= unsigned(Strips)) break;
      const Pixel own = strip(first + lane_id() % 16);
      Acc acc;
      start_from<2>(acc, [&](int n8) { return weights.bias[n8]; });
      multiply(acc, From::corner(own.y, own.x) + first_vector(part), weights);
      if (Step::MixesGroups) confine(acc, first, part);
      NNCC_UNROLL for (int i = 0; i < 2; ++i) keep(acc, i, first + own_row(i), part);
    }
  }

  NNCC_INLINE void run(Weights weights) const {
    if (is_idle()) return;
    NNCC_UNROLL_BY(1) for (int done = 0; done < Parts; done += Across) {
      const int part = done + first_part();
      if (done && part >= Parts) break;
      if (done) weights = weights_of(part);
      run_part(part, weights);
    }
  }
};

}  // namespace NNCC_NAMESPACE
