//! The harness's side of `per_cpu.h`.

use std::marker::PhantomData;

use anyhow::Result;
use bytemuck::Pod;
use hookbench_programs::layout::CpuSlot;

use hookbench_net::program::Linked;
use hookbench_net::sys::Mapping;

/// A value of 64-bit words for each possible CPU.
pub struct PerCpu<T> {
    slots: Mapping,
    cpus: usize,
    value: PhantomData<T>,
}

impl<T: Pod> PerCpu<T> {
    /// Links one of our objects, in which `map` is a `PER_CPU`.
    pub fn link(object: &[u8], map: &str) -> Result<(Linked, Self)> {
        const { assert!(size_of::<T>() <= size_of::<CpuSlot>()) };
        let cpus = libbpf_rs::num_possible_cpus()?;
        let linked = Linked::built_in(object, &[(map.into(), cpus as u32)])?;
        let slots = Mapping::of(&linked.map(map)?.handle, cpus * size_of::<CpuSlot>())?;
        Ok((
            linked,
            Self {
                slots,
                cpus,
                value: PhantomData,
            },
        ))
    }

    pub fn of(&self, cpu: usize) -> T {
        self.slots.load(cpu * size_of::<CpuSlot>())
    }

    pub fn all(&self) -> impl Iterator<Item = T> {
        (0..self.cpus).map(|cpu| self.of(cpu))
    }
}
