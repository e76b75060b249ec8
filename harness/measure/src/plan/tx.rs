//! The plan of `tx`.

use std::ops::RangeInclusive;

use anyhow::Result;
use strum::VariantArray;

use super::sweep::Sweep;
use super::{DEFAULT_MTU, MTUS, Plan, SMALL_FRAME, SharedOptions, TxWork, Work, ensure_within};
use hookbench_base::error::ensure_usage;
use hookbench_net::traffic::datagram::even_shares;
use hookbench_record::file::MOST_BYTES_OF_ROUNDS;
use hookbench_record::model::{
    Arm, Checksum, Label, Link, MAX_ARMS, Mode, Side, Switch, Transport, TxCase, Unit,
};
use hookbench_record::packets::{ETHERNET_BYTES, STAMP_BYTES};

const DEFAULT_BATCH: usize = 256;
const BATCHES: RangeInclusive<usize> = 1..=2048;
const THREADS: RangeInclusive<usize> = 1..=64;
const MOST_ROUNDS_WITH_COUNT: u64 = 10;

/// An empty list means that the option wasn't given.
#[derive(Debug, Clone, Default)]
pub struct TxOptions {
    pub modes: Vec<Mode>,
    pub sizes: Vec<usize>,
    pub batches: Vec<usize>,
    pub count: Option<u64>,
    pub threads: Vec<usize>,
    pub scatter_gather: Vec<Switch>,
    pub checksum: Vec<Checksum>,
    pub need_wakeup: Vec<Switch>,
    pub busy_poll: Vec<Switch>,
    pub traffic_command: Option<String>,
    pub shared: SharedOptions,
}

pub fn plan_tx(options: &TxOptions) -> Result<Plan> {
    options.validate()?;
    let mut jobs = Vec::new();
    for case in options.cases()? {
        let mtu = case.mtu;
        let work = TxWork {
            command: options.traffic_command.clone(),
            frames_by_round: options.count.map(|count| frames_by_round(count, &case)),
            case,
        };
        jobs.push(options.shared.job(Work::Tx(work), Side::Sender, mtu));
    }
    let arms_were_named = !options.modes.is_empty();
    let modes = if arms_were_named {
        &options.modes
    } else {
        Mode::VARIANTS
    };
    let mut arms: Vec<Arm> = modes.iter().copied().map(Arm::from).collect();
    if options.traffic_command.is_some() {
        arms.push(Arm::Command);
    }
    let plan = Plan {
        jobs,
        arms: Label::all(arms),
        only_loaded: None,
        arms_were_named,
        effort: options.shared.effort,
        profile: options.shared.profile.clone(),
        left_out: Vec::new(),
        room: MOST_BYTES_OF_ROUNDS,
    };
    plan.require_feasible(Unit::Ns)?;
    Ok(plan)
}

/// Spreads `count` over as many rounds as leave every thread a full batch in each.
fn frames_by_round(count: u64, case: &TxCase) -> Vec<u64> {
    let full_round = (case.batch * case.threads) as u64;
    even_shares(count, (count / full_round).clamp(1, MOST_ROUNDS_WITH_COUNT))
}

impl TxOptions {
    fn validate(&self) -> Result<()> {
        ensure_usage!(
            self.modes.len() < MAX_ARMS,
            "--modes names {MAX_ARMS} modes or more"
        );
        for &mtu in &self.shared.mtus {
            ensure_within("--mtu", mtu, MTUS, "")?;
        }
        if let Some(device) = &self.shared.device {
            ensure_usage!(
                device.has_far_end(),
                "tx --dev needs --peer or --loop, to count what arrives"
            );
        }
        Ok(())
    }

    fn cases(&self) -> Result<Vec<TxCase>> {
        let SharedOptions {
            rate, device, mtus, ..
        } = &self.shared;
        let mut sweep = Sweep::starting_from(TxCase {
            link: if device.is_some() {
                Link::Dev
            } else {
                Link::Veth
            },
            mtu: device.as_ref().map_or(DEFAULT_MTU, |device| device.mtu),
            size: SMALL_FRAME,
            batch: if rate.is_some() { 1 } else { DEFAULT_BATCH },
            threads: 1,
            rate: *rate,
            scatter_gather: None,
            checksum: None,
            need_wakeup: None,
            busy_poll: None,
        });
        sweep.over(mtus, |case, mtu| case.mtu = mtu)?;
        sweep.over(&self.sizes, |case, size| case.size = size)?;
        sweep.over(&self.batches, |case, batch| case.batch = batch)?;
        sweep.over(&self.threads, |case, threads| case.threads = threads)?;
        sweep.over(&self.scatter_gather, |case, switch| {
            case.scatter_gather = Some(switch)
        })?;
        sweep.over(&self.checksum, |case, checksum| {
            case.checksum = Some(checksum)
        })?;
        sweep.over(&self.need_wakeup, |case, switch| {
            case.need_wakeup = Some(switch)
        })?;
        sweep.over(&self.busy_poll, |case, switch| {
            case.busy_poll = Some(switch)
        })?;

        let mtu_follows_size = mtus.is_empty() && device.is_none();
        let mut cases = sweep.combinations();
        for case in &mut cases {
            if mtu_follows_size {
                let needed = case.size.saturating_sub(ETHERNET_BYTES);
                case.mtu = needed.clamp(DEFAULT_MTU, *MTUS.end());
            }
            validate_case(case)?;
        }
        Ok(cases)
    }
}

fn validate_case(case: &TxCase) -> Result<()> {
    let smallest = Transport::Udp.header_bytes() + STAMP_BYTES;
    let largest = case.mtu + ETHERNET_BYTES;
    ensure_within(
        "--size",
        case.size,
        smallest..=largest,
        &format!(" at MTU {}", case.mtu),
    )?;
    ensure_within("--batch", case.batch, BATCHES, "")?;
    ensure_within("--threads", case.threads, THREADS, "")?;
    ensure_usage!(
        case.rate.is_none() || case.threads == 1,
        "--rate paces one thread, not {}",
        case.threads
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mtu_follows_the_size_unless_it_is_given() {
        let mut options = TxOptions {
            sizes: vec![64, 9000],
            ..TxOptions::default()
        };
        let mtus: Vec<usize> = options
            .cases()
            .unwrap()
            .iter()
            .map(|case| case.mtu)
            .collect();
        assert_eq!(mtus, [1500, 8986]);
        options.shared.mtus = vec![1500];
        assert!(
            options
                .cases()
                .unwrap_err()
                .to_string()
                .contains("--size 9000 is impossible")
        );
    }
}
