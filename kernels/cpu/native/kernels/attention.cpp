// Causal attention over paged KV. A thread takes one KV head and one run of rows, whose queries share each load.
//
// A query walks its keys in spans that start at fixed absolute positions, with a running softmax. It multiplies
// exactly the values that it may see, so neither its neighbours nor the rest of a page can change its result.
#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kSpanTokens = 128;
constexpr int kPairLanes = 2 * kLanes;  // One load of bfloat16 values fills two vectors.

// What a query has gathered from the spans so far, apart from its sum of values.
struct Softmax {
  float peak, total;
};

template <class T>
class HeadAttention {
 public:
  static int64_t scratch_floats(const Attend& op) {
    const int queries = Step::kMaxRunRows * op.queries.width / (op.cache.heads * op.cache.head_dim);
    return round_up(queries * (2 * round_up(op.cache.head_dim, kPairLanes) + 2), 1024);
  }

  HeadAttention(const Attend& op, const Step& step, Step::Run run, int head, float* scratch)
      : op_(op),
        head_(head),
        head_dim_(op.cache.head_dim),
        padded_dim_(round_up(head_dim_, kPairLanes)),
        group_size_(op.queries.width / (op.cache.heads * head_dim_)),
        first_row_(run.first_row),
        first_position_(step.tokens[run.first_row].position),
        page_table_(step.tokens[run.first_row].chunk->page_tables[op.cache.group].data()),
        last_page_((first_position_ + run.rows - 1) / kPageTokens),
        blocks_(run.rows * group_size_),
        sums_(scratch),
        staged_(sums_ + blocks_.rows * padded_dim_),
        softmax_(reinterpret_cast<Softmax*>(staged_ + blocks_.rows * padded_dim_)) {}

  void run() {
    std::fill_n(sums_, blocks_.rows * padded_dim_, 0.f);
    std::fill_n(softmax_, blocks_.rows, Softmax{-kInfinity, 0});
    for (int block = 0; block < blocks_.count; block++) {
      const int first = blocks_.first(block);
      const auto query_at = [&](int i) { return slice_of(op_.queries, first + i); };
      stage<T>(blocks_.size(block), head_dim_, query_at, staged_ + first * head_dim_);
    }
    for (int span = 0; span <= last_page_ * kPageTokens; span += kSpanTokens) {
      for (int block = 0; block < blocks_.count; block++) {
        with_constant<kMaxTileRows>(blocks_.size(block), [&]<int kQueries>() {
          attend_span<kQueries>(blocks_.first(block), span);
        });
      }
    }
    for (int query = 0; query < blocks_.rows; query++) write_out(query);
  }

 private:
  // Queries are numbered by row, and within a row by head.
  float* slice_of(const Activations& rows, int query) const {
    return rows[first_row_ + query / group_size_] + (head_ * group_size_ + query % group_size_) * head_dim_;
  }

  int visible_tokens(int query, int span) const {
    return std::clamp(first_position_ + query / group_size_ + 1 - span, 0, kSpanTokens);
  }

  // Past the end these give the last page again, for a tile or a prefetch that overshoots.
  const T* keys_of(int page) const { return op_.cache.keys<T>(page_table_[std::min(page, last_page_)], head_); }
  const T* values_of(int page) const { return op_.cache.values<T>(page_table_[std::min(page, last_page_)], head_); }

  template <int kQueries>
  void attend_span(int first, int span) {
    int visible[kQueries];
    for (int i = 0; i < kQueries; i++) visible[i] = visible_tokens(first + i, span);
    score<kQueries>(first, span, visible[kQueries - 1]);
    for (int i = 0; i < kQueries; i++) {
      if (visible[i] > 0) weigh(first + i, scores_[i], visible[i]);
    }
    gather<kQueries>(first, scores_, span, 0, visible[0]);
    for (int i = 1; i < kQueries; i++) gather<1>(first + i, scores_ + i, span, visible[0], visible[i]);
  }

  // Scores whole pages. What lands beyond a query's own tokens may be anything, NaN included.
  template <int kQueries>
  [[gnu::noinline]] void score(int first, int span, int tokens) {
    constexpr int kPages = panels_that_fit(kQueries);
    const float* queries = staged_ + first * head_dim_;
    const int64_t lines = head_dim_ / kLineInputs<T>;
    for (int token = 0; token < tokens; token += kPages * kPageTokens) {
      const int page = (span + token) / kPageTokens;
      const T *keys[kPages], *next_keys[kPages];
      UNROLLED for (int p = 0; p < kPages; p++) keys[p] = keys_of(page + p), next_keys[p] = keys_of(page + p + 2);

      Floats sums[kQueries][kPages * kPanelVectors] = {};
      for (int64_t line = 0; line < lines; line++) {
        UNROLLED for (int p = 0; p < kPages; p++) {
          __builtin_prefetch(next_keys[p] + line * kLineElements<T>);
          __builtin_prefetch(keys[p] + (line - lines) * kLineElements<T>);  // This page's values.
        }
        add_line(sums, keys, line, queries + line * kQueries * kLineInputs<T>);
      }
      UNROLLED for (int i = 0; i < kQueries; i++) {
        UNROLLED for (int v = 0; v < kPages * kPanelVectors; v++) store(scores_[i] + token + v * kLanes, sums[i][v]);
      }
    }
  }

  // Turns scores into weights, and brings what the query has so far to the same scale.
  void weigh(int query, float* scores, int tokens) {
    const int padded = round_up(tokens, kLanes);
    std::fill(scores + tokens, scores + padded, -kInfinity);
    Softmax& softmax = softmax_[query];
    Floats peaks = broadcast(softmax.peak);
    for (int i = 0; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_of(peaks), scale = op_.scale * kLog2E;

    Floats totals = {};
    for (int i = 0; i < padded; i += kLanes) {
      const Floats weights = exp2((load(scores + i) - peak) * scale);
      store(scores + i, weights);
      totals += weights;
    }
    if (peak != softmax.peak) {
      const Floats shrink = exp2(broadcast((softmax.peak - peak) * scale));
      float* sums = sums_ + query * padded_dim_;
      for (int i = 0; i < padded_dim_; i += kLanes) store(sums + i, load(sums + i) * shrink);
      softmax = {peak, softmax.total * shrink[0]};
    }
    softmax.total += sum_of(totals);
  }

  // Adds the values of the span's tokens from `begin` to `end`, each times its weight.
  template <int kQueries>
  void gather(int first, const float (*weights)[kSpanTokens], int span, int begin, int end) {
    if (begin == end) return;
    constexpr int kVectors = std::min<int>(std::bit_floor<unsigned>(kAccumulators / kQueries), 64 / kLanes);
    int dim = 0;
    for (; dim + kVectors * kLanes <= padded_dim_; dim += kVectors * kLanes) {
      gather_dims<kQueries, kVectors>(first, weights, span, begin, end, dim);
    }
    for (; dim < padded_dim_; dim += kPairLanes) gather_dims<kQueries, 2>(first, weights, span, begin, end, dim);
  }

  template <int kQueries, int kVectors>
  [[gnu::noinline]] void gather_dims(int first, const float (*weights)[kSpanTokens], int span, int begin, int end,
                                     int dim) {
    const int64_t head_dim = head_dim_, padded_dim = padded_dim_;
    float* saved = sums_ + first * padded_dim + dim;
    Floats sums[kQueries][kVectors];
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = load(saved + i * padded_dim + v * kLanes);
    }
    for (uint64_t token = begin; token < uint64_t(end);) {
      const T* values = values_of((span + token) / kPageTokens) + token % kPageTokens * head_dim + dim;
      const uint64_t page_end = std::min<uint64_t>(end, (token / kPageTokens + 1) * kPageTokens);
      for (; token < page_end; token++, values += head_dim) {
        add_outer_product(
            sums, [&](int i) INLINED { return weights[i][token]; },
            [&](int v) INLINED { return value_vector(values, v); });
      }
    }
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) store(saved + i * padded_dim + v * kLanes, sums[i][v]);
    }
  }

  // Widening gives a vector of even dimensions and one of odd ones. Sums stay in that order until they are written.
  INLINED static Floats value_vector(const T* values, int v) {
    if constexpr (std::is_same_v<T, BFloat16>) return widen(load<Words>(values + v / 2 * kPairLanes), v % 2);
    return load(values + v * kLanes);
  }

  static unsigned place_of(unsigned dim) {
    if constexpr (std::is_same_v<T, BFloat16>) return dim - dim % kPairLanes + dim % 2 * kLanes + dim % kPairLanes / 2;
    return dim;
  }

  void write_out(int query) const {
    float* out = slice_of(op_.out, query);
    const float* sums = sums_ + query * padded_dim_;
    const float reciprocal = 1 / softmax_[query].total;
    for (int dim = 0; dim < head_dim_; dim++) out[dim] = sums[place_of(dim)] * reciprocal;
  }

  const Attend& op_;
  const int head_, head_dim_, padded_dim_, group_size_, first_row_, first_position_;
  const int* const page_table_;
  const int last_page_;
  const RowBlocks blocks_;
  float* const sums_;
  float* const staged_;
  Softmax* const softmax_;
  alignas(kLineBytes) float scores_[kMaxTileRows][kSpanTokens];
};

}  // namespace

void run(const Attend& op, Step& step, Pool& pool) {
  with_stored_type(op.cache.precision, [&]<class T>() {
    const int64_t floats = HeadAttention<T>::scratch_floats(op);
    float* scratch = pool.scratch<float>(floats * pool.threads());
    // Runs of one head are neighbours, so that the pages that they have in common are still in cache.
    const int runs = step.runs.size();
    pool.for_each(op.cache.heads * runs, [&](int tile, int thread) {
      HeadAttention<T>(op, step, step.runs[tile % runs], tile / runs, scratch + thread * floats).run();
    });
  });
}

}  // namespace greenroom::KERNEL_PATH
