// The block kernel: an expansion, a depthwise layer and a projection, or any two of them.
//
// The hidden activations, which are the largest, stay in one thread's cache. The expansion fills a
// ring with the rows that a step's windows need, so only the rows at the ends of a band are found
// twice. The multiply-add units bound it.
//
// Where bands would be too thin for that, the hidden activations are found first, in tasks that
// also divide the channels. The projection is then a plain product, with the same order of sums.
#include "block/projection.h"
#include "runtime/kernels.h"
#include "runtime/sums.h"

namespace jk {
namespace {

// Up to so many pixels, reading all the weights for each band never pays.
constexpr Index kFewPixels = 256;

struct Layers {
  std::optional<Problem> expand, depthwise, project;
  float* row_sums;  // [row][hidden channel]
};

class BandWorker : public Worker {
 public:
  BandWorker(const BandPlan& plan, const Layers& layers, Workspace& workspace)
      : plan_(plan),
        b_(layers),
        uk_(plan.uk),
        pitch_(plan.pitch),
        ring_(workspace.Next()),
        hidden_(
            workspace.Next().Get(b_.project ? plan.step * plan.width * pitch_ + uk_.lanes : 0)) {
    if (b_.expand) expand_.emplace(*b_.expand, uk_, workspace).SetPhase(*plan.phase);
    if (b_.depthwise) depthwise_.emplace(*b_.depthwise, uk_, *plan.tiles, workspace);
    if (b_.project) project_.emplace(plan, *b_.project, workspace, hidden_);
  }

  void Run(Index task) override {
    const Range band = plan_.bands[task / plan_.parts.parts],
                part = plan_.parts[task % plan_.parts.parts];
    const Index steps = CeilDiv(band.size(), plan_.step), slices = part.Parts(plan_.slice);
    if (project_) project_->SetBand(Pixels(band));
    if (depthwise_) SetRing(band, steps);
    for (Index slice = 0; slice < slices; ++slice) {
      const Range channels = part.Part(slice, plan_.slice);
      if (depthwise_) depthwise_->SetSlice(channels), filled_ = origin_;
      for (Index step = 0; step < steps; ++step) {
        const Range rows = band.Share(step, steps);
        const bool ends_slice = step + 1 == steps && slice + 1 < slices;
        const Lookahead next = ends_slice ? Ahead(part.Part(slice + 1, plan_.slice)) : Lookahead();
        const Lookahead ahead = !project_ ? next : step ? Lookahead() : project_->Ahead(channels);
        depthwise_ ? Filter(rows, channels, ahead) : ExpandForProjection(rows, channels, ahead);
        if (project_) project_->Run(Pixels(rows), channels, next);
      }
    }
  }

 private:
  Range Pixels(Range rows) const { return {rows.first * plan_.width, rows.end * plan_.width}; }

  Lookahead Ahead(Range channels) const {
    if (expand_) return expand_->Ahead({0, 0, channels});
    return project_ ? project_->Ahead(channels) : Lookahead();
  }

  void SetRing(Range band, Index steps) {
    origin_ = depthwise_->SourcesOf(band).first, ring_rows_ = 1;
    for (Index step = 0; step < steps; ++step) {
      ring_rows_ = max(ring_rows_, depthwise_->SourcesOf(band.Share(step, steps)).size());
    }
  }

  void Expand(Range pixels, Range channels, const Lookahead& ahead, float* to) {
    if (expand_) {
      expand_->SetBlock(pixels, 0, 0);
      return expand_->Run({0, 0, channels}, ahead, to, pitch_);
    }
    SourceView(*b_.depthwise).Read(uk_, b_.depthwise->source, pixels, channels, to, pitch_);
  }

  void ExpandForProjection(Range pixels, Range channels, const Lookahead& ahead) {
    const DotKernel* const dot = b_.project->dot;
    float* const floats = dot ? ring_.Get(plan_.step * pitch_) : hidden_;
    Expand(pixels, channels, ahead, floats);
    if (dot)
      dot->pack_inputs({floats}, {0, pixels.size(), channels.size(), pitch_}, hidden_,
                       pitch_ / dot->kr);
  }

  void Filter(Range rows, Range channels, const Lookahead& ahead) {
    const Problem& p = *b_.depthwise;
    const Index width = p.axes[2].source, all = plan_.hidden;
    float* const ring = ring_.Get(ring_rows_ * width * pitch_);
    const Range sources = depthwise_->SourcesOf(rows);
    for (Index count; (filled_ = max(filled_, sources.first)) < sources.end; filled_ += count) {
      const Index place = (filled_ - origin_) % ring_rows_;
      count = min(sources.end - filled_, ring_rows_ - place);
      Expand({filled_ * width, (filled_ + count) * width}, channels, ahead,
             ring + place * width * pitch_);
    }
    if (project_) {
      const Output hidden = {hidden_, plan_.hidden_type, p.target.clamp, p.target.activation};
      return depthwise_->Run(rows, ring, origin_, ring_rows_, hidden, 0, pitch_);
    }
    const Index at = Pixels(rows).first * all + channels.first;
    depthwise_->Run(rows, ring, origin_, ring_rows_, p.target, at, all);
    for (Index i = 0; plan_.b.finds_sums && i < rows.size(); ++i) {
      float* const sums = b_.row_sums + (rows.first + i) * RoundUp(all, uk_.lanes) + channels.first;
      Zero(sums, RoundUp(channels.size(), uk_.lanes));
      uk_.sum_columns({p.target.data, p.target.type},
                      {at + i * plan_.width * all, plan_.width, channels.size(), all}, sums);
    }
  }

  const BandPlan& plan_;
  const Layers& b_;
  const Microkernels& uk_;
  const Index pitch_;
  Reusable& ring_;
  float* const hidden_;  // what the projection reads
  std::optional<Product> expand_;
  std::optional<RingDepthwise> depthwise_;
  std::optional<Projection> project_;
  Index origin_, ring_rows_, filled_;  // the ring's first source row, its size and its end
};

struct TwoPassPlan : Operator {
  const Type type;
  const Index floats;  // that hold what is hidden
  Plan front, projection;

  TwoPassPlan(const BandPlan& fused, bool keeps_slices)
      : Operator(fused.machine),
        type(fused.hidden_type),
        floats(fused.rows * fused.width * SourceChannels(*fused.b.project)) {
    const Block& b = fused.b;
    front = !b.depthwise ? PlanIgemm(*b.expand, machine)
                         : std::make_unique<BandPlan>(Block{b.expand, b.depthwise}, machine);
    Convolution project = *b.project;
    project.source_type = type;
    if (keeps_slices) project.chunk_depth = fused.slice / PerLane(project);
    projection = PlanIgemm(project, machine);
    work = front->work + projection->work + kWorkPerThread + kWorkPerFloat * floats / fused.threads;
  }

  void Run(const Arrays& first, const Pool& pool) const override {
    const SharedScratch hidden(floats);
    Arrays own[] = {first, *first.next, first.next->next ? *first.next->next : Arrays()};
    Arrays* const project = own + 1 + !!first.next->next;
    own[0].next = own + 1, project[-1].target.data = hidden, project->source.data = hidden;
    project[-1].target.type = project->source.type = type;
    front->Run(own[0], pool), projection->Run(*project, pool);
  }
};

}  // namespace

void BandPlan::Run(const Arrays& first, const Pool& pool) const {
  const Index sum_pitch = RoundUp(hidden, uk.lanes);
  const SharedScratch row_sums(b.finds_sums * rows * sum_pitch);
  Layers layers = {{}, {}, {}, row_sums};
  const Arrays* arrays = &first;
  if (b.expand) layers.expand.emplace(*b.expand, *std::exchange(arrays, arrays->next));
  if (b.depthwise) layers.depthwise.emplace(*b.depthwise, *std::exchange(arrays, arrays->next));
  if (b.project) layers.project.emplace(*b.project, *arrays);
  RunTasks<BandWorker>(pool, *this, layers);
  for (Index image = 0, height = rows / last.batch; b.finds_sums && image < last.batch; ++image) {
    float* const total = layers.depthwise->sums + image * hidden;
    Zero(total, hidden);
    AddCopies(uk, total, hidden, row_sums + image * height * sum_pitch, height, sum_pitch);
  }
}

Plan PlanBlock(const std::vector<Convolution>& layers, bool finds_sums, const Machine& machine) {
  Block b = {{}, {}, {}, finds_sums};
  auto next = layers.begin();
  if (next->groups == 1) b.expand = Flattened(InLanes(*next++));
  if (next < layers.end() && next->groups > 1) b.depthwise = *next++;
  if (next < layers.end() && next->groups == 1 && !HasWindow(*next)) {
    Convolution project = *next++;
    if (project.source_per_group % PerLane(project)) project.dot = nullptr;
    b.project = InLanes(project);
  }
  const bool is_plain = std::none_of(layers.begin(), layers.end(), [](const Convolution& p) {
    return p.backward || p.channels_first || p.weight_batch > 1 || p.finds_derivative || p.has_gate;
  });
  const bool has_middle =
      b.depthwise ? IsUnit(b.depthwise->axes[0]) &&
                        Weights(*b.depthwise) == Taps(*b.depthwise) * b.depthwise->groups
                  : b.expand && !HasWindow(*b.expand);
  Require(next == layers.end() && layers.size() > 1 && is_plain && has_middle &&
              !(b.project && finds_sums),
          "the layers do not make a block");

  auto fused = std::make_unique<BandPlan>(b, machine);
  if (!b.project) return fused;
  const bool is_small = fused->rows * fused->width <= kFewPixels;
  auto apart = std::make_unique<TwoPassPlan>(*fused, !is_small);
  const bool is_cached = apart->floats <= fused->threads * KeptFloats();
  if (is_small || (is_cached && apart->work < fused->work)) return apart;
  return fused;
}

}  // namespace jk
