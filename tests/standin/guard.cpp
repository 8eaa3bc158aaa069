// The parts of a CUDA device that torch looks up in C++, out of Python's reach.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {
using namespace c10;

// Operators switch to their tensors' device through a guard. This one only remembers which.
struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  static inline thread_local DeviceIndex current = 0;

  Device getDevice() const override { return Device(DeviceType::CUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  DeviceIndex deviceCount() const noexcept override { return 2; }
};

// Host memory like any other, whose addresses are remembered.
struct PinnedAllocator : Allocator {
  static inline auto& ends = *new std::map<const char*, const char*>;  // tensors outlive statics
  static inline std::mutex mutex;

  DataPtr allocate(size_t bytes) override {
    auto* data = static_cast<char*>(alloc_cpu(bytes));
    std::lock_guard lock(mutex);
    ends[data] = data + bytes;
    return {data, data, release, Device(DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    ends.erase(static_cast<char*>(data));
    free_cpu(data);
  }
  static bool holds(const char* data) {
    std::lock_guard lock(mutex);
    auto next = ends.upper_bound(data);
    return next != ends.begin() && data < std::prev(next)->second;
  }
};

// A CUDA generator's state is a seed and an offset. generators.py draws the numbers.
struct Generator : GeneratorImpl {
  uint64_t state[2] = {default_rng_seed_val, 0};

  explicit Generator(DeviceIndex index)
      : GeneratorImpl(Device(DeviceType::CUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_state(const TensorImpl& bytes) override {
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, ScalarType::Byte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    std::memcpy(twin->state, state, sizeof state);
    return twin;
  }
};

// Autograd refuses CUDA tensors unless the hooks say that there is an accelerator.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::holds(static_cast<const char*>(data));
  }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};
}  // namespace

// Call before `import torch`. torch keeps the first hooks that it is asked for, so these outlast
// a CUDA build's own, which can then take their place in the registry without a warning.
extern "C" void install_hooks() {
  auto create = [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", create, REGISTRY_FALLBACK);
  at::detail::getCUDAHooks();
}

// Call after `import torch`, during which a CUDA build registers a guard of its own.
extern "C" void install_guard() { impl::registerDeviceGuard(DeviceType::CUDA, new Guard); }

extern "C" int current_device() { return Guard::current; }
extern "C" void set_device(int index) { Guard::current = index; }
