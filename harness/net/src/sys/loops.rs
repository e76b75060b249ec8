//! The gauge's two loops, in assembly so that no compiler changes them, and the core that runs them.

pub use for_this_architecture::{core_model, multiplies, no_ops};

pub const EXIST: bool = cfg!(target_arch = "x86_64");
pub const NO_OPS_PER_TURN: u32 = 200;
const MULTIPLIES_PER_TURN: u32 = 10;
/// A 32-bit `imul` takes three cycles on Intel's cores since Core 2, and on AMD's since Zen.
pub const CYCLES_PER_TURN: u32 = 3 * MULTIPLIES_PER_TURN;

#[cfg(target_arch = "x86_64")]
mod for_this_architecture {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid;

    /// Each waits for the one before it. There is at least one turn.
    #[inline(never)]
    pub fn multiplies(turns: u32) {
        // SAFETY: it changes only the flags and the two registers that it names.
        unsafe {
            asm!(
                ".p2align 6",
                "2:",
                ".rept {count}",
                "imul {product:e}, {product:e}",
                ".endr",
                "dec {turns:e}",
                "jnz 2b",
                count = const super::MULTIPLIES_PER_TURN,
                product = inout(reg) 3u32 => _,
                turns = inout(reg) turns.max(1) => _,
                options(nostack),
            );
        }
    }

    /// Of one byte each. There is at least one turn.
    #[inline(never)]
    pub fn no_ops(turns: u32) {
        // SAFETY: it changes only the flags and the register that it names.
        unsafe {
            asm!(
                ".p2align 6",
                "2:",
                ".rept {count}",
                "nop",
                ".endr",
                "dec {turns:e}",
                "jnz 2b",
                count = const super::NO_OPS_PER_TURN,
                turns = inout(reg) turns.max(1) => _,
                options(nostack),
            );
        }
    }

    /// The family, model and stepping of the calling thread's core, and its type on a hybrid CPU.
    pub fn core_model() -> String {
        const SIGNATURE_LEAF: u32 = 1;
        const CORE_TYPE_LEAF: u32 = 0x1a;
        let has_types = __cpuid(0).eax >= CORE_TYPE_LEAF;
        let core_type = if has_types {
            __cpuid(CORE_TYPE_LEAF).eax
        } else {
            0
        };
        format!("{:x}-{core_type:x}", __cpuid(SIGNATURE_LEAF).eax)
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod for_this_architecture {
    pub fn multiplies(_turns: u32) {}

    pub fn no_ops(_turns: u32) {}

    pub fn core_model() -> String {
        String::new()
    }
}
