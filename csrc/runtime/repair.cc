// Keeps a NaN or an infinity in x to the taps of dw that meet it.
//
// Some kernels fill their vectors by multiplying x with zeros beside dy, which gives a NaN to other
// taps too. If their dw is not finite, they run again with zeros for those values of x, whose
// products are then added here, one by one.
#include <cmath>

#include "fir/arrays.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

// Calls use(bits), a number as wide as the type in which only the exponent's bits are set.
template <class Use>
void WithExponent(Type type, Use use) {
  if (type == Type::kF64) return use(std::uint64_t{0x7ff} << 52);
  if (type == Type::kF32) return use(std::uint32_t{0xff} << 23);
  use(std::uint16_t(type == Type::kBF16 ? 0x7f80 : 0x7c00));
}

template <class Bits>
bool IsFinite(const void* array, Index at, Bits exponent) {
  Bits bits;
  std::memcpy(&bits, static_cast<const char*>(array) + at * sizeof bits, sizeof bits);
  return (bits & exponent) != exponent;
}

double Element(const Microkernels& uk, const Input& array, Index at) {
  if (array.type == Type::kF64) return static_cast<const double*>(array.data)[at];
  float vector[kMaxLanes];
  uk.read(array, {at, 1, 1, 0}, vector, 0);
  return vector[0];
}

// The pixel of dy that a tap pairs with this pixel of x, or -1.
Index SourceOf(const Problem& p, Index tap, Index pixel) {
  Index found = 0, step = 1;
  for (int i = 2; i >= 0; --i) {
    const Axis& a = p.axes[i];
    const Index at = pixel % a.target * a.stride + tap % a.taps * a.dilation - a.pad;
    if (at < 0 || at % a.input_dilation || at / a.input_dilation >= a.source) return -1;
    found += at / a.input_dilation * step, step *= a.source;
    pixel /= a.target, tap /= a.taps;
  }
  return found;
}

// `channel` is x's, counted through the weight batch. `pixels` are counted through the batch.
template <class T>
void AddProducts(const Problem& p, const Microkernels& uk, bool is_as_w, Index channel,
                 const std::vector<Index>& pixels) {
  const Index first_image = channel / TargetChannels(p) * p.batch;
  const Index own = channel % TargetChannels(p), size = TargetPixels(p), taps = Taps(p);
  for (Index m = 0; m < p.source_per_group; ++m) {
    const Index output = own / p.target_per_group * p.source_per_group + m;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index by_target = (channel * p.source_per_group + m + 1) * taps - 1 - tap;
      T& sum = reinterpret_cast<T*>(p.dw)[is_as_w ? Filter(p, channel, m)[tap] : by_target];
      for (auto n = pixels.begin(); n < pixels.end() && !std::isnan(sum); ++n) {
        const Index image = first_image + *n / size, source = SourceOf(p, tap, *n % size);
        if (source < 0) continue;
        const Index x = TargetView(p).At(image * size + *n % size, own);
        const Index dy = SourceView(p).At(image * SourcePixels(p) + source, output);
        sum += Element(uk, p.forward_input, x) * Element(uk, p.source, dy);
      }
    }
  }
}

struct RepairedPlan : Operator {
  const Convolution shape;
  const Planner kernel;
  const bool is_as_w;
  const Plan plan = kernel(shape, machine);

  RepairedPlan(const Convolution& p, const Machine& machine, Planner kernel, bool is_as_w)
      : Operator(machine), shape(p), kernel(kernel), is_as_w(is_as_w) {}

  void Run(const Arrays&, const Pool&) const override;
  Cost cost() const override { return plan->cost(); }
};

void RepairedPlan::Run(const Arrays& arrays, const Pool& pool) const {
  plan->Run(arrays, pool);
  const Problem p(shape, arrays);
  const bool is_wide = p.source.type == Type::kF64;
  bool is_finite = true;
  WithExponent(is_wide ? Type::kF64 : Type::kF32, [&](auto exponent) {
    const Index count = p.weight_batch * Weights(p);
    for (Index i = 0; i < count; ++i) is_finite &= IsFinite(p.dw, i, exponent);
  });
  if (is_finite) return;

  const Index channels = TargetChannels(p), size = TargetPixels(p), pixels = p.batch * size;
  const Index count = p.weight_batch * pixels * channels, bytes = Bytes(p.forward_input.type);
  const char* const x = static_cast<const char*>(p.forward_input.data);
  std::vector<char> zeroed(x, x + count * bytes);
  std::vector<std::vector<Index>> listed(p.weight_batch * channels);
  WithExponent(p.forward_input.type, [&](auto exponent) {
    for (Index i = 0; i < count; ++i) {
      if (IsFinite(x, i, exponent)) continue;
      std::fill_n(&zeroed[i * bytes], bytes, 0);
      const Index image = i / (size * channels);
      const Index channel = p.channels_first ? i / size % channels : i % channels;
      const Index pixel = p.channels_first ? i % size : i / channels % size;
      listed[image / p.batch * channels + channel].push_back(image % p.batch * size + pixel);
    }
  });
  Arrays finite = arrays;
  finite.forward_input.data = zeroed.data();
  kernel(ForDw(p), machine)->Run(finite, pool);
  for (Index channel = 0; channel < p.weight_batch * channels; ++channel) {
    (is_wide ? AddProducts<double> : AddProducts<float>)(p, uk, is_as_w, channel, listed[channel]);
  }
}

}  // namespace

Plan PlanRepaired(const Convolution& p, const Machine& machine, Planner kernel, bool is_as_w) {
  if (!p.finds_dw) return kernel(p, machine);
  return std::make_unique<RepairedPlan>(p, machine, kernel, is_as_w);
}

}  // namespace jk
