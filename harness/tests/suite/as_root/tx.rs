use test_tag::tag;

use crate::support::Scratch;

#[tag(root, serial)]
#[test]
fn a_count_is_exact_whatever_the_batch_size_and_threads() {
    let scratch = Scratch::new();
    for count in [1, 10_007] {
        let figures = scratch.hookbench(&format!("tx --modes xsk-copy,udp,packet --count {count} --batch 1,33,2048 --threads 1,3 --format csv")).figures();
        let counts: Vec<&str> = figures
            .rows
            .iter()
            .filter(|row| &row[4] == "packets")
            .map(|row| &row[6])
            .collect();
        assert_eq!(counts, vec![count.to_string(); 6 * 7]);
    }
}

#[tag(root, serial)]
#[test]
fn sockets_that_stay_open_count_each_frame_once() {
    let figures = Scratch::new().measure("tx --modes xsk-copy,xsk-budget,udp --threads 2");
    for mode in ["xsk-copy", "xsk-budget"] {
        let received = figures.get(mode, "packets received");
        let counts =
            ["submitted", "completed"].map(|of| figures.get(mode, &format!("sender packets {of}")));
        assert!(
            received > 0.0 && counts == [received; 2],
            "{mode}: {counts:?} and {received}"
        );
    }
}

#[tag(root, serial)]
#[test]
fn a_queue_can_be_taken_again_at_once() {
    let scratch = Scratch::new();
    for _ in 0..5 {
        let figures = scratch
            .hookbench(
                "tx --modes xsk-copy,xsk-copy --count 700 --need-wakeup --busy-poll --format csv",
            )
            .figures();
        assert_eq!(figures.get("xsk-copy#2", "sender packets completed"), 700.0);
    }
}

#[tag(root, serial)]
#[test]
fn jumbo_frames_are_linearized_only_without_scatter_gather() {
    let figures = Scratch::new().measure("tx --modes xsk-copy --size 9000 --scatter-gather on,off");
    let [on, off] = ["scatter-gather=on", "scatter-gather=off"].map(|case| figures.case(case));
    assert_eq!(
        on.get("xsk-copy", "skbs nonlinear"),
        on.get("xsk-copy", "sender packets completed")
    );
    assert_eq!(off.get("xsk-copy", "skbs nonlinear"), 0.0);
    assert!(!figures.stderr.contains("WRONG"));
}

#[tag(root, serial)]
#[test]
fn a_checksum_request_is_verified_at_the_receiver() {
    for (checksum, outcome) in [
        ("offload", "xsk-copy intact left to the device, rightly"),
        ("software", "xsk-copy intact right"),
    ] {
        Scratch::new()
            .hookbench(&format!(
                "tx --modes xsk-copy --size 301,9001 --checksum {checksum} --count 100"
            ))
            .expect(0, &[outcome]);
    }
}

#[tag(root, serial)]
#[test]
fn batching_shows_in_paced_latency() {
    let figures = Scratch::new().measure("tx --modes xsk-copy,udp --rate 10k --batch 32");
    for mode in ["xsk-copy", "udp"] {
        // The middle frame of a batch waits for 15 more, 100 us apart.
        assert!(figures.get(mode, "oneway p50") > 1_400_000.0);
    }
}

#[tag(root, serial)]
#[test]
fn a_profile_has_shares_a_tree_and_a_flame_graph() {
    let scratch = Scratch::new();
    let profile = "tx --modes xsk-copy --duration 2s --profile --functions __dev_direct_xmit,nonesuch -o p.json";
    scratch.hookbench(profile).expect(
        0,
        &[
            "samples of",
            "% __dev_direct_xmit",
            "% veth_xmit",
            "[user]",
            "nonesuch is not visible",
            "xsk-copy takes",
        ],
    );
    assert!(
        scratch
            .hookbench("report p.json --format csv")
            .figures()
            .get("xsk-copy", "sender profile [user]")
            > 0.0
    );
    assert!(
        std::fs::read_to_string(scratch.path("p.svg"))
            .unwrap()
            .contains("__dev_direct_xmit")
    );
    let figures = scratch.measure("run --hooks xdpgeneric,cls_bpf --profile --duration 2s");
    assert!(figures.get("xdpgeneric", "profile do_xdp_generic") > 0.0);
    assert_eq!(figures.find("xdpgeneric", "profile cls_bpf_classify"), None);
}
