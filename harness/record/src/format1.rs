//! Migrates a result of format 1.
//!
//! That format kept settings and observations as text, each warning twice, and at first a profile as
//! folded stacks. The rounds are nearly all of a file, so they are read straight into today's types.
//! The rest is edited as JSON.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::{BuiltIn, HookDifference, PassKind};
use crate::{
    ArmResult, Case, Delivery, Events, FORMAT, Histogram, IpcBin, Record, Round, Sample, Sampled,
    StackFrame, TreeBuilder, Warning, json,
};

type JsonObject = Map<String, Value>;
type Texts = BTreeMap<String, String>;

#[derive(Deserialize)]
pub struct OldRecord {
    pub format: u32,
    warnings: Vec<String>,
    #[serde(default)]
    typed_warnings: Vec<Value>,
    cases: Vec<OldCase>,
    #[serde(flatten)]
    rest: JsonObject,
}

#[derive(Deserialize)]
struct OldCase {
    params: Texts,
    facts: Texts,
    caveats: Vec<String>,
    arms: Vec<OldArm>,
    #[serde(flatten)]
    rest: JsonObject,
}

#[derive(Deserialize)]
struct OldArm {
    observed: Texts,
    rounds: Vec<OldRound>,
    #[serde(flatten)]
    rest: JsonObject,
}

#[derive(Deserialize)]
struct OldRound {
    receiver: Option<Box<Sample>>,
    sender: Option<Box<Sample>>,
    delivery: Option<Box<Delivery>>,
    rtt: Option<Box<Histogram>>,
    oneway: Option<Box<Histogram>>,
    events: Option<Events>,
    sampled: Option<Box<Sampled>>,
    #[serde(default)]
    gauged: Box<[OldBin]>,
}

#[derive(Deserialize)]
struct OldBin {
    pass: PassKind,
    windows: u32,
    time: u64,
    width: f64,
    frequency: f64,
    counted: Round,
}

/// Each observation whose text isn't its name now: its key, the start of its text, and that name.
const OBSERVATIONS: [(&str, &str, &str); 6] = [
    ("payload", "WRONG", "damaged"),
    ("checksum", "WRONG: left to", "never_computed"),
    ("checksum", "WRONG", "wrong"),
    ("checksum", "left to the device", "offloaded"),
    ("layout", "WRONG", "fragments_without_support"),
    ("layout", "in fragments", "fragments"),
];

pub fn migrate(old: OldRecord) -> Result<Record> {
    let mut json = old.rest;
    let has_question = json.contains_key("question");
    json.entry("question").or_insert("which_hook".into());
    json.entry("windows").or_insert("quiet".into());
    json.insert("format".into(), FORMAT.into());
    json.insert("cases".into(), json!([]));
    json.insert("warnings".into(), json!([]));

    let mut record: Record = json::convert(&json)?;
    let texts = old.warnings.iter().map(String::as_str);
    for both in texts.zip_longest(old.typed_warnings) {
        let (text, typed) = both.or("", Value::Null);
        record.warnings.add([warning(text, typed)?]);
    }
    record.cases = old.cases.into_iter().map(case).collect::<Result<_>>()?;
    if !has_question {
        record.question = record.implied_question();
    }
    Ok(record)
}

fn rename(json: Option<&mut Value>, renames: &[(&str, &str)]) {
    if let Some(Value::Object(json)) = json {
        for (old, new) in renames {
            let value = json.remove(*old);
            json.extend(value.map(|value| (new.to_string(), value)));
        }
    }
}

fn warning(text: &str, mut typed: Value) -> Result<Warning> {
    let mut inner = &mut typed;
    while inner.get("warning").is_some() {
        inner = &mut inner["warning"];
    }
    match inner["kind"].as_str() {
        None | Some("untyped") => return Ok(warning_from_text(text)),
        Some("steal") if inner["cpu"].is_null() => return Ok(warning_from_text(text)),
        Some("other_processes") => inner["kind"] = "busy_cpu".into(),
        Some(_) => {}
    }
    json::convert(&typed)
}

/// One that withholds advice must get its type. For the others the sentence will do.
fn warning_from_text(text: &str) -> Warning {
    if let Some(rest) = text.strip_prefix("already on the device and left alone: ") {
        let others = rest
            .split(". What runs")
            .take(1)
            .map(String::from)
            .collect();
        Warning::OthersAhead { others }
    } else if text.starts_with("a sniffer is listening") {
        Warning::Sniffer
    } else if text.starts_with("this machine is emulated") {
        Warning::Emulated
    } else {
        Warning::Other { text: text.into() }
    }
}

fn case(old: OldCase) -> Result<Case> {
    let mut json = Value::Object(old.rest);
    rename(
        Some(&mut json),
        &[
            ("gauge", "smt_probe"),
            ("baselines_calls", "baseline_calls"),
        ],
    );
    rename(
        json.pointer_mut("/smt_probe/read"),
        &[("plateau", "peak_ipc"), ("edge", "ipc_cutoff")],
    );
    for calls in ["calls", "baseline_calls"] {
        rename(json.get_mut(calls), &[("barren_maps", "maps_without_hits")]);
    }
    json["params"] = old.params.into_iter().map(param).collect();
    json["arms"] = json!([]);
    let mut case: Case = json::convert(&json)?;

    for (key, value) in old.facts {
        match &*key {
            "written for" => case.written_for = Some(value.parse()?),
            "XDP loaded with" => case.has_frags = true,
            _ => case.facts.set(key, value),
        }
    }
    for caveat in old.caveats {
        if caveat.starts_with("bpf_fib_lookup and bpf_check_mtu") {
            case.differences.push(HookDifference::MtuHelpers);
        }
        match caveat.parse() {
            Ok(difference) => case.differences.push(difference),
            Err(_) => case.caveats.push(caveat),
        }
    }
    let mut tree = TreeBuilder::default();
    for old in old.arms {
        case.arms.push(arm(old, &mut tree)?);
    }
    case.call_tree.extend(tree.take_additions());
    Ok(case)
}

fn param((key, text): (String, String)) -> (String, Value) {
    let value = match &*key {
        "kernel" | "nic" => text.into(),
        "ip" => format!("v{text}").into(),
        "program" | "baseline" | "tc-program" if text.parse::<BuiltIn>().is_err() => {
            // One word stood for a file and a function of the same name.
            let (file, function) = text.rsplit_once(':').unwrap_or((&text, &text));
            json!({"file": file, "function": function})
        }
        "traffic" if text == "command" => json!({"command": ""}),
        _ => match text.strip_prefix("pcap:") {
            Some(name) => json!({"pcap": name}),
            None => text.parse().map_or(text.into(), Value::Number),
        },
    };
    (key, value)
}

fn observation((key, text): (String, String)) -> (String, Value) {
    let mut known = OBSERVATIONS.iter();
    let value = match known.find(|(of, start, _)| *of == key && text.starts_with(start)) {
        Some((.., name)) => json!(name),
        None if key != "tap path" || text == "both" => text.into(),
        None => match text.strip_prefix("not observed: ") {
            Some(reason) => json!({"not_observed": {"reason": reason}}),
            None => json!({"one": text}),
        },
    };
    (key.replace(' ', "_"), value)
}

fn arm(old: OldArm, tree: &mut TreeBuilder) -> Result<ArmResult> {
    let mut json = old.rest;
    let sum = json.remove("outcome").filter(|sum| !sum.is_null());
    let mut outcomes = json
        .remove("outcome_by_run")
        .unwrap_or(sum.into_iter().collect());
    for outcome in outcomes.as_array_mut().into_iter().flatten() {
        rename(Some(outcome), &[("census", "headers")]);
    }
    json.insert("outcomes".into(), outcomes);
    json.insert(
        "observed".into(),
        old.observed.into_iter().map(observation).collect(),
    );
    json.insert("rounds".into(), json!([]));
    let profile = json.get_mut("profile").and_then(Value::as_object_mut);
    let stacks = profile.and_then(|profile| profile.remove("stacks"));

    let mut arm: ArmResult = json::convert(&json)?;
    arm.rounds = old.rounds.into_iter().map(round).collect();
    // Folded stacks were of the whole run, so they all go to its first round.
    let stacks: BTreeMap<String, u64> = json::convert(&stacks.unwrap_or(json!({})))?;
    for (stack, samples) in stacks {
        let functions = stack.split(';').map(String::from);
        let call = tree.stack(functions.map(StackFrame::Function));
        let first = arm.rounds.first_mut().context("a profile has no rounds")?;
        let sampled = first.sampled.get_or_insert_default();
        sampled.samples.extend(call.map(|call| (call, samples)));
    }
    Ok(arm)
}

fn round(old: OldRound) -> Round {
    let bin = |old: OldBin| IpcBin {
        pass: old.pass,
        windows: old.windows,
        time: old.time,
        is_stolen: false,
        ipc: old.width,
        frequency: old.frequency,
        counted: old.counted,
    };
    Round {
        receiver: old.receiver,
        sender: old.sender,
        delivery: old.delivery,
        rtt: old.rtt,
        oneway: old.oneway,
        events: old.events,
        sampled: old.sampled,
        by_ipc: old.gauged.into_iter().map(bin).collect(),
    }
}
