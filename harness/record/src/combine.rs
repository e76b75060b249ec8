//! Keeps the results of several links or kernels in one record, and takes them apart again.

use super::{Case, Record, TimeSpent, Warning, Warnings};
use crate::model::{ArmName, Fact, Facts, KeyValues, Question};

impl Record {
    /// The settings and machine facts under which one of its cases was measured, and the method of
    /// each arm that `counts` selects.
    pub fn conditions_of(&self, case: &Case, counts: impl Fn(&ArmName) -> bool) -> KeyValues {
        let mut facts = self.environment.clone();
        facts.merge(&case.description());
        let mut all = facts
            .without(Fact::Pinning)
            .without(Fact::PeerPinning)
            .by_name();
        all.merge(&case.params.as_text().without("kernel"));
        all.set("tool", &self.tool);
        for arm in case.arms.iter().filter(|arm| counts(&arm.label)) {
            let how = arm.method.map_or("measured", <&str>::from);
            all.set(format!("arm {}", arm.label), how);
        }
        all
    }

    /// One record with the cases of several that were made on one machine.
    pub fn side_by_side(records: Vec<Self>) -> Option<Self> {
        let mut records = records.into_iter();
        let mut all = records.next()?;
        for record in records {
            let earlier_jobs = all
                .cases
                .iter()
                .filter_map(|case| case.job)
                .max()
                .map_or(0, |last| last + 1);
            for mut case in record.cases {
                case.job = case.job.map(|job| earlier_jobs + job);
                all.cases.push(case);
            }
            all.complete &= record.complete;
            all.time_spent = TimeSpent::sum(all.time_spent, record.time_spent);
            all.warnings.add(record.warnings.iter().cloned());
        }
        Some(all)
    }

    /// One record whose cases name their kernel. A fact in which they differ moves to the cases.
    pub fn of_kernels(kernels: Vec<(String, Self)>) -> Option<Self> {
        let (_, first) = kernels.first()?;
        let mut all = first.with_cases(Vec::new());
        all.environment =
            Facts::shared_by(kernels.iter().map(|(_, record)| record.environment.clone()));
        all.warnings = Warnings::default();
        let spent = kernels.iter().map(|(_, record)| record.time_spent);
        all.time_spent = spent.reduce(TimeSpent::sum)?;
        if kernels.len() > 1 {
            all.question = Question::DidItChange;
        }
        for (name, record) in &kernels {
            for warning in record.warnings.iter() {
                let has_it = |(_, other): &(String, Self)| other.warnings.contains(warning);
                all.warnings.add([if kernels.iter().all(has_it) {
                    warning.clone()
                } else {
                    Warning::OnKernel {
                        kernel: name.clone(),
                        warning: warning.clone().into(),
                    }
                }]);
            }
        }
        for (name, record) in kernels {
            let own_facts = record.environment.not_in(&all.environment);
            for mut case in record.cases {
                case.params.kernel = Some(name.clone());
                case.facts.merge(&own_facts);
                all.cases.push(case);
            }
            all.complete &= record.complete;
        }
        Some(all)
    }

    /// A record for each kernel, if this one holds several.
    pub fn by_kernel(&self) -> Option<Vec<(String, Self)>> {
        let kernel_of = |case: &Case| case.params.kernel.clone().unwrap_or_default();
        let groups: Vec<&[Case]> = self
            .cases
            .chunk_by(|a, b| kernel_of(a) == kernel_of(b))
            .collect();
        if groups.len() < 2 {
            return None;
        }
        let records = groups.iter().map(|cases| {
            let record = self.with_cases(cases.to_vec());
            (kernel_of(&cases[0]), record)
        });
        Some(records.collect())
    }

    /// A copy that has these cases in place of its own.
    fn with_cases(&self, cases: Vec<Case>) -> Self {
        Self {
            cases,
            tool: self.tool.clone(),
            command: self.command.clone(),
            environment: self.environment.clone(),
            warnings: self.warnings.clone(),
            ..*self
        }
    }
}
