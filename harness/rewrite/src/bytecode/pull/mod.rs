//! Makes a program pull only the bytes that its path needs, when it finds that they aren't linear.
//!
//! The program runs on the skb as it is. Where a bounds check fails though the packet is long
//! enough, the program notes how many bytes it wants and returns. A driver then pulls those and runs
//! it again. Where `data_end` only gives a length, the bytes that aren't linear are added to that.
//!
//! Starting over is invisible only until the first side effect. So a few increments are taken back,
//! and before any other effect the program asks for all that it may still need.
//!
//! [`Plan`] decides all this, [`Patches`] has the code, and [`Driver`] adds the loop around it.

mod callers;
mod driver;
mod patch;
mod plan;
mod provenance;
mod segments;
mod slow_paths;
mod uses;
mod variables;

pub use driver::Driver;
pub use patch::Patches;
pub use plan::{Cause, EarlyPull, Plan};
pub use segments::Segments;
