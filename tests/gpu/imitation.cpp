// AN IMITATION of two CUDA devices, for tests on torch's CPU wheel. It is no evidence of what real hardware does.
//
// It fills torch's CUDA dispatch key, so tensors are `is_cuda` and torchkeep runs unpatched. Kernels run on the CPU.
// Wherever CUDA leaves the timing open, the imitation picks the worst, so that a missing wait always shows:
//
//  - A non-blocking copy to pinned memory reads its source as late as it may, and lands only when the host waits for it.
//  - Memory that another stream has written, with no wait in between, reads as garbage. So does new or freed memory.
//  - The host crashes if it reads a device's address.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

using namespace at;

namespace {

constexpr int DEVICES = 2;
constexpr int GARBAGE = 0xCD;

// What a test can read and set. `imitation.py` has the same fields.
struct Record {
  long devices_with_context;  // a bit for each
  long bytes_allocated;
  long peak_bytes_allocated;
  long bytes_copied_to_host;
  long bytes_copied_on_side_streams;
  long threads_that_copied;
  long refuses_to_pin;
} record;

std::recursive_mutex mutex;  // guards all that follows
std::set<std::thread::id> copying_threads;
thread_local DeviceIndex current_device = 0;
thread_local bool is_in_kernel = false;

void open_context(DeviceIndex device) {
  std::lock_guard lock(mutex);
  record.devices_with_context |= 1 << device;
}

// ---- Addresses ----

// No process can map an address with this bit.
constexpr uintptr_t DEVICE_BIT = uintptr_t(1) << 55;

void* host_address(const void* address) { return (void*)((uintptr_t)address & ~DEVICE_BIT); }

Tensor seen_from_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto view = from_blob(host_address(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                        tensor.options().device(kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor garbage_like(const Tensor& tensor) {
  Tensor garbage = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  memset(garbage.data_ptr(), GARBAGE, garbage.nbytes());
  return garbage;
}

auto& pinned_ranges = *new std::map<uintptr_t, size_t>;

bool is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  auto after = pinned_ranges.upper_bound((uintptr_t)address);
  if (after == pinned_ranges.begin()) return false;
  auto [start, size] = *std::prev(after);
  return (uintptr_t)address < start + size;
}

// ---- Streams and events ----

using StreamKey = std::pair<DeviceIndex, StreamId>;
// For each stream, how many of its operations are known to be over. An event is one of these, too.
using Progress = std::map<StreamKey, long>;

struct QueuedCopy {
  StreamKey stream;
  long position;
  Tensor target, source;
  const void* allocation;  // of the source, until that has been read
};

thread_local StreamId current_streams[DEVICES] = {};
StreamId last_stream_id = 0;
auto& known_to_stream = *new std::map<StreamKey, Progress>;
auto& known_to_host = *new Progress;
auto& queued_copies = *new std::list<QueuedCopy>;
auto& last_writes = *new std::map<const void*, std::pair<StreamKey, long>>;  // by allocation

StreamKey key_of(const Stream& stream) { return {stream.device_index(), stream.id()}; }

StreamKey current_stream_of(DeviceIndex device) { return {device, current_streams[device]}; }

long next_position(StreamKey stream) { return ++known_to_stream[stream][stream]; }

void learn(Progress& knower, const Progress& news) {
  for (auto [stream, position] : news) knower[stream] = std::max(knower[stream], position);
}

// Work that comes after these operations is about to run, so their copies cannot put off reading any longer.
void read_sources(Progress over) {
  for (auto& copy : queued_copies) {
    if (copy.allocation && copy.position <= over[copy.stream]) {
      copy.source = copy.source.clone();
      copy.allocation = nullptr;
    }
  }
}

void wait_on_host(const Progress& over) {
  std::lock_guard lock(mutex);
  AutoDispatchBelowADInplaceOrView no_autograd;
  learn(known_to_host, over);
  queued_copies.remove_if([](QueuedCopy& copy) {
    if (copy.position > known_to_host[copy.stream]) return false;
    copy.target.copy_(copy.source);
    return true;
  });
}

bool races_with_a_write(const void* allocation, StreamKey reader) {
  auto write = last_writes.find(allocation);
  if (write == last_writes.end()) return false;
  auto [writer, position] = write->second;
  return position > known_to_stream[reader][writer] && position > known_to_host[writer];
}

struct DeviceGuardImpl : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {kCUDA, current_device}; }

  // Since CUDA 12, switching to a device opens a context on it. A guard that switches back avoids that.
  void setDevice(Device device) const override {
    if (device.has_index() && device.index() != current_device) open_context(current_device = device.index());
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Device indexed(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, indexed(device), current_streams[indexed(device).index()]);
  }
  Stream getNewStream(Device device, int) const override {
    std::lock_guard lock(mutex);
    open_context(indexed(device).index());
    return Stream(Stream::UNSAFE, indexed(device), ++last_stream_id);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    delete (Progress*)*event;
    *event = new Progress(known_to_stream[key_of(stream)]);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete (Progress*)event; }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (event) learn(known_to_stream[key_of(stream)], *(Progress*)event);
  }
  void synchronizeEvent(void* event) const override {
    if (event) wait_on_host(*(Progress*)event);
  }
  void synchronizeStream(const Stream& stream) const override {
    std::lock_guard lock(mutex);
    wait_on_host(known_to_stream[key_of(stream)]);
  }
  // Like torch's own, it switches back in the way that opens a context.
  void synchronizeDevice(const DeviceIndex device) const override {
    std::lock_guard lock(mutex);
    auto before = exchangeDevice({kCUDA, device});
    open_context(device);
    for (auto& [stream, progress] : known_to_stream) {
      if (stream.first == device) wait_on_host(progress);
    }
    setDevice(before);
  }
};

// ---- Memory ----

struct DeviceAllocator : Allocator {
  static constexpr size_t HEADER = 512;  // holds the size

  DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    open_context(current_device);
    Device device(kCUDA, current_device);
    if (size == 0) return {nullptr, device};
    auto block = (char*)aligned_alloc(HEADER, (size / HEADER + 2) * HEADER);
    *(size_t*)block = size;
    memset(block + HEADER, GARBAGE, size);
    record.bytes_allocated += size;
    record.peak_bytes_allocated = std::max(record.peak_bytes_allocated, record.bytes_allocated);
    auto address = (void*)((uintptr_t)(block + HEADER) | DEVICE_BIT);
    return {address, address, &deallocate, device};
  }

  // Torch gives freed memory to the next kernel of the default stream, whatever side streams still have to read it.
  static void deallocate(void* address) {
    std::lock_guard lock(mutex);
    for (auto& copy : queued_copies) {
      if (copy.allocation != address) continue;
      copy.source = copy.stream.second == 0 ? copy.source.clone() : garbage_like(copy.source);
      copy.allocation = nullptr;
    }
    last_writes.erase(address);
    auto block = (char*)host_address(address) - HEADER;
    record.bytes_allocated -= *(size_t*)block;
    free(block);
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(host_address(target), host_address(source), size);
  }
} device_allocator;

struct PinnedAllocator : HostAllocator {
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    void* address = aligned_alloc(4096, (size / 4096 + 1) * 4096);
    pinned_ranges[(uintptr_t)address] = size + 1;
    return {address, address, &deallocate, Device(kCPU)};
  }
  static void deallocate(void* address) {
    std::lock_guard lock(mutex);
    pinned_ranges.erase((uintptr_t)address);
    free(address);
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override {}
  HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned_allocator;

// Every read and write of a device's memory comes through here, since a kernel is a copy out, a CPU op and a copy back.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  target.mutable_data_ptr();  // gives a lazily cloned target memory of its own
  std::lock_guard lock(mutex);
  AutoDispatchBelowADInplaceOrView no_autograd;
  auto device = (source.is_cuda() ? source : target).device().index();
  auto stream = current_stream_of(device);
  auto position = next_position(stream);
  open_context(device);

  auto values = seen_from_host(source);
  const void* allocation = source.is_cuda() ? source.storage().data() : nullptr;
  if (races_with_a_write(allocation, stream)) values = garbage_like(source);
  bool involves_host = !is_in_kernel && target.is_cpu() != source.is_cpu();
  if (involves_host) {
    if (record.threads_that_copied == 0) copying_threads.clear();
    copying_threads.insert(std::this_thread::get_id());
    record.threads_that_copied = copying_threads.size();
    if (target.is_cpu()) record.bytes_copied_to_host += target.nbytes();
    if (stream.second != 0) record.bytes_copied_on_side_streams += target.nbytes();
  }

  if (target.is_cpu() && non_blocking && is_pinned(target.const_data_ptr())) {
    // It holds no reference to either tensor, just as a real queue does not.
    auto raw_target = from_blob(target.data_ptr(), target.sizes(), target.strides(), target.options());
    queued_copies.push_back({stream, position, raw_target, values, allocation});
    return target;
  }
  read_sources(known_to_stream[stream]);
  seen_from_host(target).copy_(values);
  if (target.is_cuda()) last_writes[target.storage().data()] = {stream, position};
  if (involves_host) wait_on_host(known_to_stream[stream]);
  return target;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef shape, std::optional<MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize(), had = tensor.storage().nbytes();
  if (needed > had) {
    DeviceGuard guard(tensor.device());
    auto memory = device_allocator.allocate(needed);
    if (had) device_allocator.copy_data(memory.get(), tensor.storage().data(), had);
    tensor.storage().set_data_ptr_noswap(std::move(memory));
    tensor.storage().set_nbytes(needed);
  }
  return tensor;
}

// ---- Random numbers ----

struct DeviceGenerator : GeneratorImpl {
  struct State {
    uint64_t seed = 67280421310721, offset = 0;
  } state;

  DeviceGenerator(DeviceIndex device) : GeneratorImpl(Device(kCUDA, device), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  void set_state(const TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(State));
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, kByte);
    memcpy(bytes.data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }
  DeviceGenerator* clone_impl() const override {
    auto clone = new DeviceGenerator(device().index());
    clone->state = state;
    return clone;
  }
  // The CPU's generator draws the numbers, from a seed that depends on this state alone.
  uint64_t next_cpu_seed() {
    state.offset += 4;
    return (state.seed * 0x9E3779B97F4A7C15ull + state.offset * 0xD1B54A32D192ED03ull) >> 32;
  }
};

const Generator& default_generator(DeviceIndex device) {
  static auto& all = *new std::vector{make_generator<DeviceGenerator>(0), make_generator<DeviceGenerator>(1)};
  return all[device < 0 ? current_device : device];
}

// ---- Kernels ----

struct InKernel {
  bool was_in_kernel = std::exchange(is_in_kernel, true);
  ~InKernel() { is_in_kernel = was_in_kernel; }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& name = op.schema().name();
  bool may_mix_devices = name.find("index") != name.npos || name.find("_foreach") != name.npos;
  std::set<DeviceIndex> devices;  // -1 is the CPU
  std::optional<Generator> generator;
  auto note = [&](const Tensor& tensor) {
    if (tensor.defined() && (tensor.is_cuda() || tensor.dim() > 0)) devices.insert(tensor.device().index());
  };
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); argument++) {
    if (argument->isTensor()) note(argument->toTensor());
    if (argument->isTensorList()) {
      for (auto& tensor : argument->toTensorVector()) note(tensor);
    }
    if (argument->isGenerator()) generator = std::exchange(*argument, c10::IValue()).toGenerator();
  }
  TORCH_CHECK(may_mix_devices || devices.size() <= 1, "Expected all tensors to be on the same device in ", name);

  InKernel in_kernel;
  if (!op.hasTag(Tag::nondeterministic_seeded)) return native::cpu_fallback(op, stack);
  TORCH_CHECK(!generator || generator->device().is_cuda(), "Expected a 'cuda' device type for generator");
  if (!generator) generator = default_generator(devices.empty() ? -1 : *devices.rbegin());
  std::lock_guard lock(mutex);
  auto cpu_generator = at::detail::getDefaultCPUGenerator();
  auto cpu_state = cpu_generator.get_state();
  cpu_generator.set_current_seed(generator->get<DeviceGenerator>()->next_cpu_seed());
  native::cpu_fallback(op, stack);
  cpu_generator.set_state(cpu_state);
}

const DispatchKeySet CUDA_KEYS(DispatchKey::CUDA);

Tensor empty_on_device(IntArrayRef shape, std::optional<ScalarType> dtype, std::optional<Layout>,
                       std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_generic(shape, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided_on_device(IntArrayRef shape, IntArrayRef strides, std::optional<ScalarType> dtype,
                               std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_strided_generic(shape, strides, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  return copy(const_cast<Tensor&>(target), source, non_blocking);
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (!target.is_cuda()) return target.copy_(source);
  return copy_from(source, resize(target, source.sizes(), {}), false);
}

// ---- Telling torch ----

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return record.devices_with_context >> device & 1; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  Generator getNewGenerator(DeviceIndex device) const override { return make_generator<DeviceGenerator>(device); }
};

const bool has_allocators =
    (c10::SetAllocator(kCUDA, &device_allocator), setHostAllocator(kCUDA, &pinned_allocator), true);

}  // namespace

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty_on_device);
  library.impl("empty_strided", &empty_strided_on_device);
  library.impl("copy_", &copy);
  library.impl("_copy_from", &copy_from);
  library.impl("_copy_from_and_resize", &copy_from_and_resize);
  library.impl("resize_", &resize);
  library.impl("view", &native::view);
  library.impl("as_strided", &native::as_strided_tensorimpl);
  library.impl("_reshape_alias", &native::_reshape_alias);
  library.impl("unfold", &native::unfold);
  library.impl("view_as_real", &native::view_as_real);
  library.impl("view_as_complex", &native::view_as_complex);
  library.impl("set_.source_Storage", &native::set_);
}

// What `imitation.py` calls.
extern "C" {

Record* imitation_record() { return &record; }

int imitation_current_device() { return current_device; }

void imitation_set_device(int device, bool opens_context) {
  current_device = device;
  if (opens_context) open_context(device);
}

void* imitation_generator_state(int device) { return &default_generator(device).get<DeviceGenerator>()->state; }

// The two return CUDA's error codes.
int imitation_pin(uintptr_t start, size_t size) {
  std::lock_guard lock(mutex);
  open_context(current_device);
  if (record.refuses_to_pin) return 2;
  auto next = pinned_ranges.lower_bound(start);
  if (is_pinned((void*)start) || (next != pinned_ranges.end() && next->first < start + size)) return 712;
  pinned_ranges[start] = size;
  return 0;
}

int imitation_unpin(uintptr_t start) {
  std::lock_guard lock(mutex);
  open_context(current_device);
  return pinned_ranges.erase(start) ? 0 : 713;
}
}
