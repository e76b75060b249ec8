//! Numbers only: from rounds to figures, intervals and fits. docs/statistics.md explains them.

mod arm;
mod batches;
mod bimodal;
mod distances;
mod estimate;
mod linear_fit;
mod peak_ipc;
mod quiet;
mod sampled_cost;
mod samples;
mod sequential;
mod series;
#[cfg(test)]
mod tests;

pub use estimate::{Difference, Estimate, Significance};
pub use peak_ipc::Plateau;
pub use quiet::Bar;

pub(crate) use arm::ArmStats;
pub(crate) use batches::{BatchUnit, Batches};
pub(crate) use bimodal::Bimodal;
pub(crate) use distances::{is_same_distance, rounds_by_distance};
pub(crate) use estimate::{Pairing, Uncertainty};
pub(crate) use linear_fit::LinearFit;
pub(crate) use quiet::BinFilter;
pub(crate) use sampled_cost::{DiffVariance, SampledCost};
pub(crate) use samples::ProfileSamples;
pub(crate) use sequential::pocock_level;
pub(crate) use series::Series;
