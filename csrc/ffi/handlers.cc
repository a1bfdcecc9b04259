// The library's entry points: three XLA handlers, and what Python asks before it registers them.
#include <string>
#include <string_view>

#include "ffi/dispatch.h"
#include "ffi/export.h"
#include "ffi/simulation.h"
#include "runtime/isa.h"
#include "xla/ffi/api/ffi.h"

#define JK_FIELD(Struct, name) xla::ffi::StructMember<decltype(jk::Struct::name)>(#name)

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jk::AxisDescription, JK_FIELD(AxisDescription, size),
                                      JK_FIELD(AxisDescription, out_size),
                                      JK_FIELD(AxisDescription, taps),
                                      JK_FIELD(AxisDescription, stride),
                                      JK_FIELD(AxisDescription, dilation),
                                      JK_FIELD(AxisDescription, low));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jk::EpilogueDescription,
                                      JK_FIELD(EpilogueDescription, activation),
                                      JK_FIELD(EpilogueDescription, alpha),
                                      JK_FIELD(EpilogueDescription, low),
                                      JK_FIELD(EpilogueDescription, high),
                                      JK_FIELD(EpilogueDescription, saves_output));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jk::Description, JK_FIELD(Description, kernel), JK_FIELD(Description, isa),
    JK_FIELD(Description, buffers), JK_FIELD(Description, channels_first),
    JK_FIELD(Description, mirrors_weights), JK_FIELD(Description, weight_batch),
    JK_FIELD(Description, batch), JK_FIELD(Description, groups),
    JK_FIELD(Description, in_per_group), JK_FIELD(Description, out_per_group),
    JK_FIELD(Description, epsilon), JK_FIELD(Description, is_centred), JK_FIELD(Description, panel),
    JK_FIELD(Description, depth), JK_FIELD(Description, height), JK_FIELD(Description, width),
    JK_FIELD(Description, epilogue), JK_FIELD(Description, has_parts));

namespace jk {
namespace {

namespace ffi = xla::ffi;

Buffer Of(const ffi::AnyBuffer& buffer, Index part, Index parts) {
  const auto type = buffer.element_type();
  return {static_cast<char*>(buffer.untyped_data()) + buffer.size_bytes() / parts * part,
          Index(buffer.element_count()) / parts,
          type == ffi::F32    ? Type::kF32
          : type == ffi::BF16 ? Type::kBF16
          : type == ffi::F16  ? Type::kF16
          : type == ffi::F64  ? Type::kF64
          : type == ffi::S32  ? Type::kS32
                              : Type::kOther};
}

ffi::Error Handle(ffi::ThreadPool threads, const std::vector<Call>& calls,
                  ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  std::vector<ffi::AnyBuffer> given;
  given.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) given.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) given.push_back(**results.get<ffi::AnyBuffer>(i));
  const auto parts_of = [&](const ffi::AnyBuffer& b) {
    return !calls[0].description.has_parts ? 1 : b.dimensions().size() ? b.dimensions()[0] : 0;
  };
  Pool pool = {threads.num_threads(), [&](auto work) { threads.Schedule(std::move(work)); }};
  if (simulation.threads) pool.threads = simulation.threads, pool.simulation = &simulation;
  const double start = pool.simulation ? Now() : 0;
  const auto find_isa = [&](const Problem& p) {
    return FindMicrokernels(calls[0].description.isa, p);
  };
  const char* fault = results.size() ? nullptr : "a buffer is missing";
  std::vector<Buffer> buffers(given.size());
  for (Index part = 0; !fault && part < parts_of(given.back()); ++part) {
    for (size_t i = 0; i < given.size(); ++i) {
      const Index parts = parts_of(given[i]);
      if (parts != 1 && parts != parts_of(given.back()))
        return ffi::Error::InvalidArgument("jkernels: the buffers have different numbers of parts");
      buffers[i] = Of(given[i], part % parts, parts);
    }
    std::vector<Call> own = calls;
    fault = Assign(buffers, operands.size(), own);
    if (!fault) fault = CheckAndRun(own, find_isa, pool);
  }
  if (pool.simulation) simulation.totals.in_calls += Now() - start;
  return fault ? ffi::Error::InvalidArgument(std::string("jkernels: ") + fault)
               : ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jkernels: no memory for scratch");
}

template <bool kBackward>
ffi::Error HandleLayer(ffi::ThreadPool threads, Description description,
                       ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return Handle(threads, {{description, kBackward}}, operands, results);
}

ffi::Error HandleBlock(ffi::ThreadPool threads, ffi::Dictionary layers, ffi::RemainingArgs operands,
                       ffi::RemainingRets results) {
  std::vector<Call> calls;
  calls.reserve(3);
  for (const char* name : {"layer0", "layer1", "layer2"}) {
    if (!calls.empty() && !layers.contains(name)) break;
    const auto description = layers.get<Description>(name);
    if (description.has_error()) return description.error();
    calls.push_back({*description});
  }
  return Handle(threads, calls, operands, results);
}

template <class Attributes>
auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attrs<Attributes>()
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kForward, HandleLayer<false>, Signature<Description>());
XLA_FFI_DEFINE_HANDLER(kBackward, HandleLayer<true>, Signature<Description>());
XLA_FFI_DEFINE_HANDLER(kBlock, HandleBlock, Signature<ffi::Dictionary>());

}  // namespace
}  // namespace jk

JK_EXPORT XLA_FFI_Error* jkernels_forward(XLA_FFI_CallFrame* frame) { return jk::kForward(frame); }

JK_EXPORT XLA_FFI_Error* jkernels_backward(XLA_FFI_CallFrame* frame) {
  return jk::kBackward(frame);
}

JK_EXPORT XLA_FFI_Error* jkernels_block(XLA_FFI_CallFrame* frame) { return jk::kBlock(frame); }

// The version of jaxlib whose headers this library was built against.
JK_EXPORT const char* jkernels_jaxlib_version() { return JK_JAXLIB_VERSION; }

// An available ISA, the fastest first, or null past the last. Python reads its first four fields.
JK_EXPORT const jk::Microkernels* jkernels_isa(std::size_t index) {
  const auto& isas = jk::AvailableIsas();
  return index < isas.size() ? isas[index] : nullptr;
}
