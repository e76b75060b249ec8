//! Numbers only: from rounds to figures, intervals and fits. docs/statistics.md explains them.

mod batches;
mod choice;
mod counted;
mod distances;
mod estimate;
mod frequency;
mod levels;
mod line;
mod plateau;
mod samples;
mod sequential;
mod series;
mod summary;
#[cfg(test)]
mod tests;

pub use batches::{Basis, Batches};
pub use choice::{Bar, Choice};
pub use counted::{Counted, Scatter};
pub use distances::{is_same_distance, rounds_by_distance};
pub use estimate::{Answer, Difference, Estimate, MISS_RATE, Pairing, Uncertainty};
pub use levels::{Levels, two_levels};
pub use line::Line;
pub use plateau::{Plateau, quiet_width};
pub use samples::Samples;
pub use sequential::pocock_level;
pub use series::Series;
pub use summary::{FEWEST_BEYOND, Summary};
