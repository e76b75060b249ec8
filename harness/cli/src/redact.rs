//! Results get posted, so hosts and addresses are masked, a shell command is cut to its program,
//! and absolute paths lose their folders, except for those below the current one and the kernel's own.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use anyhow::Result;
use bstr::ByteSlice;
use regex_lite::Regex;

use hookbench_base::files;
use hookbench_base::shell::{self, MASKED_ADDRESS, MASKED_NUMBER};
use hookbench_record::{Record, file};

/// 1.0.0.0 as a number. Any larger one may be an IPv4 address.
const SMALLEST_ADDRESS: u128 = 1 << 24;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns are constants")
}

static IPV4_MAC_OR_BYTES: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5}|hex:[0-9a-f]+")
});
static LIKE_IPV6: LazyLock<Regex> = LazyLock::new(|| pattern("(?i)[0-9a-f]*(?::[0-9a-f]*){2,}"));
static NUMBER: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?i)\b(?:0x[0-9a-f]+|\d+)\b"));

/// The addresses in the arguments reach a result in other ways too, as in a capture's or a device's
/// name. Each gets a mask of its own there, so that cases that differ in one stay distinct.
pub fn record(record: &Record, arguments: impl Iterator<Item = String>) -> Result<Record> {
    let mut json = file::to_json(record)?;
    let mut private: Vec<String> = arguments
        .flat_map(|argument| addresses_in(&argument))
        .collect();
    private.extend(named_by_mac(&json));
    longest_first(&mut private);
    private.retain(|address| json.as_bytes().contains_str(address));
    if private.is_empty() {
        return Ok(record.clone());
    }
    for (number, address) in (1..).zip(&private) {
        json = json.replace(address, &format!("{MASKED_ADDRESS}{number}"));
    }
    file::from_json(&json)
}

pub fn command_line(arguments: impl Iterator<Item = String>) -> String {
    let mut words = vec!["hookbench".to_string()];
    let mut previous = String::new();
    for argument in arguments {
        let word = match argument.split_once('=') {
            Some((option, value)) if option.starts_with("--") => {
                format!("{option}={}", value_of(option, value))
            }
            _ => match argument.strip_prefix("-o") {
                Some(path) => format!("-o{}", value_of("-o", path)),
                None => value_of(&previous, &argument),
            },
        };
        words.push(word);
        previous = argument;
    }
    shell::line(&words)
}

fn value_of(option: &str, value: &str) -> String {
    match option {
        "--peer" => "PEER".into(),
        "--traffic-cmd" => {
            // Assignments to variables may come ahead of the program.
            let program = value.split_whitespace().find(|word| !word.contains('='));
            format!(
                "{} ...",
                without_folders(&without_addresses(program.unwrap_or_default()))
            )
        }
        "--map" | "--set" => without_large_numbers(&without_addresses(value)),
        _ => without_folders(&without_addresses(value)),
    }
}

fn without_folders(list: &str) -> String {
    let items: Vec<String> = list.split(',').map(without_folder).collect();
    items.join(",")
}

/// An absolute path may follow a prefix, as in `pcap:/a/b` or `map=/a/b`.
fn without_folder(item: &str) -> String {
    let (Some((prefix, _)), Some((_, name))) = (item.split_once('/'), item.rsplit_once('/')) else {
        return item.into();
    };
    let is_absolute = prefix.is_empty() || prefix.ends_with([':', '=']);
    let is_the_kernels = ["/dev/", "/sys/fs/bpf/"]
        .iter()
        .any(|top| item.starts_with(top));
    if is_absolute && !name.is_empty() && !is_the_kernels {
        let below_here = files::relative(item[prefix.len()..].as_ref());
        format!("{prefix}{}", below_here.as_deref().unwrap_or(name))
    } else {
        item.into()
    }
}

/// IP and MAC addresses and raw bytes, also inside a longer word such as a file's name.
fn addresses_in(text: &str) -> Vec<String> {
    let plain = IPV4_MAC_OR_BYTES.find_iter(text);
    let mut found: Vec<String> = plain.map(|found| found.as_str().into()).collect();
    found.extend(named_by_mac(text));
    found.retain(|address| !is_for_benchmarks(address));
    for candidate in LIKE_IPV6.find_iter(text) {
        let candidate = candidate.as_str();
        // What comes before it may end in a colon or in a letter that is a hex digit.
        let mut endings = (0..candidate.len()).map(|start| &candidate[start..]);
        let is_address = |ending: &&str| {
            ending
                .parse()
                .is_ok_and(|ip: Ipv6Addr| !ip.is_unspecified())
        };
        found.extend(endings.find(is_address).map(String::from));
    }
    found
}

/// udev names a USB device after its MAC address. A regex would take seconds over a large result.
fn named_by_mac(text: &str) -> impl Iterator<Item = String> {
    let prefixes = ["enx", "wlx", "wwx"].into_iter();
    let starts = prefixes.flat_map(|prefix| text.as_bytes().find_iter(prefix));
    let names = starts.filter_map(|start| text.get(start..start + 15));
    let is_hex = |digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f');
    names
        .filter(move |name| name.bytes().skip(3).all(is_hex))
        .map(String::from)
}

/// The private link's addresses are in 198.18.0.0/15, which RFC 2544 sets aside. They are the same
/// on every machine, and a command with them can be run again.
fn is_for_benchmarks(address: &str) -> bool {
    address
        .parse()
        .is_ok_and(|ip: Ipv4Addr| matches!(ip.octets(), [198, 18 | 19, ..]))
}

/// One address may be the start of another.
fn longest_first(addresses: &mut Vec<String>) {
    addresses.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
    addresses.dedup();
}

fn without_addresses(value: &str) -> String {
    let mut addresses = addresses_in(value);
    longest_first(&mut addresses);
    addresses.iter().fold(value.into(), |text, address| {
        text.replace(address, MASKED_ADDRESS)
    })
}

fn without_large_numbers(value: &str) -> String {
    let masked = NUMBER.replace_all(value, |found: &regex_lite::Captures| {
        let number = match found[0].to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u128::from_str_radix(digits, 16),
            None => found[0].parse(),
        };
        let is_small = number.is_ok_and(|number| number < SMALLEST_ADDRESS);
        if is_small { &found[0] } else { MASKED_NUMBER }.to_string()
    });
    masked.into()
}

#[cfg(test)]
mod tests {
    fn redacted(line: &str) -> String {
        let kept = super::command_line(shell_words::split(line).unwrap().into_iter());
        hookbench_base::shell::ShellCommand::from_line(&kept).to_string()
    }

    #[test]
    fn a_plain_command_is_kept_as_typed() {
        let line =
            "run --traffic tcp-stream,xsk --program build/my.o:f --set x=1 --output results/a.json";
        assert_eq!(redacted(line), format!("hookbench {line}"));
    }

    #[test]
    fn an_address_is_found_in_every_disguise() {
        for (given, kept) in [
            ("-o/home/x/r.json", "-or.json"),
            ("--dev enx02aabbccddee", "--dev ADDRESS"),
            (
                "--map m[hex:0a010203]=be32:0x0a010203",
                "--map $'m[ADDRESS]=be32:NUMBER'",
            ),
            ("--set ip=198.18.0.2", "--set ip=198.18.0.2"),
            ("--set ip=198.20.0.2", "--set ip=ADDRESS"),
            ("--set ip=167838211", "--set ip=NUMBER"),
            (
                "--traffic pcap:to-10.1.2.3.pcap",
                "--traffic pcap:to-ADDRESS.pcap",
            ),
            (
                "--traffic pcap:2001:db8::1.pcap",
                "--traffic pcap:ADDRESS.pcap",
            ),
        ] {
            assert_eq!(redacted(given), format!("hookbench {kept}"));
        }
    }

    #[test]
    fn nothing_names_or_locates_a_machine() {
        assert_eq!(
            redacted(
                "run --peer me@db1 --peer=db2 --filter 'host 10.1.2.3 port 5' --program /home/me/a.o --traffic pcap:/srv/x.pcap"
            ),
            "hookbench run --peer PEER --peer=PEER --filter $'host ADDRESS port 5' --program a.o --traffic pcap:x.pcap"
        );
        assert_eq!(
            redacted(
                "run --traffic-cmd 'iperf3 -c db1' --map 'm[2001:db8::/32]=02:00:00:00:00:01'"
            ),
            "hookbench run --traffic-cmd $'iperf3 ...' --map $'m[ADDRESS/32]=ADDRESS'"
        );
    }
}
