// The interface of the microkernels, which are compiled once for each ISA. Plain data, as
// arrays.h.
//
// Everything else is compiled once: it cuts a problem into blocks and describes them to these. The
// descriptions go by reference: copying one that was just written waits for every earlier store.
#pragma once

#include "runtime/arrays.h"
#include "runtime/platform.h"

namespace jk {

constexpr int kMaxLanes = 16;
constexpr int kSegmentTaps = 7;
constexpr Index kTileRows = 6;  // of the packed GEMM

// Rows of `count` elements. In an array they start at `at` and lie `step` apart.
struct Rows {
  Index at, rows, count, step;
};

struct Loop {
  Index count, from, to;
};

// At each step of three nested loops, lane i of the vector at `to` becomes from[lanes[i]]. It may
// read two vectors from there. The lanes ascend.
struct Pick {
  const float* from;
  float* to;
  const std::int32_t* lanes;
  Loop loops[3];
};

// Memory that the next block needs. Each tile fetches `share` cache lines of it.
struct Stream {
  std::uintptr_t at, end;
  Index share;
};

struct Prefetch {
  Stream streams[4];
  int count;
};

// A dwconv tile is a line of targets, each a vector. Along the tile's own axis, the taps fall
// into segments, in which tap j of target i reads source i + j.
struct TapSegment {
  Index source, tap;
  std::uint32_t sources;  // bit j is set when source j is needed and exists
  int taps;
};

// One choice of tap along every other axis, and of an input channel in the group.
struct Line {
  Index source, tap;
  std::int32_t channel = 0;
};

struct TargetRow {
  Index target;
  const Line *first, *end;
};

// One tile, repeated over some rows and over the vectors of `width` floats. Offsets add up, and
// may pass through the padding. Those of taps and sums count vectors.
struct DwconvArgs {
  const float* source;
  Index source_step, tap_step;
  const TapSegment *segments, *segments_end;
  const TargetRow *rows, *rows_end;
  Index targets, target_at, target_step;
  Index width;
  bool overlaps;  // whether a ragged last vector moves back over its neighbour
  std::int32_t
      group;  // if over 1, each lane reads the line's channel in its group of so many lanes
  const float* taps;
  float* sums;
  ChannelSteps steps;
  Index channel_step;  // 1, or 0 if the steps have the same vector for every position
  Index slots;         // from one vector's taps or sums to the next one's
  const Output* target;
  const Input* forward_input;
  Prefetch* prefetch;
};

// Weights that a later call needs, and that this one fetches as it goes: runs of rows that are each
// one panel wide. The steps count bytes.
struct Lookahead {
  std::uintptr_t first;
  Index runs = 0, run_step, rows, step, done = 0;
};

// c = clamp(steps(a b) + residual), where the columns are whole vectors. If it
// `accumulates`, c is added to a b. A row of a is in segments, and the table `a` points to
// each. b is in panels, [panel][segment][depth][Microkernels::panel].
struct IgemmArgs {
  const float* const* a = nullptr;  // [segment][row]
  Index a_segment = 0, segments = 1, offset = 0, depth = 0;
  const float* b = nullptr;
  Index b_panel = 0;
  float* c = nullptr;
  Index c_row = 0, rows = 0, columns = 0;
  bool accumulates = false;
  ChannelSteps steps;
  const float* residual = nullptr;  // laid out as c
  Clamp clamp;
  Lookahead* lookahead = nullptr;
  const float* padding = nullptr;  // A tile skips a segment in which all of its rows are this.
  // Sums of integers have these integers taken from their columns. They take no step, and stay
  // integers, unless it `converts` them.
  const float* offsets = nullptr;
  bool converts = false;
  // A dot product may store its results in the type of its inputs, and not in c. It then takes the
  // residual, the clamp and the rounding from this array, which has no activation.
  const Output* narrow = nullptr;
  Index narrow_at = 0, narrow_row = 0;
  bool rounds = false;  // c to bfloat16, after the clamp
};

// Rows of memory that a later call needs. Each tile fetches `share` of them. The sizes count bytes.
struct RowsAhead {
  std::uintptr_t first;
  Index rows, width, step, share;
};

// c = a^T b, or c += a^T b, where the columns are whole vectors of one panel. Row k of a is at
// a[k] + offset. The rows of b and of c lie `columns` apart.
struct WgradArgs {
  const float* const* a;
  Index offset, depth;
  const float* b;
  float* c;
  Index rows, columns;
  bool accumulates;
  RowsAhead* ahead = nullptr;
};

// Rows of floats, each at rows[k] + offset, of which every two become one row of lanes.
struct PairArgs {
  const float* const* rows;
  Index count, offset, width;
  float* to;
  Index pitch;
  bool rounds;  // or else they are bfloat16 numbers already
};

// From nine taps to 36 planes, each of them `rows` rows of one panel.
struct WinogradWeightArgs {
  const float* w;
  Index tap_step, row_step, rows, columns;
  float* to;
  Index plane_step;
};

constexpr Index kMaxTapRows = 16, kMaxTapTiles = 48;

// Where some inputs are not zero in a block of tiles. It is filled in when it is first needed.
struct Nonzeros {
  bool are_marked;
  std::uint32_t marks[3][kMaxTapTiles][kMaxTapRows];
};

// The transpose of WinogradWeightArgs: from 36 planes of sums to nine taps of dw.
// Taps that are too small beside those sums are summed directly, from each tile's pixels.
struct WinogradTapArgs {
  const float* sums;
  Index plane_step, pitch, rows, columns;
  float* dw;
  Index tap_step, row_step;
  bool accumulates;
  const float *const *x, *const *dy;  // [tile][pixel]
  Index tiles, first_input, first_output;
  const float *x_typical, *dy_typical;  // of each row and each column, as find_typical gives them
  Nonzeros* nonzeros;
};

constexpr int kNotFinite = -1;

// From one tile's 36 sums to at most 4x4 pixels, with the steps of IgemmArgs.
struct WinogradOutputArgs {
  const float* sums;
  Index plane_step, columns;
  float* to;
  Index row_step, pixel_step, height, width;
  ChannelSteps steps;
  const float* residual;
  Clamp clamp;
  bool converts;  // integers to floats
};

struct WinogradKernels {
  // Of some channels of a tile's 6x6 pixels.
  void (*input)(const float* const* pixels, Index first, Index count, float* to, Index plane_step);
  // The results are for the guard, and are 0 for integers: how many taps are zero; and in how many
  // channels one output is tiny beside another, or kNotFinite.
  Index (*weights)(const WinogradWeightArgs&);
  int (*output)(const WinogradOutputArgs&);
};

// What a processor makes of an instruction. It may be no faster there than what it would replace.
enum class Support { kAbsent, kPresent, kPreferred };

// The packed GEMM for bfloat16 or 8-bit integers, on one instruction. Its depth counts lanes.
struct DotKernel {
  const char* name;
  Index kr;     // the numbers in a lane
  Type inputs;  // that its lanes hold as they are stored, if any
  bool takes_unsigned_weights;
  Support (*support)();
  Index speed;  // the lanes that it multiplies, in the time of one of float32's
  // The rest of a row's last lane holds any integers, or a float's zero. Up to a vector past it is
  // written. For bfloat16, x may have any float type, and is rounded.
  void (*pack_inputs)(const Input& x, const Rows& rows, float* to, Index pitch);
  // As Microkernels::pack. The rest of the last lane is zero.
  void (*pack_weights)(const Input& w, const Rows& rows, float* panels, Index panel_step);
  void (*igemm)(const IgemmArgs&);
  const WinogradKernels* winograd;  // if its lanes hold the transforms of int8 weights exactly
  // For bfloat16's dw, whose lanes hold two pixels.
  void (*pair_rows)(const PairArgs&);
  void (*wgrad)(const WgradArgs&);
};

// to = clamp(steps(rows of an array)). It writes exactly the elements that it reads.
struct GatherArgs {
  const void* data;
  Type type;
  Rows rows;
  const Index* offsets;  // if given, what each row adds to rows.at
  Index channel_step;
  ChannelSteps steps;
  Clamp clamp;
  float* to;
  Index pitch;
};

struct Tap {
  Index at;
  float weight;
};

// Adjacent elements of a row of y, each of which reads what the one before does, moved on by one.
struct Span {
  Index at, count, first_tap, end_tap;
};

// Each span of a row of y is the weighted sum of its taps in each of these rows of x.
struct ResampleArgs {
  const void* x;
  void* y;
  Type type;
  Index at;  // of the row, in y
  const Tap *rows, *rows_end, *taps;
  const Span *spans, *spans_end;
};

// For each of the rows, the maximum or the sum of the source at these offsets from it.
struct PoolArgs {
  const Input* source;
  Rows rows;
  const Index *taps, *taps_end;
  bool is_max;
  float* to;
  Index pitch;
};

// Adds each row of dy to its window in `dx`, or to the window's maximum. `dx` stands for the part
// of x from `origin` on. A negative tap lies in the padding.
struct PoolGradientArgs {
  const Input *dy, *x;  // with no x, it is a sum's
  Index dy_at;
  Rows rows;  // of the windows, in x
  const Index *taps, *taps_end;
  float* dx;
  Index origin;
};

// Whether a normalisation's statistics and its parameters vary by the row or by the column.
enum class NormLayout {
  kRows,     // statistics by row, parameters by column: a layer normalisation
  kColumns,  // both by column: channels-last
  kPlanes    // both by row: channels-first
};

// On dense matrices, whose rows need not be whole vectors. With u = (x - mean) * factor,
// z = u * scale + shift + residual, and dz is dy times the derivative of clamp(activation(z)).
struct NormArgs {
  NormLayout layout;
  Index rows, count;
  Type type;  // of the matrices, which start at `at`
  Index at;
  const void *x, *residual, *dy;
  const float *means, *factors, *scale, *shift;
  Activation activation;
  Clamp clamp;
  float *sums, *products;   // of dz and dz * u: added to by column, or in kPlanes set by row
  float *offsets, *slopes;  // the means of dz * scale and dz * scale * u, for each statistic
  void *to, *dz;            // y or dx; and where either backward pass stores dz, if anywhere
};

// A fir tile is kFirTile vectors, `step` apart. In a segment, tap j of vector i reads vector i + j.
constexpr Index kFirTile = 8;
constexpr int kFirTaps = 6;

// So many segments of so many taps each, and where their offsets and their weights start.
struct FirSegments {
  int taps;
  Index count, offsets, weights;
};

// Some target planes, from some source planes. Weights and sums are [target, source, tap].
template <class T>
struct FirArgs {
  const T* source;
  T* target;  // or x, for dw
  Index sources, targets, plane, step;
  const Index *tiles, *tiles_end, *offsets;
  const FirSegments *segments, *segments_end;
  const T* weights;
  double* sums;
  Index source_taps, target_taps;  // from one's weights or sums to the next one's
  bool accumulates;                // whether the sums start from the target
  ChannelSteps steps;
};

template <class T>
struct FirKernels {
  void (*convolve)(const FirArgs<T>&);   // target = steps(source * weights)
  void (*correlate)(const FirArgs<T>&);  // sums += source * x
  // Between so many cells of so many elements, and one plane for each element. The cells are whole
  // vectors, and a vector past their end may be touched.
  void (*deinterleave)(const T* from, Index ways, Index cells, T* planes, Index pitch);
  void (*interleave)(const T* planes, Index pitch, Index ways, Index cells, T* to);
  double (*widen)(const T* from, Index count, double* to);  // returns the sum of the squares
  // Rounds, and lists the results that are in doubt: floats that could round otherwise
  // within the margin, or doubles that are inside it. Returns how many.
  Index (*settle)(const double* from, Index count, double margin, T* to, Index* doubtful);
};

// Complex numbers, whose imaginary parts lie `half` after the real ones. The size is a power of
// two. From roots[n] on are the real parts of the first half of the nth roots, and then the
// imaginary.
struct FftArgs {
  const double* from;
  double* to;
  Index size, half;
  const double* roots;
};

// A spectrum is in bit-reversed order.
struct FftKernels {
  void (*forward)(const FftArgs&);
  void (*inverse)(const FftArgs&);  // in place, and not divided by the size
  void (*multiply)(const FftArgs&, const double* conjugated, bool accumulates);
  double (*dot)(const double* a, const double* b, Index count);
};

// One step of attention, from the products of the queries and the keys to the values' weights.
struct ScoreStep {
  enum Kind { kScale, kDivisor, kBias, kMask, kSoftmax, kCast } kind;
  float number;  // the scale, the divisor, or what stands where the mask is false
  // Whether the operand has these axes. It is [weight batch, batch, heads, queries, keys].
  bool has_batch, has_heads, has_queries;
};

// Scratch, whose rows lie `pitch` apart, is read and written in whole vectors. Arrays never are.
struct Microkernels {
  const char* name;
  Index lanes, tile, panel;
  const char* const* activations;  // their names, and then null

  // Fills the rest of a row's last vector with zeros.
  void (*read)(const Input& from, const Rows& rows, float* to, Index pitch);
  // As `read`, times a factor for each column.
  void (*read_scaled)(const Input& from, const Rows& rows, const float* factors, float* to,
                      Index pitch);
  void (*write)(const float* from, Index pitch, const Output& to, const Rows& rows);
  void (*add)(const float* from, Index pitch, float* to, const Rows& rows);
  // As `read`, but the odd elements go to rows of their own, `apart` floats on.
  void (*unzip)(const Input& from, const Rows& rows, float* to, Index pitch, Index apart);
  // The reverse, to an array.
  void (*zip)(const float* from, Index pitch, Index apart, float* to, const Rows& rows);
  // These add one sum for each column, to scratch; or one for each row.
  void (*sum_columns)(const Input& from, const Rows& rows, float* to);
  void (*sum_rows)(const Input& from, const Rows& rows, float* to);

  // Writes exactly the elements that it reads.
  void (*transpose)(const float* from, const Rows& rows, float* to, Index pitch);
  void (*pick)(const Pick&);
  void (*splat)(const float* from, Index count, float* to);

  void (*dwconv)(const DwconvArgs&);        // target = steps(source * taps)
  void (*dwconv_wgrad)(const DwconvArgs&);  // sums += source * forward input

  void (*igemm)(const IgemmArgs&);
  void (*wgrad)(const WgradArgs&);
  void (*pack)(const Input& from, const Rows& rows, float* panels, Index panel_step);
  WinogradKernels winograd;
  // The transpose of winograd.output, for 4x4 pixels of dy. It adds them to `sums`, if any.
  void (*winograd_dy)(const float* const* pixels, Index first, Index count, float* to,
                      Index plane_step, float* sums);
  // Returns how many steps its direct sums took, or kNotFinite.
  Index (*winograd_taps)(const WinogradTapArgs&);
  // A tile's 6x6 pixels are nine cells of 2x2. Returns a bit for each cell that is small beside the
  // rest, every bit if a few values make up most of the tile, or kNotFinite.
  // The channels lie in so many units of `count`, each with 36 pixels of its own.
  int (*quiet_cells)(const float* const* pixels, Index count, Index units);
  // Each column's mean magnitude, or 0 if a few values make up most of it. The rows come in fours.
  void (*find_typical)(const float* const* rows, Index count, Index first, Index columns,
                       float* to);
  // Whether a column of these rows has only whole numbers, or a vector of them only fixed-point
  // numbers of a few bits. A direct sum of such products may be exact.
  bool (*are_coarse)(const float* const* rows, Index count, Index first, Index columns);

  FirKernels<float> fir_floats;
  FirKernels<double> fir_doubles;
  FftKernels fft;
  void (*copy_doubles)(const double* from, Index step, Index rows, Index count, double* to,
                       Index pitch);

  void (*gather)(const GatherArgs&);
  void (*resample)(const ResampleArgs&);
  void (*pool)(const PoolArgs&);
  void (*pool_gradient)(const PoolGradientArgs&);
  // Moments are a mean, and the sum of the squared distances from it. If they are not
  // centred, the mean is taken to be 0.
  void (*row_moments)(const Input& from, const Rows& rows, bool is_centred, float* means,
                      float* squares);
  void (*column_moments)(const Input& from, const Rows& rows, bool is_centred, float* means,
                         float* squares);
  // Some columns of [part][means, squares][step], to the same of [means, squares][step]. Each
  // part but the last is of `size` numbers, of `all`.
  void (*merge_moments)(const float* from, const Rows& parts, Index size, Index all, float* to);
  void (*normalise)(const NormArgs&);
  void (*norm_sums)(const NormArgs&);  // In kRows, it also sets the offsets and the slopes.
  void (*norm_dx)(const NormArgs&);    // dx = (dz * scale - offset - u * slope) * factor

  void (*score_step)(const ScoreStep&, const void* operand, float* row, Index count);
  // Turns the gradient of a row of softmax's weights into that of its scores.
  void (*softmax_gradient)(const float* weights, float* row, Index count);
};

}  // namespace jk
