// All of opreg's inline PTX. With it no kernel needs a CUDA header, and most of a compile's time goes with them.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct half { u16 bits; };
struct bfloat16 { u16 bits; };

inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Round two floats to nearest even, and put them in the low and high half of a word.
inline u32 round_two(half, float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(word) : "f"(low), "f"(high));
#endif
  return word;
}

inline u32 round_two(bfloat16, float low, float high) {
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

// A kernel that is launched early overlaps its start, and its index arithmetic, with the end of the kernel before
// it. It must come here before it touches global memory. The next kernel may then start early in turn.
inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Left to itself, the compiler splits some of these into four.
inline void store_16_bytes(uint4* address, const u32* words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The block's one T in shared memory.
template <class T> T& shared() {
  __shared__ T instance;
  return instance;
}

// Clusters exist from compute capability 9.0 on, and no schedule asks for one before that.

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Counts the bytes that other blocks of the cluster send. Unlike `cluster_sync`, waiting on it does not also wait for
// the thread's stores to global memory.
struct Mailbox {
  u64 state;

  // One thread opens it, before a `cluster_sync`.
  void open() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)) : "memory");
  }
  // One thread does this for each delivery.
  void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Stores `value` at `place` in the block of that rank, and counts it in that block's copy of this mailbox.
  void send(int rank, float* place, float value) {
    asm volatile(
        "{ .reg .u32 place, box; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [place], %3, [box]; }"
        ::"r"(shared_address(place)), "r"(shared_address(this)), "r"(rank), "f"(value) : "memory");
  }
  // Waits for a delivery. They are numbered from 0.
  void wait(int delivery) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(shared_address(this)), "r"(delivery & 1) : "memory");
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
