//! What the passes outside the rounds counted: what became of the packets, and what the program did.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The counts are of frames on the wire, or of skbs where the link carries those whole.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// What reached the receiver's device.
    pub offered: u64,
    /// The program's verdicts. With no program, everything is passed.
    pub passed: u64,
    pub dropped: u64,
    pub sent_on: u64,
    /// What the receiver's transport layer got, whatever the verdict.
    pub delivered: u64,
    /// What a router's stack forwarded, as far as it arrived at the far end.
    #[serde(default)]
    pub forwarded: u64,
    /// What came back to the sender's end, without the stack's own packets.
    pub returned: u64,
    /// What reached the second link or an AF_XDP socket, without the forwarded packets.
    pub redirected: u64,
    /// The part of those that the AF_XDP socket got.
    #[serde(default)]
    pub to_socket: u64,
    /// The frames whose length the program changed.
    pub resized: u64,
    /// Of those sent on, how many were too long for the MTU, and the longest in bytes.
    pub oversize: u64,
    pub longest_sent: u64,
    /// Of those sent on, the GRO skbs of TCP whose checksum the program changed.
    pub checksum_edits: u64,
    /// The skbs that the kernel dropped in the receiver's namespace, by `skb_drop_reason`.
    pub drop_reasons: BTreeMap<String, u64>,
    pub headers: Option<HeaderCounts>,
}

/// A sample of the receiver's headers: those of the first skbs whose headers were linear.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct HeaderCounts {
    pub skbs: u64,
    pub ipv4: u64,
    pub ipv6: u64,
    pub tagged: u64,
    /// The ID in the last tag seen.
    pub vlan: u16,
    /// Distinct source addresses and ports. They are counted by their hashes, so a few collide.
    pub flows: u64,
}

impl HeaderCounts {
    /// Repeated runs have the same flows, so these counts can't be added. The most irregular are
    /// kept, as the likeliest to contradict a setting: those with the largest minority of skbs, or else
    /// the fewest flows. The remaining fields only break ties.
    fn irregularity(&self) -> impl Ord + use<> {
        let other_protocols = self.skbs.saturating_sub(self.ipv4.max(self.ipv6));
        let untagged = self.skbs.saturating_sub(self.tagged);
        let minority = other_protocols.max(self.tagged.min(untagged));
        let per_mille = (1000.0 * minority as f64 / self.skbs.max(1) as f64) as u64;
        let rest = (self.skbs, self.ipv4, self.ipv6, self.tagged, self.vlan);
        (
            self.skbs > 0,
            per_mille,
            std::cmp::Reverse(self.flows),
            rest,
        )
    }
}

/// The helper calls of an instrumented copy of the program, and which kinds its code contains.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    /// Whether it looks up a key, a route, a socket or a connection.
    pub can_look_up: bool,
    pub can_route: bool,
    pub can_redirect: bool,
    #[serde(default)]
    pub uses_an_xskmap: bool,
    /// Whether some path returns the constant `XDP_TX`.
    #[serde(default)]
    pub can_bounce: bool,
    /// Whether it may write to a packet or resize one.
    #[serde(default)]
    pub can_edit: bool,
    /// `None` if it has no table, or fills its own.
    #[serde(default)]
    pub tables: Option<TableState>,
    /// How often the program ran.
    pub runs: u64,
    pub lookups: u64,
    pub found: u64,
    /// The part of those two that were FIB lookups.
    #[serde(default)]
    pub route_lookups: u64,
    #[serde(default)]
    pub routes_found: u64,
    /// The keys that it put in its maps.
    pub inserted: u64,
    /// The maps in which every lookup missed, and nothing was inserted.
    pub maps_without_hits: Vec<String>,
    /// The calls of `bpf_printk`.
    pub printed: u64,
}

/// The state of the maps in which a program may look a packet up: those with keys, and large arrays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    /// All were, before the traffic and after it.
    Empty,
    /// One had an entry before the traffic, or they were copied from a running program.
    Filled,
}

impl Calls {
    /// A program that inserts into its own tables is doing its work, even if every lookup missed.
    pub fn found_nothing(&self) -> bool {
        self.can_look_up && self.found == 0 && self.inserted == 0
    }

    pub fn found_no_route(&self) -> bool {
        self.route_lookups > 0 && self.routes_found == 0
    }
}

impl Outcome {
    /// The sum of two runs.
    pub(crate) fn plus(self, other: Self) -> Self {
        let sum = |count: fn(&Self) -> u64| count(&self).saturating_add(count(&other));
        let mut drop_reasons = self.drop_reasons.clone();
        for (reason, &more) in &other.drop_reasons {
            let count = drop_reasons.entry(reason.clone()).or_default();
            *count = count.saturating_add(more);
        }
        Self {
            offered: sum(|of| of.offered),
            passed: sum(|of| of.passed),
            dropped: sum(|of| of.dropped),
            sent_on: sum(|of| of.sent_on),
            delivered: sum(|of| of.delivered),
            forwarded: sum(|of| of.forwarded),
            returned: sum(|of| of.returned),
            redirected: sum(|of| of.redirected),
            to_socket: sum(|of| of.to_socket),
            resized: sum(|of| of.resized),
            oversize: sum(|of| of.oversize),
            longest_sent: self.longest_sent.max(other.longest_sent),
            checksum_edits: sum(|of| of.checksum_edits),
            headers: self
                .headers
                .into_iter()
                .chain(other.headers)
                .max_by_key(HeaderCounts::irregularity),
            drop_reasons,
        }
    }

    /// The packets that reached a transport layer, and had no socket or a wrong checksum.
    pub fn rejected(&self) -> u64 {
        self.without_socket()
            .saturating_add(self.with_wrong_checksum())
    }

    pub fn without_socket(&self) -> u64 {
        self.dropped_for("NO_SOCKET")
    }

    pub fn with_wrong_checksum(&self) -> u64 {
        self.dropped_for("TCP_CSUM")
            .saturating_add(self.dropped_for("UDP_CSUM"))
    }

    fn dropped_for(&self, reason: &str) -> u64 {
        self.drop_reasons.get(reason).copied().unwrap_or_default()
    }

    /// What the stack dealt with, as a host or as a router.
    pub fn taken_by_stack(&self) -> u64 {
        self.delivered.saturating_add(self.forwarded)
    }

    pub fn undelivered(&self) -> u64 {
        self.passed.saturating_sub(self.taken_by_stack())
    }

    pub fn sent_nowhere(&self) -> u64 {
        self.sent_on
            .saturating_sub(self.returned)
            .saturating_sub(self.redirected)
    }

    /// Passed, bounced or redirected by the program, and arrived nowhere.
    pub fn vanished(&self) -> u64 {
        self.undelivered().saturating_add(self.sent_nowhere())
    }

    /// `part` as a fraction of the frames offered.
    pub fn share(&self, part: u64) -> f64 {
        part as f64 / self.offered.max(1) as f64
    }
}

/// How many of the program's basic blocks the traffic reached.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    pub reached: usize,
    pub blocks: usize,
    /// Whether it has blocks that write to a packet or resize one, and none of them ran.
    #[serde(default)]
    pub skipped_edits: bool,
}

impl Coverage {
    pub fn share(self) -> f64 {
        self.reached as f64 / self.blocks.max(1) as f64
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (reached, blocks) = (self.reached, self.blocks);
        write!(
            out,
            "{reached} of {blocks} basic blocks ({:.0}%)",
            100.0 * self.share()
        )
    }
}
