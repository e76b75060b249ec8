//! Real results that are easy to misread, and what their reports must say.

use crate::support::{Outcome, Scratch, fixture};

fn report(name: &str, options: &str) -> Outcome {
    let path = fixture(&format!("{name}.json.gz"));
    Scratch::new().hookbench(&format!("report '{}' {options}", path.display()))
}

#[test]
fn two_speeds_earn_a_warning_and_every_round_counts() {
    let both = "xdpgeneric's receiver entry p50 was 429 in 12 rounds and 829 in 18";
    report("stepped", "").expect(0, &[both, "rounds: 30,"]);
    // The faster rounds alone would give 337 +/- 2.
    report("stepped", "--format mail").expect(0, &[both, "can't tell what linearization costs"]);
}

#[test]
fn an_arm_that_drops_everything_has_no_one_way_latency() {
    let figures = report("oneway-of-dropped", "--format csv").figures();
    assert!(figures.get("none", "oneway p50") > 0.0);
    let mut latencies = figures.rows.iter().filter(|row| &row[4] == "oneway");
    assert!(latencies.all(|row| &row[0] == "none" && row[1].is_empty()));
}

#[test]
fn there_is_no_linearization_cost_where_the_other_arm_copied_too() {
    let text = report("negative-linearization", "").exits(
        0,
        &[
            "The data doesn't tell what linearization costs",
            "xdpgeneric-nolinear still copied",
        ],
    );
    assert!(!text.says("Linearization costs"));
    let figures = report("negative-linearization", "--format csv").figures();
    let is_the_cost = |row: &csv::StringRecord| {
        [&row[0], &row[1], &row[2], &row[4]]
            == ["xdpgeneric", "xdpgeneric-nolinear", "receiver", "entry"]
    };
    assert!(!figures.rows.iter().any(is_the_cost));
}

#[test]
fn the_time_per_packet_is_the_inverse_of_the_rate() {
    let figures = report("ns-per-pkt", "--format csv").figures();
    for arm in ["none", "xdpgeneric", "cls_bpf", "cls_bpf-pull"] {
        let product = figures.get(arm, "rate pps") * figures.get(arm, "cost per_packet");
        assert!((product / 1e9 - 1.0).abs() < 1e-6, "{arm}: {product}");
    }
}

#[test]
fn merged_skbs_are_compared_in_bits() {
    report("tso-vs-none", "").expect(0, &["diff +/- Mbit/s"]);
    report("ns-per-pkt", "").expect(0, &["diff +/- pps"]);
}

#[test]
fn a_pace_that_cannot_fit_the_duration_is_refused_at_once() {
    Scratch::new()
        .hookbench("run --duration 2s --traffic xsk --rate 100 --batch 32")
        .expect(
            2,
            &["--duration 2s is too short for this --rate and --batch"],
        );
}

#[test]
fn unlike_runs_are_not_joined_as_repeats() {
    let scratch = Scratch::with_sample();
    let with_fact = |state: &str| {
        let edit = format!(r#"s/"environment":{{/&"init_on_alloc":"{state}",/"#);
        scratch
            .sh(&format!("sed '{edit}' result.json > {state}.json"))
            .ok();
    };
    with_fact("on");
    with_fact("off");
    scratch
        .hookbench("compare on.json off.json")
        .expect(0, &["init_on_alloc differs: on before, off after"]);
    scratch
        .hookbench("compare on.json,off.json result.json")
        .expect(
            1,
            &["not repeats: init_on_alloc is on in one and off in the other"],
        );
}

#[test]
fn there_is_no_advice_under_a_sniffer() {
    let text = report("both-copy", "").exits(0, &["No advice: a sniffer is listening"]);
    assert!(!text.says("Use "));
    // The sniffer delays the stand-in for xdpgeneric-nolinear, so an estimate would be negative.
    assert!(text.says("no linearization cost to give: its estimate rests on cls_bpf"));
}
