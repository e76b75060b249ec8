//! Saved results, and their migration.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::model::{
    ChecksumSeen, Fact, HookDifference, Ip, LayoutSeen, Observed, PayloadSeen, ProgramName,
    Question, TapPath, TapPathSeen, Traffic,
};
use crate::{Condition, FORMAT, Record, Run, Warning, file};
use hookbench_base::files;

fn top() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
}

/// But for the one that is damaged on purpose.
fn saved_results() -> Vec<PathBuf> {
    let folders = ["results", "harness/tests/fixtures"].map(|folder| top().join(folder));
    let paths = folders.iter().flat_map(|folder| files::dir_entries(folder));
    let is_result = |name: String| name.contains(".json") && !name.starts_with("overflow");
    paths
        .filter(|path| is_result(files::name_of(path)))
        .collect()
}

fn json_of(path: &Path) -> Value {
    serde_json::from_str(&files::read_text(path, u32::MAX.into()).unwrap()).unwrap()
}

/// The sample of format 1, after an edit.
fn migrated(edit: impl FnOnce(&mut Value)) -> anyhow::Result<Record> {
    let mut json = json_of(&top().join("harness/tests/fixtures/format-1.json"));
    edit(&mut json);
    file::parse(&json.to_string())
}

/// Every number that isn't 0, since a field that is absent counts as 0.
fn numbers(json: &Value, all: &mut Vec<u64>) {
    match json {
        Value::Number(number) if number.as_f64() != Some(0.0) => {
            all.push(number.as_f64().unwrap().to_bits());
        }
        Value::Array(items) => items.iter().for_each(|item| numbers(item, all)),
        Value::Object(fields) => fields.values().for_each(|field| numbers(field, all)),
        _ => {}
    }
}

#[test]
fn a_result_that_is_read_and_saved_again_is_unchanged() {
    let paths = saved_results();
    assert!(paths.len() > 30);
    for path in paths {
        let record = file::read(&path).unwrap();
        assert_eq!(record.format, FORMAT);
        let text = file::to_json(&record).unwrap();
        assert!(file::parse(&text).unwrap() == record, "{path:?}");
    }
}

/// If this fails, a saved type has changed, which takes a new format.
#[test]
fn the_sample_of_format_2_is_saved_with_every_field_that_it_has() {
    fn holds(saved: &Value, sample: &Value) -> bool {
        match (saved, sample) {
            (_, Value::Object(all)) => all.iter().all(|(key, field)| holds(&saved[key], field)),
            (Value::Array(saved), Value::Array(all)) if saved.len() == all.len() => saved
                .iter()
                .zip(all)
                .all(|(saved, item)| holds(saved, item)),
            _ => saved == sample,
        }
    }
    let path = top().join("harness/tests/fixtures/format-2.json.gz");
    let saved = serde_json::to_value(file::read(&path).unwrap()).unwrap();
    assert!(holds(&saved, &json_of(&path)));
}

#[test]
fn migration_keeps_every_number_of_every_round() {
    for path in saved_results() {
        let before = json_of(&path);
        let after = serde_json::to_value(file::read(&path).unwrap()).unwrap();
        let arms = |json: &Value| -> Vec<Value> {
            let cases = json["cases"].as_array().unwrap().iter();
            cases
                .flat_map(|case| case["arms"].as_array().unwrap().clone())
                .collect()
        };
        for (old, new) in arms(&before).iter().zip(arms(&after)) {
            let [mut kept, mut found] = [Vec::new(), Vec::new()];
            numbers(&old["rounds"], &mut kept);
            numbers(&old["profile"]["stacks"], &mut kept);
            numbers(&new["rounds"], &mut found);
            kept.sort();
            found.sort();
            assert!(kept == found, "{path:?} {}", old["label"]);
        }
    }
}

#[test]
fn settings_get_their_types() {
    let users = |file: &str, function: &str| {
        let (file, function) = (file.into(), function.into());
        Some(ProgramName::Users { file, function })
    };
    let texts = json!({
        "program": "a:b.o:drop", "baseline": "firewall", "traffic": "pcap:7", "kernel": "6.1",
        "ip": "6", "rate": "20000.5", "size": "64",
    });
    let record = migrated(|json| json["cases"][0]["params"] = texts).unwrap();
    let params = &record.cases[0].params;
    assert_eq!(params.program, users("a:b.o", "drop"));
    assert_eq!(params.baseline, users("firewall", "firewall"));
    assert_eq!(params.traffic, Some(Traffic::Pcap("7".into())));
    assert_eq!(params.kernel.as_deref(), Some("6.1"));
    assert_eq!(
        (params.ip, params.rate, params.size),
        (Some(Ip::V6), Some(20000.5), Some(64))
    );
    assert_eq!(record.question, Question::DidItChange);

    for traffic in ["ambient", "command", "xsk-rr"] {
        let record = migrated(|json| json["cases"][0]["params"]["traffic"] = traffic.into());
        assert_eq!(
            record.unwrap().cases[0].params.as_text().get("traffic"),
            Some(traffic)
        );
    }
}

#[test]
fn a_setting_that_cant_be_read_is_refused_and_never_dropped() {
    for (name, text) in [("size", "large"), ("link", "wifi"), ("colour", "red")] {
        let error = migrated(|json| json["cases"][0]["params"][name] = text.into()).unwrap_err();
        let error = format!("{error:#}");
        assert!(
            error.contains("damaged") && (error.contains(text) || error.contains(name)),
            "{error}"
        );
    }
}

/// Format 1 saved each as it displays.
#[test]
fn every_observation_is_read_from_its_text() {
    use {ChecksumSeen as C, LayoutSeen as L, PayloadSeen as P, TapPathSeen as T};
    let unseen = T::NotObserved {
        reason: "no: why".into(),
    };
    for (tap_path, payload, checksum, layout) in [
        (T::One(TapPath::Fast), P::Intact, C::Right, L::Linear),
        (T::One(TapPath::Slow), P::Intact, C::Offloaded, L::Fragments),
        (T::Both, P::Damaged, C::Wrong, L::FragmentsWithoutSupport),
        (unseen, P::Damaged, C::NeverComputed, L::Linear),
    ] {
        let texts = json!({
            "tap path": tap_path.to_string(), "payload": payload.to_string(),
            "checksum": checksum.to_string(), "layout": layout.to_string(), "not audited": "both",
        });
        let record = migrated(|json| json["cases"][0]["arms"][0]["observed"] = texts).unwrap();
        let wanted = Observed {
            tap_path: Some(tap_path),
            payload: Some(payload),
            checksum: Some(checksum),
            layout: Some(layout),
            not_audited: Some("both".into()),
            ..Observed::default()
        };
        assert_eq!(record.cases[0].arms[0].observed, wanted);
    }
}

#[test]
fn a_warning_that_was_only_text_still_withholds_advice() {
    let others = "already on the device and left alone: a, b. What runs ahead of our tc arms";
    let texts = json!([
        Warning::Sniffer.to_string(),
        Warning::Emulated.to_string(),
        others,
        "a sneeze"
    ]);
    let record = migrated(|json| json["warnings"] = texts).unwrap();
    let conditions = Vec::from_iter(record.warnings.iter().map(Warning::condition));
    use Condition::*;
    assert_eq!(
        conditions,
        [Some(Sniffer), Some(Emulated), Some(OthersAhead), None]
    );
    let shown = Vec::from_iter(record.warnings.iter().map(Warning::to_string));
    assert!(shown[2].contains("device: a, b. Its time") && shown[3] == "a sneeze");
}

#[test]
fn a_warnings_type_counts_and_not_its_text() {
    let record = migrated(|json| {
        json["warnings"] = json!(["reworded", "this machine is emulated", "of the CPU time"]);
        json["typed_warnings"] = json!([
            {"kind": "sniffer"},
            {"kind": "on_peer", "warning": {"kind": "other_processes", "cpu": 1, "share": 0.5}},
            {"kind": "steal", "share": 0.1},
            {"kind": "on_peer", "warning": {"kind": "busy_cpu", "cpu": 1, "share": 0.3}},
        ]);
    });
    let warning = Warning::BusyCpu { cpu: 1, share: 0.5 }.into();
    let text = "of the CPU time".into();
    let wanted = [
        Warning::Sniffer,
        Warning::OnPeer { warning },
        Warning::Other { text },
    ];
    assert!(record.unwrap().warnings.iter().eq(&wanted));
}

#[test]
fn what_is_known_of_the_program_gets_fields_and_any_other_fact_stays() {
    let facts =
        json!({"written for": "tc", "XDP loaded with": "x", "peer pinning": "1", "new": "y"});
    let caveats = json!([
        "gro",
        "bpf_fib_lookup and bpf_check_mtu judge",
        "a sentence"
    ]);
    let record = migrated(|json| {
        (json["cases"][0]["facts"], json["cases"][0]["caveats"]) = (facts, caveats);
    });
    let case = &record.unwrap().cases[0];
    assert!(case.has_frags);
    assert_eq!(case.description().get("written for"), Some("tc"));
    assert_eq!(
        [Fact::PeerPinning, "new".into()].map(|fact| case.facts.get(fact)),
        [Some("1"), Some("y")]
    );
    assert_eq!(
        case.differences,
        [HookDifference::Gro, HookDifference::MtuHelpers]
    );
    assert_eq!(
        case.caveats,
        ["bpf_fib_lookup and bpf_check_mtu judge", "a sentence"]
    );
}

#[test]
fn runs_that_asked_different_questions_ask_that_of_all_their_arms() {
    let whole = migrated(|_| {}).unwrap();
    let mut part = whole.clone();
    part.cases[0].arms.retain(|arm| arm.method.is_none());
    part.question = part.implied_question();
    assert_eq!(
        [whole.question, part.question],
        [Question::CostOfCopy, Question::WhichHook]
    );
    let runs = [("1", part), ("2", whole)].map(|(name, part)| Run {
        name: name.into(),
        part,
    });
    assert_eq!(
        Record::joined(runs.into()).unwrap().question,
        Question::CostOfCopy
    );
}
