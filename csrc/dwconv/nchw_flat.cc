// The flat nchw kernel: a direct convolution with no stride, whose vectors run along the rows and
// on from each row into the next. It takes rows of 3, 5 or 7 centred taps, and any number of
// channels.
//
// A block is a band of whole rows in a few adjacent channels. It is copied to scratch,
// with rows of zeros for the padding.
#include <vector>

#include "dwconv/taps.h"
#include "runtime/kernels.h"
#include "runtime/tasks.h"

namespace jk {
namespace {

// A task takes its channels, a block's worth at a time, through a run of (region, image) pairs.
struct FlatPlan {
  Split split;
  Regions regions;
  Index channels;             // of a block
  Index pitch, source_pitch;  // of a band, and of its source, with their margins
  Index depth;                // source bands for each channel

  FlatPlan(const Problem& p, const Microkernels& uk) {
    const auto& [d_axis, h_axis, w_axis] = p.axes;
    const Index floats = 4096, width = w_axis.target;
    const Index rows = EvenPart(h_axis.target, max(floats / width, 4 * Extent(h_axis)));
    regions = Regions(p, {EvenPart(d_axis.target, 4 * Extent(d_axis)), rows, width});
    pitch = RoundUp(rows * width, uk.lanes) + uk.lanes;
    source_pitch = RoundUp((rows + Extent(h_axis) - 1) * width, uk.lanes) + 2 * uk.lanes;
    depth = Reach(d_axis, regions.size[0]);
    const Index each =
        max(source_pitch * depth, p.dw ? Taps(p) * p.source_per_group * uk.lanes / 2 : 0);
    channels = RoundUp(max<Index>(floats / each, 1), min<Index>(p.target_per_group, 32));
    const Index blocks = CeilDiv(TargetChannels(p), channels);
    split = WithRuns(p, min(blocks, WantedTasks(p)), regions.count() * p.batch);
  }
};

class FlatWorker {
 public:
  FlatWorker(const Problem& p, const Microkernels& uk, const FlatPlan& plan)
      : p_(p),
        uk_(uk),
        plan_(plan),
        order_(p),
        slots_(Taps(p) * p.source_per_group),
        stage_floats_(SourcesOf(p, plan.channels) * plan.depth * plan.source_pitch),
        input_floats_(p.dw ? plan.channels * plan.pitch + uk.lanes : 0),
        stage_(stage_floats_),
        forward_input_(input_floats_),
        results_(plan.channels * plan.pitch),
        sums_(p.dw ? plan.channels * slots_ * uk.lanes : 0),
        columns_(plan.pitch),
        lines_(plan.regions.size[0] * slots_ / p.axes[2].taps),
        first_lines_(plan.regions.size[0] + 1) {
    for (Index i = 1; i < plan.pitch; ++i) {
      columns_[i] = columns_[i - 1] + 1 < p.axes[2].target ? columns_[i - 1] + 1 : 0;
    }
  }

  void Run(const Task& task) {
    const Range all = {0, TargetChannels(p_)};
    const Range blocks = Range{0, all.Parts(plan_.channels)}.Share(task.part, plan_.split.parts);
    ZeroSums(p_, task,
             Range{blocks.first * plan_.channels, blocks.end * plan_.channels}.Within(all));
    ForEachRegionOfRun(p_, plan_.regions.count(), plan_.split, task,
                       [&](Index region, Range images) {
                         if (region != region_) PrepareRegion(plan_.regions[region_ = region]);
                         // Without sums to keep, the order of memory is best.
                         const Index together = p_.dw ? images.size() : 1;
                         for (Index first = images.first; first < images.end; first += together) {
                           for (Index block = blocks.first; block < blocks.end; ++block) {
                             const Range c = all.Part(block, plan_.channels);
                             if (p_.dw) Zero(sums_, c.size() * slots_ * uk_.lanes);
                             for (Index n = 0; n < together; ++n) {
                               const bool is_last = n + 1 == together;
                               PlanPrefetch(is_last ? first : first + n + 1,
                                            c.first + is_last * c.size(), c.size());
                               RunBlock(task, first + n, c);
                             }
                             if (p_.dw)
                               uk_.sum_rows({sums_}, {0, c.size() * slots_, uk_.lanes, uk_.lanes},
                                            task.dw + c.first * slots_);
                           }
                         }
                       });
  }

 private:
  void PrepareRegion(const Box& targets) {
    const auto& [d_axis, h_axis, w_axis] = p_.axes;
    targets_ = targets, sources_ = ForEachAxis(p_, RealReads, targets);
    owned_ = ForEachAxis(p_, Owned, targets);
    // The real rows start on a whole vector.
    const Index above = sources_[1].size()
                            ? (sources_[1].first - Reads(h_axis, targets[1]).first) * w_axis.source
                            : 0;
    top_ = RoundUp(above, uk_.lanes);
    Zero(stage_, stage_floats_);
    if (p_.dw) Zero(forward_input_, input_floats_);
    Line* line = lines_.data();
    for (Index z = 0; z < targets[0].size(); ++z) {
      first_lines_[z] = line;
      for (Index m = 0; m < p_.source_per_group; ++m) {
        ForEachRealTap(d_axis, targets[0].first + z, [&](Index i, Index from_z) {
          const Index band = (m * plan_.depth + from_z - sources_[0].first) * plan_.source_pitch;
          for (Index j = 0; j < p_.axes[1].taps; ++j) {
            *line++ = {
                band + top_ - above + j * p_.axes[1].dilation * p_.axes[2].source,
                order_.first + m * order_.channel_step + i * order_.step[0] + j * order_.step[1]};
          }
        });
      }
    }
    first_lines_[targets[0].size()] = line;
  }

  // Some channels of one band of a box in the source or target.
  Rows Band(Index Axis::* array, Index image, Range c, Index z, Range rows) const {
    const Index all = array == &Axis::source ? SourceChannels(p_) : TargetChannels(p_);
    const Index pixels = Volume(Along(p_.axes, array)), width = p_.axes[2].source;
    return {(image * all + c.first) * pixels + (z * p_.axes[1].*array + rows.first) * width,
            c.size(), rows.size() * width, pixels};
  }

  void PlanPrefetch(Index image, Index channel, Index count) {
    if (!prefetches_ || targets_[0].size() > 1 || (count > 1 && plan_.regions.count() > 1)) return;
    const auto span = [](const Rows& r) {
      return Range{r.at, r.at + (r.rows - 1) * r.step + r.count};
    };
    const Range c = {channel, channel + count};
    const Rows target = Band(&Axis::target, image, c, targets_[0].first, targets_[1]);
    AddPrefetch(
        prefetch_, p_,
        span(Band(&Axis::source, image, ReadSources(p_, c), sources_[0].first, sources_[1])),
        span(target), count * max<Index>(target.count / (4 * uk_.lanes), 1));
  }

  void RunBlock(const Task& task, Index image, Range c) {
    const Index channel_pitch = plan_.depth * plan_.source_pitch;
    for (Index z = 0; z < sources_[0].size(); ++z) {
      uk_.read(p_.source,
               Band(&Axis::source, image, ReadSources(p_, c), sources_[0].first + z, sources_[1]),
               stage_ + z * plan_.source_pitch + top_, channel_pitch);
    }
    const Index first = task.weight_index * TargetChannels(p_) + c.first;
    const bool is_direct = IsPlain(p_.target);
    FlatArgs f;
    f.source = stage_, f.source_step = p_.source_per_group * channel_pitch;
    f.planes = c.size(), f.width = p_.axes[2].target, f.pixels = targets_[1].size() * f.width;
    f.first_in_group = c.first % p_.target_per_group, f.per_group = p_.target_per_group,
    f.columns = columns_.data();
    f.taps = p_.axes[2].taps, f.tap_step = order_.step[2], f.slots = slots_;
    f.sums = sums_, f.prefetch = prefetch_.count ? &prefetch_ : nullptr;
    for (Index z = 0; z < targets_[0].size(); ++z) {
      const Rows band = Band(&Axis::target, image, c, targets_[0].first + z, targets_[1]);
      f.lines = first_lines_[z], f.lines_end = first_lines_[z + 1];
      if (p_.target.data) {
        f.weights = p_.weights + first * slots_, f.bias = p_.bias ? p_.bias + first : nullptr;
        f.target = is_direct ? static_cast<float*>(p_.target.data) + band.at : results_;
        f.target_step = is_direct ? band.step : plan_.pitch;
        f.affine = FromChannel(p_.affine, first);
        f.clamp = is_direct ? p_.target.clamp : Clamp();
        uk_.dwconv_flat(f);
        if (!is_direct) uk_.write(results_, plan_.pitch, p_.target, band);
      }
      if (p_.dw) {
        f.forward_input = forward_input_ + uk_.lanes, f.input_step = plan_.pitch;
        uk_.read(p_.forward_input, band, forward_input_ + uk_.lanes, plan_.pitch);
        uk_.dwconv_flat_wgrad(f);
      }
    }
    const Range own = OwnedSources(p_, c);
    for (Index z = owned_[0].first; p_.dbias && z < owned_[0].end; ++z) {
      uk_.sum_rows(p_.source, Band(&Axis::source, image, own, z, owned_[1]),
                   task.dbias + own.first);
    }
  }

  const Problem& p_;
  const Microkernels& uk_;
  const bool prefetches_ = IsFromMemory(p_);
  const FlatPlan& plan_;
  const TapOrder order_;
  const Index slots_, stage_floats_, input_floats_;
  const Scratch stage_, forward_input_, results_, sums_;
  std::vector<std::int32_t> columns_;
  std::vector<Line> lines_;
  std::vector<const Line*> first_lines_;  // for each of the region's target planes
  Index region_ = -1, top_;
  Box targets_, sources_, owned_;
  Prefetch prefetch_ = {};
};

}  // namespace

void RunDwconvNchwFlat(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunTasks<FlatWorker>(p, uk, pool, FlatPlan(p, uk));
}

}  // namespace jk
