//! Loads the shims from our own BPF objects.

use anyhow::{Result, bail};
use hookbench_programs::layout::HookbenchDevice;
use libbpf_sys as k;
use object::ObjectSymbol;

use crate::bytecode::Insn;
use crate::bytecode::op::Relocation;
use crate::bytecode::shims::{DEVICE_CONSTANTS, SCRATCH_MAP, Shims};
use crate::elf;
use crate::unlinked::Unlinked;
use hookbench_record::model::DeviceTraits;

/// Every function of `shims.bpf.c` and `adapter.bpf.c`.
pub fn shims() -> Result<Shims> {
    let mut shims = Shims::new();
    for bytes in [hookbench_programs::SHIMS, hookbench_programs::ADAPTER] {
        let object = Unlinked::new(bytes)?;
        for symbol in elf::functions(&object.file) {
            let name = symbol.name()?;
            let [function] = &object.program(name)?.code.functions[..] else {
                bail!("the compiler left calls in {name}");
            };
            let mut shim = function.detached();
            for op in &mut shim.ops {
                op.imm = match (op.relocation.take(), op.pseudo()) {
                    (None, _) => continue,
                    (Some(Relocation::Symbol(_, Insn { imm: 0, .. })), pseudo) => match pseudo {
                        k::BPF_PSEUDO_MAP_FD => SCRATCH_MAP,
                        _ => DEVICE_CONSTANTS,
                    },
                    _ => bail!("the compiler left an addend in {name}"),
                };
            }
            shims.insert(name.into(), shim);
        }
    }
    Ok(shims)
}

pub fn device_constants(device: DeviceTraits) -> HookbenchDevice {
    HookbenchDevice {
        address: device.address.unwrap_or([0xff; 6]),
        strips_8021q: device.strips_8021q.into(),
        strips_8021ad: device.strips_8021ad.into(),
    }
}
