//! Where a measurement goes: the result file, the report and the flame graph.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::args::FormatArg;
use crate::files::Destination;
use crate::record::Record;
use crate::report::{self, Rendered};
use crate::runner::Session;
use crate::terminal;

#[derive(clap::Args)]
pub struct Output {
    #[command(flatten)]
    pub format: FormatArg,
    /// Where to save the result; gzip if the name ends in .gz
    /// [default: a new name under results/, or in the current folder]
    #[arg(long, short, value_name = "FILE.json", help_heading = "Output")]
    pub output: Option<PathBuf>,
}

impl Output {
    /// Runs a measurement, then saves and shows all that it finished, whether or not it failed.
    pub fn deliver(
        &self,
        command: &str,
        measure: impl FnOnce(&mut Session) -> Result<()>,
    ) -> Result<Option<Record>> {
        let destination =
            Destination::new(&self.output.clone().unwrap_or_else(|| new_name(command)))?;
        let flame_graph = (!destination.is_stream).then(|| svg_beside(&destination.path));
        let mut session = Session::new(
            redacted(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into())),
            Some(destination),
        );
        let outcome = measure(&mut session);
        let (record, outcome) = session.close(outcome);
        let shown = record.as_ref().map_or(Ok(()), |record| {
            print(report::of_record(record, self.format.format)?)?;
            flame_graph.map_or(Ok(()), |path| write_flame_graph(record, &path))
        });
        outcome.and(shown).map(|()| record)
    }
}

/// A person at a terminal sees the warnings in the text. Otherwise they go to stderr too.
pub fn print(Rendered { text, warnings }: Rendered) -> Result<()> {
    let is_seen = std::io::IsTerminal::is_terminal(&std::io::stdout()) && text.starts_with(' ');
    warnings.iter().filter(|_| !is_seen).for_each(terminal::warn);
    terminal::print(&text)
}

fn new_name(command: &str) -> PathBuf {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let name = format!("hookbench-{command}-{seconds}-{}.json", std::process::id());
    if Path::new("results").is_dir() { Path::new("results").join(name) } else { name.into() }
}

fn svg_beside(result: &Path) -> PathBuf {
    let name = result.to_string_lossy();
    format!("{}.svg", name.trim_end_matches(".gz").trim_end_matches(".json")).into()
}

fn write_flame_graph(record: &Record, path: &Path) -> Result<()> {
    let mut profiles = Vec::new();
    for (index, case) in record.cases.iter().enumerate() {
        let prefix =
            if record.cases.len() > 1 { format!("case {}: ", index + 1) } else { String::new() };
        profiles.extend(
            case.arms
                .iter()
                .filter_map(|arm| Some((format!("{prefix}{}", arm.label), arm.profile.as_ref()?))),
        );
    }
    if !profiles.is_empty() {
        Destination::new(path)?
            .write(report::profile::flame_graph(&profiles, "hookbench", true)?.as_bytes())?;
        terminal::note(format_args!("saved the flame graph in {}", path.display()));
    }
    Ok(())
}

/// The command line as a result keeps it. Results get posted, so hosts and addresses are
/// masked, a shell command is cut to its program, and absolute paths lose their folders.
fn redacted(arguments: impl Iterator<Item = String>) -> String {
    let (mut words, mut option) = (vec!["hookbench".to_string()], String::new());
    for argument in arguments {
        let (prefix, value) = match argument.split_once('=').filter(|_| argument.starts_with("--"))
        {
            Some((name, value)) => {
                option = name.into();
                (format!("{name}="), value)
            }
            None => (String::new(), &argument[..]),
        };
        words.push(
            prefix
                + &match option.as_str() {
                    "--peer" => "PEER".into(),
                    "--traffic-cmd" => format!(
                        "{} ...",
                        without_folders(
                            value
                                .split_whitespace()
                                .find(|word| !word.contains('='))
                                .unwrap_or_default()
                        )
                    ),
                    _ => without_folders(&without_addresses(value)),
                },
        );
        option = argument;
    }
    // shell_words would quote every NAME=VALUE.
    let quote = |word: &String| match word.contains('=')
        && shell_words::quote(&word.replace('=', "_")).len() == word.len()
    {
        true => word.clone(),
        false => shell_words::quote(word).into(),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

fn without_folders(value: &str) -> String {
    let item = |item: &str| match item
        .find('/')
        .filter(|&at| at == 0 || item[..at].ends_with([':', '=']))
        .zip(item.rfind('/'))
    {
        Some((first, last)) if !item.starts_with("/dev/") && last + 1 < item.len() => {
            format!("{}{}", &item[..first], &item[last + 1..])
        }
        _ => item.to_string(),
    };
    value.split(',').map(item).collect::<Vec<_>>().join(",")
}

fn without_addresses(value: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_hexdigit() && !".:".contains(c);
    let piece = |piece: &str| {
        let word = piece.trim_end_matches(is_separator);
        let is_address = word.parse::<IpAddr>().is_ok() || word.split(':').map(str::len).eq([2; 6]);
        if is_address { piece.replacen(word, "ADDRESS", 1) } else { piece.into() }
    };
    value.split_inclusive(is_separator).map(piece).collect()
}

#[cfg(test)]
mod tests {
    fn redacted(line: &str) -> String {
        super::redacted(shell_words::split(line).unwrap().into_iter())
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
