// The normalisation kernel, forward and backward. Memory bounds it.
//
// A layer normalisation finds a few rows' moments, and finishes those rows while they are in cache.
// Any other is given its moments. Its backward pass reads x and dy twice: for the sums over each
// channel, which are added in a fixed order, and then for dx. It finds z again, so nothing of the
// forward pass is kept but x. The target may be the source.
#include <cmath>

#include "norm/plan.h"

namespace jk {
namespace {

enum Statistic { kMeans, kFactors, kOffsets, kSlopes, kScales, kShifts, kStatistics };

// Turns a mean and a variance into what x is shifted and multiplied by.
void SetFactor(const Normalisation& p, float& mean, float& variance) {
  if (!p.is_centred) variance += mean * mean, mean = 0;
  variance = 1 / std::sqrt(variance + p.epsilon);
}

// The first pass leaves dz for the second if it is a result, or is slow to find. Rounding it to 16
// bits would show in dx. dx may lie over dy, which may be x itself.
void* PlaceForDz(const Arrays& a) {
  if (a.source.type != Type::kF32) return nullptr;
  if (a.epilogue.derivative) return a.epilogue.derivative;
  const bool is_free = a.target.data != a.forward_input.data;
  return a.epilogue.activation.index && is_free ? a.target.data : nullptr;
}

class NormRun {
 public:
  NormRun(const NormPlan& plan, const Arrays& arrays) : plan_(plan), a_(arrays) {}

  void Run(const Pool& pool) const {
    if (p_.has_moments) ForEachImage(pool, 0, [&](Index image) { SpreadMoments(image); });
    if (p_.backward) {
      Pass(pool, true, a_.target.data && !p_.has_moments);
      FinishSums(pool);
      if (!a_.target.data || !p_.has_moments) return;
    }
    Pass(pool, false, true);
  }

 private:
  float* Of(Index image, Statistic statistic) const {
    return statistics_ + (image * kStatistics + statistic) * pitch_;
  }

  // For work on so many rows of each image's channels.
  template <class Use>
  void ForEachImage(const Pool& pool, Index rows, Use use) const {
    const double work = kWorkPerFloat * plan_.images * pitch_ * (rows + 4 * kStatistics);
    ParallelFor(pool, plan_.machine.ThreadsFor(work), plan_.images,
                [&](Index image, Workspace&) { use(image); });
  }

  void Pass(const Pool& pool, bool finds_sums, bool finds_target) const {
    ParallelFor(pool, plan_.threads, plan_.tasks, [&](Index task, Workspace& workspace) {
      RunTask(task, finds_sums ? sums_ + plan_.Part(task) * 2 * pitch_ : nullptr, finds_target,
              workspace);
    });
  }

  void RunTask(Index task, float* part, bool finds_target, Workspace& workspace) const {
    float* const of_rows = workspace.Next().Get(kStatistics * plan_.batch);
    float* const of_batch = workspace.Next().Get(2 * pitch_);
    Reusable& stage = workspace.Next();
    const Range run = plan_.RunOf(task);
    const bool adds_columns = part && !plan_.channels_first;
    if (adds_columns) Zero(part, 2 * pitch_);
    for (Index n = 0; n < run.Parts(plan_.batch); ++n) {
      const Range own = run.Part(n, plan_.batch);
      NormArgs args = Describe(plan_.Image(task), own, plan_.Locate(task, own), of_rows, stage);
      if (part) {
        args.sums = adds_columns ? of_batch : part + own.first, args.products = args.sums + pitch_;
        if (adds_columns) Zero(of_batch, 2 * pitch_);
        uk_.norm_sums(args);
        if (adds_columns) uk_.add(of_batch, 0, part, {0, 1, 2 * pitch_, 0});
      }
      if (!finds_target) continue;
      if (!p_.has_moments && !p_.is_centred) Zero(args.offsets, own.size());
      if (kept_dz_) {
        args.dy = kept_dz_, args.residual = nullptr, args.activation = {}, args.clamp = {};
      }
      args.dz = kept_dz_ ? nullptr : a_.epilogue.derivative;
      p_.backward ? uk_.norm_dx(args) : uk_.normalise(args);
    }
  }

  NormArgs Describe(Index image, Range own, const Rows& rows, float* of_rows,
                    Reusable& stage) const {
    const Index first = plan_.channels_first ? own.first : 0;
    const Index channel = (p_.has_moments ? image / p_.batch : image) * plan_.channels + first;
    const auto of = [&](Statistic statistic) {
      return p_.has_moments ? Of(image, statistic) + first : of_rows + statistic * plan_.batch;
    };
    const Input x = plan_.Stored(p_.backward ? a_.forward_input : a_.source, rows, stage);
    NormArgs args = {plan_.layout, rows.rows, rows.count, x.type, rows.at, x.data};
    args.residual = a_.epilogue.residual, args.dy = a_.source.data;
    args.to = a_.target.data, args.dz = kept_dz_;
    args.means = of(kMeans), args.factors = of(kFactors);
    args.offsets = of(kOffsets), args.slopes = of(kSlopes);
    const ChannelSteps steps = FromChannel(a_.steps, channel);
    args.scale = steps.scale, args.shift = steps.pairs ? steps.shift : steps.bias;
    if (plan_.fold > 1) args.scale = of(kScales), args.shift = of(kShifts);
    args.activation = a_.epilogue.activation, args.clamp = a_.epilogue.clamp;
    if (p_.has_moments) return args;
    uk_.row_moments(x, rows, p_.is_centred, of(kMeans), of(kFactors));
    for (Index i = 0; i < args.rows; ++i) {
      SetFactor(p_, of(kMeans)[i], of(kFactors)[i] /= args.count);
    }
    return args;
  }

  void SpreadMoments(Index image) const {
    float *const means = Of(image, kMeans), *const factors = Of(image, kFactors);
    const float* own = a_.moments + 2 * image * p_.groups;
    Zero(means, kStatistics * pitch_);
    for (Index c = 0; c < plan_.channels; ++own) {
      float mean = own[0], factor = own[p_.groups];
      SetFactor(p_, mean, factor);
      for (const Index end = c + p_.per_group; c < end; ++c) means[c] = mean, factors[c] = factor;
    }
    if (plan_.fold == 1) return;
    const ChannelSteps steps = FromChannel(a_.steps, image / p_.batch * plan_.channels);
    const float* const shift = steps.pairs ? steps.shift : steps.bias;
    for (Index c = 0; c < plan_.channels; ++c) {
      Of(image, kScales)[c] = steps.scale ? steps.scale[c] : 1;
      Of(image, kShifts)[c] = shift ? shift[c] : -0.0f;
    }
    for (const Statistic own : {kMeans, kFactors, kScales, kShifts}) plan_.Repeat(Of(image, own));
  }

  void FindSlopes(Index image, const float* sums) const {
    const Index size = p_.per_group;
    const float* const scale = FromChannel(a_.steps, image / p_.batch * plan_.channels).scale;
    float *const offsets = Of(image, kOffsets), *const slopes = Of(image, kSlopes);
    const double share = 1.0 / (size * p_.pixels * p_.width);
    for (Index first = 0; first < plan_.channels; first += size) {
      double offset = 0, slope = 0;
      for (Index c = first; c < first + size; ++c) {
        const double own = scale ? scale[c] : 1;
        offset += own * sums[c], slope += own * sums[pitch_ + c];
      }
      std::fill_n(offsets + first, size, p_.is_centred ? offset * share : 0);
      std::fill_n(slopes + first, size, slope * share);
    }
    plan_.Repeat(offsets), plan_.Repeat(slopes);
  }

  void FinishSums(const Pool& pool) const {
    const Index width = 2 * pitch_, step = plan_.parts * width, channels = plan_.channels;
    const auto add_up = [&](float* first, Index count, Index step) {
      AddCopies(plan_.machine, pool, first, width, first + step, count - 1, step);
    };
    if (plan_.images == 1) add_up(sums_, plan_.parts, width);
    ForEachImage(pool, 2 * plan_.parts, [&](Index image) {
      float* const own = sums_ + image * step;
      if (plan_.images > 1) AddCopies(uk_, own, width, own + width, plan_.parts - 1, width);
      for (Index at = channels; at < plan_.fold * channels; at += channels) {
        uk_.add(own + at, pitch_, own, {0, 2, channels, pitch_});
      }
      if (p_.has_moments) FindSlopes(image, own);
    });
    for (Index index = 0, images = plan_.images / p_.weight_batch; index < p_.weight_batch;
         ++index) {
      float* const total = sums_ + index * images * step;
      add_up(total, images, step);
      if (a_.dbias) std::copy_n(total, channels, a_.dbias + index * channels);
      if (a_.dw) std::copy_n(total + pitch_, channels, a_.dw + index * channels);
    }
  }

  const NormPlan& plan_;
  const Arrays& a_;
  const Normalisation& p_ = plan_.p;
  const Microkernels& uk_ = plan_.uk;
  const Index pitch_ = plan_.pitch;
  const SharedScratch<> statistics_{p_.has_moments * plan_.images * kStatistics * pitch_};
  // [image][part][dz, dz u][channel]
  const SharedScratch<> sums_{p_.backward * plan_.images * plan_.parts * 2 * pitch_};
  void* const kept_dz_ = p_.backward ? PlaceForDz(a_) : nullptr;
};

struct PassPlan : NormPlan {
  using NormPlan::NormPlan;

  void Run(const Arrays& arrays, const Pool& pool) const override {
    NormRun(*this, arrays).Run(pool);
  }
};

}  // namespace

Plan PlanNorm(const Normalisation& p, const Machine& machine) {
  Require(p.has_moments || max({p.groups, p.pixels, p.width}) == 1,
          "it finds its own moments only over all the channels of one pixel");
  return std::make_unique<PassPlan>(p, machine);
}

}  // namespace jk
