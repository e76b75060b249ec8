//! Results in which one number has been changed.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::made_up::{gate, joined, stalled_at, versions};
use crate::Format;
use hookbench_analysis::Findings;
use hookbench_record::{Record, file};

/// Two rounds have every field that thousands do.
fn shortened(mut record: Record) -> Record {
    record.cases.truncate(2);
    for case in &mut record.cases {
        let rounds = case.rounds().min(2);
        (case.runs, case.blocks) = (Vec::new(), vec![1; rounds]);
        case.distances.truncate(rounds);
        case.arms.truncate(3);
        case.arms
            .iter_mut()
            .for_each(|arm| arm.rounds.truncate(rounds));
    }
    record
}

/// The JSON pointers of all numbers, also those in strings, by their path without the indices.
fn numbers(value: &Value, pointer: String, field: String, all: &mut BTreeMap<String, Vec<String>>) {
    match value {
        Value::Number(_) => all.entry(field).or_default().push(pointer),
        Value::String(text) if text.parse::<f64>().is_ok() => {
            all.entry(field).or_default().push(pointer)
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                numbers(item, format!("{pointer}/{index}"), field.clone(), all);
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                let escaped = name.replace('~', "~0").replace('/', "~1");
                let is_index = name.parse::<u32>().is_ok() || field.ends_with("stacks");
                let field = if is_index {
                    format!("{field}/*")
                } else {
                    format!("{field}/{name}")
                };
                numbers(member, format!("{pointer}/{escaped}"), field, all);
            }
        }
        _ => {}
    }
}

fn show(record: &Record, original: &Record, format: Format) {
    let both = [
        ("a".to_string(), original.clone()),
        ("b".to_string(), record.clone()),
    ];
    let all = [Findings::of(record), Findings::comparing(&both)];
    for findings in all.into_iter().flatten() {
        drop(crate::of(&findings, format));
        if findings.comparison().is_some() {
            crate::at_the_gate(&findings, &gate(&findings, 2.0), "");
        }
    }
    drop(Findings::of(&joined(both.map(|(_, record)| record))));
}

/// `HOOKBENCH_DAMAGE_TRIES` says how many values each field gets.
#[test]
fn no_single_changed_number_makes_a_report_panic() {
    let tries = std::env::var("HOOKBENCH_DAMAGE_TRIES").map_or(2, |text| text.parse().unwrap());
    let values = [
        json!(0),
        json!(1),
        json!(u32::MAX),
        json!(1u64 << 53),
        json!(u64::MAX),
        json!(-1),
        json!(5e-324),
        json!(1e9),
        json!(1e308),
    ];
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let saved = [
        "tests/fixtures/format-1.json",
        "tests/fixtures/intact.json",
        "tests/fixtures/released-remote.json.gz",
        "tests/fixtures/released-tx.json.gz",
        "../results/headroom-veth.json.gz",
        "../results/forwarding.json.gz",
    ];
    let mut gated = joined([
        versions(1, |_| 110.0),
        stalled_at(versions(2, |_| 110.0), 0),
    ]);
    gated.cases[0].looks = vec![5.0, 13.0, 28.0, 60.0];
    let saved = saved.map(|path| file::read(&top.join(path)).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut tried, mut opened, mut refused) = (Vec::new(), 0, 0);
    for original in saved.into_iter().chain([gated]).map(shortened) {
        let whole = serde_json::to_value(&original).unwrap();
        let mut fields = BTreeMap::new();
        numbers(&whole, String::new(), String::new(), &mut fields);
        fields.retain(|field, _| tries > 2 || !tried.contains(field));
        for (field, pointers) in fields {
            for value in rng.choose_multiple(&values, tries) {
                let (mut damaged, pointer) = (whole.clone(), rng.choice(&pointers).unwrap());
                let number = damaged.pointer_mut(pointer).unwrap();
                *number = if number.is_string() {
                    value.to_string().into()
                } else {
                    value.clone()
                };
                let Ok(record) = file::parse(&damaged.to_string()) else {
                    refused += 1;
                    continue;
                };
                println!("{pointer} = {value}");
                let format = rng
                    .choice([Format::Text, Format::Csv, Format::Html])
                    .unwrap();
                show(&record, &original, format);
                opened += 1;
            }
            tried.push(field);
        }
    }
    assert!(opened > 50 && refused > 50, "{opened} {refused}");
}
