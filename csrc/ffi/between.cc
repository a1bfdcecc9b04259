// The readers of the ops between the convolutions.
#include "ffi/readers.h"

namespace jk {
namespace {

Plan ReadPooling(Words& w, Operands& o, const Machine& machine) {
  Pooling p = {w.kernel == "max_pool", o.is_backward = w.Has("dy"), w.Size("images"),
               w.Size("channels")};
  w.Axes(p.axes);
  const Index xs = Elements(p.axes, &Axis::source, Count({p.images, p.channels}));
  const Index ys = Elements(p.axes, &Axis::target, Count({p.images, p.channels}));
  Elements(p.axes, &Axis::taps, 1);
  if (p.backward) {
    const Type type = o.Take(w, kSource, "dy", ys).type;
    o.Take(w, kSaved, "saved", ys, type), o.Take(w, kTarget, "dx", xs), o.TakeNonlinearity(w);
    Require(o.Take(w, kForwardInput, "x", xs, type) || !p.is_max, kMissing);
  } else {
    o.Take(w, kSource, "x", xs), TakeTarget(w, o, ys);
    o.Take(w, kDerivative, "derivative", ys, o[kTarget].type);
  }
  Require(o[kSource] && o[kTarget], kMissing);
  return PlanPool(p, machine);
}

Plan ReadNormalisation(Words& w, Operands& o, const Machine& machine) {
  Normalisation p = {o.is_backward = w.Has("dy"),
                     !w.Flag("uncentred"),
                     w.Has("moments"),
                     w.Size("weight_batch"),
                     w.Size("batch"),
                     w.Size("pixels"),
                     w.Size("groups"),
                     w.Size("per_group"),
                     w.Size("width"),
                     w.Float("epsilon", 0)};
  const Index count = Count({p.weight_batch, p.batch, p.pixels, p.groups, p.per_group, p.width});
  const Index moments = p.weight_batch * p.batch * 2 * p.groups, channels = p.groups * p.per_group;
  const Type type = o.TakeX(w, p.weight_batch, p.batch, {1, 1, p.pixels * p.width}, channels).type;
  if (p.backward) o.Take(w, kSource, "dy", count, type);
  Require(!!o[kSource], kMissing);
  Require(!o.source || p.width == 1, "it takes no parts");
  if (w.kernel == "moments") {
    Require(o.Take(w, kTarget, "moments", moments, Type::kF32) && !p.backward, kMissing);
    return p.arrays = 1, PlanMoments(p, machine);
  }
  o.Take(w, kMoments, "moments", moments, Type::kF32),
      o.Take(w, kResidual, "residual", count, type);
  o.Take(w, kTarget, p.backward ? "dx" : "y", count, type);
  o.TakeChannelSteps(w, channels, channels, p.weight_batch), o.TakeNonlinearity(w);
  Require(o.pairs() + !!o[kBias] <= 1 && !o[kDivides], "it takes only one scale and one shift");
  if (p.backward) {
    o.Take(w, kDerivative, "dresidual", count, type);
    o.Take(w, kDw, "dscale", p.weight_batch * channels, Type::kF32);
    o.Take(w, kDbias, "dbias", p.weight_batch * channels, Type::kF32);
  }
  Require(p.backward ? o[kForwardInput] && (o[kTarget] || !o[kDerivative]) : !!o[kTarget],
          kMissing);
  p.arrays = 2 + p.backward + !!o[kResidual];
  return PlanNorm(p, machine);
}

// An axis is `<name>=size,out_size,entries`, and lists of the entries' outputs, inputs and weights.
Sampling ReadSampling(Words& w, const std::string& name) {
  if (!w.Has(name)) return {};
  std::string_view text = w.Text(name);
  const auto next = [&](Index least) { return NumberIn(TakeUntil(text, ','), least, INT32_MAX); };
  Sampling axis = {next(1), next(1), {}, {}, w.Flag(name + "_is_dense")};
  const Index count = next(0);
  const std::vector<Index> outputs = w.List(name + "_outputs", count, axis.target - 1),
                           inputs = w.List(name + "_inputs", count, axis.source - 1),
                           weights = w.List(name + "_weights", count, UINT32_MAX);
  Require(std::is_sorted(outputs.begin(), outputs.end()), "the entries are out of order");
  for (Index n = 0; n < count; ++n) {
    axis.starts.resize(outputs[n] + 1, n);
    axis.taps.push_back({inputs[n], FloatOfBits(weights[n])});
  }
  axis.starts.resize(axis.target + 1, count);
  return axis;
}

Plan ReadResampling(Words& w, Operands& o, const Machine& machine) {
  Resampling p = {w.Size("images"), w.Size("channels")};
  Index xs = Count({p.images, p.channels}), ys = xs;
  for (int i = 0; i < 3; ++i) {
    p.axes[i] = ReadSampling(w, kAxisNames[i]);
    xs = Count({xs, p.axes[i].source}), ys = Count({ys, p.axes[i].target});
  }
  o.Take(w, kTarget, "y", ys, o.Take(w, kSource, "x", xs).type);
  Require(o[kSource] && o[kTarget], kMissing);
  return PlanResample(p, machine);
}

// Step i is the word `step<i>=<kind>`, with its number, its operand and that one's axes and
// gradient.
ScoreStep ReadScoreStep(Words& w, Operands& o, const Attention& p, int i) {
  constexpr std::string_view kKinds[] = {"scale", "divisor", "bias", "mask", "softmax", "cast"};
  const auto key = [&](const char* name) { return name + std::to_string(i); };
  const auto kind = std::find(std::begin(kKinds), std::end(kKinds), w.Text(key("step")));
  Require(kind != std::end(kKinds), "unknown step");
  const ScoreStep step = {ScoreStep::Kind(kind - kKinds), w.Float(key("number"), 0),
                          w.Flag(key("has_batch")), w.Flag(key("has_heads")),
                          w.Flag(key("has_queries"))};
  const bool is_bias = step.kind == ScoreStep::kBias;
  if (!is_bias && step.kind != ScoreStep::kMask) return step;
  const Index count =
      Count({p.weight_batch, step.has_batch ? p.batch : 1, step.has_heads ? p.heads : 1,
             step.has_queries ? p.queries : 1, p.keys});
  Require(!!o.Take(w, Role(kStepOperands + i), key("operand"), count,
                   is_bias ? Type::kF32 : Type::kBool),
          kMissing);
  if (is_bias && p.backward) {
    const Index scores = Count({p.weight_batch, p.batch, p.heads, p.queries, p.keys});
    o.Take(w, Role(kStepGradients + i), key("doperand"), scores, Type::kF32);
  }
  return step;
}

Plan ReadAttention(Words& w, Operands& o, const Machine& machine) {
  Attention p = {
      o.is_backward = w.Has("dy"), w.Size("weight_batch"), w.Size("batch"), w.Size("heads"),
      w.Size("queries"),           w.Size("keys"),         w.Size("width"), w.Size("value_width")};
  p.type = OneOf(w, "x", {Type::kF32, Type::kBF16});
  if (w.Has("dot")) p.dot = FindDot(machine.uk, w.Text("dot"), p.type);
  const auto take = [&](Role role, const char* name, Index length, Index width) {
    const Index count = Count({p.weight_batch, p.batch, length, p.heads, width});
    Require(!!o.Take(w, role, name, count, role >= kDw ? Type::kF32 : p.type), kMissing);
  };
  take(kForwardInput, "x", p.queries, p.width);
  take(kWeights, "k", p.keys, p.width);
  take(kValues, "v", p.keys, p.value_width);
  take(p.backward ? kSource : kTarget, p.backward ? "dy" : "y", p.queries, p.value_width);
  if (p.backward) {
    take(kTarget, "dx", p.queries, p.width);
    take(kDw, "dk", p.keys, p.width);
    take(kDvalues, "dv", p.keys, p.value_width);
  }
  for (int i = 0; i < kMaxScoreSteps && w.Has("step" + std::to_string(i)); ++i) {
    p.steps.push_back(ReadScoreStep(w, o, p, i));
  }
  return PlanAttention(p, machine);
}

}  // namespace

Reader ReaderOf(std::string_view kernel) {
  if (kernel == "max_pool" || kernel == "sum_pool") return ReadPooling;
  if (kernel == "moments" || kernel == "norm") return ReadNormalisation;
  if (kernel == "integer_igemm" || kernel == "integer_winograd" || kernel == "integer_dwconv")
    return ReadIntegers;
  if (kernel == "resample") return ReadResampling;
  return kernel == "attention" ? ReadAttention : nullptr;
}

}  // namespace jk
