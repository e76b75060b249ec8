// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* As a library of a guest's init, runs instructions of x86-64-v2 and v3, or with -DV4 one of AVX-512. */
#include <unistd.h>

__attribute__((constructor)) static void use_them(void)
{
	if (getpid() != 1)
		return;
	asm volatile("popcnt %%eax, %%eax; crc32l %%eax, %%eax; pshufb %%xmm1, %%xmm1;"
		     "vpaddd %%ymm1, %%ymm1, %%ymm1; shlx %%eax, %%eax, %%eax; vzeroupper"
		     : : : "eax", "xmm1", "cc");
#ifdef V4
	asm volatile("vpaddd %zmm1, %zmm1, %zmm1");
#endif
}
