// Reads each op's descriptor from its words. A buffer that no reader takes is refused.
#include "ffi/call.h"

#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kMaxLayers = 3;
constexpr char kMissing[] = "a buffer is missing";

struct Kernel {
  std::string_view name;
  Planner plan;
  bool packs = false, takes_doubles = false;
};

constexpr Kernel kConvolutions[] = {
    {"dwconv_nhwc", PlanDwconvNhwc}, {"dwconv_nchw", PlanDwconvNchw},
    {"fir", PlanFir, false, true},   {"fft", PlanFft, false, true},
    {"igemm", PlanIgemm, true},      {"winograd", PlanWinograd, true}};

const Kernel& KernelNamed(std::string_view name) {
  const auto found = std::find_if(std::begin(kConvolutions), std::end(kConvolutions),
                                  [&](const Kernel& kernel) { return kernel.name == name; });
  Require(found != std::end(kConvolutions), "unknown kernel");
  return *found;
}

Index Elements(const Axis (&axes)[3], Index Axis::*field, Index each) {
  return Count({axes[0].*field, axes[1].*field, axes[2].*field, each});
}

// The buffers of a forward pass's epilogue that are like y.
void TakeTarget(Words& w, Operands& o, Index count) {
  o.Take(w, kResidual, "residual", count, o.Take(w, kTarget, "y", count).type);
  o.TakeNonlinearity(w);
}

Convolution ReadShape(Words& w, const Kernel& kernel) {
  Convolution p = {w.Has("dy"),      w.Flag("channels_first"), w.Size("weight_batch"),
                   w.Size("batch"),  w.Size("groups"),         w.Size("inputs"),
                   w.Size("outputs")};
  w.Axes(p.axes);
  p.planar_weights = (kernel.packs && w.Flag("weights_first")) || p.channels_first;
  if (!p.backward) return p;
  p.mirrors_weights = kernel.packs && w.Flag("mirrors_weights");
  std::swap(p.source_per_group, p.target_per_group);
  for (Axis& a : p.axes) a = Transposed(a);
  return p;
}

// In float64, every array is of that type, and there is no epilogue.
void TakeBuffers(Words& w, Operands& o, const Kernel& kernel, Convolution& p,
                 const Microkernels& uk) {
  const Index images = Count({p.weight_batch, p.batch});
  const Index sources =
      Elements(p.axes, &Axis::source, Count({images, p.groups, p.source_per_group}));
  const Index targets =
      Elements(p.axes, &Axis::target, Count({images, p.groups, p.target_per_group}));
  const Index weights =
      Elements(p.axes, &Axis::taps,
               Count({p.weight_batch, p.groups, p.source_per_group, p.target_per_group}));
  const bool is_wide =
      kernel.takes_doubles && Words(w).Text(p.backward ? "dy" : "x").substr(0, 7) == "float64";
  const Type any = is_wide ? Type::kF64 : Type::kOther;
  o.is_backward = p.backward, o.widens_weights = !kernel.packs;
  p.source_type = o.Take(w, kSource, p.backward ? "dy" : "x", sources, any).type;
  if (kernel.packs && w.Has("panels") && p.weight_batch * p.groups == 1 && !p.backward) {
    p.is_prepared = o.TakePanels(w, weights / p.target_per_group, p.target_per_group, uk);
    p.planar_weights &= p.is_prepared;
  } else {
    o.Take(w, kWeights, "w", weights, any);
  }
  if (p.backward) {
    p.finds_target = !!o.Take(w, kTarget, "dx", targets, any);
    p.forward_input_type = o.Take(w, kForwardInput, "x", targets, any).type;
    p.finds_dw = !!o.Take(w, kDw, "dw", weights, is_wide ? Type::kF64 : Type::kF32);
  }
  Require(p.finds_target <= !!o[kWeights] && p.finds_dw <= !!o[kForwardInput], kMissing);

  if (is_wide) {
    if (!p.backward) o.Take(w, kTarget, "y", targets, any);
  } else if (p.backward) {
    p.has_saved = !!o.Take(w, kSaved, "saved", sources, p.source_type);
    p.finds_dbias = !!o.Take(w, kDbias, "dbias", p.weight_batch * SourceChannels(p), Type::kF32);
    o.TakeNonlinearity(w);
  } else {
    const Index channels = TargetChannels(p);
    o.TakeChannelSteps(w, channels, kernel.packs ? p.target_per_group : channels, p.weight_batch);
    TakeTarget(w, o, targets);
    p.has_residual = !!o[kResidual];
    p.finds_derivative = !!o.Take(w, kDerivative, "derivative", targets, o[kTarget].type);
  }
  if (kernel.plan == PlanIgemm && !p.channels_first && !p.backward) {
    p.has_gate = !!o.Take(w, kGate, "gate", images * SourceChannels(p));
  }
  // x may start before y, with the state.
  const Axis row = p.backward ? Transposed(p.axes[2]) : p.axes[2];
  if (kernel.plan == PlanDwconvNhwc && row.stride == 1 && row.source >= row.target) {
    const Index tokens = images * (p.backward ? SourcePixels(p) : TargetPixels(p));
    o.Take(w, kSegmentPositions, "segment_positions", tokens, Type::kS32);
  }
}

Plan ReadConvolutions(std::vector<Words>& words, std::vector<Operands>& layers, const Isas& isas,
                      Index threads) {
  const std::string_view isa = words[0].Text("isa");
  const bool is_block = words.size() > 1;
  std::vector<Convolution> shapes;
  for (Words& w : words) shapes.push_back(ReadShape(w, KernelNamed(w.kernel)));
  const bool is_by_channel = !is_block && words[0].kernel == "dwconv_nhwc";
  const Index floats =
      is_by_channel ? Count({shapes[0].groups, shapes[0].target_per_group}) : kMaxLanes;
  const Machine machine = {FindIsa(isas, isa, floats), threads};

  for (std::size_t i = 0; i < words.size(); ++i) {
    Operands& o = layers[i];
    Convolution& p = shapes[i];
    TakeBuffers(words[i], o, KernelNamed(words[i].kernel), p, machine.uk);
    const bool is_last = i + 1 == words.size();
    Require(!!o[kSource] == (i == 0) && (p.backward || !!o[kTarget] == is_last), kMissing);
    if (!is_block) return KernelNamed(words[0].kernel).plan(p, machine);
    Require(words[i].kernel == (p.groups > 1 ? "dwconv_nhwc" : "igemm") && !o[kSegmentPositions] &&
                (is_last || !o[kResidual]),
            "the layers do not make a block");
    const Convolution& before = shapes[i - !!i];
    Require(i == 0 || (before.batch == p.batch && TargetChannels(before) == SourceChannels(p) &&
                       Along(before.axes, &Axis::target) == Along(p.axes, &Axis::source)),
            "the layers do not connect");
  }
  const Index sums = shapes.back().batch * TargetChannels(shapes.back());
  return PlanBlock(shapes, !!layers.back().Take(words.back(), kSums, "sums", sums, Type::kF32),
                   machine);
}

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
  const Type type = o.Take(w, kSource, p.backward ? "dy" : "x", count).type;
  Require(!!o[kSource], kMissing);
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
    o.Take(w, kForwardInput, "x", count, type), o.Take(w, kDerivative, "dresidual", count, type);
    o.Take(w, kDw, "dscale", p.weight_batch * channels, Type::kF32);
    o.Take(w, kDbias, "dbias", p.weight_batch * channels, Type::kF32);
  }
  Require(p.backward ? o[kForwardInput] && (o[kTarget] || !o[kDerivative]) : !!o[kTarget],
          kMissing);
  p.arrays = 2 + p.backward + !!o[kResidual];
  return PlanNorm(p, machine);
}

// Step i is the word `step<i>=<kind>`, with its number, its operand and that one's axes and
// gradient.
ScoreStep ReadScoreStep(Words& w, Operands& o, const Attention& p, int i) {
  constexpr std::string_view kKinds[] = {"scale", "divisor", "bias", "mask", "softmax"};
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
  const auto take = [&](Role role, const char* name, Index length, Index width) {
    const Index count = Count({p.weight_batch, p.batch, length, p.heads, width});
    Require(!!o.Take(w, role, name, count, Type::kF32), kMissing);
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

// That of an op which is no convolution, or null.
auto ReaderOf(std::string_view kernel) -> Plan (*)(Words&, Operands&, const Machine&) {
  if (kernel == "max_pool" || kernel == "sum_pool") return ReadPooling;
  if (kernel == "moments" || kernel == "norm") return ReadNormalisation;
  return kernel == "attention" ? ReadAttention : nullptr;
}

}  // namespace

Call::Call(std::string_view layers, const Isas& isas, Index threads) {
  std::vector<Words> words;
  do words.emplace_back(TakeUntil(layers, ';'));
  while (!layers.empty());
  Require(words.size() <= kMaxLayers, "the layers do not make a block");
  layers_.resize(words.size());
  Words& first = words[0];
  if (const auto read = ReaderOf(first.kernel); read && words.size() == 1) {
    plan_ = read(first, layers_[0], {FindIsa(isas, first.Text("isa"), kMaxLanes), threads});
  } else {
    plan_ = ReadConvolutions(words, layers_, isas, threads);
  }
  for (const Words& own : words) own.RequireAllRead();
}

void Call::Run(const std::vector<Buffer>& buffers, const Pool& pool) const {
  std::vector<Scratch> copies;
  Arrays arrays[kMaxLayers];
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    arrays[i] = layers_[i].Bind(buffers, plan_->uk, copies);
    if (i) arrays[i - 1].next = arrays + i;
  }
  plan_->Run(arrays[0], pool);
}

}  // namespace jk
