//! The structs that the BPF programs share with the harness. The build generates them
//! from the objects' BTF.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

include!(concat!(env!("OUT_DIR"), "/layout.rs"));

/// Buckets in a histogram: one per value below 256, then 128 per octave up to 2^30.
pub const BUCKETS: usize = bytemuck::zeroed::<Histogram>().buckets.len();
