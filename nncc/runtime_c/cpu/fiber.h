// SPDX-License-Identifier: MIT-0
// A stack, and the switch from one to another. swapcontext would make a system call each time.
#ifndef NNCC_CPU_FIBER_H
#define NNCC_CPU_FIBER_H

#include <stdio.h>
#include <sys/mman.h>

#include "guarded.h"

extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
// Pushes the registers that a call preserves, and pops those of the stack `to`.
__attribute__((visibility("hidden"))) void nncc_cpu_switch(void** from, void* to);
}

asm(".pushsection .text\n"
    ".p2align 4\n"
    ".globl nncc_cpu_switch\n"
    ".hidden nncc_cpu_switch\n"
    ".type nncc_cpu_switch, %function\n"
    "nncc_cpu_switch:\n"
#if defined(__x86_64__)
#define NNCC_CPU_FRAME_WORDS 8  // six registers, where to resume, and a caller that is not there
#define NNCC_CPU_RESUME_WORD 6
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    // Not `ret`, which is predicted to go where the fiber that was left would have gone.
    "pop %rax; jmp *%rax\n"
#elif defined(__aarch64__)
#define NNCC_CPU_FRAME_WORDS 20
#define NNCC_CPU_RESUME_WORD 1
    "stp x29, x30, [sp, -160]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]\n"
    "stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]\n"
    "stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]\n"
    "stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]\n"
    "mov x2, sp; str x2, [x0]; mov sp, x1\n"
    "ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]\n"
    "ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]\n"
    "ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]\n"
    "ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x29, x30, [sp], 160\n"
    "ret\n"
#else
#error "the cpu back end runs on x86-64 and aarch64"
#endif
    ".popsection");

#pragma GCC visibility push(hidden)
namespace nncc_cpu {

struct Fiber {
  void* resume = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  bool owns_stack = false;

  // Stands for the host thread's own stack.
  Fiber() = default;

  // The `number`th fiber of a host thread. `main` calls `entered` first, and never returns.
  Fiber(void (*main)(), size_t number) : stack_bytes(512 << 10), owns_stack(true) {
    void* const memory = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) perror("nncc cpu: cannot map a stack"), abort();
    madvise(memory, stack_bytes, MADV_NOHUGEPAGE);
    // Mappings are scarce and every thread runs the same code, so only the first have a guard.
    if (number < 32) mprotect(memory, 64 << 10, PROT_NONE);
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    char* const top = static_cast<char*>(memory) + stack_bytes - number % 64 * 576;
    void** const frame = reinterpret_cast<void**>(top) - NNCC_CPU_FRAME_WORDS;
    frame[NNCC_CPU_RESUME_WORD] = reinterpret_cast<void*>(main);
    stack = memory, resume = frame;
  }

  Fiber(const Fiber&) = delete;

  ~Fiber() {
    if (!owns_stack) return;
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack, stack_bytes);
    munmap(const_cast<void*>(stack), stack_bytes);
  }

  void switch_to(Fiber& next) {
    if (!__sanitizer_start_switch_fiber) return nncc_cpu_switch(&resume, next.resume);
    announce_switch_to(next);
  }

  // Tells AddressSanitizer that a switch is over, and learns from it which stack was left.
  static void entered(void* fake_stack = nullptr) {
    if (!__sanitizer_finish_switch_fiber) return;
    __sanitizer_finish_switch_fiber(fake_stack, &left()->stack, &left()->stack_bytes);
  }

 private:
  // Never inlined, since an idle fiber may resume on another host thread.
  __attribute__((noinline)) static Fiber*& left() {
    static __thread Fiber* fiber;
    asm volatile("");
    return fiber;
  }

  __attribute__((noinline, no_sanitize_address)) void announce_switch_to(Fiber& next) {
    void* fake_stack;
    left() = this;
    __sanitizer_start_switch_fiber(&fake_stack, next.stack, next.stack_bytes);
    nncc_cpu_switch(&resume, next.resume);
    entered(fake_stack);
  }
};

}  // namespace nncc_cpu
#pragma GCC visibility pop

#endif
