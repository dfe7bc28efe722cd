// What all parts of the simulator share: one lock, each thread's device and streams, and the log.
//
// Global containers are allocated and never destroyed, since tensors outlive static destructors.
#pragma once

#include <c10/core/Stream.h>

#include <mutex>
#include <string>

namespace simcuda {
using namespace c10;

constexpr int kMostDevices = 16;

// It is never held while Python is called, which would deadlock against the GIL.
inline auto& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline int device_count = 0;
inline thread_local DeviceIndex current_device = 0;  // as in CUDA, a new thread starts on device 0
inline thread_local StreamId current_streams[kMostDevices] = {};  // 0 is the default stream

inline StreamId current_stream() { return current_streams[current_device]; }

// Python sets this, and adds its own stack to each report.
using Reporter = void (*)(const char* kind, const char* what);
inline Reporter reporter = nullptr;

inline void report(const char* kind, const std::string& what) {
  if (reporter) reporter(kind, what.c_str());
}

}  // namespace simcuda
