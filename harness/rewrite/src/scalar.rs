//! Parses values that need no BTF type: numbers, addresses and lists of them.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Encodes comma-separated fields, which must total `size` bytes. A lone number takes any size.
pub fn encode(text: &str, size: usize) -> Result<Vec<u8>> {
    let fields: Vec<&str> = text.split(',').map(str::trim).collect();
    if let [field] = fields[..]
        && let Some(number) = number(field)
    {
        return integer(number, size);
    }
    let mut bytes = Vec::new();
    for text in fields {
        let field = field(text, size.saturating_sub(bytes.len()));
        bytes.extend(field.with_context(|| format!("in `{text}`"))?);
    }
    let made = bytes.len();
    ensure!(
        made == size,
        "`{text}` makes {made} bytes where {size} are needed"
    );
    Ok(bytes)
}

fn field(text: &str, remaining: usize) -> Result<Vec<u8>> {
    if text == "..." {
        return Ok(vec![0; remaining]);
    }
    // A prefix is laid out as `bpf_lpm_trie_key` is: the length, then the address.
    let (address, prefix) = text.split_once('/').unzip();
    if let Ok(address) = address.unwrap_or(text).parse::<IpAddr>() {
        let octets = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let prefix: Option<u32> = prefix.map(str::parse).transpose()?;
        ensure!(
            prefix.unwrap_or(0) as usize <= octets.len() * 8,
            "the prefix is longer than the address"
        );
        let prefix = prefix.into_iter().flat_map(u32::to_ne_bytes);
        return Ok(prefix.chain(octets).collect());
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

pub fn number(text: &str) -> Option<i128> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        // A 128-bit value wraps, since only its bit pattern matters.
        Some(hex) if !hex.starts_with(['+', '-']) => {
            u128::from_str_radix(hex, 16).ok().map(|bits| bits as i128)
        }
        _ if text.eq_ignore_ascii_case("true") => Some(1),
        _ if text.eq_ignore_ascii_case("false") => Some(0),
        _ => text.parse().ok(),
    }
}

/// Accepts any number that fits as either signed or unsigned.
pub fn require_fit(number: i128, bits: usize) -> Result<()> {
    let fits = bits >= 127 || (bits > 0 && (-(1 << (bits - 1))..1 << bits).contains(&number));
    ensure!(
        fits || bits.is_multiple_of(8),
        "{number} doesn't fit in {bits} bits"
    );
    ensure!(fits, "{number} doesn't fit in {} bytes", bits / 8);
    Ok(())
}

/// Encodes in host order. A field of over 8 bytes is zero-padded, unless the number needs all 16.
pub fn integer(number: i128, size: usize) -> Result<Vec<u8>> {
    let own = if size == size_of::<i128>() && i64::try_from(number).is_err() {
        size
    } else {
        size.clamp(1, 8)
    };
    require_fit(number, 8 * own)?;
    let mut bytes = number.to_le_bytes()[..own].to_vec();
    bytes.resize(size, 0);
    Ok(bytes)
}

fn unhex(digits: &str) -> Result<Vec<u8>> {
    let pair = |pair: &[u8]| {
        let [high, low] = pair else { return None };
        Some((char::from(*high).to_digit(16)? << 4 | char::from(*low).to_digit(16)?) as u8)
    };
    let bytes: Option<_> = digits.as_bytes().chunks(2).map(pair).collect();
    bytes.context("expected pairs of hex digits")
}
