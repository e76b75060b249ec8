//! How far a check has got, as one share of the whole that never falls.

use std::ops::Range;

use strum::VariantArray;

use crate::scenario::Scenario;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::trace::TraceDetail;

/// The shares that are done once the links are made, the programs are loaded, and the search has ended.
const LINKED: f64 = 0.02;
const LOADED: f64 = 0.38;
const SEARCHED: f64 = 0.64;

/// Is given the share that is done, and what is being done.
pub type ProgressSink<'s> = &'s mut dyn FnMut(f64, String);

pub struct Progress<'s> {
    sink: ProgressSink<'s>,
    doing: String,
    /// The part of the whole that the present step takes.
    step: Range<f64>,
    done: f64,
}

impl<'s> Progress<'s> {
    pub fn new(sink: ProgressSink<'s>) -> Self {
        let doing = String::from("making the links");
        sink(0.0, doing.clone());
        Self {
            sink,
            doing,
            step: 0.0..LINKED,
            done: 0.0,
        }
    }

    /// Each of the two forms has up to three attempts. The verifier reports nothing until it has finished one.
    pub fn begin_load(&mut self, form: usize, hook: Family, detail: Option<TraceDetail>) {
        let (attempt, how) = match detail {
            Some(TraceDetail::Operands) => (0, ""),
            Some(TraceDetail::Path) => (1, " again, with less tracing"),
            None => (2, " again, without tracing"),
        };
        let each = (LOADED - LINKED) / 6.0;
        let start = LINKED + each * (3 * form + attempt) as f64;
        self.begin(format!("verifying it at {hook}{how}"), start..start + each);
    }

    pub fn begin_search(&mut self) {
        self.begin("searching for packets".into(), LOADED..SEARCHED);
    }

    pub fn begin_scenario(&mut self, scenario: Scenario) {
        let each = (1.0 - SEARCHED) / Scenario::VARIANTS.len() as f64;
        let start = SEARCHED + each * scenario as usize as f64;
        let doing = format!("comparing {}", scenario.phrase());
        self.begin(doing, start..start + each);
    }

    fn begin(&mut self, doing: String, step: Range<f64>) {
        (self.done, self.doing, self.step) = (self.done.max(step.start), doing, step);
        (self.sink)(self.done, self.doing.clone());
    }

    /// This share of the present step is done. The sink hears of it once for each percent of the whole.
    pub fn reach(&mut self, share: f64) {
        let done = self.step.start + share.min(1.0) * (self.step.end - self.step.start);
        if done >= self.done + 0.01 {
            self.done = done;
            (self.sink)(done, self.doing.clone());
        }
    }
}

#[test]
fn it_moves_within_each_step_and_a_repeated_pass_does_not_set_it_back() {
    let mut shares = Vec::new();
    let sink = &mut |share, _| shares.push(share);
    let mut progress = Progress::new(sink);
    let pass = |progress: &mut Progress| (0..=500).for_each(|at| progress.reach(at as f64 / 500.0));
    progress.begin_search();
    pass(&mut progress);
    for &scenario in Scenario::VARIANTS {
        progress.begin_scenario(scenario);
        pass(&mut progress);
        pass(&mut progress);
    }
    let mut steps = shares[1..].windows(2).map(|pair| pair[1] - pair[0]);
    assert!(
        steps.all(|step| (-1e-9..0.02).contains(&step)),
        "{shares:?}"
    );
    assert!(shares.len() < 120 && shares[shares.len() - 1] > 0.98);
}
