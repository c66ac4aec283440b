// A device's generator is one of the CPU's under another name.

#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "clocks.h"

namespace simgpu {

struct Generator final : c10::GeneratorImpl {
  at::Generator cpu;

  Generator(DeviceIndex index, at::Generator cpu)
      : GeneratorImpl(Device(kSim, index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        cpu(std::move(cpu)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { cpu.set_offset(offset); }
  uint64_t get_offset() const override { return cpu.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    cpu.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(device().index(), cpu.clone()); }
};

auto& default_generators = *new std::array<at::Generator, kDevices>;

// The generator for the CPU's kernel, given an operator's `generator` argument.
at::Generator on_host(const std::optional<at::Generator>& given, Device device) {
  const at::Generator& generator = given ? *given : default_generators[device.index()];
  TORCH_CHECK(generator.device().type() == kSim,
              "Expected a 'sim' device type for generator but found '", generator.device(), "'");
  return generator.get<Generator>()->cpu;
}

}  // namespace simgpu
