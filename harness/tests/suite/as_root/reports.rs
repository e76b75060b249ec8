//! What `run` prints. A busy machine adds warnings and withholds figures, so these run alone.

use test_tag::tag;

use crate::support::Scratch;

#[tag(root, alone)]
#[test]
fn a_saved_result_shows_again_without_root_and_names_no_machine() {
    let scratch = Scratch::new();
    let first = scratch
        .hookbench("run --rounds 3 --hooks cls_bpf,cls_bpf --per-cpu -o result.json")
        .exits(0, &["null: cls_bpf#2", "per CPU"]);
    let again = "chmod 755 . && cp $(command -v hookbench) h && setpriv --reuid 65534 --regid 65534 --clear-groups ./h report result.json";
    assert_eq!(scratch.sh(again).ok(), first.stdout);
    let saved = std::fs::read_to_string(scratch.path("result.json")).unwrap();
    assert!(
        !saved.contains("198.18.")
            && !saved.contains(&format!("\"{}\"", scratch.sh("uname -n").ok().trim()))
    );
}

#[tag(root, alone)]
#[test]
fn the_mail_for_two_arms_is_short_and_has_three_percentiles_on_both_sides() {
    let run = "run --hooks xdpgeneric,xdpgeneric-nolinear --duration 9s --format mail";
    let outcome = Scratch::new()
        .hookbench(run)
        .exits(0, &["arm p50 p90 p99 p50 p90 p99"]);
    let mail = &outcome.stdout;
    // Warnings depend on what else the machine is doing.
    let paragraphs: Vec<_> = mail
        .split("\n\n")
        .filter(|text| !text.starts_with("  Warning"))
        .collect();
    assert_eq!(paragraphs.len(), 3, "{mail}");
    assert!(paragraphs.join("\n\n").lines().count() <= 20, "{mail}");
    assert!(mail.lines().all(|line| line.len() <= 72), "{mail}");
    assert!(paragraphs[0].contains("inearization costs") && paragraphs[1].contains("(cache hot;"));
    // Work that takes this long shows its progress in a log.
    assert!(
        outcome.stderr.contains("%, case 1 of 1, round "),
        "{}",
        outcome.stderr
    );
}

#[tag(root, alone)]
#[test]
fn the_default_reports_fit_a_screen() {
    let scratch = Scratch::new();
    // Warnings depend on what else the machine is doing.
    let lines = |report: String| {
        let paragraphs = report
            .split("\n\n")
            .filter(|text| !text.starts_with("  Warning"));
        paragraphs.collect::<Vec<_>>().join("\n\n").lines().count()
    };
    let text = scratch.hookbench("run --rounds 12 -o result.json").ok();
    assert!(lines(text.clone()) <= 80, "{text}");
    assert!(
        scratch
            .sh("cat result.json")
            .ok()
            .contains(r#""question":"cost_of_copy""#)
    );
    let mail = scratch.hookbench("report result.json --format mail").ok();
    assert!(lines(mail.clone()) <= 26, "{mail}");
    let of_make_run = "run --traffic tcp-stream,xsk --rounds 4 --format mail";
    let sweep = scratch.hookbench(of_make_run).ok();
    // `make run` adds four lines of its own to these.
    assert!(lines(sweep.clone()) <= 41, "{sweep}");
    assert_eq!(sweep.matches("\n  cls_bpf  ").count(), 2, "{sweep}");
}
