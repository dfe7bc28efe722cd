// Every other kernel: check the arguments as CUDA's would, and run the CPU's on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "tensors.h"

namespace simcuda {

using Names = std::set<std::string_view>;

// The host needs a result of these, or the size of one.
inline const Names kWaiting = {
    "_local_scalar_dense", "_unique", "_unique2", "bincount", "equal", "masked_select",
    "nonzero", "unique_consecutive", "unique_dim", "unique_dim_consecutive"};
// These take indices from the host too. That makes it wait, and so does a mask.
inline const Names kIndexing = {"index", "index_put", "index_put_", "_index_put_impl_"};
// Other kernels take a CPU tensor without dimensions for a number.
inline const Names kWithoutHostScalars = {
    "_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_", "_fused_adagrad_",
    "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "addmm", "embedding", "gather", "index_select"};

// Replaces each tensor in `value` by `function(tensor, is_in_list)`.
template <typename Function>
void map_tensors(IValue& value, Function function) {
  auto is_tensor = [](const IValue& item) { return item.isTensor() && item.toTensor().defined(); };
  if (is_tensor(value)) {
    value = function(value.toTensor(), false);
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      if (IValue item = list.get(i); is_tensor(item)) list.set(i, function(item.toTensor(), true));
    }
    value = list;
  }
}

// One call of an operator, whose arguments are at the top of `stack`, as its results will be.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().substr(strlen("aten::"))),
        arguments_(top(op.schema().arguments().size())) {}

  void run() {
    DeviceGuard guard(take_device());
    launch();
    bool lacks_size = name_ == "repeat_interleave" && arguments_.back().isNone();
    waits_ = kWaiting.contains(name_) || lacks_size;
    for (size_t i = 0; i < arguments_.size(); i++) move_to_host(i);
    {
      impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView |
                                          autocast_dispatch_keyset);
      op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    for (const Alias& alias : aliases_) {
      if (alias.writes) follow_resize(alias);
    }
    for (IValue& result : top(op_.schema().returns().size())) {
      map_tensors(result, [&](const Tensor& tensor, bool) { return on_device(tensor); });
    }
    if (waits_) host_waits_for_current_stream(name_);
  }

 private:
  struct Alias {
    Tensor device, host;
    bool writes;
  };

  std::span<IValue> top(size_t count) { return std::span(stack_).last(count); }

  // The device that the call runs on. An argument that names it is changed to the CPU.
  Device take_device() {
    std::optional<Device> found;
    for (IValue& value : arguments_) {
      map_tensors(value, [&](const Tensor& tensor, bool) {
        if (tensor.is_cuda() && !found) found = tensor.device();
        return tensor;
      });
      if (value.isDevice() && value.toDevice().is_cuda()) {
        found = Device(kCUDA, index_of(value.toDevice()));
        value = Device(kCPU);
      }
    }
    return found.value_or(Device(kCUDA, current_device));
  }

  bool is_written(const Argument& argument) {
    if (name_ == "native_batch_norm" && argument.name().starts_with("running_")) {
      return arguments_[*op_.schema().argumentIndexWithName("training")].toBool();
    }  // whose schema does not say so
    return argument.alias_info() && argument.alias_info()->isWrite();
  }

  void move_to_host(size_t position) {
    IValue& value = arguments_[position];
    const Argument& argument = op_.schema().arguments()[position];
    if (argument.name() == "generator") {
      auto generator = value.isNone() ? default_generator(current_device) : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found '", generator.device(), "'");
      value = generator.get<DeviceGenerator>()->inner;
      return;
    }
    bool writes = is_written(argument);
    map_tensors(value, [&](const Tensor& tensor, bool is_in_list) {
      bool is_index = is_in_list && kIndexing.contains(name_);
      bool is_number =
          !tensor.dim() && !writes && !is_in_list && !kWithoutHostScalars.contains(name_);
      waits_ |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
      if (tensor.is_cpu() && (is_index || is_number)) return tensor;
      Device device(kCUDA, current_device);
      TORCH_CHECK(tensor.device() == device,
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "! (", name_, ", argument ", argument.name(), ")");
      for (const Alias& alias : aliases_) {
        if (alias.device.is_same(tensor) && alias.writes >= writes) return alias.host;
      }
      return aliases_.emplace_back(tensor, host_alias(tensor, writes, name_), writes).host;
    });
  }

  // A kernel may have given an `out=` argument another shape, or more memory.
  static void follow_resize(const Alias& alias) {
    const auto& [device, host, _] = alias;
    bool has_moved = host.storage().data() != device.storage().data();
    if (has_moved || host.sizes() != device.sizes() || host.strides() != device.strides()) {
      lay_out(device, host.sizes(), host.strides(), host.storage_offset());
    }
    if (has_moved) {
      size_t size = std::min(host.storage().nbytes(), device.storage().nbytes());
      memcpy(device.storage().mutable_data(), host.storage().data(), size);
    }
  }

  // A result is an argument, a view of one, or new.
  Tensor on_device(const Tensor& result) {
    for (const Alias& alias : aliases_) {
      if (alias.host.is_same(result)) return alias.device;
    }
    for (const Alias& alias : aliases_) {
      if (alias.host.is_alias_of(result)) {
        return tensor_over(alias.device.storage(), DispatchKey::CUDA, result);
      }
    }
    Storage storage({}, result.storage().nbytes(), &device_allocator, /*resizable=*/true);
    if (storage.nbytes()) memcpy(storage.mutable_data(), result.storage().data(), storage.nbytes());
    Tensor fresh = tensor_over(storage, DispatchKey::CUDA, result);
    touch(fresh, true, name_);
    return fresh;
  }

  const OperatorHandle& op_;
  Stack& stack_;
  const std::string name_;
  std::span<IValue> arguments_;  // until the kernel has run
  std::vector<Alias> aliases_;
  bool waits_ = false;
};

inline void run_on_host(const OperatorHandle& op, Stack* stack) { Call(op, *stack).run(); }

// For a kernel that touches no values, such as `view`.
inline void run_unchanged(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace simcuda
