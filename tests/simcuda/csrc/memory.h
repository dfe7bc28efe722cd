// The device's memory and pinned host memory, and the detector of races between streams.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/Allocator.h>

#include <cstring>
#include <set>

#include "streams.h"

namespace simcuda {

constexpr size_t kAlignment = 64;
constexpr int kNotANumber = 0xff;  // in every floating-point type, bytes of this make a NaN

// In bytes. Python reads and writes these directly.
struct Usage {
  int64_t held = 0, peak = 0, capacity = INT64_MAX;
};
inline Usage usage;

// One kernel's use of the bytes from `begin` to `end` of a block.
struct Access {
  StreamId stream;
  Tick tick;
  size_t begin, end;
  bool writes;
  std::string operation;

  bool precedes_next_on(StreamId later) const { return precedes(stream, tick, later); }
  bool overlaps(const Access& other) const { return begin < other.end && other.begin < end; }
  bool is_inherited() const { return end == SIZE_MAX; }
};

struct Block {
  size_t size;
  StreamId stream;              // the one that was current when it was allocated
  std::set<StreamId> recorded;  // by `Tensor.record_stream`
  std::vector<Access> accesses;
};
inline auto& blocks = *new std::map<const void*, Block>;

// torch's caching allocator hands a freed block at once to the next request on the block's stream.
// So each new block there inherits the accesses that other streams may not have finished.
inline auto& unfinished_in_freed_blocks = *new std::map<StreamId, std::vector<Access>>;

// Whether a later access can find no race with `earlier` that it would not also find with `now`.
inline bool supersedes(const Access& now, const Access& earlier) {
  bool covers = now.begin <= earlier.begin && earlier.end <= now.end;
  return covers && (now.writes || (!earlier.writes && earlier.stream == now.stream));
}

// Records that the current kernel uses a tensor. It is a race if another stream has used the same
// bytes, one of the two writes, and nothing orders them.
inline void touch(const Tensor& tensor, bool writes, const std::string& operation) {
  std::string race;
  {
    Lock lock(mutex);
    auto block = blocks.find(tensor.storage().data());
    if (block == blocks.end() || !tensor.numel()) return;
    StreamId stream = current_stream();
    size_t begin = tensor.storage_offset() * tensor.itemsize();
    size_t end = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    Access now{stream, stream_clocks[stream][stream], begin, end, writes, operation};
    std::erase_if(block->second.accesses, [&](const Access& earlier) {
      if (host_clock[earlier.stream] >= earlier.tick) return true;
      if (!now.overlaps(earlier)) return false;
      if (earlier.precedes_next_on(stream)) return supersedes(now, earlier);
      if (writes || earlier.writes) {
        race = str(operation, " on stream ", stream, " against ", earlier.operation, " on stream ",
                   earlier.stream);
      }
      return false;
    });
    block->second.accesses.push_back(now);
  }
  if (!race.empty()) report("race", race);
}

inline void* aligned(size_t size) {
  void* data = aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
  TORCH_CHECK(data, "the host has no memory left for the simulated GPU");
  return data;
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    void* data = nullptr;
    if (size) {
      TORCH_CHECK_WITH(OutOfMemoryError, usage.held + int64_t(size) <= usage.capacity,
                       "CUDA out of memory. Tried to allocate ", size, " bytes.");
      data = memset(aligned(size), kNotANumber, size);
      StreamId stream = current_stream();
      auto& inherited = unfinished_in_freed_blocks[stream];
      std::erase_if(inherited, [&](const Access& access) { return access.precedes_next_on(stream); });
      blocks[data] = {size, stream, {}, inherited};
      usage.peak = std::max(usage.peak, usage.held += size);
    }
    return {data, data, release, Device(kCUDA, current_device)};
  }

  static void release(void* data) {
    Lock lock(mutex);
    auto node = blocks.extract(data);
    if (node.empty()) return;
    const Block& block = node.mapped();
    usage.held -= block.size;
    for (const Access& access : block.accesses) {
      bool is_safe = access.precedes_next_on(block.stream) || block.recorded.contains(access.stream);
      if (is_safe || access.is_inherited()) continue;
      unfinished_in_freed_blocks[block.stream].push_back(
          {access.stream, access.tick, 0, SIZE_MAX, true, access.operation + " in freed memory"});
    }
    free(data);
  }

  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline auto& device_allocator = *new DeviceAllocator;

inline void record_stream(const DataPtr& data, StreamId stream) {
  Lock lock(mutex);
  if (auto block = blocks.find(data.get()); block != blocks.end()) {
    block->second.recorded.insert(stream);
  }
}

inline auto& pinned_sizes = *new std::map<const char*, size_t>;

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    void* data = aligned(size);
    pinned_sizes[static_cast<char*>(data)] = size;
    return {data, data, release, Device(kCPU)};
  }

  static void release(void* data) {
    Lock lock(mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    free(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline auto& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto after = pinned_sizes.upper_bound(static_cast<const char*>(data));
  if (after == pinned_sizes.begin()) return false;
  auto [start, size] = *std::prev(after);
  return data <= start + size;
}

}  // namespace simcuda
