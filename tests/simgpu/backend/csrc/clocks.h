// Virtual time, and the order between streams.

#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

namespace simgpu {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;
constexpr int kPool = 32;  // As in torch.cuda, the 33rd new stream is the first one again.
constexpr int kLanes = kDevices * (1 + kPool);  // A lane is one stream of one device.

// A point in a lane's queue: when it is reached, and how much of each lane is then sure to be done.
struct Clock {
  double time = 0;
  std::array<uint64_t, kLanes> done{};

  void join(const Clock& other) {
    time = std::max(time, other.time);
    for (int lane = 0; lane < kLanes; ++lane) done[lane] = std::max(done[lane], other.done[lane]);
  }
};

enum Kind { kSync, kRace, kLateRace };
using Listener = void (*)(int kind, const char* text);

struct Machine {
  std::mutex mutex;
  std::array<Clock, kLanes> lanes;
  Clock host;  // What any thread has waited for. Its time stays 0; see `host_time`.
  double now = 0;  // The time that every thread has reached. See threads.h.
  std::array<int, kDevices> streams_made{};
  std::vector<std::string> late_races;  // Found where Python cannot be called, as in a destructor.
  std::atomic<Listener> listener{nullptr};
  std::atomic<int> touched{0};  // A bit for each device on which CUDA would make a context.
  std::atomic<int> side_copies{0};
  double copy_time = 0, host_copy_time = 0;
};

Machine& machine = *new Machine;  // Never destroyed, since tensors may die after the statics.
using Lock = std::lock_guard<std::mutex>;

thread_local DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kDevices> current_streams{};
thread_local double host_time = 0;  // A wait holds up only the thread that waits.

DeviceIndex index_of(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "sim error: invalid device ordinal ", int(index));
  return index < 0 ? current_device : index;
}

int lane_of(Stream stream) { return stream.id() * kDevices + index_of(stream.device_index()); }
int current_lane(DeviceIndex index) { return current_streams[index] * kDevices + index; }

std::string lane_name(int lane) {
  const int id = lane / kDevices;
  return c10::str("sim:", lane % kDevices, id ? c10::str(" stream ", id) : " default stream");
}

// The lane's clock, for work that this thread queues now. Needs the lock.
Clock& queue(int lane) {
  machine.touched |= 1 << lane % kDevices;
  Clock& clock = machine.lanes[lane];
  clock.join(machine.host);
  clock.time = std::max({clock.time, host_time, machine.now});
  return clock;
}

// The listener takes the GIL, so this must be called without the lock.
void tell(Kind kind, const std::string& text) {
  if (Listener listener = machine.listener) listener(kind, text.c_str());
}

// Needs the lock.
void tell_later(std::string race) {
  if (machine.listener) machine.late_races.push_back(std::move(race));
}

// When the work queued so far on every `step`th lane will be over.
Clock end_of(int first, int step = kLanes) {
  Lock lock(machine.mutex);
  Clock end;
  for (int lane = first; lane < kLanes; lane += step) end.join(machine.lanes[lane]);
  return end;
}

}  // namespace simgpu
