//! Runs the `any_kernel` tests in guests, on the distribution's kernels.

use test_tag::tag;

use super::{PREPARED, PREPARED_VARIABLE, host};
use crate::as_root::guests::kernels;
use crate::support::{Scratch, repository, side_by_side};

#[tag(root, serial, guest)]
#[test]
fn all_that_holds_on_every_distribution_kernel_too() {
    let suite = std::env::current_exe().unwrap();
    let name = suite.file_name().unwrap().display();
    // The tests take a frame for processed when its send returns. Before Linux 6.5, a runnable ksoftirqd
    // gets all softirqs (`ksoftirqd_running()`), so it must preempt them.
    let script = format!(
        "chrt --fifo --pid 1 $(busybox pidof ksoftirqd/0) > printed 2>&1 &&\n\
         {PREPARED_VARIABLE}=/out {name} --test-threads=1 --include-ignored deployed::any_kernel > printed 2>&1\n\
         dmesg | grep -A 5 -e WARNING: -e BUG: > complaints\n\
         rm *.o xdp-filter"
    );
    let boot = repository().join("harness/tests/guest/boot");
    let (prepared, suite, boot) = (PREPARED.display(), suite.display(), boot.display());
    side_by_side(kernels(), |kernel| {
        let scratch = Scratch::new();
        scratch.write("script", &script);
        scratch
            .sh(&format!(
                "cp -r '{prepared}' given; TOOLS='{suite} chrt' '{boot}' '{kernel}' \
                 script 'tun 8021q act_vlan cls_matchall vxlan'"
            ))
            .ok();
        let printed = scratch.sh("cat printed").exits(0, &["test result: ok"]);
        assert!(!printed.says("ok. 0 passed"));
        assert_eq!(scratch.sh("cat complaints").ok(), "");
    });
}

#[tag(root, serial, guest)]
#[test]
fn run_finds_that_the_firewall_in_stages_lets_nothing_through_on_any_kernel() {
    let guests = kernels().into_iter();
    let guests = guests.map(|kernel| format!("vm --kernel '{kernel}' --clock instructions --"));
    let run = |start: String| {
        let figures = Scratch::new().measure(&format!(
            "{start} run --program '{}'/{} --tail-call 'stages[0]=second_stage' \
             --map 'is_closed[0]=1' --hooks cls_bpf --traffic udp-stream --generator builtin",
            PREPARED.display(),
            host::FIREWALL
        ));
        assert!(figures.get("cls_bpf", "outcome offered") > 0.0);
        assert_eq!(figures.get("cls_bpf", "outcome delivered"), 0.0);
    };
    run(String::new());
    side_by_side(guests, run);
}
