/* The little that differs between x86-64 and 64-bit Arm.
 *
 * Kernels run with denormal numbers flushed to zero, as they do in Python.
 */
#ifndef TG_PROCESSOR_H
#define TG_PROCESSOR_H

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t tg_float_mode;
#define TG_NO_DENORMALS 0x8040u /* MXCSR's "flush to zero" and "denormals are zero". */

static inline tg_float_mode tg_get_float_mode(void) {
    tg_float_mode mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void tg_set_float_mode(tg_float_mode mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

static inline void tg_relax(void) {
    __asm__ volatile("pause");
}

#elif defined(__aarch64__)

typedef uint64_t tg_float_mode;
#define TG_NO_DENORMALS (UINT64_C(1) << 24) /* FPCR's "flush to zero". */

static inline tg_float_mode tg_get_float_mode(void) {
    tg_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void tg_set_float_mode(tg_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

static inline void tg_relax(void) {
    __asm__ volatile("yield");
}

#else
#error "CPU kernels run on x86-64 and on 64-bit Arm"
#endif

/* Returns this thread's mode from before. */
static inline tg_float_mode tg_flush_denormals(void) {
    tg_float_mode before = tg_get_float_mode();
    tg_set_float_mode(before | TG_NO_DENORMALS);
    return before;
}

#endif
