// The attention kernel: y = steps(queries keys^T) values, where one of the steps is a softmax.
//
// It takes a block of one head's queries through all the keys, so it holds only that block's
// scores, and applies the user's steps to whole rows, in their order. The backward pass finds them
// again. The multiply-add units bound both. The scores' gradient stays in float32.
#include "attention/head.h"
#include "runtime/kernels.h"
#include "runtime/schedule.h"
#include "runtime/sums.h"

namespace jk {
namespace {

constexpr Index kLeastRows = 24, kMostRows = 96;  // of a block
constexpr Index kBackwardRows = 60, kWantedTasks = 48, kBlocksPerRun = 2;
constexpr double kWorkPerScore = 40;

// A task takes one head through a run of blocks. The backward pass's fix the order of its sums, so
// they depend on the shape alone.
struct AttentionPlan : Operator {
  const Attention p;
  const Index heads = p.weight_batch * p.batch * p.heads;  // in all
  const double row_work = p.keys * (p.width + p.value_width + kWorkPerScore);
  const Index threads = machine.ThreadsFor(row_work * p.queries * heads);
  const Index softmax =
      std::find_if(p.steps.begin(), p.steps.end(),
                   [](const ScoreStep& step) { return step.kind == ScoreStep::kSoftmax; }) -
      p.steps.begin();
  Cut blocks = {p.queries, kTileRows};
  Index runs, tasks;

  AttentionPlan(const Attention& p, const Machine& machine) : Operator(machine), p(p) {
    const Index steps = p.steps.size();
    Require(softmax < steps, "it takes only steps with a softmax");
    for (Index i = softmax + 1; i < steps; ++i) {
      Require(p.steps[i].kind == ScoreStep::kMask, "only masks may follow the softmax");
    }
    if (p.backward) {
      blocks.parts = CeilDiv(p.queries, kBackwardRows);
      runs = min(CeilDiv(kWantedTasks, heads), CeilDiv(blocks.parts, kBlocksPerRun));
    } else {
      const Index rows = clamp(ChunkFloats() / p.keys, kLeastRows, kMostRows);
      blocks.parts = runs = min(max(CeilDiv(p.queries, rows), CeilDiv(4 * threads, heads)),
                                CeilDiv(p.queries, kTileRows));
    }
    tasks = heads * runs;
  }

  void Run(const Arrays&, const Pool&) const override;

  // Some rows of a head's part of an array. The heads are counted through the batch.
  Rows Of(Index head, Range rows, Index length, Index width) const {
    const Index pitch = p.heads * width, first = head / p.heads * length + rows.first;
    return {first * pitch + head % p.heads * width, rows.size(), width, pitch};
  }
};

// What both passes do.
class Scores : public Worker {
 protected:
  Scores(const AttentionPlan& plan, const Arrays& a, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        a_(a),
        keys_(uk_, p_.dot, workspace),
        values_(uk_, p_.dot, workspace),
        queries_(workspace.Next()),
        widened_(workspace.Next()),
        scores_(workspace.Next()),
        result_(workspace.Next()) {}

  Rows OfQueries(Range block, Index width) const {
    return plan_.Of(head_, block, p_.queries, width);
  }
  Rows OfKeys(Index width) const { return plan_.Of(head_, {0, p_.keys}, p_.keys, width); }

  Matrix<const float> Queries(Range block) const {
    return AsFloats(a_.forward_input, OfQueries(block, p_.width), queries_, uk_);
  }
  // Each of these lasts until the next is asked for.
  Matrix<const float> Keys() const {
    return AsFloats(a_.stored_weights, OfKeys(p_.width), widened_, uk_);
  }
  Matrix<const float> Values() const {
    return AsFloats({a_.values, p_.type}, OfKeys(p_.value_width), widened_, uk_);
  }
  Matrix<const float> Dy(Range block) const {
    return AsFloats(a_.source, OfQueries(block, p_.value_width), widened_, uk_);
  }

  // To the type of the values.
  void RoundWeights(const Matrix<float>& weights) const {
    for (Index row = 0; p_.type != Type::kF32 && row < weights.rows; ++row) {
      uk_.score_step({ScoreStep::kCast}, nullptr, weights.Row(row), p_.keys);
    }
  }

  // With the steps before `end` applied.
  Matrix<float> Find(const Matrix<const float>& queries, Range block, Index end) {
    const Matrix<float> scores = InScratch(scores_, uk_, block.size(), p_.keys);
    keys_.Multiply(queries, scores);
    for (Index row = 0; row < block.size(); ++row) {
      for (Index i = 0; i < end; ++i) Apply(p_.steps[i], i, block.first + row, scores.Row(row));
    }
    return scores;
  }

  // With the operand of step `number`.
  void Apply(const ScoreStep& step, Index number, Index query, float* row) const {
    const Index image = head_ / p_.heads;
    Index at = step.has_batch ? image : image / p_.batch;
    if (step.has_heads) at = at * p_.heads + head_ % p_.heads;
    if (step.has_queries) at = at * p_.queries + query;
    const Index bytes = step.kind == ScoreStep::kBias ? sizeof(float) : sizeof(bool);
    const char* const operand = static_cast<const char*>(a_.step_operands[number]);
    uk_.score_step(step, operand ? operand + at * p_.keys * bytes : nullptr, row, p_.keys);
  }

  // The target's block is `scores` times a matrix of this width.
  void WriteProduct(const Matrix<float>& scores, const PackedMatrix& by, Index width, Range block) {
    const Matrix<float> found = InScratch(result_, uk_, block.size(), width);
    by.Multiply(scores, found);
    uk_.write(found.data, found.pitch, {a_.target.data, p_.type}, OfQueries(block, width));
  }

  const AttentionPlan& plan_;
  const Attention& p_;
  const Microkernels& uk_;
  const Arrays& a_;
  PackedMatrix keys_, values_;
  Reusable &queries_, &widened_, &scores_, &result_;
  Index head_ = -1;
};

class ForwardWorker : public Scores {
 public:
  ForwardWorker(const AttentionPlan& plan, const Arrays& a, Workspace& workspace)
      : Scores(plan, a, workspace) {}

  void Run(Index task) override {
    if (const Index head = task / plan_.runs; std::exchange(head_, head) != head) {
      keys_.PackTransposed(Keys());
      values_.Pack(Values());
    }
    const Range block = plan_.blocks[task % plan_.runs];
    const Matrix<float> weights = Find(Queries(block), block, p_.steps.size());
    if (!p_.dot) RoundWeights(weights);
    WriteProduct(weights, values_, p_.value_width, block);
  }
};

// Each run's copy of a gradient. The first run's is the result itself.
struct Copies {
  float* const result;
  const Index count, runs, step = RoundUp(count, kMaxLanes);
  const SharedScratch<> others{step * (runs - 1)};

  float* operator[](Index run) const { return run ? others + (run - 1) * step : result; }
  void AddUp(const Machine& machine, const Pool& pool) const {
    AddCopies(machine, pool, result, count, +others, runs - 1, step);
  }
};

class BackwardWorker : public Scores {
 public:
  BackwardWorker(const AttentionPlan& plan, const Arrays& a, const Copies& dk, const Copies& dv,
                 Workspace& workspace)
      : Scores(plan, a, workspace),
        dk_(dk),
        dv_(dv),
        plain_keys_(uk_, nullptr, workspace),
        of_keys_(uk_, workspace, p_.keys, p_.width),
        of_values_(uk_, workspace, p_.keys, p_.value_width),
        gradients_(workspace.Next()) {}

  void Run(Index task) override {
    if (const Index head = task / plan_.runs; std::exchange(head_, head) != head) {
      keys_.PackTransposed(Keys());
      plain_keys_.Pack(Keys());
      values_.PackTransposed(Values());
    }
    const Index run = task % plan_.runs;
    const Range blocks = Range{0, plan_.blocks.parts}.Share(run, plan_.runs);
    for (Index i = blocks.first; i < blocks.end; ++i) RunBlock(plan_.blocks[i], i == blocks.first);
    of_keys_.Write(dk_[run], OfKeys(p_.width));
    of_values_.Write(dv_[run], OfKeys(p_.value_width));
  }

 private:
  void RunBlock(Range block, bool is_first) {
    const Matrix<const float> dy = Dy(block), queries = Queries(block);
    const Matrix<float> weights = Find(queries, block, plan_.softmax + 1);
    const Matrix<float> gradients = InScratch(gradients_, uk_, block.size(), p_.keys);
    values_.Multiply(dy, gradients);
    for (Index row = 0; row < block.size(); ++row) {
      PullBack(block.first + row, weights.Row(row), gradients.Row(row));
    }
    RoundWeights(weights);
    of_values_.Add(weights, dy, is_first);
    of_keys_.Add(gradients, queries, is_first);
    WriteProduct(gradients, plain_keys_, p_.width, block);
  }

  // Takes a row's gradient back through the steps, and its weights on through those that are left.
  void PullBack(Index query, float* weights, float* gradient) const {
    const Index steps = p_.steps.size();
    for (Index i = steps - 1; i >= 0; --i) {
      ScoreStep step = p_.steps[i];
      if (step.kind == ScoreStep::kMask) step.number = 0;
      if (step.kind == ScoreStep::kSoftmax) {
        uk_.softmax_gradient(weights, gradient, p_.keys);
      } else if (step.kind != ScoreStep::kBias && step.kind != ScoreStep::kCast) {
        Apply(step, i, query, gradient);
      } else if (float* const to = a_.step_gradients[i]) {
        std::copy_n(gradient, p_.keys, to + (head_ * p_.queries + query) * p_.keys);
      }
    }
    for (Index i = plan_.softmax + 1; i < steps; ++i) Apply(p_.steps[i], i, query, weights);
  }

  const Copies &dk_, &dv_;
  PackedMatrix plain_keys_;
  GradientSum of_keys_, of_values_;
  Reusable& gradients_;
};

void AttentionPlan::Run(const Arrays& arrays, const Pool& pool) const {
  if (!p.backward) return RunTasks<ForwardWorker>(pool, *this, arrays);
  const Copies dk = {arrays.dw, heads * p.keys * p.width, runs};
  const Copies dv = {arrays.dvalues, heads * p.keys * p.value_width, runs};
  RunTasks<BackwardWorker>(pool, *this, arrays, dk, dv);
  dk.AddUp(machine, pool);
  dv.AddUp(machine, pool);
}

}  // namespace

Plan PlanAttention(const Attention& p, const Machine& machine) {
  return std::make_unique<AttentionPlan>(p, machine);
}

}  // namespace jk
