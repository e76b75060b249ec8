//! The short form of real results, and where a report and its warnings go.

use serde_json::{Value, json};

use crate::support::{Scratch, fixture};

fn with_fixture(name: &str) -> Scratch {
    let scratch = Scratch::new();
    std::fs::copy(fixture(&format!("{name}.json.gz")), scratch.path("r.gz")).unwrap();
    scratch
}

/// Its first paragraph is the answer, and its second the table.
fn mail_of(name: &str, most_lines: usize) -> Vec<String> {
    let mail = with_fixture(name)
        .hookbench("report r.gz --format mail")
        .ok();
    assert!(mail.lines().count() <= most_lines, "{mail}");
    let unwrapped = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    mail.split("\n\n").map(unwrapped).collect()
}

#[test]
fn a_default_run_fits_a_screen_and_does_not_advise_the_pull() {
    let mail = mail_of("advises-pull", 28);
    assert!(
        mail[0].contains("Use tcx:") && !mail[0].contains("pull"),
        "{}",
        mail[0]
    );
    let text = with_fixture("advises-pull").hookbench("report r.gz").ok();
    assert!(text.lines().count() <= 80, "{text}");
    // Its whole cost under generic XDP.
    assert_eq!(text.matches(" 2,505 ").count(), 1, "{text}");
}

#[test]
fn a_patch_over_eight_cases_is_one_sentence_and_one_table() {
    let [answer, table, _set_up] = &mail_of("patch-sweep", 30)[..] else {
        panic!("more than an answer, a table and the set-up");
    };
    assert!(!answer.contains(". "), "{answer}");
    assert!(answer.ends_with("the copied share fell from 100% to 0% for size=1514."));
    assert!(
        table.contains("drop size=64 658 2.6 673 0 +2.3%"),
        "{table}"
    );
    assert_eq!(table.matches("-25.9%").count(), 4);
    assert_eq!(table.matches("100% -> 0%").count(), 4);
}

#[test]
fn three_kernels_are_three_columns_and_each_is_named_by_its_release() {
    let [_answer, table, warnings, set_up] = &mail_of("three-kernels", 30)[..] else {
        panic!("more than an answer, a table, the warnings and the set-up");
    };
    for part in [
        "6.1.0",
        "6.12.122",
        "7.3.4",
        "tcx - 207 - 255",
        "linearization cost 1,508 2,122 +40.8%",
    ] {
        assert!(table.contains(part), "{part} in {table}");
    }
    assert_eq!(warnings.matches("Warning").count(), 3, "{warnings}");
    for release in [
        "6.1.0-59-cloud-amd64",
        "6.12.122+deb12-cloud-amd64",
        "7.3.4+deb13-amd64",
    ] {
        assert!(set_up.contains(release), "{set_up}");
    }
}

#[test]
fn the_copys_table_has_three_percentiles_on_both_sides() {
    let mail = mail_of("tso-vs-none", 24);
    assert!(mail[0].contains("merged skbs of "), "{}", mail[0]);
    let table = &mail[1];
    assert!(
        table.contains("sender ... arm p50 p90 p99 p50 p90 p99 xdpgeneric"),
        "{table}"
    );
}

#[test]
fn a_terminal_gets_the_short_form_and_a_pipe_the_text() {
    let scratch = with_fixture("advises-pull");
    let [mail, text] = ["mail", "text"].map(|format| {
        scratch
            .hookbench(&format!("report r.gz --format {format}"))
            .ok()
    });
    assert_eq!(
        scratch.on_a_terminal("hookbench report r.gz"),
        mail.clone() + "For every table, add --format text.\n"
    );
    assert_eq!(
        scratch.on_a_terminal("hookbench report r.gz --format mail"),
        mail
    );
    assert_eq!(scratch.on_a_terminal("hookbench report r.gz | cat"), text);
}

#[test]
fn a_warning_reaches_a_terminal_or_a_log_once() {
    let scratch = with_fixture("advises-pull");
    let times = |shown: String| shown.matches("mix two speeds").count();
    for rest in [
        "",
        "--format text",
        "--format markdown",
        "--format csv",
        "| cat",
        "> file",
        "--format html | wc",
    ] {
        let shown = scratch.on_a_terminal(&format!("hookbench report r.gz {rest}"));
        assert_eq!(times(shown), 1, "{rest}");
    }
    assert_eq!(times(scratch.hookbench("report r.gz 2>&1").ok()), 1);
}

#[test]
fn the_gate_refuses_results_of_one_round() {
    let scratch = Scratch::with_sample();
    let mut result: serde_json::Value =
        serde_json::from_str(&scratch.sh("cat result.json").ok()).unwrap();
    for arm in result["cases"][0]["arms"].as_array_mut().unwrap() {
        arm["rounds"].as_array_mut().unwrap().truncate(1);
    }
    result["cases"][0]["runs"] = serde_json::json!([]);
    scratch.write("one.json", result.to_string());
    scratch
        .hookbench("compare one.json one.json")
        .expect(0, &["too few rounds"]);
    scratch
        .hookbench("compare one.json one.json --fail-above 5%")
        .expect(4, &["too few rounds for an interval"]);
}

#[test]
fn advice_to_move_a_users_program_says_what_a_check_of_it_found() {
    let scratch = with_fixture("advises-pull");
    let mut record: Value = serde_json::from_str(&scratch.sh("zcat r.gz").ok()).unwrap();
    record["cases"][0]["params"]["program"] = "my.o:filter".into();
    let mut report_with = |checked: Value| {
        record["cases"][0]["checked"] = checked;
        scratch.write("r.json", record.to_string());
        scratch.hookbench("report r.json --format mail")
    };
    report_with(Value::Null).expect(0, &["Use tcx:", "`hookbench check` tells whether"]);
    let alike = json!({"alike": {"packets": 31, "needs_gro_off": true, "exceptions": ["with a VLAN tag in the frame"]}});
    report_with(alike).expect(
        0,
        &[
            "Use tcx, with GRO off:",
            "does the same at both hooks on 31 packets, except with a VLAN tag in the frame.",
        ],
    );
    report_with(json!({"failed": {"reason": "no veth"}}))
        .expect(0, &["couldn't be checked: no veth."]);
    let unlike = report_with(json!({"unlike": {"how": "a packet differs"}}));
    let unlike = unlike.exits(0, &["ruled out: a packet differs"]);
    assert!(!unlike.says("Use tcx") && !unlike.says("Use cls_bpf"));
}
