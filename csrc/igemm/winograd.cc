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
#include "igemm/doubts.h"
#include "igemm/panels.h"
#include "igemm/planar.h"

namespace jk {
namespace {

constexpr Index kMaskZeros = 4;  // in a chunk of one panel. Fewer turn up by chance.
constexpr Index kLeastVoters = 8;

// The chunks and the passes fix the order of the sums and the guard's verdicts, so they depend on
// the shape alone.
struct WinogradPlan {
  const Problem& p;
  const Microkernels& uk;
  const Grid grid;
  Index threads, panels, slices, tasks;
  Index chunk;  // of the inputs
  Index pass;   // the columns whose sums are held at once
  bool keeps_weights;
  Blocks blocks;
  mutable Doubts doubts;

  WinogradPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p),
        uk(uk),
        grid(TileGrid(p)),
        threads(UsefulThreads(pool, Work(p) / 3)),
        panels(CeilDiv(p.target_per_group, uk.panel)),
        blocks(grid, 1, false),
        doubts(p) {
    const Index inputs = p.source_per_group, tiles = grid.count();
    const Index others = p.weight_batch * p.groups, shares = CeilDiv(threads, others);
    // Few weights are transformed once, and then a block may be small enough for the first-level
    // cache. Otherwise a chunk's weights and a block's sums share the second.
    keeps_weights = inputs * panels * uk.panel <= 4096 && tiles >= 48 * CeilDiv(2, others);
    chunk = RoundUp(EvenPart(inputs, keeps_weights ? 256 : uk.panel > 16 ? 32 : 64), uk.lanes);
    pass = keeps_weights ? 64 : uk.panel;
    Index wanted = CeilDiv(tiles, keeps_weights ? 12 : 54);
    if (wanted >= shares) wanted = RoundUp(wanted, shares);
    blocks = Blocks(grid, min(wanted, tiles), Tiles::IsStaged(p, uk));
    // A thread transforms a block only once, however many of its slices it takes.
    slices = keeps_weights || threads == 1 ? 1 : panels;
    tasks = others * blocks.count() * slices;
  }
};

class WinogradWorker {
 public:
  WinogradWorker(const WinogradPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        tiles_(p_, uk_, workspace),
        panels_(p_, uk_, workspace),
        target_(p_, uk_),
        chunks_(CeilDiv(p_.source_per_group, plan.chunk)),
        inputs_(workspace.Next()),
        table_(workspace.Next()),
        places_(workspace.Next()),
        packed_(workspace.Next()),
        weights_(workspace.Next()),
        sums_(workspace.Next()),
        strip_(workspace.Next()) {}

  void Run(Index task) {
    const Index block = task / plan_.slices, group = block / plan_.blocks.count();
    Slice slice = {group / p_.groups, group % p_.groups, {}};
    block_ = plan_.blocks[block % plan_.blocks.count()],
    first_image_ = slice.weight_index * p_.batch;
    first_tile_ = slice.weight_index * plan_.grid.count() + block_.first;
    const Range images = plan_.grid.Bounds(block_).first;
    if (plan_.doubts.HasImages({first_image_ + images.first, first_image_ + images.end})) return;
    if (block != transformed_block_) TransformInputs(slice.group), transformed_block_ = block;
    if (taken_ == 0) return;

    const Range panels = Range{0, plan_.panels}.Share(task % plan_.slices, plan_.slices);
    const Index end = min(panels.end * uk_.panel, p_.target_per_group);
    for (Index first = panels.first * uk_.panel; first < end; first += plan_.pass) {
      slice.columns = {first, min(first + plan_.pass, end)};
      Multiply(slice, plan_.keeps_weights && group == kept_group_);
      if (plan_.doubts.HasWeights(slice.weight_index)) return;
      TransformOutputs(slice);
    }
    kept_group_ = group;
  }

 private:
  Range ChunkOf(Index number) const {
    return Range{0, p_.source_per_group}.Part(number, plan_.chunk);
  }

  bool AcceptsInputs(Index tile, const float* const* pixels) const {
    const int quiet = uk_.quiet_cells(pixels, p_.source_per_group);
    if (quiet == kNotFinite) {
      plan_.doubts.AddImageOf(tile);
      return false;
    }
    for (int cell = 0; quiet >> cell; ++cell) {
      if (quiet >> cell & 1 && !tiles_.IsPadding(pixels, cell)) {
        plan_.doubts.AddTile(tile);
        return false;
      }
    }
    return true;
  }

  void JudgeOutputs(Index tile, int lopsided, Index channels) const {
    const Index voters = max(channels, min(kLeastVoters, p_.target_per_group));
    if (lopsided == kNotFinite) plan_.doubts.AddImageOf(tile);
    if (2 * lopsided >= voters) plan_.doubts.AddTile(tile);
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

  // To [chunk][plane][tile][input], for the tiles that the guard accepts.
  void TransformInputs(Index group) {
    input_plane_ = PaddedPlane(block_.size() * plan_.chunk);
    float* const inputs = inputs_.Get(chunks_ * kPlanes * input_plane_);
    const float** const rows = table_.Get<const float*>(block_.size());
    rows_ = rows, taken_ = 0;
    place_of_ = places_.Get<Index>(block_.size());
    const Range all = {0, p_.source_per_group};
    tiles_.ForEach(block_, first_image_, group, all, [&](Index own, const float* const* pixels) {
      place_of_[own] = AcceptsInputs(first_tile_ + own, pixels) ? taken_ : -1;
      if (place_of_[own] < 0) return;
      float* const to = inputs + taken_ * plan_.chunk;
      rows[taken_++] = to;
      for (Index n = 0; n < chunks_; ++n) {
        uk_.winograd_input(pixels, ChunkOf(n).first, ChunkOf(n).size(),
                           to + n * kPlanes * input_plane_, input_plane_);
      }
    });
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
    for (Index n = 0; n < columns; n += uk_.panel, w += place.panel_step, to += rows * uk_.panel) {
      const Index count = min(uk_.panel, columns - n);
      const WinogradWeightArgs args = {w, tap_step, place.row_step, rows, count, to, plane};
      if (uk_.winograd_weights(args) >= kMaskZeros || (inputs.first == 0 && AreCoarse(args))) {
        return plan_.doubts.AddWeights(slice.weight_index);
      }
    }
  }

  // To [plane][tile][column].
  void Multiply(const Slice& slice, bool has_weights) {
    const Index columns = RoundUp(slice.columns.size(), uk_.lanes);
    const Index plane = PaddedPlane(plan_.chunk * min(plan_.pass, plan_.panels * uk_.panel));
    const Index passes = CeilDiv(p_.target_per_group, plan_.pass);
    float* const kept =
        weights_.Get(kPlanes * plane * (plan_.keeps_weights ? passes * chunks_ : 1));
    sum_plane_ = PaddedPlane(block_.size() * columns);
    float* const sums = sums_.Get(kPlanes * sum_plane_);
    for (Index n = 0; n < chunks_; ++n) {
      const Range inputs = ChunkOf(n), later = ChunkOf((n + 1) % chunks_);
      float* const weights = kept + plan_.keeps_weights *
                                        (slice.columns.first / plan_.pass * chunks_ + n) * kPlanes *
                                        plane;
      if (!has_weights) TransformWeights(slice, inputs, weights, plane);
      if (plan_.doubts.HasWeights(slice.weight_index)) return;

      Slice next = slice;
      if (n + 1 == chunks_) next.columns = {slice.columns.end, slice.columns.end + uk_.panel};
      Lookahead lookahead;
      IgemmArgs args = {
          rows_,   0,       1,      0,       inputs.size(), nullptr, inputs.size() * uk_.panel,
          nullptr, columns, taken_, columns, n > 0};
      args.lookahead = &lookahead;
      for (Index i = 0; i < kPlanes; ++i) {
        if (!has_weights && i % 4 == 0) {
          lookahead = panels_.Ahead(next, i / 4 * p_.source_per_group + later.first, later.size());
        }
        args.offset = (n * kPlanes + i) * input_plane_;
        args.b = weights + i * plane, args.c = sums + i * sum_plane_;
        uk_.igemm(args);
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
    WinogradOutputArgs args = {nullptr, sum_plane_, columns};
    args.bias = p_.bias ? p_.bias + channel : nullptr,
    args.affine = FromChannel(p_.affine, channel);
    args.clamp = target_.clamp(), args.pixel_step = is_direct ? all : columns;
    plan_.grid.ForEachRun(block_, [&](const Grid::Run& r) {
      const Index image = first_image_ + r.image, count = min(4 * r.x.end, width) - 4 * r.x.first;
      const Index pixel = (image * height + 4 * r.y) * width + 4 * r.x.first;
      args.row_step = (is_direct ? width : count) * args.pixel_step;
      args.height = min<Index>(height - 4 * r.y, 4);
      for (Index x = 0; x < count; x += 4) {
        const Index at = (pixel + x) * all + first, own = r.offset + x / 4;
        if (place_of_[own] < 0) continue;
        args.sums = sums + place_of_[own] * columns, args.width = min<Index>(count - x, 4);
        args.to = is_direct ? static_cast<float*>(p_.target.data) + at : strip + x * columns;
        if (is_direct && p_.target.residual)
          args.residual = static_cast<const float*>(p_.target.residual) + at;
        JudgeOutputs(first_tile_ + own, uk_.winograd_output(args), slice.columns.size());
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
  Tiles tiles_;
  Panels panels_;
  Target target_;
  const Index chunks_;
  Reusable &inputs_, &table_, &places_, &packed_, &weights_, &sums_, &strip_;
  Index transformed_block_ = -1, kept_group_ = -1, first_image_, input_plane_, sum_plane_;
  Range block_;
  Index first_tile_, taken_;  // the block's first, and how many of them were transformed
  Index* place_of_;           // each tile among those, or -1
  const float* const* rows_;
};

void FindTarget(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const WinogradPlan plan(p, uk, pool);
  RunWorkers<WinogradWorker>(pool, plan);
  SettleDoubts(p, uk, pool, plan.doubts);
}

}  // namespace

void RunWinograd(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunPacked(p, uk, pool, RunWinogradWgrad, FindTarget);
}

}  // namespace jk
