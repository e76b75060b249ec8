//! Which settings each kind of traffic can have, and their defaults: the cache state, the generator,
//! the frame size, the flows and the framing.

use anyhow::Result;

use super::{RunOptions, SMALL_FRAME, ensure_within};
use hookbench_base::error::{ensure_usage, usage};
use hookbench_net::traffic::flows::{MAX_FLOWS, MAX_TCP_FLOWS};
use hookbench_net::traffic::{cold, tcp, xsk};
use hookbench_record::Warning;
use hookbench_record::model::{
    Cache, Framing, Generator, Ip, Link, Receiver, RunCase, Traffic, Transport, Unit, WakeUps,
};
use hookbench_record::packets::TIMESTAMP_BYTES;

/// `TCP_MAXSEG` goes no lower than 88, of which the timestamp option takes 12.
const MIN_TCP_PAYLOAD: usize = 76;
const MAX_TAP_FRAME: usize = 65535;

impl RunOptions {
    /// Fills in the defaults that depend on a case's other settings, and refuses an impossible case.
    pub(super) fn complete(&self, case: &mut RunCase) -> Result<()> {
        case.generator = self.generator(case)?;
        self.validate_mtu(case.mtu)?;
        case.size = frame_size(case)?;
        case.wake_ups = self.wake_ups(case);
        let sends_singly = case.rate.is_some() || case.traffic.is_request_response();
        if sends_singly && !case.is_batch_named {
            case.batch = 1;
        }
        validate_flows_and_framing(case)
    }

    /// Empty on an existing device, where the state is not ours to choose.
    pub(super) fn cache_states(&self) -> Result<Vec<Cache>> {
        if !self.link.is_private() {
            ensure_usage!(
                self.caches.is_empty(),
                "--cache is for a private link: a real device leaves the payload where it does"
            );
            return Ok(Vec::new());
        }
        if self.caches.is_empty() {
            return Ok(match self.shared.cpus[..] {
                [sender, receiver] if sender != receiver => vec![Cache::Remote],
                _ => vec![Cache::Hot],
            });
        }
        ensure_usage!(
            self.unit == Unit::Ns || self.caches.iter().all(|&cache| cache == Cache::Hot),
            "the instruction clock knows nothing of caches, so --cache can only be hot"
        );
        ensure_usage!(
            self.has_two_cpus || !self.caches.contains(&Cache::Remote),
            "--cache remote needs two CPUs, and this run has one"
        );
        Ok(self.caches.clone())
    }

    /// Drops the impossible cold cases, with a warning for each. Fails if that leaves nothing to
    /// compare: no cold case, or only cold ones.
    pub(super) fn leave_out_impossible(&self, cases: &mut Vec<RunCase>) -> Result<Vec<Warning>> {
        let mut reasons = Vec::new();
        cases.retain(|case| match self.why_not_cold(&case.traffic) {
            Some(why) if case.is_cold() => {
                reasons.push(format!("{} can't have --cache cold: {why}", case.traffic));
                false
            }
            _ => true,
        });
        reasons.dedup();
        let has_both = cases.iter().any(RunCase::is_cold) && !cases.iter().all(RunCase::is_cold);
        if !has_both && let Some(reason) = reasons.first() {
            return Err(usage(reason));
        }
        let warning = |reason| Warning::LeftOut { reason };
        Ok(reasons.into_iter().map(warning).collect())
    }

    /// Only `sendfile` gets a payload to the hook without a CPU having read or written it.
    fn why_not_cold(&self, traffic: &Traffic) -> Option<&'static str> {
        Some(match traffic.transport() {
            _ if self.link == Link::Tap => "a tap copies each frame as it is written",
            _ if !traffic.is_ours() => "someone else sends it",
            _ if traffic.is_capture() => "each frame is copied as it is replayed",
            _ if traffic.is_xsk() => "AF_XDP copies each frame as it sends it",
            Transport::Udp if traffic.is_request_response() => {
                "each request has its time stamp written into it"
            }
            _ if self.generator == Some(Generator::Netperf) && !traffic.is_tcp_stream() => {
                "netperf has sendfile for TCP streams only; use --generator builtin"
            }
            Transport::Udp if !self.flows.is_empty() => {
                "each frame has its flow's headers written into it"
            }
            Transport::Udp if self.receiver == Receiver::Xsk || !self.batches.is_empty() => {
                "cold datagrams go one at a time, and without the time stamps that --batch and \
             --receiver xsk are for"
            }
            Transport::Udp if self.reads_spliced_datagrams => {
                "this kernel's sendfile reads a datagram's payload for its checksum, as before Linux 6.5"
            }
            _ => return None,
        })
    }

    /// A datagram sender never blocks, so the scheduler decides how many datagrams the receiver finds at
    /// a time. That number changes with the arm, and the wake-ups would count as the hook's cost. So
    /// does the share that its socket drops. If no whole cost is measured, wake-ups would only take time
    /// from the packets.
    fn wake_ups(&self, case: &RunCase) -> WakeUps {
        let shares_a_cpu = case.cache.is_some_and(Cache::uses_one_cpu);
        let measures_whole_cost = !self.shared.effort.wants_only_marked_passes();
        match self.unit {
            _ if !case.traffic.is_datagram_stream() => WakeUps::AsScheduled,
            Unit::Instructions => WakeUps::ForEachDatagram,
            Unit::Ns if shares_a_cpu && !measures_whole_cost => WakeUps::Seldom,
            Unit::Ns if shares_a_cpu => WakeUps::ForEachDatagram,
            Unit::Ns => WakeUps::AsScheduled,
        }
    }

    fn generator(&self, case: &RunCase) -> Result<Option<Generator>> {
        const DATAGRAM_OPTIONS: &str = "--rate, --batch and --receiver xsk";
        let traffic = &case.traffic;
        let on_tap = case.link == Link::Tap;
        ensure_usage!(
            !on_tap || traffic.is_capture() || traffic.is_udp_stream(),
            "a tap takes udp-stream or pcap:FILE, not {traffic}"
        );
        let has_datagram_options =
            case.rate.is_some() || case.is_batch_named || case.receiver == Receiver::Xsk;
        ensure_usage!(
            !has_datagram_options || (traffic.is_ours() && traffic.transport() == Transport::Udp),
            "{DATAGRAM_OPTIONS} are for UDP and AF_XDP traffic, not {traffic}"
        );
        ensure_usage!(
            !traffic.is_capture() || case.receiver == Receiver::Socket,
            "a capture has no receiver"
        );
        if traffic.netperf_test().is_none() {
            return Ok(traffic.is_generated().then_some(Generator::Builtin));
        }
        // TCP_SENDFILE takes its segment size from a route, and lo has none of ours.
        let lacks_route = case.link == Link::Lo && case.is_cold() && case.size.is_some();
        let lacks_sendfile = case.is_cold() && !traffic.is_tcp_stream();
        let needs_builtin =
            has_datagram_options || on_tap || lacks_sendfile || lacks_route || case.flows.is_some();
        if self.generator == Some(Generator::Netperf) {
            ensure_usage!(
                !lacks_route,
                "on lo, --cache cold with a --size needs --generator builtin"
            );
            ensure_usage!(
                !needs_builtin,
                "{DATAGRAM_OPTIONS}, --flows and a tap need --generator builtin"
            );
        }
        Ok(Some(match self.generator {
            Some(named) => named,
            None if self.has_netperf && !needs_builtin && !self.has_quota(traffic) => {
                Generator::Netperf
            }
            None => Generator::Builtin,
        }))
    }
}

fn frame_size(case: &RunCase) -> Result<Option<usize>> {
    let traffic = &case.traffic;
    if !traffic.is_generated() {
        ensure_usage!(
            case.size.is_none(),
            "--size doesn't apply to {traffic} traffic"
        );
        return Ok(None);
    }
    let (framing, transport) = (case.framing(), traffic.transport());
    let min_payload = match transport {
        Transport::Tcp if traffic.is_request_response() => 1,
        Transport::Tcp => MIN_TCP_PAYLOAD,
        Transport::Udp => TIMESTAMP_BYTES,
    };
    let min = framing.payload_at(transport) + min_payload;
    let (on_tap, full_frame) = (case.link == Link::Tap, case.full_frame());
    let (max, why) = if case.receiver == Receiver::Xsk && full_frame > xsk::MAX_RECEIVED_FRAME {
        (xsk::MAX_RECEIVED_FRAME, " for --receiver xsk".into())
    } else if case.is_cold() && transport == Transport::Udp && case.mtu > cold::MAX_DATAGRAM {
        (cold::MAX_DATAGRAM, " for a cold datagram".into())
    } else if on_tap {
        (MAX_TAP_FRAME, " on a tap".into())
    } else {
        (full_frame, format!(" for {traffic} at MTU {}", case.mtu))
    };
    let size = match case.size {
        Some(size) => size,
        None if traffic.is_request_response() || on_tap => min.max(SMALL_FRAME),
        None => max,
    };
    ensure_within("--size", size, min..=max, &why)?;
    let max_limited = framing.transport_at() + tcp::MAX_LIMITED_SEGMENT;
    ensure_usage!(
        !traffic.is_tcp_stream() || size <= max_limited || size == full_frame,
        "TCP can't be held to a --size between {max_limited} and the MTU's {full_frame}: lower --mtu"
    );
    Ok(Some(size))
}

fn validate_flows_and_framing(case: &RunCase) -> Result<()> {
    let traffic = &case.traffic;
    let is_plain = case.framing() == Framing::PLAIN;
    ensure_usage!(
        traffic.is_generated()
            || (case.flows.is_none() && case.ip.is_none() && case.vlan.is_none()),
        "--flows, --ip and --vlan shape the traffic that hookbench makes, not {traffic}"
    );
    ensure_usage!(
        is_plain || case.link.is_private(),
        "--ip 6 and --vlan are for a private link. For a tagged existing one, give its VLAN device to --dev"
    );
    ensure_usage!(
        !case.common().sends_gso || (is_plain && case.flows.is_none()),
        "a tap's GSO frames are one untagged IPv4 flow"
    );
    ensure_usage!(
        case.ip != Some(Ip::V6) || case.mtu >= Ip::IPV6_MIN_MTU,
        "IPv6 needs an MTU of {}",
        Ip::IPV6_MIN_MTU
    );
    let Some(flows) = case.flows else {
        return Ok(());
    };
    let (max, why) = if traffic.transport() == Transport::Tcp {
        ensure_usage!(
            case.link.is_private(),
            "--flows with TCP is for a private link, whose routes are ours"
        );
        (MAX_TCP_FLOWS, " for TCP")
    } else {
        ensure_usage!(
            !traffic.is_request_response(),
            "--flows is for streams and tcp-rr: the replies of {traffic} come back to one socket"
        );
        (MAX_FLOWS, "")
    };
    ensure_within("--flows", flows as usize, 1..=max as usize, why)
}
