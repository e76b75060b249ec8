//! Saved results.

use crate::support::{Scratch, files_under, fixture, repository};

#[test]
fn the_sample_of_format_1_opens_whole() {
    let scratch = Scratch::with_sample();
    let again =
        "hookbench report result.json --format json > new.json && hookbench report new.json";
    assert_eq!(
        scratch.sh(again).ok(),
        scratch.hookbench("report result.json").ok()
    );
    assert_eq!(
        scratch.hookbench("report new.json --format json").ok(),
        scratch.sh("cat new.json").ok()
    );
    scratch
        .hookbench("report result.json --format csv")
        .figures()
        .assert_copies();
    scratch
        .hookbench("report result.json --format markdown")
        .expect(0, &["| arm | receiver p50 |"]);
}

#[test]
fn a_result_from_before_exports_were_surveyed_opens_whole() {
    let scratch = Scratch::new();
    let sample = fixture("format-1-4f1f791.json.gz");
    let report = format!("report '{}'", sample.display());
    scratch.hookbench(&report).expect(
        0,
        &[
            "doesn't run a devmap entry's own program",
            "--set $'target={a=1,b=2}'",
        ],
    );
}

#[test]
fn a_profile_of_folded_stacks_shows_whichever_rounds_and_windows_count() {
    for path in [
        fixture("released-remote.json.gz"),
        fixture("format-1-564164e-remote.json.gz"),
    ] {
        let scratch = Scratch::new();
        let text = scratch.sh(&format!("gzip -dc '{}'", path.display())).ok();
        let mut result: serde_json::Value = serde_json::from_str(&text).unwrap();
        result["cases"][0]["arms"][0]["profile"] = serde_json::json!({
            "event": "cpu-clock", "functions": [["b", true]], "stacks": {"a;b": 1, "a": 3},
        });
        scratch.write("result.json", result.to_string());
        let figures = scratch
            .hookbench("report result.json --format csv")
            .figures();
        let count = |metric, stat| {
            let is_it = |row: &&csv::StringRecord| (&row[4], &row[5]) == (metric, stat);
            figures.rows.iter().filter(is_it).count()
        };
        assert_eq!(figures.get("xdpgeneric", "profile b"), 25.0);
        assert_eq!(count("profile", "b"), count("machine", "cpu_distance"));
        assert!(!figures.stderr.contains("profile"), "{}", figures.stderr);
    }
}

#[test]
fn a_result_reads_the_same_after_mail_and_editors() {
    let scratch = Scratch::with_sample();
    let expected = scratch.hookbench("report result.json").ok();
    scratch
        .sh("hookbench report result.json --format json > format-2.json")
        .ok();
    for filter in [
        "sed 's/$/\\r/'",
        "sed '1s/^/\\xef\\xbb\\xbf/'",
        "python3 -m json.tool --sort-keys",
        "gzip",
        "iconv -t UTF-16",
    ] {
        for file in ["result.json", "format-2.json"] {
            for script in [
                format!("{filter} < {file} > other && hookbench report other"),
                format!("{filter} < {file} | hookbench report /dev/stdin"),
            ] {
                assert_eq!(scratch.sh(&script).ok(), expected, "{script}");
            }
        }
    }
}

#[test]
fn a_result_that_cant_be_read_says_why() {
    let scratch = Scratch::with_sample();
    let damage = [
        ("head -c 3000 result.json", "truncated"),
        ("gzip < result.json | head -c 3000", "cut short"),
        ("echo '{\"format\": 99, \"all\": \"new\"}'", "format 99"),
        ("echo '[1]'", "damaged"),
        ("echo '{}'", "not a hookbench result"),
        ("sed 's/\"seen\":/&1/' result.json", "damaged"),
        ("true", "empty"),
        ("truncate -s 1025M other", "1024 MiB"),
    ];
    for (make, cause) in damage {
        scratch
            .sh(&format!("{make} > other; hookbench report other"))
            .expect(1, &[cause]);
    }
}

#[test]
fn compare_finds_a_slower_arm_and_nothing_in_a_copy() {
    let scratch = Scratch::with_sample();
    scratch
        .hookbench("compare result.json result.json --fail-above 2%")
        .expect(
            4,
            &[
                "can't tell whether receiver entry p50 changed",
                "Unpaired",
                "Give each side more runs",
            ],
        );
    scratch.sh("sed 's/\"xdpgeneric\"/\"was\"/; s/\"cls_bpf\"/\"xdpgeneric\"/; s/\"was\"/\"cls_bpf\"/' result.json > swapped.json").ok();
    let worse = "--fail-above allows: cls_bpf receiver entry p50 +";
    scratch
        .hookbench("compare result.json result.json swapped.json --fail-above 5%")
        .expect(3, &[worse, "in swapped.json: "]);
    scratch
        .hookbench("compare result.json,result.json,result.json swapped.json --format csv")
        .expect(0, &["versus-file=result.json", "counts once"]);
}

#[test]
fn a_count_that_overflows_is_damage() {
    let path = fixture("overflow.json.gz");
    Scratch::new()
        .hookbench(&format!("report '{}'", path.display()))
        .expect(1, &["the result is damaged"]);
}

#[test]
fn a_wrong_frame_fails_the_gate_and_survives_joining_in_any_order() {
    let scratch = Scratch::new();
    for name in ["intact.json", "wrong-payload.json"] {
        std::fs::copy(fixture(name), scratch.path(name)).unwrap();
    }
    let compare = |files: &str| scratch.hookbench(&format!("compare {files} --fail-above 5%"));
    compare("intact.json intact.json").expect(0, &["within --fail-above"]);
    compare("intact.json wrong-payload.json").expect(
        3,
        &["allows: for wrong-payload.json: xsk-copy: payload WRONG"],
    );
    for both in [
        "intact.json,wrong-payload.json",
        "wrong-payload.json,intact.json",
    ] {
        let named = ["payload WRONG (in wrong-payload.json)"];
        compare(&format!("{both} intact.json")).expect(0, &named);
        compare(&format!("intact.json {both}")).expect(3, &named);
    }
}

#[test]
fn a_large_result_opens_in_little_more_memory_than_its_file() {
    let scratch = Scratch::new();
    let path = repository().join("results/remote.json.gz");
    let text = scratch.sh(&format!("gzip -dc '{}'", path.display())).ok();
    let mut result: serde_json::Value = serde_json::from_str(&text).unwrap();
    let case = result["cases"][0].clone();
    let copies = (40 << 20) / case.to_string().len();
    result["cases"] = vec![case; copies].into();
    scratch.write("large.json", result.to_string());
    scratch
        .sh("ulimit -d 80000; hookbench report large.json --format mail")
        .expect(0, &["Linearization"]);
}

#[test]
fn a_profile_has_the_side_at_which_its_command_measures() {
    for (name, side) in [("tx", "sender"), ("headroom-veth", "receiver")] {
        let path = repository().join(format!("results/{name}.json.gz"));
        let report = format!("report '{}' --format csv", path.display());
        let rows = Scratch::new().hookbench(&report).figures().rows;
        for metric in ["profile", "function_cost"] {
            let sides = Vec::from_iter(
                rows.iter()
                    .filter(|row| &row[4] == metric)
                    .map(|row| &row[2]),
            );
            assert!(
                !sides.is_empty() && sides.iter().all(|found| *found == side),
                "{name} {metric}"
            );
        }
    }
}

#[test]
fn every_text_table_survives_git_am() {
    let scratch = Scratch::with_sample();
    scratch
        .sh(&format!(
            "sed 's/\"program\":\"pass\"/&,\"nic\":\"{}\"/' result.json > long.json",
            "--- l\u{f6}ng".repeat(20)
        ))
        .ok();
    let references = files_under(&repository().join("results"), ".json.gz");
    assert!(references.len() >= 5);
    let reports = references
        .iter()
        .map(|path| format!("report '{}'", path.display()));
    scratch.sh("git init -q . && git config user.name test && git config user.email test@example.org && git commit -qm base --allow-empty").ok();
    let commands = reports.chain([
        "report long.json".into(),
        "compare result.json long.json".into(),
    ]);
    for arguments in commands.flat_map(|command| [format!("{command} --format mail"), command]) {
        let table = scratch.hookbench(&arguments).ok();
        assert!(
            table.is_ascii() && table.lines().all(|line| line.len() <= 72),
            "{arguments}"
        );
        scratch.write("message", format!("Subject\n\n{table}"));
        let round_trip = "date +%N > f && git add f && git commit -qF message --cleanup=strip && git format-patch -1 --stdout > mail \
            && git reset -q --hard HEAD~ && git am -q mail && git log -1 --format=%b";
        assert_eq!(
            scratch.sh(round_trip).ok().trim_end(),
            table.trim_end(),
            "{arguments}"
        );
    }
}

#[test]
fn the_short_help_of_run_fits_a_screen_and_the_long_one_has_the_rest() {
    let help = |option: &str| Scratch::new().hookbench(&format!("run {option}")).ok();
    let short = help("-h");
    assert!(short.lines().count() <= 60 && short.contains("--maps-from"));
    assert!(!short.contains("--tap-path") && help("--help").contains("--tap-path"));
}

#[test]
fn help_leads_with_examples_and_the_manual_covers_the_commands() {
    let scratch = Scratch::new();
    for command in ["", "run", "tx", "check", "vm"] {
        assert!(
            scratch
                .hookbench(&format!("{command} --help"))
                .ok()
                .starts_with("Examples:")
        );
    }
    scratch
        .hookbench("completions bash")
        .expect(0, &["--hooks"]);
    scratch
        .sh("hookbench man . && cat hookbench-run.1")
        .expect(0, &["offloads"]);
}

#[test]
fn instructions_of_unlike_cpu_models_are_not_compared() {
    let scratch = Scratch::new();
    let result = fixture("released-kernels.json.gz");
    scratch
        .sh(&format!(
            "gzip -dc '{}' > old.json; sed 's/version 2.5+/& (x86-64-v3)/' old.json > new.json",
            result.display()
        ))
        .ok();
    scratch.hookbench("compare new.json new.json").ok();
    for gate in ["", "--fail-above 5%"] {
        scratch
            .hookbench(&format!("compare old.json new.json {gate}"))
            .expect(1, &["(x86-64-v3), which runs other code"]);
    }
}
