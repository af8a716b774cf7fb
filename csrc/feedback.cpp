// Errors e in a column's weights cost e'He, where the Hessian H sums x x' over the rows x. With
// H = U'DU, and U unit upper triangular, that is the sum of D[k] * (e[k] + U[k][j > k] e[j])^2. So
// from the last input to the first, each weight is rounded to make its own term small.
#include "feedback.h"

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

constexpr int kSide = kRotation;

// The squares of one strip of columns lie together, since products run down two strips.
class Squares {
 public:
  Squares(int rows, int columns) : rows_(rows), squares_(size_t(rows) * columns) {}
  Square& operator()(int row, int column) { return squares_[size_t(column) * rows_ + row]; }

 private:
  int rows_;
  std::vector<Square> squares_;
};

// Only the upper triangle.
Squares hessian(Machine machine, const Activations& x, const std::vector<int>& groups) {
  constexpr int kBatch = 4;  // Squares of rows at a time.
  const int size = int(groups.size());
  Squares sums(size, size), batch(kBatch, size);
  for (int first = 0; first < x.rows; first += kBatch * kSide) {
    const int rows = std::min(kBatch * kSide, x.rows - first), count = ceil_div(rows, kSide);
    machine.pool.run(size, [&](int strip) {
      const int column = groups[strip] * kSide, width = std::min(kSide, x.depth - column);
      for (int row = 0; row < count * kSide; row++) {
        float* to = batch(row / kSide, strip).at[row % kSide];
        std::fill_n(to, kSide, 0.f);
        if (row >= rows) continue;
        const float* from = x.values + size_t(first + row) * x.depth + column;
        const float scale = x.row_scales[first + row], *scales = x.column_scales + column;
        for (int i = 0; i < width; i++) to[i] = from[i] * scale * scales[i];
        machine.kernels.rotate(to, kSide);
      }
    });
    machine.pool.run(size * size, [&](int task) {
      int j = task / size, i = task % size;
      if (i <= j) machine.kernels.add_products(sums(i, j), &batch(0, i), &batch(0, j), count);
    });
  }
  machine.pool.run(size, [&](int strip) {
    Square roots{};
    for (int i = 0; i < kSide; i++) {  // Any damping will do for padding.
      roots.at[i][i] = std::sqrt(x.damping[std::min(groups[strip] * kSide + i, x.depth - 1)]);
      machine.kernels.rotate(roots.at[i], kSide);
    }
    machine.kernels.add_products(sums(strip, strip), &roots, &roots, 1);
  });
  return sums;
}

// Finishes a square of Cholesky's factor, given the diagonal one of its rows, which it may be.
void eliminate(Square& square, const Square& diagonal) {
  for (int k = 0; k < kSide; k++) {
    float row[kSide];
    std::copy_n(square.at[k], kSide, row);
    for (int m = 0; m < k; m++) {
      for (int j = 0; j < kSide; j++) row[j] -= diagonal.at[m][k] * square.at[m][j];
    }
    float pivot = &square == &diagonal ? std::sqrt(row[k]) : diagonal.at[k][k];
    for (int j = 0; j < kSide; j++) square.at[k][j] = row[j] / pivot;
  }
}

// Leaves U in the diagonal squares, with D in place of its ones, and U' below them.
bool factorise(Machine machine, Squares& h, int size) {
  for (int i = 0; i < size; i++) {
    machine.pool.run(size - i, [&](int task) {
      Square known{}, &square = h(i, i + task);
      machine.kernels.add_products(known, &h(0, i), &h(0, i + task), i);
      for (int k = 0; k < kSide; k++) {
        for (int j = 0; j < kSide; j++) square.at[k][j] -= known.at[k][j];
      }
      if (task == 0) eliminate(square, square);
    });
    Square& diagonal = h(i, i);
    machine.pool.run(size - i - 1, [&](int task) {
      Square &square = h(i, i + 1 + task), &mirror = h(i + 1 + task, i);
      eliminate(square, diagonal);
      for (int k = 0; k < kSide; k++) {
        for (int j = 0; j < kSide; j++) mirror.at[j][k] = square.at[k][j] / diagonal.at[k][k];
      }
    });
    for (int k = 0; k < kSide; k++) {
      float pivot = diagonal.at[k][k];
      if (!std::isnormal(pivot * pivot)) return false;
      for (int j = k + 1; j < kSide; j++) diagonal.at[k][j] /= pivot;
      diagonal.at[k][k] = pivot * pivot;
    }
  }
  return true;
}

}  // namespace

std::vector<float> row_squares(Machine machine, const Activations& x) {
  std::vector<float> sums(x.rows);
  machine.pool.run(x.rows, [&](int row) {
    const float* values = x.values + size_t(row) * x.depth;
    float lanes[kPanel] = {};
    for (int at = 0; at < x.depth; at += kPanel) {
      for (int i = 0; i < kPanel; i++) lanes[i] += values[at + i] * values[at + i];
    }
    for (float lane : lanes) sums[row] += lane;
  });
  return sums;
}

std::vector<float> column_squares(Machine machine, const Activations& x) {
  constexpr int kColumns = 1024;
  std::vector<float> sums(x.depth);
  machine.pool.run(ceil_div(x.depth, kColumns), [&](int task) {
    const int first = task * kColumns, count = std::min(kColumns, x.depth - first);
    for (int row = 0; row < x.rows; row++) {
      const float *values = x.values + size_t(row) * x.depth + first, scale = x.row_scales[row];
      for (int i = 0; i < count; i++) sums[first + i] += (values[i] * scale) * (values[i] * scale);
    }
  });
  return sums;
}

bool quantise_with_feedback(Machine machine, const Activations& x, const std::vector<int>& groups,
                            const std::vector<Quantising>& panels) {
  constexpr int kPanels = kSide / kPanel;
  const int size = int(groups.size()), count = int(panels.size());
  Squares factor = hessian(machine, x, groups);
  if (!factorise(machine, factor, size)) return false;
  machine.pool.run(ceil_div(count, kPanels), [&](int task) {
    Squares errors(size, 1);
    for (int i = size - 1; i >= 0; i--) {
      Square& own = errors(i, 0);
      machine.kernels.add_products(own, &factor(i, i) + 1, &own + 1, size - 1 - i);
      for (int p = task * kPanels; p < std::min(count, (task + 1) * kPanels); p++) {
        machine.kernels.quantise_group(panels[p], groups[i], factor(i, i), own,
                                       p % kPanels * kPanel);
      }
    }
  });
  return true;
}

}  // namespace tokenmill
