// The moments kernel: the mean and the variance of each image's groups, in one pass over x.
//
// A variance is summed about the mean of a few rows while they are in cache, and not found from the
// mean square, so it does not cancel. Those sums are merged in a fixed order. Memory bounds it.
#include <numeric>

#include "norm/plan.h"

namespace jk {
namespace {

constexpr Index kMergedChannels = 128;  // about so many to a task
static_assert(kMergedChannels >= kMostFolded);

struct MomentsPlan : NormPlan {
  using NormPlan::NormPlan;

  void Run(const Arrays& arrays, const Pool& pool) const override {
    const SharedScratch found(images * parts * 2 *
                              pitch);  // [image][part][means, squares][channel]
    ParallelFor(pool, threads, tasks, [&](Index task, Workspace& workspace) {
      FindPart(arrays.source, task, found + Part(task) * 2 * pitch, workspace);
    });
    // A task's channels are whole groups and whole vectors.
    const Index unit = std::lcm(p.per_group, kMaxLanes), size = RoundUp(kMergedChannels, unit);
    const Index pieces = CeilDiv(channels, size);
    const Index mergers = machine.ThreadsFor(kWorkPerFloat * images * channels * (4 * parts + 40));
    ParallelFor(pool, mergers, images * pieces, [&](Index task, Workspace&) {
      const Index image = task / pieces;
      Merge(found + image * parts * 2 * pitch, Range{0, channels}.Part(task % pieces, size),
            static_cast<float*>(arrays.target.data) + 2 * image * p.groups);
    });
  }

  void FindPart(const Input& x, Index task, float* part, Workspace& workspace) const {
    const Range all = RunOf(task);
    const Index batches = all.Parts(batch);
    float* const each = workspace.Next().Get(2 * run / batch * pitch);
    Reusable& stage = workspace.Next();
    for (Index n = 0; n < batches; ++n) {
      const Range own = all.Part(n, batch);
      const Rows rows = Locate(task, own);
      float* const means = channels_first ? part + own.first : each + 2 * n * pitch;
      (channels_first ? uk.row_moments : uk.column_moments)(Stored(x, rows, stage), rows,
                                                            p.is_centred, means, means + pitch);
    }
    if (!channels_first)
      uk.merge_moments(each, {0, batches, pitch, pitch}, batch, all.size(), part);
  }

  // If a row has several pixels, `own` is all the channels.
  void Merge(float* of, Range own, float* moments) const {
    const Index size = p.per_group, pixels = p.pixels * p.width / fold;  // of a column
    uk.merge_moments(of, {own.first, parts, fold * own.size(), pitch}, channels_first ? count : run,
                     pixels, of);
    for (Index first = own.first; first < own.end; first += size) {
      const auto mean_of = [&](auto term) {
        double sum = 0;
        for (Index at = first; at < fold * channels; at += channels) {
          for (Index c = at; c < at + size; ++c) sum += term(c);
        }
        return sum / (fold * size);
      };
      const double mean = mean_of([&](Index c) { return of[c]; });
      const auto squares = [&](Index c) {
        return of[pitch + c] + (of[c] - mean) * (of[c] - mean) * pixels;
      };
      moments[first / size] = mean, moments[p.groups + first / size] = mean_of(squares) / pixels;
    }
  }
};

}  // namespace

Plan PlanMoments(const Normalisation& p, const Machine& machine) {
  return std::make_unique<MomentsPlan>(p, machine);
}

}  // namespace jk
