//! Machines unlike the one that runs the tests, mocked in a mount namespace.

use serde_json::Value;
use test_tag::tag;

use crate::support::{Scratch, eventually, private_mounts};

pub const SHORT: &str = "run --rounds 2 --traffic udp-stream --generator builtin";

/// From now on CPU 0 is this thread's only fast core, and 512 are possible.
pub fn mock_hybrid_machine() -> Scratch {
    private_mounts();
    let scratch = Scratch::new();
    let online = scratch.sh("cat /sys/devices/system/cpu/online").ok();
    scratch.write("cpu/online", online);
    scratch.write("cpu/possible", "0-511\n");
    for cpu in 0..std::thread::available_parallelism().unwrap().get() {
        let (khz, governor, kibibytes) = match cpu {
            0 => (5_000_000, "schedutil", 98_304),
            _ => (2_000_000, "powersave", 2048),
        };
        let write = |name, value: String| scratch.write(&format!("cpu/cpu{cpu}/{name}"), value);
        write("cpufreq/cpuinfo_max_freq", khz.to_string());
        write("cpufreq/scaling_governor", governor.into());
        write("cache/index0/level", "3".into());
        write("cache/index0/type", "Unified".into());
        write("cache/index0/size", format!("{kibibytes}K"));
    }
    scratch.sh("mount --bind cpu /sys/devices/system/cpu").ok();
    scratch
}

const FAST_CORE: [&str; 4] = [
    "caches: L3 96 MiB",
    "core: core of up to 5.0 GHz",
    "governor: schedutil",
    "CPU 0 has the schedutil governor",
];

#[tag(root, serial)]
#[test]
fn a_hybrid_machine_is_measured_on_its_fast_core() {
    let outcome = mock_hybrid_machine()
        .hookbench("run --rounds 2 --hooks cls_bpf")
        .exits(0, &FAST_CORE);
    assert!(outcome.says("sender and receiver on CPU 0") && !outcome.says("powersave"));
}

#[tag(root, serial)]
#[test]
fn a_second_cpu_of_another_kind_is_described_too() {
    let scratch = mock_hybrid_machine();
    let both = [
        "governor: powersave and schedutil",
        "2.0 GHz and core of up to 5.0 GHz",
        "has the powersave governor",
    ];
    for command in [
        "run --hooks cls_bpf --cache remote",
        "run --hooks cls_bpf --traffic udp-rr --generator builtin",
        "tx --threads 2 --modes udp",
    ] {
        scratch
            .hookbench(&format!("{command} --rounds 2"))
            .expect(0, &both);
    }
}

#[tag(root, serial)]
#[test]
fn the_tallies_of_512_possible_cpus_take_under_5_megabytes() {
    let scratch = mock_hybrid_machine();
    let running = scratch.start("exec hookbench run --duration 100s");
    let bytes = eventually("the tallies", || {
        let maps = scratch.sh(&format!("grep -h map_id /proc/{}/fdinfo/* | while read _ id; do bpftool -j map show id $id; done", running.id()));
        let mut maps = maps.stdout.lines().flat_map(serde_json::from_str::<Value>);
        maps.find(|map| map["name"] == "tallies")?["bytes_memlock"].as_u64()
    });
    assert!((100_000..5_000_000).contains(&bytes), "{bytes}");
}

#[tag(root, serial)]
#[test]
fn tcx_is_tried_whatever_the_kernel_calls_itself() {
    private_mounts();
    let scratch = Scratch::new();
    scratch.write("release", "5.14.0-427.el9\n");
    scratch
        .sh("mount --bind release /proc/sys/kernel/osrelease")
        .ok();
    scratch
        .hookbench(SHORT)
        .expect(0, &["kernel: 5.14.0-427.el9", "TCX ingress link"]);
}
