// The direct product for what Winograd's guard doubts.
//
// Single tiles are gathered into a batch of 6x6 images, which the packed GEMM takes as a layer with
// no padding. So tiles that lie far apart still share one reading of the weights.
#include "igemm/doubts.h"

#include "igemm/product.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kBatchTiles = 12;

// A task is a batch of tiles by one panel of a group's targets.
struct GatherPlan {
  const Problem& p;
  const Microkernels& uk;
  const Index weight_index;
  const std::vector<Index> tiles;
  const Index batches, panels, tasks, threads;

  GatherPlan(const Problem& p, const Machine& machine, Index weight_index,
             std::vector<Index> listed)
      : p(p),
        uk(machine.uk),
        weight_index(weight_index),
        tiles(std::move(listed)),
        batches(CeilDiv(tiles.size(), kBatchTiles)),
        panels(CeilDiv(p.target_per_group, uk.panel)),
        tasks(p.groups * batches * panels),
        threads(machine.ThreadsFor(16.0 * tiles.size() * Weights(p))) {}
};

class GatherWorker : public Worker {
 public:
  GatherWorker(const GatherPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        tiles_(p_, uk_, workspace),
        target_(p_, uk_),
        patches_(workspace.Next().Get(kBatchTiles * kPlanes * SourceChannels(p_))),
        sums_(workspace.Next().Get(kBatchTiles * 16 * uk_.panel + uk_.lanes)),
        gathered_(GatheredLayer()),
        product_(gathered_, uk_, workspace) {
    product_.SetPhase(phase_);
  }

  void Run(Index task) override {
    const Index number = task / plan_.panels, group = number / plan_.batches;
    const Range all = {0, Index(plan_.tiles.size())};
    const Range batch = all.Share(number % plan_.batches, plan_.batches);
    if (number != std::exchange(gathered_number_, number)) Gather(batch, group);

    const Range columns = Range{0, p_.target_per_group}.Part(task % plan_.panels, uk_.panel);
    const Slice slice = {plan_.weight_index, group, columns};
    product_.Run(slice, {}, sums_, uk_.panel);
    for (Index n = 0; n < batch.size(); ++n) {
      Scatter(sums_ + n * 16 * uk_.panel, plan_.tiles[batch.first + n], slice);
    }
  }

 private:
  // It applies the steps that Target leaves to a microkernel.
  Problem GatheredLayer() const {
    Problem layer = p_;
    layer.source_type = Type::kF32, layer.has_saved = layer.gathers_x = false, layer.part_unit = 0;
    layer.channels_first = false, layer.batch = kBatchTiles;
    layer.axes[1] = layer.axes[2] = {6, 4, 3, 1, 1, 1, 0};
    layer.source = {patches_};
    layer.target = {nullptr, Type::kF32, TargetView(p_).is_planar() ? target_.clamp() : Clamp()};
    return layer;
  }

  void Gather(Range batch, Index group) {
    const Index inputs = p_.source_per_group, unit = SourceUnit(p_);
    float* to = patches_ + group * inputs;
    const auto copy = [&](Index, const float* const* pixels) {
      for (Index i = 0; i < kPlanes; ++i, to += SourceChannels(p_)) {
        for (Index u = 0; u * unit < inputs; ++u)
          std::copy_n(pixels[u * kPlanes + i], unit, to + u * unit);
      }
    };
    for (Index n = batch.first; n < batch.end; ++n) {
      const Index tile = plan_.tiles[n];
      tiles_.ForEach({tile, tile + 1}, plan_.weight_index * p_.batch, group, {0, inputs}, copy);
    }
    product_.SetBlock({0, 16 * batch.size()}, 0, group);
  }

  void Scatter(float* sums, Index tile, const Slice& slice) {
    const Index height = p_.axes[1].target, width = p_.axes[2].target, first = slice.channel(p_);
    TileGrid(p_).ForEachRun({tile, tile + 1}, [&](const Grid::Run& r) {
      const Index image = plan_.weight_index * p_.batch + r.image, left = 4 * r.x.first;
      for (Index y = 4 * r.y; y < min(4 * r.y + 4, height); ++y, sums += 4 * uk_.panel) {
        target_.Write(sums, uk_.panel, (image * height + y) * width + left,
                      min<Index>(width - left, 4), 1, {first, first + slice.columns.size()});
      }
    });
  }

  const GatherPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  Tiles tiles_;
  Target target_;
  float *const patches_, *const sums_;
  const Problem gathered_;
  const Phase phase_{gathered_, 0};
  Product product_;
  Index gathered_number_ = -1;
};

}  // namespace

void SettleDoubts(const Problem& p, const Machine& machine, const Pool& pool,
                  const Doubts& doubts) {
  const auto run = [&](const Problem& own) { PlanIgemm(own, machine)->Run(own, pool); };
  if (doubts.HasImages({0, p.weight_batch * p.batch})) return run(p);
  for (Index index = 0; index < p.weight_batch; ++index) {
    const Index end = (index + 1) * p.batch;
    for (Range images = {index * p.batch, 0}; images.first < end; images.first = images.end + 1) {
      images.end = images.first;
      while (images.end < end && doubts.HasImage(images.end)) ++images.end;
      if (images.size()) run(OfImages(p, images));
    }
    const GatherPlan plan(p, machine, index, doubts.SingleTiles(index));
    RunTasks<GatherWorker>(pool, plan);
  }
}

}  // namespace jk
