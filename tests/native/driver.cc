// Runs the kernels without XLA, on buffers of exactly the right size, for sanitizers and emulators.
//
//   driver                  lists the builds
//   driver BUILD THREADS    reads cases from stdin, and writes y, dx, dw and dbias for each
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "builds.h"
#include "depthwise.h"

namespace jk::builds {
extern const Build wide;
}

namespace {

using namespace jk;
using Floats = std::vector<float>;

Floats Read(Index count) {
  Floats values(count);
  if (std::fread(values.data(), sizeof(float), count, stdin) != values.size()) std::exit(2);
  return values;
}

struct Header {
  Index sets, batch, channels, rows[5], columns[5], curve;
  float low, high;
};

Axis ToAxis(const Index* a) { return {a[0], a[1], a[2], a[3], 1, a[4]}; }

void RunCase(const Header& h, const Build& build, const Pool& pool) {
  const Axis down = ToAxis(h.rows), across = ToAxis(h.columns);
  const Index filters = h.sets * h.channels;
  const Floats x = Read(filters * h.batch * down.source * across.source);
  const Floats w = Read(filters * down.taps * across.taps), bias = Read(filters);
  const Floats dy = Read(filters * h.batch * down.target * across.target);
  Floats y(dy.size(), NAN), slope(y), dx(x.size(), NAN), dw(w.size(), NAN), dbias(filters, NAN);

  Problem p = {h.sets, h.batch, h.channels, down, across, false, x.data(), w.data(), y.data()};
  p.bias = bias.data();
  p.epilogue = {static_cast<Curve>(h.curve), h.low, h.high};
  p.slope = h.curve ? slope.data() : nullptr;
  if (!RunDepthwise(p, build, pool)) std::exit(3);

  Problem q = {h.sets, h.batch,   h.channels, Transposed(down), Transposed(across),
               true,   dy.data(), w.data(),   dx.data()};
  q.epilogue = p.epilogue;
  q.gate_is_output = !h.curve;
  if (h.curve || !std::isnan(h.low) || !std::isnan(h.high)) q.gate = h.curve ? p.slope : p.target;
  q.partner = x.data(), q.dw = dw.data(), q.dbias = dbias.data();
  if (!RunDepthwise(q, build, pool)) std::exit(3);

  for (const Floats* result : {&y, &dx, &dw, &dbias}) {
    std::fwrite(result->data(), sizeof(float), result->size(), stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    for (const Build* build : RunnableBuilds()) std::puts(build->name);
    std::puts(builds::wide.name);
    return 0;
  }
  const std::string name = argv[1];
  for (Header h; std::fread(&h, sizeof h, 1, stdin) == 1;) {
    const Build* build = FindBuild(name == "wide" ? "portable" : name, h.channels);
    if (name == "wide" && h.channels >= builds::wide.lanes) build = &builds::wide;
    std::vector<std::thread> helpers;
    RunCase(h, *build, {std::atoi(argv[2]), [&](auto work) { helpers.emplace_back(work); }});
    for (std::thread& helper : helpers) helper.join();
  }
}
