#include "runtime/gather.h"

#include "runtime/view.h"

namespace jk {

void Gathered::Read(const Microkernels& uk, Range pixels, Range channels, float* to,
                    Index pitch) const {
  // With steps, 16-bit numbers are rounded again.
  const bool has_steps = steps.bias || steps.pairs || activation.index || HasBound(clamp);
  const bool has_second_pass = activation.index || (has_steps && type != Type::kF32);
  const Index count = channels.size(),
              weight_index = pixels.first / (plan->batch * Volume(plan->sizes));
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Range own = channels.Within(plan->parts[index].channels);
    if (own.size() == 0) continue;
    GatherArgs args = {arrays[index], type};
    args.steps = FromChannel(steps, weight_index * plan->channels() + own.first);
    args.clamp = has_second_pass ? Clamp() : clamp;
    args.to = to + (own.first - channels.first), args.pitch = pitch;
    ReadPart(uk, index, pixels, own, args);
  }
  const Index spare = min(RoundUp(count, uk.lanes), pitch) - count;
  for (Index row = 0; spare && row < pixels.size(); ++row) Zero(to + row * pitch + count, spare);
  if (!has_second_pass) return;

  const Output in_place = {
      to, Type::kF32, clamp, {activation.index, activation.alpha, Type::kF32, type}};
  uk.write(to, pitch, in_place, {0, pixels.size(), count, pitch});
}

void Gathered::ReadPart(const Microkernels& uk, std::size_t index, Range pixels, Range channels,
                        GatherArgs args) const {
  const Part& part = plan->parts[index];
  const auto [depth, height, width] = plan->sizes;
  const Index first = part.first + (channels.first - part.channels.first) * part.channel_step;
  args.channel_step = part.channel_step;
  if (part.offsets[2].empty()) {
    const Index step = part.image_floats / Volume(plan->sizes);
    args.rows = {first + pixels.first * step, pixels.size(), channels.size(), step};
    return uk.gather(args);
  }
  for (Index pixel = pixels.first, count; pixel < pixels.end; pixel += count) {
    const Index row = pixel / width, plane = row / height, x = pixel % width;
    const Index at = plane / depth * part.image_floats + part.offsets[0][plane % depth] +
                     part.offsets[1][row % height];
    count = min(pixels.end - pixel, width - x);
    args.rows = {first + at, count, channels.size(), 0}, args.offsets = part.offsets[2].data() + x;
    uk.gather(args);
    args.to += count * args.pitch;
  }
}

}  // namespace jk
