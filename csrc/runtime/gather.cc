#include "runtime/gather.h"

#include "runtime/view.h"

namespace jk {
namespace {

// In the part's array, but for the offset along the row.
Index Place(const Gather& x, const Part& part, Index pixel, Index channel) {
  const Index first = part.first + (channel - part.channels.first) * part.channel_step;
  if (part.pixel_step) return first + pixel * part.pixel_step;
  const auto [depth, height, width] = x.sizes;
  const Index row = pixel / width, plane = row / height;
  return first + plane / depth * part.image_floats + part.offsets[0][plane % depth] +
         part.offsets[1][row % height];
}

}  // namespace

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

PixelRow Gathered::RowAt(Index pixel, Index channel) const {
  std::size_t index = 0;
  while (channel >= plan->parts[index].channels.end) ++index;
  const Part& part = plan->parts[index];
  return {static_cast<const float*>(arrays[index]) + Place(*plan, part, pixel, channel),
          part.pixel_step, part.pixel_step ? nullptr : part.offsets[2].data()};
}

void Gathered::ReadPart(const Microkernels& uk, std::size_t index, Range pixels, Range channels,
                        GatherArgs args) const {
  const Part& part = plan->parts[index];
  const Index width = plan->sizes[2];
  args.channel_step = part.channel_step;
  for (Index pixel = pixels.first, count; pixel < pixels.end; pixel += count) {
    count = part.pixel_step ? pixels.size() : min(pixels.end - pixel, width - pixel % width);
    args.rows = {Place(*plan, part, pixel, channels.first), count, channels.size(),
                 part.pixel_step};
    args.offsets = part.pixel_step ? nullptr : part.offsets[2].data() + pixel % width;
    uk.gather(args);
    args.to += count * args.pitch;
  }
}

}  // namespace jk
