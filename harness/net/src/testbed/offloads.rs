//! Offload profiles, set by feature name and read back.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute};

use super::change::Change;
use super::relatives::kind;
use super::{Device, UndoStack};
use crate::sys::kallsyms::{Kallsyms, Symbol};
use hookbench_record::model::{Offloads, Point};

const GSO: &str = "tx-generic-segmentation";
pub(super) const GRO: &str = "rx-gro";
const LRO: &str = "rx-lro";
pub(super) const HARDWARE_GRO: &str = "rx-gro-hw";
const SHOWN: [(&str, &str); 7] = [
    ("tso", "tx-tcp-segmentation"),
    ("gso", GSO),
    ("gro", GRO),
    ("hw-gro", HARDWARE_GRO),
    ("lro", LRO),
    ("sg", "tx-scatter-gather"),
    ("tx-csum", "tx-checksum-ip-generic"),
];

/// Whether a profile has a feature on. `None` leaves it as it is.
fn wanted_by(profile: Offloads, feature: &str) -> Option<bool> {
    // These segment our traffic. The others qualify them, as tx-gso-robust does, or add a tunnel,
    // and some devices have those fixed on.
    let is_segmentation = feature.starts_with("tx-tcp") || feature == "tx-udp-segmentation";
    match feature {
        GRO => Some(profile == Offloads::Gro),
        GSO => Some(profile != Offloads::Wire),
        LRO | HARDWARE_GRO if profile == Offloads::Wire => Some(false),

        _ if is_segmentation && profile != Offloads::Tso => Some(false),
        _ => None,
    }
}

impl Device {
    /// For a device of our own.
    pub fn set_offloads(&self, profile: Offloads) -> Result<()> {
        self.set_features(|feature| wanted_by(profile, feature))
    }

    /// A VLAN, bond or macvlan gets its packets as the devices below it have merged them.
    pub fn change_offloads(&self, profile: Offloads, undo: &mut UndoStack) -> Result<()> {
        for device in self.lowers().iter().rev().chain([self]) {
            device.change_features(|feature| wanted_by(profile, feature), undo)?;
        }
        Ok(())
    }

    /// Whether [`Self::change_offloads`] would change one for which a driver may reset the link.
    pub fn is_reset_by_offloads(&self, profile: Offloads) -> Result<bool> {
        for device in self.lowers().iter().chain([self]) {
            if device.is_reset_by_asking_for(|feature| wanted_by(profile, feature))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The same for [`Self::change_features`].
    pub fn is_reset_by_asking_for(&self, wanted: impl Fn(&str) -> Option<bool>) -> Result<bool> {
        let changed = self.requested_otherwise(wanted)?;
        self.is_reset_by_changing(&Vec::from_iter(changed.keys().map(String::as_str)))
    }

    pub(super) fn merges_in_hardware(&self) -> Result<bool> {
        Ok(!self.active_among(&[LRO, HARDWARE_GRO])?.is_empty())
    }

    pub(super) fn active_among<'n>(&self, names: &[&'n str]) -> Result<Vec<&'n str>> {
        let features = self.ethtool().features()?;
        let is_on = |name: &&str| features.get(*name).is_some_and(|feature| feature.active);
        Ok(names.iter().copied().filter(is_on).collect())
    }

    /// Turns off the merging that XDP doesn't run with, so that it can be turned on again.
    ///
    /// Generic XDP does the same for good, with a kernel warning if it fails. For native XDP some
    /// drivers do it, and others refuse the program.
    pub fn stop_merging_for(&self, point: Point, undo: &mut UndoStack) -> Result<()> {
        let lowers = self.lowers();
        let mut turned_off: Vec<(&Self, &[&str])> = lowers
            .iter()
            .rev()
            .map(|lower| (lower, &[LRO][..]))
            .collect();
        turned_off.push((self, &[LRO, HARDWARE_GRO]));
        let has_hidden_lower = self
            .underlay()?
            .is_some_and(|underlay| underlay.is_elsewhere);

        for (device, names) in turned_off {
            let features = device.ethtool().features()?;
            if point == Point::GenericXdp {
                for name in names
                    .iter()
                    .filter(|name| features.get(**name).is_some_and(|feature| feature.active))
                {
                    ensure!(
                        features[*name].changeable,
                        "{} has {name} fixed on, so generic XDP would make the kernel warn, and taint it",
                        device.name
                    );
                    ensure!(
                        *name != LRO || !has_hidden_lower,
                        "generic XDP would turn LRO off for good below {}, in another namespace",
                        self.name
                    );
                }
            }
            device.change_features(
                |name| (names.contains(&name) && features[name].changeable).then_some(false),
                undo,
            )?;
        }
        Ok(())
    }

    /// As `dev_disable_lro` does, LRO is turned off below the device too. GRO there is left alone, as
    /// generic XDP gets what that has merged.
    fn merging_for(&self, feature: &str) -> Vec<Self> {
        // A macvlan merges nothing itself, and only shows the flag of the device below.
        let is_macvlan = |link| matches!(kind(&link), Some(InfoKind::MacVlan | InfoKind::MacVtap));
        if feature == GRO && self.link().is_ok_and(is_macvlan) {
            return Vec::new();
        }
        let mut devices = vec![self.clone()];
        devices.extend(self.lowers().into_iter().filter(|_| feature == LRO));
        devices.reverse();
        devices
    }

    /// Those of these ways of merging that are on.
    pub fn merging_among<'n>(&self, names: &[&'n str]) -> Result<Vec<&'n str>> {
        let mut active = Vec::new();
        for &name in names {
            for device in self.merging_for(name) {
                if !device.active_among(&[name])?.is_empty() {
                    active.push(name);
                    break;
                }
            }
        }
        Ok(active)
    }

    pub fn turn_off_merging(&self, name: &str, undo: &mut UndoStack) -> Result<()> {
        for device in self.merging_for(name) {
            device.change_features(|feature| (feature == name).then_some(false), undo)?;
        }
        Ok(())
    }

    /// A driver may rebuild its rings for any feature but software GRO. That takes hardware GRO with
    /// it, as in `bnxt_fix_features`.
    pub fn is_reset_by_changing(&self, features: &[&str]) -> Result<bool> {
        let wants_hardware_gro = self
            .ethtool()
            .features()?
            .get(HARDWARE_GRO)
            .is_some_and(|own| own.requested);
        let may_rebuild = |&name: &&str| name != GRO || wants_hardware_gro;
        Ok(features.iter().any(may_rebuild) && self.may_reset())
    }

    /// [`Self::set_features`] for a device that is to be put back.
    pub fn change_features(
        &self,
        wanted: impl Fn(&str) -> Option<bool>,
        undo: &mut UndoStack,
    ) -> Result<()> {
        let were = self.requested_otherwise(&wanted)?;
        if !were.is_empty() {
            self.expect(Change::Features { were }, undo)?;
        }
        self.set_features(wanted)
    }

    /// Those that asking for `wanted` would change, as they are now.
    pub(super) fn requested_otherwise(
        &self,
        wanted: impl Fn(&str) -> Option<bool>,
    ) -> Result<BTreeMap<String, bool>> {
        let mut features = self.ethtool().features()?;
        features.retain(|name, own| own.changeable && wanted(name) == Some(!own.requested));
        let requests = features.into_iter();
        Ok(requests.map(|(name, own)| (name, own.requested)).collect())
    }

    /// Whether GRO may do more to a packet here than merge it: ESP's offload decrypts one before tc
    /// runs, and BIG TCP adds an IPv6 extension header.
    pub fn gro_may_alter_packets(&self) -> Result<bool> {
        const LEGACY_MAX_SIZE: u32 = 1 << 16;
        let is_big = |attribute: &LinkAttribute| {
            matches!(attribute, LinkAttribute::GroMaxSize(size) | LinkAttribute::GroIpv4MaxSize(size)
                if *size > LEGACY_MAX_SIZE)
        };
        let is_of_esp =
            |symbol: Symbol| ["esp4_gro_receive", "esp6_gro_receive"].contains(&symbol.name);
        Ok(
            self.link()?.attributes.iter().any(is_big)
                || Kallsyms::read()?.symbols().any(is_of_esp),
        )
    }

    /// Says which had to be put back, if any.
    pub(super) fn restore_features(&self, were: &BTreeMap<String, bool>) -> Result<Option<String>> {
        let mut steps = Vec::new();
        for (name, feature) in self.ethtool().features()? {
            if were.get(&name) == Some(&!feature.requested) {
                steps.push(format!(
                    "{name} {}",
                    if feature.requested { "off" } else { "on" }
                ));
            }
        }
        self.ethtool()
            .request_features(|name| were.get(name).copied())?;
        Ok((!steps.is_empty()).then(|| format!("turned {} again", steps.join(", "))))
    }

    /// Fails unless the kernel then reports the features as wanted.
    pub fn set_features(&self, wanted: impl Fn(&str) -> Option<bool>) -> Result<()> {
        self.ethtool()
            .request_features(&wanted)
            .with_context(|| format!("setting the offloads of {}", self.name))?;
        for (name, feature) in self.ethtool().features()? {
            ensure!(
                wanted(&name).is_none_or(|on| on == feature.active),
                "{} won't change {name}",
                self.name
            );
        }
        Ok(())
    }

    /// For example "sg tx-csum on; tso gso gro lro off".
    pub fn describe_offloads(&self) -> Result<String> {
        let features = self.ethtool().features()?;
        let those = |on: bool, word: &str| {
            let shown = SHOWN
                .iter()
                .filter(|(_, name)| features.get(*name).is_some_and(|f| f.active == on));
            let names: Vec<&str> = shown.map(|(short, _)| *short).collect();
            (!names.is_empty()).then(|| format!("{} {word}", names.join(" ")))
        };
        Ok([those(true, "on"), those(false, "off")]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("; "))
    }
}
