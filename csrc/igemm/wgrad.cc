// dw and dbias on the packed GEMM: the windows of x, transposed, times panels of dy.
//
// A task keeps a slice of dw in the second-level cache, and takes it through a run of blocks of
// pixels. It packs a block's dy one panel at a time, with the activation's derivative, and reads x
// through a table of pointers. The multiply-add units bound it. dw is channels-last here.
#include "igemm/windows.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kBlockPixels = 64;  // A whole panel of them shares the first-level cache with x.
constexpr Index kSliceColumns = 256, kPixelsPerRun = 1024;

// Blocks and runs fix the order of the sums, so they depend on the shape alone. Slices do not.
struct WgradPlan {
  const Problem& back;
  const Problem p;
  const Microkernels& uk;
  const Phase phase;
  const Index depth, panels, threads;  // depth is that of a segment
  const bool is_staged;  // x is also copied if it is read often, and its pixels lie far apart
  const Blocks blocks;
  Index depth_parts = 1, segment_parts = 1, column_parts;
  Split split;
  const PartialSums sums;
  const Index tasks;

  WgradPlan(const Problem& back, const Microkernels& uk, const Pool& pool)
      : back(back),
        p(Flattened(ForwardOf(back))),
        uk(uk),
        phase(p, 0),
        depth(phase.merged * p.source_per_group),
        panels(CeilDiv(p.target_per_group, uk.panel)),
        threads(UsefulThreads(pool, Work(back))),
        is_staged(Source::IsStaged(p) || (p.source_per_group >= 128 && panels >= 4)),
        blocks(phase.grid, CeilDiv(phase.grid.count(), BlockPixels()), is_staged),
        sums(back, Divide()),
        tasks(sums.tasks()) {}

 private:
  Index BlockPixels() const {
    const Index columns = min(RoundUp(p.target_per_group, uk.lanes), uk.panel);
    return min<Index>(kBlockPixels * uk.panel / columns, 160);
  }

  Split Divide() {
    const Index segments = max<Index>(phase.starts.size(), 1), others = p.weight_batch * p.groups;
    column_parts = CeilDiv(panels, kSliceColumns / uk.panel);
    const auto columns = [&] { return CeilDiv(panels, column_parts) * uk.panel; };
    // The taps of one channel share its cache lines, so the channels are cut first.
    const Index rows = (uk.panel > 16 ? 96 << 10 : 48 << 10) / columns();
    depth_parts = min(CeilDiv(depth * segments, rows), CeilDiv(depth, 48));
    segment_parts = min(CeilDiv(CeilDiv(depth, depth_parts) * segments, 3 * rows / 2), segments);

    split.runs = FewRuns(p, min(phase.grid.count() / kPixelsPerRun, blocks.count()));
    const auto parts = [&] { return depth_parts * segment_parts * column_parts; };
    for (Index count; (count = others * parts() * split.runs) < 6 * threads && count % threads;) {
      const bool cuts_depth = depth >= 24 * (depth_parts + 1), cuts_columns = column_parts < panels;
      if (!cuts_depth && !cuts_columns) break;
      ++(cuts_depth && (!cuts_columns || depth / depth_parts > columns()) ? depth_parts
                                                                          : column_parts);
    }
    split.parts = p.groups * parts();
    return split;
  }
};

class WgradWorker {
 public:
  WgradWorker(const WgradPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        windows_(p_, uk_, workspace, plan.is_staged),
        panel_(workspace.Next()),
        sums_(workspace.Next()) {}

  void Run(Index number) {
    const Task task = plan_.sums[number];
    const Index row_parts = plan_.depth_parts * plan_.segment_parts,
                row_part = task.part % row_parts;
    const Index group = task.part / (row_parts * plan_.column_parts), outputs = p_.target_per_group;
    const Range panels = Range{0, plan_.panels}.Share(task.part / row_parts % plan_.column_parts,
                                                      plan_.column_parts);
    const Range segments = Range{0, Index(plan_.phase.starts.size())}.Share(
        row_part / plan_.depth_parts, plan_.segment_parts);
    const Range bands =
        Range{0, CeilDiv(plan_.depth, 6)}.Share(row_part % plan_.depth_parts, plan_.depth_parts);
    const Range depth = {6 * bands.first, min(6 * bands.end, plan_.depth)};
    const bool finds_dbias = task.dbias && row_part == 0;

    // For each panel: the rows of dw, dbias, and a block's part of dbias.
    const Index rows = segments.size() * depth.size(), step = (rows + 2) * uk_.panel;
    float* const sums = sums_.Get(panels.size() * step);
    const auto for_each_panel = [&](auto use) {
      for (Index n = panels.first; n < panels.end; ++n) {
        const Range own = Range{group * outputs, (group + 1) * outputs}.Part(n, uk_.panel);
        use(own, RoundUp(own.size(), uk_.lanes), sums + (n - panels.first) * step);
      }
    };
    const Index first_image = task.weight_index * p_.batch;
    const Range run = Range{0, plan_.blocks.count()}.Share(task.run, plan_.split.runs);
    for (Index n = run.first; n < run.end; ++n) {
      const Range block = plan_.blocks[n];
      const float* const* const table =
          windows_.List(plan_.phase, block, first_image, group, depth);
      for_each_panel([&](Range channels, Index pitch, float* c) {
        const float* const dz = Pack(first_image * TargetPixels(p_), block, channels, pitch);
        const bool is_last = channels.end == group * outputs + min(panels.end * uk_.panel, outputs);
        RowsAhead ahead = Ahead(
            first_image * TargetPixels(p_) + (is_last ? block.end : block.first), block.size(),
            is_last ? group * outputs + panels.first * uk_.panel : channels.end, rows);
        for (Index s = segments.first; s < segments.end; ++s, c += depth.size() * pitch) {
          uk_.wgrad({table + s * block.size(), depth.first, block.size(), dz, c, depth.size(),
                     pitch, n > run.first, &ahead});
        }
        if (!finds_dbias) return;
        n == run.first ? Zero(c, 2 * pitch) : Zero(c + pitch, pitch);
        uk_.sum_columns({dz}, {0, block.size(), pitch, pitch}, c + pitch);
        uk_.add(c + pitch, 0, c, {0, 1, pitch, 0});
      });
    }

    const Index all = TargetChannels(p_);
    for_each_panel([&](Range channels, Index pitch, const float* c) {
      if (row_part == 0) ZeroUnread(task.dw, channels);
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
    if (IsTargetPlanar(p_)) return {};
    const Input& dy = plan_.back.source;
    const Index bytes = Bytes(dy.type), step = TargetChannels(p_) * bytes;
    return {reinterpret_cast<std::uintptr_t>(dy.data) + first_pixel * step + channel * bytes,
            pixels, min(uk_.panel * bytes, step), step, CeilDiv(pixels, rows / 12 + 1)};
  }

  const float* Pack(Index first_pixel, Range block, Range channels, Index pitch) {
    const Index all = TargetChannels(p_), pixels = TargetPixels(p_);
    float* const panel = panel_.Get(block.size() * pitch);
    if (!IsTargetPlanar(p_)) {
      const Index at = (first_pixel + block.first) * all + channels.first;
      uk_.read(plan_.back.source, {at, block.size(), channels.size(), all}, panel, pitch);
      return panel;
    }
    if (!transposer_) transposer_.emplace(uk_);
    if (pitch > channels.size()) Zero(panel, block.size() * pitch);
    for (Index done = 0, count; done < block.size(); done += count) {
      const Index pixel = first_pixel + block.first + done;
      const Index at = (pixel / pixels * all + channels.first) * pixels + pixel % pixels;
      count = min(block.size() - done, pixels - pixel % pixels);
      transposer_->Read(plan_.back.source, {at, channels.size(), count, pixels},
                        panel + done * pitch, pitch);
    }
    return panel;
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
  const Problem& p_;
  const Microkernels& uk_;
  Windows windows_;
  Reusable &panel_, &sums_;
  std::optional<Transposer> transposer_;
};

}  // namespace

void RunWgrad(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const WgradPlan plan(p, uk, pool);
  RunWorkers<WgradWorker>(pool, plan);
  plan.sums.AddUp(uk, pool, plan.threads);
}

}  // namespace jk
