//! This machine's CPUs, kernel and privileges. Nothing that goes into a result identifies the
//! machine.

mod facts;
mod kernel;
mod load;
mod memory;
mod midr;
mod obstacles;
mod placement;
mod privileges;
mod ssh;
#[cfg(test)]
mod tests;
mod topology;

use crate::text::field;
pub use facts::{Platform, clock_source, facts, has_cpu_flag, platform};
pub use load::{CpuLoad, Ticks};
pub use memory::{available_bytes, memory_node_of};
pub use obstacles::{
    OldKernel, advice_on_open_files, is_out_of_files, require_no_lockdown, with_likely_cause,
};
pub use placement::{Cpus, HousekeepingGuard, Placement, PlacementRequest};
pub use privileges::{Capability, require_btf, require_capabilities};
pub use ssh::ssh_session;
pub use topology::{CpuCache, Topology, parse_list};
