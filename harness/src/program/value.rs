//! The bytes of a key, a value or a global, from the way a user writes them.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Fields joined by commas, which must fill `size` bytes exactly. A lone number fills any size.
pub fn encode(text: &str, size: usize) -> Result<Vec<u8>> {
    let fields: Vec<&str> = text.split(',').map(str::trim).collect();
    if let [field] = fields[..]
        && let Some(number) = number(field)
    {
        return integer(number, size);
    }
    let mut bytes = Vec::new();
    for text in fields {
        bytes.extend(
            field(text, size.saturating_sub(bytes.len()))
                .with_context(|| format!("in `{text}`"))?,
        );
    }
    ensure!(
        bytes.len() == size,
        "`{text}` makes {} bytes where {size} are needed",
        bytes.len()
    );
    Ok(bytes)
}

fn field(text: &str, remaining: usize) -> Result<Vec<u8>> {
    if text == "..." {
        return Ok(vec![0; remaining]);
    }
    // A prefix is laid out as an LPM trie wants it: the length, then the address.
    let (address, prefix) = text
        .split_once('/')
        .map_or((text, None), |(a, p)| (a, Some(p)));
    if let Ok(address) = address.parse::<IpAddr>() {
        let octets = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let prefix: Option<u32> = prefix.map(str::parse).transpose()?;
        ensure!(
            prefix.unwrap_or(0) as usize <= octets.len() * 8,
            "the prefix is longer than the address"
        );
        return Ok(prefix
            .iter()
            .flat_map(|length| length.to_ne_bytes())
            .chain(octets)
            .collect());
    }
    if text.split(':').map(str::len).eq([2; 6]) {
        return unhex(&text.replace(':', ""));
    }
    let (kind, rest) = text.split_once(':').unwrap_or(("", text));
    let (size, big_endian) = match kind {
        "hex" => return unhex(&rest.replace(' ', "")),
        "u8" => (1, false),
        "u16" | "be16" => (2, kind == "be16"),
        "u32" | "be32" => (4, kind == "be32"),
        "u64" | "be64" => (8, kind == "be64"),
        _ => bail!(
            "expected an IP or MAC address, hex:BYTES, `...`, or a sized number such as u32:7 or be16:80"
        ),
    };
    let mut bytes = integer(number(rest).context("that is no number")?, size)?;
    if big_endian {
        bytes.reverse();
    }
    Ok(bytes)
}

fn number(text: &str) -> Option<i128> {
    match text.to_ascii_lowercase().as_str() {
        "true" => Some(1),
        "false" => Some(0),
        text => text
            .strip_prefix("0x")
            .map_or_else(|| text.parse(), |hex| i128::from_str_radix(hex, 16))
            .ok(),
    }
}

/// Signed or unsigned, whichever fits.
fn integer(number: i128, size: usize) -> Result<Vec<u8>> {
    let bits = 8 * size.clamp(1, 8);
    ensure!(
        (-(1 << (bits - 1))..1 << bits).contains(&number),
        "{number} doesn't fit in {} bytes",
        size.min(8)
    );
    let mut bytes = (number as u64).to_le_bytes().to_vec();
    bytes.resize(size, 0);
    Ok(bytes)
}

fn unhex(digits: &str) -> Result<Vec<u8>> {
    let pair = |pair: &[u8]| {
        let [high, low] = pair else { return None };
        Some((char::from(*high).to_digit(16)? << 4 | char::from(*low).to_digit(16)?) as u8)
    };
    digits
        .as_bytes()
        .chunks(2)
        .map(pair)
        .collect::<Option<_>>()
        .context("expected pairs of hex digits")
}
