// Causal attention over paged KV. A thread takes one KV head and one run of rows, whose queries share each load.
//
// A query's keys are cut into spans at fixed absolute positions. Each span gets a softmax of its own, and these are
// merged in order, so it makes no difference which thread did a span. A query multiplies exactly the values that it
// may see, so neither its neighbours nor the rest of a page can change its result.
#include "functions.h"
#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kSpanTokens = 256;
constexpr int kLookAheadPages = 2;
constexpr int kPairLanes = 2 * kLanes;  // Vectors are taken two at a time.

// A query's share of some spans is its weighted sum of values, followed by this.
struct alignas(sizeof(Floats)) Softmax {
  float peak, total;
};

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

int group_size_of(const Attend& op) { return op.queries.width / (op.cache.heads * op.cache.head_dim); }
int share_floats_of(const Attend& op) { return round_up(op.cache.head_dim, kPairLanes) + kLanes; }

// The spans, or the pages, that some row of a run can see.
Range reach_of(const Attend& op, const Step& step, Step::Run run, int unit_tokens) {
  const int position = step.tokens[run.first_row].position;
  return {op.cache.first_visible(position) / unit_tokens, int(ceil_div(position + run.rows, unit_tokens))};
}

template <class T>
class HeadAttention {
  static constexpr int kRowTokens = kLineInputs<T>;  // In a row of values.

 public:
  static int64_t scratch_floats(const Attend& op) {
    return round_up(3 * Step::kMaxRunRows * group_size_of(op) * share_floats_of(op), 1024);
  }

  HeadAttention(const Attend& op, const Step& step, Step::Run run, int head, float* scratch)
      : op_(op),
        head_(head),
        head_dim_(op.cache.head_dim),
        padded_dim_(round_up(head_dim_, kPairLanes)),
        share_floats_(share_floats_of(op)),
        group_size_(group_size_of(op)),
        first_row_(run.first_row),
        first_position_(step.tokens[run.first_row].position),
        page_table_(step.tokens[run.first_row].chunk->page_tables[op.cache.group].data()),
        pages_(reach_of(op, step, run, kPageTokens)),
        spans_(reach_of(op, step, run, kSpanTokens)),
        batches_(run.rows * group_size_, kMaxTileRows),
        span_floats_(batches_.rows * share_floats_),
        merged_(scratch),
        latest_(scratch + span_floats_),
        staged_(reinterpret_cast<Factor<T>*>(scratch + 2 * span_floats_)) {
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch);
      const auto query_at = [&](int i) { return slice_of(op_.queries, first + i); };
      stage<T>(batches_.size(batch), head_dim_, query_at, staged_ + first * head_dim_);
    }
  }

  // Writes each query's share of a span.
  void attend_span(int span, float* shares) {
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch);
      with_constant<kMaxTileRows>(batches_.size(batch), [&]<int kQueries>() {
        attend_batch<kQueries>(first, span * kSpanTokens, shares + first * share_floats_);
      });
    }
  }

  // `prepared` has the shares of every span, or is null if they are still to be computed.
  void finish(float* prepared) {
    std::fill_n(merged_, span_floats_, 0);
    for (int query = 0; query < batches_.rows; query++) softmax_of(merged_ + query * share_floats_) = sink_of(query);
    for (int span = spans_.begin; span < spans_.end; span++) {
      float* const shares = prepared ? prepared + int64_t{span - spans_.begin} * span_floats_ : latest_;
      if (!prepared) attend_span(span, shares);
      for (int query = 0; query < batches_.rows; query++) {
        if (visible_tokens(query, span * kSpanTokens).size() == 0) continue;
        merge(merged_ + query * share_floats_, shares + query * share_floats_);
      }
    }
    for (int query = 0; query < batches_.rows; query++) write_out(merged_ + query * share_floats_, query);
  }

 private:
  Softmax& softmax_of(float* share) const { return *reinterpret_cast<Softmax*>(share + padded_dim_); }

  // Queries are numbered by row, and within a row by head.
  int head_of(int query) const { return head_ * group_size_ + query % group_size_; }

  float* slice_of(const Activations& rows, int query) const {
    return rows[first_row_ + query / group_size_] + head_of(query) * head_dim_;
  }

  // Scores are kept unscaled.
  Softmax sink_of(int query) const {
    return op_.sinks ? Softmax{op_.sinks[head_of(query)] / op_.scale, 1} : Softmax{-kInfinity, 0};
  }

  // Counted from `start`, the first position of a span.
  Range visible_tokens(int query, int start) const {
    const int position = first_position_ + query / group_size_;
    return {std::clamp(op_.cache.first_visible(position) - start, 0, kSpanTokens),
            std::clamp(position + 1 - start, 0, kSpanTokens)};
  }

  // Past the end this gives the last page again, for a tile or a prefetch that overshoots.
  const T* values_of(int page) const { return op_.cache.values<T>(page_table_[std::min(page, pages_.end - 1)], head_); }

  template <int kQueries>
  void attend_batch(int first, int start, float* shares) {
    Range visible[kQueries];
    for (int i = 0; i < kQueries; i++) visible[i] = visible_tokens(first + i, start);
    score<kQueries>(first, start, {visible[0].begin, visible[kQueries - 1].end});

    // The whole rows of values that every query sees are done together, and each query does its own on either side.
    const int begin = round_up(visible[kQueries - 1].begin, kRowTokens), end = visible[0].end / kRowTokens * kRowTokens;
    for (int i = 0; i < kQueries; i++) {
      float* share = shares + i * share_floats_;
      std::fill_n(share, padded_dim_, 0);
      softmax_of(share) = weigh(i, visible[i]);
      gather_alone(share, i, start, {visible[i].begin, begin < end ? begin : visible[i].end});
    }
    if (begin >= end) return;
    gather<kQueries>(shares, 0, start, {begin, end}, ~0u);
    for (int i = 0; i < kQueries; i++) gather_alone(shares + i * share_floats_, i, start, {end, visible[i].end});
  }

  // Scores whole pages. What lands beside a query's own tokens may be anything, NaN included.
  template <int kQueries>
  [[gnu::noinline]] void score(int first, int start, Range tokens) {
    constexpr int kPages = panels_that_fit(kQueries);
    const Factor<T>* queries = staged_ + first * head_dim_;
    const int64_t lines = head_dim_ / kLineInputs<T>;
    for (int token = tokens.begin / kPageTokens * kPageTokens; token < tokens.end; token += kPages * kPageTokens) {
      const int page = (start + token) / kPageTokens;
      const T *keys[kPages], *ahead[kPages];
      UNROLLED for (int p = 0; p < kPages; p++) {
        keys[p] = values_of(page + p) + kPageTokens * head_dim_;
        ahead[p] = values_of(page + p + kLookAheadPages);
      }

      Floats sums[kQueries][kPages * kPanelVectors] = {};
      for (int64_t line = 0; line < lines; line++) {
        UNROLLED for (int p = 0; p < kPages; p++) {  // Values and then keys, in the order in which they lie.
          __builtin_prefetch(ahead[p] + 2 * line * kLineElements<T>);
          __builtin_prefetch(ahead[p] + (2 * line + 1) * kLineElements<T>);
        }
        add_line(sums, keys, line, queries + line * kQueries * kLineInputs<T>);
      }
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
      const Floats first = exp2((load(scores + i) - peak) * scale);
      const Floats second = exp2((load(scores + i + kLanes) - peak) * scale);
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
    if (begin < end) gather<1>(share, query, start, {begin, end}, ~0u);
    if (end < tokens.end) gather<1>(share, query, start, {end, end + kRowTokens}, 0x0000ffff);
  }

  // Adds whole rows of values to the shares, each token times its weight.
  template <int kQueries>
  void gather(float* shares, int first, int start, Range tokens, uint32_t mask) {
    constexpr int kVectors = std::min<int>(std::bit_floor<unsigned>(kAccumulators / kQueries), 64 / kLanes);
    int dim = 0;
    for (; dim + kVectors * kLanes <= padded_dim_; dim += kVectors * kLanes) {
      gather_dims<kQueries, kVectors>(shares, weights_ + first, start, tokens, mask, dim);
    }
    for (; dim < padded_dim_; dim += kPairLanes) gather_dims<kQueries, 2>(shares, weights_ + first, start, tokens, mask, dim);
  }

  template <int kQueries, int kVectors>
  [[gnu::noinline]] void gather_dims(float* shares, const Factor<T> (*weights)[kSpanTokens], int start, Range tokens,
                                     uint32_t mask, int dim) {
    const int64_t head_dim = head_dim_, stride = share_floats_;
    float* saved = shares + dim;
    Floats sums[kQueries][kVectors];
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = load(saved + i * stride + v * kLanes);
    }
    for (uint64_t token = tokens.begin; token < uint64_t(tokens.end);) {
      const T* values = values_of((start + token) / kPageTokens) + token % kPageTokens * head_dim + dim * kRowTokens;
      const uint64_t page_end = std::min<uint64_t>(tokens.end, (token / kPageTokens + 1) * kPageTokens);
      for (; token < page_end; token += kRowTokens, values += kRowTokens * head_dim) {
        const auto words = [&](int v) INLINED {
          return load<Words>(values + v * kLanes * kRowTokens) & (kQueries == 1 ? mask : ~0u);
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
    for (int dim = 0; dim < head_dim_; dim += kLanes) store_up_to(head_dim_ - dim, out + dim, load(share + dim) * reciprocal);
  }

  const Attend& op_;
  const int head_, head_dim_, padded_dim_, share_floats_, group_size_, first_row_, first_position_;
  const int* const page_table_;
  const Range pages_, spans_;
  const RowBatches batches_;
  const int span_floats_;
  float *const merged_, *const latest_;
  Factor<T>* const staged_;
  alignas(kLineBytes) float scores_[kMaxTileRows][kSpanTokens + kMaxTilePanels * kPageTokens];
  alignas(kLineBytes) Factor<T> weights_[kMaxTileRows][kSpanTokens];
};

// A run that would keep one thread busy while the others wait has its spans done first, as tiles of their own.
struct Split {
  struct Tile {
    int run, span;
    int64_t offset;
  };

  Split(const Attend& op, const Step& step, int threads) : offsets(step.runs.size(), -1) {
    int64_t work = 0;
    for (const Step::Run& run : step.runs) work += op.cache.heads * run.rows * reach_of(op, step, run, kSpanTokens).size();
    for (int index = 0; index < int(step.runs.size()); index++) {
      const Step::Run run = step.runs[index];
      const Range spans = reach_of(op, step, run, kSpanTokens);
      if (threads == 1 || spans.size() == 1 || int64_t{8} * threads * run.rows * spans.size() < work) continue;
      // A chunk has only one run that isn't full, which bounds the memory for shares by a part of the cache's.
      if (run.rows == Step::kMaxRunRows) continue;
      offsets[index] = head_floats;
      for (int span = spans.begin; span < spans.end; span++) {
        tiles.push_back({index, span, head_floats});
        head_floats += run.rows * group_size_of(op) * share_floats_of(op);
      }
    }
  }

  std::vector<Tile> tiles;       // For each head.
  std::vector<int64_t> offsets;  // Where each run's shares lie among a head's, or -1.
  int64_t head_floats = 0;
};

}  // namespace

template <>
void run(const Attend& op, Step& step, Pool& pool) {
  with_stored_type(op.cache.precision, [&]<class T>() {
    const Split split(op, step, pool.threads());
    const int64_t floats = HeadAttention<T>::scratch_floats(op);
    float* scratch = pool.scratch<float>(floats * pool.threads() + op.cache.heads * split.head_floats);
    const auto shares_of = [&](int head) { return scratch + floats * pool.threads() + head * split.head_floats; };

    const int spans = split.tiles.size(), runs = step.runs.size();
    pool.for_each(op.cache.heads * spans, [&](int tile, int thread) {
      const auto [run, span, offset] = split.tiles[tile % spans];
      const int head = tile / spans;
      HeadAttention<T>(op, step, step.runs[run], head, scratch + thread * floats)
          .attend_span(span, shares_of(head) + offset);
    });
    // Runs of one head are neighbours, so that the pages that they have in common are still in cache.
    pool.for_each(op.cache.heads * runs, [&](int tile, int thread) {
      const int run = tile % runs, head = tile / runs;
      HeadAttention<T>(op, step, step.runs[run], head, scratch + thread * floats)
          .finish(split.offsets[run] < 0 ? nullptr : shares_of(head) + split.offsets[run]);
    });
  });
}

}  // namespace greenroom::KERNEL_PATH
