// The interfaces through which torch asks a backend about devices, streams, events and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace simcuda {

inline DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : current_device;
}

// An event is a copy of its stream's clock.
struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, index_of(device)), id);
  }
  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_of(device);
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<StreamId> count = 0;
    return stream(device, ++count);
  }
  Stream getStreamFromGlobalPool(Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& user) const override {
    record_stream(data, user.id());
  }

  void record(void** event, const Stream& on, DeviceIndex, EventFlag) const override {
    if (!*event) *event = new Clock;
    clock(*event) = clock_of(on.id());
  }
  void block(void* event, const Stream& waiting) const override {
    Lock lock(mutex);
    if (event) merge(stream_clocks[waiting.id()], clock(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }

  bool queryEvent(void* event) const override { return !event || has_finished(clock(event)); }
  bool queryStream(const Stream& asked) const override { return has_finished(clock_of(asked.id())); }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(clock(event), "Event.synchronize");
  }
  void synchronizeStream(const Stream& awaited) const override {
    host_waits(clock_of(awaited.id()), "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex) const override {
    Clock all;
    {
      Lock lock(mutex);
      for (auto& [_, each] : stream_clocks) merge(all, each);
    }
    host_waits(all, "synchronize");
  }
};

// A CPU generator in disguise. As on a GPU, a seed gives other numbers than it does on the CPU.
struct DeviceGenerator : GeneratorImpl {
  static constexpr uint64_t kSalt = 0x5bd1e995;
  at::Generator inner = at::detail::createCPUGenerator();

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return inner.current_seed() ^ kSalt; }
  uint64_t seed() override { return inner.seed() ^ kSalt; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override {
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(DeviceIndex index) {
  static auto& generators = *new std::map<DeviceIndex, at::Generator>;
  Lock lock(mutex);
  if (index < 0) index = current_device;
  if (!generators.contains(index)) generators[index] = at::make_generator<DeviceGenerator>(index);
  return generators[index];
}

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return simcuda::current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

}  // namespace simcuda
