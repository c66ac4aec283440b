// With `hardware`, floating-point tensors are hollow: they are never written, and read as zeros.
// They then take address space but no memory or arithmetic, so a model can have its real size.

#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "hardware.h"

namespace simgpu {

// A single number stays real, since programs branch on those.
bool is_hollow(const Tensor& tensor) {
  return hardware && tensor.is_floating_point() && tensor.numel() > 1;
}

// The host's memory behind a block of a device's memory, or of pinned memory.
c10::DataPtr backing_memory(size_t size) {
  if (!hardware) return c10::GetCPUAllocator()->allocate(size);
  constexpr size_t kLeastMapped = 16 << 10;  // A process may have only so many mappings.
  if (size < kLeastMapped) {
    void* zeros = std::calloc(std::max<size_t>(size, 1), 1);
    return {zeros, zeros, std::free, at::kCPU};
  }
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(pages != MAP_FAILED, "simgpu could not map ", size, " bytes");
  return c10::InefficientStdFunctionContext::makeDataPtr(
      pages, [size](void* start) { munmap(start, size); }, at::kCPU);
}

}  // namespace simgpu
