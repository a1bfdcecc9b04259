// The normalisation kernel, forward and backward. Memory bounds it.
//
// A layer normalisation finds a few rows' moments, and finishes those rows while they are in cache.
// Any other is given its moments. Its backward pass reads x and dy twice: for the sums over each
// channel, which are added in a fixed order, and then for dx. It finds z again, so nothing of the
// forward pass is kept but x. The target may be the source.
#include <cmath>

#include "norm/plan.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

enum Statistic { kMeans, kFactors, kOffsets, kSlopes, kStatistics };

// Turns a mean and a variance into what x is shifted and multiplied by.
void SetFactor(const Problem& p, float& mean, float& variance) {
  if (!p.is_centred) variance += mean * mean, mean = 0;
  variance = 1 / std::sqrt(variance + p.epsilon);
}

// The first pass leaves dz for the second if it is a result, or is slow to find. Rounding it to 16
// bits would show in dx. dx may lie over dy, which may be x itself.
void* PlaceForDz(const Problem& p) {
  if (!p.backward || p.source.type != Type::kF32) return nullptr;
  if (p.epilogue.derivative) return p.epilogue.derivative;
  return p.epilogue.activation.index && p.target.data != p.forward_input.data ? p.target.data
                                                                              : nullptr;
}

struct PassPlan : NormPlan {
  using NormPlan::NormPlan;
  const Scratch statistics{p.moments ? images * kStatistics * pitch : 0};  // by image and channel
  const Scratch sums{p.backward ? images * parts * 2 * pitch
                                : 0};  // [image][part][dz, dz u][channel]
  void* const kept_dz = PlaceForDz(p);
  bool finds_sums = false, finds_target = false;

  float* Of(Index image, Statistic statistic) const {
    return statistics + (image * kStatistics + statistic) * pitch;
  }
};

class NormWorker {
 public:
  NormWorker(const PassPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        of_rows_(workspace.Next().Get(kStatistics * plan.batch)),
        sums_(workspace.Next().Get(2 * plan.pitch)) {}

  void Run(Index task) {
    const Range run = plan_.Run(task);
    float* const part =
        plan_.finds_sums ? plan_.sums + plan_.Part(task) * 2 * plan_.pitch : nullptr;
    const bool adds_columns = part && !p_.channels_first;
    if (adds_columns) Zero(part, 2 * plan_.pitch);
    for (Index n = 0; n < run.Parts(plan_.batch); ++n) {
      const Range own = run.Part(n, plan_.batch);
      const Rows rows = plan_.Locate(task, own);
      NormArgs args = Describe(plan_.Image(task), own, rows);
      if (part) {
        args.sums = adds_columns ? sums_ : part + own.first,
        args.products = args.sums + plan_.pitch;
        if (adds_columns) Zero(sums_, 2 * plan_.pitch);
        uk_.norm_sums(args);
        if (adds_columns) uk_.add(sums_, 0, part, {0, 1, 2 * plan_.pitch, 0});
      }
      if (!plan_.finds_target) continue;
      if (!p_.moments && !p_.is_centred) Zero(args.offsets, own.size());
      if (plan_.kept_dz) {
        args.dy = plan_.kept_dz, args.residual = nullptr, args.activation = {}, args.clamp = {};
      }
      args.dz = plan_.kept_dz ? nullptr : p_.epilogue.derivative;
      p_.backward ? uk_.norm_dx(args) : uk_.normalise(args);
    }
  }

 private:
  NormArgs Describe(Index image, Range own, const Rows& rows) const {
    const Index first = p_.channels_first ? own.first : 0;
    const Index channel = (p_.moments ? image / p_.batch : image) * plan_.channels + first;
    const auto of = [&](Statistic statistic) {
      return p_.moments ? plan_.Of(image, statistic) + first : of_rows_ + statistic * plan_.batch;
    };
    const Input& x = p_.backward ? p_.forward_input : p_.source;
    NormArgs args = {plan_.layout, rows.rows, rows.count, x.type, rows.at, x.data};
    args.residual = p_.epilogue.residual, args.dy = p_.source.data;
    args.to = p_.target.data, args.dz = plan_.kept_dz;
    args.means = of(kMeans), args.factors = of(kFactors);
    args.offsets = of(kOffsets), args.slopes = of(kSlopes);
    const Affine affine = FromChannel(p_.affine, channel);
    args.scale = affine.count ? affine.scale : nullptr;
    args.shift = affine.count ? affine.shift : p_.bias ? p_.bias + channel : nullptr;
    args.activation = p_.epilogue.activation, args.clamp = p_.epilogue.clamp;
    if (p_.moments) return args;
    uk_.row_moments(x, rows, p_.is_centred, of(kMeans), of(kFactors));
    for (Index i = 0; i < args.rows; ++i)
      SetFactor(p_, of(kMeans)[i], of(kFactors)[i] /= args.count);
    return args;
  }

  const PassPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  float *const of_rows_, *const sums_;
};

void SpreadMoments(const PassPlan& plan, Index image) {
  const Problem& p = plan.p;
  Zero(plan.Of(image, kMeans), kStatistics * plan.pitch);
  for (Index group = 0, size = p.target_per_group; group < p.groups; ++group) {
    const float* const own = p.moments + 2 * image * p.groups + group;
    float mean = own[0], factor = own[p.groups];
    SetFactor(p, mean, factor);
    std::fill_n(plan.Of(image, kMeans) + group * size, size, mean);
    std::fill_n(plan.Of(image, kFactors) + group * size, size, factor);
  }
}

// Adds up so many [dz, dz u][channel], which lie `step` floats apart, in the first. It goes by
// halves, which keeps the rounding error small.
void AddUp(const PassPlan& plan, float* first, Index count, Index step) {
  for (; count > 1; count -= count / 2) {
    plan.uk.add(first + (count - count / 2) * step, step, first,
                {0, count / 2, 2 * plan.pitch, step});
  }
}

void FindSlopes(const PassPlan& plan, Index image, const float* sums) {
  const Problem& p = plan.p;
  const Index size = p.target_per_group;
  const float* const scale = FromChannel(p.affine, image / p.batch * plan.channels).scale;
  for (Index first = 0; first < plan.channels; first += size) {
    double offset = 0, slope = 0;
    for (Index c = first; c < first + size; ++c) {
      const double own = p.affine.count ? scale[c] : 1;
      offset += own * sums[c], slope += own * sums[plan.pitch + c];
    }
    const double share = 1.0 / (size * TargetPixels(p));
    std::fill_n(plan.Of(image, kOffsets) + first, size, p.is_centred ? offset * share : 0);
    std::fill_n(plan.Of(image, kSlopes) + first, size, slope * share);
  }
}

void FinishSums(const PassPlan& plan) {
  const Problem& p = plan.p;
  const Index step = plan.parts * 2 * plan.pitch, images = plan.images / p.weight_batch;
  for (Index image = 0; image < plan.images; ++image) {
    AddUp(plan, plan.sums + image * step, plan.parts, 2 * plan.pitch);
    if (p.moments) FindSlopes(plan, image, plan.sums + image * step);
  }
  for (Index index = 0; index < p.weight_batch; ++index) {
    float* const total = plan.sums + index * images * step;
    AddUp(plan, total, images, step);
    if (p.dbias) std::copy_n(total, plan.channels, p.dbias + index * plan.channels);
    if (p.dw) std::copy_n(total + plan.pitch, plan.channels, p.dw + index * plan.channels);
  }
}

}  // namespace

void RunNorm(const Problem& p, const Microkernels& uk, const Pool& pool) {
  PassPlan plan(p, uk, pool);
  for (Index image = 0; p.moments && image < plan.images; ++image) SpreadMoments(plan, image);
  if (p.backward) {
    plan.finds_sums = true, plan.finds_target = p.target.data && !p.moments;
    RunWorkers<NormWorker>(pool, plan);
    FinishSums(plan);
    if (!p.target.data || !p.moments) return;
  }
  plan.finds_sums = false, plan.finds_target = true;
  RunWorkers<NormWorker>(pool, plan);
}

}  // namespace jk
