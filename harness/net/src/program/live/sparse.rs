//! Reads a huge array by skipping its zeros in the kernel. A load balancer's may have tens of millions
//! of entries, nearly all unused, and a system call takes 180 ns for each.

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle, MapType};
use libbpf_sys as k;

use crate::program::MANY_ENTRIES;
use crate::program::linked::{LinkOptions, Linked};
use crate::sys::bpf;
use hookbench_base::signals;
use hookbench_rewrite::btf::SpecialField;
use hookbench_rewrite::{Object, elf};

/// The verifier walks each byte that one run reads, and each entry leaves it two branches.
const BYTES_PER_RUN: u32 = 8192;
const MAX_ENTRIES_PER_RUN: u32 = 1024;

/// Whether it is such an array, and a program may read all of its values.
pub fn suits(map: &MapHandle, special: &[SpecialField]) -> Result<bool> {
    let info = map.info()?.info;
    Ok(map.map_type() == MapType::Array
        && info.max_entries as usize > MANY_ENTRIES
        && info.value_size <= BYTES_PER_RUN
        && info.map_flags & k::BPF_F_WRONLY_PROG == 0
        && special.is_empty())
}

/// Calls `each` with at least those keys whose values aren't zero.
pub fn read(map: &MapHandle, mut each: impl FnMut(&[u8], &[u8])) -> Result<()> {
    let entries = (BYTES_PER_RUN / map.value_size()).min(MAX_ENTRIES_PER_RUN);
    let object = Object::parse("built-in", hookbench_programs::ZEROS.to_vec())?;
    let with_value = |global: elf::Global| {
        let value = if global.name == "entries" {
            entries
        } else {
            map.value_size()
        };
        (global.section, global.offset, value.to_ne_bytes().into())
    };
    let options = LinkOptions {
        functions: vec!["has_a_value"],
        globals: elf::globals(&object.bytes)?
            .into_iter()
            .map(with_value)
            .collect(),
        existing: Some(&[("array".into(), map.try_into()?)].into()),
        ..LinkOptions::default()
    };
    let program = Linked::new(&object, &options)?
        .load_unchanged("has_a_value", k::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
    for first in (0..map.max_entries()).step_by(entries as usize) {
        signals::check()?;
        if program.call(first.into())? != 0 {
            bpf::read_range(map, first, entries, &mut each)?;
        }
    }
    Ok(())
}
