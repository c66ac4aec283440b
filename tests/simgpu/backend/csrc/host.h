// The host's side: its waits, and pinned memory.
//
// A non-blocking copy changes pinned memory as late as it could on a GPU: once the host has waited
// for it. Until then the host reads the old bytes, which in new memory are NaN or -1.

#pragma once

#include "memory.h"
#include "threads.h"

namespace simgpu {

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return c10::GetCPUAllocator()->allocate(0);
    auto* block = new Block{backing_memory(size), int64_t(size), kPinned};
    if (!hardware) std::memset(block->memory.get(), 0xFF, size);
    Lock lock(machine.mutex);
    pinned_blocks[block->memory.get()] = block;
    return {block->memory.get(), block, free_block, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

PinnedAllocator& pinned_allocator = *new PinnedAllocator;

char* start_of(Block& block, const Access& access) {
  return static_cast<char*>(block.memory.get()) + access.begin;
}

// End the block's copies that are over at `clock`. Needs the lock.
void finish_copies(Block& block, const Clock& clock) {
  std::erase_if(block.copies, [&](const CopyUnderWay& copy) {
    const auto& [access, bytes] = copy;
    if (access.tick > clock.done[access.lane]) return false;
    if (access.writes)
      bytes.copy(start_of(block, access), bytes.size());
    else if (std::memcmp(start_of(block, access), bytes.data(), bytes.size()))
      tell_later(c10::str("the host changed pinned memory during a ", access.describe()));
    return true;
  });
}

void finish_copies(const Clock& clock) {
  for (auto& [_, block] : pinned_blocks) finish_copies(*block, clock);
}

void host_waits(Clock until, const std::string& why) {
  wait_until(until.time);
  host_time = std::max(host_time, std::exchange(until.time, 0));
  {
    Lock lock(machine.mutex);
    machine.host.join(until);
    finish_copies(machine.host);
  }
  tell(kSync, why);
}

}  // namespace simgpu
