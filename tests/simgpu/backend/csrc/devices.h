// Devices, streams and events. Autograd, torch.Stream and torch.accelerator all come through here.

#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/DeviceGuard.h>

#include "generators.h"
#include "host.h"

namespace simgpu {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(Device device) const override {
    current_device = index_of(device.index());
    machine.touched |= 1 << current_device;  // Since CUDA 12, cudaSetDevice makes a context.
  }
  // A guard's way back, on which torch takes care not to make a context.
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    if (device != before) setDevice(device);
    return before;
  }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kSim, index_of(device.index())), id);
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    Lock lock(machine.mutex);
    return stream(device, 1 + machine.streams_made[index_of(device.index())]++ % kPool);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(),
                  std::exchange(current_streams[index_of(next.device_index())], next.id()));
  }

  void record(void** event, const Stream& on, DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == on.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(on.device_index()), ".");
    Lock lock(machine.mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = queue(lane_of(on));
  }
  void block(void* event, const Stream& on) const override {
    Lock lock(machine.mutex);
    if (event) queue(lane_of(on)).join(*static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    const double time = static_cast<Clock*>(end)->time - static_cast<Clock*>(start)->time;
    return hardware ? 1e3 * time : time;  // CUDA's events give milliseconds.
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& on) const override {
    allocator.recordStream(data, on);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(*static_cast<Clock*>(event), "Event.synchronize");
  }
  void synchronizeStream(const Stream& on) const override {
    host_waits(end_of(lane_of(on)), "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex index) const override {
    host_waits(end_of(index_of(index), kDevices), "synchronize");
  }
  // Virtual time does not pass while the host polls, so a query has to count as a wait.
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const Stream& on) const override { return synchronizeStream(on), true; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current_device; }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(machine.mutex);
    return pinned_blocks.contains(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[index_of(index)];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index_of(index), at::detail::createCPUGenerator());
  }
};

}  // namespace simgpu
