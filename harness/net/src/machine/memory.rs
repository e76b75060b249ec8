//! Which NUMA node has memory for a CPU, and how much.

use std::collections::BTreeSet;

use super::topology::{Topology, parse_list};
use crate::text::field;
use hookbench_base::files::read_setting;

/// The nodes that have memory for this process.
pub(super) fn nodes() -> BTreeSet<usize> {
    let status = read_setting("/proc/self/status").unwrap_or_default();
    let nodes = field(&status, "Mems_allowed_list").map(String::from);
    // A kernel without cpusets doesn't list them there.
    let nodes = nodes.or_else(|| read_setting("/sys/devices/system/node/has_memory"));
    parse_list(&nodes.unwrap_or_default())
}

/// The allowed memory node that is nearest to a CPU. `None` on a machine with one node.
pub fn memory_node_of(cpu: usize) -> Option<u32> {
    let topology = Topology::of_this_machine();
    topology.nearest_node(topology.cpu(cpu)?.node?, &nodes())
}

/// A node's free memory and page cache.
pub fn available_bytes(node: u32) -> Option<u64> {
    let meminfo = read_setting(format!("/sys/devices/system/node/node{node}/meminfo"))?;
    let bytes = |name| {
        let value = field(&meminfo, &format!("Node {node} {name}"))?;
        Some(value.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
    };
    let names = ["MemFree", "Active(file)", "Inactive(file)"];
    names.into_iter().map(bytes).sum()
}
