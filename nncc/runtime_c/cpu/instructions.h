// SPDX-License-Identifier: MIT-0
// The functions of instructions.cuh on a CPU, where they also check what a GPU leaves undefined.
#pragma once

#include "warp.h"

#define NNCC_UNROLL
#define NNCC_UNROLL_BY(count)
#define NNCC_INLINE inline

namespace NNCC_NAMESPACE {

inline float half_to_float(unsigned short bits) { return nncc_cpu::widen(bits); }
inline unsigned short float_to_half(float value) { return nncc_cpu::narrow(value); }

inline unsigned pack_halves(float first, float second) {
  return float_to_half(first) | unsigned(float_to_half(second)) << 16;
}
inline unsigned pack_halves(float first, float second, float lowest, float highest) {
  const auto clamped = [&](float x) { return x <= lowest ? lowest : x > highest ? highest : x; };
  return pack_halves(clamped(first), clamped(second));
}
inline unsigned maximum_of_halves(unsigned a, unsigned b) {
  const auto larger = [&](int shift) {
    const float x = half_to_float(a >> shift & 0xffff), y = half_to_float(b >> shift & 0xffff);
    return x > y || x != x ? x : y;
  };
  return pack_halves(larger(0), larger(16));
}
inline unsigned maximum_of_bfloats(unsigned a, unsigned b) {
  const auto larger = [](unsigned first, unsigned second) {
    const float x = __uint_as_float(first), y = __uint_as_float(second);
    return x > y || x != x ? first : second;
  };
  return larger(a << 16, b << 16) >> 16 | larger(a & 0xffff0000, b & 0xffff0000);
}

template <class A, class B>
inline int dot_int8(unsigned a, unsigned b, int c) {
  for (int shift = 0; shift < 32; shift += 8) c = unsigned(c) + A(a >> shift) * B(b >> shift);
  return c;
}
template <class T>
inline unsigned pack_bytes(float first, float second, unsigned later) {
  const auto byte = [](float x) -> unsigned {
    const float lowest = IsSigned<T> ? -128 : 0, highest = lowest + 255;
    return x != x ? 0 : int(rintf(x < lowest ? lowest : x > highest ? highest : x)) & 255;
  };
  return later << 16 | byte(second) << 8 | byte(first);
}

inline float flushed(float x) { return fabsf(x) < 1.17549435e-38f ? x * 0 : x; }
inline float approx_exp2(float x) { return flushed(exp2f(x)); }
inline float approx_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float approx_divide(float a, float b) { return a / b; }
inline unsigned mask_and_flip(unsigned x, unsigned mask, unsigned flip) { return (x & mask) ^ flip; }

inline unsigned char* shared_memory() { return nncc_cpu::dynamic_shared; }
inline void expect_aligned(const void* at, int bytes) { nncc_cpu::check_alignment(at, bytes); }
inline void prefetch_l2(const void*) {}

template <int Bytes = 16>
inline void copy_async(void* shared, const void* global, bool inside) {
  if (Bytes == 16) return nncc_cpu::copy_start(shared, global, inside);
  expect_aligned(shared, Bytes);  // a narrower copy lands at once, as it may on a GPU
  expect_aligned(inside ? global : nullptr, Bytes);
  inside ? __builtin_memcpy(shared, global, Bytes) : __builtin_memset(shared, 0, Bytes);
}
inline void copy_commit() { nncc_cpu::copy_close_group(); }
template <int Pending>
inline void copy_wait() {
  nncc_cpu::copy_land(Pending);
}

template <bool Transposes>
inline void ldmatrix(unsigned (&words)[4], const void* row) {
  nncc_cpu::load_rows(words, row, Transposes);
}

inline void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  nncc_cpu::multiply_f16(c, a, b0, b1);
}
inline void mma_f16_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  mma_f16(c, {a0, a1, 0, 0}, b, 0);
}
inline void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  nncc_cpu::multiply_bf16(c, a, b0, b1);
}
inline void mma_bf16_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  mma_bf16(c, {a0, a1, 0, 0}, b, 0);
}
inline void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  nncc_cpu::multiply_tf32(c, a, b0, b1);
}
template <class A, class B>
inline void mma_int8(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  nncc_cpu::multiply_bytes(c, a, b0, b1, IsSigned<A>, IsSigned<B>);
}
template <class A, class B>
inline void mma_int8_k16(int (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  mma_int8<A, B>(c, {a0, a1, 0, 0}, b, 0);
}
inline unsigned round_to_tf32(float value) {
  return (__float_as_uint(value) + (value == value ? 0x1000u : 0u)) & ~0x1fffu;
}

inline void launch_dependents() {}
inline void wait_for_previous_kernel() { nncc_cpu::note_wait(); }

inline void cluster_sync() { nncc_cpu::sync_cluster(); }
template <class T>
inline T* cluster_peer(T* shared, int rank) {
  return static_cast<T*>(nncc_cpu::peer_address(shared, rank));
}

}  // namespace NNCC_NAMESPACE
