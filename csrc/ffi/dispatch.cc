#include "ffi/dispatch.h"

#include "runtime/kernels.h"

namespace jk {
namespace {

// Gives the layers buffers with no data for what passes between them, so that each can be checked.
bool Connect(Call& earlier, Call& later) {
  const Description &from = earlier.description, &to = later.description;
  if (earlier.target.count || earlier.residual.count || earlier.sums.count || later.source.count) {
    return false;
  }
  const Index sizes[][2] = {{from.batch, to.batch},
                            {from.depth.out_size, to.depth.size},
                            {from.height.out_size, to.height.size},
                            {from.width.out_size, to.width.size}};
  // Check refuses sizes that are absurd, and then sees that both layers give this count.
  std::uint64_t count = std::uint64_t(from.groups) * from.out_per_group;
  for (const auto& [given, taken] : sizes) count *= given == taken ? given : 0;
  earlier.target = later.source = {nullptr, Index(count)};
  return count;
}

bool IsPointwise(const Problem& p) {
  return std::all_of(p.axes, p.axes + 3, [](const Axis& a) {
    return a.taps == 1 && a.stride == 1 && a.pad == 0 && a.source == a.target;
  });
}

bool ReadBlock(const std::vector<Call>& calls, const std::vector<Problem>& problems, Block& b) {
  for (const Problem& p : problems) {
    const Call& call = calls[&p - problems.data()];
    const Axis& depth = p.axes[0];
    if (b.project || p.backward || p.channels_first || p.weight_batch > 1 || p.segment_positions ||
        p.target.derivative || call.gate.count) {
      return false;
    }
    if (p.kernel == Kernel::kDwconvNhwc) {
      const bool is_plane = depth.source * depth.target * depth.taps == 1 && depth.pad == 0;
      if (b.depthwise || !is_plane || p.source_per_group * p.target_per_group > 1) return false;
      b.depthwise = &p;
    } else if (p.kernel == Kernel::kIgemm && p.groups == 1) {
      (&p == &problems.back() ? b.project : b.expand) = &p;
      if (b.expand && b.expand != problems.data()) return false;
    } else {
      return false;
    }
  }
  b.sums = calls.back().sums.count ? static_cast<float*>(calls.back().sums.data) : nullptr;
  if (calls.size() < 2) return false;
  if (!b.project) return b.expand && b.depthwise;
  return IsPointwise(*b.project) && !b.sums && (b.depthwise || IsPointwise(*b.expand));
}

}  // namespace

const char* CheckAndRun(std::vector<Call>& calls, const FindIsa& find_isa, const Pool& pool) {
  std::vector<Problem> problems(calls.size());
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (i + 1 < calls.size() && !Connect(calls[i], calls[i + 1]))
      return "the layers do not connect";
    if (const char* fault = Check(calls[i], problems[i])) return fault;
  }
  Block block;
  const bool is_block = calls.size() > 1 || calls[0].sums.count;
  if (is_block && !ReadBlock(calls, problems, block)) return "the layers do not make a block";

  const Microkernels* const isa = find_isa(block.project ? *block.project : problems[0]);
  if (!isa) return "this processor lacks that instruction set";
  std::vector<Parameters> parameters;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (problems[i].is_prepared && calls[i].description.panel != isa->panel) {
      return "the weights were prepared for another instruction set; compile the program on this "
             "processor, or with its weights as arguments";
    }
    parameters.emplace_back(calls[i], problems[i], *isa);
  }
  is_block ? RunBlock(block, *isa, pool) : Run(problems[0], *isa, pool);
  return nullptr;
}

}  // namespace jk
