// One instruction set's microkernels. This is the only file that is compiled more than once.
#include "ukernels/dwconv.h"
#include "ukernels/dwconv_flat.h"
#include "ukernels/gemm.h"
#include "ukernels/shuffle.h"
#include "ukernels/transfer.h"

#define JK_QUOTE_TOKEN(name) #name
#define JK_QUOTE(name) JK_QUOTE_TOKEN(name)

namespace jk::JK_ISA {

extern const Microkernels kMicrokernels = {JK_QUOTE(JK_ISA),
                                           kLanes,
                                           JK_TILE,
                                           Activations::kNames,
                                           Read,
                                           Write,
                                           Add,
                                           Unzip,
                                           Zip,
                                           SumColumns,
                                           SumRows,
                                           Transpose,
                                           PickLanes,
                                           SplatEach,
                                           Dwconv,
                                           DwconvWgrad,
                                           DwconvFlat,
                                           DwconvFlatWgrad,
                                           Gemm};

}  // namespace jk::JK_ISA
