//! Runs both forms of a program on the same packets, and compares them: with BPF_PROG_TEST_RUN,
//! and over a live link.
//!
//! A second copy of the original is the control: what differs between those two comes from
//! time or chance, and is not held against the other form.

mod findings;
mod live;
mod stock;
mod subject;

pub use findings::Findings;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use etherparse::{EtherType, Ipv4Header, Ipv6Header};

use crate::model::{Family, Form, Offloads, Pull};
use crate::packets::{self, ETHER_TYPE_AT, ETHERNET_BYTES};
use crate::pcap::Capture;
use crate::program::{Instance, Presets, Selection, maps};
use crate::testbed::{Netns, REDIRECT_IFINDEX, Testbed};
use crate::{signals, sys};
use findings::FirstDifference;
use live::{LiveLink, compare_fates};
use subject::{Difference, Subject, compare_maps, compare_outcomes};

/// A test run keeps a frame, its headroom and the shared info within one page.
const LARGEST_MTU: usize = 3500;
/// Each takes three sends and six reads of /proc.
const MOST_LIVE_PACKETS: u64 = 10_000;

const AS_EXPORTED: Form = Form::Tc(Pull::Needed);

pub struct Check {
    pub program: Selection,
    pub tc_version: Option<Selection>,
    pub presets: Presets,
    pub pcap: Option<PathBuf>,
}

impl Check {
    pub fn run(mut self) -> Result<Findings> {
        // Routes, sockets and devmap entries are looked up in the caller's namespace.
        let mut testbed = Testbed::veth(1500, Offloads::Wire, false)?;
        testbed.add_redirect_link(u16::MAX.into(), Offloads::Tso)?;
        self.presets.redirect_ifindex = Some(REDIRECT_IFINDEX);
        testbed
            .receiver
            .context("the testbed has no receiver")?
            .netns
            .enter(|| {
                // On one CPU, per-CPU maps fill alike.
                sys::pin_this_thread(sys::allowed_cpus()?[0])?;
                self.compare()
            })
    }

    fn forms(&self) -> [Form; 2] {
        if self.program.written_for == Family::Xdp {
            [Form::Xdp, AS_EXPORTED]
        } else {
            [AS_EXPORTED, Form::Xdp]
        }
    }

    /// The original, the other form and the control, each with fresh maps.
    fn subjects(&self) -> Result<[Subject; 3]> {
        let netns = Netns::current()?;
        let new = |selection, form| Instance::new(selection, form, &self.presets, &netns);
        let [own, other] = self.forms();
        let label = self.program.label();
        let cant = || format!("{label} can't run at {}", other.family());
        // A refusal by name says more than the verifier would, so both are rewritten first.
        let original = new(&self.program, own)?;
        let translated =
            new(self.tc_version.as_ref().unwrap_or(&self.program), other).with_context(cant)?;
        Ok([
            Subject::new(original, own.family())?,
            Subject::new(translated, other.family()).with_context(cant)?,
            Subject::new(new(&self.program, own)?, own.family())?,
        ])
    }

    /// Gives each packet's name and bytes to `visit` until it returns false. Describes the source.
    fn each_packet(&self, mut visit: impl FnMut(&str, &[u8]) -> Result<bool>) -> Result<String> {
        let Some(path) = &self.pcap else {
            for (name, frame) in stock::packets() {
                if !visit(&name, &frame)? {
                    break;
                }
            }
            return Ok("stock packets".into());
        };
        let mut capture = Capture::open(path, LARGEST_MTU)?;
        while let Some(frame) = capture
            .next_frame()
            .with_context(|| path.display().to_string())?
        {
            signals::check()?;
            if !visit(
                &format!("packet {} of the capture", capture.tally.read),
                &frame,
            )? {
                break;
            }
        }
        capture.tally.require_frames(path)?;
        Ok(format!(
            "{}: {}",
            crate::files::name_of(path),
            capture.tally
        ))
    }

    fn compare(&self) -> Result<Findings> {
        let subjects = self.subjects()?;
        let forms = self.forms();
        let counting =
            Instance::counting_blocks(&self.program, forms[0], &self.presets, &*Netns::current()?);
        let counting = counting.and_then(|(instance, counters)| {
            Ok((Subject::new(instance, forms[0].family())?, counters))
        });
        let mut findings = Findings::new(self, forms.map(Form::family), &subjects[1].instance);
        let links = self.live_links()?;
        findings.source = self.each_packet(|name, frame| {
            let Some(outcomes) = run_all(&subjects, frame)? else {
                findings.not_run += 1;
                return Ok(true);
            };
            if let Ok((subject, _)) = &counting {
                subject.run(frame)?;
            }
            findings.compared += 1;
            *findings.verdicts.entry(outcomes[0].verdict).or_default() += 1;
            findings.unsteady += u64::from(outcomes[0] != outcomes[2]);
            if let Some(difference) = compare_outcomes(&outcomes) {
                findings.differing += 1;
                findings
                    .first
                    .get_or_insert_with(|| FirstDifference::new(name, frame, difference));
            }
            if findings.compared <= MOST_LIVE_PACKETS {
                self.compare_live(&links, name, frame, &outcomes, &mut findings)?;
            }
            Ok(true)
        })?;
        ensure!(
            findings.compared > 0,
            "the kernel would test-run none of the packets"
        );

        let maps = read_all(&subjects)?;
        findings.maps_compared = maps[0]
            .keys()
            .filter(|name| maps[1].contains_key(*name))
            .cloned()
            .collect();
        findings.maps_not_compared = maps::unreadable(&subjects[0].instance.linked.maps);
        for (own, theirs) in [(&maps[0], &maps[1]), (&maps[1], &maps[0])] {
            for name in own.keys().filter(|name| !theirs.contains_key(*name)) {
                findings
                    .maps_not_compared
                    .insert(name.clone(), "in only one of the two".into());
            }
        }
        findings.unsteady_maps = maps[0]
            .iter()
            .filter(|(name, entries)| maps[2][*name] != **entries)
            .map(|(name, _)| name.clone())
            .collect();
        if let Some(difference) = compare_maps(&maps) {
            findings.maps_differ = true;
            if findings.first.is_none() {
                let packets = findings.compared + findings.not_run;
                findings.first = Some(self.first_to_change_maps(packets, difference)?);
            }
        }
        findings.blocks = counting
            .and_then(|(_, counters)| counters.take_coverage())
            .map(|coverage| [coverage.reached, coverage.blocks])
            .map_err(|error| format!("{error:#}"));
        Ok(findings)
    }

    /// For the original, the other form and the control.
    fn live_links(&self) -> Result<[LiveLink; 3]> {
        let [own, other] = self.forms();
        let other_version = self.tc_version.as_ref().unwrap_or(&self.program);
        Ok([
            LiveLink::new(self, &self.program, own)?,
            LiveLink::new(self, other_version, other)?,
            LiveLink::new(self, &self.program, own)?,
        ])
    }

    fn compare_live(
        &self,
        links: &[LiveLink; 3],
        name: &str,
        frame: &[u8],
        tested: &[subject::Outcome; 3],
        findings: &mut Findings,
    ) -> Result<()> {
        let send = |index: usize| links[index].send(frame, tested[index].is_sent_on());
        let fates = [send(0)?, send(1)?, send(2)?];
        *findings.fates.entry(fates[0].name()).or_default() += 1;
        let Some(difference) = compare_fates(&fates) else {
            return Ok(());
        };
        // Most traffic has no tag, so the stock packets that have one only earn a warning.
        let ether_type = EtherType(packets::be16(frame, ETHER_TYPE_AT));
        let is_tagged =
            [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING].contains(&ether_type);
        if is_tagged && self.pcap.is_none() {
            findings.differs_when_tagged = true;
        } else {
            findings.differing_live += 1;
            findings
                .first
                .get_or_insert_with(|| FirstDifference::new(name, frame, difference));
        }
        Ok(())
    }

    /// Reading large maps after every packet would be slow, so this bisects with fresh copies.
    fn first_to_change_maps(
        &self,
        packets: u64,
        at_the_end: Difference,
    ) -> Result<FirstDifference> {
        let mut found = FirstDifference::new(
            "none in particular; the maps differ at the end",
            &[],
            at_the_end,
        );
        let mut agree_after = 0;
        let mut differ_after = packets + 1;
        while differ_after - agree_after > 1 {
            let middle = agree_after.midpoint(differ_after);
            let subjects = self.subjects()?;
            let mut sent = 0;
            let mut last = (String::new(), Vec::new());
            self.each_packet(|name, frame| {
                run_all(&subjects, frame)?;
                sent += 1;
                last = (name.into(), frame.into());
                Ok(sent < middle)
            })?;
            match compare_maps(&read_all(&subjects)?) {
                Some(difference) => {
                    differ_after = middle;
                    found = FirstDifference::new(&last.0, &last.1, difference);
                }
                None => agree_after = middle,
            }
        }
        Ok(found)
    }
}

/// The other form runs between the original and the control, so that their times bracket its own.
/// `None` for a frame that the kernel won't make an skb of, which then reaches no form.
fn run_all(
    [original, other, control]: &[Subject; 3],
    frame: &[u8],
) -> Result<Option<[subject::Outcome; 3]>> {
    // It refuses an IP frame that is shorter than the IP header.
    let shortest = match EtherType(packets::be16(frame, ETHER_TYPE_AT)) {
        EtherType::IPV4 => ETHERNET_BYTES + Ipv4Header::MIN_LEN,
        EtherType::IPV6 => ETHERNET_BYTES + Ipv6Header::LEN,
        _ => ETHERNET_BYTES,
    };
    if frame.len() < shortest {
        return Ok(None);
    }
    Ok(Some([
        original.run(frame)?,
        other.run(frame)?,
        control.run(frame)?,
    ]))
}

fn read_all([original, other, control]: &[Subject; 3]) -> Result<[subject::Maps; 3]> {
    Ok([original.maps()?, other.maps()?, control.maps()?])
}
