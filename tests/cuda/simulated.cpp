// A torch back end that computes with the CPU's kernels on memory of its own. simulated.py loads it.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>
using namespace at;
constexpr auto SIM = DeviceType::PrivateUse1;
static const Device sim0(SIM, 0);
extern "C" { int64_t sim_live = 0, sim_peak = 0, sim_limit = 4000000000, sim_syncs = 0, sim_failures = 0, sim_no_float64 = 0; }

struct Memory final : c10::DeviceAllocator {
  static inline std::mutex lock;
  static void release(void* p) { std::lock_guard g(lock); sim_live -= *(int64_t*)p; c10::free_cpu(p); }
  DataPtr allocate(size_t n) override {
    std::lock_guard g(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, !n || sim_live + (int64_t)n <= sim_limit, "sim out of memory. Tried to allocate ", n);
    auto* p = (char*)c10::alloc_cpu(n + 64);
    sim_peak = std::max(sim_peak, sim_live += *(int64_t*)p = n);
    return {p + 64, p, release, sim0};
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats s;
    s.reserved_bytes[0].current = s.allocated_bytes[0].current = sim_live;
    s.reserved_bytes[0].peak = s.allocated_bytes[0].peak = sim_peak;
    return s;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { sim_peak = sim_live; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override { return {sim_limit - sim_live, sim_limit}; }
};
static Memory* memory = new Memory;
REGISTER_ALLOCATOR(SIM, memory);

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return SIM; }
  Device exchangeDevice(Device) const override { return sim0; }
  Device getDevice() const override { return sim0; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, sim0); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Draws : CPUGeneratorImpl { Draws() { device_ = sim0; } };
static Generator draws = make_generator<Draws>();
struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return draws; }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<Draws>(); }
};
static int hooked = (RegisterPrivateUse1HooksInterface(new Hooks), 0);

static const DispatchKeySet keys(DispatchKey::PrivateUse1);
static ScalarType allowed(std::optional<ScalarType> t) {
  TORCH_CHECK_TYPE(!sim_no_float64 || t != kDouble, "sim has no float64, as MPS");
  return c10::dtype_or_default(t);
}
#define OPTIONS std::optional<ScalarType> t, std::optional<Layout>, std::optional<Device>, std::optional<bool>
static Tensor make(IntArrayRef n, OPTIONS, std::optional<MemoryFormat> f) { return at::detail::empty_generic(n, memory, keys, allowed(t), f); }
static Tensor make_strided(IntArrayRef n, IntArrayRef s, OPTIONS) { return at::detail::empty_strided_generic(n, s, memory, keys, allowed(t)); }
static const Tensor& grow(const Tensor& t, IntArrayRef n, std::optional<MemoryFormat> f) {
  if (t.sizes() != n) t.unsafeGetTensorImpl()->set_sizes_contiguous(n);
  if (f) t.unsafeGetTensorImpl()->empty_tensor_restride(*f);
  size_t need = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (need > t.storage().nbytes()) {
    auto larger = memory->allocate(need);
    memcpy(larger.get(), t.storage().data(), t.storage().nbytes());
    t.storage().set_data_ptr_noswap(std::move(larger));
    t.storage().set_nbytes(need);
  }
  return t;
}
static Tensor host(const Tensor& t) {  // the same memory, as a CPU tensor
  if (t.is_cpu()) return t;
  Storage same({}, t.storage().nbytes(), DataPtr(t.storage().mutable_data(), Device(kCPU)), c10::GetCPUAllocator(), true);
  return at::empty({0}, t.dtype()).set_(same, t.storage_offset(), t.sizes(), t.strides());
}
#define UNSEEN c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autocast_dispatch_keyset); at::AutoDispatchBelowADInplaceOrView below
static Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  UNSEEN;
  sim_syncs += from.device() != to.device() && !(non_blocking && from.is_cpu());
  host(to).copy_(host(from));
  return to;
}
static void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  UNSEEN;
  auto& schema = op.schema();
  auto name = schema.name();
  bool takes_host_indices = name == "aten::index" || name.find("index_put") != std::string::npos;
  sim_syncs += name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero";
  if (name == "aten::index")  // the size of what a mask picks
    for (auto index : (stack->end() - schema.arguments().size())[1].toListRef()) sim_syncs += index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == kBool;
  std::vector<std::pair<Tensor, Tensor>> pairs;
  auto down = [&](const Tensor& t) {
    if (!t.defined()) return t;
    TORCH_CHECK(!t.is_cpu() || !t.dim() || takes_host_indices, "Expected all tensors to be on the same device, but found sim:0 and cpu in ", name);
    return t.is_cpu() ? t : pairs.emplace_back(t, host(t)).second;
  };
  for (auto v = stack->end() - schema.arguments().size(); v != stack->end(); ++v) {
    if (v->isTensor()) *v = down(v->toTensor());
    else if (v->isDevice()) *v = Device(kCPU);
    else if (v->isGenerator()) {
      TORCH_CHECK(v->toGenerator().device() == sim0, "Expected a 'sim' device type for generator but found 'cpu'");
      *v = IValue();
    } else if (v->isList()) {
      auto list = v->toList().copy();
      for (size_t i = 0; i < list.size(); i++) if (list.get(i).isTensor()) list.set(i, down(list.get(i).toTensor()));
      *v = list;
    }
  }
  auto swap_draws = [&] {
    if (!op.hasTag(Tag::nondeterministic_seeded)) return;
    auto cpu = at::detail::getDefaultCPUGenerator();
    auto state = cpu.get_state();
    cpu.set_state(draws.get_state());
    draws.set_state(state);
  };
  swap_draws();
  try {
    auto back = c10::make_scope_exit(swap_draws);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const std::exception& error) {  // a GPU finds these inside the kernel
    for (auto words : {"out of range", "out of bounds", "between 0 and 1"}) sim_failures += !!strstr(error.what(), words);
    throw;
  }
  for (auto& [ours, theirs] : pairs)
    if (ours.sizes() != theirs.sizes() || ours.data_ptr() != theirs.data_ptr()) host(grow(ours, theirs.sizes(), {})).copy_(theirs.clone());
  auto up = [&](const Tensor& t) {
    for (auto& [ours, theirs] : pairs) if (t.is_same(theirs)) return ours;
    if (!t.defined()) return t;
    auto result = make_strided(t.sizes(), at::empty_like(t).strides(), t.scalar_type(), {}, {}, {});
    host(result).copy_(t);
    return result;
  };
  for (auto v = stack->end() - schema.returns().size(); v != stack->end(); ++v) {
    if (v->isTensor()) *v = up(v->toTensor());
    else if (v->isTensorList()) { c10::List<Tensor> list; for (auto& t : v->toTensorVector()) list.push_back(up(t)); *v = list; }
  }
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", make);
  m.impl("empty_strided", make_strided);
  m.impl("resize_", grow);
  // As with CUDA and MPS, `module.to` then keeps its Parameter objects, and their ties.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  m.impl("_copy_from", copy_from);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss", "smooth_l1_loss"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>());
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp) KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp) KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32) KERNEL_PRIVATEUSEONE(nll_loss, fp32) KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
extern "C" void sim_draws(uint8_t* bytes, bool set) {
  auto state = draws.get_state(), given = from_blob(bytes, state.sizes(), kByte);
  set ? draws.set_state(given) : (void)given.copy_(state);
}
