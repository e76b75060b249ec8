//! The short form answers what was asked.

use super::made_up::{
    arm, assert_says, findings, mail, mail_after_ratios, program, prose, record, shown, usual,
    words,
};
use crate::Format;
use hookbench_analysis::Findings;
use hookbench_record::model::{ArmName, Fact, Kind, Params, Question};
use hookbench_record::{Record, Warning};

#[test]
fn the_question_follows_from_the_arms_and_the_settings() {
    let default = "none xdpgeneric xdpgeneric-nolinear cls_bpf tcx";
    for (arms, settings, question) in [
        (default, "program=pass", Question::CostOfCopy),
        (default, "program=my.o:f", Question::WhichHook),
        (default, "program=parse", Question::WhichHook),
        (
            "xdpgeneric xdpgeneric-nolinear",
            "program=my.o:f",
            Question::CostOfCopy,
        ),
        ("xdpgeneric cls_bpf", "program=pass", Question::WhichHook),
        ("none xdpgeneric", "link=dev", Question::CostOfCopy),
        (default, "baseline=old.o:f", Question::DidItChange),
    ] {
        let arms: Vec<ArmName> = arms
            .split(' ')
            .map(|name| name.to_string().try_into().unwrap())
            .collect();
        let (name, value) = settings.split_once('=').unwrap();
        let value = match name {
            "link" => serde_json::json!(value),
            _ => serde_json::json!(program(value)),
        };
        let case: Params = serde_json::from_value(serde_json::json!({name: value})).unwrap();
        assert_eq!(
            Question::asked_by(Kind::Run, &arms, &[case]),
            question,
            "{settings}"
        );
    }
}

#[test]
fn the_question_that_a_result_holds_is_the_one_that_is_answered() {
    let mut record = usual(|_| {});
    assert!(mail_after_ratios(&record).starts_with("Linearization costs 160 +/-"));
    record.question = Question::WhichHook;
    let findings = Findings::of(&record).unwrap();
    assert!(words(&findings, Format::Mail).contains("(paired). Use cls_bpf"));
}

#[test]
fn the_mail_for_a_users_program_has_the_advice_and_the_command() {
    let mut record = usual(|_| {});
    record.cases[0].params.program = Some(program("my.o:f"));
    record.cases[0].program_path = Some("my.o".into());
    let text = mail_after_ratios(&record);
    assert!(
        text.starts_with("Use cls_bpf: ") && !text.contains("inearization"),
        "{text}"
    );
    assert_says(&text, &["$ hookbench export my.o:f --output my-tc.o"]);
}

#[test]
fn the_mail_has_the_warnings_that_matter_and_the_text_has_all() {
    let mut record = usual(|_| {});
    record.cases[0].arms[2].rounds[0]
        .receiver
        .as_mut()
        .unwrap()
        .counts
        .lost = 1;
    record
        .warnings
        .add([0.04, 0.09, 0.05].map(|share| Warning::Steal { cpu: 0, share }));
    let short = shown(&record, Format::Mail);
    assert!(
        short.ends_with("$ hookbench run\n") && !short.contains("lost"),
        "{short}"
    );
    assert_eq!(short.matches("steal time").count(), 1);
    assert_says(
        &prose(&record),
        &["cls_bpf lost 1 samples", "took 9% of CPU 0's time"],
    );
}

#[test]
fn a_kernel_is_named_by_its_release_and_its_patches() {
    let kernel = |name: &str, entry, patches: Option<&str>| {
        let mut record = record(vec![arm("xdpgeneric", entry, |_| {})]);
        record.environment.set(Fact::Kernel, "6.12.9 x86_64");
        record
            .environment
            .set_if_some(Fact::Patches, patches.map(String::from));
        record
            .warnings
            .add(patches.map(|_| Warning::KernelWarned { first: None }));
        (name.to_string(), record)
    };
    let both = vec![
        kernel("a", 400, None),
        kernel("b", 300, Some("net: spare the copy")),
    ];
    let record = Record::of_kernels(both).unwrap();
    assert_eq!(findings(&record).question, Question::DidItChange);
    let text = mail(&record);
    assert_says(
        &text,
        &[
            "Linux 6.12.9 x86_64 (a) and 6.12.9 x86_64 with \"net: spare the copy\" (b)",
            "Warning: on b: the guest's kernel warned",
        ],
    );
    assert_eq!(text.matches("Warning").count(), 1, "{text}");
}
