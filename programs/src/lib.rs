//! hookbench's compiled BPF objects, and the layout of the structs that they share with it.

pub mod layout;

macro_rules! object {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".o"))
    };
}

/// The programs that `--program NAME` selects. Each is plain XDP.
pub const BUILT_IN: &[(&str, &[u8])] = &[
    ("pass", object!("pass")),
    ("drop", object!("drop")),
    ("parse", object!("parse")),
    ("payload", object!("payload")),
    ("tx", object!("tx")),
    ("redirect", object!("redirect")),
];

/// The start marker, and the prologue and epilogue that finish its samples.
pub const PROBE: &[u8] = object!("probe");

/// The programs that count what becomes of the packets.
pub const AUDIT: &[u8] = object!("audit");

/// The filters and functions that `check` puts around a program.
pub const CHECK: &[u8] = object!("check");

/// The programs that count what arrives at an existing device.
pub const COUNTER: &[u8] = object!("counter");

/// The programs that find which of a device's queues the traffic takes.
pub const QUEUES: &[u8] = object!("queues");

/// A program that times the clock itself.
pub const CLOCK: &[u8] = object!("clock");

/// A program that adds up each CPU's idle time.
pub const IDLE: &[u8] = object!("idle");

/// The programs that add up each CPU's time in processes other than hookbench's.
pub const OTHERS: &[u8] = object!("others");

/// A program that finds the parts of an array that hold only zeros.
pub const ZEROS: &[u8] = object!("zeros");

/// The tc egress program behind the `prelinearized` method.
pub const PRELINEARIZE: &[u8] = object!("prelinearize");

/// The tc programs behind `--vlan`.
pub const VLAN: &[u8] = object!("vlan");
/// The tc program that counts what `hookbench tx` delivers.
pub const SINK: &[u8] = object!("sink");

/// Functions that implement XDP helpers at tc.
pub const SHIMS: &[u8] = object!("shims");
/// Functions that emulate, around an export, what the kernel does around generic XDP.
pub const ADAPTER: &[u8] = object!("adapter");
/// Functions that tell an export what GRO has merged.
pub const SEGMENTS: &[u8] = object!("segments");

/// Where the libbpf headers were at build time, for tests that compile BPF C.
pub const LIBBPF_HEADERS: &str = env!("LIBBPF_HEADERS");
