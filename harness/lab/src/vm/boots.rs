//! Boots the kernels in turn, and keeps whatever each boot returns.

use anyhow::{Result, bail, ensure};
use itertools::{Itertools, iproduct};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::guest::GuestReply;
use super::options::{GuestJob, VmOptions};
use super::qemu::{Guest, Qemu};
use hookbench_base::error::{ArmStalled, Interrupted};
use hookbench_base::terminal;
use hookbench_measure::plan;
use hookbench_record::file::{MAX_ROUND_BYTES, size_of};
use hookbench_record::model::Fact;
use hookbench_record::{Record, Run, Warning};

/// The fewest boots from which `compare` can estimate the variance between boots.
const BOOTS_TO_COMPARE: usize = 3;
/// A guest whose first boots all fail is broken, and not just flaky.
const FAILURES_TO_GIVE_UP: usize = 2;

/// What one boot measured. After a failure the record still has the finished rounds.
#[derive(Serialize, Deserialize)]
pub struct BootResult {
    record: Record,
    failure: Option<BootFailure>,
}

#[derive(Serialize, Deserialize)]
struct BootFailure {
    message: String,
    is_stall: bool,
}

impl BootFailure {
    fn new(error: anyhow::Error) -> Self {
        Self {
            message: format!("{error:#}"),
            is_stall: error.is::<ArmStalled>(),
        }
    }
}

impl BootResult {
    pub fn new(mut record: Record, outcome: Result<()>) -> Self {
        record.complete = outcome.is_ok();
        let failure = outcome.err().map(BootFailure::new);
        Self { record, failure }
    }
}

/// Boots each kernel once, and passes its name and reply to `on_reply`. A failure doesn't stop the
/// others, and the error lists them all.
pub fn boot_each_once<T: DeserializeOwned>(
    options: &VmOptions,
    job: &GuestJob,
    mut on_reply: impl FnMut(String, GuestReply<T>),
) -> Result<()> {
    let qemu = Qemu::new(options, job)?;
    let guests = qemu.guests()?;
    let mut failures = Vec::new();
    for (done, guest) in guests.iter().enumerate() {
        let show = |share: f64, doing: &str| {
            let doing = format!("{}, {doing}", guest.name());
            terminal::progress((done as f64 + share) / guests.len() as f64, doing);
        };
        show(0.0, "booting");
        match qemu.boot(guest, show) {
            Ok(reply) => on_reply(guest.name(), reply),
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => failures.push(format!("{}: {error:#}", guest.name())),
        }
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

/// The boots of one guest so far.
struct Boots {
    guest: Guest,
    runs: Vec<Run<Record>>,
    /// Each with the name of its boot.
    failures: Vec<(String, BootFailure)>,
}

/// Fills `record` with everything that the boots finished. A failed boot doesn't stop the others, unless
/// its guest has never worked. The error lists every guest's failure.
pub fn measure(options: &VmOptions, job: &GuestJob, record: &mut Record) -> Result<()> {
    let comparing = (options.kernels.len() > 1).then_some(BOOTS_TO_COMPARE);
    let per_guest = options.boots.or(comparing).unwrap_or(1);
    let total = per_guest * options.kernels.len() * options.links().len();
    plan::require_room(job.expected_bytes.saturating_mul(total as u64))?;
    let qemu = Qemu::new(options, job)?;
    let mut all = Vec::from_iter(qemu.guests()?.into_iter().map(|guest| Boots {
        guest,
        runs: Vec::new(),
        failures: Vec::new(),
    }));
    let outcome = boot_in_turn(&mut all, per_guest, &qemu).and(require_no_failures(&all));
    let mut finished = Vec::new();
    for (name, of_kernel) in &all.into_iter().chunk_by(|boots| boots.guest.kernel.clone()) {
        let by_link = of_kernel.filter_map(Boots::joined).collect();
        finished.extend(Record::side_by_side(by_link).map(|record| (name, record)));
    }
    if let Some(mut joined) = Record::of_kernels(finished) {
        joined.command = std::mem::take(&mut record.command);
        *record = joined;
    }
    outcome
}

fn boot_in_turn(all: &mut [Boots], per_guest: usize, qemu: &Qemu) -> Result<()> {
    let (total, mut bytes) = (per_guest * all.len(), 0);
    for (done, (number, index)) in iproduct!(1..=per_guest, 0..all.len()).enumerate() {
        let boots = &mut all[index];
        let name = format!("boot {number}");
        let doing = format!("{}, {name} of {per_guest}", boots.guest.name());
        terminal::progress(done as f64 / total as f64, doing);
        match qemu.boot::<BootResult>(&boots.guest, |_, _| {}) {
            Ok(mut reply) => {
                if let Some(cpus) = &qemu.kvm_cpus {
                    cpus.describe(&mut reply.content.record);
                }
                bytes += size_of(&reply.content);
                let has_room = bytes <= MAX_ROUND_BYTES;
                ensure!(has_room, "the result has no room for more boots");
                boots.add(name, reply);
            }
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => boots.failures.push((name, BootFailure::new(error))),
        }
        if boots.failures.len() == number && number >= FAILURES_TO_GIVE_UP {
            break;
        }
    }
    Ok(())
}

/// The error is `ArmStalled`, which the gate counts as a regression, if every failure was a stall.
/// Stalls of only the baseline kernel in a comparison are a plain error.
fn require_no_failures(all: &[Boots]) -> Result<()> {
    let failed = || all.iter().filter(|boots| !boots.failures.is_empty());
    let describe = |Boots {
                        guest, failures, ..
                    }: &Boots| {
        let names = failures.iter().map(|(name, _)| name).join(" and ");
        format!("{}, {names}: {}", guest.name(), failures[0].1.message)
    };
    let message = failed().map(describe).join("\n");
    if message.is_empty() {
        return Ok(());
    }
    let is_baseline = |boots: &Boots| boots.guest.kernel == all[0].guest.kernel;
    let is_judged = all.iter().all(is_baseline) || !failed().all(is_baseline);
    let mut failures = failed().flat_map(|boots| &boots.failures);
    if is_judged && failures.all(|(_, failure)| failure.is_stall) {
        let cause = message.clone();
        bail!(ArmStalled { cause, message });
    }
    bail!(message)
}

impl Boots {
    fn add(&mut self, name: String, reply: GuestReply<BootResult>) {
        let mut record = reply.content.record;
        if let Some(mut failure) = reply.content.failure {
            failure.message = format!("in the guest: {}\n{}", failure.message, reply.console_tail);
            self.failures.push((name.clone(), failure));
        }
        record.warnings.add(reply.kernel_warning);
        let patches = self.guest.image.patches.clone();
        record.environment.set_if_some(Fact::Patches, patches);
        for case in &mut record.cases {
            let nic = self.guest.nic.map(|nic| nic.to_string());
            case.params.nic = nic;
        }
        if !record.cases.is_empty() {
            self.runs.push(Run { name, part: record });
        }
    }

    /// `None` if no boot finished a round.
    fn joined(self) -> Option<Record> {
        let mut record = Record::joined(self.runs)?;
        for (boot, failure) in self.failures {
            let cause = failure.message.lines().next().unwrap_or_default().into();
            record.warnings.add([Warning::BootFailed { boot, cause }]);
        }
        Some(record)
    }
}
