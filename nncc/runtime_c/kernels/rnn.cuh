// SPDX-License-Identifier: MIT-0
// All the steps of an LSTM, a GRU or an RNN. A chain is one sequence in one direction.
//
// A group of neighbouring threads serves one unit of a chain. Each keeps the unit's state and a
// share of its weights, so a step is: publish the state in shared memory, multiply, add up within
// the group, and advance. Nothing in a step waits for global memory, if the weights fit the chip.
// `Op` supplies:
//
//   Units, Gates           a unit has a row of weights, and so a sum, for each gate
//   EarlyGates             those that multiply state[0]. The others multiply between(...)
//   GroupSize, ChainSize   the threads of a unit, and of a chain
//   Chunks                 a thread's vectors of 4 weights, for each gate
//   InRegisters, InShared  how many of those stay there. The rest are fetched at each step
//   chains(), steps()
//   weights(chain, chunk, gate, unit, rank)   with zeros past the last unit
//   fixed(chain, unit), initial(chain, unit)    a Fixed and a State
//   input(chain, step, unit, gate)              an Input
//   between(chain, step, unit, known)           a GRU's state after its reset gate
//   advance(chain, step, unit, known)           the next State
//   write(chain, step, unit, state)
//
// Shared memory: [chains of the block][2][Chunks][GroupSize] vectors of published values, and then
// [InShared][Gates][Threads] vectors of weights.
#pragma once

#include "../ptx/vector.cuh"

namespace NNCC_NAMESPACE {

// What a unit knows within a step.
template <class Fixed, class Input, class State, int Gates>
struct Known {
  Fixed fixed;          // what no step changes, such as biases
  State state;          // from the step before
  Input inputs[Gates];  // each gate's share of the layer's input, in the type it is stored in
  float sums[Gates];    // and its share of the state
};

// One thread's share of a unit's weights.
template <int Threads, class Op>
struct UnitWeights {
  using Chunk = Vector<float, 4>;
  static constexpr int OnChip = Op::InRegisters + Op::InShared;
  const Op& op;
  int chain, unit, rank;
  float* shared;  // only this thread touches its part, so it needs no barrier
  Chunk held[Op::InRegisters > 0 ? Op::InRegisters : 1][Op::Gates];

  NNCC_INLINE Chunk fetch(int chunk, int gate) const {
    return op.weights(chain, chunk, gate, unit, rank);
  }

  NNCC_INLINE float* place(int chunk, int gate) const {
    return shared + (((chunk - Op::InRegisters) * Op::Gates + gate) * Threads + threadIdx.x) * 4;
  }

  NNCC_INLINE void fill() {
    NNCC_UNROLL for (int gate = 0; gate < Op::Gates; ++gate) {
      for (int chunk = Op::InRegisters; chunk < OnChip; ++chunk) {
        store(place(chunk, gate), fetch(chunk, gate));
      }
    }
    NNCC_UNROLL for (int gate = 0; gate < Op::Gates; ++gate) {
      NNCC_UNROLL for (int chunk = 0; chunk < Op::InRegisters; ++chunk) {
        held[chunk][gate] = fetch(chunk, gate);
      }
    }
  }

  // The sums of the gates from First up to End, with the same bits in the whole group.
  template <int First, int End>
  NNCC_INLINE void multiply(const float* published, float* sums) const {
    const auto add = [&](int chunk, auto weights_of) {
      const Chunk values = load<4>(published + (chunk * Op::GroupSize + rank) * 4);
      NNCC_UNROLL for (int gate = First; gate < End; ++gate) {
        const Chunk weights = weights_of(gate);
        NNCC_ELEMENTS(4) sums[gate] += values[e] * weights[e];
      }
    };
    NNCC_UNROLL for (int gate = First; gate < End; ++gate) sums[gate] = 0;
    NNCC_UNROLL for (int chunk = 0; chunk < Op::InRegisters; ++chunk) {
      add(chunk, [&](int gate) { return held[chunk][gate]; });
    }
    NNCC_UNROLL_BY(1) for (int chunk = Op::InRegisters; chunk < OnChip; ++chunk) {
      add(chunk, [&](int gate) { return load<4>(place(chunk, gate)); });
    }
    NNCC_UNROLL_BY(1) for (int chunk = OnChip; chunk < Op::Chunks; ++chunk) {
      add(chunk, [&](int gate) { return fetch(chunk, gate); });
    }
    NNCC_UNROLL for (int distance = Op::GroupSize / 2; distance > 0; distance /= 2) {
      NNCC_UNROLL for (int gate = First; gate < End; ++gate) {
        sums[gate] += __shfl_xor_sync(~0u, sums[gate], distance);
      }
    }
  }
};

template <int Threads, class Op>
NNCC_INLINE void rnn(const Op& op, int block) {
  constexpr int Size = Op::ChainSize, Chains = Threads / Size;
  constexpr int Padded = Op::Chunks * Op::GroupSize * 4;
  static_assert(32 % Size == 0 || Size == Threads, "a chain lies within a warp, or is the block");
  static_assert(Op::Units * Op::GroupSize <= Size && Op::Units <= Padded, "every unit has threads");
  launch_dependents();
  wait_for_previous_kernel();

  // Spare threads repeat the last unit or chain, to keep shuffles whole, and store nothing.
  const int thread = threadIdx.x, slot = thread / Size, own = thread % Size;
  if (block * Chains + thread / 32 * 32 / Size >= op.chains()) return;
  const int chain = minimum(block * Chains + slot, op.chains() - 1);
  const int unit = minimum(own / Op::GroupSize, Op::Units - 1);
  const bool leads = own == unit * Op::GroupSize, stores = leads && chain == block * Chains + slot;

  // Inputs are loaded into a ring, some steps ahead, and not even widened until they are needed.
  // A step within one warp is shorter than a load.
  constexpr int Ring = Size <= 32 ? 4 : 2;
  typename Op::Input ring[Ring][Op::Gates];
  const auto load_inputs = [&](int step, int place) {
    const int at = minimum(step, op.steps() - 1);
    NNCC_UNROLL for (int n = 0; n < Op::Gates; ++n) ring[place][n] = op.input(chain, at, unit, n);
  };
  NNCC_ELEMENTS(Ring - 1) load_inputs(e, e);
  Known<typename Op::Fixed, typename Op::Input, typename Op::State, Op::Gates> known{
      op.fixed(chain, unit), op.initial(chain, unit), {}, {}};

  float* const shared = at_shared<float>(0);
  const int rank = own % Op::GroupSize;
  UnitWeights<Threads, Op> weights{op, chain, unit, rank, shared + Chains * 2 * Padded, {}};
  weights.fill();

  // Two vectors take turns, so one barrier is enough for each exchange.
  float* const vectors = shared + slot * 2 * Padded;
  for (int i = Op::Units + own; i < Padded; i += Size) vectors[i] = vectors[Padded + i] = 0;
  int turn = 0;
  const auto publish = [&](float value) {
    turn = Padded - turn;
    if (leads) vectors[turn + unit] = value;
    Size <= 32 ? __syncwarp() : __syncthreads();
    return vectors + turn;
  };

  NNCC_UNROLL_BY(1) for (int first = 0; first < op.steps(); first += Ring) {
    NNCC_UNROLL for (int place = 0; place < Ring; ++place) {
      const int step = first + place;
      if (!exists<Ring>(step, op.steps())) break;
      // Global memory is left until after the barrier, where it fills the waits of the arithmetic.
      const float* const states = publish(known.state[0]);
      load_inputs(step + Ring - 1, (place + Ring - 1) % Ring);
      NNCC_UNROLL for (int n = 0; n < Op::Gates; ++n) known.inputs[n] = ring[place][n];
      weights.template multiply<0, Op::EarlyGates>(states, known.sums);
      if (stores && step > 0) op.write(chain, step - 1, unit, known.state);
      if (Op::EarlyGates < Op::Gates) {
        const float value = op.between(chain, step, unit, known)[0];
        weights.template multiply<Op::EarlyGates, Op::Gates>(publish(value), known.sums);
      }
      known.state = op.advance(chain, step, unit, known);
    }
  }
  if (stores && op.steps() > 0) op.write(chain, op.steps() - 1, unit, known.state);
}

}  // namespace NNCC_NAMESPACE
