// A CUDA runtime client that makes the calls that nccl-tests makes, and prints the same columns.
// Values are made and checked on the host, so it has no kernels and needs no nvcc.

#include <dlfcn.h>

#include <atomic>
#include <thread>

#include "check.h"
#include "trial.h"

using enum Program::Trait;

namespace {

constexpr const char* kHeading =
    "#                                                       out-of-place                       in-place\n"
    "#       size         count      type  redop  root       time   algbw   busbw #wrong       time   algbw   busbw #wrong\n"
    "#        (B)    (elements)                              (us)  (GB/s)  (GB/s)              (us)  (GB/s)  (GB/s)\n";

class Sweep {
 public:
  explicit Sweep(const Options& options) : options_(options), barrier_(options.threads) {}

  // Called by each thread. The one that has rank 0 prints, with its own times.
  void run(std::span<const Rank> ranks) {
    unsigned seed = 0;
    for (const Program& program : options_.programs) {
      if (ranks[0].index == 0) std::printf("# Program: %s\n%s", program.name.data(), kHeading);
      // Any value of the type may be a maximum, so those inputs also suit data that only moves.
      std::vector<Operator> operators = {{"none", ncclMax}};
      if (program.has(kReduces)) operators = options_.operators;
      for (const Type& type : options_.types) {
        for (const Operator& op : operators) {
          for (size_t bytes = options_.minBytes; bytes <= options_.maxBytes; bytes *= options_.factor) {
            std::string line = row(ranks, program, type, op, bytes, seed += 2);
            if (ranks[0].index == 0) std::puts(line.c_str());
          }
        }
      }
    }
  }

  size_t wrong() const { return wrong_; }

 private:
  std::string row(std::span<const Rank> ranks, const Program& program, const Type& type,
                  const Operator& op, size_t largest, unsigned seed) {
    int all = options_.ranks();
    size_t segments = program.has(kWideInput) || program.has(kWideOutput) ? all : 1;
    size_t count = largest / type.bytes / segments, bytes = count * type.bytes * segments;
    std::string line = format("%12zu %13zu %9s %6s %5d", bytes, count, type.name.data(),
                              op.name.data(), program.has(kRooted) ? options_.root : -1);
    for (bool inPlace : {false, true}) {
      Values values{type, op.id, all, seed + inPlace};
      Trial trial{options_, program, values, count, inPlace, ranks, barrier_};
      size_t before = wrong_;
      double seconds = trial.seconds(), bandwidth = bytes / seconds / 1e9;
      std::string wrong = "N/A";
      if (!inPlace || !program.has(kNoInPlaceResult)) {
        wrong_ += trial.check();
        barrier_.arrive_and_wait();
        wrong = std::to_string(wrong_ - before);
      }
      line += format(" %10.2f %7.2f %7.2f %6s", seconds * 1e6, bandwidth,
                     bandwidth * program.busFactor(all), wrong.c_str());
    }
    return line;
  }

  template <typename... Arguments>
  static std::string format(const char* pattern, Arguments... arguments) {
    char text[128];
    std::snprintf(text, sizeof text, pattern, arguments...);
    return text;
  }

  const Options& options_;
  std::barrier<> barrier_;
  // Of all threads. The barriers keep its additions and its readings apart.
  std::atomic<size_t> wrong_ = 0;
};

}  // namespace

int main(int count, char** arguments) {
  Options options = Options::parse(count, arguments);
  // What was printed before a hang must not be lost.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  int version;
  CHECK(ncclGetVersion(&version));
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "ncclGetVersion"), &library);
  std::printf("# Library: %s\n# NCCL interface: %d, threads: %d, ranks in each: %d\n",
              library.dli_fname, version, options.threads, options.ranksPerThread);

  std::vector<Rank> ranks = createRanks(options);
  Sweep sweep(options);
  std::vector<std::thread> threads;
  for (int first = 0; first < options.ranks(); first += options.ranksPerThread) {
    threads.emplace_back([&, first] {
      CHECK(cudaSetDevice(ranks[first].device));
      sweep.run(std::span(ranks).subspan(first, options.ranksPerThread));
    });
  }
  for (std::thread& thread : threads) thread.join();
  destroyRanks(ranks, options);

  std::printf("# Out of bounds values : %zu %s\n", sweep.wrong(), sweep.wrong() ? "FAILED" : "OK");
  return sweep.wrong() ? EXIT_FAILURE : EXIT_SUCCESS;
}
