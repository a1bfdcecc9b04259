// What an operator expects to do in one run, which Python weighs to rank the kernels.
//
// The counts follow the loops only as far as ranking needs. Idle lanes count, and so does any
// padding that is multiplied.
#pragma once

namespace jk {

// As in jkernels/_backends/cpu/cost.py.
struct Cost {
  double products = 0;    // multiply-adds of whole vectors
  double loads = 0;       // of a vector or a broadcast, which few products share
  double moves = 0;       // of a vector, to or from scratch or an array
  double transposes = 0;  // vectors that go through a square
  double scalars = 0;     // elements that are gathered or scattered one by one
  double steps = 0;       // the starts of inner loops
  double bytes = 0;       // of the arrays
  double loops = 0;       // over tasks

  Cost operator+(const Cost& c) const {
    return {products + c.products, loads + c.loads, moves + c.moves, transposes + c.transposes,
            scalars + c.scalars,   steps + c.steps, bytes + c.bytes, loops + c.loops};
  }
};

}  // namespace jk
