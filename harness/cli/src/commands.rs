//! The commands, their examples, and the options that are too few for a file of their own.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::attach::{AttachArgs, ExportOnDevice};
use super::check::CheckArgs;
use super::compare::CompareArgs;
use super::gate::FailAbove;
use super::kernel::KernelArgs;
use super::output::Output;
use super::print::FormatArg;
use super::run::RunArgs;
use super::saved::ReadArgs;
use super::tx::TxArgs;
use super::vm_args::VmArgs;

macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  ", $line),+) };
}

/// Measure what generic XDP and tc cls_bpf cost per packet, with one eBPF program at both hooks
#[derive(Parser)]
#[command(
    name = "hookbench",
    version,
    max_term_width = 100,
    arg_required_else_help = true
)]
#[command(before_help = examples!(
    "sudo hookbench run                     compare the hooks, and measure the copy",
    "sudo hookbench run --program my.o      the same with your own XDP object",
    "sudo hookbench tx --profile            AF_XDP transmit against UDP",
    "hookbench compare old.json new.json    before and after",
    "sudo hookbench doctor                  what this machine can run"
))]
#[command(
    after_help = "Exit status: 0 done, 1 failed or interrupted, 2 wrong usage, 3 `check` \
        or --fail-above found a difference, 4 they couldn't tell."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compare the receive hooks under traffic
    #[command(before_help = examples!(
        "sudo hookbench run --traffic tcp-stream,xsk",
        "sudo hookbench run --program my.o --maps-from eth1",
        "sudo hookbench run --program new.o --baseline old.o --flows 5000 --fail-above 2%"
    ))]
    #[command(before_long_help = examples!(
        "sudo hookbench run --traffic tcp-stream,xsk",
        "sudo hookbench run --hooks xdpgeneric,xdpgeneric-nolinear --cache hot,cold --format mail",
        "sudo hookbench run --program my.o --maps-from eth1",
        "sudo hookbench run --program payload --offloads wire,gro --size 256,1514",
        "sudo hookbench run --program new.o --baseline old.o --flows 5000 --fail-above 2%",
        "sudo hookbench run --link tap --program drop,redirect",
        "sudo hookbench run --dev eth1 --loop eth2",
        "sudo hookbench run --dev eth1 --peer other-host"
    ))]
    Run {
        #[command(flatten)]
        args: Box<RunArgs>,
        #[command(flatten)]
        output: Output,
    },
    /// Look for a packet that a program treats differently at XDP and at tc
    #[command(before_help = examples!(
        "sudo hookbench check my.o --maps-from eth1",
        "sudo hookbench check my.o:filter --map 'blocked[10.0.0.0/8]=1' --pcap mine.pcap",
        "sudo hookbench check my.o --tc-program my-port.o --assume gro-off --output found.pcap"
    ))]
    Check(CheckArgs),
    /// Write an XDP program as an object for tc
    Export(super::export::ExportArgs),
    /// Put an export on a device, with the maps and globals of its running original
    #[command(before_help = examples!(
        "sudo hookbench attach my-tc.o --dev eth1",
        "sudo hookbench attach my-tc.o --dev eth1 --map-file rules.txt",
        "sudo hookbench attach my-tc.o --dev eth2 --maps-from eth1"
    ))]
    Attach(AttachArgs),
    /// Undo all that `attach` did on a device
    Detach(ExportOnDevice),
    /// Compare ways of transmitting: AF_XDP, UDP and AF_PACKET
    #[command(before_help = examples!(
        "sudo hookbench tx --profile",
        "sudo hookbench tx --modes xsk-copy --size 9000 --scatter-gather on,off",
        "sudo hookbench tx --rate 100k --batch 1,32"
    ))]
    Tx {
        #[command(flatten)]
        args: Box<TxArgs>,
        #[command(flatten)]
        output: Output,
    },
    /// Show a saved result again, in any format
    #[command(before_help = examples!(
        "hookbench report result.json --format html > result.html"
    ))]
    Report {
        #[arg(value_name = "RESULT.json")]
        result: PathBuf,
        #[command(flatten)]
        reading: ReadArgs,
        #[command(flatten)]
        format: FormatArg,
    },
    /// Set saved results side by side, each against the first
    #[command(before_help = examples!(
        "hookbench compare before.json after.json --fail-above 5%",
        "hookbench compare a1.json,a2.json,a3.json b1.json,b2.json,b3.json"
    ))]
    Compare(CompareArgs),
    /// Boot kernels under QEMU, measure in each, and compare them
    #[command(before_help = examples!(
        "hookbench vm --kernel before --kernel after --clock instructions -- tx",
        "hookbench vm --kernel knob --nic igb,virtio-net -- run",
        "hookbench vm --kernel 6.1 --kernel 6.12 -- check my.o"
    ))]
    Vm {
        #[command(flatten)]
        args: VmArgs,
        #[command(flatten)]
        fail_above: FailAbove,
        #[command(flatten)]
        output: Output,
    },
    /// Build a small guest kernel, with patches if you like
    #[command(before_help = examples!(
        "hookbench kernel --source ~/linux --output before",
        "hookbench kernel --source ~/linux --patch series.mbox --output after"
    ))]
    Kernel(KernelArgs),
    /// Say what this machine can run and, for the rest, why not
    Doctor {
        /// Undo what a killed run left on this namespace's devices
        #[arg(long)]
        repair: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command into a folder
    Man { folder: Option<PathBuf> },
    /// What --peer runs on the other host
    #[command(hide = true)]
    Agent {
        #[arg(long)]
        identify: bool,
    },
}
