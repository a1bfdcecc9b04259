// The GEMM kernel, for pointwise and dense layers, and wide groups.
//
// Vectors lie along the channels, or channels-first along the pixels, so neither layout is
// transposed. A block of dy yields dx, dw and dbias while it is in cache. Plain float32 operands
// are read in place, unless their rows would collide in the cache.
#include "gemm/im2col.h"
#include "gemm/indirection.h"
#include "gemm/plan.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

struct Matrix {
  const float* data;
  Index pitch;
};

class GemmWorker {
 public:
  GemmWorker(const Problem& p, const Microkernels& uk, const GemmPlan& plan)
      : p_(p),
        uk_(uk),
        plan_(plan),
        first_(p.channels_first),
        im2col_(p, uk, plan.axes, plan.inputs, plan.block),
        indirection_(p, uk, plan),
        widest_(plan.slice + uk.lanes),
        x_floats_(plan.is_indirect && !(p.backward && p.target.data) ? 0
                  : plan.windowed ? im2col_.Floats(plan.block)
                                  : Floats(p.backward ? widest_ : plan.depth)),
        x_(x_floats_),
        dz_(p.backward ? Floats(plan.outputs) : 0),
        transposed_(p.dw && first_ ? plan.block * Pitch(widest_, uk.lanes) : 0),
        w_(first_ ? 0 : (p.backward ? plan.outputs : plan.depth) * Pitch(widest_, uk.lanes)),
        band_(plan.band * PixelsPerStep(&Axis::source) * plan.inputs + uk.lanes),
        bias_sums_(plan.outputs + uk.lanes) {}

  void Run(const Task& task) {
    const Index slice = task.part % plan_.slices;
    group_ = task.part / plan_.slices;
    slice_ =
        Range{0, p_.backward ? plan_.depth : plan_.outputs}.Part(slice, plan_.slice, uk_.lanes);
    const Index number = task.weight_index * plan_.split.parts + task.part;
    if (p_.weights && number != weights_of_) FindWeights(task.weight_index), weights_of_ = number;

    const Range biases = Range{0, plan_.outputs}.Share(slice, plan_.slices);
    if (p_.dbias) Zero(bias_sums_, plan_.outputs + uk_.lanes);
    has_dw_ = false;
    const Range run = Range{0, plan_.images * plan_.units}.Share(task.run, plan_.split.runs);
    for (Index n = run.first; n < run.end; ++n) {
      image_ = task.weight_index * plan_.images + n / plan_.units;
      const Index unit = n % plan_.units;
      if (plan_.band) {
        RunBand(unit, task.dw, biases);
      } else if (const Range pixels = plan_.Block({plan_.Start(unit), plan_.pixels}); p_.backward) {
        Backward(pixels, task.dw, biases);
      } else {
        Forward(pixels, task.weight_index);
      }
    }
    // A band may own no pixel of dy, and a sum of no products is zero.
    if (p_.dw && !has_dw_) SumWeights({x_, 0}, {dz_, 0}, 0, task.dw);
    if (p_.dbias) {
      std::copy_n(+bias_sums_, biases.size(), task.dbias + group_ * plan_.outputs + biases.first);
    }
  }

 private:
  Index Floats(Index channels) const {
    return first_ ? channels * Pitch(plan_.block, uk_.lanes)
                  : plan_.block * Pitch(channels, uk_.lanes);
  }

  // The pixels in one step along the outermost axis.
  Index PixelsPerStep(Index Axis::* array) const {
    return Volume(Along(plan_.axes, array)) / plan_.axes[plan_.outer].*array;
  }

  // Some pixels and channels of this image and group, in an array of so many of each.
  Rows Locate(Range pixels, Range channels, Index all_pixels, Index per_group) const {
    const Index all = p_.groups * per_group, c = group_ * per_group + channels.first;
    return first_ ? Rows{(image_ * all + c) * all_pixels + pixels.first, channels.size(),
                         pixels.size(), all_pixels}
                  : Rows{(image_ * all_pixels + pixels.first) * all + c, pixels.size(),
                         channels.size(), all};
  }
  Rows InX(Range pixels, Range channels) const {
    return Locate(pixels, channels, plan_.pixels, plan_.inputs);
  }
  Rows InY(Range pixels, Range channels) const {
    return Locate(pixels, channels, plan_.pixels, plan_.outputs);
  }

  // A matrix that is read by columns is staged if its rows would collide, or span many pages.
  Matrix Fetch(const Input& in, const Rows& r, bool is_read_by_columns, float* scratch) const {
    const bool is_scattered = is_read_by_columns && (r.step % 128 == 0 || r.step > 1024);
    if (IsPlain(in) && r.count >= uk_.lanes && !is_scattered) {
      return {static_cast<const float*>(in.data) + r.at, r.step};
    }
    const Index pitch = Pitch(r.count, uk_.lanes);
    uk_.read(in, r, scratch, pitch);
    return {scratch, pitch};
  }

  Matrix FetchX(const Input& x, Range pixels, Range channels, bool is_read_by_columns) {
    if (!plan_.windowed) return Fetch(x, InX(pixels, channels), is_read_by_columns, x_);
    plan_.is_indirect ? indirection_.Stage(x, image_, group_, pixels)
                      : im2col_.Gather(x, image_, group_, pixels, x_);
    return {x_, im2col_.pitch()};
  }

  // This group's w, or dw, for some of the depth and some of the outputs.
  Rows InW(Range depth, Range outputs) const {
    const Index all = p_.groups * plan_.outputs, o = group_ * plan_.outputs + outputs.first;
    return first_ ? Rows{o * plan_.depth + depth.first, outputs.size(), depth.size(), plan_.depth}
                  : Rows{depth.first * all + o, depth.size(), outputs.size(), all};
  }

  void FindWeights(Index weight_index) {
    const float* w = p_.weights + weight_index * Weights(p_);
    const Rows r = p_.backward ? InW(slice_, {0, plan_.outputs}) : InW({0, plan_.depth}, slice_);
    if (first_) {
      weights_ = {w + r.at, r.step};
    } else if (p_.backward) {
      weights_ = {w_, Pitch(r.rows, uk_.lanes)};
      uk_.transpose(w, r, w_, weights_.pitch);
    } else {
      weights_ = Fetch({w}, r, plan_.images * plan_.pixels > 256, w_);
    }
  }

  Prefetch* PlanPrefetch(const Rows& source, const Rows& target) {
    if (!prefetches_) return nullptr;
    const auto next = [](const Rows& r) {
      const Index size = r.count == r.step ? r.rows * r.step : 0;
      return Range{r.at + size, r.at + 2 * size};
    };
    const Index tiles = CeilDiv(target.rows, 8) * CeilDiv(target.count, 4 * uk_.lanes);
    AddPrefetch(prefetch_, p_, plan_.windowed ? Range{0, 0} : next(source), next(target), tiles);
    return &prefetch_;
  }

  void Forward(Range pixels, Index weight_index) {
    const Matrix x = FetchX(p_.source, pixels, {0, plan_.inputs}, first_);
    const Matrix a = first_ ? weights_ : x, b = first_ ? x : weights_;
    const Rows y = InY(pixels, slice_);
    GemmArgs args = {a.data, a.pitch, 1, plan_.depth, b.data, b.pitch, p_.target, y};
    const Index channel = (weight_index * p_.groups + group_) * plan_.outputs + slice_.first;
    if (p_.bias) args.bias = p_.bias + channel;
    args.affine = FromChannel(p_.affine, channel);
    args.rows_are_channels = first_;
    args.prefetch = PlanPrefetch(InX(pixels, {0, plan_.inputs}), y);
    if (plan_.is_indirect) indirection_.SetLeftOperand(args, false);
    uk_.gemm(args);
  }

  Matrix FetchDz(Range pixels) const {
    return Fetch(p_.source, InY(pixels, {0, plan_.outputs}), true, dz_);
  }

  void FindDx(Matrix dz, const Output& out, Rows rows, Prefetch* prefetch = nullptr) const {
    GemmArgs dx =
        first_ ? GemmArgs{weights_.data, 1,   weights_.pitch, plan_.outputs, dz.data, dz.pitch,
                          out,           rows}
               : GemmArgs{dz.data,       dz.pitch,       1,   plan_.outputs,
                          weights_.data, weights_.pitch, out, rows};
    dx.prefetch = prefetch;
    uk_.gemm(dx);
  }

  void SumWeights(Matrix x, Matrix dz, Index pixels, float* dw) {
    const Rows rows = InW(slice_, {0, plan_.outputs});
    GemmArgs sum = {x.data, 1, x.pitch, pixels, dz.data, dz.pitch, {dw}, rows};
    if (first_) {
      sum = {dz.data, dz.pitch, 1, pixels, transposed_, Pitch(slice_.size(), uk_.lanes),
             {dw},    rows};
      uk_.transpose(x.data, {0, slice_.size(), pixels, x.pitch}, transposed_, sum.b_row);
    }
    if (plan_.is_indirect && pixels) indirection_.SetLeftOperand(sum, true);
    sum.accumulates = has_dw_, has_dw_ = true;
    uk_.gemm(sum);
  }

  void SumGradients(Matrix dz, Range pixels, float* dw, Range biases) {
    if (dw) SumWeights(FetchX(p_.forward_input, pixels, slice_, !first_), dz, pixels.size(), dw);
    if (p_.dbias && first_) {
      uk_.sum_rows({dz.data}, {biases.first * dz.pitch, biases.size(), pixels.size(), dz.pitch},
                   bias_sums_);
    } else if (p_.dbias) {
      uk_.sum_columns({dz.data}, {biases.first, pixels.size(), biases.size(), dz.pitch},
                      bias_sums_);
    }
  }

  void Backward(Range pixels, float* dw, Range biases) {
    const Matrix dz = FetchDz(pixels);
    const Rows dx = InX(pixels, slice_);
    if (p_.target.data)
      FindDx(dz, p_.target, dx, PlanPrefetch(InY(pixels, {0, plan_.outputs}), dx));
    SumGradients(dz, pixels, dw, biases);
  }

  // dx is summed in scratch, from every pixel of dy whose window overlaps the band. Those that the
  // band owns also go into dw and dbias.
  void RunBand(Index number, float* dw, Range biases) {
    const Axis& back = p_.axes[plan_.outer];
    Box box;
    for (int i = 0; i < 3; ++i) box[i] = {0, plan_.axes[i].source};
    const Range band = box[plan_.outer] = box[plan_.outer].Part(number, plan_.band);
    const Range own = Owned(back, band), met = p_.target.data ? RealReads(back, band) : own;
    const Index x_step = PixelsPerStep(&Axis::source), y_step = PixelsPerStep(&Axis::target);
    if (p_.target.data) Zero(band_, band.size() * x_step * plan_.inputs);

    const auto walk = [&](Range steps, bool is_owned) {
      const Range all = {steps.first * y_step, steps.end * y_step};
      for (Range pixels = {0, all.first}; pixels.end < all.end;) {
        pixels = plan_.Block({pixels.end, all.end});
        const Matrix dz = FetchDz(pixels);
        if (is_owned) SumGradients(dz, pixels, dw, biases);
        if (!p_.target.data) continue;
        // The im2col rows are padded, so the GEMM may end in a whole vector.
        const Index rows = first_ ? plan_.depth : pixels.size(),
                    count = first_ ? pixels.size() : plan_.depth;
        FindDx(dz, {x_}, {0, rows, max(count, uk_.lanes), im2col_.pitch()});
        im2col_.Scatter(x_, pixels, box, band_);
      }
    };
    walk(met.Within({0, own.first}), false);
    walk(own, true);
    walk(met.Within({own.end, back.source}), false);

    if (!p_.target.data) return;
    Rows dx = Locate({band.first * x_step, band.end * x_step}, {0, plan_.inputs},
                     back.target * x_step, plan_.inputs);
    if (dx.count == dx.step) dx = {dx.at, 1, dx.rows * dx.count, 0};
    uk_.write(band_, dx.count, p_.target, dx);
  }

  const Problem& p_;
  const Microkernels& uk_;
  const bool prefetches_ = IsFromMemory(p_);
  const GemmPlan& plan_;
  const bool first_;  // whether the layout is channels-first
  const Im2col im2col_;
  Indirection indirection_;
  const Index widest_;  // the last slice also takes what does not fill a vector
  const Index x_floats_;
  const Scratch x_, dz_, transposed_, w_, band_, bias_sums_;
  Matrix weights_;
  Index weights_of_ = -1, group_, image_;
  Range slice_;
  bool has_dw_;
  Prefetch prefetch_;
};

}  // namespace

void RunGemm(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunTasks<GemmWorker>(p, uk, pool, GemmPlan(p, uk));
}

}  // namespace jk
