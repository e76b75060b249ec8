//! Checks each label of a case against what was observed. No other place decides that one is untrue.

use itertools::Itertools;

use super::shares::{NOTABLE, are_merged};
use hookbench_record::model::{
    Cache, Family, Hook, Ip, KeyValues, Link, Method, Offloads, Params, TapPathSeen, Traffic,
};
use hookbench_record::packets::{ETHERNET_BYTES, VLAN_TAG_BYTES};
use hookbench_record::{ArmResult, Case, Counts, HeaderCounts, Histogram};

/// A label is true of a case if it is of this share of each arm's skbs. The last segment of each
/// write is shorter, and a stream may have an eighth of those.
const MOST: f64 = 0.75;
/// A flow sends at most this many skbs in its turn, retransmissions included.
const LONGEST_TURN: u64 = 8;
/// A TCP stream's writes hold several frames of up to this size, which can so be merged.
const LONGEST_MERGED_FRAME: usize = 8 << 10;
/// Arms whose shares of the wanted length are further apart than this had different traffic.
const UNLIKE_SHARES: f64 = 0.15;

/// Follows the name of a setting that didn't take effect.
pub const ASKED: &str = "-asked";

/// A label that the traffic didn't bear out.
#[derive(Debug, Clone, PartialEq)]
pub struct Untrue {
    pub name: &'static str,
    pub asked: String,
    pub seen: Seen,
}

/// What was observed in its place.
#[derive(Debug, Clone, PartialEq)]
pub enum Seen {
    /// Of one arm's skbs: the share that had the length, and the median of all.
    Lengths {
        share: f64,
        median: f64,
    },
    /// Of the frames in one arm's merged skbs.
    MeanFrame(f64),
    Share {
        of: Trait,
        share: f64,
    },
    Vlan(u16),
    Flows {
        flows: u64,
        skbs: u64,
    },
    Mtu(usize),
    Merged {
        longest: u64,
    },
    NothingMerged {
        has_vlan: bool,
    },
    TapPath(TapPathSeen),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trait {
    Ip(Ip),
    Tagged,
    NonLinear,
}

/// All that one arm's marker saw at the receiver.
struct Arrivals {
    counts: Counts,
    lengths: Histogram,
    is_prelinearized: bool,
}

impl Arrivals {
    fn is_merged(&self) -> bool {
        are_merged(self.counts)
    }

    fn median(&self) -> f64 {
        self.lengths.median_length().unwrap_or_default() as f64
    }
}

pub struct Labels {
    /// Those that hold.
    pub params: Params,
    /// The same as text, and each of the others as `NAME-asked`, which keeps the cases apart.
    pub shown_params: KeyValues,
    pub untrue: Vec<Untrue>,
    /// The least and the greatest of the arms' median lengths, where they had different traffic.
    pub unlike_lengths: Option<[f64; 2]>,
}

impl Labels {
    pub fn of(case: &Case) -> Self {
        let check = Check::new(case);
        let mut params = case.params.clone();
        let found = [
            refuted("size", &mut params.size, check.size()),
            refuted("ip", &mut params.ip, check.ip()),
            refuted("vlan", &mut params.vlan, check.vlan()),
            refuted("flows", &mut params.flows, check.flows()),
            refuted("mtu", &mut params.mtu, check.mtu()),
            refuted("cache", &mut params.cache, check.cache()),
            refuted("offloads", &mut params.offloads, check.offloads()),
            refuted("tap-path", &mut params.tap_path, check.tap_path()),
        ];
        let untrue = Vec::from_iter(found.into_iter().flatten());
        let mut shown_params = params.as_text();
        for Untrue { name, asked, .. } in &untrue {
            shown_params.set(format!("{name}{ASKED}"), asked);
        }
        Self {
            params,
            shown_params,
            untrue,
            unlike_lengths: check.unlike_lengths(),
        }
    }
}

/// Takes a setting away if something was seen in its place.
fn refuted(
    name: &'static str,
    setting: &mut Option<impl ToString>,
    seen: Option<Seen>,
) -> Option<Untrue> {
    Some(Untrue {
        name,
        seen: seen?,
        asked: setting.take()?.to_string(),
    })
}

/// Each method gives what speaks against one label. Without an observation, nothing does.
struct Check<'c> {
    case: &'c Case,
    params: &'c Params,
    arms: Vec<Arrivals>,
}

impl<'c> Check<'c> {
    fn new(case: &'c Case) -> Self {
        let mut arms = Vec::new();
        for arm in &case.arms {
            let samples = || {
                arm.rounds
                    .iter()
                    .filter_map(|round| round.receiver.as_ref())
            };
            let mut counts = Counts::default();
            samples().for_each(|sample| counts.add(&sample.counts));
            arms.push(Arrivals {
                counts,
                lengths: Histogram::pooled(samples().map(|sample| &sample.length)),
                is_prelinearized: arm.method == Some(Method::Prelinearized),
            });
        }
        arms.retain(|arm| arm.counts.seen > 0);
        Self {
            case,
            params: &case.params,
            arms,
        }
    }

    /// Behind native XDP, the headers are as the program left them.
    fn header_counts(&self) -> impl Iterator<Item = HeaderCounts> {
        let arms = self
            .case
            .arms
            .iter()
            .filter(|arm| arm.label.arm != Hook::Xdpdrv.into());
        arms.filter_map(|arm| arm.outcome()?.headers)
            .filter(|census| census.skbs > 0)
    }

    /// A VLAN device's frames are seen below it, where they may still have their tag.
    fn share_of_size(&self, arm: &Arrivals, size: usize) -> f64 {
        let is_existing = self.params.link == Some(Link::Dev);
        let tagged = size + if is_existing { VLAN_TAG_BYTES } else { 0 };
        let [plain, tagged] = [size, tagged].map(|length| arm.lengths.share_at(length as u64));
        plain.max(tagged)
    }

    /// Of merged skbs, the size is that of the frames in them.
    fn size(&self) -> Option<Seen> {
        let size = self.params.size?;
        let transport = self.params.traffic.clone()?.transport();
        let headers = self.params.framing().payload_at(transport) as f64;
        self.arms.iter().find_map(|arm| {
            let share = self.share_of_size(arm, size);
            if share >= MOST {
                return None;
            }
            if !arm.is_merged() {
                let median = arm.median();
                return Some(Seen::Lengths { share, median });
            }
            let frame = headers + (arm.lengths.mean() - headers) / arm.counts.packets_per_skb();
            let fits = (MOST..=1.0 + NOTABLE).contains(&(frame / size as f64));
            (!fits).then_some(Seen::MeanFrame(frame))
        })
    }

    fn ip(&self) -> Option<Seen> {
        let ip = self.params.ip?;
        self.header_counts().find_map(|census| {
            let count = if ip == Ip::V4 {
                census.ipv4
            } else {
                census.ipv6
            };
            unless_most(Trait::Ip(ip), count as f64 / census.skbs as f64)
        })
    }

    fn vlan(&self) -> Option<Seen> {
        let id = self.params.vlan?;
        self.header_counts().find_map(|census| {
            let (of, share) = (Trait::Tagged, census.tagged as f64 / census.skbs as f64);
            if id == 0 {
                return (share > 1.0 - MOST).then_some(Seen::Share { of, share });
            }
            unless_most(of, share).or((census.vlan != id).then_some(Seen::Vlan(census.vlan)))
        })
    }

    /// An audit is too short to meet every one of many flows.
    fn flows(&self) -> Option<Seen> {
        let asked = u64::from(self.params.flows?);
        self.header_counts()
            .find_map(|HeaderCounts { flows, skbs, .. }| {
                let fewest = MOST * asked.min(skbs / LONGEST_TURN) as f64;
                (flows > asked || (flows as f64) < fewest).then_some(Seen::Flows { flows, skbs })
            })
    }

    fn mtu(&self) -> Option<Seen> {
        let mtu = self.case.device_mtu?;
        (self.params.mtu? != mtu).then_some(Seen::Mtu(mtu))
    }

    /// A cold payload stays in its file's pages. One that is linear has been copied, and so read.
    fn cache(&self) -> Option<Seen> {
        self.params.cache.filter(|&cache| cache == Cache::Cold)?;
        let mut arms = self.arms.iter().filter(|arm| !arm.is_prelinearized);
        arms.find_map(|arm| unless_most(Trait::NonLinear, arm.counts.share(arm.counts.nonlinear)))
    }

    fn offloads(&self) -> Option<Seen> {
        let offloads = self.params.offloads?;
        if offloads == Offloads::Wire {
            let longest_frame = self.params.mtu? + ETHERNET_BYTES + 2 * VLAN_TAG_BYTES;
            let longest = self.arms.iter().map(|arm| arm.lengths.max).max()?;
            let is_merged =
                longest > longest_frame as u64 || self.arms.iter().any(Arrivals::is_merged);
            return is_merged.then_some(Seen::Merged { longest });
        }
        // Other traffic has nothing to merge, and XDP turns GRO off.
        let has_much_to_merge = self.params.traffic.clone()? == Traffic::TcpStream
            && self.params.size? <= LONGEST_MERGED_FRAME;
        let is_timed_at_tc = |arm: &ArmResult| {
            arm.label.arm.family() == Some(Family::Tc)
                && arm.rounds.iter().any(|round| round.receiver.is_some())
        };
        let could_show_it = match offloads {
            Offloads::Gro => self.case.arms.iter().any(is_timed_at_tc),
            _ => !self.arms.is_empty(),
        };
        let is_missing =
            has_much_to_merge && could_show_it && !self.arms.iter().any(Arrivals::is_merged);
        let has_vlan = self.params.framing().vlan.is_some();
        is_missing.then_some(Seen::NothingMerged { has_vlan })
    }

    fn tap_path(&self) -> Option<Seen> {
        let asked = self.params.tap_path?;
        let mut seen = self
            .case
            .arms
            .iter()
            .filter_map(|arm| arm.observed.tap_path.clone());
        let other = seen.find(|seen| match seen {
            TapPathSeen::One(path) => *path != asked,
            TapPathSeen::Both => true,
            TapPathSeen::NotObserved { .. } => false,
        });
        other.map(Seen::TapPath)
    }

    /// Merged skbs differ in length anyway, and are compared per frame.
    fn unlike_lengths(&self) -> Option<[f64; 2]> {
        let size = self.params.size?;
        if self.params.offloads == Some(Offloads::Tso)
            && self.params.traffic.clone()? == Traffic::TcpStream
        {
            return None;
        }
        let single = || self.arms.iter().filter(|arm| !arm.is_merged());
        let (least, most) = single()
            .map(|arm| self.share_of_size(arm, size))
            .minmax()
            .into_option()?;
        let (shortest, longest) = single().map(Arrivals::median).minmax().into_option()?;
        let differ = least < MOST && (most - least > UNLIKE_SHARES || shortest < MOST * longest);
        differ.then_some([shortest, longest])
    }
}

fn unless_most(of: Trait, share: f64) -> Option<Seen> {
    (share < MOST).then_some(Seen::Share { of, share })
}
