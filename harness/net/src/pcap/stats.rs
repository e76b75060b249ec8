//! A capture's summary: what was left out of it or changed, and why.

use std::path::Path;

use anyhow::{Result, ensure};

/// What has been done with the packets read so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CaptureStats {
    pub read: u64,
    pub used: u64,
    /// Set for a capture that has nothing but outbound packets.
    pub(super) uses_outbound: bool,
    pub(super) outbound: u64,
    pub(super) at_exit: u64,
    pub(super) at_later_entry: u64,
    pub(super) link_errors: u64,
    pub(super) had_fcs: u64,
    pub(super) given_header: u64,
    pub(super) padded: u64,
    pub(super) oversized: u64,
    pub(super) runts: u64,
    pub(super) cut_tags: u64,
    pub(super) other_link: u64,
    pub(super) is_cut_short: bool,
    /// The wire length of the used and the oversized frames together.
    pub(super) bytes: u64,
    pub(super) oversized_bytes: u64,
    /// The smallest MTU that every frame fits.
    pub needed_mtu: usize,
}

impl CaptureStats {
    pub fn share_of_bytes_oversized(&self) -> f64 {
        self.oversized_bytes as f64 / self.bytes.max(1) as f64
    }

    pub fn require_frames(&self, path: &Path) -> Result<()> {
        let path = path.display();
        let remedy = if self.at_exit + self.at_later_entry > 0 {
            ". A program may have changed those: capture with xdpdump --rx-capture entry"
        } else if self.has_skipped_all_as_outbound() {
            ". Such a capture is used if it is a file, which can be read twice"
        } else {
            ""
        };
        ensure!(self.used > 0, "{path} has no usable frame: {self}{remedy}");
        Ok(())
    }

    pub(super) fn has_skipped_all_as_outbound(&self) -> bool {
        self.read > 0 && self.outbound == self.read
    }
}

impl std::fmt::Display for CaptureStats {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} of {} packets used", self.used, self.read)?;
        if self.uses_outbound {
            out.write_str("; all are outbound, so they are taken as their receiver's input")?;
        }
        let notes = [
            (self.had_fcs, "had their FCS removed"),
            (self.given_header, "given an Ethernet header"),
            (
                self.padded,
                "truncated by the capture and padded with zeros",
            ),
            (self.outbound, "skipped as sent by the capturing host"),
            (self.at_exit, "skipped as captured at an XDP program's exit"),
            (
                self.at_later_entry,
                "skipped as captured again at a later XDP program's entry",
            ),
            (self.link_errors, "skipped for link-layer errors"),
            (self.oversized, "skipped as oversized for the MTU"),
            (self.runts, "skipped as shorter than a link header"),
            (self.cut_tags, "skipped as ending at their VLAN tag"),
            (self.other_link, "skipped as neither Ethernet nor IP"),
        ];
        for (count, what) in notes.into_iter().filter(|(count, _)| *count > 0) {
            write!(out, "; {count} {what}")?;
        }
        if self.is_cut_short {
            out.write_str("; the file is cut short in mid-packet")?;
        }
        Ok(())
    }
}
