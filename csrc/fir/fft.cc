// The fft kernel, for long filters on sequences: overlap-save, in double whatever the type.
//
// Two blocks go through one complex transform, as its real and imaginary parts. A transform's error
// is relative to the whole of both, so an output is kept only if that error cannot matter to it.
// The rest are summed directly: those in a silence or near a NaN, and a few by chance.
#include <cmath>
#include <mutex>
#include <numeric>

#include "fir/arrays.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

// Of the product of the two norms, which a transform's error stays far under.
constexpr double kError = 0x1p-49;
// A float64 output must be this much of a typical one.
constexpr double kLeast = 0x1p-8;

// The roots of unity that FftArgs describes. The longest table so far is kept.
std::shared_ptr<const std::vector<double>> Roots(Index size) {
  static std::mutex mutex;
  static std::shared_ptr<const std::vector<double>> kept;
  const std::lock_guard lock(mutex);
  if (kept && Index(kept->size()) >= 2 * size) return kept;
  std::vector<double> roots(2 * size);
  for (Index half = 1; half < size; half *= 2) {
    for (Index i = 0; i < half; ++i) {
      roots[2 * half + i] = std::cos(M_PI * i / half);
      roots[3 * half + i] = -std::sin(M_PI * i / half);
    }
  }
  return kept = std::make_shared<const std::vector<double>>(std::move(roots));
}

// A task takes one target channel through a run of pairs of blocks.
struct FftPlan {
  const Problem& p;
  const Microkernels& uk;
  const Axis& axis;
  const Index size, block, blocks, pairs;  // `blocks` in one image
  const Index runs, tasks, threads;
  const FilterSums sums;
  const std::shared_ptr<const std::vector<double>> roots;

  FftPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p),
        uk(uk),
        axis(p.axes[2]),
        size(BestSize()),
        block(size - axis.taps + 1),
        blocks(CeilDiv(axis.target, block)),
        pairs(CeilDiv(p.batch * blocks, 2)),
        runs(FilterSums::Runs(p, min(CeilDiv(16, Channels()), p.dw ? CeilDiv(pairs, 2) : pairs))),
        tasks(Channels() * runs),
        threads(UsefulThreads(pool, Work(p))),
        sums(p, runs),
        roots(Roots(size)) {}

 private:
  Index Channels() const { return p.weight_batch * TargetChannels(p); }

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

template <class T>
class FftWorker {
 public:
  FftWorker(const FftPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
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

  void Run(Index task) {
    channel_ = task / plan_.runs;
    const Range pairs = Range{0, plan_.pairs}.Share(task % plan_.runs, plan_.runs);
    if (p_.dw) return FindDw(pairs, task % plan_.runs);
    if (channel_ != std::exchange(transformed_, channel_)) TransformFilters();
    for (Index pair = pairs.first; pair < pairs.end; ++pair) Convolve(pair);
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
  Rows Locate(Index Axis::* array, Index image, Index channel, Range samples) const {
    const Index all = array == &Axis::source ? SourceChannels(p_) : TargetChannels(p_);
    const Index length = plan_.axis.*array;
    if (p_.channels_first || all == 1) {
      return {(image * all + channel) * length + samples.first, 1, samples.size(), 0};
    }
    return {(image * length + samples.first) * all + channel, samples.size(), 1, all};
  }

  // Fills `to` with a pair of blocks of the source, or of x. Returns their norm.
  double Read(Index Axis::* array, Index pair, Index channel, double* to) {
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
    return {from, to, size_, half_, plan_.roots->data()};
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

    // A norm of doubles may have underflowed, and then bounds nothing.
    const double least = norm > 0x1p-400 ? norm * kLeast / std::sqrt(2.0 * size_) : NAN;
    const double margin = sizeof(T) == 4 ? norm * kError : least;
    const double bias = p_.bias ? p_.bias[channel_] : 0;
    for (const Index part : {0, 1}) {
      const auto [image, targets] = BlockOf(pair, part);
      if (!targets.size()) continue;
      const Index count =
          Fir().settle(spectrum_ + part * half_, targets.size(), bias, margin, row_, doubtful_);
      SumDirectly(part, count, bias);
      for (Index i = 0, at = channel_; i < p_.affine.count; ++i, at += p_.affine.step) {
        const T scale = p_.affine.scale[at], shift = p_.affine.shift[at];
        for (Index n = 0; n < targets.size(); ++n) row_[n] = row_[n] * scale + shift;
      }
      WriteRows(plan_.uk, row_, 1, p_.target,
                Locate(&Axis::target, image, channel_ % TargetChannels(p_), targets));
    }
  }

  // Of the doubtful outputs. A window of zeros is passed over, unless a tap is not finite.
  void SumDirectly(Index part, Index count, double bias) {
    double* const sums = other_;
    std::fill_n(sums, count, bias);
    for (Index m = 0; m < inputs_; ++m) {
      const double* const samples = samples_ + (2 * m + part) * half_;
      for (Index i = 0, loud = 0; i < count; ++i) {
        const Index first = doubtful_[i];
        for (loud = max(loud, first); loud < first + taps_ && samples[loud] == 0;) ++loud;
        if (loud == first + taps_ && std::isfinite(norms_[m])) continue;
        sums[i] += fft_.dot(samples + first, filters_ + m * taps_, taps_);
      }
    }
    for (Index i = 0; i < count; ++i) row_[doubtful_[i]] = sums[i];
  }

  // The spectra are summed over the run. Each part of a pair meets its own in the real part.
  void FindDw(Range pairs, Index run) {
    for (Index pair = pairs.first; pair < pairs.end; ++pair) {
      Read(&Axis::target, pair, channel_ % TargetChannels(p_), other_);
      fft_.forward(Args(other_, other_));
      for (Index m = 0; m < inputs_; ++m) {
        Read(&Axis::source, pair, Source(m), spectrum_);
        fft_.forward(Args(spectrum_, spectrum_));
        fft_.multiply(Args(spectrum_, spectra_ + 2 * half_ * m), other_, pair > pairs.first);
      }
    }
    for (Index m = 0; m < inputs_; ++m) {
      double *const sums = spectra_ + 2 * half_ * m, *const dw = plan_.sums.Dw(run, channel_, m);
      fft_.inverse(Args(sums, sums));
      for (Index k = 0; k < taps_; ++k) dw[k] = sums[k] / size_;
    }
  }

  const FftPlan& plan_;
  const Problem& p_;
  const FftKernels& fft_;
  const Index size_, taps_, inputs_, half_;  // The imaginary parts lie `half_` after the real ones.
  T* const row_;
  Index* const doubtful_;
  double *const samples_, *const spectrum_, *const other_, *const spectra_, *const filters_;
  std::vector<double> norms_;
  Index channel_, transformed_ = -1;  // counted through the weight batch
};

template <class T>
void RunFftAs(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const FftPlan plan(p, uk, pool);
  RunWorkers<FftWorker<T>>(pool, plan);
  std::vector<Index> taps(p.dw ? Taps(p) : 0);
  std::iota(taps.begin(), taps.end(), 0);
  plan.sums.AddUp<T>(taps);
}

}  // namespace

void RunFft(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const auto run = p.source.type == Type::kF64 ? RunFftAs<double> : RunFftAs<float>;
  if (p.dw) run(ForDw(p), uk, pool);
  if (p.target.data) run(ForDx(p), uk, pool);
}

}  // namespace jk
