// What Winograd's guard leaves to the direct product: single tiles, whole images, or every image of
// some weights. Each verdict depends only on the shape and the data, and not on the threads.
#pragma once

#include <atomic>
#include <vector>

#include "igemm/tiles.h"

namespace jk {

// Images and tiles are counted through the weight batch.
class Doubts {
 public:
  explicit Doubts(const Convolution& p)
      : batch_(p.batch),
        tiles_per_image_(Volume(TileGrid(p).sizes)),
        weights_(p.weight_batch),
        counts_(p.weight_batch * p.batch),
        tiles_(counts_.size() * tiles_per_image_) {}

  void AddWeights(Index weight_index) { weights_[weight_index] = true; }
  void AddImageOf(Index tile) { counts_[tile / tiles_per_image_] += tiles_per_image_; }
  void AddTile(Index tile) {
    if (!tiles_[tile].exchange(true)) ++counts_[tile / tiles_per_image_];
  }

  bool HasWeights(Index weight_index) const { return weights_[weight_index]; }
  // With most of its tiles in doubt, an image is done sooner whole.
  bool HasImage(Index image) const {
    return HasWeights(image / batch_) || 3 * counts_[image] > 2 * tiles_per_image_;
  }
  bool HasImages(Range images) const {
    while (images.size() && HasImage(images.first)) ++images.first;
    return !images.size();
  }

  // Those outside the images that are done whole, counted within their weight index.
  std::vector<Index> SingleTiles(Index weight_index) const {
    std::vector<Index> found;
    const Index first = weight_index * batch_;
    for (Index image = first; image < first + batch_; ++image) {
      if (counts_[image] == 0 || HasImage(image)) continue;
      for (Index tile = image * tiles_per_image_; tile < (image + 1) * tiles_per_image_; ++tile) {
        if (tiles_[tile]) found.push_back(tile - first * tiles_per_image_);
      }
    }
    return found;
  }

 private:
  const Index batch_, tiles_per_image_;
  std::vector<std::atomic<bool>> weights_;
  std::vector<std::atomic<Index>> counts_;  // of each image's tiles that are in doubt
  std::vector<std::atomic<bool>> tiles_;
};

// Finds all of those targets by the direct product.
void SettleDoubts(const Problem&, const Machine&, const Pool&, const Doubts&);

}  // namespace jk
