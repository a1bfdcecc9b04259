// The reader of convolutions of 8-bit integers.
#include "ffi/readers.h"

namespace jk {
namespace {

constexpr Index kMostExactTerms = 256;  // Such sums of products of bytes are exact in float32.
constexpr Index kMostWinogradTerms = 1 << 14;  // Such sums are under 2^29.

void TakeBuffers(Words& w, Operands& o, Convolution& p, Index stretch) {
  const Index images = Count({p.weight_batch, p.batch, p.groups});
  const Index xs = Elements(p.axes, &Axis::source, Count({images, p.source_per_group}));
  const Index ys = Elements(p.axes, &Axis::target, Count({images, p.target_per_group}));
  const Index each = Count({p.weight_batch, p.groups, p.source_per_group, p.target_per_group});
  p.source_type = o.Take(w, kSource, "x", xs, OneOf(w, "x", {Type::kS8, Type::kU8})).type;
  o.Take(w, kWeights, "w", Elements(p.axes, &Axis::taps, each),
         OneOf(w, "w", {Type::kS8, Type::kU8}));
  o.Take(w, kZeroPoint, "zero_point", 1, p.source_type);
  const Type of_y = OneOf(w, "y", {Type::kS32, Type::kF32, Type::kS8, Type::kU8});
  o.Take(w, kTarget, "y", ys, of_y);
  if (of_y == Type::kS32) return;
  o.TakeChannelSteps(w, TargetChannels(p), stretch, p.weight_batch);
  p.has_residual = !!o.Take(w, kResidual, "residual", ys, Type::kF32);
  o.TakeNonlinearity(w);
  if (of_y != Type::kF32) o.TakeQuantiser(w);
}

}  // namespace

Plan ReadIntegers(Words& w, Operands& o, const Machine& machine) {
  Convolution p = {false,
                   false,
                   w.Size("weight_batch"),
                   w.Size("batch"),
                   w.Size("groups"),
                   w.Size("inputs"),
                   w.Size("outputs")};
  w.Axes(p.axes);
  for (int i = 0; i < 3; ++i) {
    Axis& a = p.axes[i];
    a.input_dilation =
        NumberIn(w.Text(kAxisNames[i] + std::string("_input_dilation"), "1"), 1, kMaxStep);
    Require(min(a.stride, a.input_dilation) == 1, "it takes no dilated input with a stride");
  }
  o.widens_weights = w.kernel == "integer_dwconv";
  TakeBuffers(w, o, p, o.widens_weights ? TargetChannels(p) : p.target_per_group);
  if (o.widens_weights) {
    Require(Taps(p) * p.source_per_group <= kMostExactTerms, "its sums are too long for float32");
    return PlanDwconvNhwc(p, machine);
  }
  p.dot = FindDot(machine.uk, w.Text("dot"), o[kWeights].type);
  p.converts_sums = o[kTarget].type != Type::kS32;
  if (w.kernel == "integer_igemm") return PlanIgemm(p, machine);
  Require(p.dot->winograd && o[kWeights].type == Type::kS8, "it takes only int8 weights, on pairs");
  Require(Taps(p) * p.source_per_group <= kMostWinogradTerms, "its sums are too long for 30 bits");
  return PlanWinograd(p, machine);
}

}  // namespace jk
