// The two parts of a CUDA device that torch looks up in C++, out of Python's reach.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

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

// Autograd refuses CUDA tensors unless the hooks say that there is an accelerator.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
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
