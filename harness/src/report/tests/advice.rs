//! The advice, on results whose faults and costs are drawn at random.

use super::{arm, prose, record, shown};
use crate::record::{ArmResult, Outcome, Record};
use crate::report::Format;

const HOOKS: [&str; 5] = [
    "xdpgeneric",
    "cls_bpf",
    "cls_bpf-pull",
    "tcx",
    "xdpgeneric-frags",
];

/// An arm, and whether it was made to behave unlike the original.
fn random_arm(rng: &mut fastrand::Rng, hook: &str) -> (ArmResult, bool) {
    let fault = if hook == HOOKS[0] {
        None
    } else {
        Some(rng.usize(..12))
    };
    let copies = rng.bool();
    let mut result = arm(hook, 100 * rng.u64(1..4), |counts| {
        counts.copied = if copies { 100 } else { 0 };
        if fault == Some(0) {
            (counts.pass, counts.drop) = (99, 1);
        }
    });
    let mut outcome = Outcome {
        offered: 1000,
        passed: 1000,
        delivered: 1000,
        ..Outcome::default()
    };
    match fault {
        Some(1) => outcome.delivered = rng.u64(..900),
        Some(2) => (outcome.passed, outcome.delivered, outcome.sent_on) = (500, 500, 500),
        _ => {}
    }
    result.outcome = Some(outcome);
    // Mostly the rate follows from the cost, and sometimes the CPU is idle for half the time.
    let cost = 2000 + 200 * rng.u64(..3);
    let idle_factor = if rng.usize(..6) == 0 { 2 } else { 1 };
    let noise = [5, 60, 900][rng.usize(..3)];
    for delivery in result
        .rounds
        .iter_mut()
        .flat_map(|round| &mut round.delivery)
    {
        let busy = delivery.packets * (cost + rng.u64(..noise));
        delivery.bytes = delivery.packets * 1514;
        delivery.busy = Some(busy);
        delivery.elapsed = busy * idle_factor;
    }
    (result, matches!(fault, Some(0..=2)))
}

/// Whether the CSV shows `arm` to be clearly worse than `other`.
fn is_worse(record: &Record, arm: &str, other: &str) -> bool {
    shown(record, Format::Csv).lines().any(|line| {
        let row: Vec<&str> = line.split(',').collect();
        let more_is_worse = match row[5] {
            "cpu_per_packet" => true,
            "bps" => false,
            _ => return false,
        };
        let [low, high] = [row[7], row[8]].map(|end| end.parse::<f64>().unwrap());
        let (is_more, is_less) = match (row[0], row[1]) {
            pair if pair == (arm, other) => (low > 0.0, high < 0.0),
            pair if pair == (other, arm) => (high < 0.0, low > 0.0),
            _ => return false,
        };
        if more_is_worse { is_more } else { is_less }
    })
}

fn between<'t>(text: &'t str, start: &str, end: &str) -> Option<&'t str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// The cells of an arm's row in the table whose title has these words.
fn row<'t>(text: &'t str, title: &str, arm: &str) -> Vec<&'t str> {
    let table = text
        .split("\n#")
        .flat_map(|part| part.split_once(title))
        .last()
        .unwrap()
        .1;
    let line = table
        .lines()
        .find(|line| line.starts_with(&format!("| {arm} |")))
        .unwrap();
    line.split('|').map(str::trim).skip(2).collect()
}

#[test]
fn advice_never_names_a_faulty_or_slower_arm_and_its_words_match_the_tables() {
    let mut rng = fastrand::Rng::with_seed(12);
    let mut with_advice = 0;
    let mut disputed = 0;
    for _ in 0..150 {
        let hooks = &HOOKS[..rng.usize(2..=HOOKS.len())];
        let (arms, faults): (Vec<_>, Vec<_>) =
            hooks.iter().map(|hook| random_arm(&mut rng, hook)).unzip();
        let sound: Vec<&str> = hooks
            .iter()
            .zip(faults)
            .filter(|(_, is_faulty)| !is_faulty)
            .map(|(hook, _)| *hook)
            .collect();
        let record = record(arms);
        let text = prose(&record);
        assert_eq!(
            text.contains("ruled out"),
            sound.len() < hooks.len(),
            "{text}"
        );
        disputed += usize::from(text.contains("the measures disagree"));
        let Some(winners) = between(&text, "Use ", ":") else {
            continue;
        };
        with_advice += 1;
        for winner in winners.split(" or ") {
            assert!(sound.contains(&winner), "{winner} in {text}");
            assert!(
                !sound.iter().any(|other| is_worse(&record, winner, other)),
                "{winner} in {text}"
            );
        }

        let Some(rival) = between(&text, " less than ", " ") else {
            continue;
        };
        let rival = rival.trim_end_matches([',', ';', '.']);
        let markdown = shown(&record, Format::Markdown).replace('\\', "");
        let best = match between(&text, ": ", " takes").unwrap() {
            "it" => winners,
            named => named,
        };
        let [of_best, of_rival] =
            [best, rival].map(|arm| row(&markdown, "per packet in all (", arm));
        let figures = format!(
            "takes {} ns of CPU per packet in all, {} +/- {} less",
            of_best[0], of_rival[2], of_rival[3]
        );
        assert!(text.contains(&figures), "{figures} in {text}");
        if let Some(gain) = between(&text, &format!("Throughput with {best} is "), " against") {
            assert_eq!(gain, format!("{} +/- {}", of_rival[4], of_rival[5]));
        }
        let copies = [best, rival].map(|arm| row(&markdown, "skbs, as observed", arm)[0] == "100%");
        assert_eq!(text.contains("both copy"), copies == [true, true], "{text}");
        assert_eq!(
            text.contains("which copied 100%"),
            copies == [false, true],
            "{text}"
        );
    }
    assert!(
        with_advice > 30 && disputed > 10,
        "{with_advice} and {disputed}"
    );
}

#[test]
fn an_arm_that_delivers_what_its_program_dropped_is_ruled_out() {
    let dropping = |hook, delivered| {
        let mut result = arm(hook, 100, |counts| (counts.pass, counts.drop) = (0, 100));
        result.outcome = Some(Outcome {
            offered: 1000,
            dropped: 1000,
            delivered,
            ..Outcome::default()
        });
        result
    };
    let text = prose(&record(vec![
        dropping("xdpgeneric", 0),
        dropping("cls_bpf", 1000),
    ]));
    assert!(text.contains("cls_bpf is ruled out"), "{text}");
    assert!(text.contains("delivered 100% of the frames though the program didn't pass them"));
}

#[test]
fn only_merging_that_generic_xdp_did_not_meet_counts_as_a_gain_from_gro() {
    for (frames_at_xdp, is_ruled_out) in [(100, true), (110, true), (900, false)] {
        let mut record = record(vec![
            arm("xdpgeneric", 200, |counts| {
                counts.wire_packets = frames_at_xdp
            }),
            arm("cls_bpf", 60, |counts| counts.wire_packets = 900),
        ]);
        assert!(!prose(&record).contains("ruled out"));
        record.cases[0].broken_by_merging = Some("edits packets".into());
        assert_eq!(prose(&record).contains("ruled out: GRO"), is_ruled_out);
    }
}
