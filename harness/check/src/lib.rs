//! Differential fuzzing of one program at generic XDP and at tc: the `check` command.
//!
//! A [`CheckOptions`] names the *original* program and its *other form*, which is its rewrite for the
//! other hook or the user's own port. It runs in three steps:
//!
//! 1. `search` builds a corpus of packets, guided by the coverage of both forms.
//! 2. `compare` sends the corpus in each `Scenario`: a linear skb, a clone, GRO on, and so on.
//!    A packet in a scenario is a `TestCase`. An [`Assumption`] of the user's rules scenarios out.
//! 3. `triage` reproduces each difference from fresh maps and minimizes its packet, and
//!    `divergence` finds where the two execution traces split.
//!
//! All three use the `Executor`. It holds both forms and a *control*, which is a second copy of the
//! original that exposes nondeterminism. Each is a `ProgramUnderTest` on a `TestLink` of its own.
//! The `Monitor`'s filters record the `Effects` of a test case on each link, and a `FormMismatch`
//! is the first difference between those, or between the maps.
//!
//! The result is [`CheckFindings`], which [`print`] formats.

mod assumption;
mod case;
mod checksum;
mod compare;
mod divergence;
mod effects;
mod executor;
mod findings;
mod frames;
mod large_maps;
mod link;
mod map_entry;
mod mismatch;
mod monitor;
mod options;
pub mod print;
mod program;
mod progress;
mod quick;
mod scenario;
mod search;
mod seeds;
mod triage;

pub use assumption::Assumption;
pub use findings::{CheckFindings, Conclusion};
pub use options::CheckOptions;

use std::time::Duration;

use anyhow::Result;

use executor::{Executor, ORIGINAL, OTHER};
use hookbench_net::testbed::redirect_ifindex;
use hookbench_record::Checked;
use hookbench_record::model::HookDifference;
use progress::{Progress, ProgressSink};

/// The findings, and the frames that were compared.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct CheckResults {
    pub findings: CheckFindings,
    pub frames: Vec<Vec<u8>>,
}

impl CheckOptions {
    /// `on_progress` is given the share that is done, and what is being done.
    pub fn run(self, mut on_progress: impl FnMut(f64, String)) -> Result<CheckResults> {
        self.run_with(60_000, Duration::from_secs(2), true, &mut on_progress)
    }

    /// The short check behind the advice of `run`.
    pub fn run_quickly(mut self) -> Result<Checked> {
        self.assumed.extend(quick::ASSUMED);
        let results = self.run_with(5_000, Duration::from_millis(500), false, &mut |_, _| {});
        quick::summary(results.map(|results| results.findings))
    }

    /// `max_tries` and `timeout` bound the search.
    fn run_with(
        mut self,
        max_tries: u64,
        timeout: Duration,
        is_thorough: bool,
        on_progress: ProgressSink,
    ) -> Result<CheckResults> {
        let progress = &mut Progress::new(on_progress);
        self.config.redirect_ifindex = Some(redirect_ifindex(self.config.receiver_ifindex()));
        self.config.has_fixed_seeds = true;
        let executor = &mut Executor::new(&self)?;
        let hooks = self.hooks().map(|hook| hook.to_string());
        let mut findings = CheckFindings {
            program: self.program.label().to_string(),
            other_form: match &self.tc_program {
                Some(port) => port.label().to_string(),
                None => format!("its rewrite for {}", hooks[OTHER]),
            },
            hooks,
            kernel: nix::sys::utsname::uname()?.release().display().to_string(),
            assumed: self.assumed.clone(),
            maps_from: self.config.live.as_ref().map(ToString::to_string),
            is_an_export: executor.manifest().is_some(),
            ..CheckFindings::default()
        };
        let corpus = search::build_corpus(executor, max_tries, timeout, &mut findings, progress)?;
        findings.turns_gro_off = executor
            .manifest()
            .is_some_and(|of| of.has(HookDifference::Gro));
        compare::compare(executor, &corpus, is_thorough, &mut findings, progress)?;

        let [original, other] = [ORIGINAL, OTHER].map(|form| &executor.programs[form].instance);
        findings.loader = other.linked.loader.into();
        let warnings = other
            .config_notes
            .warnings()
            .map(|warning| warning.to_string());
        findings.warnings.extend(warnings);
        findings.has_metadata = original.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_meta);
        let frames = corpus.into_iter().map(|packet| packet.frame).collect();
        Ok(CheckResults { findings, frames })
    }
}
