//! Hooks, links, traffic, settings and figures, as types. Every crate speaks in these.
//!
//! A type's `Display` is its name on the command line and in the CSV, and
//! `FromStr` reads that name back. The doc comment of a value that an option takes is its help.

mod act;
mod arm;
mod cache;
mod case;
mod device_traits;
mod fact;
mod figure;
mod filter;
mod framing;
mod hook;
mod hook_difference;
mod key_values;
mod link;
mod observed;
mod params;
mod program_name;
mod question;
mod source_line;
mod traffic;
mod transmit;
mod windows;

pub use act::Act;
pub use arm::{Arm, ArmName, MAX_ARMS, numbered};
pub use cache::Cache;
pub use case::{JobSettings, RunCase, TxCase, WakeUps};
pub use device_traits::DeviceTraits;
pub use fact::{Fact, Facts, cpu_model};
pub use figure::{FigureUnit, Key, Metric, Side, Stat, Unit, Verdict};
pub use filter::PacketFilter;
pub use framing::{Framing, Ip, Transport};
pub use hook::{Family, Form, Hook, Method, Point, Pull};
pub use hook_difference::{HookDifference, Remedy};
pub use key_values::{KeyValues, Mismatch};
pub use link::{Link, Offloads, TapPath};
pub use observed::{ChecksumSeen, LayoutSeen, Observed, PayloadSeen, TapPathSeen};
pub use params::Params;
pub use program_name::{BuiltIn, ProgramName};
pub use question::Question;
pub use source_line::SourceLine;
pub use traffic::{Generator, Receiver, Traffic};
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
