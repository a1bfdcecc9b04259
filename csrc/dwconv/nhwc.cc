// The nhwc kernel: a direct convolution whose vectors hold one pixel's channels, and whose tiles
// lie along a row. It takes any depthwise or grouped layer.
//
// A task packs its channels' taps, then walks through its blocks. In the backward pass a block
// yields dx, dw and dbias while its dy is in cache. Plain float32 pixels are read in place.
// Any other source is first staged: converted, multiplied by the activation's derivative, and
// transposed if it is channels-first. The input channels of a group count as further taps.
#include <vector>

#include "dwconv/nhwc_plan.h"
#include "dwconv/taps.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

class NhwcWorker : public Worker {
 public:
  NhwcWorker(const NhwcPlan& plan, const Problem& p, const PartialSums& sums, Workspace& workspace)
      : p_(p),
        uk_(plan.uk),
        plan_(plan),
        tasks_(sums),
        order_(p),
        w_axis_(p.axes[2], plan.gap),
        slots_(TapSlots(p)),
        grouped_(plan.expands_groups),
        pitch_(Pitch(Widest(plan.block_channels), uk_.lanes)),
        gather_pitch_(grouped_ ? RoundUp(SourcesOf(p, pitch_), uk_.lanes) : pitch_),
        packed_(Widest(plan.task_channels) * slots_),
        segments_(p.axes[2].taps),
        rows_(plan.regions.size[0] * plan.regions.size[1]),
        lines_(rows_.size() * p.axes[0].taps * p.axes[1].taps * p.source_per_group) {
    const auto get = [&](bool is_used, Index floats) {
      return workspace.Next().Get(is_used * floats);
    };
    taps_ = get(p.finds_target, packed_), sums_ = get(p.dw, 2 * packed_);
    bias_sums_ = get(p.dbias, 2 * BiasSums());
    stage_ = get(plan.staged, plan.reach * pitch_ * (grouped_ ? p.source_per_group : 1));
    gathered_ = get(grouped_, plan.reach * gather_pitch_ + 2 * uk_.lanes);
    transposed_ = get(p.channels_first, Volume(plan.regions.size) * pitch_ * (1 + p.finds_dw));
  }

  void Run(Index task_number) override {
    const Task task = tasks_[task_number];
    channels_ = Range{0, TargetChannels(p_)}.Part(task.part, plan_.task_channels, uk_.lanes);
    if (p_.target.data) PackTaps(p_, uk_, task.weight_index, channels_, taps_);
    const Index packed = RoundUp(channels_.size(), uk_.lanes) * slots_, biases = BiasSums();
    if (p_.dw) Zero(sums_, packed);
    if (p_.dbias) Zero(bias_sums_, 2 * biases);

    // Summing in two levels keeps the rounding error of a long run small.
    bool has_total = false;
    const auto move_sums = [&] {
      if (p_.dw && !has_total) Zero(sums_ + packed_, packed);
      if (p_.dw) uk_.add(sums_, 0, sums_ + packed_, {0, 1, packed, 0}), Zero(sums_, packed);
      if (p_.dbias)
        uk_.add(bias_sums_, 0, bias_sums_, {biases, 1, biases, 0}), Zero(bias_sums_, biases);
      has_total = true;
    };
    const Index regions = plan_.regions.count();
    const Range run = Range{0, p_.batch * regions}.Share(task.run, plan_.split.runs);
    for (Index number = run.first, pending = 0; number < run.end; ++number) {
      if (pending >= 1024) move_sums(), pending = 0;
      image_ = task.weight_index * p_.batch + number / regions;
      RunRegion(plan_.regions[number % regions]);
      pending += Volume(plan_.regions.size);
    }
    if (has_total) move_sums();
    if (p_.dw) UnpackSums(sums_ + has_total * packed_, task.dw);
    if (p_.dbias) {
      const Range own = OwnedSources(p_, channels_);
      std::copy_n(bias_sums_ + has_total * biases, own.size(), task.dbias + own.first);
    }
  }

 private:
  // The last part also takes the channels that do not fill a vector.
  Index Widest(Index part) const { return part + (TargetChannels(p_) % uk_.lanes ? uk_.lanes : 0); }

  Index BiasSums() const { return SourcesOf(p_, Widest(plan_.task_channels)) + uk_.lanes; }

  void UnpackSums(const float* sums, float* dw) {
    const Index taps = slots_;
    ForEachVector(uk_, channels_, [&](Index n, Range c) {
      const float* from = sums + n * slots_ * uk_.lanes;
      if (p_.channels_first) {
        return WriteTransposed(uk_, from, uk_.lanes, {dw}, {c.first * taps, c.size(), taps, taps});
      }
      uk_.write(from, uk_.lanes, {dw}, {c.first, taps, c.size(), TargetChannels(p_)});
    });
  }

  // Calls use(pixels, the first one's place in the box) for a box in the source or the target.
  template <class Use>
  void ForEachPixels(Index Axis::*array, const Box& box, Use use) const {
    const Sizes sizes = Along(p_.axes, array);
    ForEachContiguous(box, sizes, [&](Index pixel, Index place, Index count) {
      const Index first = image_ * Volume(sizes) + pixel;
      use(Range{first, first + count}, place);
    });
  }

  void Stage(const Box& sources, Range channels) {
    const Index per_group = p_.source_per_group, readers = p_.target_per_group;
    const Range read = ReadSources(p_, channels);
    ForEachPixels(&Axis::source, sources, [&](Range pixels, Index place) {
      float* const to = (grouped_ ? gathered_ : stage_) + place * gather_pitch_;
      source_.Read(uk_, p_.source, pixels, read, to, gather_pitch_);
    });
    if (!grouped_) return;
    const Index pixels = Volume(SizesOf(sources));
    ForEachVector(uk_, channels, [&](Index, Range c) {
      std::int32_t lanes[kMaxLanes];
      const Index group = c.first / readers;
      for (Index i = 0; i < uk_.lanes; ++i) {
        lanes[i] = (min(c.first + i, c.end - 1) / readers - group) * per_group;
      }
      uk_.pick(
          {gathered_ + group * per_group - read.first,
           stage_ + c.first - channels.first,
           lanes,
           {{1, 0, 0}, {per_group, 1, plan_.reach * pitch_}, {pixels, gather_pitch_, pitch_}}});
    });
  }

  // Lists a region's rows, one phase of the dilation after another, since those share sources.
  const TargetRow* ListRows(const Box& targets, const Sizes& source, const Sizes& target) {
    const auto& [d_axis, h_axis, w_axis] = p_.axes;
    const Index channel_step = grouped_ ? plan_.reach * pitch_ : 0;
    TargetRow* row = rows_.data();
    Line* line = lines_.data();
    for (Index z = targets[0].first; z < targets[0].end; ++z) {
      for (Index phase = 0; phase < min(h_axis.dilation, targets[1].size()); ++phase) {
        for (Index y = targets[1].first + phase; y < targets[1].end; y += h_axis.dilation) {
          const Line* first = line;
          ForEachRealTap(d_axis, z, [&](Index i, Index from_z) {
            ForEachRealTap(p_.axes[1], y, [&](Index j, Index from_y) {
              for (Index m = 0; m < p_.source_per_group; ++m) {
                *line++ = {from_z * source[0] + from_y * source[1] + m * channel_step,
                           order_.first + i * order_.step[0] + j * order_.step[1] +
                               m * order_.channel_step,
                           std::int32_t(m)};
              }
            });
          });
          *row++ = {z * target[0] + y * target[1], first, line};
        }
      }
    }
    return row;
  }

  // The elements that follow a block's in memory are mostly those of the next one.
  void PlanPrefetch(Prefetch& prefetch, const Box& sources, const Box& targets, Range c,
                    Index tiles) const {
    const auto next = [&](Index Axis::*array, const Box& box, Range channels) {
      Range found = {0, 0};
      int pieces = 0;
      ForEachPixels(array, box, [&](Range pixels, Index) {
        (array == &Axis::source ? source_ : target_)
            .ForEachRows(pixels, channels, [&](const Rows& r, Index) {
              const Index end = r.at + r.rows * r.step;
              if (pieces++ == 0 && r.count == r.step) found = {end, end + r.rows * r.step};
            });
      });
      return pieces == 1 ? found : Range{0, 0};
    };
    // The next block shares this one's halo.
    Range source = next(&Axis::source, sources, OwnedSources(p_, c));
    const Index fresh =
        Volume(SizesOf(ForEachAxis(p_.axes, Owned, targets))) * OwnedSources(p_, c).size();
    source.end = min(source.end, source.first + fresh);
    AddPrefetch(prefetch, p_, source, next(&Axis::target, targets, c), tiles);
  }

  void RunRegion(const Box& targets) {
    const Box sources = ForEachAxis(p_.axes, RealReads, targets);
    const auto steps = [](const Sizes& s, Index pixel) {
      return Sizes{s[1] * s[2] * pixel, s[2] * pixel, pixel};
    };
    const auto corner = [](const Box& b, const Sizes& steps) {
      return b[0].first * steps[0] + b[1].first * steps[1] + b[2].first * steps[2];
    };
    const Index all = TargetChannels(p_);
    const Sizes source =
        plan_.staged ? steps(SizesOf(sources), pitch_) : steps(Along(p_.axes, &Axis::source), all);
    const Sizes target = p_.channels_first ? steps(SizesOf(targets), pitch_)
                                           : steps(Along(p_.axes, &Axis::target), all);
    float* const transposed_input =
        transposed_ + (p_.channels_first ? Volume(plan_.regions.size) * pitch_ : 0);
    const Output out = p_.channels_first ? Output{transposed_, Type::kF32,
                                                  IsPlain(p_.target) ? p_.target.clamp : Clamp()}
                                         : p_.target;
    const Input forward_input = p_.channels_first ? Input{transposed_input} : p_.forward_input;
    Prefetch prefetch = {};

    DwconvArgs s;
    s.source = plan_.staged ? stage_ : static_cast<const float*>(p_.source.data);
    s.source_step = w_axis_.step() * source[2], s.target_step = w_axis_.gap() * target[2];
    s.tap_step = w_axis_.chain() * order_.step[2];
    s.segments = segments_.data();
    s.rows = rows_.data(), s.rows_end = ListRows(targets, source, target);
    s.group = grouped_ ? 1 : p_.source_per_group;
    s.overlaps = true, s.channel_step = 1, s.slots = slots_;
    s.target = &out, s.forward_input = &forward_input,
    s.prefetch = plan_.prefetches ? &prefetch : nullptr;
    const Index tiles = (s.rows_end - s.rows) * CeilDiv(targets[2].size(), uk_.tile) *
                        max(!!p_.target.data + !!p_.dw, 1);
    if (plan_.prefetches && !p_.channels_first) {
      PlanPrefetch(prefetch, sources, targets, channels_, tiles * CeilDiv(all, uk_.lanes));
    }

    for (Index block = 0; block < channels_.Parts(plan_.block_channels, uk_.lanes); ++block) {
      const Range c = channels_.Part(block, plan_.block_channels, uk_.lanes);
      if (plan_.prefetches && p_.channels_first) {
        PlanPrefetch(prefetch, sources, targets, c, tiles * CeilDiv(c.size(), uk_.lanes));
      }
      if (plan_.staged) Stage(sources, c);
      if (p_.dw && p_.channels_first) {
        ForEachPixels(&Axis::target, targets, [&](Range pixels, Index place) {
          target_.Read(uk_, p_.forward_input, pixels, c, transposed_input + place * pitch_, pitch_);
        });
      }
      const Index from =
          plan_.staged ? -corner(sources, source) : image_ * SourcePixels(p_) * all + c.first;
      const Index to =
          p_.channels_first ? -corner(targets, target) : image_ * TargetPixels(p_) * all + c.first;
      const Index slot = (c.first - channels_.first) * slots_;
      s.width = p_.channels_first ? max(c.size(), uk_.lanes) : c.size();
      s.steps = FromChannel(p_.steps, image_ / p_.batch * all + c.first);
      s.taps = taps_ + (p_.target.data ? slot : 0), s.sums = sums_ + (p_.dw ? slot : 0);
      ForEachSequence(p_, image_, targets[2], [&](Range run, Range real) {
        w_axis_.ForEachTile(run, uk_.tile, [&](Index first, Index count) {
          s.segments_end =
              w_axis_.List(first, count, real, from, source[2], order_.step[2], segments_.data());
          s.targets = count, s.target_at = to + first * target[2];
          if (p_.target.data) uk_.dwconv(s);
          if (p_.dw) uk_.dwconv_wgrad(s);
        });
      });
      if (p_.target.data && p_.channels_first) {
        ForEachPixels(&Axis::target, targets, [&](Range pixels, Index place) {
          target_.Write(uk_, transposed_ + place * pitch_, pitch_, p_.target, pixels, c);
        });
      }
      if (p_.dbias) SumBias(targets, OwnedSources(p_, c));
    }
  }

  void SumBias(const Box& targets, Range own) {
    float* to = bias_sums_ + own.first - OwnedSources(p_, channels_).first;
    ForEachPixels(&Axis::source, ForEachAxis(p_.axes, Owned, targets),
                  [&](Range pixels, Index) { source_.Sum(uk_, p_.source, pixels, own, to); });
  }

  const Problem& p_;
  const Microkernels& uk_;
  const NhwcPlan& plan_;
  const PartialSums& tasks_;
  const TapOrder order_;
  const TileAxis w_axis_;
  const Index slots_;
  const bool grouped_;
  const Index pitch_, gather_pitch_, packed_;
  const View source_ = SourceView(p_), target_ = TargetView(p_);
  float *taps_, *sums_, *bias_sums_;
  float *stage_, *gathered_;  // the source, by target channel and by its own
  float* transposed_;         // the target and the forward input, if they are channels-first
  std::vector<TapSegment> segments_;
  std::vector<TargetRow> rows_;
  std::vector<Line> lines_;
  Range channels_;
  Index image_;
};

}  // namespace

void NhwcPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunSplit<NhwcWorker>(pool, *this, arrays);
}

Plan PlanDwconvNhwc(const Convolution& p, const Machine& machine) {
  return std::make_unique<NhwcPlan>(p, machine);
}

}  // namespace jk
