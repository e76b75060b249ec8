//! `check`: its options, and where its findings and its packets go.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use strum::VariantArray;

use super::print::FormatArg;
use super::program_config::ProgramConfigArgs;
use super::status::Status;
use super::values::one_of;
use hookbench_base::error::ensure_usage;
use hookbench_base::files::{self, Destination};
use hookbench_base::terminal;
use hookbench_check::{Assumption, CheckOptions, CheckResults, Conclusion, print};
use hookbench_net::machine::{self, Capability};
use hookbench_net::pcap;
use hookbench_record::model::Family;
use hookbench_report::Format;
use hookbench_rewrite::Selection;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A built-in program or a compiled object
    #[arg(value_name = "FILE.o[:FUNCTION]")]
    program: String,
    /// Start from the packets of this capture in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Facts about your deployment. The packets that they rule out aren't compared
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = one_of(Assumption::VARIANTS))]
    assume: Vec<Assumption>,
    #[command(flatten)]
    pub config: ProgramConfigArgs,
    #[command(flatten)]
    pub format: FormatArg,
    /// Save the packets that were compared, including those that the search found
    #[arg(long, short, value_name = "FILE.pcap", help_heading = "Output")]
    pub output: Option<PathBuf>,
}

impl CheckArgs {
    pub fn read(&self) -> Result<CheckOptions> {
        let program = self.config.open(&self.program, Family::Xdp)?;
        let tc_program = self.config.tc_program()?;
        ensure_usage!(
            tc_program.is_none() || program.written_for == Family::Xdp,
            "--tc-program needs an XDP program to compare with"
        );
        let config = self
            .config
            .read(&itertools::chain([&program], &tc_program).collect_vec())?;
        Ok(CheckOptions {
            program,
            tc_program,
            config,
            pcap: self.pcap.clone(),
            assumed: self.assume.iter().copied().unique().collect(),
        })
    }

    /// The files that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        let object = Selection::split(&self.program).0.to_path_buf();
        let all = itertools::chain!([object], self.config.files(), self.pcap.clone());
        // A built-in program has no file.
        all.filter(|path| path.exists()).collect()
    }
}

pub fn check(args: &CheckArgs) -> Result<Status> {
    let output = CheckOutput::new(args.output.as_deref(), args.format.chosen(), &args.files())?;
    let check = args.read()?;
    machine::require_capabilities(&Capability::FOR_PRIVATE_LINK)?;
    let CheckResults { findings, frames } = check.run(terminal::progress)?;
    let report = print::for_this_kernel(&findings, output.format)?;
    output.write(&report, &frames)?;
    Ok(exit_status(findings.conclusion()))
}

/// Where the results go. It is created first, so that a bad path fails before any work is done.
pub struct CheckOutput {
    packets_to: Option<Destination>,
    format: Format,
}

impl CheckOutput {
    pub fn new(output: Option<&Path>, format: Format, inputs: &[PathBuf]) -> Result<Self> {
        files::require_distinct(output.as_slice(), inputs)?;
        let packets_to = output
            .map(|path| Destination::new(path, pcap::CAPTURE))
            .transpose()?;
        Ok(Self { packets_to, format })
    }

    /// Prints and saves the results of guests, each with the name of its kernel.
    pub fn write_guest_results(&self, kernels: Vec<(String, CheckResults)>) -> Result<Status> {
        let split =
            |(name, results): (String, CheckResults)| ((name, results.findings), results.frames);
        let (findings, frames): (Vec<_>, Vec<_>) = kernels.into_iter().map(split).unzip();
        let frames = frames.into_iter().flatten().unique().collect_vec();
        self.write(&print::for_guests(&findings, self.format)?, &frames)?;
        let conclusions = findings.iter().map(|(_, findings)| findings.conclusion());
        Ok(conclusions.max().map_or(Status::Done, exit_status))
    }

    fn write(&self, report: &str, frames: &[Vec<u8>]) -> Result<()> {
        let Some(destination) = &self.packets_to else {
            return terminal::print(report);
        };
        if destination.is_stream {
            terminal::note(report);
        } else {
            terminal::print(report)?;
        }
        destination.write(&pcap::write(frames)?)?;
        let path = destination.path.display();
        terminal::note(format_args!("saved {} packets in {path}", frames.len()));
        Ok(())
    }
}

fn exit_status(conclusion: Conclusion) -> Status {
    match conclusion {
        Conclusion::Agree => Status::Done,
        Conclusion::CouldNotTell(_) => Status::CouldNotTell,
        Conclusion::Disagree => Status::FoundADifference,
    }
}
