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
pub use peak_ipc::PeakIpc;
pub use quiet::{QuietThreshold, StolenWindows};

pub use arm::ArmStats;
pub use batches::{BatchUnit, Batches};
pub use bimodal::Bimodal;
pub use distances::{is_same_distance, rounds_by_distance};
pub use estimate::{Pairing, Uncertainty};
pub use linear_fit::LinearFit;
pub use quiet::BinFilter;
pub use sampled_cost::{DiffVariance, SampledCost};
pub use samples::ProfileSamples;
pub use sequential::pocock_level;
pub use series::Series;
