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
    JK_FIELD(Description, channels_first), JK_FIELD(Description, weight_batch),
    JK_FIELD(Description, batch), JK_FIELD(Description, groups),
    JK_FIELD(Description, in_per_group), JK_FIELD(Description, out_per_group),
    JK_FIELD(Description, depth), JK_FIELD(Description, height), JK_FIELD(Description, width),
    JK_FIELD(Description, epilogue));

namespace jk {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Positions = ffi::Buffer<ffi::S32>;

template <class B>
Buffer Of(const B& buffer) {
  return {buffer.untyped_data(), Index(buffer.element_count())};
}

// One that is not of floats gets a count that fits nothing.
Buffer Of(const Any& buffer) {
  const auto type = buffer.element_type();
  const bool is_float = type == ffi::F32 || type == ffi::BF16 || type == ffi::F16;
  return {buffer.untyped_data(), is_float ? Index(buffer.element_count()) : -1,
          type == ffi::F32    ? Type::kF32
          : type == ffi::BF16 ? Type::kBF16
                              : Type::kF16};
}

ffi::Error Handle(const Call& call, ffi::ThreadPool& threads) {
  Problem problem;
  if (const char* fault = Check(call, problem)) {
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

ffi::Error Forward(ffi::ThreadPool threads, Description description, Positions segment_positions,
                   Any x, Any w, Any bias, Any scale, Any shift, Any residual, ffi::Result<Any> y,
                   ffi::Result<Any> derivative) {
  Call c = {description};
  c.segment_positions = Of(segment_positions), c.source = Of(x), c.weights = Of(w);
  c.bias = Of(bias), c.scale = Of(scale), c.shift = Of(shift), c.residual = Of(residual);
  c.target = Of(*y), c.derivative = Of(*derivative);
  return Handle(c, threads);
}

ffi::Error Backward(ffi::ThreadPool threads, Description description, Positions segment_positions,
                    Any dy, Any saved, Any x, Any w, ffi::Result<Any> dx, ffi::Result<Floats> dw,
                    ffi::Result<Floats> dbias) {
  Call c = {description, true};
  c.segment_positions = Of(segment_positions), c.source = Of(dy), c.saved = Of(saved);
  c.forward_input = Of(x), c.weights = Of(w);
  c.target = Of(*dx), c.dw = Of(*dw), c.dbias = Of(*dbias);
  return Handle(c, threads);
}

// What the two handlers' signatures start with.
auto BindShared() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attrs<Description>()
      .Arg<Positions>()
      .Arg<Any>()
      .Arg<Any>()
      .Arg<Any>()
      .Arg<Any>();
}

XLA_FFI_DEFINE_HANDLER(kForward, Forward, BindShared().Arg<Any>().Arg<Any>().Ret<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER(kBackward, Backward, BindShared().Ret<Any>().Ret<Floats>().Ret<Floats>());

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
