// The library's entry points: two XLA handlers, and what Python asks before it registers them.
//
// An empty buffer stands for an operand that is absent, or a result that nobody wants.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "builds.h"
#include "depthwise.h"

#define JK_EXPORT extern "C" __attribute__((visibility("default")))

namespace jk {
namespace {

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;
using Integers = ffi::Span<const Index>;

float* Data(const In& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// Whether a buffer is absent, or has as many elements as this shape.
bool AbsentOr(const In& buffer, std::initializer_list<Index> shape) {
  Index count = 1;
  for (const Index size : shape) {
    if (__builtin_mul_overflow(count, size, &count)) return false;
  }
  return !Data(buffer) || static_cast<Index>(buffer.element_count()) == count;
}

// The forward pass's geometry. `shape` is (sets, batch, channels), and an axis is (input size,
// output size, taps, stride, low padding).
struct Geometry {
  Index sets, batch, channels;
  Axis down, across;

  bool Read(Integers shape, Integers rows, Integers columns) {
    if (shape.size() != 3) return false;
    sets = shape[0], batch = shape[1], channels = shape[2];
    return std::min({sets, batch, channels}) > 0 && Read(rows, down) && Read(columns, across);
  }

  static bool Read(Integers values, Axis& a) {
    constexpr Index kMaxPad = Index{1} << 60;
    if (values.size() != 5) return false;
    a = {values[0], values[1], values[2], values[3], 1, values[4]};
    return std::min({a.source, a.target, a.taps, a.stride}) > 0 && a.taps <= kMaxTaps &&
           a.stride <= kMaxStride && -kMaxPad < a.pad && a.pad < kMaxPad;
  }

  bool LikeX(const In& b) const {
    return AbsentOr(b, {sets, batch, down.source, across.source, channels});
  }
  bool LikeY(const In& b) const {
    return AbsentOr(b, {sets, batch, down.target, across.target, channels});
  }
  bool LikeW(const In& b) const { return AbsentOr(b, {sets, down.taps, across.taps, channels}); }
  bool LikeBias(const In& b) const { return AbsentOr(b, {sets, channels}); }
};

ffi::Error Run(const Problem& problem, std::string_view instruction_set, ffi::ThreadPool& threads) {
  const Build* build = FindBuild(instruction_set, problem.channels);
  if (!build)
    return ffi::Error::InvalidArgument("jkernels: this processor lacks that instruction set");
  const Pool pool = {threads.num_threads(), [&](auto work) { threads.Schedule(std::move(work)); }};
  if (RunDepthwise(problem, *build, pool)) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jkernels: no memory for scratch");
}

ffi::Error Forward(ffi::ThreadPool threads, std::string_view instruction_set, Integers shape,
                   Integers rows, Integers columns, float low, float high, Index curve, In x, In w,
                   In bias, Out y, Out slope) {
  Geometry g;
  if (!g.Read(shape, rows, columns) || curve < 0 || curve > static_cast<Index>(Curve::kHardSwish)) {
    return ffi::Error::InvalidArgument("jkernels: no kernel for these attributes");
  }
  if (!Data(x) || !Data(w) || !Data(*y) || (Data(*slope) && curve == 0) || !g.LikeX(x) ||
      !g.LikeW(w) || !g.LikeBias(bias) || !g.LikeY(*y) || !g.LikeY(*slope)) {
    return ffi::Error::InvalidArgument("jkernels: the buffers do not match the attributes");
  }
  Problem p = {g.sets, g.batch, g.channels, g.down, g.across, false, Data(x), Data(w), Data(*y)};
  p.bias = Data(bias);
  p.epilogue = {static_cast<Curve>(curve), low, high};
  p.slope = Data(*slope);
  return Run(p, instruction_set, threads);
}

ffi::Error Backward(ffi::ThreadPool threads, std::string_view instruction_set, Integers shape,
                    Integers rows, Integers columns, float low, float high, bool gate_is_output,
                    In dy, In gate, In x, In w, Out dx, Out dw, Out dbias) {
  Geometry g;
  if (!g.Read(shape, rows, columns)) {
    return ffi::Error::InvalidArgument("jkernels: no kernel for these attributes");
  }
  if (!Data(dy) || !Data(*dx) != !Data(w) || !Data(*dw) != !Data(x) || !g.LikeY(dy) ||
      !g.LikeY(gate) || !g.LikeX(x) || !g.LikeW(w) || !g.LikeX(*dx) || !g.LikeW(*dw) ||
      !g.LikeBias(*dbias)) {
    return ffi::Error::InvalidArgument("jkernels: the buffers do not match the attributes");
  }
  Problem p = {g.sets, g.batch,  g.channels, Transposed(g.down), Transposed(g.across),
               true,   Data(dy), Data(w),    Data(*dx)};
  p.epilogue = {Curve::kNone, low, high};
  p.gate = Data(gate), p.gate_is_output = gate_is_output;
  p.partner = Data(x), p.dw = Data(*dw), p.dbias = Data(*dbias);
  return Run(p, instruction_set, threads);
}

auto BindShared() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<Integers>("shape")
      .Attr<Integers>("rows")
      .Attr<Integers>("columns")
      .Attr<float>("low")
      .Attr<float>("high");
}

XLA_FFI_DEFINE_HANDLER(
    kForward, Forward,
    BindShared().Attr<Index>("curve").Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER(kBackward, Backward,
                       BindShared()
                           .Attr<bool>("gate_is_output")
                           .Arg<In>()
                           .Arg<In>()
                           .Arg<In>()
                           .Arg<In>()
                           .Ret<In>()
                           .Ret<In>()
                           .Ret<In>());

}  // namespace
}  // namespace jk

JK_EXPORT XLA_FFI_Error* jkernels_depthwise_forward(XLA_FFI_CallFrame* frame) {
  return jk::kForward(frame);
}

JK_EXPORT XLA_FFI_Error* jkernels_depthwise_backward(XLA_FFI_CallFrame* frame) {
  return jk::kBackward(frame);
}

// The version of jaxlib whose headers this library was built against.
JK_EXPORT const char* jkernels_jaxlib_version() { return JK_JAXLIB_VERSION; }

// The name of a runnable build, the fastest first, or null past the last.
JK_EXPORT const char* jkernels_instruction_set(std::size_t index) {
  const auto& builds = jk::RunnableBuilds();
  return index < builds.size() ? builds[index]->name : nullptr;
}
