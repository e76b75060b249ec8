//! The figures in docs/findings.md against the files in results/.

mod page;
mod reference;

use std::fs;

use itertools::Itertools;

use self::page::Page;
use self::reference::{Reference, number};
use crate::printed::unwrapped;
use crate::support::repository;

const COST: &str = "xdpgeneric - xdpgeneric-nolinear";
const HOT_AND_COLD: [(&str, &str); 2] = [("Hot", "cache=hot"), ("Cold", "cache=cold")];
const PUBLISHED_COST: f64 = 560.0;
/// With the years and versions of their mails.
const PUBLISHED: &str = "600 1090 4900 40 59 90 560 149 249 50 109 8.2 5.48 2.97 1.76 1.06 \
    1,109,754 2,393,498 3,024,110 14,879,414 767,743 1,055,201 1.7 2.3 0.8 1.38 2017 2020 2025";
/// Sizes, kernels and the like.
const SETTINGS: &str = "2 3 6.12 7.3 64 95 128 192 256 512 1024 1500 1514";

#[test]
fn every_figure_is_that_of_its_file() {
    let text = fs::read_to_string(repository().join("docs/findings.md")).unwrap();
    let mut page = Page {
        rest: unwrapped(&text),
        missing: Vec::new(),
    };
    let sections = [
        the_copy,
        its_parts,
        a_second_cpu,
        large_skbs,
        the_two_methods,
        drivers,
        headroom,
        hooks,
        forwarding,
        validation,
        batching,
        tap,
    ];
    for section in sections {
        section(&mut page);
    }
    assert!(page.missing.is_empty(), "not there: {:#?}", page.missing);
    let known = PUBLISHED.split(' ').chain(SETTINGS.split(' '));
    let known = known.collect_vec();
    let mut unfounded = page.numbers();
    unfounded.retain(|number| !known.contains(number));
    assert!(unfounded.is_empty(), "from no file: {unfounded:?}");
}

fn the_copy(page: &mut Page) {
    let file = Reference::open("linearization");
    let mut row = |name, cache, side, stats: &[&str]| {
        let get = |arms, stat: &str| {
            let case = format!("size=1514 {cache}");
            file.get(&case, arms, &format!("{side}entry {stat}"))
        };
        let of = |arm| stats.iter().map(|stat| get(arm, stat)).join(" / ");
        let cost = format!("{:#}", get(COST, "p50"));
        page.has_row(name, [of("xdpgeneric"), of("xdpgeneric-nolinear"), cost]);
    };
    row("Hot", "cache=hot", "", &["p50", "p90", "p99"]);
    row("Cold", "cache=cold", "", &["p50", "p90", "p99"]);
    row("Hot", "cache=hot", "sender ", &["p50", "p90", "p99"]);
    let [hot, cold] = HOT_AND_COLD.map(|(name, cache)| {
        let costs = [256, 512, 1024, 1514].map(|size| {
            let case = format!("size={size} {cache}");
            file.assert_quiet(&case);
            file.get(&case, COST, "entry p50")
        });
        page.has_row(name, costs.map(|cost| format!("{cost:#}")));
        costs
    });
    assert!(cold[3].is_shown_above(cold[2]) && cold[2].is_shown_above(cold[1]));
    let [hot, cold] = [hot, cold].map(|costs| 100.0 * costs[3].value / PUBLISHED_COST);
    page.has(format!(
        "gives {hot:.0}% of the published cost, and one from memory gives {cold:.0}%"
    ));
}

fn its_parts(page: &mut Page) {
    let file = Reference::open("copy-parts");
    let names = ["allocating", "zeroing", "copying", "freeing", "rest"];
    let [hot, cold] = HOT_AND_COLD.map(|(name, cache)| {
        let case = format!("size=1514 {cache}");
        file.assert_quiet(&case);
        let parts = names.map(|part| file.get(&case, "xdpgeneric", &format!("copy_cost {part}")));
        page.has_row(name, parts.map(|part| format!("{part:#}")));
        parts
    });
    for (name, hot, cold) in itertools::izip!(names, hot, cold) {
        let differs = cold.is_shown_above(hot) || hot.is_shown_above(cold);
        assert_eq!(differs, name == "copying", "{name}");
    }
    let share = 100.0 * hot[2].value / hot.iter().map(|part| part.value).sum::<f64>();
    page.has(format!("hot bytes is only {share:.0}% of"));
    let [hot, cold] = HOT_AND_COLD.map(|(_, cache)| {
        let case = format!("size=1514 {cache}");
        -file.get(&case, "none - xdpgeneric", "cost cpu_per_packet")
    });
    assert!(!hot.is_shown_above(cold) && !cold.is_shown_above(hot));
    page.has(format!("either way: {hot:#} hot, and {cold:#} cold"));
}

fn a_second_cpu(page: &mut Page) {
    let file = Reference::open("remote");
    let cases = file.figures.rows.iter().map(|row| &row[3]).unique();
    for case in cases {
        file.assert_quiet(case);
        let cost = file.get(case, COST, "entry p50");
        let distance = file.get(case, "", "machine cpu_distance");
        page.has(format!("{cost:#} with the CPUs {distance} ns apart"));
    }
}

fn large_skbs(page: &mut Page) {
    let file = Reference::open("large-skbs");
    let rows = [3014, 4014, 9014, 14014].map(|size| {
        let case = format!("size={size} cache=cold");
        file.assert_quiet(&case);
        let row = ["p50", "p90", "p99"]
            .map(|stat| file.get(&case, "xdpgeneric", &format!("entry {stat}")));
        let name = format!("{} B", number(size.into()));
        page.has_row(&name, row.map(|figure| format!("{figure:#}")));
        row
    });
    let [first, second] = ["size=3014 cache=cold", "size=4014 cache=cold"]
        .map(|case| file.get(case, COST, "entry p50"));
    assert!((first.value..second.value).contains(&PUBLISHED_COST));
    page.has(format!("first two sizes, {first:#} and {second:#}"));
    assert!((rows[1][1].value..rows[2][1].value).contains(&1090.0));
    let ratios = rows.map(|[p50, _, p99]| p99.value / p50.value);
    let most = ratios.into_iter().fold(0.0, f64::max);
    page.has(format!("ours is at most {most:.1} times"));
}

fn the_two_methods(page: &mut Page) {
    let files = ["knob", "knob-prelinearized"].map(Reference::open);
    let costs = |case| {
        files
            .each_ref()
            .map(|file| file.get(case, COST, "entry p50"))
    };
    let [knob, stock] = costs("traffic=tcp-stream");
    page.has(format!("is {knob} instructions with the patched kernel's"));
    page.has(format!("{stock} with the stock kernel's"));
    let [knob, stock] = costs("traffic=xsk");
    page.has(format!("Under AF_XDP it is {knob} and {stock}."));
}

fn drivers(page: &mut Page) {
    let file = Reference::open("drivers");
    for (nic, headroom) in [
        ("igb", 192),
        ("e1000e", 64),
        ("virtio-net", 64),
        ("vmxnet3", 64),
    ] {
        file.assert_says(&format!("{nic} size=128 100% {headroom} B headroom"));
        page.has(format!("| {nic} | {headroom} B"));
        let [small, large] = [128, 1514].map(|size| {
            let case = format!("nic={nic} size={size}");
            let copied = file.figures.case(&case).share("xdpgeneric", "skbs copied");
            assert_eq!(copied, 1.0, "{case}");
            file.get(&case, COST, "entry p50")
        });
        assert!(small.margin < 1.0 && large.margin < 1.0);
        page.has(format!("| {small} | {large} |"));
    }
    page.has("each margin is under 1".into());
    file.assert_says("virtio-net size=1514 100% 62 B headroom, non-linear");
    page.has("large frames have 62 B, and are non-linear".into());
}

fn headroom(page: &mut Page) {
    let kernels = ["kernel=stock", "kernel=headroom"];
    let igb = Reference::open("headroom-igb");
    igb.assert_says("the copied share fell from 100% to 0%");
    let [before, after] = kernels.map(|kernel| igb.get(kernel, "xdpgeneric", "entry p50"));
    page.has(format!("falls from {before} instructions to {after}."));
    let [sum, later] = ["copy_cost sum", "copy_cost freeing_later"]
        .map(|name| igb.get(kernels[0], "xdpgeneric", name));
    page.has(format!("{sum:#}, of which {later:#} are spent later"));

    let veth = Reference::open("headroom-veth");
    veth.assert_says("no arm shows a difference");
    let patched = veth.figures.case(kernels[1]);
    assert_eq!(patched.share("xdpgeneric", "skbs copied"), 1.0);
    let entry = veth.get(kernels[1], "xdpgeneric", "entry p50");
    page.has(format!("p50 stays at {entry}."));
}

fn hooks(page: &mut Page) {
    let file = Reference::open("hooks");
    file.assert_says("Use cls_bpf for parse or wire or gro; xdpgeneric for payload with tso");
    for program in ["parse", "payload"] {
        let case = |offloads| format!("program={program} offloads={offloads}");
        let cost = |offloads, arms| {
            file.assert_quiet(&case(offloads));
            let per = if offloads == "tso" {
                "wire_packet"
            } else {
                "packet"
            };
            file.get(&case(offloads), arms, &format!("cost cpu_per_{per}"))
        };
        for offloads in ["wire", "gro", "tso"] {
            let [xdp, tc] = ["xdpgeneric", "cls_bpf"].map(|arm| cost(offloads, arm));
            let saving = match offloads {
                "gro" => {
                    let saving = number(cost("wire", "xdpgeneric").value - tc.value);
                    let row = file
                        .short_form
                        .split_once(&format!("XDP, wire {saving} "))
                        .unwrap()
                        .1;
                    format!("{saving} +/- {}", row.split(' ').next().unwrap())
                }
                _ => format!("{:#}", cost(offloads, "xdpgeneric - cls_bpf")),
            };
            let cells = [xdp.to_string(), tc.to_string(), saving];
            page.has_row(&format!("`{program}` | `{offloads}`"), cells);
        }
    }
    let [wire, gro] = ["wire", "gro"].map(|offloads| {
        let figures = file
            .figures
            .case(&format!("program=parse offloads={offloads}"));
        figures.share("xdpgeneric", "sender skbs seen")
    });
    page.has(format!("has {:.0} times the ACKs", gro / wire));
}

fn forwarding(page: &mut Page) {
    let file = Reference::open("forwarding");
    let [wire, gro] = ["offloads=wire", "offloads=gro"].map(|case| {
        file.assert_quiet(case);
        |arms| file.get(case, arms, "cost cpu_per_packet")
    });
    let arms = ["none", "xdpgeneric", "cls_bpf", "tcx"];
    page.has_row("`wire`", arms.map(|arm| wire(arm).to_string()));
    page.has(format!("`tcx` saves {:#}", wire("xdpgeneric - tcx")));
    page.has(format!(
        "itself takes {:#} more",
        -wire("none - xdpgeneric")
    ));
    file.assert_says("The export needs GRO off, as the program redirects packets");
    let [kernel, xdp] = ["none", "xdpgeneric"].map(gro);
    page.has(format!("| `gro` | {kernel} | {xdp} | Skipped |"));
    let saving = -gro("none - xdpgeneric");
    page.has(format!("the kernel alone takes {saving:#} less"));
}

fn validation(page: &mut Page) {
    let file = Reference::open("skip-validation");
    let [stock, patched] = ["kernel=stock", "kernel=skip-validation"]
        .map(|kernel| file.get(kernel, "xsk-copy", "cost per_packet"));
    let change = 100.0 * (patched.value / stock.value - 1.0);
    page.has(format!(
        "{stock} to {patched} instructions a packet: {change:+.1}%"
    ));
    for mode in ["udp - udp", "packet - packet"] {
        let change = file.get("versus-kernel=stock", mode, "cost per_packet");
        assert!(change.could_be_zero(), "{mode}");
    }

    let tx = Reference::open("tx");
    tx.assert_quiet("size=64");
    let share = |function| {
        let name = format!("sender profile {function}");
        tx.figures.find("xsk-copy", &name)
    };
    for (function, published) in [("validate_xmit_skb", 2.97), ("netif_skb_features", 1.76)] {
        let share = share(function).unwrap();
        page.has(format!("| {published}% | {share:.1}% |"));
    }
    assert_eq!(share("validate_xmit_xfrm"), None);
    let [udp, xsk] = ["udp", "xsk-copy"].map(|mode| tx.get("size=64", mode, "rate pps"));
    page.has(format!("{udp} packets a second, against AF_XDP's {xsk}"));

    let objections = Reference::open("skip-validation-objections");
    objections.assert_says("for skip-validation: xsk-copy: checksum WRONG");
    objections.assert_says("for skip-validation with mtu=8986: xsk-copy: layout WRONG");
    assert_eq!(objections.short_form.matches("WRONG").count(), 2);
}

fn batching(page: &mut Page) {
    for (name, link, modes) in [
        ("batch", "veth", &["xsk-batch"][..]),
        ("zero-copy", "emulated igb", &["xsk-batch", "xsk-zerocopy"]),
    ] {
        let file = Reference::open(name);
        let cost = |mode| file.get("size=64", mode, "cost per_packet");
        let copy = cost("xsk-copy");
        let others = modes.iter().map(|mode| cost(mode).after(copy));
        let name = format!("hookbench, {link}, instructions a packet | {copy}");
        page.has_row(&name, others);
    }
}

fn tap(page: &mut Page) {
    let file = Reference::open("tap");
    for (program, published) in [("drop", "1.7, 2.3"), ("redirect", "0.8, 1.38")] {
        let [slow, fast] = ["slow", "fast"].map(|path| {
            let case = format!("program={program} tap-path={path}");
            file.assert_quiet(&case);
            file.get(&case, "xdpdrv", "rate pps")
        });
        assert!(fast.is_shown_above(slow));
        let [slow, fast] = [slow, fast].map(|rate| rate.value / 1e6);
        page.has(format!("| {published} | {slow:.2}, {fast:.2} |"));
    }
}
