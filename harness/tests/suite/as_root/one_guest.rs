//! Tests that boot one guest at a time and do nothing else, so that they can run beside others.

use nix::sys::signal::Signal;
use test_tag::tag;

use super::drivers;
use super::guests::{kernels, vm};
use crate::support::{Scratch, descendants, eventually, files_under, is_gone, repository, signal};

#[tag(guest)]
#[test]
fn zero_copy_delivers_every_frame_on_igb() {
    let scratch = Scratch::new();
    let figures = scratch
        .hookbench(&format!(
            "{} -- tx --modes xsk-copy,xsk-zerocopy --count 10000",
            drivers::vm("igb")
        ))
        .figures();
    assert!(!figures.stderr.contains("warning"), "{}", figures.stderr);
    for figure in [
        "sender packets submitted",
        "sender packets completed",
        "packets received",
    ] {
        assert_eq!(figures.get("xsk-zerocopy", figure), 10_000.0);
    }
    assert!(
        figures.get("xsk-zerocopy", "cost per_packet") < figures.get("xsk-copy", "cost per_packet")
    );
    scratch
        .hookbench("report result.json")
        .expect(0, &["xsk-zerocopy intact right"]);
    scratch
        .hookbench(&format!("{} --clock time -- tx", drivers::vm("igb")))
        .expect(2, &["times mean nothing"]);
    scratch
        .hookbench(&format!("{} -- run --link tap", drivers::vm("igb")))
        .expect(2, &[]);
}

#[tag(guest)]
#[test]
fn a_kernel_against_itself_shows_no_difference() {
    let kernel = kernels().pop().unwrap();
    let twice = format!(
        "vm --kernel '{kernel}' --kernel '{kernel}' --clock instructions --boots 1 --fail-above 5%"
    );
    Scratch::new()
        .hookbench(&format!("{twice} -- tx --modes xsk-copy,udp"))
        .expect(0, &["no arm shows a difference", "instructions per packet"]);
}

#[tag(guest)]
#[test]
fn a_stall_in_one_boot_is_named_and_every_boot_is_saved() {
    let scratch = Scratch::with_object("odd_boot");
    // The last of the four boots gets the date on which the program drops everything.
    let qemu = "#!/bin/sh\necho >>boots\nPATH=${PATH#*:}\n\
        [ $(wc -l <boots) = 4 ] && set -- \"$@\" -rtc base=2001-01-01\nexec qemu-system-x86_64 \"$@\"\n";
    scratch.write("bin/qemu-system-x86_64", qemu);
    let kernel = kernels().pop().unwrap();
    let run = "run --program odd_boot.o --tc-program odd_boot.o:at_tc --hooks xdpgeneric,cls_bpf --rounds 2";
    let stalled = ["no longer works at cls_bpf", "(in boot 2)"];
    scratch
        .sh(&format!(
            "chmod +x bin/*; PATH=$PWD/bin:$PATH exec hookbench vm --kernel '{kernel}' --kernel '{kernel}' \
             --clock instructions --boots 2 --fail-above 50% -o result.json -- {run}"
        ))
        .expect(3, &stalled);
    scratch.hookbench("report result.json").expect(0, &stalled);
    let saved: serde_json::Value =
        serde_json::from_str(&scratch.sh("cat result.json").ok()).unwrap();
    for kernel in 0..2 {
        assert_eq!(saved["cases"][kernel]["runs"], serde_json::json!([2, 2]));
    }
}

#[tag(guest)]
#[test]
fn under_the_instruction_clock_each_version_meets_the_same_flows() {
    let scratch = Scratch::new();
    scratch.compile("firewall", "-g");
    let versions = "--program firewall.o --baseline firewall.o --set tracks=1 --flows 500";
    let figures = scratch
        .hookbench(&format!(
            "{} -- run {versions} --hooks xdpgeneric --fail-above 1%",
            vm(&kernels().pop().unwrap())
        ))
        .figures();
    let [after, before] =
        ["xdpgeneric", "xdpgeneric@baseline"].map(|arm| figures.get(arm, "own mean"));
    assert!((after / before - 1.0).abs() < 0.005, "{before} {after}");
}

#[tag(guest)]
#[test]
fn a_wait_is_put_on_its_line_and_udps_whole_cost_repeats() {
    let scratch = Scratch::with_object("wait");
    let run = "run --program wait.o --hooks xdpgeneric,cls_bpf --traffic udp-stream --profile";
    let figures = scratch
        .hookbench(&format!("{} -- {run}", vm(&kernels().pop().unwrap())))
        .figures();
    for arm in ["xdpgeneric", "cls_bpf"] {
        // The line gets about 400 samples, so its standard error is 5%.
        let waited = figures.get(arm, "line_cost wait.c:15");
        assert!((1650.0..2500.0).contains(&waited), "{arm} {waited}");
    }
    let whole_costs = figures.rows.iter();
    for row in whole_costs.filter(|row| row[1].is_empty() && &row[5] == "per_packet") {
        let [cost, high] = [6, 8].map(|column| row[column].parse::<f64>().unwrap());
        assert!(high < 1.01 * cost, "{row:?}");
    }
    let of_entry = ["xdpgeneric", "cls_bpf"].map(|arm| figures.get(arm, "entry p50"));
    let share = figures.get("xdpgeneric", "copy_cost sum") / (of_entry[0] - of_entry[1]);
    assert!((0.7..1.7).contains(&share), "{share}");
}

#[tag(guest)]
#[test]
fn lockdown_is_named_where_it_stops_the_marker() {
    let scratch = Scratch::new();
    let steps = "mount -t securityfs none /sys/kernel/security
        echo integrity > /sys/kernel/security/lockdown
        step integrity hookbench doctor
        echo confidentiality > /sys/kernel/security/lockdown
        step doctor hookbench doctor
        step run hookbench run";
    scratch.write("steps", steps);
    let boot = repository().join("harness/tests/guest/boot");
    let kernel = kernels().pop().unwrap();
    scratch
        .sh(&format!("'{}' '{kernel}' steps ''", boot.display()))
        .ok();
    let step = |name| {
        scratch.sh(&format!(
            "cat {name}.out {name}.err; exit $(cat {name}.code)"
        ))
    };
    step("integrity").expect(
        0,
        &["ok kernel tracing", "ok xdpgeneric", "ok stolen windows"],
    );
    step("doctor").expect(1, &["no kernel tracing the kernel is locked down"]);
    step("run").expect(1, &["error: the kernel is locked down"]);
}

#[tag(guest)]
#[test]
fn a_guest_that_fails_ends_with_the_cause() {
    let scratch = Scratch::new();
    let kernel = kernels().remove(0);
    let image = files_under(kernel.as_ref(), "")
        .into_iter()
        .find(|path| path.to_string_lossy().contains("vmlinuz"))
        .unwrap();
    scratch
        .sh(&format!("cp '{}' bare; echo text > text", image.display()))
        .ok();
    scratch
        .hookbench(&format!("{} -- run", vm("text")))
        .expect(1, &["not a kernel image"]);
    scratch
        .hookbench(&format!("{} -- run", vm("bare")))
        .expect(1, &["needs the veth module", "Its console ends"]);
    scratch
        .hookbench(&format!("{} --append rdinit=/none -- run", vm(&kernel)))
        .expect(1, &["kernel panicked", "Its console ends"]);
    scratch
        .hookbench(&format!(
            "{} --append 'rdinit=/none root=/dev/vda rootwait' --timeout 8s -- run",
            vm(&kernel)
        ))
        .expect(1, &["hangs"]);
    scratch
        .hookbench(&format!(
            "{} --append initcall_blacklist=btf_vmlinux_init -- run",
            vm(&kernel)
        ))
        .expect(1, &["has no BTF"]);
    scratch
        .hookbench("vm --kernel bare --accel tcg --clock time -- run")
        .expect(2, &["emulated times mean nothing"]);

    let run = scratch.start(&format!(
        "exec hookbench {} -- run --rounds 1000",
        vm(&kernel)
    ));
    let qemu = eventually("QEMU", || descendants(run.id(), "qemu").pop());
    signal(run.id(), Signal::SIGKILL);
    eventually("QEMU to go", || is_gone(qemu).then_some(()));
}
