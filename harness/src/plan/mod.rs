//! From options to the cases to measure. Pure: what is impossible is refused here, at once.

mod device;
mod program;
mod run;
mod schedule;
mod tx;

pub use device::{DeviceOptions, PacketFilter};
pub use program::ProgramOptions;
pub use run::{Generator, Receiver, RunCase, RunOptions, TapPath};
pub use schedule::Schedule;
pub use tx::{Checksum, Mode, Switch, TxCase, TxOptions};

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;

use crate::error::ensure_usage;
use crate::record::Facts;

pub const MAX_ARMS: usize = 32;
const MAX_CASES: usize = 256;
/// veth takes no more, and below this a TCP segment has no room for data.
const MTUS: RangeInclusive<usize> = 128..=65535;
const PROFILED: &str = "validate_xmit_skb,netif_skb_features,validate_xmit_xfrm,__dev_direct_xmit,\
    do_xdp_generic,pskb_expand_head,cls_bpf_classify";

/// The options that `run` and `tx` share.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct Measuring {
    /// Measuring time of the whole command, such as 10s or 2m [default: until the intervals are tight]
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// Measure exactly this many rounds of each case
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..=10_000))]
    pub rounds: Option<u16>,
    /// The sender's and the receiver's CPU [default: the last two cores]
    #[arg(long, value_delimiter = ',', value_name = "SENDER,RECEIVER")]
    pub cpus: Vec<usize>,
    /// Send this many frames a second, open-loop, such as 50k (built-in UDP, AF_XDP and captures)
    #[arg(long, value_parser = rate, value_name = "PPS")]
    pub rate: Option<f64>,
    /// Sample the traffic's kernel stacks in a separate pass, and write a flame graph
    #[arg(long)]
    pub profile: bool,
    /// The kernel functions that the profile reports on
    #[arg(long, value_delimiter = ',', default_value = PROFILED, hide_default_value = true, requires = "profile", value_name = "NAMES")]
    pub functions: Vec<String>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let units = [("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds = scaled(text, &units).filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected a time from 1ms to 24h, such as 500ms, 10s or 2m".into())
}

fn rate(text: &str) -> Result<f64, String> {
    let rate =
        scaled(text.trim_end_matches("pps"), &[("k", 1e3), ("K", 1e3), ("M", 1e6), ("", 1.0)]);
    rate.filter(|rate| (100.0..=1e9).contains(rate))
        .ok_or("expected 100 or more frames a second, such as 50k".into())
}

fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    units.iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    })
}

fn ensure_within(what: &str, value: usize, range: RangeInclusive<usize>, why: &str) -> Result<()> {
    ensure_usage!(
        range.contains(&value),
        "{what} {value} is impossible: it must be {} to {}{why}",
        range.start(),
        range.end()
    );
    Ok(())
}

/// Multiplies `cases` by one swept option. An empty list leaves them as they are.
fn sweep<C: Clone, T: Clone + PartialEq>(
    cases: &mut Vec<C>,
    values: &[T],
    set: impl Fn(&mut C, T),
) -> Result<()> {
    let distinct: Vec<&T> = values
        .iter()
        .enumerate()
        .filter(|(at, v)| !values[..*at].contains(v))
        .map(|(_, v)| v)
        .collect();
    ensure_usage!(
        cases.len() * distinct.len() <= MAX_CASES,
        "the sweep has over {MAX_CASES} cases"
    );
    if !distinct.is_empty() {
        let with = |case: &C, value: &T| {
            let mut case = case.clone();
            set(&mut case, value.clone());
            case
        };
        *cases =
            cases.iter().flat_map(|case| distinct.iter().map(|value| with(case, value))).collect();
    }
    Ok(())
}

/// The settings that apply, by name.
fn params<const N: usize>(settings: [(&str, Option<String>); N]) -> Facts {
    settings.into_iter().filter_map(|(name, value)| Some((name.to_string(), value?))).collect()
}
