//! Reads the functions that go into an export out of our own objects.

use anyhow::{Result, bail, ensure};
use hookbench_programs::layout::HookbenchDevice;
use libbpf_sys as k;
use object::Object as _;

use crate::bytecode::shims::{DEVICE_CONSTANTS, SCRATCH_MAP};
use crate::bytecode::{Shim, Shims};
use crate::unlinked::Unlinked;
use hookbench_record::model::DeviceTraits;

pub fn shims() -> Result<Shims> {
    let mut stand_ins = Unlinked::new(hookbench_programs::SHIMS)?;
    let mut adapter = Unlinked::new(hookbench_programs::ADAPTER)?;
    Shims::new(|shim: Shim| {
        let name: &str = shim.into();
        let is_a_stand_in = stand_ins.file.symbol_by_name(name).is_some();
        let object = if is_a_stand_in {
            &mut stand_ins
        } else {
            &mut adapter
        };
        let Ok([mut function]) = <[_; 1]>::try_from(object.program(name)?.code.functions) else {
            bail!("the compiler left calls in {name}");
        };
        for op in &mut function.ops {
            if let Some(index) = op.relocation.take() {
                let symbol = object.relocations[index as usize].symbol;
                ensure!(
                    symbol.is_some_and(|(_, insn)| insn.imm == 0),
                    "the compiler left an addend in {name}"
                );
                op.imm = match u32::from(op.src) {
                    k::BPF_PSEUDO_MAP_FD => SCRATCH_MAP,
                    _ => DEVICE_CONSTANTS,
                };
            }
        }
        Ok(function)
    })
}

pub fn device_constants(device: DeviceTraits) -> HookbenchDevice {
    HookbenchDevice {
        address: device.address.unwrap_or([0xff; 6]),
        strips_8021q: device.strips_8021q.into(),
        strips_8021ad: device.strips_8021ad.into(),
    }
}
