//! Offload profiles, set by feature name and read back.

use anyhow::{Context, Result, ensure};

use super::Device;
use crate::model::Offloads;

const GSO: &str = "tx-generic-segmentation";
const GRO: &str = "rx-gro";
const SHOWN: [(&str, &str); 6] = [
    ("tso", "tx-tcp-segmentation"),
    ("gso", GSO),
    ("gro", GRO),
    ("lro", "rx-lro"),
    ("sg", "tx-scatter-gather"),
    ("tx-csum", "tx-checksum-ip-generic"),
];

/// Whether a profile has a feature on. `None` leaves it as it is.
fn wanted_by(profile: Offloads, feature: &str) -> Option<bool> {
    let is_segmentation = feature.ends_with("segmentation") || feature.starts_with("tx-gso");
    match feature {
        GRO => Some(profile == Offloads::Gro),
        GSO => Some(profile != Offloads::Wire),
        _ if is_segmentation && profile != Offloads::Tso => Some(false),
        _ => None,
    }
}

impl Device {
    pub fn set_offloads(&self, profile: Offloads) -> Result<()> {
        self.set_features(|feature| wanted_by(profile, feature))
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
