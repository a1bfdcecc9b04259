// The resampling kernel: resizing, padding with x's own pixels, and the gradients of both.
//
// A task is some pieces of rows of y. Each element is the weighted sum of its taps, which are read
// where they lie. Memory bounds it.
#include <atomic>
#include <cmath>

#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kPieceFloats = 4096;

class ResamplePlan : public Operator {
 public:
  ResamplePlan(const Resampling& p, const Machine& machine) : Operator(machine), p_(p) {
    for (Index x = 0; x < w_.target; ++x) AddPixel(x);
    for (Index n = 0; n < Index(spans_.size()); ++n) {
      if (n == 0 || spans_[n].at - spans_[pieces_.back()].at >= kPieceFloats) pieces_.push_back(n);
    }
    units_ = p.images * d_.target * h_.target * pieces_.size();
    pieces_.push_back(spans_.size());
    const double taps = double(p.channels) * d_.taps.size() * h_.taps.size() * w_.taps.size();
    threads_ = machine.ThreadsFor(p.images * (2 * taps + kWorkPerFloat * (xs_ + ys_)));
  }

  void Run(const Arrays& a, const Pool& pool) const override {
    const Index tasks = min(units_, 8 * threads_);
    const bool is_dense = d_.is_dense || h_.is_dense || w_.is_dense;
    std::atomic<bool> is_finite = true;
    ParallelFor(pool, threads_, tasks, [&](Index task, Workspace& workspace) {
      RunUnits(a, Range{0, units_}.Share(task, tasks), workspace);
      const Range share = Range{0, p_.images * xs_}.Share(task, tasks);
      if (is_dense && !SeemsFinite(a.source, share)) is_finite = false;
    });
    if (is_finite) return;
    ParallelFor(pool, threads_, p_.images, [&](Index image, Workspace&) {
      if (!SeemsFinite(a.source, {image * xs_, (image + 1) * xs_})) SpreadNan(a, image);
    });
  }

 private:
  // It joins the last span if it can, so that few channels still fill the vectors.
  void AddPixel(Index x) {
    const Index channels = p_.channels, first = taps_.size();
    for (Index n = w_.starts[x]; n < w_.starts[x + 1]; ++n) {
      taps_.push_back({w_.taps[n].at * channels, w_.taps[n].weight});
    }
    if (x && spans_.back().count < kPieceFloats) {
      Span& last = spans_.back();
      const auto follows = [&](const Tap& before, const Tap& own) {
        return own.at == before.at + last.count && own.weight == before.weight;
      };
      const auto own = taps_.begin() + first;
      if (std::equal(taps_.begin() + last.first_tap, own, own, taps_.end(), follows)) {
        last.count += channels;
        return taps_.resize(first);
      }
    }
    spans_.push_back({x * channels, channels, first, Index(taps_.size())});
  }

  void RunUnits(const Arrays& a, Range units, Workspace& workspace) const {
    const Index pieces = pieces_.size() - 1, row_floats = w_.source * p_.channels;
    Reusable& scratch = workspace.Next();
    for (Index unit = units.first; unit < units.end; ++unit) {
      const Index row = unit / pieces, plane = row / h_.target, image = plane / d_.target;
      const Index* const zs = &d_.starts[plane % d_.target];
      const Index* const ys = &h_.starts[row % h_.target];
      Tap *const rows = scratch.Get<Tap>((zs[1] - zs[0]) * (ys[1] - ys[0])), *end = rows;
      for (Index i = zs[0]; i < zs[1]; ++i) {
        for (Index j = ys[0]; j < ys[1]; ++j) {
          const Tap &z = d_.taps[i], &y = h_.taps[j];
          *end++ = {image * xs_ + (z.at * h_.source + y.at) * row_floats, z.weight * y.weight};
        }
      }
      const Index* const spans = &pieces_[unit % pieces];
      uk.resample({a.source.data, a.target.data, a.source.type, row * w_.target * p_.channels, rows,
                   end, taps_.data(), spans_.data() + spans[0], spans_.data() + spans[1]});
    }
  }

  // A sum that overflows only costs a closer look.
  bool SeemsFinite(const Input& x, Range elements) const {
    alignas(kLineBytes) float sums[16 * kMaxLanes] = {};
    const Index width = std::size(sums), rows = elements.size() / width;
    uk.sum_columns(x, {elements.first, rows, width, width}, sums);
    uk.sum_columns(x, {elements.first + rows * width, 1, elements.size() % width, 0}, sums);
    return std::all_of(sums, sums + width, [](float sum) { return std::isfinite(sum); });
  }

  // A dense product also multiplies such a number by the zeros. So it makes a NaN of every element
  // of its channel that it can reach, but for those that have it as a tap.
  void SpreadNan(const Arrays& a, Index image) const {
    const Scratch x(xs_ + uk.lanes), y(ys_ + uk.lanes);
    uk.read(a.source, {image * xs_, 1, xs_, 0}, x, 0);
    uk.read({a.target.data, a.source.type}, {image * ys_, 1, ys_, 0}, y, 0);
    std::vector<double> marks(xs_);
    std::transform(+x, x + xs_, marks.begin(), [](float own) { return !std::isfinite(own); });
    const std::vector<double> reached = Counts(marks, true), tapped = Counts(marks, false);
    for (Index i = 0; i < ys_; ++i) y[i] = reached[i] > tapped[i] ? NAN : y[i];
    uk.write(y, 0, a.target, {image * ys_, 1, ys_, 0});
  }

  // For each element of y, the sum of the marks of its taps, `with_zeros` of the dense axes or not.
  std::vector<double> Counts(std::vector<double> marks, bool with_zeros) const {
    Index outer = 1;
    for (const Sampling& axis : p_.axes) {
      const Index inner = marks.size() / (outer * axis.source);
      std::vector<double> found(outer * axis.target * inner);
      for (Index line = 0; line < outer * inner; ++line) {
        const double* const from = &marks[line / inner * axis.source * inner + line % inner];
        double* const to = &found[line / inner * axis.target * inner + line % inner];
        double all = 0;
        for (Index n = 0; n < axis.source; ++n) all += from[n * inner];
        for (Index t = 0; t < axis.target; ++t) {
          for (Index n = axis.starts[t]; n < axis.starts[t + 1]; ++n)
            to[t * inner] += from[axis.taps[n].at * inner];
          if (with_zeros && axis.is_dense) to[t * inner] = all;
        }
      }
      marks = std::move(found), outer *= axis.target;
    }
    return marks;
  }

  const Resampling p_;
  const Sampling &d_ = p_.axes[0], &h_ = p_.axes[1], &w_ = p_.axes[2];
  const Index xs_ = d_.source * h_.source * w_.source * p_.channels;  // of an image
  const Index ys_ = d_.target * h_.target * w_.target * p_.channels;
  std::vector<Tap> taps_;
  std::vector<Span> spans_;    // of any row
  std::vector<Index> pieces_;  // the first span of each, and then the end
  Index units_, threads_;
};

}  // namespace

Plan PlanResample(const Resampling& p, const Machine& machine) {
  return std::make_unique<ResamplePlan>(p, machine);
}

}  // namespace jk
