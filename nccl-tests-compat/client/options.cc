#include "options.h"

#include <unistd.h>

#include <charconv>

namespace {

constexpr const char* kUsage = R"(usage: PROGRAM_perf [FLAGS], or nccl-client [FLAGS] PROGRAM...
  -t THREADS  -g RANKS_PER_THREAD  -b MIN_BYTES  -e MAX_BYTES  -f FACTOR
  -w WARM_UPS  -n ITERATIONS  -m CALLS_PER_GROUP  -G GRAPH_LAUNCHES
  -d TYPE|all  -o OPERATOR|all  -r ROOT  -u MISALIGNMENT  -R 0|1|2 (none, buffers, windows))";

// A whole number, which may end in K, M or G.
size_t number(char flag, std::string_view text, size_t least, size_t most = 1 << 20) {
  size_t value = 0, unit = std::string_view("KMG").find(text.empty() ? ' ' : text.back()) + 1;
  const char* end = text.data() + text.size() - (unit > 0);
  auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end || value > most >> 10 * unit ||
      value << 10 * unit < least) {
    fail(std::string{'-', flag} + " takes a number from " + std::to_string(least) + " to " +
         std::to_string(most));
  }
  return value << 10 * unit;
}

template <typename T>
std::vector<T> oneOrAll(const std::vector<T>& all, std::string_view name) {
  return name == "all" ? all : std::vector{named(all, name)};
}

}  // namespace

Options Options::parse(int count, char** arguments) {
  Options options;
  options.types = {named(kTypes, "float")};
  options.operators = {named(kOperators, "sum")};
  constexpr size_t kMostBytes = size_t(1) << 40;
  for (int flag; (flag = getopt(count, arguments, "t:g:b:e:f:w:n:m:G:d:o:r:u:R:")) != -1;) {
    switch (flag) {
      case 't': options.threads = number(flag, optarg, 1, 256); break;
      case 'g': options.ranksPerThread = number(flag, optarg, 1, 256); break;
      case 'b': options.minBytes = number(flag, optarg, 1, kMostBytes); break;
      case 'e': options.maxBytes = number(flag, optarg, 1, kMostBytes); break;
      case 'f': options.factor = number(flag, optarg, 2); break;
      case 'w': options.warmUps = number(flag, optarg, 0); break;
      case 'n': options.iterations = number(flag, optarg, 1); break;
      case 'm': options.callsPerGroup = number(flag, optarg, 1); break;
      case 'G': options.graphLaunches = number(flag, optarg, 0); break;
      case 'd': options.types = oneOrAll(kTypes, optarg); break;
      case 'o': options.operators = oneOrAll(kOperators, optarg); break;
      case 'r': options.root = number(flag, optarg, 0); break;
      case 'u': options.misalignment = number(flag, optarg, 0); break;
      case 'R': options.registration = number(flag, optarg, kNone, kWindow); break;
      default: fail(kUsage);
    }
  }

  std::vector<std::string_view> names(arguments + optind, arguments + count);
  std::string_view self = arguments[0], suffix = "_perf";
  self.remove_prefix(self.rfind('/') + 1);
  if (self.ends_with(suffix)) names.push_back(self.substr(0, self.size() - suffix.size()));
  for (std::string_view name : names) options.programs.push_back(named(kPrograms, name));
  if (options.programs.empty()) fail(kUsage);
  if (options.minBytes > options.maxBytes) fail("-b is above -e");
  if (options.root >= options.ranks()) fail("-r is not one of the ranks");
  return options;
}
