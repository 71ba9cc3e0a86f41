// Code between FSCONV_TARGET_BEGIN and FSCONV_TARGET_END is compiled once for each instruction set, into a
// namespace of its own. The build defines:
//   FSCONV_ISA        the name of the instruction set, and of that namespace
//   FSCONV_LANES      floats in a vector
//   FSCONV_REGISTERS  vector registers
//   FSCONV_FEATURES   the compiler's target features, where they go beyond the baseline
//
// The features are switched on between the two macros, not by compiler flags, so every #include has to stand
// outside them. The linker merges equal templates across objects: with flags, the baseline could end up
// calling an AVX-512 build of std::vector.
#pragma once

#ifndef FSCONV_ISA  // an editor, or a header that is compiled alone
#define FSCONV_ISA portable
#define FSCONV_LANES 4
#define FSCONV_REGISTERS 16
#endif

#define FSCONV_QUOTE_UNEXPANDED(text) #text
#define FSCONV_QUOTE(text) FSCONV_QUOTE_UNEXPANDED(text)
#define FSCONV_PRAGMA(text) _Pragma(FSCONV_QUOTE(text))

// clang-format off
#if !defined(FSCONV_FEATURES)
#define FSCONV_FEATURES_ON
#define FSCONV_FEATURES_OFF
#elif defined(__clang__)
#define FSCONV_FEATURES_ON \
  FSCONV_PRAGMA(clang attribute push(__attribute__((target(FSCONV_FEATURES))), apply_to = function))
#define FSCONV_FEATURES_OFF FSCONV_PRAGMA(clang attribute pop)
#else
#define FSCONV_FEATURES_ON FSCONV_PRAGMA(GCC push_options) FSCONV_PRAGMA(GCC target(FSCONV_FEATURES))
#define FSCONV_FEATURES_OFF FSCONV_PRAGMA(GCC pop_options)
#endif

#define FSCONV_TARGET_BEGIN FSCONV_FEATURES_ON namespace fsconv::FSCONV_ISA { namespace {
#define FSCONV_TARGET_END } } FSCONV_FEATURES_OFF
// clang-format on

#define FSCONV_INLINE __attribute__((always_inline)) inline
// Loops over registers must unroll, or their arrays go to memory.
#define FSCONV_UNROLL _Pragma("GCC unroll 32")
