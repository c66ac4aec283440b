// What a kernel and a copy cost on real hardware. All times are in seconds.

#pragma once

#include <optional>

#include "clocks.h"

namespace simgpu {

// The fields of `Hardware` in hardware.py, in the same order.
struct Hardware {
  double flops, bandwidth, link, memory, kernel, copy_latency, host_forward, host_backward;
};

std::optional<Hardware> hardware;  // Without it, only `spend` and the given copy times count.

// An argument or a result of a kernel.
struct Use {
  Tensor tensor;
  bool writes;
};

// `uses` has the operator's tensor arguments in order, and then its results.
double flops_of(const std::string& op, const std::vector<Use>& uses) {
  if (op == "aten::mm" || op == "aten::bmm" || op == "aten::addmm" || op == "aten::baddbmm") {
    const bool has_bias = op == "aten::addmm" || op == "aten::baddbmm";
    return 2.0 * uses.back().tensor.numel() * uses[has_bias].tensor.size(-1);
  }
  if (op.starts_with("aten::_scaled_dot_product")) {
    constexpr double kEfficiency = 0.6;  // Fused attention's rate, against a matrix product's.
    const bool backward = op.ends_with("backward");  // Its first argument is the gradient.
    const Tensor &query = uses[backward].tensor, &key = uses[backward + 1].tensor;
    const int products = backward ? 5 : 2;
    const double unmasked = query.size(-2) == key.size(-2) ? 0.5 : 1;  // Taken to be causal.
    return 2.0 * products * unmasked * query.numel() * key.size(-2) / kEfficiency;
  }
  return 0;
}

double traffic_of(const std::string& op, const std::vector<Use>& uses) {
  const bool reads_few_rows = op == "aten::index_select" || op == "aten::nll_loss_forward";
  double bytes = 0;
  for (const auto& [tensor, writes] : uses)
    if (writes || !reads_few_rows)  // An expanded tensor is larger than its storage.
      bytes += std::min(tensor.nbytes(), tensor.storage().nbytes());
  return bytes;
}

// A roofline with no cache, so each micro-batch pays for reading the weights.
double kernel_time(const std::string& op, const std::vector<Use>& uses) {
  if (!hardware) return 0;
  return hardware->kernel +
         std::max(flops_of(op, uses) / hardware->flops, traffic_of(op, uses) / hardware->bandwidth);
}

double link_time(const Tensor& copied) {
  return hardware ? hardware->copy_latency + copied.nbytes() / hardware->link : 0;
}

}  // namespace simgpu
