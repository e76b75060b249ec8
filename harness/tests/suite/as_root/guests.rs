//! Distribution kernels under QEMU. Instruction counts are exact, so these tests may assert figures.

use test_tag::tag;

use super::outcomes::assert_all;
use crate::support::{Scratch, provided, side_by_side};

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

pub fn vm(kernel: &str) -> String {
    format!("vm --kernel '{kernel}' --clock instructions --format csv")
}

#[tag(guest)]
#[test]
fn the_core_holds_on_every_distribution_kernel() {
    side_by_side(kernels(), |kernel| {
        let scratch = Scratch::new();
        scratch.compile("wait", "-g");
        scratch.compile("features", "-g");
        scratch.compile("conntrack", "-g");
        scratch.compile("work", "-g");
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

        let programs = "pass,wait.o,payload,redirect,features.o:dispatch,features.o:callback,\
            work.o:router,work.o:ring_each,work.o:report_each,work.o:allowlist";
        let run = format!(
            "{} -- run --hooks xdpgeneric,cls_bpf --traffic udp-stream --forward --program {programs} --rounds 2",
            vm(&kernel)
        );
        let figures = scratch.hookbench(&run).figures();
        for arm in ["xdpgeneric", "cls_bpf"] {
            let inside = |program| {
                figures.case(program).get(arm, "total p50")
                    - figures.case(program).get(arm, "entry p50")
            };
            let waited = inside("program=wait.o:busy_wait") - inside("program=pass");
            assert!(
                (2000.0..2200.0).contains(&waited),
                "{kernel} {arm} {waited}"
            );
            for program in ["program=redirect", "program=work.o:router"] {
                assert_all(&figures.case(program), &[arm], "redirected");
            }
            assert_all(&figures.case("program=pass"), &[arm], "forwarded");
            for program in ["program=work.o:ring_each", "program=work.o:report_each"] {
                assert!(
                    figures.case(program).get(arm, "events read") > 0.0,
                    "{kernel} {program}"
                );
            }
        }
        assert!(
            figures.stderr.contains("every lookup failed"),
            "{kernel}: {}",
            figures.stderr
        );

        // At tc the XDP kfunc is replaced by its skb counterpart: by `run` on 6.1, and by `export` elsewhere.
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

#[tag(guest)]
#[test]
fn a_check_shows_how_far_the_guest_has_got() {
    let check = format!(
        "hookbench vm --kernel '{}' --accel tcg -- check pass",
        kernels()[0]
    );
    let shown = Scratch::new().on_a_terminal(&check);
    assert!(shown.contains(", comparing "), "{shown}");
}
