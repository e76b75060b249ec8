//! A program that is running already, and the state that its loader and its daemon have given it.
//!
//! An [`Original`] is what `--maps-from` names. A [`MapMatcher`] finds the map that it has for each one
//! that an object declares. `attach` goes on to share those maps. `run` and `check` must change
//! nothing there, so they take a [`Snapshot`], from which every instance of the program is filled.

mod contents;
mod identity;
mod large;
mod matching;
mod original;
pub mod pins;
mod snapshot;
mod sparse;

pub(super) use contents::{Contents, InnerMap, MapCopy};
pub use large::LargeMaps;
pub use matching::{LiveMap, MapMatcher};
pub use original::Original;
pub use snapshot::Snapshot;
