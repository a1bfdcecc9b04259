// The fir kernel: a direct convolution whose vectors lie along the pixels, in float or double.
//
// It needs only one channel to fill them, in either layout and at any stride. A block's sources are
// taken apart into planes in cache, and its targets are put together from theirs. In the backward
// pass the planes of dy serve both dx and dw. Few taps leave it bound by memory, and many by the
// multiply-add units.
#include <optional>

#include "fir/planes.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr double kMaxPlanes = 1 << 12;

template <class T>
class FirWorker : public Worker {
 public:
  FirWorker(const FirPlan& plan, const Problem& p, const FilterSums& sums, Workspace& workspace)
      : plan_(plan),
        p_(p),
        sums_(sums),
        taps_(plan.taps.size()),
        woven_(workspace.Next()),
        source_(plan, p, &Axis::source, workspace, woven_),
        weights_(workspace.Next().Get<T>(plan.part * p_.source_per_group * taps_)) {
    if (p_.target.data) target_.emplace(plan, p, &Axis::target, workspace, woven_);
    if (p_.dw) forward_input_.emplace(plan, p, &Axis::target, workspace, woven_);
  }

  void Run(Index task) override {
    const Index number = task / plan_.runs, weight_index = number / plan_.parts;
    run_ = task % plan_.runs, channels_ = plan_.Part(number % plan_.parts);
    first_channel_ = weight_index * TargetChannels(p_);
    if (target_ && number != std::exchange(packed_, number)) PackWeights();

    const Range batch = {weight_index * p_.batch, (weight_index + 1) * p_.batch};
    const Range blocks = Range{0, plan_.blocks}.Share(run_, plan_.runs);
    for (Index n = blocks.first; n < blocks.end; ++n) {
      Box cells;
      Index rest = n;
      for (int i = 2; i >= 0; rest /= plan_.counts[i--]) {
        cells[i] = Range{0, plan_.axes[i].cells}.Part(rest % plan_.counts[i], plan_.block[i]);
      }
      RunBlock(batch.Part(rest, plan_.frame.images), cells);
    }
  }

 private:
  void PackWeights() {
    const T* const weights = WeightsAs<T>(p_);
    T* to = weights_;
    for (Index c = channels_.first; c < channels_.end; ++c) {
      for (Index m = 0; m < p_.source_per_group; ++m) {
        const Filter filter(p_, first_channel_ + c, m);
        for (const Index tap : plan_.taps) *to++ = weights[filter[tap]];
      }
    }
  }

  // Covers the block's own cells with tiles that do not overlap.
  void ListTiles(Index images, const Sizes& sizes) {
    if (std::exchange(listed_, {images, sizes}) == std::pair(images, sizes)) return;
    const Index lanes = plan_.lanes, step = plan_.step / lanes;
    std::vector<char> is_wanted(plan_.frame.plane / lanes);
    for (Index row = 0; row < images * sizes[0] * sizes[1]; ++row) {
      const Index plane = row / sizes[1];
      const Index at = plan_.frame.At(plane / sizes[0], plane % sizes[0], row % sizes[1]);
      std::fill(&is_wanted[at / lanes], &is_wanted[CeilDiv(at + sizes[2], lanes)], true);
    }
    tiles_.clear();
    for (Index n = 0; n < Index(is_wanted.size()); ++n) {
      if (!is_wanted[n]) continue;
      tiles_.push_back(n * lanes);
      for (Index i = 0; i < kFirTile; ++i) is_wanted[n + i * step] = false;
    }
  }

  void RunBlock(Range images, const Box& cells) {
    Box sources, targets;
    for (int i = 0; i < 3; ++i) {
      const Axis& a = p_.axes[i];
      const Polyphase& own = plan_.axes[i];
      sources[i] = {own.origin + cells[i].first * a.stride,
                    own.origin + (cells[i].end - 1 + own.reach) * a.stride + own.source_places};
      targets[i] = {cells[i].first * a.input_dilation,
                    min(cells[i].end * a.input_dilation, a.target)};
    }
    ListTiles(images.size(), SizesOf(cells));
    if (p_.dw) forward_input_->Read(p_.forward_input, images, targets, channels_);
    const Range read = ReadSources(p_, channels_);
    for (Index n = 0; n < read.Parts(plan_.chunk); ++n) {
      const Range chunk = read.Part(n, plan_.chunk);
      source_.Read(p_.source, images, sources, chunk);
      for (Index c = channels_.first; c < channels_.end;) {
        const Range own = channels_.Within({c, RoundUp(c + 1, p_.target_per_group)});
        Multiply(own, ReadSources(p_, own), chunk), c = own.end;
      }
    }
    if (target_) target_->Write(p_.target, images, targets, channels_);
    if (p_.dbias) SumBias(images, targets);
  }

  // Of some targets in one group, by those of its sources that are in the chunk.
  void Multiply(Range targets, Range group, Range chunk) {
    const Range sources = group.Within(chunk);
    const Index own = targets.first - channels_.first, channel = first_channel_ + targets.first;
    const Index m = sources.first - group.first;
    FirArgs<T> args;
    args.source = source_.Plane(0, sources.first - chunk.first);
    args.sources = sources.size(), args.targets = targets.size();
    args.plane = plan_.frame.plane, args.step = plan_.step;
    args.tiles = tiles_.data(), args.tiles_end = args.tiles + tiles_.size();
    args.offsets = plan_.offsets.data();
    for (Index plane = 0; plane < plan_.target_planes; ++plane) {
      args.segments = plan_.segments.data() + plan_.first_segments[plane];
      args.segments_end = plan_.segments.data() + plan_.first_segments[plane + 1];
      if (target_) {
        args.target = target_->Plane(plane, own);
        args.weights = weights_ + (own * p_.source_per_group + m) * taps_;
        args.source_taps = taps_, args.target_taps = taps_ * p_.source_per_group;
        const bool is_last = sources.end == group.end;
        args.accumulates = m > 0,
        args.steps = is_last ? FromChannel(p_.steps, channel) : ChannelSteps();
        FirOf<T>(plan_.uk).convolve(args);
      }
      if (p_.dw) {
        args.target = forward_input_->Plane(plane, own);
        args.sums = sums_.Dw(run_, channel, m);
        args.source_taps = Taps(p_), args.target_taps = Taps(p_) * p_.source_per_group;
        FirOf<T>(plan_.uk).correlate(args);
      }
    }
  }

  void SumBias(Range images, const Box& targets) {
    const Range own = OwnedSources(p_, channels_);
    const Index all = SourceChannels(p_), pixels = SourcePixels(p_);
    std::vector<float> sums(own.size() + kMaxLanes);
    const auto add = [&](Index pixel, Index, Index count) {
      for (Index n = images.first; n < images.end; ++n) {
        const Index first = n * pixels + pixel;
        SourceView(p_).Sum(plan_.uk, p_.source, {first, first + count}, own, sums.data());
      }
    };
    ForEachContiguous(ForEachAxis(p_.axes, Owned, targets), Along(p_.axes, &Axis::source), add);
    double* const to = sums_.Dbias(run_) + images.first / p_.batch * all + own.first;
    for (Index i = 0; i < own.size(); ++i) to[i] += sums[i];
  }

  const FirPlan& plan_;
  const Problem& p_;
  const FilterSums& sums_;
  const Index taps_;
  Reusable& woven_;
  Planes<T> source_;
  std::optional<Planes<T>> target_, forward_input_;
  T* const weights_;  // [target, source, tap]
  std::vector<Index> tiles_;
  std::pair<Index, Sizes> listed_ = {};
  Index packed_ = -1, run_, first_channel_;
  Range channels_;
};

template <class T>
void RunAs(const FirPlan& plan, const Problem& p, const Pool& pool) {
  const FilterSums sums(p, plan.runs);
  RunTasks<FirWorker<T>>(pool, plan, p, sums);
  sums.AddUp<T>(plan.taps, plan.machine, pool);
}

}  // namespace

void FirPlan::Run(const Arrays& arrays, const Pool& pool) const {
  (p.source_type == Type::kF64 ? RunAs<double> : RunAs<float>)(*this, {p, arrays}, pool);
}

Plan PlanFir(const Convolution& p, const Machine& machine) {
  double planes = 1;
  for (const Axis& a : p.axes) planes *= a.stride * a.input_dilation;
  Require(planes <= kMaxPlanes, "it takes only strides whose product is up to 4096");
  return PlanRepaired(p, machine, Make<FirPlan>, true);
}

}  // namespace jk
