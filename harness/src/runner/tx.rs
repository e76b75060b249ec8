//! The rounds of `tx`. A queue takes one AF_XDP pool at a time, so each pass opens its own.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::Session;
use super::sink::{Counter, Sink};
use super::site::{self, Site};
use crate::arm;
use crate::machine::Cpus;
use crate::packets::{Addresses, Transport, UDP_CHECKSUM_AT, UDP_HEADER_AT};
use crate::peer::Peer;
use crate::plan::{Checksum, Mode, Schedule, Switch, TxCase, TxOptions};
use crate::probe::profile::Profiler;
use crate::record::{self, Case, Delivery, Facts, Round, Side};
use crate::testbed::{Device, Held, Offloads, Testbed};
use crate::traffic::datagram::{self, Pace, Source};
use crate::traffic::sources::{Batches, PAYLOAD_AT};
use crate::traffic::{Flow, Place, xsk};
use crate::{signals, sys};

/// Opening and closing a socket waits for RCU, so a window is this many of `run`'s.
const WINDOWS: u32 = 2;
const ROUNDS_WITH_COUNT: u64 = 10;
const SCATTER_GATHER: &str = "tx-scatter-gather";

pub fn measure(
    session: &mut Session,
    options: &TxOptions,
    cases: &[TxCase],
    mut remote: Option<(Site, &mut Peer)>,
) -> Result<()> {
    session.expect_cases(cases.len());
    for case in cases.iter().skip(1).filter(|_| !options.modes.is_empty()) {
        Trial::prepare(options, case, remote.as_mut(), Duration::from_secs(60))?;
    }
    for settings in cases {
        let passes = options.modes().len() * WINDOWS as usize;
        let mut schedule = Schedule::new(
            &options.measuring,
            session.record.clock.unit,
            cases.len(),
            passes,
            settings.batch,
        );
        let lifetime = schedule.lifetime(passes)
            + time_for(options.count.unwrap_or(0), settings) * passes as u32;
        let pause = schedule.window * WINDOWS
            + schedule.profile * passes as u32
            + options.count.map_or(Duration::ZERO, |count| time_for(count, settings));
        remote.as_mut().map_or(Ok(()), |(_, peer)| peer.expect_pause(pause))?;
        let (mut trial, case, warnings) =
            Trial::prepare(options, settings, remote.as_mut(), lifetime)?;
        session.record.add_warnings(warnings);
        let rounds = options.count.map(|count| {
            (count / (settings.batch * settings.threads) as u64).clamp(1, ROUNDS_WITH_COUNT)
        });
        schedule = rounds.map_or(schedule, |rounds| schedule.with_rounds(rounds as usize));
        let mut shares = options.count.zip(rounds).map(|(count, rounds)| split(count, rounds));
        let case = session.measure(case, &schedule, |order| {
            let (count, mut rounds) =
                (shares.as_mut().and_then(Iterator::next), vec![Round::default(); order.len()]);
            for &index in order {
                rounds[index] = trial.pass(index, count, &schedule)?;
            }
            Ok(rounds)
        })?;
        if options.measuring.profile {
            let profiler = Profiler::new()?;
            for (index, arm) in case.arms.iter_mut().enumerate() {
                let flow =
                    trial.start(index, None, schedule.profile * 2 + Duration::from_secs(10))?;
                arm.profile = Some(profiler.sample(
                    &flow.tasks(),
                    schedule.profile,
                    &options.measuring.functions,
                )?);
            }
        }
        session.record.add_warnings(trial.sink.finish_sink()?);
        trial.settings.release()?;
        session.checkpoint()?;
    }
    Ok(())
}

/// `total` in `parts` shares that differ by at most one.
fn split(total: u64, parts: u64) -> impl Iterator<Item = u64> {
    (0..parts).map(move |part| total / parts + u64::from(part < total % parts))
}

/// Far more than any working sender needs.
fn time_for(count: u64, case: &TxCase) -> Duration {
    let per_frame = case.rate.map_or(20e-6 + case.size as f64 * 10e-9, |rate| 2.0 / rate + 20e-6);
    Duration::from_secs_f64(10.0 + count as f64 * per_frame)
}

enum Sender {
    Mode(Mode),
    Command(String),
}

struct Trial<'a> {
    sink: Box<dyn Sink + 'a>,
    settings: Held,
    device: Device,
    addresses: Addresses,
    case: TxCase,
    cpus: Cpus,
    senders: Vec<(String, Sender)>,
}

impl<'a> Trial<'a> {
    fn prepare(
        options: &TxOptions,
        case: &TxCase,
        remote: Option<&'a mut (Site, &mut Peer)>,
        lifetime: Duration,
    ) -> Result<(Self, Case, Vec<String>)> {
        let (cpus, mut settings) = (Cpus::choose(&options.measuring.cpus)?, Held::default());
        let mut record = Case {
            params: case.params(if remote.is_some() { "dev" } else { "veth" }),
            ..Case::default()
        };
        let site = remote.as_ref().map(|(site, _)| site.clone());
        let (device, mut sink, addresses, mut warnings): (_, Box<dyn Sink>, _, _) = match remote {
            None => {
                let Testbed { receiver, sender, .. } =
                    Testbed::veth(case.mtu as u32, Offloads::Wire, false)?;
                let (receiver, sender) =
                    receiver.zip(sender).context("a veth pair has two ends")?;
                set_features(&sender, case)?;
                record.facts =
                    site::describe(&Testbed::of(Side::Sender, sender.clone()), cpus, &[])?.facts;
                (
                    sender,
                    Box::new(Counter::new(receiver, cpus, Held::default())?),
                    Addresses::PRIVATE,
                    Vec::new(),
                )
            }
            Some((site, peer)) => {
                let site = Site {
                    mtu: (!options.mtu.is_empty()).then_some(case.mtu as u32),
                    ..site.clone()
                };
                let (device, found) = site.claim(&mut settings)?;
                set_features(&device, case)?;
                let here =
                    site::describe(&Testbed::of(Side::Sender, device.clone()), cpus, &found)?;
                record.facts = here.facts.clone();
                let (sink, there, [sender, receiver]) =
                    peer.open_sink(&site, &options.device, &here, &mut record.facts)?;
                (
                    device,
                    Box::new(sink),
                    Addresses { sender, receiver },
                    [here.warnings, there.warnings].concat(),
                )
            }
        };
        warnings.dedup();
        let addresses = sink.listen(addresses, case.rate.map(|_| lifetime))?;
        let mut trial = Self {
            sink,
            settings,
            device,
            addresses,
            case: case.clone(),
            cpus,
            senders: Vec::new(),
        };
        let modes = options.modes();
        for (&mode, label) in modes.iter().zip(arm::labels(&modes)) {
            let harm = (mode == Mode::XskZerocopy).then_some("takes receive queue 0 from the host");
            let permitted =
                site.as_ref().map_or(Ok(()), |site| site.permit(&trial.device, "zero-copy", harm));
            match permitted.and_then(|()| trial.inspect(mode)) {
                Ok(observed) => {
                    record.arms.push(record::Arm {
                        label: label.clone(),
                        observed,
                        ..record::Arm::default()
                    });
                    trial.senders.push((label, Sender::Mode(mode)));
                }
                Err(error) if !options.modes.is_empty() || signals::check().is_err() => {
                    return Err(error.context(format!("{label} can't run")));
                }
                Err(error) => drop(record.skipped.insert(label, format!("{error:#}"))),
            }
        }
        if let Some(command) = &options.traffic_cmd {
            record.arms.push(record::Arm { label: "command".into(), ..record::Arm::default() });
            trial.senders.push(("command".into(), Sender::Command(command.clone())));
        }
        ensure!(
            !record.arms.is_empty(),
            "no mode can run: {}",
            record.skipped.values().next().map_or("", String::as_str)
        );
        Ok((trial, record, warnings))
    }

    fn sources(&self, mode: Mode, threads: usize, stamped: bool) -> Result<Vec<Box<dyn Source>>> {
        let Self { device, case, .. } = self;
        let frame = self.addresses.frame(Transport::Udp, case.size);
        let batches = |new: &dyn Fn() -> Result<Batches>| {
            (0..threads).map(|_| Ok(Box::new(new()?) as _)).collect()
        };
        match mode {
            Mode::Udp => batches(&|| {
                let (mut own, to) = (
                    crate::packets::Address { port: 0, ..self.addresses.sender },
                    self.addresses.receiver,
                );
                let socket = Place { device, cpu: self.cpus.sender }.udp_socket(&mut own)?;
                socket.connect((to.ip, to.port))?;
                Ok(Batches::udp(socket, &frame))
            }),
            Mode::Packet => batches(&|| Batches::packet(device, &frame, stamped)),
            _ => xsk::senders(
                device,
                &frame,
                &xsk::Options { stamped, ..case.xsk_options(mode) },
                threads,
            ),
        }
    }

    /// Sends one frame, and says what the receiver got.
    fn inspect(&mut self, mode: Mode) -> Result<Facts> {
        let mut source = self.sources(mode, 1, false)?.remove(0);
        self.sink.start_capture()?;
        source.send(1, None).and_then(|_| source.finish())?;
        let Some((frame, was_open)) = self.sink.end_capture()? else {
            bail!("its frames of {} bytes don't arrive", self.case.size);
        };
        let mut expected = self.addresses;
        expected.sender.port = u16::from_be_bytes([frame[UDP_HEADER_AT], frame[UDP_HEADER_AT + 1]]);
        let expected = expected.frame(Transport::Udp, self.case.size);
        // A NIC pads a short frame.
        let is_intact = frame.get(PAYLOAD_AT..expected.len()) == Some(&expected[PAYLOAD_AT..]);
        let features = self.device.ethtool().features()?;
        let offers_checksums = features
            .iter()
            .any(|(name, feature)| name.starts_with("tx-checksum-ip") && feature.active);
        let checksum = match (
            frame[UDP_CHECKSUM_AT..PAYLOAD_AT] == expected[UDP_CHECKSUM_AT..PAYLOAD_AT],
            was_open,
        ) {
            (false, _) => "WRONG",
            (true, false) => "right",
            (true, true) if offers_checksums => "left to the device, rightly",
            (true, true) => "WRONG: left to a device that has no checksum offload",
        };
        let is_nonlinear = self.sink.take_arrivals()?.0.nonlinear > Some(0);
        let layout = match is_nonlinear {
            false => "linear",
            true if features.get(SCATTER_GATHER).is_some_and(|feature| feature.active) => {
                "in fragments"
            }
            true => "WRONG: in fragments, from a device that has no scatter-gather",
        };
        let payload = if is_intact { "intact" } else { "WRONG" };
        let facts = [("payload", payload), ("checksum", checksum), ("layout", layout)];
        // Only across veth does the receiver's skb show how the sender's was laid out.
        let shown = if self.device.ethtool().driver()? == "veth" { 3 } else { 2 };
        Ok(facts.into_iter().take(shown).map(|(name, fact)| (name.into(), fact.into())).collect())
    }

    fn start(&self, index: usize, count: Option<u64>, lifetime: Duration) -> Result<Flow> {
        let TxCase { batch, rate, threads, .. } = self.case;
        let mut flow = Flow::new(lifetime);
        let mode = match &self.senders[index].1 {
            Sender::Command(command) => {
                return flow
                    .run_command(command, &self.device, Some(self.cpus.sender))
                    .map(|()| flow);
            }
            Sender::Mode(mode) => *mode,
        };
        // Threads take the sender's CPU and then each of the others.
        let mut cpus = sys::allowed_cpus()?;
        cpus.sort_by_key(|&cpu| (cpu != self.cpus.sender, cpu != self.cpus.receiver));
        let mut counts = count.map(|count| split(count, threads as u64));
        for (source, &cpu) in
            self.sources(mode, threads, rate.is_some())?.into_iter().zip(cpus.iter().cycle())
        {
            let pace = Pace {
                batch,
                rate,
                count: counts.as_mut().and_then(Iterator::next),
                stamped: rate.is_some(),
            };
            datagram::drive(&mut flow, vec![source], None, pace, cpu)?;
        }
        Ok(flow)
    }

    /// From an idle link to an idle link, so that the three counts cover the same frames.
    fn pass(&mut self, index: usize, count: Option<u64>, schedule: &Schedule) -> Result<Round> {
        let window = schedule.window * WINDOWS;
        let lifetime = window + time_for(count.unwrap_or(0), &self.case);
        self.sink.take_arrivals()?;
        let mut flow = self.start(index, count, lifetime)?;
        if matches!(self.senders[index].1, Sender::Command(_)) {
            return self.pass_of_command(flow, window, schedule.settle);
        }
        match count {
            Some(_) => drop(signals::wait_for(lifetime, || Ok((!flow.check()?).then_some(())))?),
            None => signals::sleep(window)?,
        }
        let totals = flow.finish()?;
        let (mut delivery, mut oneway) = self.sink.take_arrivals()?;
        // Frames may still be on a real wire, or in the receiver's backlog.
        while delivery.packets < totals.submitted {
            signals::sleep(Duration::from_millis(5))?;
            let (late, more) = self.sink.take_arrivals()?;
            if late.packets == 0 {
                break;
            }
            (delivery.packets, delivery.bytes) =
                (delivery.packets + late.packets, delivery.bytes + late.bytes);
            delivery.nonlinear =
                delivery.nonlinear.zip(late.nonlinear).map(|(early, late)| early + late);
            more.iter().for_each(|more| oneway.get_or_insert_default().add(more));
        }
        let (label, submitted) = (&self.senders[index].0, totals.submitted);
        ensure!(
            count.is_none_or(|count| count == submitted),
            "{label} stalled after {submitted} frames"
        );
        ensure!(delivery.packets > 0, "zero samples: none of {label}'s {submitted} frames arrived");
        let elapsed = totals.ended_at - totals.started_at.unwrap_or(totals.ended_at);
        let delivery = Delivery {
            elapsed,
            submitted: Some(submitted),
            completed: totals.completed,
            ..delivery
        };
        Ok(Round { delivery: Some(delivery), oneway, ..Round::default() })
    }

    /// The command's start-up and its end are left out of its window.
    fn pass_of_command(
        &mut self,
        mut flow: Flow,
        window: Duration,
        settle: Duration,
    ) -> Result<Round> {
        let sending = signals::wait_for(Duration::from_secs(10), || {
            flow.check()?;
            Ok((self.sink.take_arrivals()?.0.packets > 0).then_some(()))
        })?;
        sending.context("zero samples: no frame of the traffic command arrived")?;
        signals::sleep(settle)?;
        self.sink.take_arrivals()?;
        let start = sys::now_ns();
        signals::sleep(window)?;
        let delivery = Delivery { nonlinear: None, ..self.sink.take_arrivals()?.0 };
        let elapsed = sys::now_ns() - start;
        flow.check()?;
        ensure!(delivery.packets > 0, "zero samples: the traffic command stopped sending");
        Ok(Round { delivery: Some(Delivery { elapsed, ..delivery }), ..Round::default() })
    }
}

fn set_features(device: &Device, case: &TxCase) -> Result<()> {
    let features = device.ethtool().features()?;
    device.set_features(|name| match name {
        SCATTER_GATHER => case.scatter_gather.map(|wanted| wanted == Switch::On),
        _ if name.starts_with("tx-checksum-ip") && features[name].changeable => case
            .checksum
            .filter(|wanted| *wanted != Checksum::None)
            .map(|wanted| wanted == Checksum::Offload),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_add_up_and_are_even() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let (total, parts) = (rng.u64(..100_000), rng.u64(1..65));
            let shares: Vec<u64> = super::split(total, parts).collect();
            assert_eq!(shares.iter().sum::<u64>(), total);
            assert!(shares[0] - shares[shares.len() - 1] <= 1);
        }
    }
}
