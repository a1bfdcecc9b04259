// The moments kernel: the mean and the variance of each image's groups, in one pass over x.
//
// A variance is summed about the mean of a few rows while they are in cache, and not found from the
// mean square, so it does not cancel. Those sums are merged in a fixed order. Memory bounds it.
#include "norm/plan.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

struct MomentsPlan : NormPlan {
  using NormPlan::NormPlan;
  const Scratch found{images * parts * 2 * pitch};  // [image][part][means, squares][channel]
};

class MomentsWorker {
 public:
  MomentsWorker(const MomentsPlan& plan, Workspace& workspace)
      : plan_(plan), batches_(workspace.Next().Get(2 * plan.run / plan.batch * plan.pitch)) {}

  void Run(Index task) {
    const Index pitch = plan_.pitch;
    const bool is_centred = plan_.p.is_centred;
    const Range run = plan_.Run(task);
    const Index batches = CeilDiv(run.size(), plan_.batch);
    float* const part = plan_.found + plan_.Part(task) * 2 * pitch;
    for (Index n = 0; n < batches; ++n) {
      const Range own = run.Part(n, plan_.batch);
      const Input& x = plan_.p.source;
      const Rows rows = plan_.Locate(task, own);
      if (plan_.p.channels_first) {
        plan_.uk.row_moments(x, rows, is_centred, part + own.first, part + pitch + own.first);
      } else {
        plan_.uk.column_moments(x, rows, is_centred, batches_ + 2 * n * pitch,
                                batches_ + (2 * n + 1) * pitch);
      }
    }
    if (plan_.p.channels_first) return;
    plan_.uk.merge_moments(batches_, batches, pitch, plan_.batch, run.size(), part);
  }

 private:
  const MomentsPlan& plan_;
  float* const batches_;
};

}  // namespace

void RunMoments(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const MomentsPlan plan(p, uk, pool);
  RunWorkers<MomentsWorker>(pool, plan);
  const Index pitch = plan.pitch, size = p.target_per_group, pixels = TargetPixels(p);
  for (Index image = 0; image < plan.images; ++image) {
    float* const of = plan.found + image * plan.parts * 2 * pitch;
    uk.merge_moments(of, plan.parts, pitch, p.channels_first ? plan.count : plan.run, pixels, of);
    for (Index group = 0; group < p.groups; ++group) {
      const Index first = group * size;
      double mean = 0, squares = 0;
      for (Index c = first; c < first + size; ++c) mean += of[c];
      mean /= size;
      for (Index c = first; c < first + size; ++c) {
        squares += of[pitch + c] + (of[c] - mean) * (of[c] - mean) * pixels;
      }
      p.moments[2 * image * p.groups + group] = mean;
      p.moments[(2 * image + 1) * p.groups + group] = squares / (size * pixels);
    }
  }
}

}  // namespace jk
