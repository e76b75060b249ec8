//! Distribution kernels under QEMU. The instruction clock is exact, so these may test figures.

use nix::sys::signal::Signal;

use crate::support::{
    Scratch, descendants, eventually, files_under, is_gone, provided, side_by_side, signal,
};

/// The unpacked kernels, oldest first.
pub fn kernels() -> Vec<String> {
    let mut all: Vec<_> = provided("kernels")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path().display().to_string())
        .collect();
    all.sort();
    assert!(!all.is_empty());
    all
}

fn vm(kernel: &str) -> String {
    format!("vm --kernel '{kernel}' --clock instructions --format csv")
}

#[test]
fn the_core_holds_on_every_distribution_kernel() {
    side_by_side(kernels(), |kernel| {
        let scratch = Scratch::new();
        scratch.compile("wait", "-g");
        scratch.compile("features", "-g");
        scratch.compile("conntrack", "-g");
        let tcx = if kernel.ends_with("6.1") { "" } else { ",tcx" };
        let hooks = format!(
            "none,xdpgeneric,xdpgeneric-nolinear,xdpgeneric-frags,cls_bpf,cls_bpf-pull,xdpdrv{tcx}"
        );
        let figures = scratch
            .hookbench(&format!(
                "{} -- run --hooks {hooks} --traffic tcp-stream,xsk --rounds 2",
                vm(&kernel)
            ))
            .figures();
        assert!(
            figures
                .rows
                .iter()
                .all(|row| !["ns", "1/s"].contains(&&row[9]))
        );
        for case in
            ["traffic=tcp-stream generator=netperf", "traffic=xsk"].map(|case| figures.case(case))
        {
            case.assert_copies();
            assert!(
                case.get("xdpgeneric", "entry p50")
                    > 2.0 * case.get("xdpgeneric-nolinear", "entry p50")
            );
            assert!(case.get("xdpdrv", "cost per_packet") > 0.0);
        }

        let programs = "pass,wait.o,payload,redirect,features.o:dispatch,features.o:callback";
        let run = format!(
            "{} -- run --hooks xdpgeneric,cls_bpf --traffic udp-stream --program {programs} --rounds 2",
            vm(&kernel)
        );
        let figures = scratch.hookbench(&run).figures();
        for arm in ["xdpgeneric", "cls_bpf"] {
            let inside = |program| {
                figures.case(program).get(arm, "total p50")
                    - figures.case(program).get(arm, "entry p50")
            };
            let waited = inside("program=wait.o:wait_2us") - inside("program=pass");
            assert!(
                (2000.0..2200.0).contains(&waited),
                "{kernel} {arm} {waited}"
            );
            assert_eq!(
                figures
                    .case("program=redirect")
                    .share(arm, "verdicts redirect"),
                1.0
            );
        }

        // At tc the kfunc becomes its skb twin: by the rewrite on one kernel, and in the export on the other.
        scratch.hookbench("export conntrack.o -o exported.o").ok();
        let exported = if kernel.ends_with("6.1") {
            ""
        } else {
            " --tc-program exported.o"
        };
        let run = format!(
            "--module nf_conntrack -- run --program conntrack.o{exported} --traffic udp-stream --rounds 2"
        );
        let figures = scratch
            .hookbench(&format!("{} {run}", vm(&kernel)))
            .figures();
        assert_eq!(
            ["xdpgeneric", "cls_bpf"].map(|arm| figures.share(arm, "verdicts pass")),
            [1.0; 2]
        );

        let figures = scratch
            .hookbench(&format!("{} -- tx --count 3000", vm(&kernel)))
            .figures();
        assert_eq!(
            ["xsk-copy", "udp", "packet"].map(|mode| figures.get(mode, "packets received")),
            [3000.0; 3]
        );
        let tap = scratch
            .hookbench(&format!(
                "{} -- run --link tap --program redirect --rounds 2",
                vm(&kernel)
            ))
            .figures();
        assert!(
            ["tap-path=fast", "tap-path=slow"]
                .iter()
                .all(|path| tap.case(path).get("xdpdrv", "packets far_end") > 0.0)
        );
    });
}

#[test]
fn a_kernel_against_itself_shows_no_difference() {
    let kernel = kernels().pop().unwrap();
    let twice = format!(
        "vm --kernel '{kernel}' --kernel '{kernel}' --clock instructions --boots 1 --fail-above 0%"
    );
    Scratch::new()
        .hookbench(&format!("{twice} -- tx --modes xsk-copy,udp"))
        .expect(0, &["no arm shows a difference", "instructions per packet"]);
}

#[test]
fn under_the_instruction_clock_each_version_meets_the_same_flows() {
    let scratch = Scratch::new();
    scratch.compile("firewall", "-g");
    let versions = "--program firewall.o --baseline firewall.o --set tracks=1 --flows 500";
    let figures = scratch
        .hookbench(&format!(
            "{} -- run {versions} --hooks xdpgeneric --rounds 3 --fail-above 0%",
            vm(&kernels().pop().unwrap())
        ))
        .figures();
    let [after, before] =
        ["xdpgeneric", "xdpgeneric@baseline"].map(|arm| figures.get(arm, "own mean"));
    assert!((after / before - 1.0).abs() < 0.005, "{before} {after}");
}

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
