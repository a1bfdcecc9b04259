// The nchw kernel: a direct convolution whose vectors lie along a row, and whose tiles go down
// the plane, or along a sequence. It needs only one channel.
//
// A block's source rows are copied to scratch between zeros, and there split into one phase for
// each step of the stride. Every tap is then a plain load at some offset, times a broadcast weight.
// With input dilation, the target has phases instead, which are merged as they are written.
#include <vector>

#include "dwconv/prefetch.h"
#include "dwconv/taps.h"
#include "runtime/kernels.h"
#include "runtime/sums.h"

namespace jk {
namespace {

constexpr Index kMaxStride = 8;

// A task takes its channels through a run of (region, image) pairs.
struct NchwPlan : Operator {
  const Convolution p;
  Split split;
  Index threads, tasks;
  Regions regions;
  Index width;        // of one phase of a block's target row, in whole vectors
  Index phase_pitch;  // of one phase of a staged row
  Index rows;         // that a block stages for each channel of a group

  NchwPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(p) {
    const auto& [d_axis, h_axis, w_axis] = p.axes;
    const Index tile = uk.tile * h_axis.input_dilation, vector = uk.lanes * w_axis.input_dilation;
    const Index columns =
        max<Index>(IsSequence(p) ? 16 * uk.tile * vector : 256, 2 * Extent(w_axis));
    Sizes size;
    size[2] = min(RoundUp(EvenPart(w_axis.target, columns), vector), w_axis.target);
    const Index cached = 4096 / (size[2] * w_axis.stride * h_axis.stride * p.source_per_group);
    size[1] = min(RoundUp(EvenPart(h_axis.target, max({cached, tile, 2 * Extent(h_axis)})), tile),
                  h_axis.target);
    size[0] = EvenPart(d_axis.target, max({cached / size[1], 4 * Extent(d_axis)}));
    regions = Regions(p.axes, size);
    width = RoundUp(CeilDiv(size[2], w_axis.input_dilation), uk.lanes);
    phase_pitch =
        RoundUp(width + Extent(w_axis) / (w_axis.stride * w_axis.input_dilation) + 2, uk.lanes) +
        2 * uk.lanes;
    rows = Reach(d_axis, size[0]) * Reach(h_axis, size[1]);
    split = WithRuns(p, min(TargetChannels(p), WantedTasks(p)), regions.count() * p.batch);
    threads = machine.ThreadsFor(Work(p)), tasks = p.weight_batch * split.parts * split.runs;
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const auto& [d_axis, h_axis, w_axis] = p.axes;
    const double planes = Images(p) * TargetChannels(p), blocks = planes * regions.count();
    const double staged = blocks * p.source_per_group * min(rows, d_axis.source * h_axis.source);
    const Index vectors = CeilDiv(CeilDiv(w_axis.target, w_axis.input_dilation), uk.lanes);
    const double lines =
        Passes(p) * planes * p.source_per_group * RealPairs(d_axis) * w_axis.taps * vectors;
    Cost c = ArrayCost(p, uk.lanes);
    c.products = lines * RealPairs(h_axis);
    c.bytes *= 1.5;  // Rows are short streams.
    c.loads = c.products / 4 * (h_axis.taps <= h_axis.stride || h_axis.dilation > 1);
    c.steps = (IsSequence(p) ? lines / uk.tile : lines * CeilDiv(h_axis.target, uk.tile)) +
              4 * blocks * (1 + Passes(p));
    c.moves += staged * w_axis.stride * phase_pitch / uk.lanes;
    c.scalars = (w_axis.stride > 2) * staged * w_axis.stride * phase_pitch +
                (w_axis.input_dilation > 2) * Passes(p) * planes * TargetPixels(p) +
                4.0 * Passes(p) * p.weight_batch * Weights(p);
    return c;
  }
};

class NchwWorker : public Worker {
 public:
  NchwWorker(const NchwPlan& plan, const Problem& p, const PartialSums& sums, Workspace& workspace)
      : p_(p),
        uk_(plan.uk),
        plan_(plan),
        tasks_(sums),
        order_(p),
        h_axis_(p.axes[1], p.axes[1].input_dilation),
        stride_(p.axes[2].stride),
        input_dilation_(p.axes[2].input_dilation),
        slots_(Taps(p) * p.source_per_group),
        source_pitch_(stride_ * plan.phase_pitch),
        target_pitch_(input_dilation_ * plan.width),
        phased_floats_(
            input_dilation_ > 1 ? plan.regions.size[0] * plan.regions.size[1] * target_pitch_ : 0),
        taps_(workspace.Next().Get((slots_ + 1 + 2 * p.steps.pairs) * uk_.lanes)),
        sums_(workspace.Next().Get(slots_ * uk_.lanes)),
        stage_(workspace.Next().Get(p.source_per_group * plan.rows * source_pitch_)),
        padded_(workspace.Next().Get(stride_ > 2 ? PaddedFloats() : 0)),
        phased_(workspace.Next().Get(phased_floats_)),
        phased_input_(workspace.Next().Get(phased_floats_)),
        merged_(workspace.Next().Get(phased_floats_ + (2 + input_dilation_) * uk_.lanes)),
        rows_(input_dilation_ * plan.regions.size[0]),
        lines_(rows_.size() * p.source_per_group * p.axes[0].taps * p.axes[2].taps) {
    const Index tiles = CeilDiv(plan.regions.size[1], uk_.tile) + h_axis_.gap();
    segments_.resize(tiles * p.axes[1].taps);
    calls_.reserve(input_dilation_ * (tiles + plan.width / (uk_.lanes * uk_.tile) + 2));
    for (Index i = 0; i < uk_.lanes; ++i) every_[i] = i * stride_ * input_dilation_;
  }

  void Run(Index number) override {
    const Task task = tasks_[number];
    const Range channels = Range{0, TargetChannels(p_)}.Share(task.part, plan_.split.parts);
    const Range owned = OwnedSources(p_, channels);
    if (p_.dw) Zero(task.dw + channels.first * slots_, channels.size() * slots_);
    if (p_.dbias) Zero(task.dbias + owned.first, owned.size());
    // A limit on the images keeps the rounding error of their sums small.
    const Range run = Range{0, plan_.regions.count() * p_.batch}.Share(task.run, plan_.split.runs);
    for (Index first = run.first, end; first < run.end; first = end) {
      const Index region = first / p_.batch, shift = (task.weight_index - region) * p_.batch;
      end = min({(region + 1) * p_.batch, run.end, first + 64});
      if (region != region_) PrepareRegion(plan_.regions[region_ = region]);
      for (Index c = channels.first; c < channels.end; ++c) {
        RunChannel(task, {first + shift, end + shift}, c);
      }
    }
  }

 private:
  void RunChannel(const Task& task, Range images, Index c) {
    if (p_.finds_target) SplatWeights(task.weight_index * TargetChannels(p_) + c);
    if (p_.dw) Zero(sums_, slots_ * uk_.lanes);
    for (Index image = images.first; image < images.end; ++image) {
      const bool is_last = image + 1 == images.end;
      PlanPrefetch(is_last ? images.first : image + 1, c + is_last);
      RunBlock(image, c, task.dbias);
    }
    if (p_.dw) uk_.sum_rows({sums_}, {0, slots_, uk_.lanes, uk_.lanes}, task.dw + c * slots_);
  }

  // After the taps come a vector for the bias, and one for each scale and shift.
  ChannelSteps SplatSteps() const {
    const float* const bias = taps_ + slots_ * uk_.lanes;
    return {p_.steps.bias ? bias : nullptr,
            bias + uk_.lanes,
            bias + 2 * uk_.lanes,
            p_.steps.pairs,
            2 * uk_.lanes,
            p_.steps.divides};
  }

  void SplatWeights(Index channel) {
    uk_.splat(p_.weights + channel * slots_, slots_, taps_);
    const ChannelSteps own = FromChannel(p_.steps, channel);
    float* to = taps_ + slots_ * uk_.lanes;
    if (own.bias) uk_.splat(own.bias, 1, to);
    for (Index i = 0; i < own.pairs; ++i) {
      uk_.splat(own.scale + i * own.pair_step, 1, to += uk_.lanes);
      uk_.splat(own.shift + i * own.pair_step, 1, to += uk_.lanes);
    }
  }

  Index PaddedFloats() const { return plan_.rows * source_pitch_ + (2 + stride_) * uk_.lanes; }

  Index SourcePlane(Index image, Index channel) const {
    return (image * SourceChannels(p_) + channel) * SourcePixels(p_);
  }
  Index TargetPlane(Index image, Index channel) const {
    return (image * TargetChannels(p_) + channel) * TargetPixels(p_);
  }

  // Prepares the microkernel calls of one region, which serve every image and channel.
  void PrepareRegion(const Box& targets) {
    const auto& [d_axis, h_axis, w_axis] = p_.axes;
    targets_ = targets, sources_ = ForEachAxis(p_.axes, RealReads, targets);
    owned_ = ForEachAxis(p_.axes, Owned, targets);
    // The real columns start on a whole vector of the first phase.
    const Index first_read = FloorDiv(targets[2].first * stride_ - w_axis.pad, input_dilation_);
    left_ = sources_[2].size() ? RoundUp(sources_[2].first - first_read, stride_ * uk_.lanes) : 0;
    const Index origin = sources_[2].size() ? sources_[2].first - left_ : first_read;
    stride_ > 2 ? Zero(padded_, PaddedFloats())
                : Zero(stage_, p_.source_per_group * plan_.rows * source_pitch_);

    // The target and the forward input are used in place, unless they have phases.
    const Index row_step = input_dilation_ > 1 ? target_pitch_ : w_axis.target;
    const Index plane_step = row_step * (input_dilation_ > 1 ? targets[1].size() : h_axis.target);
    DwconvArgs s = {};
    s.source = stage_, s.taps = taps_, s.sums = sums_, s.steps = SplatSteps();
    s.prefetch = &prefetch_;
    s.target = &out_, s.forward_input = &forward_input_;
    calls_.clear();
    TargetRow* row = rows_.data();
    Line* line = lines_.data();
    for (Index phase = 0; phase < min(input_dilation_, targets[2].size()); ++phase) {
      s.rows = row;
      for (Index z = targets[0].first; z < targets[0].end; ++z) {
        const Line* first = line;
        for (Index m = 0; m < p_.source_per_group; ++m) {
          ForEachRealTap(d_axis, z, [&](Index i, Index from_z) {
            const Index rows = m * plan_.rows + (from_z - sources_[0].first) * sources_[1].size();
            ForEachTap(p_.axes[2], targets[2].first + phase, [&](Index k, Index from_x) {
              const Index x = from_x - origin;
              *line++ = {
                  rows * source_pitch_ + x % stride_ * plan_.phase_pitch + x / stride_,
                  order_.first + m * order_.channel_step + i * order_.step[0] + k * order_.step[2]};
            });
          });
        }
        *row++ = {(z - targets[0].first) * plane_step + phase * plan_.width, first, line};
      }
      s.rows_end = row;
      s.width = CeilDiv(targets[2].size() - phase, input_dilation_);
      IsSequence(p_) ? AddSequenceTiles(s) : AddColumnTiles(s, row_step);
    }
    tiles_ = 0;
    for (const DwconvArgs& call : calls_)
      tiles_ += (call.rows_end - call.rows) * CeilDiv(call.width, uk_.lanes);
    tiles_ *= max(!!p_.target.data + !!p_.dw, 1);
  }

  void AddColumnTiles(DwconvArgs s, Index row_step) {
    s.source_step = h_axis_.step() * source_pitch_, s.target_step = h_axis_.gap() * row_step;
    s.tap_step = h_axis_.chain() * order_.step[1];
    TapSegment* next = segments_.data();  // Each phase lists the same ones.
    h_axis_.ForEachTile(targets_[1], uk_.tile, [&](Index first, Index count) {
      s.segments = next;
      s.segments_end = next =
          h_axis_.List(first, count, sources_[1], -sources_[1].first * source_pitch_, source_pitch_,
                       order_.step[1], next);
      s.targets = count, s.target_at = (first - targets_[1].first) * row_step;
      calls_.push_back(s);
    });
  }

  // A tile is some adjacent vectors, which share no sources. The ragged end is one of its own.
  void AddSequenceTiles(DwconvArgs s) {
    s.source_step = s.target_step = uk_.lanes;
    for (Index x = 0, width = s.width; x < width; x += s.targets * s.width) {
      s.width = min(width - x, uk_.lanes),
      s.targets = clamp<Index>((width - x) / uk_.lanes, 1, uk_.tile);
      along_[s.targets] = {0, 0, (1u << s.targets) - 1, 1};
      s.segments = along_ + s.targets, s.segments_end = s.segments + 1;
      s.source = stage_ + x, s.target_at = x;
      calls_.push_back(s);
    }
  }

  // Calls use(rows of the array, the first one's number in the box) for each plane of a box.
  template <class Use>
  void ForEachPlane(Index Axis::*array, Index plane, const Box& b, Use use) const {
    const Index height = p_.axes[1].*array, width = p_.axes[2].*array;
    for (Index z = b[0].first; z < b[0].end && b[2].size() > 0; ++z) {
      use(Rows{plane + (z * height + b[1].first) * width + b[2].first, b[1].size(), b[2].size(),
               width},
          (z - b[0].first) * b[1].size());
    }
  }

  Range Span(Index Axis::*array, Index plane, const Box& b) const {
    const Index height = p_.axes[1].*array, width = p_.axes[2].*array;
    return {plane + (b[0].first * height + b[1].first) * width + b[2].first,
            plane + ((b[0].end - 1) * height + b[1].end - 1) * width + b[2].end};
  }

  void PlanPrefetch(Index image, Index c) {
    const bool is_unbroken = targets_[1].size() == 1 || plan_.regions.counts[2] == 1;
    if (!is_unbroken || (targets_[0].size() > 1 && plan_.regions.counts[1] > 1) || !prefetches_)
      return;
    AddPrefetch(
        prefetch_, p_,
        Span(&Axis::source, SourcePlane(image, ReadSources(p_, {c, c + 1}).first), sources_),
        Span(&Axis::target, TargetPlane(image, c), targets_), tiles_);
  }

  // Deinterleaves each row into `phases` rows, which are `pitch` apart.
  void SplitPhases(const float* from, Index rows, Index phases, Index pitch, Index count,
                   float* to) const {
    uk_.pick({from,
              to,
              every_,
              {{phases, 1, pitch},
               {CeilDiv(count, uk_.lanes), phases * uk_.lanes, uk_.lanes},
               {rows, phases * pitch, phases * pitch}}});
  }

  // Writes some rows of the target from their phases.
  void MergePhases(const float* phases, const Rows& r) const {
    const Index width = plan_.width;
    if (input_dilation_ == 2 && IsPlain(p_.target)) {
      return uk_.zip(phases, target_pitch_, width, static_cast<float*>(p_.target.data), r);
    }
    if (input_dilation_ == 2)
      uk_.zip(phases, target_pitch_, width, merged_, {0, r.rows, target_pitch_, target_pitch_});
    for (Index row = 0; input_dilation_ > 2 && row < r.rows * target_pitch_; row += target_pitch_) {
      for (Index phase = 0; phase < input_dilation_; ++phase) {
        for (Index i = 0; i < width; ++i)
          merged_[row + i * input_dilation_ + phase] = phases[row + phase * width + i];
      }
    }
    uk_.write(merged_, target_pitch_, p_.target, r);
  }

  void RunBlock(Index image, Index c, float* dbias) {
    const Index first_source = ReadSources(p_, {c, c + 1}).first;
    for (Index m = 0; m < p_.source_per_group; ++m) {
      float* const stage = stage_ + m * plan_.rows * source_pitch_;
      ForEachPlane(&Axis::source, SourcePlane(image, first_source + m), sources_,
                   [&](const Rows& r, Index row) {
                     float* const to = (stride_ > 2 ? padded_ : stage) + row * source_pitch_;
                     stride_ == 2
                         ? uk_.unzip(p_.source, r, to + left_ / 2, source_pitch_, plan_.phase_pitch)
                         : uk_.read(p_.source, r, to + left_, source_pitch_);
                   });
      if (stride_ > 2) {
        SplitPhases(padded_, sources_[0].size() * sources_[1].size(), stride_, plan_.phase_pitch,
                    plan_.phase_pitch - uk_.lanes, stage);
      }
    }

    const Index plane = TargetPlane(image, c), rows = targets_[0].size() * targets_[1].size();
    const Index corner = input_dilation_ > 1 ? 0 : Span(&Axis::target, plane, targets_).first;
    out_ = input_dilation_ > 1 ? Output{phased_} : p_.target;
    forward_input_ = input_dilation_ > 1 ? Input{phased_input_} : p_.forward_input;
    if (input_dilation_ > 1 && p_.dw) {
      ForEachPlane(&Axis::target, plane, targets_, [&](const Rows& r, Index row) {
        const Index at = row * target_pitch_;
        input_dilation_ == 2
            ? uk_.unzip(p_.forward_input, r, phased_input_ + at, target_pitch_, plan_.width)
            : uk_.read(p_.forward_input, r, merged_ + at, target_pitch_);
      });
      if (input_dilation_ > 2)
        SplitPhases(merged_, rows, input_dilation_, plan_.width, plan_.width, phased_input_);
    }
    for (DwconvArgs& s : calls_) {
      s.target_at += corner;
      if (p_.target.data) uk_.dwconv(s);
      if (p_.dw) uk_.dwconv_wgrad(s);
      s.target_at -= corner;
    }
    if (input_dilation_ > 1 && p_.target.data) {
      ForEachPlane(&Axis::target, plane, targets_, [&](const Rows& r, Index row) {
        MergePhases(phased_ + row * target_pitch_, r);
      });
    }

    if (!dbias) return;
    ForEachContiguous(owned_, Along(p_.axes, &Axis::source), [&](Index pixel, Index, Index count) {
      const Range own = OwnedSources(p_, {c, c + 1});
      uk_.sum_rows(p_.source,
                   {SourcePlane(image, own.first) + pixel, own.size(), count, SourcePixels(p_)},
                   dbias + own.first);
    });
  }

  const Problem& p_;
  const Microkernels& uk_;
  const bool prefetches_ = IsFromMemory(p_);
  const NchwPlan& plan_;
  const PartialSums& tasks_;
  const TapOrder order_;
  const TileAxis h_axis_;
  const Index stride_, input_dilation_;  // along a row
  const Index slots_, source_pitch_, target_pitch_, phased_floats_;
  float *const taps_, *const sums_, *const stage_, *const padded_;
  float *const phased_, *const phased_input_, *const merged_;
  std::vector<TargetRow> rows_;
  std::vector<Line> lines_;
  std::vector<TapSegment> segments_;
  std::vector<DwconvArgs> calls_;
  TapSegment along_[32];  // by the number of targets
  std::int32_t every_[kMaxLanes];
  Index region_ = -1, left_, tiles_;
  Box targets_, sources_, owned_;
  Output out_;
  Input forward_input_;
  Prefetch prefetch_ = {};
};

void NchwPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunSplit<NchwWorker>(pool, *this, arrays);
}

}  // namespace

Plan PlanDwconvNchw(const Convolution& p, const Machine& machine) {
  Require(p.channels_first && p.axes[2].stride * p.axes[2].input_dilation <= kMaxStride,
          "it takes only channels-first strides up to 8");
  return PlanRepaired(p, machine, Make<NchwPlan>, false);
}

}  // namespace jk
