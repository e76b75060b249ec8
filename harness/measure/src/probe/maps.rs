//! Typed access to the maps of hookbench's own BPF objects.

use std::marker::PhantomData;

use anyhow::{Context, Result};
use bytemuck::Pod;
use hookbench_programs::layout::CpuSlot;
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags};

use hookbench_net::program::Linked;
use hookbench_net::sys::Mapping;

pub fn read<T: Pod>(linked: &Linked, map: &str, index: u32) -> Result<T> {
    let handle = &linked.map(map)?.handle;
    let value = handle.lookup(&index.to_ne_bytes(), MapFlags::ANY)?;
    let value = value.with_context(|| format!("{map} has no entry {index}"))?;
    Ok(bytemuck::pod_read_unaligned(&value))
}

pub fn write(linked: &Linked, map: &str, index: u32, value: &impl Pod) -> Result<()> {
    let (key, value) = (index.to_ne_bytes(), bytemuck::bytes_of(value));
    Ok(linked.map(map)?.handle.update(&key, value, MapFlags::ANY)?)
}

/// The user-space side of `per_cpu.h`: a mapped value of 64-bit words for each possible CPU.
pub struct PerCpu<T> {
    slots: Mapping,
    cpus: usize,
    value: PhantomData<T>,
}

impl<T: Pod> PerCpu<T> {
    /// Links one of our objects, in which `map` is a `PER_CPU`.
    pub fn link(object: &[u8], map: &str) -> Result<(Linked, Self)> {
        Self::link_each(object, [map]).map(|(linked, [only])| (linked, only))
    }

    /// The same for an object that has several.
    pub fn link_each<const N: usize>(
        object: &[u8],
        maps: [&str; N],
    ) -> Result<(Linked, [Self; N])> {
        const { assert!(size_of::<T>() <= size_of::<CpuSlot>()) };
        let cpus = libbpf_rs::num_possible_cpus()?;
        let linked = Linked::built_in(object, &maps.map(|map| (map.into(), cpus as u32)))?;
        let mut all = Vec::new();
        for map in maps {
            let slots = Mapping::of(&linked.map(map)?.handle, cpus * size_of::<CpuSlot>())?;
            let value = PhantomData;
            all.push(Self { slots, cpus, value });
        }
        let all = all
            .into_iter()
            .collect_array()
            .context("a map is missing")?;
        Ok((linked, all))
    }

    pub fn of(&self, cpu: usize) -> T {
        self.slots.load(cpu * size_of::<CpuSlot>())
    }

    pub fn all(&self) -> impl Iterator<Item = T> {
        (0..self.cpus).map(|cpu| self.of(cpu))
    }
}
