// The readers of convolutions.
#include "ffi/readers.h"
#include "ffi/source.h"

namespace jk {
namespace {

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

// Short segments cost more to start than to copy. Channels-first weights are packed by whole taps,
// and Winograd's transforms take whole vectors.
Index PartUnit(const Convolution& p, const SourceOperands& x, const Kernel& kernel) {
  const Index unit = x.unit(), all = x.plan().channels(), inputs = all / p.groups;
  if (unit == all) return inputs >= kMaxLanes ? inputs : 0;
  if (unit < kMaxLanes || (kernel.plan == PlanWinograd && unit % kMaxLanes)) return 0;
  const bool is_long = unit >= 2 * kMaxLanes || all <= 4 * unit;
  return is_long && p.groups == 1 && (!p.planar_weights || p.is_prepared || p.backward) ? unit : 0;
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
  const Convolution forward = p.backward ? ForwardOf(p) : p;
  const Type of_x = o.TakeX(w, p.weight_batch, p.batch, Along(forward.axes, &Axis::source),
                            SourceChannels(forward), any)
                        .type;
  p.source_type = p.backward ? o.Take(w, kSource, "dy", sources, any).type : of_x;
  p.gathers_x = !!o.source;
  Require(!p.gathers_x || (kernel.packs && !p.channels_first), "it takes no parts");
  if (kernel.plan == PlanIgemm && w.Has("dot")) p.dot = FindDot(uk, w.Text("dot"), Type::kBF16);
  if (kernel.packs && w.Has("panels") && p.weight_batch * p.groups == 1 && !p.backward) {
    p.is_prepared = o.TakePanels(w, weights / p.target_per_group, p.target_per_group, uk,
                                 p.dot && p.source_per_group % 2 == 0);
    p.planar_weights &= p.is_prepared;
  } else {
    o.Take(w, kWeights, "w", weights, any);
    o.rounds_weights = kernel.packs && !p.backward && !p.planar_weights && w.Flag("rounds_weights");
  }
  // A layer within a block has no x of its own. No other type is ever narrowed.
  for (const Role role : {kSource, kForwardInput, kWeights}) {
    const bool is_rounded = role == kWeights && o.rounds_weights;
    if (o[role] && o[role].type != Type::kBF16 && !is_rounded) p.dot = nullptr;
  }
  if (o.source)
    p.moves_pixels = o.source->plan().moves_pixels(), p.part_unit = PartUnit(p, *o.source, kernel);
  if (p.backward) {
    p.finds_target = !!o.Take(w, kTarget, "dx", targets, any);
    p.forward_input_type = of_x;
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
    if (kernel.packs) o.Take(w, kEmbedding, "embedding", images * channels);
    p.has_residual = !!o[kResidual], p.image_pixels = TargetPixels(p);
    p.finds_derivative = !!o.Take(w, kDerivative, "derivative", targets, o[kTarget].type);
  }
  if (kernel.plan == PlanIgemm && !p.channels_first && !p.backward && !p.gathers_x) {
    p.has_gate = !!o.Take(w, kGate, "gate", images * SourceChannels(p));
  }
  // x may start before y, with the state.
  const Axis row = p.backward ? Transposed(p.axes[2]) : p.axes[2];
  if (kernel.plan == PlanDwconvNhwc && row.stride == 1 && row.source >= row.target) {
    const Index tokens = images * (p.backward ? SourcePixels(p) : TargetPixels(p));
    o.Take(w, kSegmentPositions, "segment_positions", tokens, Type::kS32);
  }
}

}  // namespace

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
                (is_last || !o[kResidual]) && !o[kEmbedding] && !o.source,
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

}  // namespace jk
