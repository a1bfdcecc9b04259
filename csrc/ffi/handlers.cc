// The library's entry points: the XLA handlers, and what Python asks before it registers them.
//
// A call has two attributes. "layers" is as Call takes it. With "has_parts", the call is repeated
// along the leading axis of its buffers, and a buffer with only one part is shared.
#include <mutex>

#include "ffi/call.h"
#include "ffi/simulation.h"
#include "ffi/version1.h"
#include "runtime/platform.h"

namespace jk {
namespace {

namespace ffi = xla::ffi;

// What a compiled program keeps for one of its calls. XLA tells the number of threads only when it
// runs, so the plan is made by the first run.
struct State {
  static inline ffi::TypeId id = {};
  std::mutex mutex;
  std::shared_ptr<const Call> call;
  Index threads = 0;
};

// Doing it here, and not from Python, needs no backend when jkernels is imported. The address keeps
// the name apart from that of another copy of the library.
XLA_FFI_Error* RegisterState(const XLA_FFI_Api* api) {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<State>();
  const std::string name = "jkernels " + std::to_string(std::uintptr_t(&kInfo));
  return ffi::Ffi::RegisterTypeId(api, name, &State::id, &kInfo);
}

ffi::ErrorOr<std::unique_ptr<State>> Instantiate(ffi::Dictionary) {
  return std::make_unique<State>();
}

Type TypeOf(ffi::DataType type) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::F64,
                                      ffi::S32, ffi::PRED, ffi::S8,  ffi::U8};
  return Type(std::find(std::begin(kTypes), std::end(kTypes), type) - kTypes);
}

ffi::Error Execute(ffi::ThreadPool threads, State* state, ffi::Dictionary attributes,
                   ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  Pool pool = {max<Index>(threads.num_threads(), 1),
               [&](auto work) { threads.Schedule(std::move(work)); }};
  if (simulation.threads) pool.threads = simulation.threads, pool.simulation = &simulation;
  const double start = pool.simulation ? Now() : 0;
  const auto given = [&](std::size_t i) {
    return i < operands.size() ? *operands.get<ffi::AnyBuffer>(i)
                               : **results.get<ffi::AnyBuffer>(i - operands.size());
  };
  const auto flag = attributes.get<bool>("has_parts");
  const bool has_parts = flag.has_value() ? *flag : HasPartsInVersion1(attributes);
  const auto parts_of = [&](const ffi::AnyBuffer& b) {
    return !has_parts ? 1 : b.dimensions().size() ? b.dimensions()[0] : 0;
  };
  Require(results.size(), "a buffer is missing");
  std::vector<Buffer> buffers(operands.size() + results.size());
  for (Index part = 0, parts = parts_of(given(buffers.size() - 1)); part < parts; ++part) {
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const ffi::AnyBuffer b = given(i);
      const Index own = parts_of(b);
      Require(own == 1 || own == parts, "the buffers have different numbers of parts");
      buffers[i] = {static_cast<char*>(b.untyped_data()) + b.size_bytes() / own * (part % own),
                    Index(b.element_count()) / own, TypeOf(b.element_type()), i >= operands.size()};
    }
    std::unique_lock lock(state->mutex);
    if (state->threads != pool.threads) {
      const auto layers = attributes.get<std::string_view>("layers");
      const std::string text =
          layers.has_value() ? std::string(*layers) : FromVersion1(attributes, buffers);
      state->call = std::make_shared<Call>(text, AvailableIsas(), pool.threads);
      state->threads = pool.threads;
    }
    const std::shared_ptr<const Call> call = state->call;
    lock.unlock();
    call->Run(buffers, pool);
  }
  if (pool.simulation) simulation.totals.in_calls += Now() - start;
  return ffi::Error::Success();
} catch (const std::invalid_argument& fault) {
  return ffi::Error::InvalidArgument(std::string("jkernels: ") + fault.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jkernels: no memory for scratch");
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::State<State>>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace
}  // namespace jk

JK_EXPORT XLA_FFI_Error* jkernels_instantiate(XLA_FFI_CallFrame* frame) {
  static XLA_FFI_Error* const fault = jk::RegisterState(frame->api);
  return fault ? fault : jk::kInstantiate(frame);
}

JK_EXPORT XLA_FFI_Error* jkernels_execute(XLA_FFI_CallFrame* frame) { return jk::kExecute(frame); }

// The version of jaxlib whose headers this library was built against.
JK_EXPORT const char* jkernels_jaxlib_version() { return JK_JAXLIB_VERSION; }

// One of an ISA's dot products, the fastest first, or null past the last. Python reads its first
// five fields.
JK_EXPORT const jk::DotKernel* jkernels_dot(const jk::Microkernels* isa, std::size_t index) {
  const auto dots = jk::AvailableDots(*isa);
  return index < dots.size() ? dots[index] : nullptr;
}

// An available ISA, the fastest first, or null past the last. Python reads its first four fields.
JK_EXPORT const jk::Microkernels* jkernels_isa(std::size_t index) {
  const auto& isas = jk::AvailableIsas();
  return index < isas.size() ? isas[index] : nullptr;
}
