//! The facts about a machine, a case or an arm that some code reads back.

use super::{ChecksumSeen, Family, Field, LayoutSeen, PayloadSeen, TapPathSeen};

// Of a machine.
pub const KERNEL: Field<String> = Field::new("kernel");
/// The subjects of the patches that `kernel` applied, in order, joined by "; ".
pub const PATCHES: Field<String> = Field::new("patches");
pub const CPU: Field<String> = Field::new("cpu");
pub const PLATFORM: Field<String> = Field::new("platform");
pub const INIT_ON_ALLOC: Field<String> = Field::new("init_on_alloc");
/// The names of those that the kernel was built with, in capitals. Else it is `none`, or unknown.
pub const DEBUG_OPTIONS: Field<String> = Field::new("debug options");
pub const COMMAND_LINE: Field<String> = Field::new("command line");
pub const MITIGATIONS: Field<String> = Field::new("mitigations");

// Of the CPUs that do the work. They are a case's where the machine's CPUs differ in them.
pub const CACHES: Field<String> = Field::new("caches");
pub const GOVERNOR: Field<String> = Field::new("governor");
/// Their kind and isolation, where the machine has more than one.
pub const CORE: Field<String> = Field::new("core");

// Of a case.
/// The CPUs' numbers. They follow the machine's load, and decide nothing.
pub const PINNING: Field<String> = Field::new("pinning");
pub const PEERS_PINNING: Field<String> = Field::new("peer pinning");
/// Set where the two ends' CPUs are threads of one core, or on two nodes.
pub const CPU_PAIR: Field<String> = Field::new("the two CPUs");
/// Set where `rtt` and `oneway` were measured on more CPUs than the other figures.
pub const LATENCY_CPUS: Field<usize> = Field::new("CPUs for latency");
/// The scheduling policy of a receiver of datagrams, where it has been given one.
pub const UDP_RECEIVER: Field<String> = Field::new("UDP receiver");
pub const DRIVER: Field<String> = Field::new("driver");
pub const EGRESS_SECTION: Field<String> = Field::new("egress program");
/// Set where the program's section is `xdp.frags`.
pub const XDP_LOAD_FLAG: Field<String> = Field::new("XDP loaded with");
pub const WRITTEN_FOR: Field<Family> = Field::new("written for");

// Of an arm.
pub const ATTACHED: Field<String> = Field::new("attached");
/// On an existing device, as they were while the arm was attached.
pub const OFFLOADS: Field<String> = Field::new("offloads");
pub const NOT_AUDITED: Field<String> = Field::new("not audited");
pub const TAP_PATH: Field<TapPathSeen> = Field::new("tap path");
pub const PAYLOAD: Field<PayloadSeen> = Field::new("payload");
pub const CHECKSUM: Field<ChecksumSeen> = Field::new("checksum");
pub const LAYOUT: Field<LayoutSeen> = Field::new("layout");
/// Of joined runs, those that sent a wrong frame, where not all did.
pub const WRONG_IN: Field<String> = Field::new("wrong in");

/// The count and model of a machine's [`CPU`], without its nodes.
pub fn cpu_model(cpu: &str) -> &str {
    cpu.split_once(',').map_or(cpu, |(model, _)| model)
}
