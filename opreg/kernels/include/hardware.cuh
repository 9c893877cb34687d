// opreg's inline PTX, but for wgmma.cuh. With it no kernel needs a CUDA header, and those would take most of a compile's time.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct half { u16 bits; };
struct bfloat16 { u16 bits; };
struct float8_e4m3 { unsigned char bits; };
struct float8_e5m2 { unsigned char bits; };

inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two floats to nearest even, and packs them into the low and high half of a word.
inline u32 round_pair(half, float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(word) : "f"(low), "f"(high));
#endif
  return word;
}

inline u32 round_pair(bfloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
#else
  auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// fp8 conversions need compute capability 8.9. `round_pair` fills the low two bytes of a word, and saturates at the largest
// finite value. `fp8_to_halves` reads two bytes, and `fp8_to_float` the low one.
#define FP8_CONVERSIONS(T, name) \
  inline u32 round_pair(T, float low, float high) { \
    u16 pair; \
    asm("cvt.rn.satfinite." name ".f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high)); \
    return pair; \
  } \
  inline u32 fp8_to_halves(T, u16 bits) { \
    u32 halves; \
    asm("cvt.rn.f16x2." name " %0, %1;" : "=r"(halves) : "h"(bits)); \
    return halves; \
  } \
  inline float fp8_to_float(T, u16 bits) { return half_to_float(fp8_to_halves(T{}, bits)); }
FP8_CONVERSIONS(float8_e4m3, "e4m3x2")
FP8_CONVERSIONS(float8_e5m2, "e5m2x2")
#undef FP8_CONVERSIONS

// a · b + c on a type's bits, rounded once. A word of a half type is a pair.
inline u32 fma_bits(half, u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

inline u32 fma_bits(bfloat16, u32 a, u32 b, u32 c) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  auto of_high = [](u32 a, u32 b, u32 c) {
    return fmaf(__uint_as_float(a & 0xffff0000u), __uint_as_float(b & 0xffff0000u), __uint_as_float(c & 0xffff0000u));
  };
  return round_pair(bfloat16{}, of_high(a << 16, b << 16, c << 16), of_high(a, b, c));
#endif
}

inline u32 fma_bits(float, u32 a, u32 b, u32 c) {
  return __float_as_uint(fmaf(__uint_as_float(a), __uint_as_float(b), __uint_as_float(c)));
}

// a & mask | bits, in one instruction. With two constants the compiler would make it two.
inline u32 and_or(u32 a, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}

// The larger of each pair of elements in two words. As in `fmaxf`, a NaN loses to any number.
inline u32 max_bits(half, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return round_pair(half{}, fmaxf(half_to_float(a), half_to_float(b)), fmaxf(half_to_float(a >> 16), half_to_float(b >> 16)));
#endif
}

inline u32 max_bits(float, u32 a, u32 b) { return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b))); }

inline u32 max_bits(bfloat16, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return max_bits(0.f, a << 16, b << 16) >> 16 | max_bits(0.f, a & 0xffff0000u, b & 0xffff0000u) & 0xffff0000u;
#endif
}

// Waits for the stream's previous kernel, under programmatic dependent launch (PDL), and lets the next one start. With
// PDL a kernel's launch and index arithmetic overlap the end of the previous kernel, so every thread must call this
// before it touches global memory. Only what is older than a previous kernel that has called it too may be read sooner.
//
// The compiler would sink that arithmetic below the wait. So pass the `addresses` that it yields: the wait is made to
// depend on them, by a test that they are not all null. At least one must not be.
template <class... T> void pdl_wait(const T*... addresses) {
#if __CUDA_ARCH__ >= 900
  const u64 any = (u64(addresses) | ... | (sizeof...(T) == 0));
  asm volatile("{ .reg .pred p; setp.ne.u64 p, %0, 0; @p griddepcontrol.wait; }" ::"l"(any) : "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A predicated load of BYTES, up to 16, into `words`. With an `if` around each load, the compiler would move its first
// use into the branch too, and the loads would wait for one another.
template <int BYTES> void load_if(bool predicate, const void* address, u32* words) {
#define PREDICATED(load, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " load "; }" : __VA_ARGS__ : "r"(u32(predicate)), "l"(address))
  if constexpr (BYTES == 1) PREDICATED("%1, 0; @p ld.global.u8 %0, [%2]", "+r"(words[0]));
  if constexpr (BYTES == 2) PREDICATED("%1, 0; @p ld.global.u16 %0, [%2]", "+r"(words[0]));
  if constexpr (BYTES == 4) PREDICATED("%1, 0; @p ld.global.u32 %0, [%2]", "+r"(words[0]));
  if constexpr (BYTES == 8) PREDICATED("%2, 0; @p ld.global.v2.u32 {%0, %1}, [%3]", "+r"(words[0]), "+r"(words[1]));
  if constexpr (BYTES == 16) {
    PREDICATED("%4, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%5]", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
  }
#undef PREDICATED
}

// `load_if` for 16 bytes that no thread reads again. They stay out of the L1, and the L2 fetches their 256 bytes at once.
inline void load_once_if(bool predicate, const void* address, u32* words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "r"(u32(predicate)), "l"(address));
}

template <int BYTES> void store_if(bool predicate, void* address, const u32* words) {
#define PREDICATED(store, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " store "; }" ::"r"(u32(predicate)), "l"(address), __VA_ARGS__ : "memory")
  if constexpr (BYTES == 1) PREDICATED("st.global.u8 [%1], %2", "r"(words[0]));
  if constexpr (BYTES == 2) PREDICATED("st.global.u16 [%1], %2", "r"(words[0]));
  if constexpr (BYTES == 4) PREDICATED("st.global.u32 [%1], %2", "r"(words[0]));
  if constexpr (BYTES == 8) PREDICATED("st.global.v2.u32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
  if constexpr (BYTES == 16) {
    PREDICATED("st.global.v4.u32 [%1], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
#undef PREDICATED
}

inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The block's one T in static shared memory.
template <class T> T& shared() {
  __shared__ T instance;
  return instance;
}

// The launch's `shared_bytes` of dynamic shared memory, as a T.
template <class T> T& dynamic_shared() {
  extern __shared__ __align__(1024) uint4 memory[];
  return *reinterpret_cast<T*>(memory);
}

// A named barrier for `threads` threads of the block, in whole warps. Barrier 0 is `__syncthreads`.
inline void named_barrier_sync(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

inline bool named_barrier_any(int barrier, int threads, bool value) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(value)) : "memory");
  return __any_sync(~0u, any);  // this tells the compiler that the result is uniform across the warp
}

// Thread block clusters, and the mbarrier operations below, need compute capability 9.0.

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// Orders nothing but `MBarrier::init`, and so does not wait for the thread's accesses to global memory.
inline void cluster_sync_relaxed() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Where `pointer`, into this block's shared memory, points in that of the block `rank`.
template <class T> T* in_block(int rank, T* pointer) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Hides a value's origin from the optimizer. `value + constant` then stays a sum, which is free in an address.
inline u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// An mbarrier: a barrier in shared memory, at which some threads arrive and others wait.
struct MBarrier {
  u64 state;

  // One thread initialises it, before the block or the cluster synchronises.
  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive(int count = 1) { asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory"); }
  // Arrives once this thread's earlier `cp_async` copies have completed.
  void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives, and keeps the phase open until `store_async` has delivered this many bytes.
  void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Keeps the phase open until this many more bytes have been delivered, without arriving.
  void expect_tx(int bytes) { asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory"); }
  // Stores `value` at `address` in the distributed shared memory of the block `rank`, and counts the bytes at that
  // block's barrier. Unlike `cluster_sync`, this does not also wait for the thread's stores to global memory.
  void store_async(int rank, float* address, float value) {
    asm volatile(
        "{ .reg .u32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [bar]; }"
        ::"r"(shared_address(address)), "r"(shared_address(this)), "r"(rank), "f"(value) : "memory");
  }
  void store_async(int rank, uint4* address, uint4 value) {
    asm volatile(
        "{ .reg .u32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [bar]; }"
        ::"r"(shared_address(address)), "r"(shared_address(this)), "r"(rank), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
        : "memory");
  }
  // `arrive_expect_tx` at the barrier of the block `rank`, for when only the sender knows how many bytes will come.
  void arrive_expect_tx_at(int rank, int bytes) {
    asm volatile("{ .reg .u32 bar; mapa.shared::cluster.u32 bar, %0, %1; mbarrier.arrive.expect_tx.shared::cluster.b64 _, [bar], %2; }"
                 ::"r"(shared_address(this)), "r"(rank), "r"(bytes) : "memory");
  }
  // Waits until a phase completes. Phases are numbered from 0, and phase -1 is always complete.
  void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Tensor cores, from compute capability 8.0 on.

// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane l points to row l % 8 of matrix l / 8.
template <bool TRANSPOSED> void ldmatrix(u32 (&words)[4], const void* row) {
#define LDMATRIX(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix to `accumulator`.
#define MMA_SYNC(T, name) \
  inline void mma_sync(T, float (&accumulator)[4], const u32 (&a)[4], u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
MMA_SYNC(half, "f16")
MMA_SYNC(bfloat16, "bf16")
#undef MMA_SYNC

// The rest is for Hopper alone.

// Starts to copy 16 bytes to shared memory, bypassing the L1. It writes zeros unless `predicate`.
inline void cp_async(void* to, const void* from, bool predicate) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(predicate ? 16 : 0) : "memory");
}
// The same for bytes that are read only once. The L2 evicts them first, and so keeps code and indices.
inline void cp_async_evict_first(void* to, const void* from, bool predicate) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               ::"r"(shared_address(to)), "l"(from), "r"(predicate ? 16 : 0), "l"(policy) : "memory");
}
// Closes a group of this thread's copies. `cp_async_wait` waits for all groups but the latest PENDING.
inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Describes a tensor of 16-bit elements to the Tensor Memory Accelerator (TMA), which copies a *box* of it with one
// instruction. It has four dimensions, the contiguous one first. In shared memory a box has the 128-byte swizzle.
struct alignas(128) TensorMap {
  u32 words[32];

  // A warp builds the map in `scratch`, which is shared memory, and stores it here. The strides are in bytes.
  void build(TensorMap& scratch, const void* data, const i64 (&sizes)[4], const i64 (&strides)[3], const i64 (&box)[4]) {
    const u64 at = shared_address(&scratch);
    scratch.words[threadIdx.x % 32] = 0;
    __syncwarp();
#define REPLACE(field, operands, ...) asm volatile("tensormap.replace.tile." field " [%0], " operands ";" ::"l"(at), __VA_ARGS__ : "memory")
#define FIELD(name, bits) #name ".shared::cta.b1024.b" #bits
#define DIMENSION(d) \
  REPLACE(FIELD(global_dim, 32), #d ", %1", "r"(u32(sizes[d]))); \
  REPLACE(FIELD(box_dim, 32), #d ", %1", "r"(u32(box[d]))); \
  REPLACE(FIELD(element_stride, 32), #d ", %1", "r"(1));
#define STRIDE(d) REPLACE(FIELD(global_stride, 64), #d ", %1", "l"(strides[d]));
    if (threadIdx.x % 32 == 0) {
      constexpr int HIGHEST_DIMENSION = 3, UINT16 = 1, SWIZZLE_128 = 3;
      REPLACE(FIELD(global_address, 64), "%1", "l"(data));
      REPLACE(FIELD(rank, 32), "%1", "n"(HIGHEST_DIMENSION));
      DIMENSION(0) DIMENSION(1) DIMENSION(2) DIMENSION(3) STRIDE(0) STRIDE(1) STRIDE(2)
      REPLACE(FIELD(elemtype, 32), "%1", "n"(UINT16));
      REPLACE(FIELD(swizzle_mode, 32), "%1", "n"(SWIZZLE_128));
    }
#undef STRIDE
#undef DIMENSION
#undef FIELD
#undef REPLACE
    __syncwarp();
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 ::"l"(this), "l"(at) : "memory");
  }

  // A thread must call this before its first `load_async`: the TMA may have cached an earlier map at this address.
  void acquire() const { asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(this) : "memory"); }

  // Starts to copy the box at these coordinates, with zeros outside the tensor, and counts its bytes at `barrier`.
  void load_async(void* to, MBarrier& barrier, int x, int y, int z, int w) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(shared_address(to)), "l"(this), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
  }
};

// Sixteen bytes of global memory as one atomic access, which other blocks may race with. It orders nothing else.
inline void store_relaxed(void* address, u64 low, u64 high) {
  asm volatile("{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.gpu.global.b128 [%0], both; }" ::"l"(address), "l"(low), "l"(high) : "memory");
}
inline void load_relaxed(const void* address, u64& low, u64& high) {
  asm volatile("{ .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }" : "=l"(low), "=l"(high) : "l"(address) : "memory");
}

// Adds four floats to global memory, atomically and without waiting.
inline void red_add_v4(float* to, const float* terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3]) : "memory");
}

// Makes this thread's plain stores to shared memory visible to wgmma, which reads through the async proxy.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The reverse of `ldmatrix`.
template <bool TRANSPOSED = false> void stmatrix(void* row, const u32* words) {
#define STMATRIX(how) \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory")
  if constexpr (TRANSPOSED) STMATRIX(".trans");
  else STMATRIX("");
#undef STMATRIX
}

// A producer warpgroup gives up registers, and a consumer waits to take them. COUNT is the new number for each thread.
template <int COUNT> void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
