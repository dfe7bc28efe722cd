// The order between streams, and between them and the host.
//
// Every kernel runs at once, in the calling thread. Vector clocks record which of that order a GPU
// would have guaranteed: a stream's clock has, for each stream, the last kernel that it waits for.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <map>
#include <vector>

#include "state.h"

namespace simcuda {
using at::Tensor;

using Tick = int64_t;  // a kernel's number on its stream
using Clock = std::map<StreamId, Tick>;

inline auto& stream_clocks = *new std::map<StreamId, Clock>;
inline auto& host_clock = *new Clock;  // what the host has waited for precedes all later kernels

inline void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

inline Clock clock_of(StreamId stream) {
  Lock lock(mutex);
  return stream_clocks[stream];
}

// Counts a kernel on the current stream, and returns its number.
inline Tick launch() {
  Lock lock(mutex);
  return ++stream_clocks[current_stream()][current_stream()];
}

// Whether kernel `tick` of stream `earlier` is sure to end before the next one of `later` begins.
inline bool precedes(StreamId earlier, Tick tick, StreamId later) {
  return earlier == later || std::max(stream_clocks[later][earlier], host_clock[earlier]) >= tick;
}

// A copy between host tensors that neither autograd nor a dispatch mode sees.
inline void copy_on_host(const Tensor& to, const Tensor& from) {
  impl::ExcludeDispatchKeyGuard unseen(
      autograd_dispatch_keyset_with_ADInplaceOrView |
      DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot}));
  to.copy_(from);
}

// An asynchronous copy into pinned memory. Its values arrive once the host has waited for it.
struct Download {
  StreamId stream;
  Tick tick;
  Tensor target, values;
};
inline auto& downloads = *new std::vector<Download>;

// The host has learnt that everything up to `finished` is done.
inline void advance_host(const Clock& finished) {
  std::vector<Download> arrived;
  {
    Lock lock(mutex);
    merge(host_clock, finished);
    std::erase_if(downloads, [&](const Download& download) {
      if (host_clock[download.stream] < download.tick) return false;
      arrived.push_back(download);
      return true;
    });
  }
  for (auto& download : arrived) copy_on_host(download.target, download.values);
}

inline void host_waits(const Clock& until, const std::string& why) {
  advance_host(until);
  report("wait", why);
}

// A GPU may be any distance behind the host, so work counts as done only once the host has waited
// for it. Asking again and again is a way of waiting.
inline bool has_finished(const Clock& work) {
  constexpr int kPatience = 1000;
  static thread_local Clock last_asked;
  static thread_local int times = 0;
  {
    Lock lock(mutex);
    auto is_known = [](const auto& entry) { return host_clock[entry.first] >= entry.second; };
    if (std::ranges::all_of(work, is_known)) return true;
  }
  times = work == std::exchange(last_asked, work) ? times + 1 : 0;
  if (times == kPatience) host_waits(work, "polling");
  return times >= kPatience;
}

inline void host_waits_for_current_stream(const std::string& why) {
  host_waits(clock_of(current_stream()), why);
}

}  // namespace simcuda
