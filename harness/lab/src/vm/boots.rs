//! Boots the kernels in turn for a measurement, and keeps whatever each boot brings back.

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::guest::Answer;
use super::{Guest, GuestJob, Kernel, Options, Qemu, prepare};
use hookbench_base::error::{ArmStalled, Interrupted};
use hookbench_base::terminal;
use hookbench_measure::plan;
use hookbench_record::file::{MOST_BYTES_OF_ROUNDS, size_of};
use hookbench_record::model::{fact, param};
use hookbench_record::{Record, Run, Warning};

/// The fewest from which `compare` can tell the spread between boots.
const BOOTS_TO_COMPARE: usize = 3;
/// A guest that fails this often before it has ever worked isn't just unlucky.
const FAILURES_TO_GIVE_UP: usize = 2;

/// What a guest has measured, which is something even if it then failed.
#[derive(Serialize, Deserialize)]
pub struct Measured {
    record: Record,
    failure: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    message: String,
    is_stall: bool,
}

impl Measured {
    pub fn new(mut record: Record, outcome: Result<()>) -> Self {
        record.complete = outcome.is_ok();
        let failure = outcome.err().map(|error| Failure {
            message: format!("{error:#}"),
            is_stall: error.is::<ArmStalled>(),
        });
        Self { record, failure }
    }
}

/// The boots of one guest.
struct Boots<'k> {
    kernel: &'k Kernel,
    guest: &'k Guest,
    runs: Vec<Run<Record>>,
    /// Each with the name of its boot.
    failures: Vec<(String, Failure)>,
}

/// Fills `record` with all that the boots finished. One that fails doesn't stop the others, unless its
/// guest never works. The error has the causes of all.
pub fn measure(options: &Options, job: &GuestJob, record: &mut Record) -> Result<()> {
    let by_default = if options.kernels.len() > 1 {
        BOOTS_TO_COMPARE
    } else {
        1
    };
    let each = options.boots.unwrap_or(by_default);
    let boots = each * options.kernels.len() * options.links().len();
    plan::require_room(job.expected_bytes.saturating_mul(boots as u64))?;
    let (qemu, kernels) = prepare(options, job)?;
    let mut all = Vec::new();
    for kernel in &kernels {
        all.extend(kernel.guests.iter().map(|guest| Boots {
            kernel,
            guest,
            runs: Vec::new(),
            failures: Vec::new(),
        }));
    }
    let outcome = boot_in_turn(&mut all, each, &qemu);
    let outcome = outcome.and(error_of(&all));
    let mut finished = Vec::new();
    for (name, of_kernel) in &all.into_iter().chunk_by(|boots| boots.kernel.name.clone()) {
        let by_link = of_kernel.filter_map(Boots::joined).collect();
        finished.extend(Record::side_by_side(by_link).map(|record| (name, record)));
    }
    if let Some(all) = Record::of_kernels(finished) {
        *record = Record {
            command: std::mem::take(&mut record.command),
            ..all
        };
    }
    outcome
}

fn boot_in_turn(all: &mut [Boots], each: usize, qemu: &Qemu) -> Result<()> {
    let (count, mut bytes) = (all.len(), 0);
    for (done, (number, place)) in (1..=each).cartesian_product(0..count).enumerate() {
        let boots = &mut all[place];
        terminal::progress(
            done as f64 / (each * count) as f64,
            format!("{}, boot {number} of {each}", boots.name()),
        );
        let answer = qemu.boot(&boots.kernel.image.file, boots.guest);
        let name = format!("boot {number}");
        match answer {
            Ok(answer) => {
                let mut answer: Answer<Measured> = answer;
                qemu.cpus.describe(&mut answer.content.record);
                bytes += size_of(&answer.content);
                if bytes > MOST_BYTES_OF_ROUNDS {
                    bail!("the result has no room for more boots");
                }
                boots.take(name, answer);
            }
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => {
                let message = format!("{error:#}");
                boots.failures.push((
                    name,
                    Failure {
                        message,
                        is_stall: false,
                    },
                ));
            }
        }
        if boots.failures.len() == number && number >= FAILURES_TO_GIVE_UP {
            break;
        }
    }
    Ok(())
}

/// It is a stall if every failure was one, unless only the kernel that others are set against had any.
fn error_of(all: &[Boots]) -> Result<()> {
    let failures = || all.iter().flat_map(|boots| &boots.failures);
    let of_guest = |boots: &Boots| {
        let (_, first) = boots.failures.first()?;
        let names = boots.failures.iter().map(|(name, _)| name).join(" and ");
        Some(format!("{}, {names}: {}", boots.name(), first.message))
    };
    let message = all.iter().filter_map(of_guest).join("\n");
    let is_first = |boots: &Boots| std::ptr::eq(boots.kernel, all[0].kernel);
    let mut failed = all.iter().filter(|boots| !boots.failures.is_empty());
    let is_judged = all.iter().all(is_first) || !failed.all(is_first);
    if message.is_empty() {
        Ok(())
    } else if is_judged && failures().all(|(_, failure)| failure.is_stall) {
        let cause = message.clone();
        Err(ArmStalled { cause, message }.into())
    } else {
        Err(anyhow!(message))
    }
}

impl Boots<'_> {
    fn name(&self) -> String {
        match self.guest.nic {
            Some(nic) => format!("{} with {nic}", self.kernel.name),
            None => self.kernel.name.clone(),
        }
    }

    fn take(&mut self, name: String, answer: Answer<Measured>) {
        let Measured {
            mut record,
            failure,
        } = answer.content;
        if let Some(mut failure) = failure {
            failure.message = format!(
                "in the guest: {}\n{}",
                failure.message, answer.end_of_console
            );
            self.failures.push((name.clone(), failure));
        }
        record.warnings.add(answer.kernels_complaint);
        let patches = self.kernel.image.patches.clone();
        record.environment.set_if_some(fact::PATCHES, patches);
        for case in &mut record.cases {
            let nic = self.guest.nic.map(|nic| nic.to_string());
            case.params.set_if_some(param::NIC, nic);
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
