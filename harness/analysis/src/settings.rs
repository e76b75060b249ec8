//! Checks each setting of a case against the traffic that was observed.

use itertools::Itertools;

use super::shares::any_are_merged;
use crate::thresholds::{
    MAX_LENGTH_SHARE_GAP, MAX_MERGEABLE_FRAME, MAX_SKBS_PER_FLOW_TURN, MIN_SHARE_AS_ASKED,
    STRAY_SHARE,
};
use hookbench_record::model::{
    ArmName, Cache, Family, Hook, Ip, KeyValues, Link, Method, Offloads, Params, TapPathSeen,
    Traffic,
};
use hookbench_record::packets::{ETHERNET_BYTES, VLAN_TAG_BYTES};
use hookbench_record::{ArmResult, Case, Counts, HeaderCounts, Histogram};

/// Follows the name of a setting that didn't take effect.
pub const ASKED: &str = "-asked";

/// A setting that the traffic contradicts.
#[derive(Debug, Clone, PartialEq)]
pub struct RefutedSetting {
    pub name: &'static str,
    pub asked: String,
    pub seen: Observation,
}

/// What was observed instead. A share is of one arm's skbs.
#[derive(Debug, Clone, PartialEq)]
pub enum Observation {
    /// The share that had the length, and the median of all.
    Lengths(f64, f64),
    /// The mean length of the frames in merged skbs.
    MeanFrame(f64),
    IpShare(Ip, f64),
    TaggedShare(f64),
    NonLinearShare(f64),
    Vlan(u16),
    Flows(HeaderCounts),
    Mtu(usize),
    /// With the length of the longest skb.
    Merged(u64),
    /// With whether the frames were tagged.
    NothingMerged(bool),
    TapPath(TapPathSeen),
}

/// A setting that didn't take effect stays as `NAME-asked`, which keeps the cases apart.
pub fn as_text(params: &Params, refuted: &[RefutedSetting]) -> KeyValues {
    let mut text = params.as_text();
    for RefutedSetting { name, asked, .. } in refuted {
        text.set(format!("{name}{ASKED}"), asked);
    }
    text
}

/// All that one arm's marker saw at the receiver.
struct Arrivals<'c> {
    label: &'c ArmName,
    counts: Counts,
    lengths: Histogram,
    median: f64,
    is_merged: bool,
    is_prelinearized: bool,
}

impl<'c> Arrivals<'c> {
    fn of(arm: &'c ArmResult) -> Option<Self> {
        let samples = arm.rounds.iter().flat_map(|round| &round.receiver);
        let lengths = Histogram::pooled(samples.clone().map(|sample| &sample.length));
        let mut counts = Counts::default();
        samples.for_each(|sample| counts.add(&sample.counts));
        (counts.seen > 0).then(|| Self {
            label: &arm.label,
            counts,
            median: lengths.median_length().unwrap_or_default() as f64,
            lengths,
            is_merged: any_are_merged(counts),
            is_prelinearized: arm.method == Some(Method::Prelinearized),
        })
    }
}

/// It has one method for each setting, which returns the observation that contradicts it, if any.
pub struct SettingsCheck<'c> {
    case: &'c Case,
    params: &'c Params,
    arms: Vec<Arrivals<'c>>,
}

impl<'c> SettingsCheck<'c> {
    pub fn new(case: &'c Case) -> Self {
        let arms = case.arms.iter().filter_map(Arrivals::of).collect();
        let params = &case.params;
        Self { case, params, arms }
    }

    /// The settings that took effect, and the others.
    pub fn split(&self) -> (Params, Vec<RefutedSetting>) {
        let mut params = self.params.clone();
        let refuted = [
            refute("size", &mut params.size, self.size()),
            refute("ip", &mut params.ip, self.ip()),
            refute("vlan", &mut params.vlan, self.vlan()),
            refute("flows", &mut params.flows, self.flows()),
            refute("mtu", &mut params.mtu, self.mtu()),
            refute("cache", &mut params.cache, self.cache()),
            refute("offloads", &mut params.offloads, self.offloads()),
            refute("tap-path", &mut params.tap_path, self.tap_path()),
        ];
        (params, refuted.into_iter().flatten().collect())
    }

    /// Behind native XDP, the headers are as the program left them.
    fn headers(&self) -> impl Iterator<Item = HeaderCounts> {
        let arms = self.case.arms.iter();
        arms.filter(|arm| arm.label.arm != Hook::Xdpdrv.into())
            .filter_map(|arm| arm.outcome()?.headers)
            .filter(|headers| headers.skbs > 0)
    }

    /// A VLAN device's frames are seen below it, where they may still have their tag.
    fn share_of_size(&self, arm: &Arrivals, size: usize) -> f64 {
        let is_existing = self.params.link == Some(Link::Dev);
        let tagged = size + if is_existing { VLAN_TAG_BYTES } else { 0 };
        let [plain, tagged] = [size, tagged].map(|length| arm.lengths.share_at(length as u64));
        plain.max(tagged)
    }

    /// Of merged skbs, the size is that of the frames in them.
    fn size(&self) -> Option<Observation> {
        let size = self.params.size?;
        let traffic = self.params.traffic.as_ref()?;
        let headers = self.params.framing().payload_at(traffic.transport()) as f64;
        self.arms.iter().find_map(|arm| {
            let share = too_low(self.share_of_size(arm, size))?;
            if !arm.is_merged {
                return Some(Observation::Lengths(share, arm.median));
            }
            let frame = headers + (arm.lengths.mean() - headers) / arm.counts.packets_per_skb();
            let fits = (MIN_SHARE_AS_ASKED..=1.0 + STRAY_SHARE).contains(&(frame / size as f64));
            (!fits).then_some(Observation::MeanFrame(frame))
        })
    }

    fn ip(&self) -> Option<Observation> {
        let ip = self.params.ip?;
        self.headers().find_map(|of| {
            let count = if ip == Ip::V4 { of.ipv4 } else { of.ipv6 };
            too_low(count as f64 / of.skbs as f64).map(|share| Observation::IpShare(ip, share))
        })
    }

    fn vlan(&self) -> Option<Observation> {
        let id = self.params.vlan?;
        self.headers().find_map(|of| {
            let tagged = of.tagged as f64 / of.skbs as f64;
            if too_low(if id == 0 { 1.0 - tagged } else { tagged }).is_some() {
                return Some(Observation::TaggedShare(tagged));
            }
            (id != 0 && of.vlan != id).then_some(Observation::Vlan(of.vlan))
        })
    }

    /// An audit is too short to meet every one of many flows.
    fn flows(&self) -> Option<Observation> {
        let asked = u64::from(self.params.flows?);
        let is_wrong = |of: &HeaderCounts| {
            let expected = asked.min(of.skbs / MAX_SKBS_PER_FLOW_TURN) as f64;
            of.flows > asked || (of.flows as f64) < MIN_SHARE_AS_ASKED * expected
        };
        self.headers().find(is_wrong).map(Observation::Flows)
    }

    fn mtu(&self) -> Option<Observation> {
        let mtu = self.case.device_mtu?;
        (self.params.mtu? != mtu).then_some(Observation::Mtu(mtu))
    }

    /// A cold payload stays in its file's pages. One that is linear has been copied, and so read.
    fn cache(&self) -> Option<Observation> {
        self.params.cache.filter(|&cache| cache == Cache::Cold)?;
        let mut arms = self.arms.iter().filter(|arm| !arm.is_prelinearized);
        let share = arms.find_map(|arm| too_low(arm.counts.share(arm.counts.nonlinear)));
        share.map(Observation::NonLinearShare)
    }

    fn offloads(&self) -> Option<Observation> {
        let offloads = self.params.offloads?;
        let is_merged = self.arms.iter().any(|arm| arm.is_merged);
        if offloads == Offloads::Wire {
            let longest_frame = self.params.mtu? + ETHERNET_BYTES + 2 * VLAN_TAG_BYTES;
            let longest = self.arms.iter().map(|arm| arm.lengths.max).max()?;
            let is_merged = is_merged || longest > longest_frame as u64;
            return is_merged.then_some(Observation::Merged(longest));
        }
        // Other traffic has nothing to merge, and XDP turns GRO off.
        let is_mergeable = self
            .params
            .traffic
            .as_ref()
            .is_some_and(Traffic::is_tcp_stream)
            && self.params.size? <= MAX_MERGEABLE_FRAME;
        let could_show_it = |arm: &Arrivals| {
            offloads != Offloads::Gro || arm.label.arm.family() == Some(Family::Tc)
        };
        let is_missing = is_mergeable && !is_merged && self.arms.iter().any(could_show_it);
        let has_vlan = self.params.framing().vlan.is_some();
        is_missing.then_some(Observation::NothingMerged(has_vlan))
    }

    fn tap_path(&self) -> Option<Observation> {
        let asked = self.params.tap_path?;
        let mut seen = self.case.arms.iter().flat_map(|arm| &arm.observed.tap_path);
        let other = seen.find(|seen| match seen {
            TapPathSeen::One(path) => *path != asked,
            TapPathSeen::Both => true,
            TapPathSeen::NotObserved { .. } => false,
        });
        other.cloned().map(Observation::TapPath)
    }

    /// The lowest and highest of the arms' median lengths, where they had different traffic. Merged skbs
    /// differ in length anyway, and are compared per frame.
    pub fn unlike_lengths(&self) -> Option<[f64; 2]> {
        let size = self.params.size?;
        let is_tcp_stream = self
            .params
            .traffic
            .as_ref()
            .is_some_and(Traffic::is_tcp_stream);
        if is_tcp_stream && self.params.offloads == Some(Offloads::Tso) {
            return None;
        }
        let single = || self.arms.iter().filter(|arm| !arm.is_merged);
        let shares = single().map(|arm| self.share_of_size(arm, size));
        let (min, max) = shares.minmax().into_option()?;
        let (shortest, longest) = single().map(|arm| arm.median).minmax().into_option()?;
        let differ = max - min > MAX_LENGTH_SHARE_GAP || shortest < MIN_SHARE_AS_ASKED * longest;
        (min < MIN_SHARE_AS_ASKED && differ).then_some([shortest, longest])
    }
}

/// Takes a setting away if something else was seen.
fn refute(
    name: &'static str,
    setting: &mut Option<impl ToString>,
    seen: Option<Observation>,
) -> Option<RefutedSetting> {
    let seen = seen?;
    let asked = setting.take()?.to_string();
    Some(RefutedSetting { name, asked, seen })
}

fn too_low(share: f64) -> Option<f64> {
    (share < MIN_SHARE_AS_ASKED).then_some(share)
}
