//! Mirrors of the structs in `probe.bpf.c` and `sink.bpf.c`. Sizes are checked on every map access.

use bytemuck::{Pod, Zeroable};

/// Buckets in a histogram: one per value below 256, then 128 per octave up to 2^30.
pub const BUCKETS: usize = 3072;

/// A watched device. An ifindex is unique only within its namespace.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Watched {
    pub ifindex: u32,
    pub netns_inode: u32,
}

/// Which packets count. A zero field matches everything.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Filter {
    /// Source or destination; IPv4 in its IPv6-mapped form.
    pub address: [u8; 16],
    pub port: u16,
    pub protocol: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Control {
    /// Names the open measuring window; 0 while none is open.
    pub window: u32,
    /// The receiver, then the sender.
    pub watched: [Watched; 2],
    pub filter: Filter,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Histogram {
    pub sum: u64,
    pub max: u64,
    pub buckets: [u32; BUCKETS],
}

/// What one CPU saw of one side during one window.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tally {
    /// Not zero while a CPU is part-way through a sample.
    pub being_written: u64,
    pub seen: u64,
    pub lost: u64,
    pub copied: u64,
    pub cloned: u64,
    pub nonlinear: u64,
    pub short_headroom: u64,
    pub partly_visible: u64,
    pub vlan_tagged: u64,
    pub wire_packets: u64,
    pub headroom: u64,
    /// Indexed by `enum xdp_action`.
    pub verdicts: [u64; 5],
    pub entry: Histogram,
    pub total: Histogram,
    pub length: Histogram,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct SinkSettings {
    /// All zeros to count every frame.
    pub source: [u8; 4],
    pub port: u16,
    pub lets_through: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Arrivals {
    pub packets: u64,
    pub bytes: u64,
    pub nonlinear: u64,
}
