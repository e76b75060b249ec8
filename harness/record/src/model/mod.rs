//! The things that hookbench talks about, as types. This module imports nothing else of ours.
//!
//! A type's `Display` is its name on the command line, in a result file and in the CSV, and
//! `FromStr` reads that name back. The doc comment of a value that an option takes is its help.

mod act;
mod arm;
mod cache;
mod case;
mod device_traits;
pub mod fact;
mod facts;
mod figure;
mod filter;
mod framing;
mod hook;
mod hook_difference;
mod link;
mod observation;
mod program_name;
mod question;
mod source_line;
mod traffic;
mod transmit;
mod windows;

pub use act::Act;
pub use arm::{Arm, Label, MAX_ARMS, numbered};
pub use cache::Cache;
pub use case::{Common, RunCase, TxCase, WakeUps};
pub use device_traits::DeviceTraits;
pub use facts::{Difference, Facts, Field, param};
pub use figure::{FigureUnit, Key, Metric, Side, Stat, Unit, Verdict};
pub use filter::PacketFilter;
pub use framing::{Framing, Ip};
pub use hook::{Family, Form, Hook, Method, Point, Pull};
pub use hook_difference::{HookDifference, Remedy};
pub use link::{Link, Offloads, TapPath};
pub use observation::{ChecksumSeen, LayoutSeen, PayloadSeen, TapPathSeen, wrong_parts};
pub use program_name::{BuiltIn, ProgramName};
pub use question::Question;
pub use source_line::SourceLine;
pub use traffic::{Generator, Receiver, Traffic, Transport};
pub use transmit::{Checksum, Mode, Switch};
pub use windows::{PassKind, Scale, Unread, Windows};

use serde::{Deserialize, Serialize};

/// The two measuring commands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[default]
    Run,
    Tx,
}

/// Declares an enum whose values have kebab-case names, can be listed, and can cross to a peer.
#[macro_export]
macro_rules! named_values {
    ($(#[$attribute:meta])* pub enum $name:ident $values:tt) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr)]
        #[derive(strum::VariantArray, strum::EnumMessage)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        $(#[$attribute])*
        pub enum $name $values
    };
}
pub use named_values;
