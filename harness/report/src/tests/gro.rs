//! With GRO off and on, the advice takes each hook in its best allowed state.

use super::made_up::{Machine, assert_says, mail, mail_after_ratios, program};
use hookbench_record::model::{Link, Offloads, Traffic};
use hookbench_record::{Checked, Record};

/// For `wire` and then `gro`, what each arm's packets cost beyond 2000 ns.
fn measured(cases: &[&[(&str, f64)]]) -> Record {
    let case = |(arms, offloads): (&&[(&str, f64)], Offloads)| {
        let mut record = Machine::new(1, 6).steady(arms);
        let params = &mut record.cases[0].params;
        params.program = Some(program("my.o:filter"));
        (params.traffic, params.link) = (Some(Traffic::UdpStream), Some(Link::Veth));
        params.offloads = Some(offloads);
        record
    };
    let both = cases.iter().zip([Offloads::Wire, Offloads::Gro]).map(case);
    let joined = both.reduce(|mut all, next| {
        all.cases.extend(next.cases);
        all
    });
    joined.unwrap()
}

const WIRE: &[(&str, f64)] = &[("xdpgeneric", 3000.0), ("cls_bpf", 2500.0)];
const WIRE_FOR_XDP: &[(&str, f64)] = &[("xdpgeneric", 3000.0), ("cls_bpf", 3500.0)];
const GRO: &[(&str, f64)] = &[("xdpgeneric", 6000.0), ("cls_bpf", 100.0)];

/// The first number after `phrase`.
fn number_after(text: &str, phrase: &str) -> f64 {
    let rest = text.split_once(phrase).unwrap().1;
    rest.split(' ')
        .next()
        .unwrap()
        .replace(',', "")
        .parse()
        .unwrap()
}

#[test]
fn the_saving_is_over_generic_xdp_at_its_best() {
    for wire in [WIRE, WIRE_FOR_XDP] {
        let text = mail_after_ratios(&measured(&[wire, GRO]));
        assert!(text.starts_with("Use cls_bpf, with GRO on:"), "{text}");
        assert_says(
            &text,
            &["less than xdpgeneric with GRO off", "$ hookbench export"],
        );
        let saving = number_after(&text, "per packet, ");
        assert!((2700.0..3200.0).contains(&saving), "{text}");
        // The two cases don't share rounds, and nothing says that the machine kept its speed.
        assert!(number_after(&text, "+/- ") > 600.0, "{text}");
    }
}

#[test]
fn a_lead_that_comes_only_from_slowing_generic_xdp_is_none() {
    let slowed: &[_] = &[("xdpgeneric", 6000.0), ("cls_bpf", 2900.0)];
    let text = mail_after_ratios(&measured(&[WIRE_FOR_XDP, slowed]));
    assert!(
        text.starts_with("The data can't tell cls_bpf from xdpgeneric with GRO off"),
        "{text}"
    );
    let text = mail_after_ratios(&measured(&[WIRE, slowed]));
    assert_says(&text, &["Use cls_bpf: it", "That holds with GRO off."]);

    let mut alone = measured(&[WIRE, GRO]);
    alone.cases.remove(0);
    assert!(!mail(&alone).contains("less than"));
}

#[test]
fn a_port_that_fails_on_merged_skbs_gets_no_credit_for_gro() {
    let mut record = measured(&[WIRE, GRO]);
    for case in &mut record.cases {
        case.params.tc_program = Some(program("port.o"));
        case.checked = Some(Checked::Alike {
            packets: 20,
            coverage: None,
            needs_gro_off: true,
            exceptions: Vec::new(),
            helper: None,
        });
    }
    let text = mail_after_ratios(&record);
    assert!(text.starts_with("Use cls_bpf, with GRO off:"), "{text}");
    assert!(!text.contains("GRO can be on"), "{text}");
}

#[test]
fn an_export_that_a_port_might_beat_earns_xdp_no_advice() {
    let mut record = measured(&[WIRE_FOR_XDP]);
    assert!(mail_after_ratios(&record).starts_with("Use xdpgeneric"));
    record.cases[0].excess_pull = Some("has a side effect (my.c:3) before a bounds check".into());
    let text = mail_after_ratios(&record);
    assert!(!text.contains("Use xdpgeneric"), "{text}");
    assert_says(&text, &["A port by hand may beat both", "(my.c:3)"]);
}
