// Calls that were saved with version 1 of the attributes. Nothing else knows of them.
#pragma once

#include "ffi/operands.h"
#include "xla/ffi/api/ffi.h"

namespace jk {

// Returns the layers as Call takes them. `buffers` are those of one part.
std::string FromVersion1(const xla::ffi::Dictionary& attributes,
                         const std::vector<Buffer>& buffers);

// A block has this attribute in its first layer.
bool HasPartsInVersion1(const xla::ffi::Dictionary& attributes);

}  // namespace jk
