#include "ffi/source.h"

#include <numeric>

namespace jk {

SourceOperands::SourceOperands(Words& words, Index weight_batch, Index batch, const Sizes& sizes,
                               Index channels)
    : plan_{sizes, batch} {
  for (std::string name; words.Has(name = "part" + std::to_string(parts_.size()));) {
    plan_.parts.push_back(ReadPart(words, name, parts_.empty() ? 0 : plan_.channels()));
    const Index count = Count({weight_batch, batch, plan_.parts.back().image_floats});
    parts_.push_back(
        TakeSlot(words, name, count, parts_.empty() ? Type::kOther : first_part().type));
  }
  Require(plan_.channels() == channels, "the parts do not make up x");
  Words own = words.Prefixed("source_");
  steps_.TakeChannelSteps(own, channels, 1, weight_batch), steps_.TakeNonlinearity(own);
  own.RequireAllRead();
}

Part SourceOperands::ReadPart(Words& words, const std::string& name, Index first_channel) const {
  std::string_view text = words.Text(name + "_channels");
  const auto next = [&](Index least) { return NumberIn(TakeUntil(text, ','), least, kMaxSize); };
  const Index floats = next(1), first = next(0), count = next(1), step = next(1);
  Part part = {{first_channel, first_channel + count}, floats, first, step};
  Index last = first + Count({count - 1, step});
  if (!words.Has(name + "_width")) {
    part.pixel_step = floats / Volume(plan_.sizes);
    Require(floats % Volume(plan_.sizes) == 0 && last < part.pixel_step, kOutOfRange);
    return part;
  }
  for (int i = 0; i < 3; ++i) {
    const std::string key = name + "_" + kAxisNames[i];
    const bool is_given = words.Has(key) || plan_.sizes[i] > 1;
    part.offsets[i] = is_given ? words.List(key, plan_.sizes[i], floats) : std::vector<Index>{0};
    last += *std::max_element(part.offsets[i].begin(), part.offsets[i].end());
  }
  Require(last < floats, kOutOfRange);
  return part;
}

Index SourceOperands::unit() const {
  Index unit = 0;
  for (const Part& part : plan_.parts) {
    if (part.channel_step > 1) return 0;
    unit = std::gcd(unit, part.channels.size());
  }
  return steps_.has_steps() || first_part().type != Type::kF32 ? 0 : unit;
}

Gathered SourceOperands::Bind(const std::vector<Buffer>& buffers, const Microkernels& uk,
                              std::vector<Scratch>& copies) const {
  const Arrays own = steps_.Bind(buffers, uk, copies);
  Gathered found = {&plan_,    first_part().type,       {},
                    own.steps, own.epilogue.activation, own.epilogue.clamp};
  for (const Slot& part : parts_) found.arrays.push_back(Checked(buffers, part, false).data);
  return found;
}

}  // namespace jk
