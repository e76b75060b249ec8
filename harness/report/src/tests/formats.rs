//! What each format holds, and that any names are safe in it.

use super::made_up::{
    arm, assert_says, compared, program, prose, record, set_stacks, shown, usual,
};
use crate::Format;
use hookbench_record::model::Unit;
use hookbench_record::{Profile, Warning};

#[test]
fn the_text_has_each_figure_once_and_no_empty_column() {
    let text = prose(&usual(|_| {}));
    assert_says(
        &text,
        &[
            "arm p50 p90 p99 xdpgeneric 201 202 202 +/- (95%)",
            "linearization cost 160 160 160",
            "(method: prelinearized)",
            "Use cls_bpf: it takes 91 ns",
            "copied 100% of the skbs",
        ],
    );
    assert_eq!(text.matches("Use ").count(), 1);
    assert!(!text.contains("sender") && !text.contains("lost"), "{text}");
}

#[test]
fn the_csv_has_the_answer_first_and_a_difference_for_each_pair() {
    let csv = shown(&usual(|_| {}), Format::Csv);
    assert!(csv.starts_with("arm,versus,side,params,metric,stat,value,low,high,unit\n"));
    let rows: Vec<Vec<&str>> = csv
        .lines()
        .filter(|line| line.contains(",entry,p50,"))
        .map(|line| line.split(',').collect())
        .collect();
    let figures: Vec<_> = rows
        .iter()
        .map(|row| (row[0], row[1], row[6].parse::<f64>().unwrap().round()))
        .collect();
    let xdp = "xdpgeneric";
    let nolinear = "xdpgeneric-nolinear";
    let tc = "cls_bpf";
    assert_eq!(
        figures,
        [
            (xdp, nolinear, 160.0),
            (xdp, "", 201.0),
            (xdp, tc, 140.0),
            (nolinear, "", 41.0),
            (nolinear, tc, -21.0),
            (tc, "", 61.0)
        ]
    );
}

#[test]
fn an_unseen_function_is_never_zero_percent() {
    let mut record = usual(|_| {});
    let functions = vec![("seen".into(), true), ("inlined".into(), true)];
    let profile = Profile {
        event: "cpu-clock".into(),
        functions,
        scale: None,
    };
    set_stacks(&mut record.cases[0], profile, &[("a;seen;b", 1), ("a", 3)]);
    assert!(prose(&record).contains("seen 25.00% inlined is not visible"));
    assert!(!shown(&record, Format::Csv).contains("inlined"));
}

#[test]
fn any_names_leave_the_text_fit_for_mail_and_the_rest_inert() {
    let mut rng = fastrand::Rng::with_seed(9);
    let pieces = [
        "--- ",
        "#",
        "\n",
        "\r",
        " ",
        "\u{e9}",
        "\u{1b}[2J",
        "<img src=x>",
        "</script>",
        "|",
        "=1+1",
        "averyveryverylongname",
    ];
    for _ in 0..60 {
        let mut name = || {
            (0..rng.usize(1..25))
                .map(|_| pieces[rng.usize(..pieces.len())])
                .collect::<String>()
        };
        let mut record = record(vec![
            arm("xdpgeneric", 1 << 29, |_| {}),
            arm("cls_bpf", 9, |_| {}),
        ]);
        record.command = name();
        record.warnings.add([Warning::LeftOut { reason: name() }]);
        record.cases[0].facts.set(name(), name());
        let profile = Profile {
            event: name(),
            functions: vec![(name(), true)],
            scale: None,
        };
        set_stacks(&mut record.cases[0], profile, &[(&(name() + "x"), 5)]);
        record.cases.push(record.cases[0].clone());
        for case in &mut record.cases {
            case.params.program = Some(program(&name()));
        }
        let text = shown(&record, Format::Text) + &shown(&record, Format::Mail);
        let command = hookbench_base::shell::ShellCommand::from_line(&record.command);
        let is_one_word = |line: &str| {
            let word = line.trim_start().trim_start_matches("$ ");
            let word = word.trim_end_matches(" \\");
            // Those of the export command hold the program's name.
            let ends = [":entry", "-tc.o"].map(|end| word.trim_end_matches('\'').ends_with(end));
            let is_operand = line.starts_with("      ") && ends.contains(&true);
            is_operand || command.words().contains(&word.into())
        };
        let is_fit = |line: &str| {
            let is_short = line.len() <= 72 || is_one_word(line);
            line.is_empty() || is_short && line.starts_with("  ") && !line.ends_with(' ')
        };
        assert!(
            text.split('\n').all(is_fit)
                && text.chars().all(|c| c == '\n' || (' '..='~').contains(&c))
                && !text.contains("\n\n\n"),
            "{text}"
        );
        let html = shown(&record, Format::Html);
        assert!(!html.contains("<img") && html.matches("</script>").count() == 1);
        for row in csv::Reader::from_reader(shown(&record, Format::Csv).as_bytes())
            .into_records()
            .map(Result::unwrap)
        {
            assert!(
                [0, 1, 3, 5]
                    .iter()
                    .all(|&column| !row[column].starts_with(['=', '+', '-', '@'])),
                "{row:?}"
            );
        }
    }
}

#[test]
fn instructions_are_never_shown_as_time() {
    let mut counted = usual(|_| {});
    counted.clock.unit = Unit::Instructions;
    assert!(
        !prose(&counted).contains(" ns")
            && !prose(&counted).contains("pps")
            && !shown(&counted, Format::Csv).contains("1/s")
    );
    assert!(compared(usual(|_| {}), counted).is_err());
}
