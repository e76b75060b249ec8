//! From a case's rounds to its figures. docs/method.md explains the statistics.

mod batches;
mod estimate;
mod levels;
mod series;
mod strata;
mod summary;
#[cfg(test)]
mod tests;

pub use batches::{Basis, Batches};
pub use estimate::{Answer, Difference, Estimate, Uncertainty};
pub use series::Series;
pub use strata::{Stratum, is_same_distance};
pub use summary::{FEWEST_BEYOND, Summary};
