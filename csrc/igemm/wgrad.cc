// dw and dbias on the packed GEMM: the windows of x, transposed, times panels of dy.
//
// A task keeps a slice of dw in the second-level cache, and takes it through a run of blocks of
// pixels. It packs a block's dy one panel at a time, with the activation's derivative, and reads x
// through a table of pointers. The multiply-add units bound it. dw is channels-last here.
//
// For a dot product, both operands are packed again, with two pixels in each lane.
#include "igemm/windows.h"
#include "runtime/kernels.h"
#include "runtime/schedule.h"
#include "runtime/sums.h"

namespace jk {
namespace {

// A whole panel of a block's pixels shares the first-level cache with x.
constexpr Index kBlockPixels = 64, kMostBlockPixels = 160;
constexpr Index kSliceColumns = 256, kLeastDepth = 24, kPixelsPerRun = 512;

// Blocks and runs fix the order of the sums, so they depend on the shape alone. Slices do not.
struct WgradPlan : Operator {
  const Convolution p, forward = Flattened(ForwardOf(p));
  const Phase phase{forward, 0};
  const Index depth = phase.length, outputs = forward.target_per_group;
  // x is also copied if it is read often, and its pixels lie far apart.
  const bool is_staged =
      Source::IsStaged(forward) || (depth >= 128 && phase.units == 1 && outputs > 3 * uk.panel);
  const Index narrowing = uk.panel / min(RoundUp(outputs, uk.lanes), uk.panel);
  const Blocks blocks{
      phase.grid,
      CeilDiv(phase.grid.count(), PerLane(p) * min(kBlockPixels * narrowing, kMostBlockPixels)),
      is_staged};
  const Index threads = machine.ThreadsFor(Work(p) + kWorkPerFloat * FloatsMoved(p));
  Cut segments, rows, columns;  // The rows are those of a segment.
  Split split;
  Index tasks;

  WgradPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(p) {
    split.runs = FewRuns(p, min(phase.grid.count() / kPixelsPerRun, blocks.count()));
    // The taps of one channel share its cache lines, so the channels are cut first.
    const Index count = p.finds_dw ? phase.starts.size() : 0;
    const Index held = 3 * KeptFloats() / 4 / EvenPart(RoundUp(outputs, uk.panel), kSliceColumns);
    const Index tallest =
        min(max(held / max<Index>(count, 1), 2 * kLeastDepth), RoundUp(depth, kTileRows));
    segments = {count, 1, max<Index>(min(CeilDiv(tallest * count, 3 * held / 2), count), 1)};

    const double pixels = double(phase.grid.count()) / split.runs;
    const Index others = p.weight_batch * p.groups * split.runs * segments.parts;
    const Schedule found =
        ScheduleProduct({count ? depth : 1, kTileRows, kLeastDepth, tallest,
                         kWorkPerFloat * pixels * (1 + is_staged)},
                        PanelSide(uk, outputs, kSliceColumns, 2 * kWorkPerFloat * pixels, 0),
                        (pixels + kWorkPerFloat) * segments.largest(), others, threads);
    rows = found.rows, columns = found.columns;
    split.parts = p.groups * segments.parts * rows.parts * columns.parts;
    tasks = p.weight_batch * split.parts * split.runs;
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const double pixels = double(p.weight_batch) * p.groups * phase.grid.count();
    const Index vectors = CeilDiv(outputs, uk.lanes), inputs = forward.source_per_group;
    const double stored = double(p.weight_batch) * p.groups * phase.depth * vectors;
    const Index gain = p.dot ? p.dot->kr * p.dot->speed : 1;
    Cost c = ArrayCost(p, uk.lanes);
    c.products = pixels * phase.starts.size() * RoundUp(depth, kTileRows) * vectors / gain;
    c.loads = pixels * phase.depth * (vectors * uk.lanes % uk.panel > 0) / gain;
    if (p.dot)
      c.moves +=
          pixels / 2 * (phase.starts.size() * CeilDiv(depth, uk.lanes) * columns.parts + vectors);
    c.steps = pixels * phase.starts.size() * (0.4 + 3.0 / phase.grid.sizes[2]);
    c.moves += pixels * vectors * rows.parts * segments.parts + stored * (split.runs + 1);
    c.transposes = Images(p) * (SourceView(forward).Transposes(inputs, uk.lanes) +
                                TargetView(forward).Transposes(outputs, uk.lanes));
    return c;
  }
};

// Rows of floats, and the same in pairs for a dot product.
class PairedRows {
 public:
  PairedRows(const DotKernel* dot, const Microkernels& uk, Workspace& workspace)
      : dot_(dot), uk_(uk), lanes_(workspace.Next()), table_(workspace.Next()) {}

  // From a table, [segment][pixel], to one of [segment][pair of pixels] for the wanted channels.
  const float* const* OfX(const float* const* table, Index pixels, Range segments, Range channels) {
    const Index pairs = CeilDiv(pixels, 2), rows = segments.size() * pairs;
    const Index pitch = Pitch(channels.size(), uk_.lanes);
    float* const lanes = lanes_.Get(rows * pitch);
    const float** const found = table_.Get<const float*>(rows);
    for (Index i = 0; i < rows; ++i) found[i] = lanes + i * pitch;
    for (Index s = 0; s < segments.size(); ++s) {
      dot_->pair_rows({table + (segments.first + s) * pixels, pixels, channels.first,
                       channels.size(), lanes + s * pairs * pitch, pitch, false});
    }
    return found;
  }

  const float* OfDz(const float* dz, Index pixels, Index pitch, bool rounds) {
    const float** const rows = table_.Get<const float*>(pixels);
    for (Index i = 0; i < pixels; ++i) rows[i] = dz + i * pitch;
    float* const lanes = lanes_.Get(CeilDiv(pixels, 2) * pitch);
    dot_->pair_rows({rows, pixels, 0, pitch, lanes, pitch, rounds});
    return lanes;
  }

 private:
  const DotKernel* const dot_;
  const Microkernels& uk_;
  Reusable &lanes_, &table_;
};

class WgradWorker : public Worker {
 public:
  WgradWorker(const WgradPlan& plan, const Problem& back, const PartialSums& sums,
              Workspace& workspace)
      : plan_(plan),
        p_(plan.forward, {back.forward_input}),
        dy_(back.source),
        tasks_(sums),
        uk_(plan.uk),
        windows_(p_, uk_, workspace, plan.is_staged),
        paired_x_(plan.p.dot, uk_, workspace),
        paired_dz_(plan.p.dot, uk_, workspace),
        panel_(workspace.Next()),
        sums_(workspace.Next()) {}

  void Run(Index number) override {
    const Task task = tasks_[number];
    const Index row_parts = plan_.rows.parts * plan_.segments.parts;
    const Index row_part = task.part % row_parts, slice = task.part / row_parts;
    const Index group = slice / plan_.columns.parts, offset = group * plan_.outputs;
    const Range in_group = plan_.columns[slice % plan_.columns.parts];
    const Range columns = {offset + in_group.first, offset + in_group.end};
    const Range segments = plan_.segments[row_part / plan_.rows.parts];
    const Range depth = plan_.rows[row_part % plan_.rows.parts];
    const bool finds_dbias = task.dbias && row_part == 0;

    // For each panel: the rows of dw, dbias, and a block's part of dbias.
    const Index rows = segments.size() * depth.size(), step = (rows + 2) * uk_.panel;
    float* const sums = sums_.Get(columns.Parts(uk_.panel) * step);
    const auto for_each_panel = [&](auto use) {
      for (Index n = 0; n < columns.Parts(uk_.panel); ++n) {
        const Range own = columns.Part(n, uk_.panel);
        use(own, RoundUp(own.size(), uk_.lanes), sums + n * step);
      }
    };
    const Index first_image = task.weight_index * p_.batch, first = first_image * TargetPixels(p_);
    const Range run = Range{0, plan_.blocks.count()}.Share(task.run, plan_.split.runs);
    for (Index n = run.first; n < run.end; ++n) {
      const Range block = plan_.blocks[n], pixels = {first + block.first, first + block.end};
      const DotKernel* const dot = rows ? plan_.p.dot : nullptr;
      const Index terms = CeilDiv(block.size(), PerLane(plan_.p));
      const float* const* table =
          rows ? windows_.List(plan_.phase, block, first_image, group, depth) : nullptr;
      table = dot ? paired_x_.OfX(table, block.size(), segments, depth)
                  : table + segments.first * terms;
      for_each_panel([&](Range channels, Index pitch, float* c) {
        float* const dz = panel_.Get(block.size() * pitch);
        if (view_.is_planar() && pitch > channels.size()) Zero(dz, block.size() * pitch);
        view_.Read(uk_, dy_, pixels, channels, dz, pitch);
        const bool is_last = channels.end == columns.end;
        RowsAhead ahead = Ahead(is_last ? pixels.end : pixels.first, block.size(),
                                is_last ? columns.first : channels.end, rows);
        const float* const b =
            dot ? paired_dz_.OfDz(dz, block.size(), pitch, dy_.saved && !dy_.saved_is_output) : dz;
        for (Index s = 0; s < segments.size(); ++s, c += depth.size() * pitch) {
          (dot ? dot->wgrad : uk_.wgrad)({table + s * terms, dot ? 0 : depth.first, terms, b, c,
                                          depth.size(), pitch, n > run.first, &ahead});
        }
        if (!finds_dbias) return;
        n == run.first ? Zero(c, 2 * pitch) : Zero(c + pitch, pitch);
        uk_.sum_columns({dz}, {0, block.size(), pitch, pitch}, c + pitch);
        uk_.add(c + pitch, 0, c, {0, 1, pitch, 0});
      });
    }

    const Index all = TargetChannels(p_);
    for_each_panel([&](Range channels, Index pitch, const float* c) {
      if (row_part == 0 && task.dw) ZeroUnread(task.dw, channels);
      for (Index s = segments.first; s < segments.end; ++s, c += depth.size() * pitch) {
        const Index at = (plan_.phase.starts[s] + depth.first) * all + channels.first;
        uk_.write(c, pitch, {task.dw}, {at, depth.size(), channels.size(), all});
      }
      if (finds_dbias) std::copy_n(c, channels.size(), task.dbias + channels.first);
    });
  }

 private:
  // The next panel of dy, to be fetched while so many rows of dw are found.
  RowsAhead Ahead(Index first_pixel, Index pixels, Index channel, Index rows) const {
    if (view_.is_planar()) return {};
    const Index bytes = Bytes(dy_.type), step = TargetChannels(p_) * bytes;
    return {reinterpret_cast<std::uintptr_t>(dy_.data) + first_pixel * step + channel * bytes,
            pixels, min(uk_.panel * bytes, step), step, CeilDiv(pixels, rows / 12 + 1)};
  }

  // The taps that only ever read padding are in no segment.
  void ZeroUnread(float* dw, Range channels) const {
    Index row = 0;
    const auto up_to = [&](Index end) {
      for (; row < end; ++row)
        Zero(dw + row * TargetChannels(p_) + channels.first, channels.size());
    };
    for (const Index start : plan_.phase.starts) up_to(start), row += plan_.depth;
    up_to(Taps(p_) * p_.source_per_group);
  }

  const WgradPlan& plan_;
  const Problem p_;
  const Input& dy_;
  const View view_ = TargetView(p_);
  const PartialSums& tasks_;
  const Microkernels& uk_;
  Windows windows_;
  PairedRows paired_x_, paired_dz_;
  Reusable &panel_, &sums_;
};

void WgradPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunSplit<WgradWorker>(pool, *this, arrays);
}

}  // namespace

Plan PlanWgrad(const Convolution& p, const Machine& machine) { return Make<WgradPlan>(p, machine); }

}  // namespace jk
