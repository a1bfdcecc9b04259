// The normalisation kernel, channels-last: each image's groups get mean 0 and variance 1.
//
// A variance is summed about its mean, and not found from the mean square, so it does not cancel.
// A layer normalisation finishes a few rows while they are in cache. A group normalisation finds
// each channel's moments in runs of pixels, merges those in a fixed order, and reads x again.
// Memory bounds both. The target may be the source.
#include <cmath>

#include "runtime/kernels.h"
#include "runtime/workspace.h"

namespace jk {
namespace {

constexpr Index kBatchFloats = 4096;  // that are read at once
constexpr Index kMaxBatches = 32;     // of a run

// A task is a run of one image's pixels. For a layer normalisation, images are those pixels.
struct NormPlan {
  const Problem& p;
  const Microkernels& uk;
  const bool by_row;
  const Index channels, pitch, images, pixels;
  Index batch, run, runs, threads, tasks;
  Scratch moments;     // [image][run][means, squares][channel]
  Scratch statistics;  // [image][means, factors][channel]
  bool finds_moments = false;

  NormPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p),
        uk(uk),
        by_row(p.groups * TargetPixels(p) == 1),
        channels(TargetChannels(p)),
        pitch(RoundUp(channels, uk.lanes)),
        images(p.weight_batch * (by_row ? 1 : p.batch)),
        pixels(by_row ? p.batch : TargetPixels(p)),
        batch(clamp<Index>(kBatchFloats / pitch, by_row ? 1 : 16, 64)),
        run(batch * clamp<Index>(CeilDiv(pixels, batch * 8), 1, kMaxBatches)),
        runs(CeilDiv(pixels, run)),
        threads(UsefulThreads(pool, kWorkPerFloat * FloatsMoved(p))),
        tasks(images * runs),
        moments(by_row ? 0 : tasks * 2 * pitch),
        statistics(by_row ? 0 : images * 2 * pitch) {}

  Range Pixels(Index number) const { return Range{0, pixels}.Part(number, run); }
};

class NormWorker {
 public:
  NormWorker(const NormPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        rows_(workspace.Next().Get(plan.batch * plan.pitch)),
        own_(workspace.Next().Get(2 * (plan.by_row ? plan.batch : kMaxBatches * plan.pitch))) {}

  void Run(Index task) {
    const Index image = task / plan_.runs, pitch = plan_.pitch;
    const Range run = plan_.Pixels(task % plan_.runs);
    const Index batches = CeilDiv(run.size(), plan_.batch);
    for (Index n = 0; n < batches; ++n) {
      const Range pixels = run.Part(n, plan_.batch);
      const Rows rows = {(image * plan_.pixels + pixels.first) * plan_.channels, pixels.size(),
                         plan_.channels, plan_.channels};
      const bool is_plain = IsPlain(p_.source) && pitch == plan_.channels;
      if (!is_plain) uk_.read(p_.source, rows, rows_, pitch);
      const float* const x = is_plain ? static_cast<const float*>(p_.source.data) + rows.at : rows_;
      if (plan_.finds_moments) {
        uk_.column_moments(x, {0, rows.rows, rows.count, pitch}, own_ + 2 * n * pitch,
                           own_ + (2 * n + 1) * pitch);
      } else {
        Normalise(x, rows, image);
      }
    }
    if (!plan_.finds_moments) return;
    uk_.merge_moments(own_, batches, pitch, plan_.batch, run.size(),
                      plan_.moments + task * 2 * pitch);
  }

 private:
  void Normalise(const float* x, const Rows& rows, Index image) {
    const Index pitch = plan_.pitch,
                channel = (plan_.by_row ? image : image / p_.batch) * plan_.channels;
    const Output& out = p_.target;
    const bool is_direct = IsPlain(out) && !HasBound(out.clamp) && pitch == plan_.channels;
    float* const means = plan_.by_row ? own_ : plan_.statistics + image * 2 * pitch;
    float* const factors = means + (plan_.by_row ? plan_.batch : pitch);
    const Rows own = {0, rows.rows, rows.count, pitch};
    if (plan_.by_row) {
      uk_.row_moments(x, own, means, factors);
      for (Index i = 0; i < rows.rows; ++i)
        factors[i] = 1 / std::sqrt(factors[i] / rows.count + p_.epsilon);
    }
    uk_.normalise({x, own, plan_.by_row, means, factors, p_.bias ? p_.bias + channel : nullptr,
                   FromChannel(p_.affine, channel),
                   is_direct ? static_cast<float*>(out.data) + rows.at : rows_, pitch});
    if (!is_direct) uk_.write(rows_, pitch, out, rows);
  }

  const NormPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  float *const rows_, *const own_;
};

void FindStatistics(const NormPlan& plan, Index image) {
  const Index pitch = plan.pitch, size = plan.p.target_per_group;
  float* const to = plan.statistics + image * 2 * pitch;
  plan.uk.merge_moments(plan.moments + image * plan.runs * 2 * pitch, plan.runs, pitch, plan.run,
                        plan.pixels, to);
  for (Index first = 0; first < plan.channels; first += size) {
    double mean = 0, squares = 0;
    for (Index c = first; c < first + size; ++c) mean += to[c];
    mean /= size;
    for (Index c = first; c < first + size; ++c) {
      squares += to[pitch + c] + (to[c] - mean) * (to[c] - mean) * plan.pixels;
    }
    std::fill_n(to + first, size, mean);
    std::fill_n(to + pitch + first, size,
                1 / std::sqrt(squares / (size * plan.pixels) + plan.p.epsilon));
  }
}

}  // namespace

void RunNorm(const Problem& p, const Microkernels& uk, const Pool& pool) {
  NormPlan plan(p, uk, pool);
  if (!plan.by_row) {
    plan.finds_moments = true;
    RunWorkers<NormWorker>(pool, plan);
    for (Index image = 0; image < plan.images; ++image) FindStatistics(plan, image);
    plan.finds_moments = false;
  }
  RunWorkers<NormWorker>(pool, plan);
}

}  // namespace jk
