// Device memory, and the race detector.

#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <bitset>
#include <cstring>
#include <map>

#include "hollow.h"

namespace simgpu {

struct Access {
  int64_t begin, end;  // Bytes, so that slices of one batch do not collide.
  int lane;
  bool writes;
  uint64_t tick;
  std::string op;

  std::string describe() const {
    return c10::str(writes ? "write" : "read", " by ", op, " on ", lane_name(lane));
  }
};

// A copy to or from pinned memory, which the host has not waited for.
struct CopyUnderWay {
  Access access;
  std::string bytes;  // What it will write, or what it has to find.
};

struct Block {
  c10::DataPtr memory;
  int64_t size;
  int lane;  // CUDA's caching allocator hands a freed block to this lane's next request.
  std::bitset<kLanes> recorded;
  std::vector<Access> accesses;
  std::vector<CopyUnderWay> copies;
};

constexpr int kPinned = -1;  // In place of a lane.
constexpr int64_t kCapacity = int64_t(16) << 30;  // Reported, and not enforced.

auto& pinned_blocks = *new std::map<const void*, Block*>;
std::array<c10::CachingDeviceAllocator::DeviceStats, kDevices> statistics{};

void count_bytes(int lane, int64_t change) {
  auto& bytes = statistics[lane % kDevices].allocated_bytes[0];
  bytes.current += change;
  bytes.peak = std::max(bytes.peak, bytes.current);
}

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(machine.mutex);
  // torch's host allocator keeps pinned memory until the copies on it are over.
  if (block->lane == kPinned) return void(pinned_blocks.erase(block->memory.get()));
  count_bytes(block->lane, -block->size);
  for (const Access& use : block->accesses) {
    const auto done =
        std::max(machine.lanes[block->lane].done[use.lane], machine.host.done[use.lane]);
    if (use.tick > done && !block->recorded[use.lane])
      tell_later(c10::str("memory of ", lane_name(block->lane),
                          " freed, with no record_stream, during a ", use.describe()));
  }
}

Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(free_block); }

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const int lane = current_lane(current_device);
    auto* block = new Block{backing_memory(size), int64_t(size), lane};
    Lock lock(machine.mutex);
    machine.touched |= 1 << current_device;
    count_bytes(lane, block->size);
    return {block->memory.get(), block, free_block, Device(kSim, current_device)};
  }
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    Lock lock(machine.mutex);
    if (Block* block = block_of(data)) block->recorded.set(lane_of(stream));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    Lock lock(machine.mutex);
    return statistics[index_of(index)];
  }
  void resetPeakStats(DeviceIndex index) override {
    Lock lock(machine.mutex);
    auto& bytes = statistics[index_of(index)].allocated_bytes[0];
    bytes.peak = bytes.current;
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const int64_t total = hardware ? int64_t(hardware->memory) : kCapacity;
    return {std::max<int64_t>(total - getDeviceStats(index).allocated_bytes[0].current, 0), total};
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
};

Allocator& allocator = *new Allocator;

std::pair<int64_t, int64_t> bytes_of(const Tensor& tensor) {
  const int64_t begin = tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                          tensor.itemsize())};
}

// Queue one kernel, and report each earlier access that conflicts with it and may not be over.
void launch(int lane, const std::string& op, const std::vector<Use>& uses, double cost = 0) {
  std::vector<std::string> races;
  {
    Lock lock(machine.mutex);
    Clock& clock = queue(lane);
    clock.time += cost;
    const uint64_t tick = ++clock.done[lane];
    for (const auto& [tensor, writes] : uses) {
      Block* block = tensor.numel() ? block_of(tensor.storage().data_ptr()) : nullptr;
      if (!block) continue;
      const auto [begin, end] = bytes_of(tensor);
      const Access now{begin, end, lane, writes, tick, op};
      for (const Access& old : block->accesses)
        if ((old.writes || writes) && old.begin < now.end && now.begin < old.end &&
            old.tick > clock.done[old.lane])
          races.push_back(c10::str(now.describe(), " does not wait for a ", old.describe(),
                                   ", shape ", tensor.sizes()));
      // Whatever waits for this access also waits for the lane's earlier ones.
      std::erase_if(block->accesses, [&](const Access& old) {
        return old.lane == lane && old.writes == writes && now.begin <= old.begin &&
               old.end <= now.end;
      });
      block->accesses.push_back(now);
    }
  }
  for (const auto& race : races) tell(kRace, race);
}

// A CPU tensor on the same memory. With a copy, batch norm's undeclared writes would be lost.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_privateuseone()) return tensor;
  c10::Storage storage({}, tensor.storage().nbytes(),
                       c10::DataPtr(tensor.storage().mutable_data(), at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

}  // namespace simgpu
