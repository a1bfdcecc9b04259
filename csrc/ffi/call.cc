#include "ffi/call.h"

#include <sys/mman.h>

#include <initializer_list>
#include <new>

#include "runtime/isa.h"
#include "runtime/kernels.h"
#include "runtime/tasks.h"

namespace jk {
namespace {

// With these, no offset overflows.
constexpr Index kMaxStep = 1 << 20, kMaxSize = Index{1} << 40;
constexpr Index kMaxNchwStride = 8, kMaxFlatWidth = 2048, kMaxWindow = 1 << 13;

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
  void (*run)(const Problem&, const Microkernels&, const Pool&);
};

// In the order of Kernel.
constexpr NamedKernel kKernels[] = {{"dwconv_nhwc", RunDwconvNhwc},
                                    {"dwconv_nchw", RunDwconvNchw},
                                    {"dwconv_nchw_flat", RunDwconvNchwFlat},
                                    {"gemm", RunGemm}};

bool ReadKernel(std::string_view name, Problem& p) {
  const auto found = std::find_if(std::begin(kKernels), std::end(kKernels),
                                  [&](const NamedKernel& kernel) { return kernel.name == name; });
  p.kernel = Kernel(found - kKernels);
  return found != std::end(kKernels);
}

// Every ISA has the same list. Returns -1 for a name that is not in it.
int FindActivation(std::string_view name) {
  const char* const* names = AvailableIsas().front()->activations;
  for (int index = 0; names[index]; ++index) {
    if (name == names[index]) return index;
  }
  return -1;
}

bool ReadShape(const Description& d, bool backward, Problem& p) {
  p.backward = backward, p.channels_first = d.channels_first;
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

bool IsSupported(const Call& call, const Problem& p) {
  const Axis& w_axis = p.axes[2];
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
  if (p.kernel == Kernel::kGemm) {
    const auto span = [&](int i) {
      return max(Extent(p.axes[i]), p.axes[i].stride * p.axes[i].input_dilation);
    };
    return Between(Count({span(0), span(1), span(2)}), 1, kMaxWindow);
  }
  return p.kernel != Kernel::kDwconvNchw ||
         (p.channels_first && w_axis.stride * w_axis.input_dilation <= kMaxNchwStride);
}

bool BuffersFit(const Call& c, const Problem& p) {
  const auto image = [&](Index Axis::*array, Index per_group) {
    const Sizes s = Along(p.axes, array);
    return Count({p.weight_batch, p.batch, s[0], s[1], s[2], p.groups, per_group});
  };
  const Sizes k = Along(p.axes, &Axis::taps);
  const Index sources = image(&Axis::source, p.source_per_group),
              targets = image(&Axis::target, p.target_per_group);
  const Index weights =
      Count({p.weight_batch, k[0], k[1], k[2], p.groups, p.source_per_group, p.target_per_group});
  if (min({sources, targets, weights}) < 0) return false;
  const Index biases = p.weight_batch * (c.backward ? SourceChannels(p) : TargetChannels(p));
  const Index tokens = p.weight_batch * p.batch * (c.backward ? SourcePixels(p) : TargetPixels(p));
  const auto fits = [](const Buffer& b, Index count, Type type = Type::kF32) {
    return !b.count || (b.count == count && b.type == type);
  };
  return c.source.count == sources && fits(c.saved, sources, c.source.type) &&
         fits(c.forward_input, targets, c.forward_input.type) &&
         fits(c.target, targets, c.target.type) && fits(c.derivative, targets, c.target.type) &&
         fits(c.weights, weights, c.weights.type) && fits(c.residual, targets, c.target.type) &&
         c.scale.count >= 0 && c.scale.count % biases == 0 && c.scale.count == c.shift.count &&
         fits(c.dw, weights) && fits(c.bias, biases, c.bias.type) && fits(c.dbias, biases) &&
         fits(c.segment_positions, tokens, Type::kS32) && !c.target.count == !c.weights.count &&
         !c.dw.count == !c.forward_input.count && (c.backward || c.target.count);
}

template <class T = void>
T* Data(const Buffer& b) {
  return b.count ? static_cast<T*>(b.data) : nullptr;
}

// Weights in float32. Converting them here spares XLA an operation, and the threads a hand-over.
struct Widened {
  const Scratch copy;
  const float* floats;

  Widened(const Buffer& b, const Microkernels& uk)
      : copy(b.type == Type::kF32 ? 0 : RoundUp(b.count, uk.lanes)),
        floats(copy ? copy : Data<float>(b)) {
    if (copy) uk.read({b.data, b.type}, {0, 1, b.count, 0}, copy, 0);
  }
};

// The allocator maps a large result afresh on each call, and faulting it in 4 KiB at a time costs
// more than computing it.
void AskForHugePages([[maybe_unused]] void* array, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (!array || bytes < 2 * kHuge) return;
  const auto start = reinterpret_cast<std::uintptr_t>(array);
  const auto first = (start + kHuge - 1) / kHuge * kHuge, end = (start + bytes) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

const char* Assign(const std::vector<Buffer>& buffers, std::size_t operands, Call& call) {
  struct Field {
    std::string_view name;
    Buffer Call::*buffer;
    bool backward, is_result = false;
  };
  static constexpr Field kFields[] = {{"x", &Call::source, false},
                                      {"w", &Call::weights, false},
                                      {"bias", &Call::bias, false},
                                      {"scale", &Call::scale, false},
                                      {"shift", &Call::shift, false},
                                      {"residual", &Call::residual, false},
                                      {"segment_positions", &Call::segment_positions, false},
                                      {"y", &Call::target, false, true},
                                      {"derivative", &Call::derivative, false, true},
                                      {"dy", &Call::source, true},
                                      {"saved", &Call::saved, true},
                                      {"x", &Call::forward_input, true},
                                      {"w", &Call::weights, true},
                                      {"segment_positions", &Call::segment_positions, true},
                                      {"dx", &Call::target, true, true},
                                      {"dw", &Call::dw, true, true},
                                      {"dbias", &Call::dbias, true, true}};
  std::string_view names = call.description.buffers;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(min(name.size() + 1, names.size()));
    const auto found = std::find_if(std::begin(kFields), std::end(kFields), [&](const Field& f) {
      return f.name == name && f.backward == call.backward && f.is_result == (i >= operands);
    });
    if (found == std::end(kFields)) return "unknown buffer";
    if (buffers[i].type > Type::kF16 && name != "segment_positions")
      return "a buffer is not of floats";
    call.*found->buffer = buffers[i];
  }
  return names.empty() ? nullptr : "a buffer is missing";
}

const char* Check(const Call& c, Problem& p) {
  const EpilogueDescription& e = c.description.epilogue;
  const Activation activation = {FindActivation(e.activation), e.alpha};
  if (activation.index < 0) return "unknown activation";
  if (!ReadKernel(c.description.kernel, p)) return "unknown kernel";
  if (!ReadShape(c.description, c.backward, p)) return "a size or a step is out of range";
  if (!IsSupported(c, p)) return "the kernel does not support this shape";
  if (!BuffersFit(c, p)) return "the buffers do not match the attributes";
  const Clamp clamp = {e.low, e.high};
  p.source = {Data(c.source), c.source.type, Data(c.saved), e.saves_output, clamp};
  p.target = {Data(c.target), c.target.type};
  if (!c.backward) {
    p.target = {Data(c.target), c.target.type,    clamp,
                activation,     Data(c.residual), Data(c.derivative)};
  }
  p.forward_input = {Data(c.forward_input), c.forward_input.type};
  p.segment_positions = Data<std::int32_t>(c.segment_positions);
  p.dw = Data<float>(c.dw), p.dbias = Data<float>(c.dbias);
  return nullptr;
}

bool Run(const Call& call, Problem& p, const Microkernels& microkernels, const Pool& pool) {
  for (void* result : {p.target.data, p.target.derivative}) {
    AskForHugePages(result, p.weight_batch * p.batch * TargetPixels(p) * TargetChannels(p) *
                                Bytes(p.target.type));
  }
  try {
    const Widened weights(call.weights, microkernels), bias(call.bias, microkernels);
    const Widened scale(call.scale, microkernels), shift(call.shift, microkernels);
    p.weights = weights.floats, p.bias = bias.floats;
    const Index channels = p.weight_batch * TargetChannels(p);
    p.affine = {scale.floats, shift.floats, call.scale.count / channels, channels};
    kKernels[int(p.kernel)].run(p, microkernels, pool);
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

}  // namespace jk
