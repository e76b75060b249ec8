//! The frames of a case: their size, flows, version of IP and VLAN, and which traffic can have each.

use anyhow::Result;

use super::run::Choice;
use super::{RunOptions, SMALL_FRAME, ensure_within};
use hookbench_base::error::ensure_usage;
use hookbench_net::traffic::flows::{MAX_FLOWS, MAX_TCP_FLOWS};
use hookbench_net::traffic::{cold, tcp, xsk};
use hookbench_record::model::{Cache, Framing, Ip, Link, Receiver, RunCase, Traffic, Transport};
use hookbench_record::packets::STAMP_BYTES;

/// TCP_MAXSEG goes no lower than 88, of which the time stamps take 12.
const SMALLEST_TCP_PAYLOAD: usize = 76;
const LARGEST_TAP_FRAME: usize = 65535;

impl RunOptions {
    pub(super) fn size(&self, choice: &Choice) -> Result<Option<usize>> {
        let traffic = &choice.traffic;
        if !traffic.is_generated() {
            ensure_usage!(
                choice.size.is_none(),
                "--size doesn't apply to {traffic} traffic"
            );
            return Ok(None);
        }
        let framing = Framing::new(choice.ip, choice.vlan);
        let headers = framing.payload_at(traffic.transport());
        let smallest = match traffic {
            Traffic::TcpStream => headers + SMALLEST_TCP_PAYLOAD,
            Traffic::TcpRr => headers + 1,
            _ => headers + STAMP_BYTES,
        };
        let on_tap = self.link == Link::Tap;
        let is_cold_udp =
            choice.cache == Some(Cache::Cold) && traffic.transport() == Transport::Udp;
        let full_frame = framing.full_frame(choice.mtu);
        let (largest, why) =
            if self.receiver == Receiver::Xsk && full_frame > xsk::MAX_RECEIVED_FRAME {
                (xsk::MAX_RECEIVED_FRAME, " for --receiver xsk".into())
            } else if is_cold_udp && choice.mtu > cold::MAX_DATAGRAM {
                (cold::MAX_DATAGRAM, " for a cold datagram".into())
            } else if on_tap {
                (LARGEST_TAP_FRAME, " on a tap".into())
            } else {
                (full_frame, format!(" for {traffic} at MTU {}", choice.mtu))
            };
        let default = if traffic.is_request_response() || on_tap {
            smallest.max(SMALL_FRAME)
        } else {
            largest
        };
        let size = choice.size.unwrap_or(default);
        ensure_within("--size", size, smallest..=largest, &why)?;
        let longest_limited = framing.transport_at() + tcp::MAX_LIMITED_SEGMENT;
        ensure_usage!(
            *traffic != Traffic::TcpStream || size <= longest_limited || size == full_frame,
            "TCP can't be held to a --size between {longest_limited} and the MTU's {full_frame}: lower --mtu"
        );
        Ok(Some(size))
    }

    pub(super) fn validate_shape(&self, case: &RunCase) -> Result<()> {
        let traffic = &case.traffic;
        let is_plain = case.framing() == Framing::PLAIN;
        if case.flows.is_none() && case.ip.is_none() && case.vlan.is_none() {
            return Ok(());
        }
        ensure_usage!(
            traffic.is_generated(),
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
            case.ip != Some(Ip::V6) || case.mtu >= Ip::LEAST_MTU_FOR_V6,
            "IPv6 needs an MTU of {}",
            Ip::LEAST_MTU_FOR_V6
        );
        let Some(flows) = case.flows else {
            return Ok(());
        };
        if traffic.transport() == Transport::Tcp {
            ensure_usage!(
                case.link.is_private(),
                "--flows with TCP is for a private link, whose routes are ours"
            );
            return ensure_within(
                "--flows",
                flows as usize,
                1..=MAX_TCP_FLOWS as usize,
                " for TCP",
            );
        }
        ensure_usage!(
            matches!(traffic, Traffic::UdpStream | Traffic::Xsk),
            "--flows is for streams and tcp-rr: the replies of {traffic} come back to one socket"
        );
        ensure_within("--flows", flows as usize, 1..=MAX_FLOWS as usize, "")
    }
}
