// Attention over paged KV. A thread takes one KV head and one team of rows, whose queries share each load.
//
// A query's keys are cut into spans at fixed absolute positions. Each span gets a softmax of its own, and these are
// merged in order, so it makes no difference which thread did a span. A query multiplies exactly the values that it
// may see, so neither its neighbours nor the rest of a page can change its result.
#include "attention_plan.h"
#include "coded_pages.h"
#include "functions.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

// Memory is fastest when several pages are read side by side, and no sooner than it can deliver them. So the keys, and
// later the values, of the next few pages are asked for at the pace at which those of the present ones are used.
constexpr int kLookAheadPages = 4;

// A query's share of some spans is its weighted sum of values, followed by this.
struct alignas(sizeof(Floats)) Softmax {
  float peak, total;
};

struct Task {
  const Team& team;
  int head;
};

int group_size_of(const Attend& op) { return op.queries.width / (op.cache.heads * op.cache.head_dim); }
int share_floats_of(const Attend& op) { return round_up(op.cache.head_dim, kPairLanes) + kLanes; }

template <class T>
class HeadAttention {
  static constexpr int kRowTokens = kLineInputs<T>;  // In a row of values.
  static constexpr uint32_t kWholeWords = 0xffffffff;

 public:
  static int64_t scratch_floats(const Attend& op) {
    const int queries = most_run_rows(group_size_of(op)) * group_size_of(op);
    return round_up(queries * (3 * share_floats_of(op) + kStagedInputs), 1024);
  }

  // `next` is what this thread will most likely do afterwards. `expanded` is null unless the cache holds codes.
  HeadAttention(const Attend& op, const Step& step, Task task, Task next, float* scratch, ExpandedHeads<T>* expanded)
      : op_(op),
        step_(step),
        task_(task),
        next_(next),
        expanded_(expanded),
        head_dim_(op.cache.head_dim),
        padded_dim_(round_up(head_dim_, kPairLanes)),
        share_floats_(share_floats_of(op)),
        group_size_(group_size_of(op)),
        batches_(task.team.rows.size() * group_size_, kMaxTileRows),
        merged_(scratch),
        latest_(merged_ + batches_.rows * share_floats_),
        staged_(reinterpret_cast<Factor<T>*>(latest_ + batches_.rows * share_floats_)) {}

  // Does the team's one span, and leaves the shares of each row at saved(row, span).
  template <class Saved>
  void do_ahead(Saved saved) {
    const int span = task_.team.spans().begin, row_floats = group_size_ * share_floats_;
    stage_queries();
    attend_span(span);
    for (size_t i = 0; i < task_.team.rows.size(); i++) {
      std::copy_n(latest_ + i * row_floats, row_floats, saved(task_.team.rows[i], span));
    }
  }

  template <class Saved>
  void finish(bool done_ahead, Saved saved) {
    if (!done_ahead) stage_queries();
    std::fill_n(merged_, batches_.rows * share_floats_, 0);
    for (int query = 0; query < batches_.rows; query++) softmax_of(merged_ + query * share_floats_) = sink_of(query);
    for (int span = task_.team.spans().begin; span < task_.team.spans().end; span++) {
      if (!done_ahead) attend_span(span);
      for (int query = 0; query < batches_.rows; query++) {
        if (visible_tokens(query, span * kSpanTokens).size() == 0) continue;
        float* share = done_ahead ? saved(row_of(query), span) + query % group_size_ * share_floats_
                                  : latest_ + query * share_floats_;
        merge(merged_ + query * share_floats_, share);
      }
    }
    for (int query = 0; query < batches_.rows; query++) write_out(merged_ + query * share_floats_, query);
  }

 private:
  Softmax& softmax_of(float* share) const { return *reinterpret_cast<Softmax*>(share + padded_dim_); }

  // Queries are numbered by row, and within a row by head.
  int row_of(int query) const { return task_.team.rows[query / group_size_]; }
  int head_of(int query) const { return task_.head * group_size_ + query % group_size_; }
  float* slice_of(const Activations& rows, int query) const { return rows[row_of(query)] + head_of(query) * head_dim_; }

  // Scores are kept unscaled.
  Softmax sink_of(int query) const {
    return op_.sinks ? Softmax{op_.sinks[head_of(query)] / op_.scale, 1} : Softmax{-kInfinity, 0};
  }

  // Counted from `start`, the first position of a span.
  Range visible_tokens(int query, int start) const {
    const Step::Token& token = step_.tokens[row_of(query)];
    return {std::clamp(op_.cache.first_visible(token.position) - start, 0, kSpanTokens),
            std::clamp(op_.cache.last_visible(token.horizon()) + 1 - start, 0, kSpanTokens)};
  }

  // Past the end this gives the last page again, for a tile that overshoots.
  const T* values_of(Task task, int page) const {
    if (expanded_) return expanded_->values(page);
    return op_.cache.values<T>(task.team.table[std::min(page, task.team.pages.end - 1)], task.head);
  }

  const T* values_ahead(int page) const {
    const int beyond = page + kLookAheadPages - task_.team.pages.end;
    return beyond < 0 ? values_of(task_, page + kLookAheadPages) : values_of(next_, next_.team.pages.begin + beyond);
  }

  // Coded keys are mixed, so the query is too, in the room of a share that it doesn't have yet.
  const float* query_for_keys(int query) const {
    if (!expanded_) return slice_of(op_.queries, query);
    float* mixed = latest_ + query * share_floats_;
    mix_dims(slice_of(op_.queries, query), head_dim_, 1.f / rotation_dims(head_dim_), mixed);
    return mixed;
  }

  void stage_queries() {
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch);
      const auto query_at = [&](int i) { return query_for_keys(first + i); };
      stage(batches_.size(batch), head_dim_, query_at, staged_ + first * round_up(head_dim_, kStagedInputs));
    }
  }

  // Leaves each query's share of a span in `latest_`.
  void attend_span(int span) {
    if constexpr (kExpandsTo<T>) {
      if (expanded_) expanded_->expand(task_.team, task_.head, span);
    }
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch), size = batches_.size(batch), start = span * kSpanTokens;
      if (batch > 0 && size == kMaxTileRows) {  // The first batch has fetched the pages.
        attend_batch<kMaxTileRows, false>(first, start);
      } else {
        with_constant<kMaxTileRows>(size, [&]<int kQueries>() { attend_batch<kQueries, true>(first, start); });
      }
    }
  }

  template <int kQueries, bool kFetches>
  void attend_batch(int first, int start) {
    float* shares = latest_ + first * share_floats_;
    Range visible[kQueries];
    for (int i = 0; i < kQueries; i++) visible[i] = visible_tokens(first + i, start);
    score<kQueries, kFetches>(first, start, {visible[0].begin, visible[kQueries - 1].end});

    // The whole rows of values that every query sees are done together, and each query does its own on either side.
    const int begin = round_up(visible[kQueries - 1].begin, kRowTokens), end = visible[0].end / kRowTokens * kRowTokens;
    for (int i = 0; i < kQueries; i++) softmax_of(shares + i * share_floats_) = weigh(i, visible[i]);
    const bool from_zero = visible[0].begin == begin && begin < end;
    for (int i = 0; i < kQueries && !from_zero; i++) {
      std::fill_n(shares + i * share_floats_, padded_dim_, 0);
      gather_alone(shares + i * share_floats_, i, start, {visible[i].begin, begin < end ? begin : visible[i].end});
    }
    if (begin >= end) return;
    gather<kQueries, kFetches>(shares, 0, start, {begin, end}, kWholeWords, from_zero);
    for (int i = 0; i < kQueries; i++) gather_alone(shares + i * share_floats_, i, start, {end, visible[i].end});
  }

  // Scores whole pages. What lands beside a query's own tokens may be anything, NaN included.
  template <int kQueries, bool kFetches>
  [[gnu::noinline]] void score(int first, int start, Range tokens) {
    constexpr int kPages = panels_that_fit(kQueries);
    const Factor<T>* queries = staged_ + first * round_up(head_dim_, kStagedInputs);
    const int64_t lines = head_dim_ / kLineInputs<T>;
    for (int token = tokens.begin / kPageTokens * kPageTokens; token < tokens.end; token += kPages * kPageTokens) {
      const int page = (start + token) / kPageTokens;
      const T *keys[kPages], *ahead[kPages];
      UNROLLED for (int p = 0; p < kPages; p++) {
        keys[p] = values_of(task_, page + p) + kPageTokens * head_dim_;
        ahead[p] = values_ahead(page + p) + kPageTokens * head_dim_;
      }

      Floats sums[kQueries][kPages * kPanelVectors] = {};
      add_lines(sums, keys, lines, queries, [&]() INLINED {
        if constexpr (!kFetches) return;
        UNROLLED for (const T*& next : ahead) prefetch(next), next += kLineElements<T>;
      });
      UNROLLED for (int i = 0; i < kQueries; i++) {
        UNROLLED for (int v = 0; v < kPages * kPanelVectors; v++) store(scores_[i] + token + v * kLanes, sums[i][v]);
      }
    }
  }

  // Turns a query's scores into weights.
  Softmax weigh(int query, Range tokens) {
    float* scores = scores_[query];
    if (op_.softcap > 0) cap(scores + tokens.begin, tokens.size(), op_.softcap / op_.scale);
    const int begin = tokens.begin / kPairLanes * kPairLanes, end = round_up(tokens.end, kPairLanes);
    std::fill(scores + begin, scores + tokens.begin, -kInfinity);
    std::fill(scores + tokens.end, scores + end, -kInfinity);
    Floats peaks = broadcast(-kInfinity);
    for (int i = begin; i < end; i += kPairLanes) peaks = max(peaks, max(load(scores + i), load(scores + i + kLanes)));
    const float peak = max_of(peaks), scale = op_.scale * kLog2E;

    Floats totals = {};
    for (int i = begin; i < end; i += kPairLanes) {
      const Floats first = exp2<Factor<T>>((load(scores + i) - peak) * scale);
      const Floats second = exp2<Factor<T>>((load(scores + i + kLanes) - peak) * scale);
      store_factors(weights_[query] + i, first, second);
      totals += first + second;
    }
    return {peak, sum_of(totals)};
  }

  void merge(float* into, float* from) const {
    const Softmax first = softmax_of(into), second = softmax_of(from);
    const float peak = std::max(second.peak, first.peak);
    const Floats shrink = exp2(Floats{first.peak - peak, second.peak - peak} * (op_.scale * kLog2E));
    for (int i = 0; i < padded_dim_; i += kLanes) {
      store(into + i, load(into + i) * shrink[0] + load(from + i) * shrink[1]);
    }
    softmax_of(into) = {peak, first.total * shrink[0] + second.total * shrink[1]};
  }

  // A range may begin or end within a row of values, whose other token must then be masked: it may be NaN.
  void gather_alone(float* share, int query, int start, Range tokens) {
    if (tokens.size() <= 0) return;
    const int begin = round_up(tokens.begin, kRowTokens), end = tokens.end / kRowTokens * kRowTokens;
    if (tokens.begin < begin) gather<1>(share, query, start, {begin - kRowTokens, begin}, 0xffff0000);
    if (begin < end) gather<1>(share, query, start, {begin, end}, kWholeWords);
    if (end < tokens.end) gather<1>(share, query, start, {end, end + kRowTokens}, 0x0000ffff);
  }

  // Adds whole rows of values to the shares, each token times its weight.
  template <int kQueries, bool kFetches = true>
  void gather(float* shares, int first, int start, Range tokens, uint32_t mask, bool from_zero = false) {
    constexpr int kVectors = std::min<int>(std::bit_floor<unsigned>(kAccumulators / kQueries), 64 / kLanes);
    int dim = 0;
    for (; dim + kVectors * kLanes <= padded_dim_; dim += kVectors * kLanes) {
      gather_dims<kQueries, kVectors, kFetches>(shares, weights_ + first, start, tokens, mask, from_zero, dim);
    }
    for (; dim < padded_dim_; dim += kPairLanes)
      gather_dims<kQueries, 2, kFetches>(shares, weights_ + first, start, tokens, mask, from_zero, dim);
  }

  template <int kQueries, int kVectors, bool kFetches>
  [[gnu::noinline]] void gather_dims(float* shares, const Factor<T> (*weights)[kSpanTokens], int start, Range tokens,
                                     uint32_t mask, bool from_zero, int dim) {
    const int64_t head_dim = head_dim_, stride = share_floats_;
    float* saved = shares + dim;
    Floats sums[kQueries][kVectors];
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] =
          from_zero ? Floats{} : load(saved + i * stride + v * kLanes);
    }
    for (uint64_t token = tokens.begin; token < uint64_t(tokens.end);) {
      const int page = (start + token) / kPageTokens, part = page % kLookAheadPages;
      const T *values = values_of(task_, page) + token % kPageTokens * head_dim + dim * kRowTokens,
              *ahead[kLookAheadPages];
      UNROLLED for (int p = 0; p < kLookAheadPages; p++) {
        ahead[p] = values_ahead(page - part + p) + (part * head_dim + dim) * (kPageTokens / kLookAheadPages);
      }
      const uint64_t page_end = std::min<uint64_t>(tokens.end, (token / kPageTokens + 1) * kPageTokens);
      for (; token < page_end; token += kRowTokens, values += kRowTokens * head_dim) {
        constexpr int kPace = kVectors * kLanes * kRowTokens / kLookAheadPages;
        if constexpr (kFetches) {
          UNROLLED for (const T*& next : ahead) prefetch(next), next += kPace;
        }
        const auto words = [&](int v) INLINED {
          return load<Words>(values + v * kLanes * kRowTokens) & (kQueries == 1 ? mask : kWholeWords);
        };
        add_words<T>(sums, words, [&](int i) INLINED { return weights[i] + token; });
      }
    }
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) store(saved + i * stride + v * kLanes, sums[i][v]);
    }
  }

  void write_out(float* share, int query) const {
    float* out = slice_of(op_.out, query);
    const float reciprocal = 1 / softmax_of(share).total;
    for (int dim = 0; dim < head_dim_; dim += kLanes)
      store_up_to(head_dim_ - dim, out + dim, load(share + dim) * reciprocal);
  }

  const Attend& op_;
  const Step& step_;
  const Task task_, next_;
  ExpandedHeads<T>* const expanded_;
  const int head_dim_, padded_dim_, share_floats_, group_size_;
  const RowBatches batches_;
  float *const merged_, *const latest_;
  Factor<T>* const staged_;
  alignas(kLineBytes) float scores_[kMaxTileRows][kSpanTokens + kMaxTilePanels * kPageTokens];
  alignas(kLineBytes) Factor<T> weights_[kMaxTileRows][kSpanTokens];
};

}  // namespace

template <>
void run(const Attend& op, Step& step, Pool& pool) {
  with_read_type(op.cache, [&]<class T>() {
    const AttentionPlan plan(op.cache, group_size_of(op), step, pool.threads());
    const int64_t own_floats = HeadAttention<T>::scratch_floats(op);
    const int64_t floats = own_floats + ExpandedHeads<T>::scratch_floats(op.cache);
    const int64_t row_floats = group_size_of(op) * share_floats_of(op);
    float* scratch = pool.scratch<float>(floats * pool.threads() + op.cache.heads * plan.shares * row_floats);
    std::vector<ExpandedHeads<T>> expanded;
    for (int thread = 0; thread < pool.threads() && op.cache.coding != KVCoding::kNone; thread++) {
      expanded.emplace_back(op.cache, scratch + thread * floats + own_floats);
    }

    // Teams of one head are neighbours, so that the pages that they have in common are still in cache.
    const auto for_each_task = [&](const std::vector<Team>& teams, auto work) {
      const int tiles = op.cache.heads * teams.size();
      const auto task_at = [&](int tile) { return Task{teams[tile % teams.size()], int(tile / teams.size())}; };
      pool.for_each(tiles, [&](int tile, int thread) {
        const Task task = task_at(tile);
        HeadAttention<T> attention(op, step, task, task_at(std::min(tile + 1, tiles - 1)), scratch + thread * floats,
                                   expanded.empty() ? nullptr : &expanded[thread]);
        work(attention, task.team, [&](int row, int span) {
          return scratch + floats * pool.threads() +
                 (task.head * plan.shares + plan.share_index(row, span)) * row_floats;
        });
      });
    };
    for_each_task(plan.ahead, [](auto& attention, const Team&, auto saved) { attention.do_ahead(saved); });
    for_each_task(plan.runs,
                  [&](auto& attention, const Team& run, auto saved) { attention.finish(plan.is_ahead(run), saved); });
  });
}

}  // namespace greenroom::KERNEL_PATH
