// The inner loops of error feedback, which csrc/feedback.cpp explains. A lane is a column.
#pragma once

#include "quantise.h"

namespace tokenmill {
namespace {

void add_products(Square& sum, const Square* left, const Square* right, int count) {
  constexpr int R = 4, V = kAccumulators >= 16 ? 4 : 2;
  for (const Square* end = left + count; left < end; left++, right++) {
    const int next = left + 1 < end;  // Those squares are prefetched.
    for (int column = 0; column < kRotation; column += V * kLanes) {
      for (int row = 0; row < kRotation; row += R) {
        Floats sums[R][V];
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
          sums[r][v] = load(&sum.at[row + r][column + v * kLanes]);
        }
        for (int first = 0; first < kRotation; first += kRotation / R) {
          for (int i = 0; column == 0 && i < kRotation; i += kPanel) {
            __builtin_prefetch(&left[next].at[row + first * R / kRotation][i], 0, 2);
            __builtin_prefetch(&right[next].at[row + first * R / kRotation][i], 0, 2);
          }
          _Pragma("GCC unroll 2") for (int k = first; k < first + kRotation / R; k++) {
            UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
              Floats values = load(&right->at[k][column + v * kLanes]);
              sums[r][v] = fma(splat(left->at[k][row + r]), values, sums[r][v]);
            }
          }
        }
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
          store(&sum.at[row + r][column + v * kLanes], sums[r][v]);
        }
      }
    }
  }
}

// Looks for the grid on which a group, rounded with feedback, costs least. Each grid gives codes,
// and is then judged by the scale and offset that suit those codes best.
class GridSearch {
 public:
  GridSearch(const Square& factor, const Floats* weights) : factor_(factor), weights_(weights) {
    Floats overlap{};
    for (int k = 0; k < kRotation; k++) {
      Floats weight = weights[k];
      float one = 1;
      for (int j = k + 1; j < kRotation; j++) {
        weight = fma(splat(factor.at[k][j]), weights[j], weight), one += factor.at[k][j];
      }
      spread_[k] = weight, ones_[k] = one;
      overlap += weight * (factor.at[k][k] * one), ones_norm_ += factor.at[k][k] * one * one;
    }
    mean_ = overlap / ones_norm_;
    for (int k = 0; k < kRotation; k++) {
      spread_[k] -= mean_ * ones_[k];
      spread_norm_ += spread_[k] * spread_[k] * factor.at[k][k];
    }
    best_ = {Floats{}, mean_, kMost};
  }

  // Cuts from -3% to 7% off each end of the weights' range, and then moves the best grid's ends by
  // parts of a step. Three times as many trials would gain under 1%.
  void run() {
    Floats low = splat(kInfinity), high = -low;
    for (int k = 0; k < kRotation; k++) low = min(low, weights_[k]), high = max(high, weights_[k]);
    const Grid whole{(high - low) / kMost, low, kMost};
    auto cut = [](int n) { return (-0.03f + 0.1f * (n % 16 + 0.5f) / 16) * kMost; };
    for (int first = 0; first < 16; first += kTrials) {
      attempt([&](int t) { return narrowed(whole, cut(first + t), cut(5 * (first + t) + 3)); });
    }
    static constexpr float kBelow[kTrials] = {0, 1, -1, 0, 0, 0.7f, -0.7f, 0.7f};
    static constexpr float kAbove[kTrials] = {0, 0, 0, 1, -1, 0.7f, -0.7f, -0.7f};
    for (float reach = 0.2f; reach >= 0.1f; reach /= 2) {
      attempt([&](int t) { return narrowed(best_, kBelow[t] * reach, kAbove[t] * reach); });
    }
  }

  Grid best() const { return best_; }
  const Floats* codes() const { return codes_; }

 private:
  static constexpr int kTrials = 8;  // At once, since each is one long chain of latencies.
  static constexpr float kMost = 15;

  // By so many steps at each end.
  static Grid narrowed(const Grid& grid, float below, float above) {
    return {grid.scale * (1 - (below + above) / kMost), grid.offset + grid.scale * below, kMost};
  }

  // Tries `grid(0)` to `grid(kTrials - 1)`.
  template <class Grids>
  void attempt(Grids grid) {
    Grid grids[kTrials];
    Floats errors[kRotation][kTrials], inverse[kTrials];
    Floats squares[kTrials] = {}, with_ones[kTrials] = {}, with_spread[kTrials] = {};
    for (int t = 0; t < kTrials; t++) grids[t] = grid(t), inverse[t] = grids[t].inverse();
    for (int k = kRotation - 1; k >= 0; k--) {
      Floats wanted[kTrials];
      UNROLL for (int t = 0; t < kTrials; t++) wanted[t] = weights_[k];
      for (int j = kRotation - 1; j > k; j--) {
        UNROLL for (int t = 0; t < kTrials; t++) {
          wanted[t] = fma(splat(factor_.at[k][j]), errors[j][t], wanted[t]);
        }
      }
      const float cost = factor_.at[k][k];
      UNROLL for (int t = 0; t < kTrials; t++) {
        Floats got = grids[t].decode(grids[t].nearest(wanted[t], inverse[t]));
        Floats miss = wanted[t] - got, costly = miss * cost;
        errors[k][t] = weights_[k] - got;
        squares[t] = fma(costly, miss, squares[t]);
        with_ones[t] = fma(costly, splat(ones_[k]), with_ones[t]);
        with_spread[t] = fma(costly, spread_[k], with_spread[t]);
      }
    }
    for (int t = 0; t < kTrials; t++) {
      // Least squares: the rounded weights may shift, and stretch about their mean.
      Floats shift = with_ones[t] / ones_norm_, left = squares[t] - shift * with_ones[t];
      Floats overlap = with_spread[t] - left, norm = spread_norm_ - with_spread[t] - overlap;
      Floats stretch = norm > spread_norm_ * 0.25f ? overlap / norm : Floats{};
      Floats loss = left - stretch * overlap;
      Floats offset = mean_ + (grids[t].offset + shift - mean_) * (1 + stretch);
      auto better = loss < least_;
      least_ = better ? loss : least_;
      best_.scale = better ? grids[t].scale * (1 + stretch) : best_.scale;
      best_.offset = better ? offset : best_.offset;
      for (int k = 0; k < kRotation; k++) {
        codes_[k] = better ? grids[t].nearest(weights_[k] - errors[k][t], inverse[t]) : codes_[k];
      }
    }
  }

  const Square& factor_;
  const Floats* weights_;
  // U times a vector of ones, and U times the weights less their mean. Means and norms are under D.
  float ones_[kRotation], ones_norm_ = 0;
  Floats spread_[kRotation], spread_norm_{}, mean_;
  Grid best_;
  Floats least_ = splat(kInfinity), codes_[kRotation] = {};
};

// `errors` comes with U times the errors of the groups so far, and leaves with this group's own.
void quantise_group(const Quantising& panel, int group, const Square& factor, Square& errors,
                    int first_column) {
  constexpr Coding kCoding = rotated_coding(4, kRotation);
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    // `moved` is where the weights would best be if they needed no rounding.
    Floats weights[kRotation], moves[kRotation], moved[kRotation];
    load_group(panel.source, panel.depth, panel.input_scales, kCoding, group, lane, weights);
    for (int k = kRotation - 1; k >= 0; k--) {
      Floats move = load(&errors.at[k][first_column + lane]);
      for (int j = kRotation - 1; j > k; j--) move = fma(splat(-factor.at[k][j]), moves[j], move);
      moves[k] = move, moved[k] = weights[k] + move;
    }

    GridSearch search(factor, moved);
    search.run();
    Grid grid = search.best().in_halves();
    store_group(panel.to, panel.depth, kCoding, group, lane, grid, search.codes());
    for (int k = 0; k < kRotation; k++) {
      store(&errors.at[k][first_column + lane], weights[k] - grid.decode(search.codes()[k]));
    }
  }
}

}  // namespace
}  // namespace tokenmill
