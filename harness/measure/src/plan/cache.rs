//! Which cache states a run has, and which traffic can have each.

use anyhow::Result;

use super::RunOptions;
use hookbench_base::error::ensure_usage;
use hookbench_record::model::{Cache, Generator, Link, Receiver, Traffic, Unit};

impl RunOptions {
    /// Empty on an existing device, where the state is not ours to choose.
    pub(super) fn cache_states(&self) -> Result<Vec<Cache>> {
        if !self.link.is_private() {
            ensure_usage!(
                self.caches.is_empty(),
                "--cache is for a private link: a real device leaves the payload where it does"
            );
            return Ok(Vec::new());
        }
        let names_two_cpus = matches!(self.shared.cpus[..], [first, second] if first != second);
        if self.caches.is_empty() {
            return Ok(vec![if names_two_cpus {
                Cache::Remote
            } else {
                Cache::Hot
            }]);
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

    /// Only `sendfile` gets a payload to the hook without a CPU having read or written it.
    pub(super) fn why_not_cold(&self, traffic: &Traffic) -> Option<&'static str> {
        let insists_on_netperf = self.generator == Some(Generator::Netperf);
        Some(match traffic {
            _ if self.link == Link::Tap => "a tap copies each frame as it is written",
            Traffic::TcpStream => return None,
            Traffic::TcpRr | Traffic::UdpStream if insists_on_netperf => {
                "netperf has sendfile for TCP streams only; use --generator builtin"
            }
            Traffic::TcpRr => return None,
            Traffic::UdpStream if !self.flows.is_empty() => {
                "each frame has its flow's headers written into it"
            }
            Traffic::UdpStream if self.receiver == Receiver::Xsk || !self.batches.is_empty() => {
                "cold datagrams go one at a time, and without the time stamps that --batch and \
                 --receiver xsk are for"
            }
            Traffic::UdpStream if self.reads_spliced_datagrams => {
                "this kernel's sendfile reads a datagram's payload for its checksum, as before Linux 6.5"
            }
            Traffic::UdpStream => return None,
            Traffic::UdpRr => "each request has its time stamp written into it",
            Traffic::Xsk | Traffic::XskRr => "AF_XDP copies each frame as it sends it",
            Traffic::Pcap(_) => "each frame is copied as it is replayed",
            Traffic::Ambient | Traffic::Command(_) => "someone else sends it",
        })
    }
}
