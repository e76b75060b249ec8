//! Programs with real work to do: set-up by BTF, many flows, and one version against another.

use serde_json::Value;
use test_tag::tag;

use crate::support::{Scratch, repository};

pub fn with_balancer() -> Scratch {
    let scratch = Scratch::new();
    let examples = repository().join("examples");
    scratch.compile_file(&examples.join("balancer.c"), "-g", "balancer.o");
    std::fs::copy(examples.join("balancer.txt"), scratch.path("balancer.txt")).unwrap();
    scratch
}

/// The balancer's count of the flows that it has put in its tables, for each arm.
fn new_flows(scratch: &Scratch) -> Vec<u64> {
    let arms: Vec<Value> =
        serde_json::from_slice(&std::fs::read(scratch.path("maps.json")).unwrap()).unwrap();
    let count = |arm: &Value| {
        let bytes = arm["maps"][".bss"][0]["value"].as_array().unwrap();
        let byte = |hex: &Value| u8::from_str_radix(&hex.as_str().unwrap()[2..], 16).unwrap();
        u64::from_le_bytes(std::array::from_fn(|index| byte(&bytes[index])))
    };
    arms.iter().map(count).collect()
}

#[tag(root, serial)]
#[test]
fn the_example_balancer_forwards_50_000_flows_through_its_tables() {
    let scratch = with_balancer();
    let run = "run --program balancer.o --map-file balancer.txt --dump-maps maps.json";
    for (options, flows) in [
        (
            "--traffic xsk --flows 50000 --hooks xdpgeneric,cls_bpf",
            50_000,
        ),
        (
            "--traffic udp-stream --flows 300 --hooks xdpgeneric-nolinear,tcx",
            300,
        ),
    ] {
        let figures = scratch.measure(&format!("{run} {options}"));
        for arm in options.rsplit(' ').next().unwrap().split(',') {
            assert_eq!(figures.share(arm, "verdicts tx"), 1.0, "{arm}");
        }
        assert_eq!(new_flows(&scratch), [flows; 2]);
    }
}

#[tag(root, serial)]
#[test]
fn fields_go_by_name_and_a_wrong_one_lists_the_real_ones() {
    let scratch = with_balancer();
    let check = |entry: &str| scratch.hookbench(&format!("check balancer.o --map '{entry}'"));
    check("services[{adress=198.18.0.2}]={}").expect(2, &["adress", "address, port, protocol"]);
    check("services[{port=1}]={stickiness=STICKY}").expect(2, &["BY_HASH_ALONE, REMEMBERED"]);
    check("services[{port=1}]={is_draining=2}").expect(2, &["is_draining"]);
    check("backends[16]={}").expect(2, &["backends[16]", "its last key is 15"]);
    check("flows_by_cpu[0][1]=1").finds_no_difference(&[]);
    scratch.write("draining.txt", "services[{address=198.18.0.2, port=40002, protocol=17}] = {stickiness=REMEMBERED, is_draining=1}");
    let figures = scratch.measure("run --program balancer.o --map-file balancer.txt --map-file draining.txt --traffic xsk --hooks cls_bpf");
    assert_eq!(figures.share("cls_bpf", "verdicts drop"), 1.0);
}

#[tag(root, serial)]
#[test]
fn every_form_of_bpftools_dump_fills_a_map() {
    let scratch = Scratch::new();
    scratch.compile("firewall", "-g");
    // The rule of kind 1 is on the destination address.
    scratch.sh("unshare -m sh -ec 'PATH=$PATH:/usr/sbin; mount -t bpf none /sys/fs/bpf
        bpftool prog load firewall.o /sys/fs/bpf/program pinmaps /sys/fs/bpf/maps
        map=\"pinned /sys/fs/bpf/maps/rules\"
        bpftool map update $map key 1 0 0 0 198 18 0 2 value 1 0 0 0
        bpftool map dump $map > plain; bpftool -j map dump $map > json; bpftool -p map dump $map > pretty'").ok();
    for dump in ["plain", "json", "pretty"] {
        scratch
            .hookbench(&format!("check firewall.o --map-file rules={dump}"))
            .expect(0, &["drop 11"]);
    }
}

#[tag(root, serial)]
#[test]
fn ipv6_a_tag_and_many_flows_reach_every_arm() {
    let figures = Scratch::new()
        .measure("run --traffic udp-stream,tcp-stream,xsk --ip 6 --vlan 7 --flows 20");
    for traffic in ["udp-stream", "tcp-stream", "xsk"] {
        let case = figures.case(&format!("traffic={traffic} ip=6 vlan=7 flows=20"));
        assert!(case.share("xdpgeneric", "skbs copied") > 0.99, "{traffic}");
        for arm in ["xdpgeneric-nolinear", "cls_bpf", "tcx"] {
            assert!(case.share(arm, "skbs copied") < 0.01, "{traffic} {arm}");
            assert_eq!(case.get(arm, "length max"), 1518.0, "{traffic} {arm}");
        }
    }
    Scratch::new()
        .hookbench("run --traffic tcp-stream --flows 1001")
        .expect(2, &["1 to 1000 for TCP"]);
}

#[tag(root, serial)]
#[test]
fn an_object_as_an_old_clang_wrote_it_loads() {
    const MACHINE_AT: usize = 18;
    const SYMBOL_BYTES: usize = 24;
    const FUNCTION: u8 = 2;
    use object::{Object, ObjectSection};

    let scratch = Scratch::new();
    scratch.compile("legacy", "");
    let mut bytes = std::fs::read(scratch.path("legacy.o")).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let (start, length) = file
        .section_by_name(".symtab")
        .unwrap()
        .file_range()
        .unwrap();
    // It gave a function neither a type nor a size, and the file no machine.
    for symbol in bytes[start as usize..][..length as usize].chunks_mut(SYMBOL_BYTES) {
        if symbol[4] & 0xf == FUNCTION {
            symbol[4] &= 0xf0;
            symbol[16..].fill(0);
        }
    }
    bytes[MACHINE_AT..][..2].fill(0);
    scratch.write("old.o", bytes);
    scratch
        .hookbench("check old.o --set every=5")
        .expect(0, &["drop 4, pass 16"]);
}

#[tag(root, serial)]
#[test]
fn ciliums_pins_and_static_tail_calls_load() {
    let scratch = Scratch::new();
    scratch.compile("cilium_style", "-g");
    scratch
        .hookbench("check cilium_style.o")
        .expect(0, &["result: agree", "tx or redirect 20"]);
}

#[tag(root, serial)]
#[test]
fn a_call_that_the_linker_would_misdirect_is_refused() {
    let scratch = Scratch::new();
    for linkage in ["", "static"] {
        scratch.compile("legacy", &format!("-DCALLS_A_PROGRAM={linkage}"));
        for command in ["check", "export -o tc.o"] {
            scratch
                .hookbench(&format!("{command} legacy.o:caller"))
                .expect(1, &["calls elsewhere, which has a section of its own"]);
        }
    }
}
