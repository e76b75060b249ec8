//! The rounds of `run`: under one long flow, every arm with the marker, then every arm without.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::Session;
use super::bench::Bench;
use super::site::Description;
use super::station::{Job, Pass, Station, Window};
use crate::arm::{self, Arm, Method};
use crate::error::{Interrupted, Usage};
use crate::packets::Addresses;
use crate::peer::Peer;
use crate::plan::{PacketFilter, RunOptions, Schedule};
use crate::record::{self, Case, Profile, Round};
use crate::signals;
use crate::traffic::datagram::Pace;
use crate::traffic::{Spec, Traffic};

/// Past TCP's first two retransmissions, which an attachment can cause.
const STALL: Duration = Duration::from_millis(800);
/// Traffic that isn't ours may be sparse, or slow to start.
const QUIET: Duration = Duration::from_secs(5);
/// Its windows grow for good until each holds this many packets. Were the empty ones merely
/// thrown away, the rest would overstate the rate.
const ENOUGH_PACKETS: u64 = 8;
const LONGEST_STRETCH: Duration = Duration::from_secs(1);
/// More than netperf's control connection sends.
const CONTROL_PACKETS: u64 = 30;

pub fn measure(
    session: &mut Session,
    options: &RunOptions,
    jobs: &[Job],
    mut peer: Option<&mut Peer>,
) -> Result<()> {
    session.expect_cases(jobs.len());
    // An arm that the user named must fail before any measuring, in whichever case.
    for job in jobs.iter().skip(1).filter(|_| !options.hooks.is_empty()) {
        Trial::prepare(options, job, peer.as_deref_mut())?;
    }
    for job in jobs {
        let schedule = |passes| {
            Schedule::new(
                &options.measuring,
                session.record.clock.unit,
                jobs.len(),
                passes,
                job.case.batch,
            )
        };
        peer.as_deref_mut().map_or(Ok(()), |peer| peer.expect_pause(schedule(1).window))?;
        let (mut trial, mut case, warnings) = Trial::prepare(options, job, peer.as_deref_mut())?;
        let passes = trial.passes.iter().flatten().flatten().count();
        let schedule = schedule(passes);
        session.record.add_warnings(warnings);
        trial.spec.lifetime = schedule.lifetime(passes);
        trial.start_flow()?;
        // One round to warm caches and open TCP's window. It also meets any stall at once.
        trial.round(&(0..case.arms.len()).collect::<Vec<_>>(), &schedule)?;
        if job.case.tap_path.is_some() {
            trial.observe_tap_paths(&mut case, &schedule)?;
        }
        let case = session.measure(case, &schedule, |order| trial.round(order, &schedule))?;
        for (index, arm) in case.arms.iter_mut().enumerate().filter(|_| options.measuring.profile) {
            arm.profile = trial.profile(index, schedule.profile, &options.measuring.functions)?;
        }
        for station in &mut trial.stations {
            session.record.add_warnings(station.finish()?);
        }
        session.checkpoint()?;
    }
    Ok(())
}

/// One case on its one or two hosts, the receiver's first.
struct Trial<'a> {
    stations: Vec<Box<dyn Station + 'a>>,
    /// For each arm, its timed pass and its pass for the rate.
    passes: Vec<[Option<Pass>; 2]>,
    spec: Spec,
    filter: PacketFilter,
    program: String,
    sparse_window: Duration,
}

impl<'a> Trial<'a> {
    fn prepare(
        options: &RunOptions,
        job: &Job,
        peer: Option<&'a mut Peer>,
    ) -> Result<(Self, Case, Vec<String>)> {
        let mut local = Bench::new(job.clone())?;
        let here = local.describe()?;
        let link = if job.site.is_some() { "dev".into() } else { arm::name_of(&options.link) };
        let mut case = Case {
            params: job.case.params(&job.program.label(), &link),
            facts: here.facts.clone(),
            ..Case::default()
        };
        case.facts.extend(job.facts.clone());
        case.params
            .extend(job.tc_version.as_ref().map(|version| ("tc-program".into(), version.label())));
        let (mut stations, mut hosts) = (vec![Box::new(local) as Box<dyn Station>], vec![here]);
        let mut addresses = Addresses::PRIVATE;
        if let Some(peer) = peer {
            case.sender_clock = Some(peer.hello.clock);
            let (remote, there, [receiver, sender]) =
                peer.open_station(job, &options.device, &hosts[0], &mut case.facts)?;
            addresses = Addresses { sender, receiver };
            stations.push(Box::new(remote));
            hosts.push(there);
        }
        let crate::plan::RunCase { traffic, netperf, size, mtu, batch, rate, .. } =
            job.case.clone();
        let pace = Pace { batch, rate, count: None, stamped: true };
        let spec = Spec {
            traffic,
            netperf,
            size,
            mtu,
            pace,
            addresses,
            control_port: 0,
            lifetime: Duration::ZERO,
        };
        let filter = options.filter.unwrap_or_default();
        let mut trial = Self {
            stations,
            passes: Vec::new(),
            spec,
            filter,
            program: job.program.label(),
            sparse_window: Duration::ZERO,
        };
        trial.admit_arms(options, nolinear_method(options.nolinear, job, &hosts), &mut case)?;
        case.reads_past_headers = trial.stations[0].reads_past_headers()?;
        Ok((trial, case, hosts.into_iter().flat_map(|host| host.warnings).collect()))
    }

    /// Tries each arm on a quiet link. A default arm that fails is skipped; a named one is fatal.
    fn admit_arms(
        &mut self,
        options: &RunOptions,
        method: Result<Method, String>,
        case: &mut Case,
    ) -> Result<()> {
        let arms = options.arms();
        let mut first_failure = None;
        for (&arm, label) in arms.iter().zip(arm::labels(&arms)) {
            let method = (arm == Arm::XdpgenericNolinear)
                .then(|| method.clone())
                .transpose()
                .map_err(|why| anyhow!(why));
            match method.and_then(|method| self.admit(arm, method, &label, case)) {
                Ok(()) => {}
                Err(error) if error.is::<Usage>() || error.is::<Interrupted>() => {
                    return Err(error);
                }
                Err(error) if !options.hooks.is_empty() => {
                    return Err(error.context(format!("{label} can't run")));
                }
                Err(error) => {
                    case.skipped.insert(label, format!("{error:#}"));
                    first_failure.get_or_insert(error);
                }
            }
        }
        match first_failure.filter(|_| case.arms.iter().all(|arm| arm.observed.is_empty())) {
            Some(error) => Err(error.context(format!("no arm can run {}", self.program))),
            None => Ok(()),
        }
    }

    fn admit(
        &mut self,
        arm: Arm,
        method: Option<Method>,
        label: &str,
        case: &mut Case,
    ) -> Result<()> {
        // Prelinearizing only moves the copy, so a rate would be no rate without it.
        let wanted = [(true, arm.is_timed()), (false, method != Some(Method::Prelinearized))];
        let passes =
            wanted.map(|(timed, is_wanted)| is_wanted.then_some(Pass { arm, method, timed }));
        let mut entry = record::Arm { label: label.into(), method, ..record::Arm::default() };
        for pass in passes.iter().flatten() {
            for station in &mut self.stations {
                let attached = station.attach(*pass);
                station.detach()?;
                let attached = attached?;
                entry.observed.extend(attached.as_reported.map(|found| ("attached".into(), found)));
                case.facts.extend(attached.loader.map(|loader| ("loader".into(), loader)));
                case.caveats.extend(attached.caveats);
            }
        }
        case.caveats.sort();
        case.caveats.dedup();
        case.arms.push(entry);
        self.passes.push(passes);
        Ok(())
    }

    fn each(&mut self, mut call: impl FnMut(&mut dyn Station) -> Result<()>) -> Result<()> {
        self.stations.iter_mut().try_for_each(|station| call(station.as_mut()))
    }

    /// Starts the traffic afresh, with nothing attached, and waits until it arrives.
    fn start_flow(&mut self) -> Result<()> {
        let (mut spec, mut filter) = (self.spec.clone(), self.filter);
        self.each(|station| station.detach())?;
        self.each(|station| station.serve(spec.clone()).map(|served| spec = served))?;
        if self.stations.len() > 1 {
            // The link may carry other traffic too, our own SSH session for one.
            filter.port = Some(spec.addresses.receiver.port);
        }
        self.each(|station| station.drive(spec.clone(), filter))?;
        let (mut arrived, enough) = (0, if spec.netperf { CONTROL_PACKETS } else { 0 });
        let started = signals::wait_for(QUIET, || {
            arrived += self
                .window(Duration::from_millis(5))?
                .round
                .delivery
                .map_or(0, |delivery| delivery.packets);
            Ok((arrived > enough).then_some(()))
        })?;
        let generator = if spec.netperf { " from netperf" } else { "" };
        started.with_context(|| {
            format!("no {} traffic{generator} arrived within {QUIET:?}: zero samples", spec.traffic)
        })
    }

    fn window(&mut self, length: Duration) -> Result<Window> {
        self.each(|station| station.begin())?;
        signals::sleep(length)?;
        let mut all = Window::default();
        for station in &mut self.stations {
            let Window { round, replies_arrived } = station.end()?;
            all = Window {
                round: all.round.or(round),
                replies_arrived: all.replies_arrived.or(replies_arrived),
            };
        }
        Ok(all)
    }

    fn round(&mut self, order: &[usize], schedule: &Schedule) -> Result<Vec<Round>> {
        let mut rounds = vec![Round::default(); self.passes.len()];
        for kind in 0..2 {
            for &index in order {
                if let Some(pass) = self.passes[index][kind] {
                    rounds[index] =
                        std::mem::take(&mut rounds[index]).or(self.pass(pass, schedule)?);
                }
            }
        }
        Ok(rounds)
    }

    fn pass(&mut self, pass: Pass, schedule: &Schedule) -> Result<Round> {
        let is_ours = !matches!(self.spec.traffic, Traffic::Ambient | Traffic::Command(_));
        let mut verdicts = record::Counts::default();
        // netperf's UDP_RR never gets over one lost packet, so a flow has a second chance.
        for is_second_chance in [false, true].into_iter().take(1 + usize::from(is_ours)) {
            if is_second_chance {
                self.start_flow()?;
            }
            self.each(|station| station.attach(pass).map(drop))?;
            signals::sleep(schedule.settle)?;
            let (start, mut length) = (Instant::now(), schedule.window.max(self.sparse_window));
            while start.elapsed() < if is_ours { STALL } else { QUIET } {
                let window = self.window(length)?;
                let is_thin = !is_ours
                    && length < LONGEST_STRETCH
                    && packets_in(&window.round) < ENOUGH_PACKETS;
                if self.is_flowing(&window) && !is_thin {
                    return Ok(window.round);
                }
                window.round.receiver.iter().for_each(|sample| verdicts.add(&sample.counts));
                length = (length * 2).min(schedule.window.max(if is_ours {
                    STALL / 4
                } else {
                    LONGEST_STRETCH
                }));
                if !is_ours {
                    self.sparse_window = length;
                }
            }
        }
        let (arm, traffic) = (arm::name_of(&pass.arm), &self.spec.traffic);
        ensure!(
            verdicts.seen > 0 || verdicts.lost == 0,
            "zero samples under {arm}: something ahead of it takes every packet"
        );
        if !self.spec.traffic.is_two_way() || pass.arm == Arm::None {
            bail!("zero samples under {arm}: no {traffic} packet that counts has arrived");
        }
        let returned = verdicts.verdicts().into_iter().filter(|(_, count)| *count > 0);
        let returned: String =
            returned.map(|(verdict, count)| format!(", {verdict} {count}")).collect();
        bail!(
            "{} stalls the {traffic} flow under {arm} (skbs seen {}{returned}). A program that drops, bounces \
             or redirects packets needs one-way traffic: try --traffic udp-stream or xsk",
            self.program,
            verdicts.seen
        )
    }

    fn is_flowing(&self, Window { round, replies_arrived }: &Window) -> bool {
        let two_way = self.spec.traffic.is_two_way();
        let arrived = match (&round.delivery, &round.receiver) {
            (Some(delivery), _) => delivery.packets > 0,
            (_, Some(sample)) => {
                sample.counts.seen > 0
                    && (!two_way || round.sender.as_ref().is_some_and(|s| s.counts.pass > 0))
            }
            _ => false,
        };
        arrived && (!two_way || *replies_arrived == Some(true))
    }

    /// `None` for an arm that has no pass without the marker.
    fn profile(
        &mut self,
        arm: usize,
        duration: Duration,
        functions: &[String],
    ) -> Result<Option<Profile>> {
        let Some(pass) = self.passes[arm][1] else { return Ok(None) };
        self.each(|station| station.attach(pass).map(drop))?;
        self.stations[0].profile(duration, functions.to_vec()).map(Some)
    }

    /// Each of the driver's paths calls an allocator that the other doesn't, and neither
    /// allocator can be inlined. So sampled stacks show which path the frames take.
    fn observe_tap_paths(&mut self, case: &mut Case, schedule: &Schedule) -> Result<()> {
        for (index, arm) in case.arms.iter_mut().enumerate() {
            let mut found = "not observed: no sample fell in either allocator".to_string();
            for _ in 0..20 {
                let profile = match self.profile(index, schedule.window * 4, &[]) {
                    Ok(Some(profile)) => profile,
                    Ok(None) => break,
                    Err(error) => {
                        signals::check()?;
                        found = format!("not observed: {error:#}");
                        break;
                    }
                };
                found = match ["skb_page_frag_refill", "sock_alloc_send_pskb"]
                    .map(|f| profile.share(f).is_some())
                {
                    [true, false] => "fast",
                    [false, true] => "slow",
                    [true, true] => "both",
                    [false, false] => continue,
                }
                .into();
                break;
            }
            arm.observed.insert("tap path".into(), found);
        }
        Ok(())
    }
}

fn packets_in(round: &Round) -> u64 {
    let delivered = round.delivery.as_ref().map(|delivery| delivery.packets);
    delivered.or(round.receiver.as_ref().map(|sample| sample.counts.seen)).unwrap_or(0)
}

/// The method for `xdpgeneric-nolinear`, or why there is none.
fn nolinear_method(
    wanted: Option<Method>,
    job: &Job,
    hosts: &[Description],
) -> Result<Method, String> {
    let has_knob = hosts.iter().all(|host| host.has_knob);
    let is_veth =
        hosts.iter().all(|host| host.facts.get("driver").is_some_and(|driver| driver == "veth"));
    // An skb keeps its shape only across veth, and AF_XDP passes tc egress only by our bridge.
    let can_prepare =
        is_veth && (job.site.is_none() || hosts.len() > 1 && !job.case.traffic.is_xsk());
    let (no_knob, no_peer) = (
        "the kernel has no xdpgeneric_linearize knob",
        "there is no veth peer that can prepare skbs",
    );
    match wanted {
        Some(Method::Knob) | None if has_knob => Ok(Method::Knob),
        Some(Method::Prelinearized) | None if can_prepare => Ok(Method::Prelinearized),
        Some(Method::Knob) => Err(no_knob.into()),
        Some(Method::Prelinearized) => Err(no_peer.into()),
        None => Err(format!("{no_knob}, and {no_peer}")),
    }
}
