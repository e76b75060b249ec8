//! A namespace's IP counters, from /proc/net/snmp and snmp6.

use std::collections::HashMap;

use anyhow::{Context, Result};

/// In packets, of both IP versions.
pub struct IpCounters {
    /// To a transport protocol.
    pub delivered: u64,
    /// By its own stack, without those that it forwarded.
    pub sent: u64,
    pub forwarded: u64,
}

impl IpCounters {
    /// A kernel without IPv6 has no `snmp6`.
    pub(super) fn parse(snmp: &str, snmp6: Option<&str>) -> Result<Self> {
        let mut rows = snmp.lines().map(str::split_whitespace);
        let (names, values) = rows
            .next()
            .zip(rows.next())
            .context("/proc/net/snmp is empty")?;
        let mut counters: HashMap<&str, &str> = names.zip(values).collect();
        counters.extend(
            snmp6
                .unwrap_or_default()
                .lines()
                .filter_map(|line| line.split_once(char::is_whitespace)),
        );
        let get = |name: &str| -> Result<u64> {
            let value = counters
                .get(name)
                .with_context(|| format!("the kernel has no counter {name}"))?;
            Ok(value.trim().parse()?)
        };
        let get6 = |name| snmp6.map_or(Ok(0), |_| get(name));
        let mut sent = get("OutRequests")?;
        // Until there was this counter, IPv4's OutRequests had the forwarded ones too.
        if !counters.contains_key("OutTransmits") {
            sent = sent.saturating_sub(get("ForwDatagrams")?);
        }
        Ok(Self {
            delivered: get("InDelivers")? + get6("Ip6InDelivers")?,
            sent: sent + get6("Ip6OutRequests")?,
            forwarded: get("ForwDatagrams")? + get6("Ip6OutForwDatagrams")?,
        })
    }
}
