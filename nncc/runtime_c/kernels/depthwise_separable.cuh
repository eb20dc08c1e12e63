// SPDX-License-Identifier: MIT-0
// A depthwise layer with the 1x1 layer before it (which expands), the one after it (which
// projects), or both. All run on tensor cores, and what lies between them stays in shared memory.
// A block computes a tile of pixels, and one slice of the last layer's channels. `Op` supplies:
//
//   Mma, Tile                an atom of 8 or 16 bits; Height x Width x Channels outputs of the
//                            depthwise layer, for one of `Slices` blocks. A warp filters 16
//                            channels of 16 strips, each a pixel wide and `Strip` high
//   WindowY, WindowX         each a WindowAxis
//   Expand, Project          each a Pointwise, or Absent
//   height(), width(), channels()        of the output
//   weights(slice, n), bias(slice, n)    the n-th 16 bytes of those parts of shared memory
//   InputWidth, input(image, y, x, vector)       so many channels of the padded image
//   expanded(image, y, x, pair, acc)     the epilogues of two channels that stay on chip, with
//   filtered(image, y, x, pair, acc)     zeros in the padding of pixels and of channels
//   residual, finish         as in epilogue.cuh, at (image, y, x). residual() guards itself
//
// Shared memory holds, in this order:
//
//   weights   of Expand; of the depthwise layer, as [tap][Channels]; of Project
//   biases    of the same three
//   halo      [pixels under the tile's windows][Channels], the depthwise layer's input
//   narrow    [the same pixels][Expand::K], and later in its place
//   filtered  [pixels of the tile][Channels]
//
// A 1x1 layer whose K is an odd number of vectors reads on into the next pixel, against weights of
// zero. The last layer's channels are permuted, so that a lane has whole vectors of the output.
#pragma once

#include "../tile/copy.cuh"
#include "../tile/epilogue.cuh"
#include "../tile/mma.cuh"
#include "../tile/statistics.cuh"
#include "../tile/window.cuh"

namespace NNCC_NAMESPACE {

// A 1x1 layer, of which a warp computes WarpM x WarpN results at a time. Its weights lie in the
// order in which ldmatrix reads them: [N / 16][K / 32 bytes][32 lanes][16 bytes].
template <int K_, int N_, int WarpM_, int WarpN_>
struct Pointwise {
  static constexpr int K = K_, N = N_, WarpM = WarpM_, WarpN = WarpN_;
  static_assert((K | WarpN) % 16 == 0 && N % WarpN == 0, "the warps take whole operands");
};
using Absent = Pointwise<0, 0, 16, 16>;

// A tap of a depthwise layer is a product with a diagonal matrix. That wastes most of a tensor
// core, yet takes an eighth of the instructions of plain multiply-adds. One operand brings 16
// pixels by 32 bytes, which are 16 channels under one or two `Taps`.
template <class Mma>
struct Diagonal {
  static constexpr unsigned Size = sizeof(typename Mma::B), Taps = 2 / Size;
  static constexpr unsigned Chunk = 16 / Size, Word = 4 / Size;  // in elements
  using Share = Vector<unsigned, 2>;  // a lane's word of B, for each eight channels

  // Where a tap keeps each of its 16 weights, so that one load brings all that a lane may need.
  NNCC_INLINE static unsigned place_of(unsigned channel) {
    return channel % Chunk / Word * 4 + channel / Chunk * Word + channel % Word;
  }

  NNCC_INLINE static Share from(const typename Mma::B* weights) {
    const unsigned word = lane_id() % 4, column = lane_id() / 4;
    const unsigned own = ((1u << 8 * Size) - 1) << column % Word * 8 * Size;
    const auto words = load<Size>(reinterpret_cast<const unsigned*>(weights) + word * Size);
    Share b;
    NNCC_ELEMENTS(2) b[e] = words[e % Size] & ((e * 8 % Chunk + column) / Word == word ? own : 0);
    return b;
  }

  // Adds the products of one tap, or of `two`, to the 16 rows of `c`.
  template <class Fragment>
  NNCC_INLINE static void multiply(Fragment* c, Words a, const Share (&b)[2], bool two) {
    NNCC_ELEMENTS(2) {
      if (two) Mma::multiply(c[e], a, Words{{b[0][e], b[1][e]}}, 0);
      else Mma::multiply_half_k(c[e], a[e / Taps * 2], a[e / Taps * 2 + 1], b[0][e]);
    }
  }
};

// One thread's view of its block's tile.
template <int Threads, class Op>
struct SeparableBlock {
  using Mma = typename Op::Mma;
  using Tile = typename Op::Tile;
  using Y = typename Op::WindowY;
  using X = typename Op::WindowX;
  using Expand = typename Op::Expand;
  using Project = typename Op::Project;
  using T = typename Mma::A;
  using Sum = typename Mma::Acc;
  static constexpr int Channels = Tile::Channels, Strip = Tile::Strip, Chunk = Mma::K / 2;
  static constexpr int Pixels = Tile::Height * Tile::Width, Strips = Pixels / Strip;
  static constexpr int Taps = Y::Taps * X::Taps, Written = Project::N ? Project::N : Channels;
  static_assert(Tile::Height % Strip == 0 && Strips % 16 == 0, "a warp takes strips in sixteens");
  static_assert(Channels % 16 == 0 && Pixels % Project::WarpM == 0, "the warps' shares are whole");
  static_assert(Tile::Width % 8 == 0, "a matrix's eight lines are neighbours, in different banks");
  using Filtered = Accumulator<Mma, 16 * Strip, 16>;

  static constexpr int HaloHeight = Span<Y, Tile::Height>, HaloWidth = Span<X, Tile::Width>;
  using Halo = SharedTile<T, round_up(HaloHeight * HaloWidth, Expand::WarpM), Channels>;
  using Narrow = SharedTile<T, Expand::N ? Halo::Lines : 0, Expand::K>;
  using Kept = SharedTile<T, Project::N ? Pixels : 0, Channels>;

  // Where each layer's weights and biases start, in elements. The tiles follow, from byte `Tiles`.
  static constexpr int FilterWeights = Expand::N * round_up(Expand::K, Mma::K);
  static constexpr int ProjectWeights = FilterWeights + Taps * Channels;
  static constexpr int Weights = ProjectWeights + Project::N * round_up(Project::K, Mma::K);
  static constexpr int FilterBiases = Expand::N, ProjectBiases = FilterBiases + Channels;
  static constexpr int Biases = ProjectBiases + Project::N;
  static constexpr int Tiles = Weights * sizeof(T) + Biases * sizeof(Sum);
  static constexpr int End = Tiles + Halo::Bytes + larger(Narrow::Bytes, Kept::Bytes);
  static_assert(End + 16 * (Mma::K > 16) == Tile::SharedBytes,
                "the planned shared memory is the weights and tiles, and what K reads past them");

  NNCC_INLINE static auto* weights(int n) { return at_shared<typename Mma::B>(0) + n; }
  NNCC_INLINE static Sum* biases(int n) { return at_shared<Sum>(Weights * sizeof(T)) + n; }
  NNCC_INLINE static Halo halo() { return {at_shared<T>(Tiles)}; }
  NNCC_INLINE static Narrow narrow() { return {at_shared<T>(Tiles + Halo::Bytes)}; }
  NNCC_INLINE static Kept filtered() { return {narrow().data}; }

  // At stride 2, a row of the halo has its even columns first, so that a tap's are neighbours.
  static_assert(X::Stride <= 2, "a row has at most two phases");
  static constexpr unsigned Phase = ceil_div(HaloWidth, X::Stride);
  NNCC_INLINE static unsigned slot_of(unsigned x) { return x % X::Stride * Phase + x / X::Stride; }
  NNCC_INLINE static unsigned column_of(unsigned slot) {
    return X::Stride == 1 ? slot : slot < Phase ? 2 * slot : 2 * (slot - Phase) + 1;
  }

  // The pixel in row `y` of the n-th strip.
  struct Pixel { unsigned y, x; };
  NNCC_INLINE static Pixel in_strip(unsigned n, unsigned y) {
    return {n / Tile::Width * Strip + y, n % Tile::Width};
  }

  const Op& op;
  const int image, top, left, slice;  // the tile's place in the output

  NNCC_INLINE void copy_weights() const {
    using By = Partition<Threads, 1>;
    copy<By, Weights / Chunk, 1, Unrolled>([&](int n, int) { return weights(n * Chunk); },
                                           [&](int n, int) { return op.weights(slice, n); });
    copy<By, Biases / 4, 1, Unrolled>([&](int n, int) { return biases(n * 4); },
                                      [&](int n, int) { return op.bias(slice, n); });
  }

  // A line of this copy is a row of pixels, so a thread keeps to one vector of one column.
  NNCC_INLINE void copy_input() const {
    constexpr int Width = Op::InputWidth, Vectors = (Expand::N ? Expand::K : Channels) / Width;
    constexpr int Row = HaloWidth * Vectors;
    copy<Partition<Threads, smaller(Row, Threads)>, HaloHeight, Row, Unrolled, sizeof(T) * Width>(
        [&](int y, unsigned n) {
          const int pixel = y * HaloWidth + slot_of(n / Vectors), k = n % Vectors * Width;
          return Expand::N ? narrow()(pixel, k) : halo()(pixel, k);
        },
        [&](int y, unsigned n) {
          return op.input(image, top * Y::Stride + y, left * X::Stride + n / Vectors, n % Vectors);
        });
    // The pixels that fill the last fragment are expanded too, and must not seem to overflow.
    constexpr int Real = HaloHeight * HaloWidth * Narrow::Pitch / Chunk;
    for (int n = Real + threadIdx.x; Expand::N && n < Narrow::Bytes / 16; n += Threads) {
      store(narrow()(0, n * Chunk), Vector<T, Chunk>{});
    }
  }

  // Divides an M x N layer among the warps, as body(m, n) for the corner of each share.
  template <int M, int N, int WarpM, int WarpN, class Body>
  NNCC_INLINE static void for_each_share(Body body) {
    constexpr unsigned Across = N / WarpN, Count = M / WarpM * Across, Warps = Threads / 32;
    NNCC_UNROLL_BY(1) for (unsigned first = 0; first < Count; first += Warps) {
      const unsigned n = first + threadIdx.x / 32;
      if (exists<Warps>(n, Count)) body(n / Across * WarpM, n % Across * WarpN);
    }
  }

  NNCC_INLINE static auto bias_from(int first) {
    return [=](int v) { return load<2>(biases(first) + 2 * own_vector(v)); };
  }

  // A share of a 1x1 layer: the pixels of `a`, and the columns from `n` on.
  template <class Layer, class A>
  NNCC_INLINE static auto pointwise(A a, int first_weight, int first_bias, unsigned n) {
    constexpr int K = round_up(Layer::K, Mma::K);
    Accumulator<Mma, Layer::WarpM, Layer::WarpN> acc;
    start_from<2>(acc, bias_from(first_bias + n));
    const auto* const b = weights(first_weight) + n * K + lane_id() * Chunk;
    NNCC_UNROLL_BY(K / Mma::K * decltype(acc)::Fragments <= 64 ? K / Mma::K : 4)
    for (int k = 0; k < K; k += Mma::K) {
      mma_operands(acc, [=](int m) { return load_operand<Mma>(rows_of_a(m), a.from(0, k)); },
                   [=](int j) { return Mma::convert(load_words(b + (j * K + k) * 16)); });
    }
    return acc;
  }

  // The depthwise layer, for 16 strips and 16 channels. A row of pixels that is loaded once serves
  // all the rows of the strips that it touches.
  NNCC_INLINE static Filtered filter(unsigned first, unsigned channel) {
    using D = Diagonal<Mma>;
    Filtered acc;
    start_from<2>(acc, bias_from(FilterBiases + channel));
    const Pixel own = in_strip(first + lane_id() % 16, 0);
    const unsigned k = lane_id() / 16 * Chunk;  // from 16 on, it is in the second tap
    const Halo corner = halo().from(own.y * Y::Stride * HaloWidth + own.x, channel + k % 16);
    const auto tap = [&](int n) { return weights(FilterWeights + n * Channels) + channel; };
    NNCC_UNROLL for (int x = 0; x < X::Taps; x += D::Taps) {
      const int last = minimum<int>(x + D::Taps, X::Taps) - 1;
      const unsigned across = k < 16 ? slot_of(x * X::Dilation) : slot_of(last * X::Dilation);
      typename D::Share b[Y::Taps][2];
      NNCC_UNROLL for (int y = 0; y < Y::Taps; ++y) {
        b[y][0] = D::from(tap(y * X::Taps + x)), b[y][1] = D::from(tap(y * X::Taps + last));
      }
      NNCC_UNROLL for (int y = 0; y < Span<Y, Strip>; ++y) {
        const Words a = load_words(corner(y * HaloWidth + across, 0));
        NNCC_UNROLL for (int tap_y = 0; tap_y < Y::Taps; ++tap_y) {
          const int row = Y::reader(y, tap_y, Strip);
          if (row >= 0) D::multiply(&acc.fragment(row, 0), a, b[tap_y], last > x);
        }
      }
    }
    // The zeros of a matrix carry a NaN to all its eight channels, of which a lane has two.
    const auto term = [&](int i, int v, int e, unsigned n) {
      const Pixel output = in_strip(first + own_row(i % 2), i / 2);
      const int y = output.y * Y::Stride + n / X::Taps * Y::Dilation, j = own_column(2 * v + e);
      const int slot = output.x + slot_of(n % X::Taps * X::Dilation);
      return Sum(*halo()(y * HaloWidth + slot, channel + j)) * Sum(tap(n)[D::place_of(j)]);
    };
    recompute<2, 2>(acc, bias_from(FilterBiases + channel), true, Taps, term);
    return acc;
  }

  // Leaves a lane's i-th row in a line of shared memory, as `epilogue(pair, acc)` gives it.
  template <class Acc, class Epilogue>
  NNCC_INLINE static void keep(Acc& acc, int i, T* line, unsigned n, Epilogue epilogue) {
    NNCC_UNROLL for (int v = 0; v < Acc::Columns / 2; ++v) {
      const unsigned pair = n / 2 + own_vector(v);
      store(line + pair * 2, epilogue(pair, vector_of<2>(acc, i, v)));
    }
  }

  // Stores what compute() gives, from the channel `n` on. A lane's i-th row is the pixel place(i).
  // A statistic of these pixels goes to the `slot`.
  template <class Place, class Compute>
  NNCC_INLINE void write(int slot, unsigned n, Place place, Compute compute) const {
    using Acc = decltype(compute());
    constexpr int Width = Op::Width;
    const auto vector = [&](int v) { return int((slice * Written + n) / Width + own_vector(v)); };
    auto epilogue = start_epilogue<Acc::Rows, Acc::Columns / Width>([&](int i, int v) {
      return op.residual(image, top + place(i).y, left + place(i).x, vector(v));
    });
    Acc acc = compute();
    const auto has_pixel = [&](int i) {
      return exists<Tile::Height>(top + place(i).y, op.height()) &&
             exists<Tile::Width>(left + place(i).x, op.width());
    };
    epilogue.run([&](int i, int v, const auto& residual) {
      const int y = top + place(i).y, x = left + place(i).x;
      if (has_pixel(i) && exists<Tile::Slices * Written>(vector(v) * Width, op.channels())) {
        ColumnStatistic<Op>::retain(acc, i, v, [&] {
          return op.finish(image, y, x, vector(v), vector_of<Width>(acc, i, v), residual);
        });
      }
    });
    ColumnStatistic<Op>::publish(acc, slot, n, has_pixel);
  }

  NNCC_INLINE void expand(Absent) const {}
  template <class Layer>
  NNCC_INLINE void expand(Layer) const {
    const int first_pair = Project::N ? 0 : slice * Channels / 2;
    for_each_share<Halo::Lines, Channels, Layer::WarpM, Layer::WarpN>([&](unsigned m, unsigned n) {
      auto acc = pointwise<Layer>(narrow().from(m, 0), 0, 0, n);
      NNCC_UNROLL for (int i = 0; i < Layer::WarpM / 8; ++i) {
        const unsigned slot = m + own_row(i);
        const int y = top * Y::Stride + slot / HaloWidth;
        const int x = left * X::Stride + column_of(slot % HaloWidth);
        keep(acc, i, halo()(slot, 0), n,
             [&](int pair, auto two) { return op.expanded(image, y, x, first_pair + pair, two); });
      }
    });
    __syncthreads();
  }

  NNCC_INLINE void filter_and_project(Absent) const {
    for_each_share<Strips, Channels, 16, 16>([&](unsigned first, unsigned n) {
      const auto place = [&](int i) { return in_strip(first + own_row(i % 2), i / 2); };
      write(first / 16, n, place, [&] { return filter(first, n); });
    });
  }
  template <class Layer>
  NNCC_INLINE void filter_and_project(Layer) const {
    for_each_share<Strips, Channels, 16, 16>([&](unsigned first, unsigned n) {
      Filtered acc = filter(first, n);
      NNCC_UNROLL for (int i = 0; i < Filtered::Rows; ++i) {
        const Pixel p = in_strip(first + own_row(i % 2), i / 2);
        const int y = top + p.y, x = left + p.x;
        keep(acc, i, filtered()(p.y * Tile::Width + p.x, 0), n,
             [&](int pair, auto two) { return op.filtered(image, y, x, pair, two); });
      }
    });
    __syncthreads();
    for_each_share<Pixels, Written, Layer::WarpM, Layer::WarpN>([&](unsigned m, unsigned n) {
      const auto place = [&](int i) {  // each eight rows are neighbours in one row of the image
        return Pixel{(m + i * 8) / Tile::Width, (m + i * 8) % Tile::Width + own_row(0)};
      };
      const Kept a = filtered().from(m, 0);
      write(m / Layer::WarpM, n, place,
            [&] { return pointwise<Layer>(a, ProjectWeights, ProjectBiases, n); });
    });
  }
};

template <int Threads, class Op>
NNCC_INLINE void depthwise_separable(const Op& op, int number) {
  using Tile = typename Op::Tile;
  const ImageTile at =
      image_tile<Tile::Height, Tile::Width>(number, Tile::Slices, op.height(), op.width());
  using Block = SeparableBlock<Threads, Op>;
  const Block block{op, at.image, at.y, at.x, at.band};

  // Weights depend on no earlier kernel, so they travel while that kernel still runs.
  launch_dependents();
  block.copy_weights();
  wait_for_previous_kernel();
  block.copy_input();
  copy_commit();
  copy_wait<0>();
  __syncthreads();
  block.expand(typename Op::Expand{});
  block.filter_and_project(typename Op::Project{});
  constexpr int Slots = Op::Project::N ? Block::Pixels / Op::Project::WarpM : Block::Strips / 16;
  ColumnStatistic<Op>::template of_image<Threads, Slots>(op, at, at.band * Block::Written,
                                                         op.channels());
}

}  // namespace NNCC_NAMESPACE
