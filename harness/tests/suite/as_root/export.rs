//! What `export` writes, under `check` and as `run` measures and suggests it.

use test_tag::tag;

use crate::printed::{commands, unwrapped};
use crate::support::Scratch;

#[tag(root, serial)]
#[test]
fn an_export_agrees_with_its_original() {
    let scratch = Scratch::new();
    for source in ["core", "features", "mapping"] {
        scratch.compile(source, "-g -DSIZED");
    }
    scratch.compile("legacy", "");
    scratch.compile("cilium_style", "-g");
    for (program, options) in [
        ("tx", ""),
        ("core.o:relocated", ""),
        (
            "features.o:globals",
            "--set constant=1 --set variable=2 --set zeroed=1",
        ),
        ("features.o:callback", ""),
        (
            "features.o:dispatch",
            "--set variable=2 --tail-call 'stages[2]=bounce'",
        ),
        ("features.o:dispatch", ""),
        ("mapping.o:head", "--set delta=-20"),
        ("mapping.o:devmap", ""),
        ("mapping.o:push_tag", ""),
        ("mapping.o:dynptr", ""),
        ("legacy.o", "--set every=5"),
        ("cilium_style.o:entry", ""),
    ] {
        scratch
            .hookbench(&format!("export {program} --output tc.o"))
            .ok();
        scratch
            .hookbench(&format!("check {program} --tc-program tc.o:tc {options}"))
            .finds_no_difference(&[]);
    }
}

#[tag(root, serial)]
#[test]
fn the_tc_arms_copy_a_packet_only_for_a_program_that_reads_it() {
    let scratch = Scratch::new();
    scratch.compile("deployed", "-g");
    let run = "run --hooks xdpgeneric,cls_bpf,tcx,cls_bpf-pull --program deployed.o";
    // These skbs have little but the Ethernet header in their linear part.
    let figures = scratch.measure(&format!(
        "{run}:block_port --traffic udp-stream --flows 2 --mtu 9000 --size 8000"
    ));
    for arm in ["cls_bpf", "tcx"] {
        assert_eq!(figures.share(arm, "skbs nonlinear"), 1.0);
        assert_eq!(figures.get(arm, "skbs copied"), 0.0);
    }
    assert_eq!(figures.share("cls_bpf-pull", "skbs copied"), 1.0);
    assert!(!scratch.hookbench("report result.json").says("ruled out"));

    let figures = scratch.measure("run --hooks cls_bpf --program payload --offloads wire");
    assert!(figures.share("cls_bpf", "skbs copied") > 0.9);
    assert!(!scratch.hookbench("report result.json").says("ruled out"));
}

#[tag(root, serial)]
#[test]
fn by_default_a_program_is_measured_with_gro_too_where_its_export_allows_that() {
    let scratch = Scratch::with_object("late");
    let figures = scratch.measure("run --program late.o:counts_first,late.o:sums_ip_lengths");
    for (function, keeps_gro) in [("counts_first", true), ("sums_ip_lengths", false)] {
        let [wire, gro] = ["wire", "gro"]
            .map(|of| figures.case(&format!("program=late.o:{function} offloads={of}")));
        assert_eq!(wire.get("cls_bpf", "skbs copied"), 0.0);
        assert_eq!(wire.find("cls_bpf-pull", "total p50"), None);
        assert!(gro.get("xdpgeneric", "total p50") > 0.0);
        assert_eq!(gro.find("cls_bpf", "total p50").is_some(), keeps_gro);
    }
    assert!(!scratch.hookbench("report result.json").says("ruled out"));
}

/// It needs advice, which other work on the CPU can leave in doubt, and a program that may keep GRO.
#[tag(root, alone)]
#[test]
fn the_export_that_run_suggests_can_be_pasted() {
    let scratch = Scratch::new();
    scratch.compile("shapes", "-g");
    scratch
        .sh("mkdir 'my build'; mv shapes.o 'my build/{a,b}.o'")
        .ok();
    for folder in ["", "$PWD/"] {
        // Generic XDP's copy leaves the advice in no doubt, unless it rests on the few quiet windows
        // of a busy host. No socket reads these frames: on some CPUs that costs more from fragments.
        let printed = scratch
            .hookbench(&format!(
                "run --program \"{folder}my build/{{a,b}}.o:filter_xdp\" --hooks xdpgeneric,tcx \\
                 --traffic xsk --mtu 3500 --size 3500 --rounds 24 --windows all"
            ))
            .ok();
        assert!(
            unwrapped(&printed).contains("does the same at both hooks on"),
            "{printed}"
        );
        let with_gro = unwrapped(commands(&printed)[1]);
        assert!(
            with_gro.contains("'my build/{a,b}.o:filter_xdp'") && with_gro.ends_with("wire,gro"),
            "{with_gro}"
        );
        scratch.write("pasted", commands(&printed)[0]);
        scratch
            .sh("bash pasted && rm 'my build/{a,b}-tc.o'")
            .expect(0, &["hookbench attach"]);
    }
}
