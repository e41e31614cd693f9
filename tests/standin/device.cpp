// The stand-in accelerator: host memory under PyTorch's PrivateUse1 key, with the CPU's kernels behind it.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <set>

using at::Tensor;
template <class T>
using Maybe = std::optional<T>;

namespace {

const c10::Device DEVICE(c10::DeviceType::PrivateUse1, 0);
constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
std::atomic<long> live_bytes{0}, peak_bytes{0}, waits{0};
std::atomic<bool> has_float64{true}, waits_are_errors{false};
// The fallback copies its arguments to the CPU and back, which a real device would not do.
thread_local int fallback_depth = 0;

void host_waits(const std::string& operation) {
  if (fallback_depth) return;
  TORCH_CHECK(!waits_are_errors, operation, " is a synchronizing operation");
  waits++;
}

// Memory. Each block starts with its size. New memory is all ones, which is NaN in every float type.

constexpr size_t HEADER = 64;

void release(void* block) {
  if (block) live_bytes -= *static_cast<long*>(block);
  free(block);
}

struct Allocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, nullptr, &release, DEVICE};
    void* block = nullptr;
    TORCH_CHECK(!posix_memalign(&block, HEADER, HEADER + bytes), "out of memory");
    *static_cast<long*>(block) = bytes;
    peak_bytes = std::max(peak_bytes.load(), live_bytes += bytes);
    return {memset(static_cast<char*>(block) + HEADER, 0xff, bytes), block, &release, DEVICE};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }
} allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  auto data = allocator.allocate(bytes);
  if (storage.data() && bytes) memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// Random numbers: a CPU generator that says it is the device's, since CUDA takes no other. As there, a seed gives
// other numbers than on the CPU.

struct Generator : c10::GeneratorImpl {
  at::Generator host;
  explicit Generator(at::Generator host) : GeneratorImpl(DEVICE, KEYS), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(~seed); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  uint64_t current_seed() const override { return ~host.current_seed(); }
  uint64_t seed() override { return ~host.seed(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.getIntrusivePtr()->get_state(); }
  Generator* clone_impl() const override { return new Generator(host.clone()); }
};

// The first one that is made, which `install` keeps as `torch.sim.default_generator`.
auto& default_generator = *new at::Generator;

at::Generator host_generator(const c10::IValue& given, bool on_device) {
  auto generator = given.isNone() ? default_generator : given.toGenerator();
  TORCH_CHECK(on_device && generator.device() == DEVICE, "Expected a '", on_device ? "sim" : "cpu",
              "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

// One device, one stream, and events that have always happened.

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::PrivateUse1> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    auto generator = at::make_generator<Generator>(at::detail::createCPUGenerator());
    if (!default_generator.defined()) default_generator = generator;
    return generator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

const bool hooks_are_registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// The operators that the fallback itself needs.

at::ScalarType supported(Maybe<at::ScalarType> wanted) {
  auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK_TYPE(has_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "This device does not support float64");
  return dtype;
}

Tensor empty(at::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
             Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, supported(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                     Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, supported(dtype));
}

// A CPU tensor on the same memory.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                             at::TensorOptions().dtype(tensor.dtype()).device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  if (source.is_cpu() != target.is_cpu() && !non_blocking) host_waits("a blocking copy");
  on_host(target).copy_(on_host(source));
  return target;
}

const Tensor& resize_tensor(const Tensor& tensor, at::IntArrayRef sizes, Maybe<at::MemoryFormat> format) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (tensor.sizes() != sizes) impl->set_sizes_contiguous(sizes);
  auto bytes = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  if (format) impl->empty_tensor_restride(*format);
  return tensor;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, resize_tensor(target, source.sizes(), std::nullopt), false);
}

at::Scalar item(const Tensor& tensor) {
  host_waits("item");
  return on_host(tensor).item();
}

Tensor as_strided(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

// Every other operator runs on the CPU, after CUDA's check of its devices.

const std::set<std::string> READS = {
    "aten::nonzero",  "aten::equal",      "aten::masked_select",      "aten::_unique",          "aten::_unique2",
    "aten::bincount", "aten::unique_dim", "aten::unique_consecutive", "aten::repeat_interleave"};
const std::set<std::string> TAKE_NO_INTEGERS = {"aten::mm",    "aten::addmm", "aten::bmm",        "aten::baddbmm",
                                                "aten::addmv", "aten::dot",   "aten::convolution"};
const std::set<std::string> TAKE_NO_HOST_NUMBERS = {"aten::cat", "aten::stack", "aten::clamp"};

// A boolean index must be counted, and one on the CPU must be copied. CUDA turns `x[mask] = number` into a fill.
bool assignment_waits(at::ArrayRef<c10::IValue> arguments) {
  int count = 0, masks = 0, on_cpu = 0;
  for (const auto& index : arguments[1].toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) continue;
    count++, masks += index.toTensor().scalar_type() == at::kBool, on_cpu += index.toTensor().is_cpu();
  }
  bool fills = count == 1 && !arguments[2].toTensor().dim();
  return on_cpu || (masks && !fills);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = torch::jit::last(stack, schema.arguments().size());
  bool on_device = false, on_cpu = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& declared = schema.arguments()[i];
    if (declared.name() == "batch_sizes" || (declared.name() == "indices" && !arguments[i].isTensor())) continue;
    bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
    auto note = [&](const Tensor& tensor) {
      if (!tensor.defined()) return;
      on_device |= !tensor.is_cpu();
      on_cpu |= tensor.is_cpu() && (tensor.dim() || is_written || TAKE_NO_HOST_NUMBERS.count(schema.name()));
    };
    if (arguments[i].isTensor()) note(arguments[i].toTensor());
    if (arguments[i].isTensorList())
      for (const Tensor& tensor : arguments[i].toTensorVector()) note(tensor);
  }
  TORCH_CHECK(!(on_device && on_cpu), "Expected all tensors to be on the same device, but ", schema.name(),
              " got sim:0 and cpu");
  const auto& name = schema.name();
  TORCH_CHECK_NOT_IMPLEMENTED(!name.starts_with("aten::mkldnn") && name.find("_for_cpu") == name.npos, name,
                              " runs only on the CPU");
  if (TAKE_NO_INTEGERS.count(name))
    TORCH_CHECK_NOT_IMPLEMENTED(!isIntegralType(arguments[0].toTensor().scalar_type(), true), name,
                                " is not implemented for integers on a GPU");
  if (READS.count(name) || (name == "aten::_index_put_impl_" && assignment_waits(arguments))) host_waits(name);
  if (auto i = schema.argumentIndexWithName("generator"))
    torch::jit::peek(stack, *i, arguments.size()) = host_generator(arguments[*i], on_device);
  struct Inside {
    Inside() { fallback_depth++; }
    ~Inside() { fallback_depth--; }
  } inside;
  at::native::cpu_fallback(op, stack);
}

// CUDA divides by a number on the host by multiplying with its reciprocal, which may round differently or overflow.
void divide(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static auto multiply = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mul", "out");
  auto& divisor = torch::jit::peek(stack, 1, 3);
  const Tensor &x = torch::jit::peek(stack, 0, 3).toTensor(), &y = divisor.toTensor();
  if (!y.is_cpu() || y.dim() || y.is_complex() || !x.is_floating_point()) return fallback(op, stack);
  divisor = at::native::wrapped_scalar_tensor(1 / y.item<double>());
  fallback(multiply, stack);
}

// operators.py makes the choice.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Maybe<Tensor>& mask,
                         double dropout, bool is_causal, Maybe<double> scale, bool enable_gqa) {
  return at::_fused_sdp_choice(query, key, value, mask, dropout, is_causal, scale, enable_gqa);
}

}  // namespace

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("_copy_from", &copy_from);
  m.impl("_copy_from_and_resize", &copy_from_and_resize);
  m.impl("resize_", &resize_tensor);
  m.impl("_local_scalar_dense", &item);
  m.impl("as_strided", &as_strided);
  m.impl("view", &at::native::view);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("unfold", &at::native::unfold);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  m.impl("set_.source_Storage_storage_offset", &at::native::set_storage_cpu_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(&at::native::set_));
  m.impl("set_.source_Tensor", &at::native::set_tensor_);
  m.impl("div.out", torch::CppFunction::makeFromBoxedFunction<&divide>());
  // These would otherwise decompose, or ask for a kernel of the device's own.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

// `copy_from` resolves lazy conjugates and negations itself. PyTorch would do that by a copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention);
}

// Autocast, with CUDA's lists of operators.
namespace at::autocast {
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define NARROW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define WIDE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define WIDE_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PROMOTED(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(NARROW)
  AT_FORALL_FP32(WIDE)
  AT_FORALL_FP32_SET_OPT_DTYPE(WIDE_RESULT)
  AT_FORALL_PROMOTE(PROMOTED)
}
}  // namespace at::autocast

extern "C" {
long standin_waits() { return waits; }
long standin_live_bytes() { return live_bytes; }
long standin_peak_bytes() { return peak_bytes; }
void standin_reset_peak() { peak_bytes = live_bytes.load(); }
void standin_set_float64(int allowed) { has_float64 = allowed; }
int standin_forbid_waits(int forbidden) { return waits_are_errors.exchange(forbidden); }
}
