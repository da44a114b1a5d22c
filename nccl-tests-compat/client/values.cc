#include "values.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace {

// Inputs repeat after this many elements. It is prime, so that misplaced data does not line up.
constexpr size_t kPeriod = 1021;

template <typename T>
Type describe(std::string_view name, ncclDataType_t id, unsigned exact) {
  // CUDA's small floats convert through float.
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  auto store = [](double value, void* to) {
    T element(static_cast<Wide>(value));
    std::memcpy(to, &element, sizeof element);
  };
  auto load = [](const void* from) {
    T element;
    std::memcpy(static_cast<void*>(&element), from, sizeof element);
    return static_cast<double>(static_cast<Wide>(element));
  };
  return {name, id, sizeof(T), !std::is_integral_v<T>, exact, store, load};
}

template <typename Value>
Bytes period(const Type& type, size_t count, Value value) {
  Bytes bytes(std::min(count, kPeriod) * type.bytes);
  for (size_t at = 0; at * type.bytes < bytes.size(); at++) {
    type.store(value(at), &bytes[at * type.bytes]);
  }
  return bytes;
}

}  // namespace

const std::vector<Type> kTypes = {
    describe<int8_t>("int8", ncclInt8, 127),
    describe<uint8_t>("uint8", ncclUint8, 254),
    describe<int32_t>("int32", ncclInt32, 1 << 30),
    describe<uint32_t>("uint32", ncclUint32, 1 << 30),
    describe<int64_t>("int64", ncclInt64, 1 << 30),
    describe<uint64_t>("uint64", ncclUint64, 1 << 30),
    describe<__half>("half", ncclFloat16, 2048),
    describe<float>("float", ncclFloat32, 1 << 24),
    describe<double>("double", ncclFloat64, 1 << 30),
    describe<__nv_bfloat16>("bfloat16", ncclBfloat16, 256),
    describe<__nv_fp8_e4m3>("f8e4m3", ncclFloat8e4m3, 16),
    describe<__nv_fp8_e5m2>("f8e5m2", ncclFloat8e5m2, 8),
};

const std::vector<Operator> kOperators = {{"sum", ncclSum}, {"prod", ncclProd},
                                          {"max", ncclMax}, {"min", ncclMin},
                                          {"avg", ncclAvg}, {"mulsum", kPreMulSum}};

// How many ranks contribute to one element. With more than the type can count, they take turns.
int Values::terms() const {
  if (op == ncclMax || op == ncclMin) return ranks;
  return std::min<unsigned>(ranks, op == ncclProd ? 2 : type.exact / 4);
}

double Values::element(int rank, size_t index) const {
  index %= kPeriod;
  if (int((rank + index) % ranks) >= terms()) return op == ncclProd ? 1 : 0;
  unsigned largest = type.exact / terms() / 2;
  if (op == ncclProd) largest = unsigned(std::sqrt(type.exact));
  if (op == ncclMax || op == ncclMin) largest = type.exact;
  uint64_t hash = (uint64_t(seed) << 32 | uint64_t(rank) << 16 | index) * 0x9e3779b97f4a7c15;
  return double(1 + ((hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 >> 32) % largest);
}

double Values::reduced(size_t index) const {
  auto term = [&](int rank) { return element(rank, index) * (op == kPreMulSum ? scalar(rank) : 1); };
  double result = term(0);
  for (int rank = 1; rank < ranks; rank++) {
    switch (op) {
      case ncclProd: result *= term(rank); break;
      case ncclMax: result = std::max(result, term(rank)); break;
      case ncclMin: result = std::min(result, term(rank)); break;
      default: result += term(rank);
    }
  }
  return op == ncclAvg ? result / ranks : result;
}

// Relative. Only an average rounds, and only if 1/n does: in that, and in each product and sum.
double Values::tolerance() const {
  bool rounds = op == ncclAvg && type.isFloat && (ranks & (ranks - 1)) != 0;
  return rounds ? (terms() + 2.0) / type.exact : 0;
}

Bytes Values::input(int rank, size_t count) const {
  Bytes first = period(type, count, [&](size_t at) { return element(rank, at); });
  Bytes all(count * type.bytes);
  for (size_t at = 0; at < all.size(); at += first.size()) {
    std::memcpy(&all[at], first.data(), std::min(first.size(), all.size() - at));
  }
  return all;
}

size_t Values::countWrong(const unsigned char* output, size_t count, std::optional<int> source,
                          size_t start) const {
  Bytes expected = period(type, count, [&](size_t at) {
    return source ? element(*source, start + at) : reduced(start + at);
  });
  size_t wrong = 0;
  for (size_t done = 0; done < count; done += kPeriod) {
    const unsigned char* actual = output + done * type.bytes;
    size_t bytes = std::min(kPeriod, count - done) * type.bytes;
    if (std::memcmp(actual, expected.data(), bytes) == 0) continue;
    for (size_t at = 0; at < bytes; at += type.bytes) {
      double got = type.load(actual + at), wanted = type.load(&expected[at]);
      // Written so that a NaN is wrong.
      wrong += !(std::abs(got - wanted) <= wanted * tolerance());
    }
  }
  return wrong;
}
