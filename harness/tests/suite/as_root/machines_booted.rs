//! Machines unlike the one that runs the tests, as guests. None of these measures on the host.

use std::fs;

use itertools::Itertools;
use serde_json::Value;
use test_tag::tag;

use super::drivers::Guest;
use super::guests::{kernels, vm};
use super::machines::{SHORT, mock_hybrid_machine};
use crate::support::{Scratch, provided, repository};

#[tag(guest)]
#[test]
fn a_guest_runs_libraries_for_newer_cpus_or_says_why_not() {
    let scratch = Scratch::new();
    let source = repository().join("harness/tests/preload/isa_level.c");
    let library = scratch.path("isa_level.so");
    let (source, library) = (source.display(), library.display());
    for (define, code, phrase) in [
        ("", 0, "(x86-64-v3)"),
        ("-DV4", 1, "instructions that the guest's CPU lacks"),
    ] {
        let boot = vm(&kernels()[0]).replace("--format csv", "");
        scratch.sh(&format!(
            "cc -shared -fPIC {define} -o {library} '{source}' && \
             LD_PRELOAD={library} hookbench {boot} --append LD_PRELOAD={library} -- {SHORT} --hooks cls_bpf"
        )).expect(code, &[phrase]);
    }
}

/// As on RHEL, the only QEMU is in /usr/libexec. /dev/kvm is an empty file.
#[tag(guest)]
#[test]
fn under_kvm_the_vcpus_are_pinned_and_the_guest_knows_the_hosts_cpu() {
    let scratch = mock_hybrid_machine();
    let (top, qemu) = (
        repository().display(),
        provided("qemu/bin/qemu-system-x86_64"),
    );
    scratch.sh(&format!(
        "set -e; mkdir bin; for tool in hookbench ldd dirname; do ln -s $(command -v $tool) bin; done; \
         mount -t tmpfs none /usr/libexec; ln -s '{top}/harness/tests/guest/qemu_kvm.py' /usr/libexec/qemu-kvm; \
         mount -t tmpfs none /dev; mknod /dev/null c 1 3; mknod /dev/urandom c 1 9; touch /dev/kvm"
    )).ok();
    let outcome = scratch.sh(&format!(
        "PATH=$PWD/bin REAL_QEMU='{}' hookbench vm --kernel '{}' --accel kvm -- \
         run --rounds 2 --hooks cls_bpf --generator builtin --cache cold",
        qemu.display(),
        kernels()[0]
    ));
    let host_facts = [
        "L3 96 MiB",
        "5.0 GHz",
        "CPU 0 has the schedutil governor",
        "CPU 1 is the host's CPU 0",
    ];
    drop(outcome.exits(
        0,
        &[&host_facts[..], &["sender and receiver on CPU 1"]].concat(),
    ));

    let seen: Value =
        serde_json::from_slice(&fs::read(scratch.path("stand-in.json")).unwrap()).unwrap();
    let cpus = |of: &Value| {
        of.as_array()
            .unwrap()
            .iter()
            .map(|cpu| cpu.as_u64().unwrap())
            .collect_vec()
    };
    assert_eq!(cpus(&seen["vcpus"][1]), [0]);
    assert!(
        matches!(cpus(&seen["vcpus"][0])[..], [cpu] if cpu > 0)
            && !cpus(&seen["main"]).contains(&0),
        "{seen}"
    );
    let arguments = seen["arguments"].as_str().unwrap();
    assert!(
        arguments.contains("-accel kvm -cpu host,host-cache-info=on -smp 2"),
        "{arguments}"
    );
    let (_, mebibytes) = arguments
        .split(' ')
        .tuple_windows()
        .find(|(name, _)| *name == "-m")
        .unwrap();
    assert!(
        mebibytes.parse::<u32>().unwrap() >= 768 + 4 * 96,
        "{arguments}"
    );
}

#[tag(guest)]
#[test]
fn on_two_nodes_the_work_goes_to_an_isolated_cpu_and_its_memory_with_it() {
    let mut machine = "-smp 4,sockets=2 -m 1536".to_string();
    for (node, cpus) in ["0-1", "2-3"].iter().enumerate() {
        machine += &format!(
            " -object memory-backend-ram,id=m{node},size=768M -numa node,cpus={cpus},memdev=m{node}"
        );
    }
    let guest = Guest::boot_with(
        "APPEND=isolcpus=2,3",
        &machine,
        "numa.sh",
        "igb",
        &[("igb", "hubport,hubid=0"); 2],
    );
    let read = |name| fs::read_to_string(guest.0.path(name)).unwrap();

    let shmem = read("shmem");
    let kibibytes = |line: &str| {
        line.split_whitespace()
            .nth(3)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (on_other_node, on_working_node) = shmem.lines().map(kibibytes).collect_tuple().unwrap();
    assert!(
        on_working_node > 250 << 10 && on_other_node < 128 << 10,
        "{shmem}"
    );
    let maps = read("maps");
    assert!(maps.contains("N1=") && !maps.contains("N0="), "{maps}");
    let threads = read("threads");
    let threads = threads.lines().sorted().dedup().collect_vec();
    assert_eq!(threads, ["hookbench 2", "traffic 3"]);

    guest.step(
        "default",
        0,
        &[
            "sender and receiver on CPU 3",
            "core: isolated",
            "NUMA nodes 0-1",
        ],
    );
    guest.step("chosen", 0, &["sender and receiver on CPU 2"]);

    guest.step(
        "profile",
        0,
        &[
            "sender on CPU 3",
            "core: isolated and not isolated",
            "No advice: this machine is emulated",
        ],
    );
    assert!(!read("profile.err").contains("CPU 0"));
    let profile = read("profile.json");
    assert!(
        profile.contains("igb_poll") && !profile.contains("read_zero"),
        "{}",
        read("interrupts")
    );
}
