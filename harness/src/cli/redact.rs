//! The command line as a result keeps it. Results get posted, so hosts and addresses are masked,
//! a shell command is cut to its program, and absolute paths lose their folders.

use std::net::IpAddr;

pub fn command_line(arguments: impl Iterator<Item = String>) -> String {
    let mut words = vec!["hookbench".to_string()];
    let mut previous = String::new();
    for argument in arguments {
        let word = match argument.split_once('=') {
            Some((option, value)) if option.starts_with("--") => {
                format!("{option}={}", value_of(option, value))
            }
            _ => value_of(&previous, &argument),
        };
        words.push(quoted(&word));
        previous = argument;
    }
    words.join(" ")
}

fn value_of(option: &str, value: &str) -> String {
    match option {
        "--peer" => "PEER".into(),
        "--traffic-cmd" => {
            // Assignments to variables may come ahead of the program.
            let program = value.split_whitespace().find(|word| !word.contains('='));
            format!("{} ...", without_folders(program.unwrap_or_default()))
        }
        _ => without_folders(&without_addresses(value)),
    }
}

/// shell_words alone would quote every NAME=VALUE.
fn quoted(word: &str) -> String {
    let without_equals = word.replace('=', "_");
    if shell_words::quote(&without_equals) == without_equals {
        word.into()
    } else {
        shell_words::quote(word).into()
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
    if is_absolute && !name.is_empty() && !item.starts_with("/dev/") {
        format!("{prefix}{name}")
    } else {
        item.into()
    }
}

/// Masks IP and MAC addresses.
fn without_addresses(value: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_hexdigit() && !".:".contains(c);
    let mut masked = String::new();
    for piece in value.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let is_mac = word.split(':').map(str::len).eq([2; 6]);
        if is_mac || word.parse::<IpAddr>().is_ok() {
            masked += &piece.replacen(word, "ADDRESS", 1);
        } else {
            masked += piece;
        }
    }
    masked
}

#[cfg(test)]
mod tests {
    fn redacted(line: &str) -> String {
        super::command_line(shell_words::split(line).unwrap().into_iter())
    }

    #[test]
    fn a_plain_command_is_kept_as_typed() {
        let line =
            "run --traffic tcp-stream,xsk --program build/my.o:f --set x=1 --output results/a.json";
        assert_eq!(redacted(line), format!("hookbench {line}"));
    }

    #[test]
    fn nothing_names_or_locates_a_machine() {
        assert_eq!(
            redacted(
                "run --peer me@db1 --peer=db2 --filter 'host 10.1.2.3 port 5' --program /home/me/a.o --traffic pcap:/srv/x.pcap"
            ),
            "hookbench run --peer PEER --peer=PEER --filter 'host ADDRESS port 5' --program a.o --traffic pcap:x.pcap"
        );
        assert_eq!(
            redacted(
                "run --traffic-cmd 'iperf3 -c db1' --map 'm[2001:db8::/32]=02:00:00:00:00:01'"
            ),
            "hookbench run --traffic-cmd 'iperf3 ...' --map 'm[ADDRESS/32]=ADDRESS'"
        );
    }
}
