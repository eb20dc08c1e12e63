// SPDX-License-Identifier: MIT-0
// Memory that shows misuse: it starts as NaN, and lies between two guards.
#ifndef NNCC_CPU_GUARDED_H
#define NNCC_CPU_GUARDED_H

#include <stdlib.h>
#include <string.h>

// Weak, so that one build of these files serves programs with and without AddressSanitizer.
extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
}

namespace nncc_cpu {

class Guarded {
 public:
  explicit Guarded(size_t bytes) : bytes_(bytes) {
    void* start;
    if (bytes > size_t(-1) / 2 || posix_memalign(&start, guard, bytes + 2 * guard)) return;
    data_ = static_cast<unsigned char*>(start) + guard;
    memset(data_, 0xff, bytes);
    arm(data_ - guard), arm(data_ + bytes);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { free(data_ ? data_ - guard : nullptr); }

  unsigned char* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  // Whether a guard was written to since the last call.
  bool overrun() {
    if (intact(data_ - guard) && intact(data_ + bytes_)) return false;
    arm(data_ - guard), arm(data_ + bytes_);
    return true;
  }

 private:
  static constexpr size_t guard = 256;
  // Reads as NaN at every width, and differs from fresh memory.
  static constexpr unsigned char low = 0xfd, high = 0xff;

  __attribute__((no_sanitize_address)) static bool intact(const unsigned char* zone) {
    unsigned char changed = 0;
    for (size_t i = 0; i < guard; i += 2) {
      changed |= (zone[i] ^ low) | (zone[i + 1] ^ high);
    }
    return !changed;
  }

  static void arm(unsigned char* zone) {
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(zone, guard);
    for (size_t i = 0; i < guard; i += 2) zone[i] = low, zone[i + 1] = high;
    if (__asan_poison_memory_region) __asan_poison_memory_region(zone, guard);
  }

  unsigned char* data_ = nullptr;
  size_t bytes_;
};

}  // namespace nncc_cpu

#endif
