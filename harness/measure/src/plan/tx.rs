//! The plan of `tx`.

use std::ops::RangeInclusive;

use anyhow::Result;
use strum::VariantArray;

use super::sweep::Sweep;
use super::{DEFAULT_MTU, MTUS, Plan, SMALL_FRAME, SharedOptions, TxWork, Workload, ensure_within};
use hookbench_base::error::ensure_usage;
use hookbench_net::traffic::datagram::even_shares;
use hookbench_record::model::{
    Arm, ArmName, Checksum, Link, MAX_ARMS, Mode, Side, Switch, Transport, TxCase, Unit,
};
use hookbench_record::packets::{ETHERNET_BYTES, TIMESTAMP_BYTES};

const DEFAULT_BATCH: usize = 256;
const BATCHES: RangeInclusive<usize> = 1..=2048;
const THREADS: RangeInclusive<usize> = 1..=64;
const MAX_ROUNDS_WITH_COUNT: u64 = 10;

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
    /// What the clock will count.
    pub unit: Unit,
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
            unit: options.unit,
            case,
        };
        jobs.push(options.shared.job(Workload::Tx(work), Side::Sender, mtu));
    }
    let arms_were_named = !options.modes.is_empty();
    let modes = match &options.modes[..] {
        [] => Mode::VARIANTS,
        named => named,
    };
    let mut arms: Vec<Arm> = modes.iter().copied().map(Arm::from).collect();
    if options.traffic_command.is_some() {
        arms.push(Arm::Command);
    }
    let plan = options
        .shared
        .plan(jobs, ArmName::all(arms), arms_were_named);
    plan.require_feasible(Unit::Ns)
}

/// Spreads `count` over as many rounds as leave every thread a full batch in each.
fn frames_by_round(count: u64, case: &TxCase) -> Vec<u64> {
    let full_round = (case.batch * case.threads) as u64;
    even_shares(count, (count / full_round).clamp(1, MAX_ROUNDS_WITH_COUNT))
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
        ensure_usage!(
            self.shared.device.iter().all(|device| device.has_far_end()),
            "tx --dev needs --peer or --loop, to count what arrives"
        );
        Ok(())
    }

    fn cases(&self) -> Result<Vec<TxCase>> {
        let (rate, device, mtus) = (self.shared.rate, &self.shared.device, &self.shared.mtus);
        let mut sweep = Sweep(vec![TxCase {
            link: device.as_ref().map_or(Link::Veth, |_| Link::Dev),
            mtu: device.as_ref().map_or(DEFAULT_MTU, |device| device.mtu),
            size: SMALL_FRAME,
            batch: if rate.is_some() { 1 } else { DEFAULT_BATCH },
            threads: 1,
            rate,
            scatter_gather: None,
            checksum: None,
            need_wakeup: None,
            busy_poll: None,
        }]);
        sweep.over(mtus, |case, mtu| case.mtu = mtu)?;
        sweep.over(&self.sizes, |case, size| case.size = size)?;
        sweep.over(&self.batches, |case, batch| case.batch = batch)?;
        sweep.over(&self.threads, |case, threads| case.threads = threads)?;
        sweep.over(&self.scatter_gather, |case, on| {
            case.scatter_gather = Some(on)
        })?;
        sweep.over(&self.checksum, |case, how| case.checksum = Some(how))?;
        sweep.over(&self.need_wakeup, |case, on| case.need_wakeup = Some(on))?;
        sweep.over(&self.busy_poll, |case, on| case.busy_poll = Some(on))?;

        let mtu_follows_size = mtus.is_empty() && device.is_none();
        for case in &mut sweep.0 {
            if mtu_follows_size {
                let needed = case.size.saturating_sub(ETHERNET_BYTES);
                case.mtu = needed.clamp(DEFAULT_MTU, *MTUS.end());
            }
            validate_case(case)?;
        }
        Ok(sweep.0)
    }
}

fn validate_case(case: &TxCase) -> Result<()> {
    let smallest = Transport::Udp.header_bytes() + TIMESTAMP_BYTES;
    let largest = case.mtu + ETHERNET_BYTES;
    let why = format!(" at MTU {}", case.mtu);
    ensure_within("--size", case.size, smallest..=largest, &why)?;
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
