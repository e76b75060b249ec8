//! The two loops of the SMT probe, in assembly so that no compiler changes them. Only for x86-64.

pub const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");
pub const NOPS_PER_ITERATION: u32 = 200;
const MULTIPLIES_PER_ITERATION: u32 = 10;
/// A 32-bit `imul` has a latency of three cycles on Intel since Core 2, and on AMD since Zen.
pub const CYCLES_PER_ITERATION: u32 = 3 * MULTIPLIES_PER_ITERATION;

/// A dependency chain, which measures the clock frequency. Runs at least one iteration.
#[inline(never)]
pub fn multiplies(iterations: u32) {
    #[cfg(not(target_arch = "x86_64"))]
    let _ = iterations;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it changes only the flags and the two registers that it names.
    unsafe {
        std::arch::asm!(
            ".p2align 6",
            "2:",
            ".rept {count}",
            "imul {product:e}, {product:e}",
            ".endr",
            "dec {left:e}",
            "jnz 2b",
            count = const MULTIPLIES_PER_ITERATION,
            product = inout(reg) 3u32 => _,
            left = inout(reg) iterations.max(1) => _,
            options(nostack),
        );
    }
}

/// One-byte NOPs, which measure the issue width. Runs at least one iteration.
#[inline(never)]
pub fn no_ops(iterations: u32) {
    #[cfg(not(target_arch = "x86_64"))]
    let _ = iterations;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it changes only the flags and the register that it names.
    unsafe {
        std::arch::asm!(
            ".p2align 6",
            "2:",
            ".rept {count}",
            "nop",
            ".endr",
            "dec {left:e}",
            "jnz 2b",
            count = const NOPS_PER_ITERATION,
            left = inout(reg) iterations.max(1) => _,
            options(nostack),
        );
    }
}

/// The family, model and stepping of the calling thread's core, and its type on a hybrid CPU.
#[cfg(target_arch = "x86_64")]
pub fn core_model() -> String {
    const SIGNATURE_LEAF: u32 = 1;
    const CORE_TYPE_LEAF: u32 = 0x1a;
    let eax = |leaf| std::arch::x86_64::__cpuid(leaf).eax;
    let core_type = (eax(0) >= CORE_TYPE_LEAF).then(|| eax(CORE_TYPE_LEAF));
    format!("{:x}-{:x}", eax(SIGNATURE_LEAF), core_type.unwrap_or(0))
}

#[cfg(not(target_arch = "x86_64"))]
pub fn core_model() -> String {
    String::new()
}
