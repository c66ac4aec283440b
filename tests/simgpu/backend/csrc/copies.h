// The order of CUDA's copies, as in ATen/native/cuda/Copy.cu.

#pragma once

#include <torch/library.h>

#include "host.h"

namespace simgpu {

// Only the simulator's own memory can be hollow. Pageable memory gets the zeros.
bool stays_unwritten(const Tensor& to) {
  return is_hollow(to) && block_of(to.storage().data_ptr());
}

void copy_values(const Tensor& from, const Tensor& to) {
  if (!stays_unwritten(to)) on_host(to).copy_(on_host(from));
}

// It runs on the source's current stream, with a barrier each way to the target's.
void copy_between_devices(const Tensor& from, const Tensor& to) {
  const int lane = current_lane(from.device().index()), other = current_lane(to.device().index());
  const auto wait = [](int waiter, int awaited) {
    Lock lock(machine.mutex);
    queue(waiter).join(queue(awaited));
  };
  copy_values(from, to);
  wait(lane, other);
  launch(lane, c10::str("copy to ", to.device()), {{from, false}, {to, true}},
         machine.copy_time + link_time(to));
  wait(other, lane);
  machine.side_copies += lane >= kDevices;
}

void copy_with_host(const Tensor& from, const Tensor& to, bool non_blocking) {
  const bool writes = to.is_cpu();
  const Tensor &host = writes ? to : from, &device = writes ? from : to;
  const int lane = current_lane(device.device().index());
  const std::string op = writes ? "copy to the CPU" : "copy from the CPU";
  launch(lane, op, {{from, false}, {to, true}}, machine.host_copy_time + link_time(to));

  const Clock queued = end_of(lane);
  Block* pinned = block_of(host.storage().data_ptr());
  if (pinned) {
    Lock lock(machine.mutex);
    finish_copies(*pinned, queued);  // The stream sees what it has waited for.
  }
  // A tensor with gaps goes through a temporary one, which is pageable.
  if (!non_blocking || !pinned || !host.is_non_overlapping_and_dense()) {
    copy_values(from, to);
    return host_waits(queued, non_blocking ? op + ", in pageable memory" : op);
  }

  if (stays_unwritten(to)) return;
  const auto [begin, end] = bytes_of(host);
  const Access access{begin, end, lane, writes, queued.done[lane], op};
  char* memory = start_of(*pinned, access);
  std::string bytes(memory, end - begin);
  copy_values(from, to);
  Lock lock(machine.mutex);
  if (writes) std::swap_ranges(bytes.begin(), bytes.end(), memory);  // Hold the new values back.
  pinned->copies.push_back({access, std::move(bytes)});
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  spend_host_time();
  if (!to.numel()) return to;
  if (from.is_cpu() || to.is_cpu()) {
    copy_with_host(from, to, non_blocking);
  } else if (from.device() != to.device()) {
    copy_between_devices(from, to);
  } else {
    copy_values(from, to);
    const std::vector<Use> uses{{from, false}, {to, true}};
    const std::string op = "aten::copy_";
    launch(current_lane(to.device().index()), op, uses, kernel_time(op, uses));
  }
  return to;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_copy_from", copy_from); }

}  // namespace simgpu
