#include "ffi/call.h"

#include <initializer_list>

#include "runtime/isa.h"
#include "runtime/kernels.h"
#include "runtime/repair.h"
#include "runtime/tasks.h"

namespace jk {
namespace {

// With these, no offset overflows.
constexpr Index kMaxStep = 1 << 20, kMaxSize = Index{1} << 40;
constexpr Index kMaxNchwStride = 8, kMaxFlatWidth = 2048, kMaxWindow = 1 << 13;
constexpr Index kMaxFirPlanes = 1 << 12, kMaxFftTaps = 1 << 20;

bool Between(Index value, Index low, Index high) { return low <= value && value <= high; }

// The number of elements of a shape, or -1 if it is absurd.
Index Count(std::initializer_list<Index> shape) {
  Index count = 1;
  for (const Index size : shape) {
    if (size < 1 || __builtin_mul_overflow(count, size, &count) || count > kMaxSize) return -1;
  }
  return count;
}

struct NamedKernel {
  std::string_view name;
  KernelFunction run;
  bool spreads_nan = false;  // in x, to other taps of dw
};

// In the order of Kernel.
constexpr NamedKernel kKernels[] = {{"dwconv_nhwc", RunDwconvNhwc},
                                    {"dwconv_nchw", RunDwconvNchw, true},
                                    {"dwconv_nchw_flat", RunDwconvNchwFlat, true},
                                    {"fir", RunFir, true},
                                    {"fft", RunFft, true},
                                    {"gemm", RunGemm},
                                    {"igemm", RunIgemm},
                                    {"winograd", RunWinograd},
                                    {"max_pool", RunPool},
                                    {"sum_pool", RunPool},
                                    {"moments", RunMoments},
                                    {"norm", RunNorm}};

bool Packs(const Problem& p) { return p.kernel == Kernel::kIgemm || p.kernel == Kernel::kWinograd; }

bool ReadKernel(std::string_view words, Problem& p) {
  const std::string_view name = words.substr(0, words.find(' '));
  p.planar_weights = words.substr(name.size()) == " weights_first";
  const auto found = std::find_if(std::begin(kKernels), std::end(kKernels),
                                  [&](const NamedKernel& kernel) { return kernel.name == name; });
  p.kernel = Kernel(found - kKernels);
  return found != std::end(kKernels) && (name == words || (p.planar_weights && Packs(p)));
}

// Every ISA has the same list. Returns -1 for a name that is not in it.
int FindActivation(std::string_view name) {
  const char* const* names = AvailableIsas().front()->activations;
  for (int index = 0; names[index]; ++index) {
    if (name == names[index]) return index;
  }
  return -1;
}

// Takes the name of a 16-bit type from the start of the words, or from their end.
Type TakeCast(std::string_view& words, bool is_first) {
  const std::size_t space = is_first ? words.find(' ') : words.rfind(' ');
  if (space == words.npos) return Type::kF32;
  const std::string_view before = words.substr(0, space), after = words.substr(space + 1);
  const std::string_view name = is_first ? before : after;
  if (name != "bfloat16" && name != "float16") return Type::kF32;
  words = is_first ? after : before;
  return name == "float16" ? Type::kF16 : Type::kBF16;
}

Activation ReadActivation(const EpilogueDescription& e) {
  std::string_view words = e.activation;
  const Type before = TakeCast(words, true), after = TakeCast(words, false);
  const int index = FindActivation(words);
  return {index, e.alpha, before, after, index == 0 && words == e.activation};
}

bool ReadShape(const Description& d, bool backward, Problem& p) {
  p.backward = backward, p.channels_first = d.channels_first;
  p.mirrors_weights = d.mirrors_weights, p.planar_weights |= d.channels_first;
  p.weight_batch = d.weight_batch, p.batch = d.batch, p.groups = d.groups;
  p.source_per_group = backward ? d.out_per_group : d.in_per_group;
  p.target_per_group = backward ? d.in_per_group : d.out_per_group;
  Axis* axis = p.axes;
  for (const AxisDescription& a : {d.depth, d.height, d.width}) {
    if (!Between(a.size, 1, kMaxSize) || !Between(a.out_size, 1, kMaxSize) ||
        !Between(a.taps, 1, kMaxSize) || !Between(a.stride, 1, kMaxStep) ||
        !Between(a.dilation, 1, kMaxStep) || !Between(a.low, -kMaxSize, kMaxSize)) {
      return false;
    }
    const Axis forward = {a.size, a.out_size, a.taps, a.stride, 1, a.dilation, a.low};
    *axis++ = backward ? Transposed(forward) : forward;
  }
  return true;
}

bool HasWeights(const Problem& p) { return p.kernel < Kernel::kMaxPool; }

bool IsNormSupported(const Call& c, const Problem& p) {
  const bool keeps_shape =
      std::all_of(p.axes, p.axes + 3, [](const Axis& a) { return a.source == a.target; });
  if (!keeps_shape || p.source_per_group != p.target_per_group || c.divides.count) return false;
  if (p.kernel == Kernel::kMoments) return !p.backward && c.moments.count;
  for (const Buffer* own : {&c.forward_input, &c.target}) {
    if (own->count && own->type != c.source.type) return false;
  }
  if (c.scale.count &&
      (c.bias.count || c.scale.count != Count({p.weight_batch, p.groups, p.target_per_group})))
    return false;
  const bool by_row = p.groups == 1 && !p.channels_first &&
                      std::all_of(p.axes, p.axes + 3, [](const Axis& a) { return a.target == 1; });
  return (c.moments.count || by_row) && !c.derivative.count && !c.saved.count &&
         (p.backward ? c.forward_input.count : c.target.count) &&
         (c.target.count || !c.dresidual.count);
}

bool IsPoolSupported(const Call& c, const Problem& p) {
  const bool lacks_x = p.backward && p.kernel == Kernel::kMaxPool &&
                       (!c.forward_input.count || c.forward_input.type != c.source.type);
  return c.target.count && !lacks_x && !p.channels_first && p.source_per_group == 1 &&
         p.target_per_group == 1 && !c.bias.count && !c.scale.count;
}

// In float64, every array is of that type, and there is no epilogue.
bool AreDoublesSupported(const Call& c, const Problem& p) {
  const bool is_wide = c.source.type == Type::kF64;
  for (const Buffer* b : {&c.weights, &c.target, &c.forward_input, &c.dw}) {
    if (b->count && (b->type == Type::kF64) != is_wide) return false;
  }
  for (const Buffer* b :
       {&c.bias, &c.scale, &c.shift, &c.gate, &c.residual, &c.derivative, &c.saved, &c.dbias}) {
    if (b->count && (is_wide || b->type == Type::kF64)) return false;
  }
  const EpilogueDescription& e = c.description.epilogue;
  const bool has_steps = e.activation != "identity" || HasBound({e.low, e.high});
  return !is_wide || (!has_steps && (p.kernel == Kernel::kFir || p.kernel == Kernel::kFft));
}

bool IsSupported(const Call& call, const Problem& p) {
  if (!AreDoublesSupported(call, p)) return false;
  if (call.gate.count && (p.kernel != Kernel::kIgemm || p.channels_first)) return false;
  if (p.mirrors_weights && (!Packs(p) || !p.backward)) return false;
  if (p.kernel >= Kernel::kMoments) return IsNormSupported(call, p);
  if (p.backward && (call.bias.count || call.scale.count || call.residual.count)) return false;
  if (!HasWeights(p)) return IsPoolSupported(call, p);
  const Axis& w_axis = p.axes[2];
  if (call.panels.count && !(Packs(p) && p.weight_batch == 1 && p.groups == 1)) return false;
  if (Packs(p)) {
    const auto has = [](const Axis& a, Index taps) {
      return a.taps == taps && a.stride == 1 && a.input_dilation == 1 && a.dilation == 1;
    };
    const Axis& depth = p.axes[0];
    const bool is_3x3 = has(depth, 1) && depth.source == 1 && depth.target == 1 && depth.pad == 0 &&
                        has(p.axes[1], 3) && has(w_axis, 3);
    return (call.dw.count || !call.dbias.count) && !call.segment_positions.count &&
           (is_3x3 || p.kernel == Kernel::kIgemm);
  }
  if (call.segment_positions.count) {
    const Index x = call.backward ? w_axis.target : w_axis.source;
    return p.kernel == Kernel::kDwconvNhwc && w_axis.stride * w_axis.input_dilation == 1 &&
           2 * x >= w_axis.source + w_axis.target;
  }
  if (p.kernel == Kernel::kDwconvNchwFlat) {
    const auto is_dense = [](const Axis& a) { return a.stride * a.input_dilation == 1; };
    return p.channels_first && std::all_of(p.axes, p.axes + 3, is_dense) && w_axis.dilation == 1 &&
           Between(w_axis.pad, 1, 3) && w_axis.taps == 2 * w_axis.pad + 1 &&
           w_axis.source == w_axis.target && w_axis.source <= kMaxFlatWidth;
  }
  const auto step = [&](int i) { return p.axes[i].stride * p.axes[i].input_dilation; };
  if (p.kernel == Kernel::kFir)
    return Between(Count({step(0), step(1), step(2)}), 1, kMaxFirPlanes);
  if (p.kernel == Kernel::kFft) {
    const auto is_unit = [](const Axis& a) {
      return max({a.source, a.target, a.taps}) == 1 && a.pad == 0;
    };
    return is_unit(p.axes[0]) && is_unit(p.axes[1]) && step(2) * w_axis.dilation == 1 &&
           w_axis.taps <= kMaxFftTaps && !call.dbias.count;
  }
  if (p.kernel == Kernel::kGemm) {
    const auto span = [&](int i) { return max(Extent(p.axes[i]), step(i)); };
    return Between(Count({span(0), span(1), span(2)}), 1, kMaxWindow);
  }
  return p.kernel != Kernel::kDwconvNchw || (p.channels_first && step(2) <= kMaxNchwStride);
}

bool BuffersFit(const Call& c, const Problem& p) {
  const auto image = [&](Index Axis::*array, Index per_group) {
    const Sizes s = Along(p.axes, array);
    return Count({p.weight_batch, p.batch, s[0], s[1], s[2], p.groups, per_group});
  };
  const Sizes k = Along(p.axes, &Axis::taps);
  const Index sources = image(&Axis::source, p.source_per_group),
              targets = image(&Axis::target, p.target_per_group);
  const Index outputs = HasWeights(p) ? p.target_per_group : 1;
  const Index weights =
      Count({p.weight_batch, k[0], k[1], k[2], p.groups, p.source_per_group, outputs});
  if (min({sources, targets, weights}) < 0) return false;
  const Index biases = p.weight_batch * (c.backward ? SourceChannels(p) : TargetChannels(p));
  const Index tokens = p.weight_batch * p.batch * (c.backward ? SourcePixels(p) : TargetPixels(p));
  const Index panel = clamp<Index>(c.description.panel, 1, kMaxStep);
  const Index panels = Count({RoundUp(p.target_per_group, panel), Taps(p), p.source_per_group});
  const auto fits = [](const Buffer& b, Index count, Type type = Type::kF32) {
    return !b.count || (b.count == count && b.type == type);
  };
  return c.source.count == sources && fits(c.saved, sources, c.source.type) &&
         fits(c.forward_input, targets, c.forward_input.type) &&
         fits(c.target, targets, c.target.type) && fits(c.derivative, targets, c.target.type) &&
         fits(c.weights, weights, c.weights.type) &&
         fits(c.residual, targets, (c.backward ? c.source : c.target).type) &&
         fits(c.dresidual, targets, c.source.type) &&
         fits(c.moments, p.weight_batch * p.batch * 2 * p.groups) && c.scale.count >= 0 &&
         c.scale.count % biases == 0 && c.scale.count == c.shift.count &&
         fits(c.divides, c.scale.count / biases) &&
         fits(c.dw, weights, c.source.type == Type::kF64 ? Type::kF64 : Type::kF32) &&
         fits(c.bias, biases, c.bias.type) && fits(c.dbias, biases) &&
         fits(c.segment_positions, tokens, Type::kS32) &&
         (c.target.count && HasWeights(p)) == !!c.weights.count + !!c.panels.count &&
         fits(c.gate, p.weight_batch * p.batch * SourceChannels(p), c.gate.type) &&
         fits(c.sums, p.batch * biases) && fits(c.panels, panels) &&
         (!HasWeights(p) ||
          (!c.dw.count == !c.forward_input.count && (c.backward || c.target.count)));
}

template <class T = void>
T* Data(const Buffer& b) {
  return b.count ? static_cast<T*>(b.data) : nullptr;
}

}  // namespace

const char* Assign(const std::vector<Buffer>& buffers, std::size_t operands,
                   std::vector<Call>& calls) {
  struct Field {
    std::string_view name;
    Buffer Call::*buffer;
    bool backward, is_result = false;
  };
  static constexpr Field kFields[] = {
      {"x", &Call::source, false},          {"w", &Call::weights, false},
      {"panels", &Call::panels, false},     {"gate", &Call::gate, false},
      {"sums", &Call::sums, false, true},   {"bias", &Call::bias, false},
      {"scale", &Call::scale, false},       {"shift", &Call::shift, false},
      {"residual", &Call::residual, false}, {"segment_positions", &Call::segment_positions, false},
      {"y", &Call::target, false, true},    {"derivative", &Call::derivative, false, true},
      {"moments", &Call::moments, false},   {"moments", &Call::moments, false, true},
      {"moments", &Call::moments, true},    {"bias", &Call::bias, true},
      {"scale", &Call::scale, true},        {"shift", &Call::shift, true},
      {"residual", &Call::residual, true},  {"dresidual", &Call::dresidual, true, true},
      {"dscale", &Call::dw, true, true},    {"dy", &Call::source, true},
      {"saved", &Call::saved, true},        {"x", &Call::forward_input, true},
      {"w", &Call::weights, true},          {"segment_positions", &Call::segment_positions, true},
      {"dx", &Call::target, true, true},    {"dw", &Call::dw, true, true},
      {"dbias", &Call::dbias, true, true},  {"divides", &Call::divides, false}};
  std::string_view names = calls[0].description.buffers;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(min(name.size() + 1, names.size()));
    const bool is_numbered = name.size() > 2 && name[1] == '.';
    const std::size_t number = is_numbered ? name[0] - '0' : 0;
    if (number >= calls.size()) return "unknown buffer";
    name.remove_prefix(2 * is_numbered);
    Call& call = calls[number];
    const auto found = std::find_if(std::begin(kFields), std::end(kFields), [&](const Field& f) {
      return f.name == name && f.backward == call.backward && f.is_result == (i >= operands);
    });
    if (found == std::end(kFields)) return "unknown buffer";
    if (buffers[i].type > Type::kF64 && name != "segment_positions")
      return "a buffer is not of floats";
    call.*found->buffer = buffers[i];
  }
  return names.empty() ? nullptr : "a buffer is missing";
}

const char* Check(const Call& c, Problem& p) {
  const EpilogueDescription& e = c.description.epilogue;
  const Activation activation = ReadActivation(e);
  if (activation.index < 0) return "unknown activation";
  if (!ReadKernel(c.description.kernel, p)) return "unknown kernel";
  if (!ReadShape(c.description, c.backward, p)) return "a size or a step is out of range";
  if (!IsSupported(c, p)) return "the kernel does not support this shape";
  if (!BuffersFit(c, p)) return "the buffers do not match the attributes";
  const Clamp clamp = {e.low, e.high};
  p.source = {Data(c.source), c.source.type, Data(c.saved), e.saves_output, clamp};
  p.epilogue = {Data(c.target), c.target.type,    clamp,
                activation,     Data(c.residual), Data(c.derivative)};
  p.target = c.backward ? Output{Data(c.target), c.target.type} : p.epilogue;
  if (c.backward) p.epilogue.type = c.source.type, p.epilogue.derivative = Data(c.dresidual);
  p.moments = Data<float>(c.moments), p.is_centred = c.description.is_centred;
  p.forward_input = {Data(c.forward_input), c.forward_input.type};
  p.is_prepared = c.panels.count, p.epsilon = c.description.epsilon;
  p.stored_weights = p.is_prepared ? Input{c.panels.data} : Input{Data(c.weights), c.weights.type};
  p.segment_positions = Data<std::int32_t>(c.segment_positions);
  p.dw = Data<float>(c.dw), p.dbias = Data<float>(c.dbias);
  return nullptr;
}

// Converting them here spares XLA an operation, and the threads a hand-over.
Parameters::Parameters(const Call& call, Problem& p, const Microkernels& uk) {
  const Index vectored = Packs(p)                    ? p.target_per_group
                         : p.kernel == Kernel::kNorm ? TargetChannels(p)
                                                     : 0;
  const bool padded = vectored % uk.lanes;
  const bool is_wide = p.source.type == Type::kF64;
  p.weights = is_wide ? nullptr : Widened(Packs(p) ? call.panels : call.weights, uk, false);
  p.bias = Widened(call.bias, uk, padded), p.gate = Widened(call.gate, uk, false);
  const Index channels = p.weight_batch * TargetChannels(p);
  p.affine = {Widened(call.scale, uk, padded), Widened(call.shift, uk, padded),
              call.scale.count / channels, channels, Data<float>(call.divides)};
  for (const Buffer* result : {&call.target, &call.derivative, &call.dresidual, &call.dw}) {
    AskForHugePages(result->data, result->count * Bytes(result->type));
  }
}

// If it is `padded`, a vector may be read past the end.
const float* Parameters::Widened(const Buffer& b, const Microkernels& uk, bool padded) {
  if (!b.count || (b.type == Type::kF32 && !padded)) return Data<float>(b);
  float* const copy = copies_.emplace_back(RoundUp(b.count, uk.lanes) + uk.lanes);
  Zero(copy + b.count, uk.lanes), uk.read({b.data, b.type}, {0, 1, b.count, 0}, copy, 0);
  return copy;
}

void Run(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const NamedKernel& kernel = kKernels[int(p.kernel)];
  kernel.run(p, uk, pool);
  if (p.dw && kernel.spreads_nan) RepairDw(p, uk, pool, kernel.run);
}

}  // namespace jk
