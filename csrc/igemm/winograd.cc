// The Winograd kernel, F(4x4, 3x3): a quarter of the products, as 36 GEMMs between transforms.
//
// A task transforms a block of tiles, and takes them through a slice of the output channels. The
// weights are transformed as they are needed: that costs about as much as two more tiles, and
// less than reading four times as many from memory.
//
// The transforms mix a tile's pixels and a filter's taps, so an output's error is relative to the
// largest of them and not to its own products. A guard leaves these to the direct product:
//   - a tile with a window that is quiet beside the rest, which is seen before it is transformed;
//   - a tile with tiny outputs in most channels, which shows what the weights make of its inputs;
//   - an image with a sum that is not finite;
//   - weights with zeros, which mask an input, and whole numbers, whose direct sums may be exact.
// 8-bit integers need no guard, since their transforms are exact.
#include "igemm/panels.h"
#include "igemm/winograd_inputs.h"
#include "runtime/kernels.h"
#include "runtime/schedule.h"

namespace jk {
namespace {

constexpr Index kMaskZeros = 4;  // in a chunk of one granule. Fewer turn up by chance.
constexpr Index kLeastVoters = 8;
constexpr Index kFewFilters = 4096, kKeptPass = 64;
constexpr Index kKeptTiles = 12, kStreamedTiles = 54;  // in a block

// The chunks fix the order of the sums, and the guard judges each granule of the columns by itself.
// So neither depends on the threads.
struct WinogradPlan : Operator {
  const Convolution p;
  const Grid grid = TileGrid(p);
  const Index threads = machine.ThreadsFor(Work(p) / 3), groups = p.weight_batch * p.groups;
  const bool has_few = p.source_per_group * RoundUp(p.target_per_group, uk.panel) <= kFewFilters;
  const Index chunk = RoundUp(EvenPart(p.source_per_group, has_few         ? 256
                                                           : uk.panel > 16 ? 32
                                                                           : 64),
                              uk.lanes);
  // Few weights may be transformed once, and then a block is small enough for the first-level
  // cache. Otherwise a chunk's weights and a block's sums share the second.
  const bool keeps_weights = has_few && ScheduleOf(true).work < ScheduleOf(false).work;
  const Index pass =
      keeps_weights ? kKeptPass : uk.panel;  // the columns whose sums are held at once
  const Schedule schedule = ScheduleOf(keeps_weights);
  const Blocks blocks{grid, schedule.rows.parts, Tiles::IsStaged(p, uk)};
  const Cut slices = schedule.columns;
  const Index tasks = groups * blocks.count() * slices.parts;
  // If several threads would transform each block, they do that first, together.
  const bool shares_inputs = slices.parts > 1 && groups* blocks.count() < threads;
  const WinogradInputs inputs{p, chunk, blocks.largest()};

  WinogradPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(InLanes(p)) {}

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const Cost weights = WeightCost(p, uk.lanes);
    Cost c = TileCost(p, uk.lanes) + weights;
    c.moves += weights.bytes / sizeof(float) / uk.lanes * (keeps_weights ? 2 : 2 * blocks.count());
    return c;
  }

 private:
  Schedule ScheduleOf(bool keeps) const {
    const Index depth = p.source_per_group, all = RoundUp(p.target_per_group, uk.panel);
    const double transform = depth * kWorkPerTransform;
    const Side rows = {grid.count(), 1, kTileRows, keeps ? kKeptTiles : kStreamedTiles,
                       kPlanes * depth * kWorkPerFloat / 2};
    const Side columns = keeps ? Side{p.target_per_group, all, all, all, transform, all}
                               : PanelSide(uk, p.target_per_group, all, transform, 0);
    return ScheduleProduct(rows, columns, kPlanes * depth + kWorkPerTransform, groups, threads);
  }
};

class WinogradWorker : public Worker {
 public:
  WinogradWorker(const WinogradPlan& plan, const Problem& p, Doubts& doubts, const float* shared,
                 Workspace& workspace)
      : plan_(plan),
        p_(p),
        uk_(plan.uk),
        doubts_(doubts),
        shared_(shared),
        tiles_(p_, uk_, workspace),
        panels_(p_, uk_, workspace),
        target_(p_, uk_),
        own_inputs_(workspace.Next().Get(plan.shares_inputs ? 0 : plan.inputs.floats())),
        rows_(workspace.Next().Get<const float*>(plan.blocks.largest())),
        place_of_(workspace.Next().Get<Index>(plan.blocks.largest())),
        packed_(workspace.Next()),
        weights_(workspace.Next()),
        sums_(workspace.Next()),
        strip_(workspace.Next()) {}

  void Run(Index task) override {
    const Index block = task / plan_.slices.parts, group = block / plan_.blocks.count();
    Slice slice = {group / p_.groups, group % p_.groups, {}};
    block_ = plan_.blocks[block % plan_.blocks.count()];
    first_image_ = slice.weight_index * p_.batch;
    first_tile_ = slice.weight_index * plan_.grid.count() + block_.first;
    const Range images = plan_.grid.Bounds(block_).first;
    if (doubts_.HasImages({first_image_ + images.first, first_image_ + images.end})) return;
    if (block != std::exchange(listed_block_, block)) ListInputs(block, group);
    if (taken_ == 0) return;

    const Range columns = plan_.slices[task % plan_.slices.parts];
    for (Index n = 0; n < columns.Parts(plan_.pass); ++n) {
      slice.columns = columns.Part(n, plan_.pass);
      Multiply(slice, plan_.keeps_weights && group == kept_group_);
      if (doubts_.HasWeights(slice.weight_index)) return;
      TransformOutputs(slice);
    }
    kept_group_ = group;
  }

 private:
  // Lists the tiles that the guard accepts.
  void ListInputs(Index block, Index group) {
    const WinogradInputs& inputs = plan_.inputs;
    if (!plan_.shares_inputs)
      inputs.Transform(p_, uk_, tiles_, group, block_, block_, doubts_, own_inputs_);
    const float* const from = plan_.shares_inputs ? shared_ + block * inputs.floats() : own_inputs_;
    taken_ = 0;
    for (Index own = 0; own < block_.size(); ++own) {
      place_of_[own] = from[inputs.Mark(own)] ? taken_ : -1;
      if (place_of_[own] >= 0) rows_[taken_++] = from + inputs.Tile(own);
    }
  }

  void JudgeOutputs(Index tile, int lopsided, Index channels) const {
    const Index voters = max(channels, min(kLeastVoters, p_.target_per_group));
    if (lopsided == kNotFinite) doubts_.AddImageOf(tile);
    if (2 * lopsided >= voters) doubts_.AddTile(tile);
  }

  // A few inputs' taps stand for the rest.
  bool AreCoarse(const WinogradWeightArgs& args) const {
    const float* rows[4 * 9];
    const Index count = 9 * min<Index>(args.rows, 4);
    for (Index i = 0; i < count; ++i) {
      rows[i] = args.w + i % 9 * args.tap_step + i / 9 * args.row_step;
    }
    return uk_.are_coarse(rows, count, 0, args.columns);
  }

  // To [plane][panel][input][column].
  void TransformWeights(const Slice& slice, Range inputs, float* to, Index plane) {
    const Index all = p_.source_per_group, rows = inputs.size(), columns = slice.columns.size();
    Panels::Place place = panels_.Find(slice);
    const float* w = static_cast<const float*>(p_.stored_weights.data) + place.at +
                     inputs.first * place.row_step;
    Index tap_step = all * place.row_step;
    const bool is_plain = !p_.planar_weights && !p_.mirrors_weights && IsPlain(p_.stored_weights) &&
                          columns % uk_.lanes == 0;
    if (!p_.is_prepared && !is_plain) {
      Index starts[9];
      for (Index tap = 0; tap < 9; ++tap) starts[tap] = tap * all;
      float* const packed = packed_.Get(9 * rows * RoundUp(columns, uk_.panel));
      panels_.Pack(slice, {starts, {0, 9}, inputs}, packed);
      w = packed, tap_step = rows * uk_.panel, place = {0, uk_.panel, 9 * tap_step};
    }
    for (Index n = 0; n < columns; n += Granule(uk_)) {
      const Index panel = n / uk_.panel, within = n % uk_.panel;
      const WinogradWeightArgs args = {w + panel * place.panel_step + within,
                                       tap_step,
                                       place.row_step,
                                       rows,
                                       min(Granule(uk_), columns - n),
                                       to + panel * rows * uk_.panel + within,
                                       plane};
      const Index zeros = transforms_.weights(args);
      if (zeros >= kMaskZeros || (inputs.first == 0 && !p_.dot && AreCoarse(args))) {
        return doubts_.AddWeights(slice.weight_index);
      }
    }
  }

  // To [plane][tile][column].
  void Multiply(const Slice& slice, bool has_weights) {
    const Index columns = RoundUp(slice.columns.size(), uk_.lanes);
    const Index plane =
        PaddedPlane(plan_.chunk * min(plan_.pass, RoundUp(p_.target_per_group, uk_.panel)));
    const Index passes = CeilDiv(p_.target_per_group, plan_.pass);
    float* const kept =
        weights_.Get(kPlanes * plane * (plan_.keeps_weights ? passes * chunks_ : 1));
    sum_plane_ = PaddedPlane(block_.size() * columns);
    float* const sums = sums_.Get(kPlanes * sum_plane_);
    for (Index n = 0; n < chunks_; ++n) {
      const Range inputs = plan_.inputs.Chunk(n), later = plan_.inputs.Chunk((n + 1) % chunks_);
      float* const weights = kept + plan_.keeps_weights *
                                        (slice.columns.first / plan_.pass * chunks_ + n) * kPlanes *
                                        plane;
      if (!has_weights) TransformWeights(slice, inputs, weights, plane);
      if (doubts_.HasWeights(slice.weight_index)) return;

      Slice next = slice;
      if (n + 1 == chunks_) next.columns = {slice.columns.end, slice.columns.end + columns};
      Lookahead lookahead;
      IgemmArgs args = {
          rows_,   0,       1,      0,       inputs.size(), nullptr, inputs.size() * uk_.panel,
          nullptr, columns, taken_, columns, n > 0};
      args.lookahead = &lookahead;
      for (Index i = 0; i < kPlanes; ++i) {
        if (!has_weights && i % 4 == 0) {
          lookahead = panels_.Ahead(next, i / 4 * p_.source_per_group + later.first, later.size());
        }
        args.offset = plan_.inputs.Offset(n, i);
        args.b = weights + i * plane, args.c = sums + i * sum_plane_;
        (p_.dot ? p_.dot->igemm : uk_.igemm)(args);
      }
    }
  }

  void TransformOutputs(const Slice& slice) {
    const Index height = p_.axes[1].target, width = p_.axes[2].target, all = TargetChannels(p_);
    const Index columns = RoundUp(slice.columns.size(), uk_.lanes), first = slice.channel(p_);
    const Index channel = slice.weight_index * all + first;
    const float* const sums = sums_.Get(kPlanes * sum_plane_);
    const bool is_direct = target_.is_direct();
    float* const strip = is_direct ? nullptr : strip_.Get(16 * block_.size() * columns);
    WinogradOutputArgs args = {nullptr, sum_plane_};
    args.converts = p_.converts_sums;
    args.clamp = target_.clamp(), args.pixel_step = is_direct ? all : columns;
    plan_.grid.ForEachRun(block_, [&](const Grid::Run& r) {
      const Index image = first_image_ + r.image, count = min(4 * r.x.end, width) - 4 * r.x.first;
      const Index pixel = (image * height + 4 * r.y) * width + 4 * r.x.first;
      args.row_step = (is_direct ? width : count) * args.pixel_step;
      args.height = min<Index>(height - 4 * r.y, 4);
      for (Index x = 0; x < count; x += 4) {
        const Index own = r.offset + x / 4;
        args.width = min<Index>(count - x, 4);
        for (Index c = 0; place_of_[own] >= 0 && c < columns; c += Granule(uk_)) {
          const Index at = (pixel + x) * all + first + c;
          args.sums = sums + place_of_[own] * columns + c,
          args.columns = min(Granule(uk_), columns - c);
          args.to = is_direct ? static_cast<float*>(p_.target.data) + at : strip + x * columns + c;
          args.steps = FromChannel(p_.steps, channel + c);
          if (is_direct && p_.target.residual) {
            args.residual = static_cast<const float*>(p_.target.residual) + at;
          }
          JudgeOutputs(first_tile_ + own, transforms_.output(args),
                       min(Granule(uk_), slice.columns.size() - c));
        }
      }
      for (Index y = 0; y < args.height && !is_direct; ++y) {
        target_.Write(strip + y * args.row_step, columns, pixel + y * width, count, 1,
                      {first, first + slice.columns.size()});
      }
    });
  }

  const WinogradPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  const WinogradKernels& transforms_ = TransformsOf(p_, uk_);
  Doubts& doubts_;
  const float* const shared_;
  Tiles tiles_;
  Panels panels_;
  Target target_;
  const Index chunks_ = plan_.inputs.chunks();
  float* const own_inputs_;
  const float** const rows_;  // of the tiles that were transformed
  Index* const place_of_;     // each tile among those, or -1
  Reusable &packed_, &weights_, &sums_, &strip_;
  Index listed_block_ = -1, kept_group_ = -1, first_image_, sum_plane_;
  Range block_;
  Index first_tile_, taken_;  // the block's first, and how many of them were transformed
};

void WinogradPlan::Run(const Arrays& arrays, const Pool& pool) const {
  const Problem problem(p, arrays);
  Doubts doubts(p);
  const Index shared_blocks = shares_inputs ? groups * blocks.count() : 0;
  const SharedScratch shared(shared_blocks * inputs.floats());
  const Index pieces = min(CeilDiv(4 * threads, groups * blocks.count()), blocks.largest());
  ParallelFor(pool, threads, shared_blocks * pieces, [&](Index task, Workspace& workspace) {
    const Index number = task / pieces;
    const Range block = blocks[number % blocks.count()], own = block.Share(task % pieces, pieces);
    Tiles tiles(problem, uk, workspace);
    if (own.size() == 0) return;
    inputs.Transform(p, uk, tiles, number / blocks.count(), block, own, doubts,
                     shared + number * inputs.floats());
  });
  RunTasks<WinogradWorker>(pool, *this, problem, doubts, shared);
  SettleDoubts(problem, machine, pool, doubts);
}

}  // namespace

Plan PlanWinograd(const Convolution& p, const Machine& machine) {
  const auto has_three = [](const Axis& a) {
    return a.taps == 3 && max({a.stride, a.input_dilation, a.dilation}) == 1;
  };
  Require(IsUnit(p.axes[0]) && has_three(p.axes[1]) && has_three(p.axes[2]),
          "it takes only 3x3 kernels with no stride or dilation");
  return PlanPacked(p, machine, PlanWinogradWgrad, Make<WinogradPlan>);
}

}  // namespace jk
