// The library's entry points: two XLA handlers, and what Python asks before it registers them.
#include <string>
#include <string_view>

#include "ffi/call.h"
#include "runtime/isa.h"
#include "xla/ffi/api/ffi.h"

#define JK_EXPORT extern "C" __attribute__((visibility("default")))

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
    JK_FIELD(Description, weight_batch), JK_FIELD(Description, batch),
    JK_FIELD(Description, groups), JK_FIELD(Description, in_per_group),
    JK_FIELD(Description, out_per_group), JK_FIELD(Description, depth),
    JK_FIELD(Description, height), JK_FIELD(Description, width), JK_FIELD(Description, epilogue));

namespace jk {
namespace {

namespace ffi = xla::ffi;

Buffer Of(const ffi::AnyBuffer& buffer) {
  const auto type = buffer.element_type();
  return {buffer.untyped_data(), Index(buffer.element_count()),
          type == ffi::F32    ? Type::kF32
          : type == ffi::BF16 ? Type::kBF16
          : type == ffi::F16  ? Type::kF16
          : type == ffi::S32  ? Type::kS32
                              : Type::kOther};
}

template <bool kBackward>
ffi::Error Handle(ffi::ThreadPool threads, Description description, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i)
    buffers.push_back(Of(*operands.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < results.size(); ++i)
    buffers.push_back(Of(**results.get<ffi::AnyBuffer>(i)));
  Call call = {description, kBackward};
  Problem problem;
  const char* fault = Assign(buffers, operands.size(), call);
  if (fault || (fault = Check(call, problem))) {
    return ffi::Error::InvalidArgument(std::string("jkernels: ") + fault);
  }
  const Microkernels* isa = FindMicrokernels(call.description.isa, problem);
  if (!isa) {
    return ffi::Error::InvalidArgument("jkernels: this processor lacks that instruction set");
  }
  const Pool pool = {threads.num_threads(), [&](auto work) { threads.Schedule(std::move(work)); }};
  if (Run(call, problem, *isa, pool)) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jkernels: no memory for scratch");
}

auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attrs<Description>()
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kForward, Handle<false>, Signature());
XLA_FFI_DEFINE_HANDLER(kBackward, Handle<true>, Signature());

}  // namespace
}  // namespace jk

JK_EXPORT XLA_FFI_Error* jkernels_forward(XLA_FFI_CallFrame* frame) { return jk::kForward(frame); }

JK_EXPORT XLA_FFI_Error* jkernels_backward(XLA_FFI_CallFrame* frame) {
  return jk::kBackward(frame);
}

// The version of jaxlib whose headers this library was built against.
JK_EXPORT const char* jkernels_jaxlib_version() { return JK_JAXLIB_VERSION; }

// The name of an available ISA, the fastest first, or null past the last.
JK_EXPORT const char* jkernels_isa(std::size_t index) {
  const auto& isas = jk::AvailableIsas();
  return index < isas.size() ? isas[index]->name : nullptr;
}
