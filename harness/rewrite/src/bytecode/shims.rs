//! The functions in BPF C that go into an export.

use super::Function;

/// How their code refers to the two things in `export.h`, in place of a map's descriptor.
pub const SCRATCH_MAP: i32 = -1;
pub const DEVICE_CONSTANTS: i32 = -2;

/// Each has its function's name.
#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Shim {
    // In shims.bpf.c.
    AdjustHead,
    AdjustHeadBothWays,
    AdjustTail,
    Redirect,
    RedirectMap,
    FibLookup,
    CheckMtu,
    // In adapter.bpf.c, for before the entry.
    IsRunning,
    ShowTag,
    MoveTagIntoFrame,
    BeginRun,
    NoteAddressing,
    // For after it.
    EndRun,
    HoldToMtu,
    Reclassify,
    HideTag,
    KeepLinkHeader,
}

pub struct Shims(Vec<Function>);

impl Shims {
    pub fn new<E>(compiled: impl FnMut(Shim) -> Result<Function, E>) -> Result<Self, E> {
        let all = <Shim as strum::VariantArray>::VARIANTS.iter().copied();
        all.map(compiled).collect::<Result<_, _>>().map(Self)
    }

    pub fn get(&self, shim: Shim) -> Function {
        self.0[shim as usize].detached()
    }

    /// Each only hands on the context, or the verdict.
    pub fn idle() -> Self {
        use super::op::{self, R0, R1, R2};
        let idle = |shim| {
            let is_after = shim as usize >= Shim::EndRun as usize;
            let result = op::mov(R0, if is_after { R2 } else { R1 });
            Ok::<_, std::convert::Infallible>(Function::new(vec![result, op::exit()]))
        };
        let Ok(shims) = Self::new(idle);
        shims
    }
}
