// Cuts an indexer's work, and that of attention over entries, into tasks.
#pragma once

#include <vector>

#include "machine.h"
#include "step.h"

namespace tokenmill {

// The space that they run in, one op at a time.
class EntryRunner {
 public:
  void run(Machine machine, const Indexer& op, const std::vector<Span>& spans);
  void run(Machine machine, const EntryAttention& op, const std::vector<Span>& spans);

 private:
  std::vector<EntryTask> tiles_, tasks_;
  std::vector<float> results_;
};

}  // namespace tokenmill
