//! Every arm, generator and built-in program on a private link.

use test_tag::tag;

use crate::support::Scratch;

#[tag(root, serial)]
#[test]
fn only_xdpgeneric_copies_under_netperf_and_af_xdp() {
    let figures =
        Scratch::new().measure("run --traffic tcp-stream,udp-stream,xsk --generator netperf");
    for case in [
        "traffic=tcp-stream generator=netperf",
        "traffic=udp-stream generator=netperf",
        "traffic=xsk",
    ] {
        let case = figures.case(case);
        case.assert_copies();
        assert_eq!(case.get("cls_bpf", "length p50"), 1514.0);
        assert!(case.get("none", "rate pps") > 0.0);
        assert_eq!(
            (
                case.find("none", "entry p50"),
                case.find("xdpgeneric-nolinear", "rate pps")
            ),
            (None, None)
        );
    }
    assert!(
        figures
            .case("traffic=tcp-stream")
            .get("cls_bpf", "sender entry n")
            > 0.0
    );
    assert_eq!(
        figures
            .case("traffic=xsk")
            .find("cls_bpf", "sender entry n"),
        None
    );
}

#[tag(root, serial)]
#[test]
fn all_eight_arms_run_under_each_offload_profile() {
    let hooks =
        "none,xdpgeneric,xdpgeneric-nolinear,xdpgeneric-frags,cls_bpf,cls_bpf-pull,tcx,xdpdrv";
    let figures = Scratch::new().measure(&format!(
        "run --hooks {hooks} --offloads wire,gro,tso --program payload"
    ));
    let [wire, gro, tso] =
        ["offloads=wire", "offloads=gro", "offloads=tso"].map(|case| figures.case(case));
    for (arm, copies) in [
        ("xdpgeneric-frags", true),
        ("cls_bpf-pull", true),
        ("tcx", true),
    ] {
        assert_eq!(wire.share(arm, "skbs copied") > 0.9, copies, "{arm}");
    }
    assert!(wire.get("xdpdrv", "rate pps") > 0.0 && wire.find("xdpdrv", "entry p50").is_none());
    assert!(
        gro.get("cls_bpf", "length max") > 1514.0 && gro.get("xdpgeneric", "length max") == 1514.0
    );
    assert!(tso.get("xdpgeneric", "length max") > 1514.0);
    assert!(!figures.stderr.contains("bypasses GRO"));
}

#[tag(root, serial)]
#[test]
fn both_generators_send_the_size_asked_for_on_both_links() {
    for generator in ["netperf", "builtin"] {
        let kinds = "tcp-stream,tcp-rr,udp-stream,udp-rr";
        let figures = Scratch::new().measure(&format!(
            "run --hooks cls_bpf,tcx --traffic {kinds} --size 400 --generator {generator}"
        ));
        for kind in kinds.split(',') {
            let case = figures.case(&format!("traffic={kind} generator={generator}"));
            for arm in ["cls_bpf", "tcx"] {
                assert_eq!(case.get(arm, "length p50"), 400.0, "{generator} {kind}");
            }
            assert_eq!(
                case.find("cls_bpf", "sender rtt p50").is_some(),
                generator == "builtin" && kind.ends_with("rr")
            );
        }
    }
}

#[tag(root, serial)]
#[test]
fn the_built_in_programs_give_their_verdicts_at_both_hooks() {
    let figures = Scratch::new()
        .measure("run --hooks xdpgeneric,cls_bpf --traffic xsk --program parse,drop,tx,redirect");
    for arm in ["xdpgeneric", "cls_bpf"] {
        for (program, verdict) in [
            ("parse", "pass"),
            ("drop", "drop"),
            ("tx", "tx"),
            ("redirect", "redirect"),
        ] {
            assert_eq!(
                figures
                    .case(&format!("program={program}"))
                    .share(arm, &format!("verdicts {verdict}")),
                1.0
            );
        }
        assert!(figures.case("program=redirect").get(arm, "packets far_end") > 0.0);
    }
}

#[tag(root, serial)]
#[test]
fn a_tap_shows_both_paths_for_drop_and_redirect() {
    let scratch = Scratch::new();
    let figures = scratch.measure("run --link tap --program drop,redirect --mtu 4000 --size 64,4000,9000 --hooks xdpdrv,cls_bpf");
    let result: serde_json::Value =
        serde_json::from_slice(&std::fs::read(scratch.path("result.json")).unwrap()).unwrap();
    for case in result["cases"].as_array().unwrap() {
        let [program, asked] =
            ["program", "tap-path"].map(|name| case["params"][name].as_str().unwrap());
        let size = &case["params"]["size"];
        let taken = if size == 64 { asked } else { "slow" };
        let label = if taken == asked {
            "tap-path"
        } else {
            "tap-path-asked"
        };
        let figures = figures.case(&format!("program={program} size={size} {label}={asked}"));
        for arm in case["arms"].as_array().unwrap() {
            assert_eq!(arm["observed"]["tap_path"]["one"], taken);
            let arm = arm["label"].as_str().unwrap();
            assert!(figures.get(arm, "packets received") > 0.0);
            if program == "redirect" {
                // XDP doesn't segment a frame for the second link, and so its export doesn't.
                let fits = size != 9000;
                assert_eq!(
                    figures.get(arm, "packets far_end") > 0.0,
                    fits,
                    "{arm} {size}"
                );
            }
        }
    }
}

#[tag(root, serial)]
#[test]
fn the_doctor_tries_every_arm_and_explains_the_rest() {
    let phrases = [
        "ok xdpgeneric XDP in skb mode",
        "ok cls_bpf direct-action",
        "ok stolen windows",
        "ok netperf",
        "no xsk-zerocopy the veth driver has no",
    ];
    Scratch::new().hookbench("doctor").expect(0, &phrases);
}
