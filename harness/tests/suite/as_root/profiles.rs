//! What the profiler finds in real programs. Their costs are tested in a guest, where they are exact.

use test_tag::tag;

use crate::support::{Figures, Scratch, eventually};

/// The stats of one of an arm's metrics, with their values.
fn costs(figures: &Figures, arm: &str, metric: &str) -> Vec<(String, f64)> {
    let rows = figures.rows.iter();
    let rows = rows.filter(|row| (&row[0], &row[1], &row[4]) == (arm, "", metric));
    rows.map(|row| (row[5].into(), row[6].parse().unwrap()))
        .collect()
}

#[tag(root, alone)]
#[test]
fn a_program_is_profiled_under_its_own_names_at_both_hooks() {
    let scratch = Scratch::with_object("wait");
    let figures = scratch
        .measure("run --program wait.o --hooks xdpgeneric,cls_bpf-pull --profile --duration 2s");
    for arm in ["xdpgeneric", "cls_bpf-pull"] {
        let lines = costs(&figures, arm, "line_cost");
        assert_eq!(lines[0].0, "wait.c:15", "{arm}");
        let has_rewrite = lines.iter().any(|(line, _)| line == "[rewrite]");
        assert_eq!(has_rewrite, arm == "cls_bpf-pull");
        assert_eq!(costs(&figures, arm, "helper_cost")[0].0, "bpf_ktime_get_ns");
        let functions = costs(&figures, arm, "function_cost");
        let sum: f64 = functions.iter().map(|(_, cost)| cost).sum();
        assert!((sum - figures.get(arm, "cost cpu_per_packet")).abs() < 1.0);
        assert!(
            functions
                .iter()
                .all(|(name, _)| !name.contains("busy_wait"))
        );
    }
    assert!(figures.get("cls_bpf-pull", "helper_cost bpf_skb_pull_data") > 0.0);
    let page = scratch.hookbench("report result.json --format html").ok();
    assert!(page.contains("<title>busy_wait (") && page.contains("Widths are costs in"));
}

#[tag(root, serial)]
#[test]
fn the_program_of_another_run_on_the_same_cpu_is_not_taken_for_ours() {
    let scratch = Scratch::with_object("wait");
    let run = "run --hooks xdpgeneric --cpus 0 --traffic udp-stream --generator builtin";
    let other = scratch.start(&format!(
        "exec hookbench {run} --program wait.o --duration 30s -o other.json"
    ));
    eventually("the other run's traffic", || {
        scratch.path("other.json").exists().then_some(())
    });
    scratch.measure(&format!("{run} --profile --duration 2s"));
    drop(other);
    let saved = std::fs::read_to_string(scratch.path("result.json")).unwrap();
    assert!(saved.contains("bpf_prog_busy_wait") && !saved.contains("wait.c"));
}

#[tag(root, serial)]
#[test]
fn the_copy_is_split_for_each_size_against_no_hook() {
    let copy = "run --hooks xdpgeneric,xdpgeneric-nolinear --size 512,1514 --profile --duration 3s";
    let figures = Scratch::new().measure(&format!("{copy} --windows all"));
    for size in ["size=512", "size=1514"] {
        for part in ["allocating", "copying", "sum"] {
            let figure = format!("copy_cost {part}");
            assert!(figures.case(size).get("xdpgeneric", &figure) > 0.0);
        }
    }
}

#[tag(root, serial)]
#[test]
fn a_file_that_is_named_after_its_function_is_a_users_program_too() {
    let scratch = Scratch::with_object("wait");
    scratch.sh("mv wait.o busy_wait").ok();
    let run = "run --program ./busy_wait --hooks xdpgeneric,cls_bpf --profile --duration 2s";
    let figures = scratch.measure(run).case("program=busy_wait:busy_wait");
    assert_eq!(costs(&figures, "cls_bpf", "line_cost")[0].0, "wait.c:15");
}

#[tag(root, serial)]
#[test]
fn only_our_own_files_are_replaced_and_they_keep_their_modes() {
    let scratch = Scratch::new();
    scratch.write("p.svg", "<svg/>");
    let tx = "hookbench tx --modes udp --rounds 2 --profile -o p.json";
    scratch
        .sh(tx)
        .expect(0, &["saved the flame graph in p-2.svg"]);
    scratch
        .sh("chmod 600 p.json p-2.svg; chown 12345 p.json")
        .ok();
    scratch
        .sh(tx)
        .expect(0, &["saved the flame graph in p-2.svg"]);
    // No disk has these numbers, which are for local use.
    scratch
        .sh("mknod disk b 60 255; hookbench tx -o disk")
        .expect(1, &["it is a disk"]);
    let state = scratch.sh("cat p.svg; stat -c %a,%u p.json p-2.svg").ok();
    assert_eq!(state, "<svg/>600,12345\n600,0\n");
}
