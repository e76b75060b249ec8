//! What one program did with a test case, apart from its writes to maps.

use itertools::Itertools;

/// A verdict, in terms that both hooks share.
#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Pass,
    Drop,
    /// With the ifindex that it redirected to, if no such device exists here.
    #[strum(serialize = "tx or redirect")]
    Transmit(Option<u32>),
}

/// Where a frame came out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExitPoint {
    /// The filter after the program, on the way to the stack.
    Stack,
    Sender,
    SecondLink,
}

/// The fields of an skb that decide how the kernel goes on with it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SkbMeta {
    /// For a transmitted frame, set only if it isn't the frame's EtherType.
    pub protocol: Option<u16>,
    pub pkt_type: u8,
    pub has_ethernet_header: bool,
}

impl SkbMeta {
    /// The name and the value of each, for the report.
    pub fn fields(self) -> [(&'static str, String); 3] {
        let protocol = match self.protocol {
            Some(protocol) => format!("{protocol:#06x}"),
            None => "the frame's EtherType".into(),
        };
        let network_header = if self.has_ethernet_header {
            "after the Ethernet header"
        } else {
            "elsewhere"
        };
        let pkt_type = match self.pkt_type {
            libc::PACKET_HOST => "PACKET_HOST".into(),
            libc::PACKET_BROADCAST => "PACKET_BROADCAST".into(),
            libc::PACKET_MULTICAST => "PACKET_MULTICAST".into(),
            libc::PACKET_OTHERHOST => "PACKET_OTHERHOST, which the stack drops".into(),
            other => other.to_string(),
        };
        [
            ("skb->protocol", protocol),
            ("where the skb's network header is", network_header.into()),
            ("skb->pkt_type", pkt_type),
        ]
    }
}

#[derive(Debug, PartialEq)]
pub struct SentFrame {
    pub exit: ExitPoint,
    /// With any tag from `skb->vlan_tci` put back in.
    pub frame: Vec<u8>,
    pub meta: SkbMeta,
}

#[derive(Debug, Default, PartialEq)]
pub struct Effects {
    /// One for each run of the program.
    pub verdicts: Vec<Action>,
    pub outputs: Vec<SentFrame>,
    /// From its ring buffers and perf buffers, each with the map's name.
    pub events: Vec<(String, Vec<u8>)>,
}

impl Effects {
    pub fn fate(&self) -> &'static str {
        match (self.exits().first(), self.verdicts.first()) {
            (Some(ExitPoint::Stack), _) => "passed up",
            (Some(ExitPoint::Sender), _) => "returned",
            (Some(ExitPoint::SecondLink), _) => "redirected",
            (None, Some(Action::Drop)) => "dropped",
            (None, Some(Action::Pass)) => "passed, but not to the next filter",
            (None, Some(Action::Transmit(_))) => "arrived nowhere",
            (None, None) => "dropped before the program",
        }
    }

    /// Without repeats, as a merged skb gets one verdict for all its segments.
    pub fn distinct_verdicts(&self) -> Vec<Action> {
        self.verdicts.iter().copied().dedup().collect()
    }

    pub fn exits(&self) -> Vec<ExitPoint> {
        self.outputs.iter().map(|output| output.exit).collect()
    }

    pub fn describe_verdicts(&self) -> String {
        if self.verdicts.is_empty() {
            return self.fate().into();
        }
        let describe = |action: &Action| match action {
            Action::Transmit(Some(ifindex)) => format!("redirect to ifindex {ifindex}"),
            _ => <&str>::from(action).into(),
        };
        self.verdicts.iter().dedup().map(describe).join(", then ")
    }

    pub fn describe_fate(&self) -> String {
        match self.outputs.len() {
            0 | 1 => self.fate().into(),
            frames => format!("{} as {frames} frames", self.fate()),
        }
    }
}
