// The unit that defines what `main.cu` declares.
__device__ int total = 100;
__shared__ int staged[4];

static __device__ int negate(int value) { return -value; }

static __device__ int add_staged(int value) {
  total += value;
  return value + staged[1];
}

extern __device__ int (*const operations[2])(int) = {negate, add_staged};

__device__ char other_word(int at) { return "other"[at]; }
