// Runs the kernels without XLA, on buffers of exactly the right size, for sanitizers and emulators.
//
//   driver              lists the ISAs, each with the width of its panels and its dot products
//   driver ISA THREADS  reads calls from stdin, and writes their results
//
// A call is one line that describes its layers. Then come lines of `name bytes type` for its
// operands and then its results, each list ended by `end 0 0`. An operand's bytes follow its line.
// The bytes of `saved` are left out: they are the last result of the call before.
#include <cstdlib>
#include <iostream>
#include <thread>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "ffi/call.h"
#include "runtime/view.h"

namespace jk::wide {
extern const Microkernels kMicrokernels;
}

namespace {

using namespace jk;
using Array = std::vector<char>;

void ReadAndRun(const Call& call, Index threads, Array& last_result) {
  std::deque<Array> arrays;
  std::vector<Buffer> buffers;
  std::string name;
  for (const bool is_result : {false, true}) {
    for (Index size, type; std::cin >> name >> size >> type && std::cin.get() && name != "end";) {
      // All ones is a NaN in every type, so an element that is never written shows.
      Array& bytes = arrays.emplace_back(name == "saved" ? last_result : Array(size, '\xff'));
      if (!is_result && name != "saved") std::cin.read(bytes.data(), size);
      buffers.push_back({bytes.data(), size / Bytes(Type(type)), Type(type), is_result});
    }
  }
  std::vector<std::thread> helpers;
  call.Run(buffers, {threads, [&](auto work) { helpers.emplace_back(work); }});
  for (std::thread& helper : helpers) helper.join();
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (buffers[i].is_result) std::cout.write(arrays[i].data(), arrays[i].size());
  }
  last_result = arrays.back();
}

}  // namespace

int main(int argc, char** argv) {
#ifdef _WIN32
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  std::ios::sync_with_stdio(false);
  Isas isas = AvailableIsas();
#ifndef JK_SKIPS_wide
  isas.push_back(&wide::kMicrokernels);
#endif
  if (argc < 3) {
    for (const Microkernels* isa : isas) {
      std::cout << isa->name << ' ' << isa->panel;
      for (const DotKernel* dot : AvailableDots(*isa)) std::cout << ' ' << dot->name;
      std::cout << '\n';
    }
    return 0;
  }
  while (isas.front()->name != std::string(argv[1])) isas.erase(isas.begin());
  const Index threads = std::atoi(argv[2]);
  Array last_result;
  for (std::string layers; getline(std::cin, layers);) {
    ReadAndRun(Call(layers, isas, threads), threads, last_result);
  }
}
