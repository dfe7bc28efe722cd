// Registers the simulator under torch's CUDA dispatch key, which a CPU build leaves empty, and
// gives Python its entry points. The parts are headers because torch's own take most of the time
// to compile, and so are best read once.
#include <pthread.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "fallback.h"

namespace simcuda {

// A collective's handle. As with NCCL, waiting holds back the current stream, and not the host.
struct Work : c10d::Work {
  explicit Work(std::vector<Tensor> results) : results(std::move(results)) {}

  bool isCompleted() override { return true; }
  std::vector<Tensor> result() override { return results; }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    Lock lock(mutex);
    merge(stream_clocks[current_stream()], clock);
    return true;
  }
  intrusive_ptr<ivalue::Future> getFuture() override {
    wait({});
    auto future = make_intrusive<ivalue::Future>(ListType::create(TensorType::get()));
    future->markCompleted(IValue(results));
    return future;
  }

  const Clock clock = clock_of(current_stream());
  const std::vector<Tensor> results;
};

// DDP asserts that its device has a timer.
struct Timer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};

torch::Library& cuda_kernels() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  return library;
}

TORCH_LIBRARY(simcuda, library) {
  library.def("host_alias", [](const Tensor& tensor, bool writes) {
    DeviceGuard guard(tensor.device());
    launch();
    return host_alias(tensor, writes, "a collective");
  });
  library.def("work", [](std::vector<Tensor> results) -> intrusive_ptr<c10d::Work> {
    return make_intrusive<Work>(std::move(results));
  });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("resize_storage",
              [](const Tensor& tensor, int64_t size) { resize_storage(tensor.storage(), size); });
}

extern "C" {

void install(int devices) {
  device_count = devices;
  impl::registerDeviceGuard(kCUDA, new Guard);
  SetAllocator(kCUDA, &device_allocator);
  c10d::TimerRegistry()->Register(kCUDA, [](Device) -> std::unique_ptr<c10d::Timer> {
    return std::make_unique<Timer>();
  });
  // torch may have cached its stub for the hooks, so ours are built in that stub's place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  // A loader's worker may be forked while another thread holds the lock.
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                 [] { new (&mutex) std::recursive_mutex; });
  cuda_kernels()
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize)
      .impl("set_.source_Storage_storage_offset", set_storage)
      .impl("set_", set_empty)
      .impl("copy_", copy)
      .impl("native_dropout", dropout)
      .impl("record_stream", [](Tensor& tensor, Stream stream) {
        record_stream(tensor.storage().data_ptr(), stream.id());
      });
}

void borrow_cpu_kernel(const char* name, bool touches_values) {
  using torch::CppFunction;
  cuda_kernels().impl(name, touches_values ? CppFunction::makeFromBoxedFunction<run_on_host>()
                                           : CppFunction::makeFromBoxedFunction<run_unchanged>());
}

void set_reporter(Reporter function) { reporter = function; }
Usage* get_usage() { return &usage; }
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }

}  // extern "C"
}  // namespace simcuda
