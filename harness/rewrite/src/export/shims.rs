//! Loads the shims from our own BPF objects.

use anyhow::{Result, bail};
use hookbench_programs::layout::HookbenchDevice;
use hookbench_programs::{ADAPTER, SEGMENTS, SHIMS};
use libbpf_sys as k;
use object::{Object as _, ObjectSymbol};

use crate::bytecode::Insn;
use crate::bytecode::op::Relocation;
use crate::bytecode::shims::{DEVICE_CONSTANTS, GSO_CONSTANT, SCRATCH_MAP, Shims};
use crate::declared::DEVICE_SECTION;
use crate::unlinked::Unlinked;
use crate::{Object, elf};
use hookbench_record::model::DeviceTraits;

pub(super) const DEVICE_VARIABLE: &str = "hookbench_device";
pub(super) const GSO_VARIABLE: &str = "hookbench_gso";

/// Every function of `shims.bpf.c`, `adapter.bpf.c` and `segments.bpf.c`.
pub fn shims() -> Result<Shims> {
    let mut shims = Shims::new();
    for bytes in [SHIMS, ADAPTER, SEGMENTS] {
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
                    (Some(Relocation::Symbol(to, Insn { imm: 0, .. })), pseudo) => {
                        match (pseudo, object.file.symbol_by_index(to)?.name()?) {
                            (k::BPF_PSEUDO_MAP_FD, _) => SCRATCH_MAP,
                            (_, GSO_VARIABLE) => GSO_CONSTANT,
                            _ => DEVICE_CONSTANTS,
                        }
                    }
                    _ => bail!("the compiler left an addend in {name}"),
                };
            }
            shims.insert(name.into(), shim);
        }
    }
    Ok(shims)
}

/// Sets those of an export's constants that it has.
pub fn describe_device(object: &mut Object, device: DeviceTraits) -> Result<()> {
    let source = device
        .gso_is_from_gro
        .map_or(0, |is_from_gro| if is_from_gro { 1 } else { 2 });
    let constants = device_constants(device);
    for (name, bytes) in [
        (DEVICE_VARIABLE, bytemuck::bytes_of(&constants)),
        (GSO_VARIABLE, &[source]),
    ] {
        let variable = elf::parse(&object.bytes)?
            .symbol_by_name(name)
            .map(|found| found.address());
        if let Some(offset) = variable {
            object.overwrite(DEVICE_SECTION, offset as usize, bytes)?;
        }
    }
    Ok(())
}

pub(super) fn device_constants(device: DeviceTraits) -> HookbenchDevice {
    HookbenchDevice {
        address: device.address.unwrap_or([0xff; 6]),
        strips_8021q: device.strips_8021q.into(),
        strips_8021ad: device.strips_8021ad.into(),
    }
}
