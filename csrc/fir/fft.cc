// The fft kernel, for long filters on sequences: overlap-save, in double whatever the type.
//
// Two blocks go through one complex transform, as its real and imaginary parts. A transform's error
// is relative to the whole of both, so an output is kept only if that error cannot matter to it.
// The rest are summed directly: those in a silence or near a NaN, and a few by chance. So are the
// taps of dw. Sums of whole numbers are rounded to whole numbers, if the error is under a half.
// Where much is in doubt, the fir kernel does the whole pass.
#include <atomic>
#include <cmath>
#include <mutex>
#include <numeric>

#include "fir/arrays.h"
#include "fir/spread.h"
#include "runtime/kernels.h"
#include "ukernels/steps.h"

namespace jk {
namespace {

// Of the product of the two norms, which a transform's error stays far under.
constexpr double kError = 0x1p-49;
// About how many times as long a single direct sum takes here as in the fir kernel.
constexpr Index kDotCost = 8;
constexpr Index kMaxTaps = 1 << 20;
constexpr double kPi = 3.141592653589793;

// The roots of unity that FftArgs describes. The longest table so far is kept.
std::shared_ptr<const std::vector<double>> Roots(Index size) {
  static std::mutex mutex;
  static std::shared_ptr<const std::vector<double>> kept;
  const std::lock_guard lock(mutex);
  if (kept && Index(kept->size()) >= 2 * size) return kept;
  std::vector<double> roots(2 * size);
  for (Index half = 1; half < size; half *= 2) {
    for (Index i = 0; i < half; ++i) {
      roots[2 * half + i] = std::cos(kPi * i / half);
      roots[3 * half + i] = -std::sin(kPi * i / half);
    }
  }
  return kept = std::make_shared<const std::vector<double>>(std::move(roots));
}

// A task takes one target channel through a run of pairs of blocks.
struct FftPlan : Operator {
  const Convolution p;
  const Axis& axis = p.axes[2];
  const Index size = BestSize(), block = size - axis.taps + 1;
  const Index blocks = CeilDiv(axis.target, block);  // in one image
  const Index pairs = CeilDiv(p.batch * blocks, 2);
  const Index runs =
      FilterSums::Runs(p, min(CeilDiv(32, Channels()), p.finds_dw ? CeilDiv(pairs, 2) : pairs));
  const Index tasks = Channels() * runs, threads = machine.ThreadsFor(Work(p));

  FftPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(p) {}

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const double samples =
        double(Channels()) * (2 * pairs + runs) * size * (p.source_per_group + 1);
    Cost c = ArrayCost(p, uk.lanes);
    c.loops = 2, c.moves += samples * std::log2(size) / uk.lanes / 2;
    c.scalars = samples * (1.5 + (!p.channels_first && TargetChannels(p) > 1));
    return c;
  }

  Index Channels() const { return p.weight_batch * TargetChannels(p); }

 private:
  // An element costs more in a longer transform, and much more in one that leaves the cache.
  Index BestSize() const {
    std::pair<double, Index> best = {INFINITY, 0};
    for (Index n = 64, level = 6; n <= max<Index>(64 * axis.taps, 1024); n *= 2, ++level) {
      if (n <= axis.taps) continue;
      const Index pairs = CeilDiv(p.batch * CeilDiv(axis.target, n - axis.taps + 1), 2);
      best = min(best, {(pairs + 1.0) * n * (level + 4 * max<Index>(level - 11, 0)), n});
    }
    return best.second;
  }
};

// What the tasks of one run share.
struct FftRun {
  const FftPlan& plan;
  const Problem p;
  const FilterSums sums{p, plan.runs};
  const std::shared_ptr<const std::vector<double>> roots = Roots(plan.size);
  // A pair with many outputs in doubt is put off, until it is known how many there are in all.
  bool puts_off = true;
  std::vector<char> is_put_off = std::vector<char>(p.dw ? 0 : plan.Channels() * plan.pairs);
  std::atomic<Index> outputs_put_off = 0;
  std::atomic<bool> is_spoilt = false;

  void PutOff(Index channel, Index pair, Index outputs) {
    is_put_off[channel * plan.pairs + pair] = true;
    if ((outputs_put_off += outputs) * kDotCost > plan.Channels() * p.batch * plan.axis.target) {
      is_spoilt = true;
    }
  }
};

template <class T>
class FftWorker : public Worker {
 public:
  FftWorker(const FftPlan& plan, FftRun& run, Workspace& workspace)
      : plan_(plan),
        shared_(run),
        p_(run.p),
        fft_(plan.uk.fft),
        size_(plan.size),
        taps_(plan.axis.taps),
        inputs_(p_.source_per_group),
        half_(size_ + 3 * kMaxLanes / 2),
        row_(workspace.Next().Get<T>(half_)),
        doubtful_(workspace.Next().Get<Index>(size_)),
        samples_(workspace.Next().Get<double>(2 * half_ * inputs_)),
        spectrum_(workspace.Next().Get<double>(4 * half_)),
        other_(spectrum_ + 2 * half_),
        spectra_(workspace.Next().Get<double>(2 * half_ * inputs_)),
        filters_(workspace.Next().Get<double>(taps_ * inputs_)),
        norms_(inputs_) {}

  void Run(Index task) override {
    channel_ = task / plan_.runs;
    const Range pairs = Range{0, plan_.pairs}.Share(task % plan_.runs, plan_.runs);
    if (p_.dw) return FindDw(pairs, task % plan_.runs);
    for (Index pair = pairs.first; pair < pairs.end && !shared_.is_spoilt; ++pair) {
      if (!shared_.puts_off && !shared_.is_put_off[channel_ * plan_.pairs + pair]) continue;
      if (channel_ != std::exchange(transformed_, channel_)) TransformFilters();
      Convolve(pair);
    }
  }

 private:
  struct Block {
    Index image;
    Range targets;  // none for the second of a last pair that has only one
  };

  Block BlockOf(Index pair, Index part) const {
    const Index number = 2 * pair + part, image = number / plan_.blocks;
    if (image == p_.batch) return {0, {0, 0}};
    return {channel_ / TargetChannels(p_) * p_.batch + image,
            Range{0, plan_.axis.target}.Part(number % plan_.blocks, plan_.block)};
  }

  // Some samples of one channel, as rows whose pitch in scratch is 1.
  Rows Locate(Index Axis::*array, Index image, Index channel, Range samples) const {
    const Index all = array == &Axis::source ? SourceChannels(p_) : TargetChannels(p_);
    const Index length = plan_.axis.*array;
    if (p_.channels_first || all == 1) {
      return {(image * all + channel) * length + samples.first, 1, samples.size(), 0};
    }
    return {(image * length + samples.first) * all + channel, samples.size(), 1, all};
  }

  // Fills `to` with a pair of blocks of the source, or of x. Returns their norm.
  double Read(Index Axis::*array, Index pair, Index channel, double* to) {
    const bool is_source = array == &Axis::source;
    double squares = 0;
    for (const Index part : {0, 1}) {
      auto [image, wanted] = BlockOf(pair, part);
      if (is_source && wanted.size()) wanted = Reads(plan_.axis, wanted);
      const Range real = wanted.Within({0, plan_.axis.*array});
      if (real.size() < size_) std::fill_n(row_, size_, 0);
      if (real.size()) {
        ReadRows(plan_.uk, is_source ? p_.source : p_.forward_input,
                 Locate(array, image, channel, real), row_ + real.first - wanted.first, 1);
      }
      squares += Fir().widen(row_, size_, to + part * half_);
    }
    return std::sqrt(squares);
  }

  Index Source(Index m) const {
    return channel_ % TargetChannels(p_) / p_.target_per_group * inputs_ + m;
  }
  const FirKernels<T>& Fir() const { return FirOf<T>(plan_.uk); }
  FftArgs Args(const double* from, double* to) const {
    return {from, to, size_, half_, shared_.roots->data()};
  }

  // They are divided by the size, which the inverse transform multiplies by.
  void TransformFilters() {
    for (Index m = 0; m < inputs_; ++m) {
      const Filter filter(p_, channel_, m);
      double *const taps = filters_ + m * taps_, *const to = spectra_ + 2 * half_ * m;
      std::fill_n(to, 2 * half_, 0);
      for (Index k = 0; k < taps_; ++k) to[k] = (taps[k] = WeightsAs<T>(p_)[filter[k]]) / size_;
      norms_[m] = std::sqrt(fft_.dot(taps, taps, taps_));
      fft_.forward(Args(to, to));
    }
    of_filters_ = {};
    of_filters_.Add(filters_, inputs_ * taps_);
  }

  void Convolve(Index pair) {
    double norm = 0;
    for (Index m = 0; m < inputs_; ++m) {
      double* const samples = samples_ + 2 * half_ * m;
      norm += Read(&Axis::source, pair, Source(m), samples) * norms_[m];
      fft_.forward(Args(samples, m ? other_ : spectrum_));
      fft_.multiply(Args(m ? other_ : spectrum_, spectrum_), spectra_ + 2 * half_ * m, m > 0);
    }
    fft_.inverse(Args(spectrum_, spectrum_));

    for (const Index part : {0, 1}) {
      const auto [image, targets] = BlockOf(pair, part);
      if (!targets.size()) continue;
      const Index count = DropSilent(part, Settle(part, targets.size(), norm));
      if (shared_.puts_off && count * kDotCost > targets.size()) {
        shared_.PutOff(channel_, pair, count);
        continue;
      }
      SumDirectly(part, count);
      ApplyChannelSteps(targets.size());
      WriteRows(plan_.uk, row_, 1, p_.target,
                Locate(&Axis::target, image, channel_ % TargetChannels(p_), targets));
    }
  }

  const double* Samples(Index m, Index part) const { return samples_ + (2 * m + part) * half_; }

  // The smallest float64 output, or tap of dw, that is kept. A typical one errs by a few roundings,
  // and a direct sum by up to one for each tap.
  double Least(double norm) const {
    if (!(norm > 0x1p-400)) return NAN;  // It may have underflowed, and then bounds nothing.
    const double share = sizeof(T) == 8 ? max(8.0 / taps_, 0x1p-8) : 0x1p-16;
    return share * norm / std::sqrt(2.0 * size_);
  }

  // Rounds sums to the multiples of a step that they truly are. Returns how many are in doubt.
  Index RoundToSteps(double* sums, Index count, double step, double norm) {
    if (!(2 * norm * kError < step)) {
      std::iota(doubtful_, doubtful_ + count, 0);
      return count;
    }
    for (Index i = 0; i < count; ++i) sums[i] = std::rint(sums[i] / step) * step + 0.0;
    return 0;
  }

  // Puts a block's outputs in the row, and returns how many are in doubt. Floats are kept only if
  // they are correctly rounded, and so need no care for whole numbers.
  Index Settle(Index part, Index count, double norm) {
    double* const sums = spectrum_ + part * half_;
    if (sizeof(T) == 4) return Fir().settle(sums, count, norm * kError, row_, doubtful_);
    Spread<T> of_x;
    for (Index m = 0; m < inputs_ && of_filters_.is_coarse(); ++m)
      of_x.Add(Samples(m, part), size_);
    if (!of_filters_.is_coarse() || !of_x.is_coarse() || of_x.is_zero() || of_filters_.is_zero()) {
      return Fir().settle(sums, count, Least(norm), row_, doubtful_);
    }
    const Index doubts = RoundToSteps(sums, count, of_x.step() * of_filters_.step(), norm);
    std::copy_n(sums, count, row_);
    return doubts;
  }

  // A window of zeros gives zero, unless a tap is not finite. Returns how many others are in doubt.
  Index DropSilent(Index part, Index count) {
    double* const is_loud = other_;
    std::fill_n(is_loud, count, false);
    for (Index m = 0; m < inputs_; ++m) {
      const double* const samples = Samples(m, part);
      for (Index i = 0, loud = 0; i < count; ++i) {
        const Index first = doubtful_[i];
        for (loud = max(loud, first); loud < first + taps_ && samples[loud] == 0;) ++loud;
        if (loud < first + taps_ || !std::isfinite(norms_[m])) is_loud[i] = true;
      }
    }
    Index kept = 0;
    for (Index i = 0; i < count; ++i) {
      row_[doubtful_[i]] = 0;
      if (is_loud[i]) doubtful_[kept++] = doubtful_[i];
    }
    return kept;
  }

  void SumDirectly(Index part, Index count) {
    for (Index i = 0; i < count; ++i) {
      double sum = 0;
      for (Index m = 0; m < inputs_; ++m) {
        sum += fft_.dot(Samples(m, part) + doubtful_[i], filters_ + m * taps_, taps_);
      }
      row_[doubtful_[i]] = sum;
    }
  }

  void ApplyChannelSteps(Index count) {
    ApplySteps(p_.steps, [&](auto use) {
      for (Index n = 0; n < count; ++n)
        use(row_[n], [&](const float* row) { return row[channel_]; });
    });
  }

  // What bounds the error of one filter's dw.
  struct Bound {
    double norms = 0, squares = 0;  // summed over the pairs
    Spread<T> of_source;
  };

  // The spectra are summed over the run. Each part of a pair meets its own in the real part.
  void FindDw(Range pairs, Index run) {
    std::vector<Bound> bounds(inputs_);
    Spread<T> of_x;
    for (Index pair = pairs.first; pair < pairs.end && !shared_.is_spoilt; ++pair) {
      const double x_norm = Read(&Axis::target, pair, channel_ % TargetChannels(p_), other_);
      of_x.Add(other_, size_), of_x.Add(other_ + half_, size_);
      fft_.forward(Args(other_, other_));
      for (Index m = 0; m < inputs_; ++m) {
        Bound& bound = bounds[m];
        const double norm = x_norm * Read(&Axis::source, pair, Source(m), spectrum_);
        bound.norms += norm, bound.squares += norm * norm;
        bound.of_source.Add(spectrum_, size_), bound.of_source.Add(spectrum_ + half_, size_);
        fft_.forward(Args(spectrum_, spectrum_));
        fft_.multiply(Args(spectrum_, spectra_ + 2 * half_ * m), other_, pair > pairs.first);
      }
    }
    for (Index m = 0; m < inputs_ && !shared_.is_spoilt; ++m) {
      double *const sums = spectra_ + 2 * half_ * m, *const dw = shared_.sums.Dw(run, channel_, m);
      fft_.inverse(Args(sums, sums));
      for (Index k = 0; k < taps_; ++k) dw[k] = sums[k] / size_;
      const Index count = SettleTaps(dw, bounds[m], of_x);
      if (count * kDotCost > taps_) {
        shared_.is_spoilt = true;
      } else if (count) {
        SumTapsDirectly(pairs, m, count, dw);
      }
    }
  }

  // Returns how many are in doubt.
  Index SettleTaps(double* dw, const Bound& bound, const Spread<T>& of_x) {
    const bool is_silent = of_x.is_zero() || bound.of_source.is_zero();
    if (!is_silent && of_x.is_coarse() && bound.of_source.is_coarse()) {
      return RoundToSteps(dw, taps_, of_x.step() * bound.of_source.step(), bound.norms);
    }
    const double least = is_silent ? -1 : Least(std::sqrt(bound.squares));
    Index count = 0;
    for (Index k = 0; k < taps_; ++k) {
      if (!(std::abs(dw[k]) > least && std::isfinite(dw[k]))) doubtful_[count++] = k;
    }
    return count;
  }

  void SumTapsDirectly(Range pairs, Index m, Index count, double* dw) {
    for (Index i = 0; i < count; ++i) dw[doubtful_[i]] = 0;
    for (Index pair = pairs.first; pair < pairs.end; ++pair) {
      Read(&Axis::target, pair, channel_ % TargetChannels(p_), other_);
      Read(&Axis::source, pair, Source(m), spectrum_);
      for (const Index part : {0, 1}) {
        const Index at = part * half_, length = BlockOf(pair, part).targets.size();
        for (Index i = 0; i < count; ++i) {
          dw[doubtful_[i]] += fft_.dot(spectrum_ + at + doubtful_[i], other_ + at, length);
        }
      }
    }
  }

  const FftPlan& plan_;
  FftRun& shared_;
  const Problem& p_;
  const FftKernels& fft_;
  const Index size_, taps_, inputs_, half_;  // The imaginary parts lie `half_` after the real ones.
  T* const row_;
  Index* const doubtful_;
  double *const samples_, *const spectrum_, *const other_, *const spectra_, *const filters_;
  std::vector<double> norms_;
  Spread<T> of_filters_;
  Index channel_, transformed_ = -1;  // counted through the weight batch
};

template <class T>
void RunAs(const FftPlan& plan, const Arrays& arrays, const Pool& pool) {
  FftRun run = {plan, {plan.p, arrays}};
  RunTasks<FftWorker<T>>(pool, plan, run);
  if (run.is_spoilt) return PlanFir(plan.p, plan.machine)->Run(arrays, pool);
  run.puts_off = false;
  if (run.outputs_put_off) RunTasks<FftWorker<T>>(pool, plan, run);
  std::vector<Index> taps(run.p.dw ? Taps(run.p) : 0);
  std::iota(taps.begin(), taps.end(), 0);
  run.sums.AddUp<T>(taps, plan.machine, pool);
}

void FftPlan::Run(const Arrays& arrays, const Pool& pool) const {
  (p.source_type == Type::kF64 ? RunAs<double> : RunAs<float>)(*this, arrays, pool);
}

// One operator for dw, and one for the target.
struct FftPasses : Operator {
  std::vector<Plan> passes;

  FftPasses(const Convolution& p, const Machine& machine) : Operator(machine) {
    if (p.finds_dw) passes.push_back(Make<FftPlan>(ForDw(p), machine));
    if (p.finds_target) passes.push_back(Make<FftPlan>(ForDx(p), machine));
  }

  void Run(const Arrays& arrays, const Pool& pool) const override {
    for (const Plan& pass : passes) pass->Run(arrays, pool);
  }

  Cost cost() const override {
    Cost c;
    for (const Plan& pass : passes) c = c + pass->cost();
    return c;
  }
};

}  // namespace

Plan PlanFft(const Convolution& p, const Machine& machine) {
  const Axis& a = p.axes[2];
  Require(IsSequence(p) && max({a.stride, a.input_dilation, a.dilation}) == 1 && a.taps <= kMaxTaps,
          "it takes only sequences, up to 1048576 taps, and no stride or dilation");
  Require(!p.finds_dbias, "it finds no dbias");
  return PlanRepaired(p, machine, Make<FftPasses>, true);
}

}  // namespace jk
