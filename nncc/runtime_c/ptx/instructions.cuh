// SPDX-License-Identifier: MIT-0
// Every hardware instruction that the kernels need, behind one small function each.
// cpu/instructions.h has the same functions for the cpu back end.
#pragma once

namespace NNCC_NAMESPACE {
template <class Byte> constexpr bool IsSigned = int(Byte(255)) != 255;
}

#ifdef NNCC_CPU
#include "../cpu/instructions.h"
#else

#define NNCC_PRAGMA(text) _Pragma(#text)
#define NNCC_UNROLL NNCC_PRAGMA(unroll)
#define NNCC_UNROLL_BY(count) NNCC_PRAGMA(unroll(count))
#define NNCC_INLINE __device__ __forceinline__

namespace NNCC_NAMESPACE {

#ifdef __CUDA_ARCH__
constexpr int Arch = __CUDA_ARCH__ / 10;
#else
constexpr int Arch = 0;  // nvcc's pass for the host, which emits none of this
#endif

NNCC_INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

NNCC_INLINE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Within two units in the last place. The first two take a subnormal number for zero.
NNCC_INLINE float approx_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
NNCC_INLINE float approx_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
NNCC_INLINE float approx_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// (x & mask) ^ flip. Left to itself, the compiler takes one instruction for each constant.
NNCC_INLINE unsigned mask_and_flip(unsigned x, unsigned mask, unsigned flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

// The block's dynamic shared memory.
NNCC_INLINE unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return dynamic_shared;
}

// A GPU faults on a misaligned vector by itself; the cpu back end checks here.
NNCC_INLINE void expect_aligned(const void*, int) {}

// Starts to bring the cache line at this address to L2.
NNCC_INLINE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// An instruction on bytes says whether A and B are signed: this puts in a text like "u8.s8".
#define NNCC_BY_SIGNS(emit, before, bits, after, r)                         \
  if (IsSigned<A> && IsSigned<B>) emit(before "s" bits ".s" bits after, r); \
  else if (IsSigned<A>) emit(before "s" bits ".u" bits after, r);           \
  else if (IsSigned<B>) emit(before "u" bits ".s" bits after, r);           \
  else emit(before "u" bits ".u" bits after, r)

// c, plus the products of the four bytes in each word.
template <class A, class B>
NNCC_INLINE int dot_int8(unsigned a, unsigned b, int c) {
#define NNCC_DOT(form, r) asm(form " %0, %1, %2, %0;" : r(c) : "r"(a), "r"(b))
  if (Arch < 61) NNCC_UNROLL for (int n = 0; n < 32; n += 8) c += A(a >> n) * B(b >> n);
  else NNCC_BY_SIGNS(NNCC_DOT, "dp4a.", "32", "", "+r");
  return c;
}

// Two floats, rounded and clamped to bytes of type T, in the low half of a word. The low half of
// `later` moves above them. A NaN gives 0.
template <class T>
NNCC_INLINE unsigned pack_bytes(float first, float second, unsigned later) {
  const int a = __float2int_rn(second), b = __float2int_rn(first), lowest = IsSigned<T> ? -128 : 0;
  const auto byte = [&](int x) { return unsigned(min(max(x, lowest), lowest + 255)) & 255; };
  if (Arch < 72) later = later << 16 | byte(a) << 8 | byte(b);
  else if (lowest) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(later) : "r"(a), "r"(b));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(later) : "r"(a), "r"(b));
  return later;
}

// The 32-bit offset by which instructions name a place in shared memory.
NNCC_INLINE unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));  // in asm, offsets could not fold into it
}

// ---- From sm_80 on. Plans for earlier targets never call these. ----

// The larger in each half of two words. A NaN on either side is the result.
NNCC_INLINE unsigned maximum_of_halves(unsigned a, unsigned b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
NNCC_INLINE unsigned maximum_of_bfloats(unsigned a, unsigned b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Loads four 8x8 matrices of 16-bit elements; each lane points to one row of one matrix. It gets
// one word of each: the pair lane % 4 of the row lane / 4, or with `Transposes`, of that column.
template <bool Transposes>
NNCC_INLINE void ldmatrix(unsigned (&words)[4], const void* row) {
#define NNCC_LDMATRIX(form)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(shared_address(row)) : "memory")
  if (Transposes) NNCC_LDMATRIX(".trans");
  else NNCC_LDMATRIX("");
}

// c (16x8) += a times b, across a warp, for 32 bytes of K or for 16. `r` is c's kind of register.
#define NNCC_MMA(form, r)                                                                        \
  asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : r(c[0]), r(c[1]), r(c[2]), r(c[3])                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define NNCC_MMA_HALF_K(form, r)                                                        \
  asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
               : r(c[0]), r(c[1]), r(c[2]), r(c[3]) : "r"(a0), "r"(a1), "r"(b))

NNCC_INLINE void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  NNCC_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
NNCC_INLINE void mma_f16_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  NNCC_MMA_HALF_K("m16n8k8.row.col.f32.f16.f16.f32", "+f");
}
NNCC_INLINE void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  NNCC_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
NNCC_INLINE void mma_bf16_k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  NNCC_MMA_HALF_K("m16n8k8.row.col.f32.bf16.bf16.f32", "+f");
}
// It ignores the low 13 bits of each operand.
NNCC_INLINE void mma_tf32(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  NNCC_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}
// 8-bit floats, by the bits of their mantissa. CUDA 12.4 was the first to have the instruction.
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define NNCC_HAS_MMA_FLOAT8
template <int A, int B>
NNCC_INLINE void mma_float8(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if (A == 3 && B == 3) NNCC_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  else if (A == 3) NNCC_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f");
  else if (B == 3) NNCC_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f");
  else NNCC_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
}
#endif
// The accumulators wrap around.
template <class A, class B>
NNCC_INLINE void mma_int8(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  NNCC_BY_SIGNS(NNCC_MMA, "m16n8k32.row.col.s32.", "8", ".s32", "+r");
}
template <class A, class B>
NNCC_INLINE void mma_int8_k16(int (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  NNCC_BY_SIGNS(NNCC_MMA_HALF_K, "m16n8k16.row.col.s32.", "8", ".s32", "+r");
}

// To the nearest, with ties away from zero.
NNCC_INLINE unsigned round_to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800  // else those of math.cuh serve

// A NaN on either side is the result.
NNCC_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
NNCC_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Two bfloat16 numbers in one word, the first in its low bits.
NNCC_INLINE unsigned pack_bfloats(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

#endif

// ---- Instructions that earlier targets replace ----

// Two halves in one word, the first in its low bits.
NNCC_INLINE unsigned pack_halves(float first, float second) {
  unsigned pair;
  if (Arch < 80) pair = float_to_half(first) | unsigned(float_to_half(second)) << 16;
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// The same, clipped. Rounding keeps order, so it may come first, and one clip then serves both.
// The bounds are constants, so only the instructions that they need remain.
NNCC_INLINE unsigned pack_halves(float first, float second, float lowest, float highest) {
  const auto clipped = [&](float x) { return x <= lowest ? lowest : x > highest ? highest : x; };
  unsigned pair, low = pack_halves(lowest, lowest);
  if (Arch < 80) pair = pack_halves(clipped(first), clipped(second));
  else if (lowest) pair = maximum_of_halves(pack_halves(first, second), low);
  else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  if (Arch >= 80 && highest <= 65504.f) {
    asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack_halves(highest, highest)));
  }
  return pair;
}

// Starts to copy 16, 8 or 4 bytes, or to write so many zeros unless `inside`. Only the widest copy
// can bypass the L1 cache. Before sm_80 a copy goes through registers, and is done at once.
template <int Bytes = 16>
NNCC_INLINE void copy_async(void* shared, const void* global, bool inside) {
#define NNCC_COPY(form)                                                               \
  asm volatile("cp.async." form " [%0], [%1], %2, %3;" ::"r"(shared_address(shared)), \
               "l"(global), "n"(Bytes), "r"(inside ? Bytes : 0) : "memory")
  struct alignas(Bytes) Part { unsigned words[Bytes / 4]; };
  if (Arch < 80) *static_cast<Part*>(shared) = inside ? *static_cast<const Part*>(global) : Part{};
  else if (Bytes == 16) NNCC_COPY("cg.shared.global");
  else NNCC_COPY("ca.shared.global");
}

// Closes a group: the copies that this thread has started since the last one.
NNCC_INLINE void copy_commit() {
  if (Arch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups are still in flight.
// Other threads see the data only after a barrier.
template <int Pending>
NNCC_INLINE void copy_wait() {
  if (Arch >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Overlapped launches: the next kernel may start early, and until it has waited for this one it
// touches only weights. Every block of every kernel waits. Before sm_90, kernels never overlap.
NNCC_INLINE void launch_dependents() {
  if (Arch >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
NNCC_INLINE void wait_for_previous_kernel() {
  if (Arch >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A barrier for all threads of the cluster, after which they see each other's writes. Before sm_90
// a cluster is one block.
NNCC_INLINE void cluster_sync() {
  if (Arch < 90) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`. Use it only between two calls
// of cluster_sync(): before the first that block may not have started, and after the last it may
// have exited.
template <class T>
NNCC_INLINE T* cluster_peer(T* shared, int rank) {
  if (Arch >= 90) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

}  // namespace NNCC_NAMESPACE

#endif
