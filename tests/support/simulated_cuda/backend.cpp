// The part of the simulated CUDA device that torch takes only from C++: memory, streams and events.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// Python sets this. It is told whenever the host waits for a stream, and answers whether that is allowed.
extern "C" {
bool (*on_wait)(const char* what, int device, int64_t stream) = nullptr;
}

namespace {

constexpr DeviceIndex kDevices = 2;

// As in CUDA, each thread has its own current device, and its own current stream on each device.
struct ThreadState {
  DeviceIndex device = 0;
  c10::StreamId streams[kDevices] = {};
};
thread_local ThreadState thread_state;

Device resolved(Device device) {
  TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
  return device.has_index() ? device : Device(c10::kCUDA, thread_state.device);
}

void wait_for(const char* what, const Stream& stream) {
  TORCH_CHECK(on_wait(what, stream.device_index(), stream.id()), "CUDA error: waiting is not permitted in a capture");
}

// The device is always behind the host: an event has happened only once the host has waited for it.
struct Event {
  Stream stream;
  bool has_happened = false;
};

class Runtime final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }

  Device getDevice() const override { return resolved(c10::kCUDA); }
  void setDevice(Device device) const override { thread_state.device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(thread_state.device, resolved(device).index()));
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> next_id = 1;
    return Stream(Stream::UNSAFE, resolved(device), next_id++);
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, resolved(device), thread_state.streams[resolved(device).index()]);
  }
  Stream exchangeStream(Stream stream) const override {
    c10::StreamId previous = std::exchange(thread_state.streams[stream.device_index()], stream.id());
    return Stream(Stream::UNSAFE, stream.device(), previous);
  }
  void synchronizeStream(const Stream& stream) const override { wait_for("stream", stream); }

  void record(void** event, const Stream& stream, DeviceIndex index, c10::EventFlag) const override {
    destroyEvent(*event, index);
    *event = new Event{stream};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->has_happened; }
  void synchronizeEvent(void* event) const override {
    wait_for("event", static_cast<Event*>(event)->stream);
    static_cast<Event*>(event)->has_happened = true;
  }
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

// Host memory under the device's name. It starts as zeros, so that what a capture leaves unwritten is no valid result.
struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (data) std::memset(data, 0, size);
    return {data, data, c10::free_cpu, resolved(c10::kCUDA)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} device_allocator;
REGISTER_ALLOCATOR(c10::kCUDA, &device_allocator)

// It remembers its blocks, since a copy is asynchronous only to and from those.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const char*, size_t>;  // Tensors may outlive static objects.

  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    std::lock_guard lock(mutex);
    sizes[static_cast<const char*>(data)] = size;
    return {data, data, release, c10::kCPU};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    sizes.erase(static_cast<const char*>(data));
    c10::free_cpu(data);
  }
  static bool holds(const char* address) {
    std::lock_guard lock(mutex);
    auto block = sizes.upper_bound(address);
    if (block == sizes.begin()) return false;
    --block;
    return address < block->first + block->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} pinned_allocator;

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(self.device());
  return at::native::resize_(self, size, format);
}

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return thread_state.device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(static_cast<const char*>(data)); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// The operators that make tensors and views. None of them computes anything.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
