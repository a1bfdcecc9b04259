// Cuts any product into tasks: a part of its rows by a part of its columns, through the whole sum.
#pragma once

#include "runtime/operator.h"
#include "runtime/platform.h"

namespace jk {

// Of the second-level cache: weights that a thread keeps from task to task, and those that it
// streams through.
inline Index KeptFloats() { return CacheFloats() / 2; }
inline Index ChunkFloats() { return CacheFloats() / 4; }

// The fewest columns that keep the multiply-add units busy: a panel, or half of a wide one.
inline Index Granule(const Microkernels& uk) { return 2 * uk.lanes; }

// A range, cut into even parts of whole units.
struct Cut {
  Index size = 1, unit = 1, parts = 1;

  Range operator[](Index number) const {
    const Range own = Range{0, CeilDiv(size, unit)}.Share(number, parts);
    return {own.first * unit, min(own.end * unit, size)};
  }
  Index largest() const { return min(CeilDiv(CeilDiv(size, unit), parts) * unit, size); }
};

// The rows or the columns. Work is counted in multiply-adds.
struct Side {
  Index size, unit;
  Index least, most;  // of a part. If the least is under a unit, every part is that, or none is.
  double fetch;       // the work of bringing the operand of one row, or column, to a thread
  Index kept = 0;     // A thread fetches a part of up to this size only once.
};

// `columns` of packed weights, each of which takes so much work to fetch.
inline Side PanelSide(const Microkernels& uk, Index columns, Index most, double fetch, Index kept) {
  return {columns, uk.panel, Granule(uk), max(most, uk.panel), fetch, kept};
}

struct Schedule {
  Cut rows, columns;
  double work;  // of the thread that ends last
};

// The cut of so many `products` that ends soonest. `cell` is the work of one row by one column.
Schedule ScheduleProduct(const Side& rows, const Side& columns, double cell, Index products,
                         Index threads);

}  // namespace jk
