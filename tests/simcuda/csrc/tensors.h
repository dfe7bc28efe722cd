// The kernels that allocate, resize and copy tensors, which cannot be borrowed from the CPU.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "device.h"

namespace simcuda {

// A tensor over `storage`, for the backend `key`, that is laid out as `like` is.
inline Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A CPU tensor over a device tensor's memory, for the current kernel to read or to write.
inline Tensor host_alias(const Tensor& tensor, bool writes, const std::string& operation) {
  const Storage& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || storage.nbytes(),
              "CUDA error: an illegal memory access (freed storage in ", operation, ")");
  // Only a write may end copy-on-write.
  void* data = writes ? storage.mutable_data() : const_cast<void*>(storage.data());
  auto let_go = [](void* owner) { delete static_cast<Storage*>(owner); };
  Storage borrowed({}, storage.nbytes(), DataPtr(data, new Storage(storage), let_go, Device(kCPU)),
                   GetCPUAllocator(), /*resizable=*/true);
  touch(tensor, writes, operation);
  return tensor_over(std::move(borrowed), DispatchKey::CPU, tensor);
}

inline void resize_storage(const Storage& storage, size_t size) {
  DeviceGuard guard(storage.device());
  DataPtr fresh = device_allocator.allocate(size);
  if (storage.data() && size) memcpy(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

// Gives a tensor another layout, and more memory if that needs it.
inline void lay_out(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  size_t needed = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

inline Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                    std::optional<Device> device, std::optional<bool> pin,
                    std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                            std::optional<Layout>, std::optional<Device> device,
                            std::optional<bool> /*pin*/) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef sizes,
                            std::optional<MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    lay_out(tensor, sizes, contiguous_strides(sizes), tensor.storage_offset());
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes,
                           IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  auto dense = contiguous_strides(sizes);
  lay_out(tensor, sizes, strides.data() ? strides : IntArrayRef(dense), offset);
  return tensor;
}

inline Tensor& set_empty(Tensor& tensor) {
  DeviceGuard guard(tensor.device());
  return set_storage(tensor, Storage({}, 0, &device_allocator, true), 0, {0}, {1});
}

// Until the host waits for it, the target holds NaN.
inline void begin_download(const Tensor& target, const Tensor& source, Tick tick) {
  Tensor values = at::detail::empty_cpu(target.sizes(), target.scalar_type());
  copy_on_host(values, source);
  if (target.is_contiguous()) memset(target.data_ptr(), kNotANumber, target.nbytes());
  Lock lock(mutex);
  downloads.push_back({current_stream(), tick, target, values});
}

// A round trip through pinned memory needs no wait of the host's, if the streams are in order.
inline void deliver_downloads_for_upload(const Tensor& source) {
  Lock lock(mutex);
  for (auto& download : downloads) {
    if (download.target.is_alias_of(source) &&
        precedes(download.stream, download.tick, current_stream())) {
      copy_on_host(download.target, download.values);
    }
  }
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!to.numel()) return to;
  DeviceGuard guard(to.is_cuda() ? to.device() : from.device());
  Tick tick = launch();
  Tensor target = to.is_cuda() ? host_alias(to, true, "copy_") : to;
  Tensor source = from.is_cuda() ? host_alias(from, false, "copy_") : from;
  if (to.is_cpu()) {
    bool is_to_pinned = is_pinned(to.storage().data());
    if (is_to_pinned && non_blocking) {
      begin_download(to, source, tick);
      return to;
    }
    host_waits_for_current_stream(is_to_pinned ? "copy to pinned memory" : "copy to pageable memory");
  } else if (from.is_cpu() && non_blocking) {
    deliver_downloads_for_upload(from);
  } else if (from.is_cpu()) {
    host_waits_for_current_stream("blocking copy to the device");
  }
  copy_on_host(target, source);
  return to;
}

// The CPU's kernel would draw from the CPU's generator.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool>) {
  auto mask = input.new_empty(input.sizes(), input.options().dtype(kBool)).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

}  // namespace simcuda
