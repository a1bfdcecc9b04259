// The block kernel: an expansion, a depthwise layer and a projection, or any two of them.
//
// The hidden activations, which are the largest, stay in one thread's cache. The expansion fills a
// ring with the rows that a step's windows need, so only the rows at the ends of a band are found
// twice. The multiply-add units bound it.
#include "block/depthwise.h"
#include "block/projection.h"

namespace jk {
namespace {

class BlockWorker {
 public:
  BlockWorker(const BlockPlan& plan, Workspace& workspace)
      : plan_(plan),
        b_(plan.block),
        uk_(plan.uk),
        pitch_(plan.slice % 64 ? plan.slice : plan.slice + 16),
        ring_(workspace.Next()),
        hidden_(workspace.Next().Get(b_.project ? plan.step * plan.width * pitch_ : 0)) {
    if (b_.expand) expand_.emplace(*plan.expand, uk_, workspace).SetPhase(0);
    if (b_.depthwise) depthwise_.emplace(*b_.depthwise, uk_, workspace, pitch_);
    if (b_.project) project_.emplace(plan, workspace, hidden_, pitch_);
  }

  void Run(Index task) {
    const Index number = task % plan_.bands, part = task / plan_.bands;
    const Range band = Range{0, plan_.rows}.Share(number, plan_.bands);
    const Range slices = Range{0, plan_.slices}.Share(part, plan_.parts);
    const Index steps = CeilDiv(band.size(), plan_.step);
    if (project_) project_->SetTask(Pixels(band), part);
    if (depthwise_) SetRing(band, steps);
    for (Index slice = slices.first; slice < slices.end; ++slice) {
      const Range channels = plan_.Channels(slice);
      const bool is_last = slice + 1 == slices.end;
      if (depthwise_) depthwise_->SetSlice(channels), filled_ = origin_;
      for (Index step = 0; step < steps; ++step) {
        const Range rows = band.Share(step, steps);
        const Lookahead next = step + 1 == steps && !is_last ? Ahead(slice + 1) : Lookahead();
        const Lookahead ahead = !project_ ? next : step ? Lookahead() : project_->Ahead(channels);
        depthwise_ ? Filter(rows, channels, ahead) : Expand(rows, channels, ahead, hidden_);
        if (project_) project_->Run(Pixels(rows), channels, slice == slices.first, is_last, next);
      }
    }
    if (project_) project_->EndTask(number);
  }

 private:
  Range Pixels(Range rows) const { return {rows.first * plan_.width, rows.end * plan_.width}; }

  Lookahead Ahead(Index slice) const {
    const Range channels = plan_.Channels(slice);
    return expand_ ? expand_->Ahead({0, 0, channels}) : project_->Ahead(channels);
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
    const Index at = pixels.first * plan_.hidden + channels.first;
    uk_.read(b_.depthwise->source, {at, pixels.size(), channels.size(), plan_.hidden}, to, pitch_);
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
      const Output hidden = {hidden_, Type::kF32, p.target.clamp, p.target.activation};
      return depthwise_->Run(rows, ring, origin_, ring_rows_, hidden, 0, pitch_);
    }
    const Index at = Pixels(rows).first * all + channels.first;
    depthwise_->Run(rows, ring, origin_, ring_rows_, p.target, at, all);
    for (Index i = 0; b_.sums && i < rows.size(); ++i) {
      float* const sums =
          plan_.row_sums + (rows.first + i) * RoundUp(all, uk_.lanes) + channels.first;
      Zero(sums, RoundUp(channels.size(), uk_.lanes));
      uk_.sum_columns({p.target.data, p.target.type},
                      {at + i * plan_.width * all, plan_.width, channels.size(), all}, sums);
    }
  }

  const BlockPlan& plan_;
  const Block& b_;
  const Microkernels& uk_;
  const Index pitch_;
  Reusable& ring_;
  float* const hidden_;  // what the projection reads
  std::optional<Product> expand_;
  std::optional<RingDepthwise> depthwise_;
  std::optional<Projection> project_;
  Index origin_, ring_rows_, filled_;  // the ring's first source row, its size and its end
};

}  // namespace

void RunBlock(const Block& block, const Microkernels& uk, const Pool& pool) {
  const BlockPlan plan(block, uk, pool);
  RunWorkers<BlockWorker>(pool, plan);
  if (!block.sums) return;
  const Index images = block.depthwise->batch, height = plan.rows / images;
  const Index pitch = RoundUp(plan.hidden, uk.lanes);
  Zero(block.sums, images * plan.hidden);
  for (Index image = 0; image < images; ++image) {
    uk.add(plan.row_sums + image * height * pitch, pitch, block.sums,
           {image * plan.hidden, height, plan.hidden, 0});
  }
}

}  // namespace jk
