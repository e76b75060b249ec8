//! Results whose truth is known, and their reports.

use crate::Format;
use hookbench_analysis::{Decision, Findings, Gate};
use hookbench_record::model::{Method, Params, ProgramName, Traffic, Unit};
use hookbench_record::{
    ArmResult, Case, Clock, Counts, Delivery, FORMAT, Histogram, Profile, Record, Round, Run,
    Sample, StackFrame, TreeBuilder,
};

/// An arm whose every packet takes `entry`, give or take a little from round to round.
pub fn arm(label: &str, entry: u64, adjust: impl Fn(&mut Counts)) -> ArmResult {
    let mut rng = fastrand::Rng::with_seed(label.len() as u64);
    let round = |_| {
        let mut counts = Counts {
            seen: 100,
            pass: 100,
            wire_packets: 100,
            ..Counts::default()
        };
        adjust(&mut counts);
        let entry = entry + rng.u64(..3);
        let [entry, total, length] =
            [entry, entry + 30, 1514].map(|value| std::iter::repeat_n(value, 100).collect());
        let delivery = Delivery {
            elapsed: 1_000_000,
            packets: 500 + rng.u64(..9),
            bytes: 757_000,
            ..Delivery::default()
        };
        Round {
            receiver: Some(Box::new(Sample {
                counts,
                entry,
                total,
                length,
                ..Sample::default()
            })),
            delivery: Some(delivery.into()),
            ..Round::default()
        }
    };
    let method = label.ends_with("nolinear").then_some(Method::Prelinearized);
    ArmResult {
        method,
        rounds: (0..20).map(round).collect(),
        ..ArmResult::new(label.to_string().try_into().unwrap())
    }
}

/// Labels a case with a size, and gives its skbs that.
pub fn set_size(case: &mut Case, size: usize) {
    case.params.size = Some(size);
    for arm in &mut case.arms {
        set_lengths(arm, &[(size as u64, 100)]);
    }
}

/// Each round gets so many skbs of each length.
pub fn set_lengths(arm: &mut ArmResult, lengths: &[(u64, usize)]) {
    for sample in arm.rounds.iter_mut().flat_map(|round| &mut round.receiver) {
        let each = |&(length, count)| std::iter::repeat_n(length, count);
        sample.length = lengths.iter().flat_map(each).collect();
    }
}

pub fn record(arms: Vec<ArmResult>) -> Record {
    let params = Params {
        traffic: Some(Traffic::Xsk),
        ..Params::default()
    };
    let case = Case {
        params,
        arms,
        ..Case::default()
    };
    let clock = Clock {
        unit: Unit::Ns,
        read_cost: 20.0,
        resolution: 1.0,
    };
    Record {
        format: FORMAT,
        command: "hookbench run".into(),
        complete: true,
        clock,
        cases: vec![case],
        ..Record::default()
    }
}

/// A built-in program, or `FILE:FUNCTION`.
pub fn program(name: &str) -> ProgramName {
    let (file, function) = name.rsplit_once(':').unwrap_or((name, "entry"));
    let (file, function) = (file.into(), function.into());
    name.parse()
        .map_or(ProgramName::Users { file, function }, ProgramName::BuiltIn)
}

/// Gives the first arm a profile with these stacks, and no scale.
pub fn set_stacks(case: &mut Case, profile: Profile, stacks: &[(&str, u64)]) {
    let mut tree = TreeBuilder::default();
    let sampled = case.arms[0].rounds[0].sampled.get_or_insert_default();
    for &(stack, samples) in stacks {
        let functions = stack.split(';').map(String::from);
        let call = tree.stack(functions.map(StackFrame::Function));
        sampled.samples.insert(call.unwrap(), samples);
    }
    case.call_tree = tree.take_additions();
    case.arms[0].profile = Some(profile);
}

pub fn usual(adjust_tc: impl Fn(&mut Counts)) -> Record {
    record(vec![
        arm("xdpgeneric", 200, |c| c.copied = 100),
        arm("xdpgeneric-nolinear", 40, |_| {}),
        arm("cls_bpf", 60, adjust_tc),
    ])
}

pub fn normal(rng: &mut fastrand::Rng) -> f64 {
    (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0
}

/// A shared machine: its speed wanders from round to round, and each set-up has a bias of its own.
pub struct Machine {
    pub rng: fastrand::Rng,
    /// For each round, how many times longer everything takes than usual.
    pub slowness: Vec<f64>,
}

impl Machine {
    const BLOCKS: usize = 12;

    pub fn new(seed: u64, rounds_per_block: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut drift = normal(&mut rng);
        let next = |_| {
            drift = 0.8 * drift + 0.6 * normal(&mut rng);
            (0.08 * drift).exp()
        };
        let slowness = (0..Self::BLOCKS * rounds_per_block).map(next).collect();
        Self { rng, slowness }
    }

    /// An arm whose median `entry` and `own` are `time` of the round's number, on average.
    /// A packet costs 2000 more than that in all.
    pub fn arm(&mut self, label: &str, time: impl Fn(usize) -> f64) -> ArmResult {
        let mut result = arm(label, 0, |_| {});
        result.rounds = vec![result.rounds[0].clone(); self.slowness.len()];
        let rounds_per_block = self.slowness.len() / Self::BLOCKS;
        let mut bias = 0.0;
        for (number, round) in result.rounds.iter_mut().enumerate() {
            if number % rounds_per_block == 0 {
                bias = 0.005 * normal(&mut self.rng);
            }
            let slowness = self.slowness[number] * (1.0 + bias + 0.005 * normal(&mut self.rng));
            let median = slowness * time(number);
            let packet = |_| (median * (0.9 + 0.2 * self.rng.f64())).round() as u64;
            let times: Histogram = (0..100).map(packet).collect();
            let sample = round.receiver.as_mut().unwrap();
            (sample.entry, sample.total, sample.own) = (times.clone(), times.clone(), Some(times));
            let delivery = round.delivery.as_mut().unwrap();
            delivery.packets = (delivery.elapsed as f64 / (2000.0 * slowness + median)) as u64;
            delivery.bytes = 1514 * delivery.packets;
            delivery.busy = Some(delivery.elapsed);
        }
        result
    }

    pub fn record(&self, arms: Vec<ArmResult>) -> Record {
        let mut record = record(arms);
        record.cases[0].blocks = vec![self.slowness.len() / Self::BLOCKS; Self::BLOCKS];
        record
    }

    /// Of arms that each take the same time in every round.
    pub fn steady(&mut self, arms: &[(&str, f64)]) -> Record {
        let arms = arms
            .iter()
            .map(|&(label, time)| self.arm(label, |_| time))
            .collect();
        self.record(arms)
    }
}

/// The baseline takes 100 ns, and the program `time` of the round's number.
pub fn versions(seed: u64, time: impl Fn(usize) -> f64) -> Record {
    let mut machine = Machine::new(seed, 6);
    let arms = vec![
        machine.arm("cls_bpf", time),
        machine.arm("cls_bpf@baseline", |_| 100.0),
    ];
    let mut record = machine.record(arms);
    record.cases[0].params.baseline = Some(program("old.o"));
    record
}

/// As if the arm at this index had been given up.
pub fn stalled_at(mut record: Record, index: usize) -> Record {
    let arm = record.cases[0].arms.remove(index);
    record.cases[0].stalled.set(arm.label, "stalled the flow");
    record
}

/// They are called "run 1" and so on.
pub fn joined(runs: impl IntoIterator<Item = Record>) -> Record {
    let run = |(number, part)| Run {
        name: format!("run {number}"),
        part,
    };
    Record::joined((1..).zip(runs).map(run).collect()).unwrap()
}

pub fn gate(findings: &Findings, limit: f64) -> Gate<'_> {
    Gate::of(findings, findings.comparison().unwrap(), limit)
}

#[track_caller]
pub fn assert_decides(findings: &Findings, limit: f64, decision: Decision, phrases: &[&str]) {
    let gate = gate(findings, limit);
    let reasons = crate::at_the_gate(findings, &gate, "Measure more").join("\n");
    assert_eq!(gate.decision(), decision, "{reasons}");
    assert_says(&reasons, phrases);
}

/// For the question that `run` would have saved with these arms and settings.
pub fn findings(record: &Record) -> Findings {
    let mut record = record.clone();
    record.question = record.implied_question();
    Findings::of(&record).unwrap()
}

pub fn compared(before: Record, after: Record) -> anyhow::Result<Findings> {
    Findings::comparing(&[("old".into(), before), ("new".into(), after)])
}

pub fn shown(record: &Record, format: Format) -> String {
    crate::of(&findings(record), format).unwrap().text
}

/// A report with its wrapping and alignment undone.
pub fn words(findings: &Findings, format: Format) -> String {
    let text = crate::of(findings, format).unwrap().text;
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn prose(record: &Record) -> String {
    words(&findings(record), Format::Text)
}

pub fn mail(record: &Record) -> String {
    words(&findings(record), Format::Mail)
}

/// The short form after its first sentence, which has the ratios.
pub fn mail_after_ratios(record: &Record) -> String {
    let text = mail(record);
    text.split_once("(paired). ").expect(&text).1.into()
}

#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no `{phrase}` in: {text}");
    }
}
