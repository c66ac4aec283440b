// Every operator runs the CPU's kernel at once, and is written down as a launch on its stream.

#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "generators.h"
#include "host.h"

namespace simgpu {

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize_to(const Tensor& self, c10::IntArrayRef size,
                        std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(self.device());  // The CPU's kernel asks the storage's own allocator.
  return at::native::resize_(self, size, format);
}

void record_stream(Tensor& self, Stream stream) {
  allocator.recordStream(self.storage().data_ptr(), stream);
}

// Apply `change` to the tensors in an argument or a result.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// Whether the host has to see a result before it can go on: a number, or an output's shape.
bool needs_values(const c10::OperatorHandle& op) {
  if (op.schema().name() == "aten::index") return false;  // A mask goes through nonzero first.
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// If the operator would write a hollow tensor, replace its arguments on the stack with results that
// have only a shape, and return true. Counts and comparisons are left for the CPU's kernel.
bool skip_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                 const std::vector<Use>& uses, const std::vector<Tensor>& views) {
  if (std::ranges::none_of(views, is_hollow) || needs_values(op)) return false;
  const size_t arguments = op.schema().arguments().size();

  torch::jit::Stack results;
  for (size_t i = 0; i < uses.size(); ++i)
    if (uses[i].writes) results.push_back(views[i]);
  if (results.empty()) {
    for (const c10::IValue& argument : torch::jit::last(*stack, arguments))
      results.push_back(map_tensors(argument, [](const Tensor& tensor) -> Tensor {
        return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(),
                                              tensor.scalar_type());
      }));
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &results);
  }

  bool writes_hollow = false;  // An `out` argument that is yet to be resized is not hollow.
  for (const c10::IValue& result : results)
    map_tensors(result, [&](const Tensor& tensor) {
      writes_hollow |= is_hollow(tensor);
      return tensor;
    });
  if (!writes_hollow) return false;
  torch::jit::drop(*stack, arguments);
  stack->insert(stack->end(), results.begin(), results.begin() + op.schema().returns().size());
  return true;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  spend_host_time();
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const size_t first = stack->size() - schema.arguments().size();

  std::optional<Device> device;
  for (size_t i = first; i < stack->size(); ++i)
    map_tensors((*stack)[i], [&](const Tensor& tensor) {
      if (!device && tensor.is_privateuseone()) device = tensor.device();
      return tensor;
    });
  for (size_t i = first; i < stack->size(); ++i)
    if ((*stack)[i].isDevice()) {
      device = device.value_or(Device(kSim, index_of((*stack)[i].toDevice().index())));
      (*stack)[i] = Device(at::kCPU);
    }
  TORCH_CHECK(device, "simgpu cannot tell on which device to run ", name);

  std::vector<Use> uses;
  std::vector<Tensor> views;  // One for each of `uses`.
  for (size_t i = first; i < stack->size(); ++i) {
    const auto& argument = schema.arguments()[i - first];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    if (name == "aten::native_batch_norm" && argument.name().starts_with("running_"))
      writes = (*stack)[first + *schema.argumentIndexWithName("training")].toBool();
    if (argument.name() == "generator")
      (*stack)[i] = on_host((*stack)[i].toOptional<at::Generator>(), *device);
    const bool indices = (*stack)[i].isOptionalTensorList();
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      // CUDA, too, takes scalars and indices from the CPU.
      if (tensor.is_cpu() && !writes && (tensor.dim() == 0 || indices)) return tensor;
      TORCH_CHECK(tensor.device() == *device,
                  "Expected all tensors to be on the same device, but found at least "
                  "two devices, ",
                  *device, " and ", tensor.device(), "! (in ", name, ")");
      uses.push_back({tensor, writes});
      return views.emplace_back(on_host(tensor));
    });
  }

  if (!skip_kernel(op, stack, uses, views))
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (size_t i = 0; i < views.size(); ++i) {  // The kernel may have resized an `out` argument.
    const Tensor &tensor = uses[i].tensor, &view = views[i];
    const bool moved = view.storage().data() != tensor.storage().data();
    if (!moved && view.sizes() == tensor.sizes() && view.strides() == tensor.strides()) continue;
    const Tensor values = view.clone();  // The view may point to memory that resizing frees.
    resize_to(tensor, view.sizes(), std::nullopt);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    if (!is_hollow(tensor)) on_host(tensor).copy_(values);
  }
  for (size_t i = first; i < stack->size(); ++i) {
    const auto* alias = schema.returns()[i - first].alias_info();
    TORCH_CHECK(!alias || alias->isWrite(), "simgpu has no kernel for the view ", name);
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (size_t j = 0; j < views.size(); ++j)
        if (alias && views[j].is_same(result)) return uses[j].tensor;
      Tensor made =
          empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
      if (!result.is_meta() && !is_hollow(made)) on_host(made).copy_(result);
      uses.push_back({made, true});
      return made;
    });
  }

  const int lane = current_lane(device->index());
  launch(lane, name, uses, kernel_time(name, uses));
  if (needs_values(op))
    host_waits(end_of(lane), name == "aten::_local_scalar_dense" ? "item" : name);
}

// CUDA also counts integers, as mixtures of experts ask it to.
Tensor histogram(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  Tensor counts = at::empty({bins}, self.options().dtype(at::kDouble));
  return at::histc_out(counts, self.to(at::kDouble), bins, min, max).to(self.scalar_type());
}

// With `hardware`, attention is one fused kernel, as on CUDA.
int64_t choose_attention(const Tensor&, const Tensor&, const Tensor&, const std::optional<Tensor>&,
                         double, bool, std::optional<double>, bool) {
  return int64_t(hardware ? at::SDPBackend::flash_attention : at::SDPBackend::math);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_to);
  m.impl("record_stream", record_stream);
  m.impl("histc", histogram);
  // These touch no values, so the CPU's kernels serve as they are.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  // It takes no generator, but draws through `bernoulli_`, which gets the device's.
  m.impl("native_dropout", at::native::native_dropout_cpu);
  // torch's defaults for these come before a fallback, and refuse, warn or round in another way.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "mse_loss", "smooth_l1_loss"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace simgpu
