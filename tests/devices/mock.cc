// A Paddle device plug-in named "mock". It has memory and no kernels, so Paddle computes every
// operation on the CPU, and copies its inputs and outputs through the functions here.
//
// As with a GPU, the host cannot touch the device's memory: every address that is handed out has a
// bit set that no valid address has.

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 62;
constexpr std::size_t kAlignment = 256;
constexpr std::size_t kMemory = std::size_t{8} << 30;
constexpr std::size_t kDevices = 2;

thread_local int current_device = 0;

void* OnHost(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) & ~kDeviceBit);
}

template <class... Arguments>
C_Status DoNothing(Arguments...) {
  return C_SUCCESS;
}

C_Status AllocateOnHost(const C_Device, void** address, std::size_t size) {
  return posix_memalign(address, kAlignment, size) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status Allocate(const C_Device device, void** address, std::size_t size) {
  C_Status status = AllocateOnHost(device, address, size);
  *address = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(*address) | kDeviceBit);
  return status;
}

C_Status Free(const C_Device, void* address, std::size_t) {
  std::free(OnHost(address));
  return C_SUCCESS;
}

C_Status Copy(const C_Device, void* target, const void* source, std::size_t size) {
  std::memmove(OnHost(target), OnHost(source), size);
  return C_SUCCESS;
}

C_Status CopyOnStream(const C_Device device, C_Stream, void* target, const void* source,
                      std::size_t size) {
  return Copy(device, target, source, size);
}

C_Status CopyBetweenDevices(const C_Device device, const C_Device, void* target, const void* source,
                            std::size_t size) {
  return Copy(device, target, source, size);
}

template <class Handle>
C_Status Create(const C_Device, Handle* handle) {
  static char token;
  *handle = reinterpret_cast<Handle>(&token);
  return C_SUCCESS;
}

void DescribeDevices(C_DeviceInterface* device) {
  device->get_device_count = [](std::size_t* count) {
    *count = kDevices;
    return C_SUCCESS;
  };
  device->get_device_list = [](std::size_t* numbers) {
    for (std::size_t i = 0; i < kDevices; ++i) numbers[i] = i;
    return C_SUCCESS;
  };
  device->set_device = [](const C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device->get_device = [](const C_Device chosen) {
    chosen->id = current_device;
    return C_SUCCESS;
  };
  device->initialize = DoNothing;
  device->finalize = DoNothing;
  device->init_device = DoNothing;
  device->deinit_device = DoNothing;
}

void DescribeMemory(C_DeviceInterface* device) {
  device->device_memory_allocate = Allocate;
  device->device_memory_deallocate = Free;
  device->host_memory_allocate = AllocateOnHost;
  device->host_memory_deallocate = Free;
  device->memory_copy_h2d = Copy;
  device->memory_copy_d2h = Copy;
  device->memory_copy_d2d = Copy;
  device->memory_copy_p2p = CopyBetweenDevices;
  device->async_memory_copy_h2d = CopyOnStream;
  device->async_memory_copy_d2h = CopyOnStream;
  device->async_memory_copy_d2d = CopyOnStream;
  device->device_memory_stats = [](const C_Device, std::size_t* total, std::size_t* unused) {
    *total = kMemory;
    *unused = kMemory;
    return C_SUCCESS;
  };
  device->device_min_chunk_size = [](const C_Device, std::size_t* size) {
    *size = kAlignment;
    return C_SUCCESS;
  };
}

// All work is done by the time that a call returns, so there is nothing to wait for.
void DescribeStreams(C_DeviceInterface* device) {
  device->create_stream = Create<C_Stream>;
  device->create_event = Create<C_Event>;
  device->destroy_stream = DoNothing;
  device->destroy_event = DoNothing;
  device->record_event = DoNothing;
  device->stream_wait_event = DoNothing;
  device->synchronize_device = DoNothing;
  device->synchronize_stream = DoNothing;
  device->synchronize_event = DoNothing;
}

}  // namespace

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("mock");
  params->sub_device_type = const_cast<char*>("0");
  *params->interface = C_DeviceInterface{};
  DescribeDevices(params->interface);
  DescribeMemory(params->interface);
  DescribeStreams(params->interface);
}
