//! Joins repeated runs into one record, and keeps several kernels in one.

use anyhow::{Context, Result, ensure};

use super::{Case, Record};

const KERNEL: &str = "kernel";

impl Record {
    /// Repeats of one command, with each case's rounds one after another.
    pub fn joined(runs: Vec<Self>) -> Result<Self> {
        let mut runs = runs.into_iter();
        let mut all = runs.next().context("there are no runs to join")?;
        for run in runs {
            let shape = |case: &Case| {
                (
                    case.params.clone(),
                    case.arms.iter().map(|arm| arm.label.clone()).collect::<Vec<_>>(),
                )
            };
            let is_alike = run.clock.unit == all.clock.unit
                && run.cases.iter().map(shape).eq(all.cases.iter().map(shape));
            ensure!(is_alike, "the runs don't have the same cases and arms");
            for (case, more) in all.cases.iter_mut().zip(run.cases) {
                case.runs = [case.run_lengths(), more.run_lengths()].concat();
                case.arms
                    .iter_mut()
                    .zip(more.arms)
                    .for_each(|(arm, more)| arm.rounds.extend(more.rounds));
            }
            all.complete &= run.complete;
            all.add_warnings(run.warnings);
        }
        Ok(all)
    }

    /// One record whose cases name their kernel. A fact in which they differ moves to the cases.
    pub fn of_kernels(kernels: Vec<(String, Self)>) -> Option<Self> {
        let mut all = Self { cases: Vec::new(), ..kernels.first()?.1.clone() };
        all.environment.retain(|name, fact| {
            kernels.iter().all(|(_, record)| record.environment.get(name) == Some(fact))
        });
        for (name, record) in kernels {
            for mut case in record.cases {
                case.params.insert(KERNEL.into(), name.clone());
                case.facts.extend(
                    record
                        .environment
                        .clone()
                        .into_iter()
                        .filter(|(name, _)| !all.environment.contains_key(name)),
                );
                all.cases.push(case);
            }
            all.complete &= record.complete;
            all.add_warnings(record.warnings);
        }
        Some(all)
    }

    /// A record for each kernel, if this one holds several.
    pub fn by_kernel(&self) -> Vec<(String, Self)> {
        let groups: Vec<&[Case]> =
            self.cases.chunk_by(|a, b| a.param(KERNEL) == b.param(KERNEL)).collect();
        let part = |cases: &&[Case]| {
            let Self { tool, command, environment, warnings, .. } = self;
            let (tool, command, environment, warnings) =
                (tool.clone(), command.clone(), environment.clone(), warnings.clone());
            (
                cases[0].param(KERNEL).to_string(),
                Self { cases: cases.to_vec(), tool, command, environment, warnings, ..*self },
            )
        };
        if groups.len() > 1 { groups.iter().map(part).collect() } else { Vec::new() }
    }

    pub fn add_warnings(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}

impl Case {
    pub fn run_lengths(&self) -> Vec<usize> {
        if self.runs.is_empty() { vec![self.rounds()] } else { self.runs.clone() }
    }
}
