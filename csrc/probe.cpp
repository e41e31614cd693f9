// What this build and this processor can do. The one source that is compiled for the baseline alone.

#define GV_PUBLIC extern "C" __attribute__((visibility("default")))

// 0 for the baseline, 1 for AVX2, 2 for AVX-512.
GV_PUBLIC int widest_instruction_set() {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 2 : 1;
#else
    return 0;
#endif
}

GV_PUBLIC int has_openmp() {
#if defined(GV_LIBGOMP)
    return 1;
#else
    return 0;
#endif
}

GV_PUBLIC unsigned source_checksum() { return GV_CHECKSUM; }
