//! The ethtool ioctl. The `ethtool` crate can't set features.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::Result;

use super::check_errno;
use crate::text::until_nul;

const GDRVINFO: u32 = 0x03;
const GRINGPARAM: u32 = 0x10;
const SRINGPARAM: u32 = 0x11;
const GSTRINGS: u32 = 0x1b;
const GSTATS: u32 = 0x1d;
const GFEATURES: u32 = 0x3a;
const SFEATURES: u32 = 0x3b;
const STRING_SET_STATS: u32 = 1;
const STRING_SET_FEATURES: u32 = 4;
/// The kernel has 64 feature bits; this leaves it room to grow.
const FEATURE_WORDS: usize = 8;
const STRING_WORDS: usize = 8;
// In `struct ethtool_drvinfo`.
const DRIVER_WORDS: usize = 49;
const STATS_COUNT: usize = 45;
// In `struct ethtool_ringparam`.
const RING_WORDS: usize = 9;
const RX_PENDING: usize = 5;
const TX_PENDING: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Feature {
    bit: usize,
    pub changeable: bool,
    pub requested: bool,
    pub active: bool,
}

/// A device, reached through any socket of its namespace.
pub struct Ethtool<'a> {
    pub socket: BorrowedFd<'a>,
    pub device: &'a str,
}

impl Ethtool<'_> {
    /// Runs a command in a buffer of `words` words, which must be all that the kernel writes.
    fn call(&self, request: &[u32], words: usize) -> Result<Vec<u32>> {
        let mut buffer = request.to_vec();
        buffer.resize(words, 0);
        let mut ifreq = super::net::ifreq(self.device);
        ifreq.ifr_ifru.ifru_data = buffer.as_mut_ptr().cast();
        // SAFETY: the request points to a buffer that is large enough for its command.
        check_errno("SIOCETHTOOL", unsafe {
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut ifreq)
        })?;
        Ok(buffer)
    }

    pub fn features(&self) -> Result<BTreeMap<String, Feature>> {
        let names = self.strings(STRING_SET_FEATURES, FEATURE_WORDS * 32)?;
        let state = self.call(&[GFEATURES, FEATURE_WORDS as u32], 2 + FEATURE_WORDS * 4)?;
        // After the header, each 32 features have a `struct ethtool_get_features_block`.
        let is_set =
            |bit: usize, field: usize| state[2 + bit / 32 * 4 + field] >> (bit % 32) & 1 == 1;
        let feature = |bit| Feature {
            bit,
            changeable: is_set(bit, 0),
            requested: is_set(bit, 1),
            active: is_set(bit, 2),
        };
        let features = names.into_iter().zip((0..FEATURE_WORDS * 32).map(feature));
        Ok(features.filter(|(name, _)| !name.is_empty()).collect())
    }

    /// The names in a string set that has at most `room` of them.
    fn strings(&self, set: u32, room: usize) -> Result<Vec<String>> {
        let words = self.call(&[GSTRINGS, set], 3 + room * STRING_WORDS)?;
        let names = words[3..].chunks(STRING_WORDS).take(words[2] as usize);
        Ok(names.map(text).collect())
    }

    /// Requests each changeable feature for which `wanted` has an answer.
    pub fn request_features(&self, wanted: impl Fn(&str) -> Option<bool>) -> Result<()> {
        let words = self.call(&[GFEATURES], 2)?[1];
        let mut request = vec![0; 2 + words as usize * 2];
        request[..2].copy_from_slice(&[SFEATURES, words]);
        for (name, feature) in self.features()? {
            if feature.changeable
                && let Some(on) = wanted(&name)
            {
                let bit = feature.bit;
                request[2 + bit / 32 * 2] |= 1 << (bit % 32);
                request[3 + bit / 32 * 2] |= u32::from(on) << (bit % 32);
            }
        }
        self.call(&request, request.len()).map(drop)
    }

    pub fn driver(&self) -> Result<String> {
        let info = self.call(&[GDRVINFO], DRIVER_WORDS)?;
        Ok(text(&info[1..1 + STRING_WORDS]))
    }

    /// The driver's own counters, as `ethtool -S` shows them. The kernel writes as many as there
    /// are, so this is only for a device whose queues no one else can change.
    pub fn statistics(&self) -> Result<Vec<(String, u64)>> {
        let count = self.call(&[GDRVINFO], DRIVER_WORDS)?[STATS_COUNT] as usize;
        let names = self.strings(STRING_SET_STATS, count)?;
        let values = self.call(&[GSTATS], 2 + count * 2)?;
        let values: Vec<u64> = bytemuck::pod_collect_to_vec(&values[2..]);
        Ok(names.into_iter().zip(values).collect())
    }

    /// The receive and transmit ring sizes.
    pub fn rings(&self) -> Result<(u32, u32)> {
        self.call(&[GRINGPARAM], RING_WORDS)
            .map(|words| (words[RX_PENDING], words[TX_PENDING]))
    }

    pub fn set_receive_ring(&self, entries: u32) -> Result<()> {
        let mut words = self.call(&[GRINGPARAM], RING_WORDS)?;
        words[0] = SRINGPARAM;
        words[RX_PENDING] = entries;
        self.call(&words, RING_WORDS).map(drop)
    }
}

fn text(words: &[u32]) -> String {
    until_nul(bytemuck::cast_slice(words))
}
