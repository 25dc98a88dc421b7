"""Kernels in C for decoding on x86 processors. Without a C compiler, torch does their work. Private."""
